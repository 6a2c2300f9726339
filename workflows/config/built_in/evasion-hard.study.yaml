scenario: evasion-hard
budget: 60000
learners:
  emas: {method: emas}
  emas-without-evolution: {method: emas, evolve: false}
  adaptive: {}
  random: {method: random}
  zigzag: {method: cycle, steps: [{turn: 45}, {turn: -45}]}
  best-blind: {method: cycle}
