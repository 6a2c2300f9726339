# The game as in the paper: the rocket starts at a distance of about 11, in the half circle behind the plane.
game: evasion
