scenario: standoff
seed: 1
factors:
  squads.guards.start.x: {low: 26, high: 42}
  squads.guards.start.y: {low: 26, high: 42}
  squads.movers.fire_range: {low: 5.0, high: 9.0}
  squads.movers.kill_probability: {low: 0.05, high: 0.25}
adapt: [r, alpha, tau]
budget: 60000
