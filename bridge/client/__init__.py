"""The simulator side of the protocol: clients for single-episode and batched simulators."""
