scenario: assault
budget: 20000
learners:
  climber: {method: "climber.py:Climber", step: 0.8}
