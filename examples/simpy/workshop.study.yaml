simulator: {command: [python, workshop.py]}
objective: {outcome: cost, direction: minimise}
factors:
  load: {low: 1, high: 1.6}
baselines:
  foreman: foreman.py:choose_route
budget: 500
test_episodes: 200
learners:
  adaptive: {}
