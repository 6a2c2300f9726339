"""The primitive functions of the IR, which each target language provides natively or defines.

These Python definitions are the reference for the other languages. They are also copied into exported Python files, so
their bodies must be valid in older versions of Python 3.
"""

import array
import math
from math import exp as exp
from math import log as log
from typing import Any


def zeros(length: int) -> list[Any]:
    return [0.0] * length


def to_float32(x: float) -> float:
    """Round `x` to the nearest 32-bit float."""
    return array.array("f", [x])[0]


def to_float64(x: float) -> float:
    """Round `x` to a double, where a compiler might keep excess precision or fuse two operations."""
    return x


def to_real(x: float) -> float:
    """Round `x` to the program's precision. Code generators substitute `to_float32` or `to_float64`."""
    return x


def rint(x: float) -> float:
    """Round `x` to the nearest integer, with ties to even."""
    return float(round(x)) if math.isfinite(x) else x


def divide(a: float, b: float) -> float:
    """Return `a / b` as IEEE 754 defines it: division by zero gives an infinity or NaN."""
    return a / b if b else a * math.copysign(math.inf, b)


def sqrt(x: float) -> float:
    return math.sqrt(x) if x >= 0 else math.nan


def report_mismatch(vector_index: int, output_index: int, actual: float, expected: float) -> None:
    print(f"vector {vector_index}, output {output_index}: expected {expected}, got {actual}")
