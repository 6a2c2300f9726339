"""A batch of episodes that a training method plays, and its results."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, IntArray
from ..trajectories.turns import Turns


class Episodes(NamedTuple):
    """A batch of episodes to play, each defined by a case index and a seed."""

    case: IntArray
    seed: IntArray
    validation: bool = False

    @property
    def size(self) -> int:
        return len(self.seed)

    def take(self, indices: Any) -> Self:
        """Return the episodes at `indices`."""
        return type(self)(self.case[indices], self.seed[indices], self.validation)

    def tile_for_members(self, member_count: int) -> tuple[Self, NDArray[np.intp]]:
        """Return these episodes repeated for each of `member_count` members, and the member index of each."""
        member_indices, episode_indices = np.divmod(np.arange(member_count * self.size), self.size)
        return self.take(episode_indices), member_indices


class EpisodeResults(NamedTuple):
    """The results of a batch of episodes. Infinite values are replaced as in `InfinityReplacer`.

    Attributes:
        score: The score of each episode, signed so that higher is better.
        outcomes: The value of each outcome in each episode, by outcome name.
        turns: The recorded decisions. Empty unless recording was enabled. Their inputs are finite.
    """

    score: Float64Array
    outcomes: dict[str, Float64Array]
    turns: Turns
