# The patrol learns its combat threshold and retreat duration, as well as its move rule's parameters.
scenario: ambush
factors:
  squads.ambushers.start.x: {low: 38, high: 50}
  squads.ambushers.count: {low: 7, high: 11}
adapt: [r, tau, enemy_weight, combat, shot_at_turns]
budget: 20000
learners:
  adaptive: {}
