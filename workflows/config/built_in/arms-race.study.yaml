# The `assault` study with an opponent: the guards also learn, by double oracle.
scenario: assault
factors:
  squads.guards.start.x: {low: 26, high: 42}
  squads.guards.start.y: {low: 26, high: 42}
adapt: [r, alpha, tau]
opponent: {learning: [guards]}
repeats: 1
