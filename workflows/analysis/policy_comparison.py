"""Comparisons of two policies or rule lists on the test episodes that they share."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..statistics import TAIL_PROBABILITY, GainEstimate
from .distributions import PairedScores
from .result_store import PolicyRef
from .study_results import StudyResults


class PolicyKey(NamedTuple):
    """A policy over all repeats or, if `method` is not "", the rule lists that this extractor made from it."""

    name: str
    method: str = ""


class PolicyComparison:
    """A comparison of `values` of the measure with `reference_values`, both indexed [repeat, episode].

    `cluster_ids` is as in `estimate_mean`.
    """

    def __init__(
        self, results: StudyResults, values: Float64Array, reference_values: Float64Array, cluster_ids: Any
    ) -> None:
        self._results = results
        self.values = values
        self.reference_values = reference_values
        sign = results.objective_sign
        self.paired_scores = PairedScores(sign * values, sign * reference_values, cluster_ids)

    @classmethod
    def from_keys(
        cls, results: StudyResults, first: PolicyKey, second: PolicyKey, repeat_numbers: list[int] | None = None
    ) -> Self:
        """Compare `first` with `second` in `repeat_numbers`, by default in all repeats in which both exist."""
        repeat_numbers = repeat_numbers or list_common_repeats(results, first, second)
        measure = results.objective.measure
        values, reference_values = (
            np.array(
                [results.store.get_test_outcomes(PolicyRef(name, repeat, method))[measure] for repeat in repeat_numbers]
            )[:, : results.test_episode_count]
            for name, method in (first, second)
        )
        cluster_ids = results.get_cluster_ids(measure, first.name, second.name)
        if cluster_ids is not None:
            cluster_ids = cluster_ids[np.subtract(repeat_numbers, 1)]
        return cls(results, values, reference_values, cluster_ids)

    @classmethod
    def from_names(cls, results: StudyResults, policy_name: str, reference_name: str) -> Self:
        return cls.from_keys(results, PolicyKey(policy_name), PolicyKey(reference_name))

    def estimate_gain(self, comparison_count: int = 1) -> GainEstimate:
        """Estimate the gain in the mean, with a Bonferroni correction for `comparison_count` comparisons."""
        return self._results.compare_values(
            self.values, self.reference_values, self.paired_scores.cluster_ids, TAIL_PROBABILITY / comparison_count
        )

    @cached_property
    def gain(self) -> GainEstimate:
        return self.estimate_gain()

    @cached_property
    def contradicts_median(self) -> bool:
        """Whether the policy with the worse mean has a significantly better median. A rate has no useful median."""
        return not self._results.is_binary_measure and self.paired_scores.contradicts_median(self.gain.gain)

    @cached_property
    def contradicts_win_rate(self) -> bool:
        """Whether the policy with the worse mean wins significantly more episodes than it loses."""
        return self.paired_scores.contradicts_win_rate(self.gain.gain)


def list_common_repeats(results: StudyResults, *keys: PolicyKey) -> list[int]:
    """Return the numbers of the repeats in which all `keys` exist. An extractor may not apply in every repeat."""
    return [
        repeat
        for repeat in results.repeat_numbers
        if all(not method or PolicyRef(name, repeat, method) in results.rule_set_refs for name, method in keys)
    ]


def list_comparable_pairs(results: StudyResults) -> list[tuple[PolicyKey, PolicyKey]]:
    """Return every two policies or rule lists that share a repeat. A learner comes before a baseline in its pair."""
    names = dict.fromkeys([*results.learner_names, *reversed(results.policy_names)])
    rule_keys = dict.fromkeys(PolicyKey(ref.name, ref.method) for ref in results.rule_set_refs)
    pairs = itertools.combinations([*rule_keys, *map(PolicyKey, names)], 2)
    return [pair for pair in pairs if list_common_repeats(results, *pair)]
