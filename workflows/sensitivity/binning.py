"""Equal-frequency binning of a factor's values."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .basis import is_numeric


class Bin(NamedTuple):
    """One bin of a factor's values.

    Attributes:
        low: The minimum value in the bin.
        high: The maximum value in the bin.
        center: The mean of the values or, for a categorical factor, the bin index.
    """

    low: Any
    high: Any
    center: float


class Binning(NamedTuple):
    """The bins of a factor, and the bin index of each episode."""

    bins: list[Bin]
    bin_indices: NDArray[np.intp]

    @classmethod
    def from_column(cls, column: NDArray[Any], max_bin_count: int, max_level_count: int) -> Self:
        """Split `column` into at most `max_bin_count` quantile bins.

        A categorical column, or a numeric one with at most `max_level_count` distinct values, gets one bin per value.
        """
        levels, level_indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        level_indices = level_indices.reshape(column.shape)
        if not is_numeric(column):
            return cls([Bin(level, level, index) for index, level in enumerate(levels.tolist())], level_indices)
        level_bins = np.arange(len(levels))
        if len(levels) > max_level_count:
            quantile_bins = (2 * counts.cumsum() - counts) * max_bin_count // (2 * column.size)
            level_bins = np.unique(quantile_bins, return_inverse=True)[1]
        starts = np.flatnonzero(np.diff(level_bins, prepend=-1))
        lows = levels[starts]
        highs = levels[np.append(starts[1:], len(levels)) - 1]
        level_weights = counts / np.bincount(level_bins, counts)[level_bins]
        centers = np.bincount(level_bins, levels * level_weights).clip(lows, highs)
        return cls(
            list(map(Bin, lows.tolist(), highs.tolist(), centers.tolist(), strict=True)), level_bins[level_indices]
        )
