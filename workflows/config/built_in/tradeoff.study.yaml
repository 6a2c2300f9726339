# Success against blue survivors: a Pareto front for each learner, compared with that of constant policies.
scenario: assault
seed: 1
factors:
  squads.guards.start.x: {low: 26, high: 42}
  squads.guards.start.y: {low: 26, high: 42}
adapt: [r, alpha, tau]
tradeoff: [success, blue_alive]
budget: 60000
