# Firepower against sensor range: one policy for all design points, or one per point, with the same total budget.
scenario: assault
design: factorial
factors:
  squads.movers.kill_probability: {low: 0.06, high: 0.15, levels: 4}
  squads.movers.sensor_range: {low: 6, high: 18, levels: 4}
test_episodes: 4000
learners:
  adaptive: {}
  per-point: {method: specialists, by: factors, shared: 0}
