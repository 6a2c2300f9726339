# The built-in assault scenario, run like a slow external simulator: one episode at a time, with a small budget.
simulator: {command: [turnlink, simulator, assault, --batch, 1]}
factors:
  squads.guards.start.x: {low: 26, high: 42}
  squads.guards.start.y: {low: 26, high: 42}
budget: 2000
test_episodes: 1000
learners:
  adaptive: {}
