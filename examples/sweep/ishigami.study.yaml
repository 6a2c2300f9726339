# A factor sweep with no training. x3 affects y only in interaction with x1, as effects.csv and the report show.
simulator:
  command: python ishigami.py
adapt: []
design: sobol
test_episodes: 500
factors:
  x1: {low: -3.14159265, high: 3.14159265}
  x2: {low: -3.14159265, high: 3.14159265}
  x3: {low: -3.14159265, high: 3.14159265}
