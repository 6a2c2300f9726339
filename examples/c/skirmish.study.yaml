# Build first: cc -O2 skirmish.c -o skirmish -lzmq -lmsgpackc -lm
simulator:
  command: [./skirmish]
factors:
  guards: {low: 3, high: 6}
budget: 2000
test_episodes: 300
learners:
  adaptive: {}
