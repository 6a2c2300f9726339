"""Sensitivity of a study's outcomes to its factors: Sobol indices, marginal means and scenario discovery."""

import itertools
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array
from ..config.cases import get_factor_domains, match_name
from ..sensitivity.analyzer import MAX_FIT_POINTS, SobolAnalyzer
from ..sensitivity.basis import is_numeric
from ..sensitivity.binning import Bin, Binning
from ..sensitivity.scenario_discovery import ScenarioBox, ScenarioDiscovery
from ..sensitivity.sobol import SobolIndices, SobolResult
from ..statistics import MeanEstimate
from .study_results import StudyResults

GAIN_OUTCOME = "gain over the baseline"
"""A pseudo-outcome: the amount by which a policy's measure is better than the baseline's in each episode."""

_CURVE_BINS = 8
_HEATMAP_BINS = 5
_BINNING_CACHE_SIZE = 8
_TOTAL_POINT_BUDGET = 400_000  # Divided among all metamodel fits of a study.
_MIN_POINTS_PER_FIT = 6000
# If an outcome takes one value more often than this, a few probe episodes may fail to show that it is noisy.
_MAX_MODE_FRACTION = 0.8
_LOW_GAIN_FRACTION = 0.25  # Scenario discovery first targets cases below this fraction of the overall gain.


class HeatmapData(NamedTuple):
    """Means and episode counts over two binned factors, indexed [y bin, x bin]. An empty cell has the mean NaN."""

    x_bins: list[Bin]
    y_bins: list[Bin]
    means: Float64Array
    episode_counts: NDArray[np.intp]


class SensitivityAnalysis:
    """The dependence of each response on the factors. A response is a pair (policy name, outcome).

    Args:
        results: The study's results. Sobol indices in its store are reused instead of recomputed.
        factor_values: The values of each factor that varies, indexed [repeat, episode].
    """

    def __init__(self, results: StudyResults, factor_values: dict[str, NDArray[Any]]) -> None:
        self._results = results
        self._factor_values = factor_values
        self.factor_names = list(factor_values)
        self.is_numeric_by_factor = {factor: is_numeric(values) for factor, values in factor_values.items()}
        self._sobol_cache = {
            (policy_name, outcome): SobolResult.from_list(serialized)
            for policy_name, outcome, serialized in results.store.get_sobol_results().get("effects", ())
        }
        self._get_binning = lru_cache(_BINNING_CACHE_SIZE)(
            lambda factor, max_bins: Binning.from_column(factor_values[factor], max_bins, _CURVE_BINS)
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the Sobol indices of every response."""
        return {
            "effects": [[*response, self.get_sobol_result(*response).to_list()] for response in self.iter_responses()]
        }

    def iter_responses(self) -> Iterator[tuple[str, str]]:
        """Yield each policy name with each outcome and, except for the baseline, with `GAIN_OUTCOME`."""
        for policy_name in self._results.policy_names:
            yield from ((policy_name, outcome) for outcome in self._results.outcome_names)
            if policy_name != self._results.baseline_name:
                yield policy_name, GAIN_OUTCOME

    def _get_response_values(self, policy_name: str, outcome: str) -> Float64Array:
        results = self._results
        if outcome == GAIN_OUTCOME:
            return results.compute_episode_gains(policy_name)
        return results.get_outcome_values(policy_name, outcome)

    def _estimate_mean(self, policy_name: str, outcome: str, mask: Any) -> MeanEstimate:
        if outcome != GAIN_OUTCOME:
            return self._results.estimate_mean(policy_name, outcome, mask)
        count = int(np.count_nonzero(mask & ~np.isnan(self._get_response_values(policy_name, GAIN_OUTCOME))))
        return MeanEstimate(*self._results.estimate_gain(policy_name, mask), count)

    @cached_property
    def _analyzer(self) -> SobolAnalyzer:
        max_points = np.clip(
            _TOTAL_POINT_BUDGET // len(list(self.iter_responses())), _MIN_POINTS_PER_FIT, MAX_FIT_POINTS
        )
        study = self._results.study
        nonuniform_factors = [
            name
            for name, domain in get_factor_domains(study, self._results.description, "test").items()
            if not (domain.is_uniform or domain.levels or study.design == "factorial")
        ]
        columns = {name: column.ravel() for name, column in self._factor_values.items()}
        return SobolAnalyzer(columns, int(max_points), nonuniform_factors)

    @property
    def correlated_pairs(self) -> list[tuple[str, str, float]]:
        """The factors that are correlated in the design, as (first factor, second factor, correlation)."""
        return self._analyzer.correlated_pairs

    def get_sobol_result(self, policy_name: str, outcome: str) -> SobolResult:
        """Return the Sobol indices of a response, fitting its metamodel on first use."""
        if (policy_name, outcome) not in self._sobol_cache:
            values = self._get_response_values(policy_name, outcome).ravel()
            results = self._results
            is_deterministic = results.duplicate_episode_count > 0 or (
                results.is_deterministic and _has_no_dominant_value(values)
            )
            self._sobol_cache[policy_name, outcome] = self._analyzer.analyze_outcome(
                values, is_deterministic, len(results.outcome_names)
            )
        return self._sobol_cache[policy_name, outcome]

    @cached_property
    def bins_by_factor(self) -> dict[str, list[Bin]]:
        """The bins of each factor that `compute_marginal_means` uses."""
        return {
            factor: Binning.from_column(column, _CURVE_BINS, _CURVE_BINS).bins
            for factor, column in self._factor_values.items()
        }

    def compute_marginal_means(self, policy_name: str, outcome: str, factor: str) -> list[MeanEstimate]:
        """Compute the mean of `outcome` in each bin of `factor`."""
        bins, bin_indices = self._get_binning(factor, _CURVE_BINS)
        return [self._estimate_mean(policy_name, outcome, bin_indices == bin_index) for bin_index in range(len(bins))]

    @cached_property
    def heatmap_factors(self) -> tuple[str, str] | None:
        """The x and y factors of the heat maps, or None if only one factor varies.

        They are the study's `landscape`, or else are selected from the first response with Sobol indices, starting
        with the main policy's measure: the pair that interacts most or, if none does, the pair that explains most.
        """
        results = self._results
        requested_factors = [match_name(name, self.factor_names) for name in results.study.landscape or ()]
        if len(set(requested_factors).intersection(self.factor_names)) == 2:
            return requested_factors[0], requested_factors[1]
        if len(self.factor_names) <= 2:
            return (self.factor_names[0], self.factor_names[1]) if len(self.factor_names) == 2 else None
        measure = results.objective.measure
        for response in ((results.main_policy, measure), (results.baseline_name, measure), *self.iter_responses()):
            if (sobol_result := self.get_sobol_result(*response)).sobol_indices:
                interactions = sobol_result.major_interactions
                return interactions[0][:2] if interactions else _select_dominant_pair(sobol_result)
        return self.factor_names[0], self.factor_names[1]

    def compute_heatmap(self, policy_name: str, outcome: str) -> HeatmapData:
        """Compute the mean of `outcome` in each cell of the grid of `heatmap_factors`."""
        assert self.heatmap_factors
        x_binning, y_binning = (self._get_binning(factor, _HEATMAP_BINS) for factor in self.heatmap_factors)
        values = self._get_response_values(policy_name, outcome)
        shape = (len(y_binning.bins), len(x_binning.bins))
        has_value = ~np.isnan(values)
        cell_indices = (y_binning.bin_indices * shape[1] + x_binning.bin_indices)[has_value]
        counts = np.bincount(cell_indices, minlength=shape[0] * shape[1])
        means = np.bincount(cell_indices, values[has_value], len(counts)) / np.where(counts > 0, counts, np.nan)
        return HeatmapData(x_binning.bins, y_binning.bins, means.reshape(shape), counts.reshape(shape))

    @cached_property
    def _scenario_discovery(self) -> ScenarioDiscovery:
        shape = self._factor_values[self.factor_names[0]].shape
        results = self._results
        cluster_ids = results.get_cluster_ids(results.objective.measure, results.main_policy)
        return ScenarioDiscovery(self._factor_values, self._analyzer.case_ids.reshape(shape), cluster_ids)

    def find_boxes(self, policy_name: str, outcome: str, find_highest: bool = False) -> list[ScenarioBox]:
        """Find the boxes of factor space in which `outcome` is lowest or, with `find_highest`, highest.

        The box with the most extreme mean is first.
        """
        sign = -1 if find_highest else 1
        boxes = self._scenario_discovery.find_lowest_boxes(
            sign * self._get_response_values(policy_name, outcome), partial(self._estimate_mean, policy_name, outcome)
        )
        return sorted(boxes, key=lambda box: sign * box.inside_mean.mean)

    @cached_property
    def failure_boxes(self) -> list[ScenarioBox]:
        """The boxes of factor space in which the main policy's measure is worst."""
        results = self._results
        return self.find_boxes(results.main_policy, results.objective.measure, find_highest=results.objective_sign < 0)

    @cached_property
    def extreme_boxes(self) -> dict[str, list[ScenarioBox]]:
        """`failure_boxes` by the direction of the measure, "low" or "high". Without an objective, it has both."""
        results = self._results
        if results.has_objective:
            return {"low" if results.objective.is_maximized else "high": self.failure_boxes}
        response = results.main_policy, results.objective.measure
        return {"low": self.find_boxes(*response), "high": self.find_boxes(*response, find_highest=True)}

    @cached_property
    def low_gain_boxes(self) -> list[ScenarioBox]:
        """The boxes of factor space in which the main learner's gain is less than half of its gain outside the box.

        The search first targets gains below `_LOW_GAIN_FRACTION` of the mean, and falls back to the lowest gains.
        """
        if (learner_name := self._results.study.main_learner) is None:
            return []
        for threshold_fraction in (_LOW_GAIN_FRACTION, None):
            boxes = self._scenario_discovery.find_lowest_boxes(
                self._get_response_values(learner_name, GAIN_OUTCOME),
                partial(self._estimate_mean, learner_name, GAIN_OUTCOME),
                threshold_fraction,
            )
            if boxes := [box for box in boxes if box.outside_mean.mean > max(2 * box.inside_mean.mean, 0)]:
                return boxes
        return []


def find_varying_factors(results: StudyResults) -> dict[str, NDArray[Any]]:
    """Return the values, indexed [repeat, episode], of each factor that varies between test episodes."""
    values_by_factor = {factor: results.get_factor_values(factor) for factor in results.test_schedules[1].factors}
    return {factor: values for factor, values in values_by_factor.items() if (values != values.flat[0]).any()}


def _has_no_dominant_value(values: Float64Array) -> bool:
    """Return whether the mode makes up at most `_MAX_MODE_FRACTION` of the finite `values`."""
    counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
    return bool(counts.max(initial=0) <= _MAX_MODE_FRACTION * counts.sum())


def _select_dominant_pair(sobol_result: SobolResult) -> tuple[str, str]:
    """Select the two factors with the largest sum of first- and second-order indices. Total indices break ties."""
    interaction_indices = {frozenset(pair[:2]): pair.second_order for pair in sobol_result.interactions}

    def score_pair(pair: tuple[SobolIndices, SobolIndices]) -> float:
        joint_index = interaction_indices.get(frozenset(indices.factor for indices in pair), 0) + sum(
            indices.first_order for indices in pair
        )
        return joint_index + sum(indices.total for indices in pair) / 10

    first, second = max(itertools.combinations(sobol_result.sobol_indices, 2), key=score_pair)
    return first.factor, second.factor
