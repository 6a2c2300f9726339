# Each episode simulates one hour of traffic at eight junctions in Cologne.
simulator: {command: [python, signals.py, cologne8], workers: 2}
objective: {outcome: delay, direction: minimise}
reward: -(green_waiting + red_waiting)
baselines:
  actuated: actuated.py:should_switch
budget: 30
test_episodes: 10
learners:
  adaptive: {}
