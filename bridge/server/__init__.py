"""The learner side of the protocol: accepting simulators, assigning episodes and recovering from failures."""
