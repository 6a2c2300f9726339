# The rocket starts on any bearing, at a distance from 3 to 13, so no open-loop policy always escapes.
game: evasion
bearing_steps: 10
distance: 8
distance_spread: 0.625
