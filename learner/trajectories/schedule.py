"""Case tables, episode schedules, and seed sampling. The train, validation and test splits have disjoint seeds."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Columns, IntArray

DataSplit = Literal["train", "validation", "test"]
SPLITS: tuple[DataSplit, ...] = ("train", "validation", "test")


class CaseTable(NamedTuple):
    """A table of factor values, with a row for each case.

    Attributes:
        size: The number of cases.
        factors: The value of each factor per case, by name.
    """

    size: int = 1
    factors: Columns = {}  # noqa: RUF012

    def select_rows(self, row_indices: IntArray) -> Self:
        return type(self)(len(row_indices), {name: column[row_indices] for name, column in self.factors.items()})


class Schedule(NamedTuple):
    """The episodes to run: for each, its seed, its factor values and its population member (0 if None)."""

    seeds: IntArray
    factors: Columns = {}  # noqa: RUF012
    member_indices: IntArray | None = None

    def select_rows(self, row_indices: Any) -> Self:
        factors = {name: column[row_indices] for name, column in self.factors.items()}
        member_indices = None if self.member_indices is None else self.member_indices[row_indices]
        return type(self)(self.seeds[row_indices], factors, member_indices)

    @classmethod
    def concatenate_rows(cls, schedules: Sequence[Self]) -> Self:
        """Return the episodes of all `schedules`, which have the same factors and no `member_indices`."""
        factors = {
            name: np.concatenate([schedule.factors[name] for schedule in schedules]) for name in schedules[0].factors
        }
        return cls(np.concatenate([schedule.seeds for schedule in schedules]), factors)

    def to_bytes(self) -> list[bytes]:
        """Return the bytes of each column that is not None."""
        columns = (self.seeds, self.member_indices, *self.factors.values())
        return [np.asarray(column).tobytes() for column in columns if column is not None]


def sample_seeds(rng: np.random.Generator, seed_count: int, split: DataSplit) -> IntArray:
    """Return `seed_count` distinct seeds below 2**31, each equal modulo 4 to the index of `split` in `SPLITS`."""
    return (4 * rng.choice(2**29, seed_count, replace=False) + SPLITS.index(split)).astype(np.int32)


def sample_test_seeds(rng: np.random.Generator, seed_count: int) -> IntArray:
    """Return `seed_count` distinct seeds of the test split. A smaller `seed_count` gives a prefix of them."""
    samples = rng.integers(2**29, size=seed_count * 11 // 10 + 100)  # far more spare samples than can be duplicates
    first_indices = np.sort(np.unique(samples, return_index=True)[1])[:seed_count]
    return (4 * samples[first_indices] + SPLITS.index("test")).astype(np.int32)


def is_test_seed(seed: int) -> bool:
    return bool(seed % 4 == SPLITS.index("test"))


def sample_latin_hypercube(
    rng: np.random.Generator, point_count: int, dimension_count: int
) -> np.typing.NDArray[np.float64]:
    """Return a Latin hypercube sample of the unit cube, of shape (`point_count`, `dimension_count`)."""
    strata = rng.permuted(np.tile(np.arange(point_count), (dimension_count, 1)), axis=1).T
    return np.asarray((strata + rng.random((point_count, dimension_count))) / point_count)
