# Install the dependencies first: npm install
simulator:
  command: [node, skirmish.mjs]
factors:
  guards: {low: 3, high: 6}
budget: 2000
test_episodes: 300
learners:
  adaptive: {}
