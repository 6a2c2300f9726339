"""Conversion of agent ids to float64 keys.

A number up to 2**53 is its own key. The key of a larger integer or a string is a 52-bit hash plus 0.5, so it cannot
collide with the key of a small integer.
"""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .step_data import Float64Array

_MAX_EXACT_INTEGER = 2**53
# 2**64 divided by the golden ratio. It is odd, and maps consecutive ids to distant hashes.
_FIBONACCI_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
# The possible most significant bytes of a float64 whose magnitude is below 2**49.
_EXACT_HIGH_BYTES = bytes(byte for byte in range(256) if byte & 0x7F < 0x43)


def has_exact_ids(data: bytes) -> bool:
    """Return whether the ids in `data`, which is little-endian float64, are small enough to be their own keys."""
    return not data[7::8].translate(None, _EXACT_HIGH_BYTES)


def convert_id_list_to_keys(ids: list[Any]) -> Float64Array:
    return np.array(
        [
            agent_id if type(agent_id) is not str and not abs(agent_id) > _MAX_EXACT_INTEGER else _hash_id(agent_id)
            for agent_id in ids
        ],
        float,
    )


def convert_id_array_to_keys(ids: NDArray[Any]) -> Float64Array:
    keys = ids.astype(np.float64)
    if ids.dtype.kind in "iu" and (overflow_mask := (ids > _MAX_EXACT_INTEGER) | (ids < -_MAX_EXACT_INTEGER)).any():
        hashes = ids[overflow_mask].astype(np.uint64) * np.uint64(_FIBONACCI_HASH_MULTIPLIER)
        keys[overflow_mask] = (hashes >> np.uint64(12)) + 0.5
    return keys


@lru_cache(1 << 12, typed=True)
def _hash_id(agent_id: str | float) -> float:
    if isinstance(agent_id, float):
        return agent_id
    if isinstance(agent_id, int) and -(2**63) <= agent_id < 2**64:
        return (agent_id * _FIBONACCI_HASH_MULTIPLIER % 2**64 >> 12) + 0.5
    return (int.from_bytes(hashlib.blake2b(repr(agent_id).encode(), digest_size=8).digest(), "big") >> 12) + 0.5
