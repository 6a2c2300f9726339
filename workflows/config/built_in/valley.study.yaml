scenario: valley
factors:
  squads.reserve.count: {low: 12, high: 20}
  terrain.legend.wood.cover: {low: 0.2, high: 0.6}
adapt: [r, tau, enemy_weight]
budget: 4000
test_episodes: 400
learners:
  adaptive: {}
