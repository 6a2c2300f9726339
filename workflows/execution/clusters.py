"""Grouping of test episodes into clusters, each of which is one statistical sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array
from ...learner.trajectories.schedule import Schedule
from ..config.cases import get_block_size, has_fixed_cases
from ..config.study import Study
from ..statistics import assign_block_clusters

PolicyOutcomes = Mapping[str, Float64Array]
"""A policy's values of each outcome, indexed [repeat, episode]."""


class EpisodeClusters:
    """The clusters of the test episodes in `schedules`, which has one schedule for each repeat.

    The replications of a sampled case are always a cluster. The cases of a factorial design or a table are not sampled,
    so repeating one gives new information about a noisy outcome, but none about a deterministic outcome. Whether an
    outcome is deterministic is decided from all of its test episodes, because a few probe episodes can miss rare noise.
    """

    def __init__(self, study: Study, schedules: Sequence[Schedule]) -> None:
        shape = len(schedules), len(schedules[0].seeds)
        episode_indices = np.arange(shape[0] * shape[1]).reshape(shape)
        self._block_ids = assign_block_clusters(shape, get_block_size(study))
        self._case_ids: NDArray[np.intp] | None = None
        if has_fixed_cases(study) and schedules[0].factors:
            columns = (
                np.concatenate([schedule.factors[name] for schedule in schedules]) for name in schedules[0].factors
            )
            self._case_ids = _find_equal_rows(columns)[1].reshape(shape)
            first_indices, group_ids = _find_equal_rows([episode_indices.ravel() // shape[1], self._case_ids.ravel()])
            # For each episode, the index of the first episode of its case in its repeat.
            self._first_indices = first_indices[group_ids]

    def find_ids(self, outcome: str, *policy_outcomes: PolicyOutcomes) -> NDArray[np.intp] | None:
        """Return the cluster of each episode, indexed [repeat, episode], or None if episodes are independent.

        Args:
            outcome: The name of the outcome to be estimated.
            policy_outcomes: The outcomes of each policy that the estimate involves.
        """
        if self._case_ids is None:
            return self._block_ids
        # An outcome that never varied may be a rare random event, unless all other outcomes are deterministic too.
        is_clustered = self._is_function_of_case([outcomes[outcome] for outcomes in policy_outcomes])
        return self._case_ids if is_clustered or self.is_deterministic(*policy_outcomes) else None

    def is_deterministic(self, *policy_outcomes: PolicyOutcomes) -> bool:
        """Return whether the cases are fixed, some outcome varies between them, and none varies within a case."""
        return self._case_ids is not None and self._is_function_of_case(
            [values for outcomes in policy_outcomes for values in outcomes.values()]
        )

    def _is_function_of_case(self, samples: list[Float64Array]) -> bool:
        """Return whether none of `samples` varies within a case of a repeat, and at least one varies between cases."""
        return all(
            np.array_equal(values.ravel(), values.ravel()[self._first_indices], equal_nan=True) for values in samples
        ) and any(len(np.unique(values[0])) > 1 for values in samples)


def _find_equal_rows(columns: Any) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the index of the first occurrence of each distinct row of `columns`, and each row's distinct row index."""
    row_ids: Any = 0
    for column in columns:
        levels, level_indices = np.unique(column, return_inverse=True)
        _, first_indices, row_ids = np.unique(row_ids * len(levels) + level_indices, True, True)
    return first_indices, row_ids
