# Measures the effect of a link's range, delay and loss, and learns the weight that the hunters give to messages.
scenario: spotters
factors:
  squads.spotters.links.hunters.range: {low: 5, high: 45}
  squads.spotters.links.hunters.delay: {low: 0, high: 20}
  squads.spotters.links.hunters.loss: {low: 0, high: 0.95}
adapt: [tau, enemy_weight, message_weight]
budget: 20000
learners:
  adaptive: {}
