"""Counter-based random numbers: each value is a pure function of a key and an index, so there is no shared state."""

from typing import Any

import numpy as np

from .jit import compile_inline

type RandomBits = Any
"""64 random bits. Any such value can serve as the key of another sequence."""


@compile_inline
def draw_bits(key: RandomBits, index: int) -> RandomBits:
    """Return element `index` of the SplitMix64 sequence seeded with `key` (Steele, Lea and Flood, 2014)."""
    bits = np.uint64(key) + (np.uint64(index) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compile_inline
def to_uniform(bits: RandomBits) -> Any:
    """Convert the low 32 bits of `bits` to a uniform float64 in the open interval (0, 1)."""
    return (np.int64(bits & np.uint64(0xFFFFFFFF)) + 0.5) / 2.0**32


@compile_inline
def to_bounded_int(bits: RandomBits, upper_bound: int) -> Any:
    """Convert the high 32 bits of `bits` to a uniform integer in [0, `upper_bound`)."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(upper_bound)) >> np.uint64(32))


@compile_inline
def to_uniform_float32(bits: RandomBits) -> Any:
    """Convert the high 24 bits of `bits` to a uniform float32 in the open interval (0, 1)."""
    return np.float32(np.int64(bits >> np.uint64(40) | np.uint64(1))) * np.float32(2.0**-24)


@compile_inline
def sample_bernoulli(bits: RandomBits, threshold: Any) -> Any:
    """Return `to_uniform(bits) < probability`, where `threshold` is `to_bernoulli_threshold(probability)`."""
    return bits & np.uint64(0xFFFFFFFF) < threshold


@compile_inline
def to_bernoulli_threshold(probability: float) -> Any:
    """Convert `probability` to the integer threshold that `sample_bernoulli` takes."""
    return np.uint64(np.ceil(probability * 2.0**32 - 0.5))
