simulator: {command: [python, wolf_sheep.py]}
objective: turns_together
budget: 600
test_episodes: 100
learners:
  adaptive: {}
