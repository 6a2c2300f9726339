# Compares all five rule extractors on one network with hidden units.
scenario: assault
factors:
  squads.guards.start.x: {low: 26, high: 42}
  squads.guards.start.y: {low: 26, high: 42}
learners:
  adaptive: {hidden_units: 2}
rules: [distil, boolean, via, rulex, c-net]
