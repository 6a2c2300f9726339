# Build first: javac -cp /usr/share/java/jeromq.jar:/usr/share/java/msgpack-core.jar -d classes *.java
simulator:
  command: [java, -cp, "classes:/usr/share/java/jeromq.jar:/usr/share/java/msgpack-core.jar", Skirmish]
  files: [classes]
factors:
  guards: {low: 3, high: 6}
budget: 2000
test_episodes: 300
learners:
  adaptive: {}
