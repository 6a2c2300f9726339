"""Detection of inputs that need float64 precision in an exported policy."""

from typing import Any

import numpy as np

# The minimum number of distinct float32 values across an input's scale.
_MIN_FLOAT32_STEPS = 2**12
# Products of magnitudes in this range neither overflow nor underflow float32.
_FLOAT32_SAFE_RANGE = 1e-18, 1e18


def needs_float64(center: Any, scale: Any) -> Any:
    """Return whether float32 cannot resolve values that vary by `scale` around `center`, elementwise."""
    return (
        (np.abs(center) * 2.0**-24 * _MIN_FLOAT32_STEPS > scale)
        | (scale < _FLOAT32_SAFE_RANGE[0])
        | (scale > _FLOAT32_SAFE_RANGE[1])
    )
