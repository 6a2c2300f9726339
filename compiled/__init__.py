"""Support for the numba kernels of the simulator and the learner: JIT decorators, SIMD types and random numbers."""
