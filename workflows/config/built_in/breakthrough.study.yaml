scenario: breakthrough
seed: 1
factors:
  squads.guards.start.x: {low: 26, high: 42}
  squads.guards.start.y: {low: 26, high: 42}
adapt: [r, alpha, tau]
budget: 60000
