# Run with:  turnlink study study.yaml --out results
# Paths are relative to this file's directory. Every key except `scenario` has a default.

scenario: scenario.yaml
# To use an external simulator, replace `scenario` with:
# simulator:
#   command: [python, model.py]
#   workers: 2               # number of simulator processes
#   files: [data]            # a change to these files, or to the script, reruns the study

seed: 1

# Scenario settings that vary between episodes, by dotted path.
factors:
  squads.guards.start.x: {low: 26, high: 42}
  squads.guards.start.y: {low: 26, high: 42}
  # squads.guards.count: {low: 10, high: 14, test: {low: 8, high: 18}}  # test on a wider range
  # move_rule: {choices: [boltzmann, acceptance]}
# design: factorial          # or latin-hypercube (the default), or a CSV file such as cases.csv

adapt: [r, alpha, tau]       # the parameters that learners set
budget: 20000                # episodes per training run
repeats: 3                   # independent training runs, used for the confidence intervals
test_episodes: 2000          # per policy and repeat

# The baselines `untuned` and `fixed` are always added.
learners:
  adaptive: {}               # the default method
  # report: {method: pareto-de, view: team}
  # table: {method: q-learning}

rules: [distil]              # also: boolean, via, rulex, c-net
