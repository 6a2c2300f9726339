"""Scenario discovery: a search for boxes in factor space where an outcome is low.

Half of the cases are used to find the boxes, and the other half to validate them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import BoolArray, Float64Array
from ..statistics import MeanEstimate, compute_standard_error
from .basis import is_numeric

BoxScorer = Callable[[Any, Any], Any]
"""Maps the sums and counts of the values in boxes to scores, where higher is better."""

_MAX_BOXES = 3
_MAX_RESTRICTIONS = 3
_REFINEMENT_SUPPORT = 0.3  # a box with a larger fraction of the episodes may contain a lower sub-box
_BIN_COUNT = 40  # per numeric factor, with edges at round numbers
# Minimum size of both a box and its complement, as a fraction of the episodes and as a count.
_MIN_SUPPORT = 0.02
_MIN_EPISODES = 8
_MIN_IMPROVEMENT_RATIO = 1.05  # the score ratio that justifies one more bound
_SPLIT_Z_THRESHOLD = 3.0  # standard errors for adding a restriction; high, because many are tested
_VALIDATION_Z_THRESHOLD = 2.5  # standard errors on the validation half, where few boxes are tested
_MAX_SEARCH_CASES = 30_000
_MIN_RELATIVE_DEFICIT = 0.5  # a later box's mean deficit, relative to the first box's
_MIN_UNCOVERED_FRACTION = 0.4  # the fraction of a later box that must lie outside earlier boxes


class FactorRestriction(NamedTuple):
    """The condition `low <= factor <= high`, where None is unbounded, or else `factor in choices`."""

    factor: str
    low: float | None = None
    high: float | None = None
    choices: tuple[Any, ...] = ()

    def compute_mask(self, column: NDArray[Any]) -> BoolArray:
        """Return which values of `column` satisfy the restriction."""
        if self.choices:
            return np.isin(column, self.choices)
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return (column >= low) & (column <= high)


class ScenarioBox(NamedTuple):
    """A hyperrectangle in factor space, with statistics from the validation episodes.

    Attributes:
        restrictions: The conditions whose conjunction defines the box.
        support: The fraction of the episodes that lie inside the box.
        inside_mean: The outcome's mean inside the box.
        outside_mean: The outcome's mean outside the box.
    """

    restrictions: list[FactorRestriction]
    support: float
    inside_mean: MeanEstimate
    outside_mean: MeanEstimate


class _BinnedFactor:
    """A factor whose values in `column` are discretized into bins.

    A restriction selects a contiguous range of numeric bins, or any subset of categories.
    """

    def __init__(self, name: str, column: NDArray[Any]) -> None:
        self._name = name
        self._is_numeric = is_numeric(column)
        levels, self.bin_indices = np.unique(column, return_inverse=True)
        self._lower_bounds = self._upper_bounds = levels.tolist()
        if column.dtype.kind == "f" and len(levels) <= _BIN_COUNT:
            adjacent_levels = list(itertools.pairwise(self._lower_bounds))
            self._lower_bounds = [None, *(_round_boundary(upper, lower) for lower, upper in adjacent_levels)]
            self._upper_bounds = [*(_round_boundary(lower, upper) for lower, upper in adjacent_levels), None]
        if self._is_numeric and len(levels) > _BIN_COUNT:
            edges = _compute_bin_edges(column)
            self.bin_indices = np.searchsorted(edges, column, "right")
            self._lower_bounds = [None, *edges]
            self._upper_bounds = [*(edge - 1 if column.dtype.kind != "f" else edge for edge in edges), None]
        self.bin_count = len(self._lower_bounds)

    def find_best_bins(
        self, episode_mask: BoolArray, values: Float64Array, scorer: BoxScorer
    ) -> tuple[float, BoolArray]:
        """Return the highest score over the episodes in `episode_mask`, and the mask of the bins that attain it."""
        bin_indices = self.bin_indices[episode_mask]
        sums = np.bincount(bin_indices, values[episode_mask], self.bin_count)
        counts = np.bincount(bin_indices, minlength=self.bin_count)
        order = np.arange(self.bin_count)
        if not self._is_numeric:
            order = np.argsort(np.where(counts > 0, sums / np.maximum(counts, 1), np.inf), kind="stable")
        sums, counts = (np.append(0, bin_totals[order].cumsum()) for bin_totals in (sums, counts))
        starts = np.arange(self.bin_count if self._is_numeric else 1)[:, None]
        scores = scorer(sums - sums[starts], counts - counts[starts])
        if self._is_numeric:  # penalize ranges that need both a lower and an upper bound
            scores[1:, :-1] /= _MIN_IMPROVEMENT_RATIO
        start, end = np.unravel_index(scores.argmax(), scores.shape)
        return float(scores[start, end]), np.isin(np.arange(self.bin_count), order[start:end])

    def to_restriction(self, bin_mask: BoolArray) -> FactorRestriction:
        bin_indices = np.flatnonzero(bin_mask)
        if not self._is_numeric:
            return FactorRestriction(self._name, choices=tuple(self._lower_bounds[index] for index in bin_indices))
        low = self._lower_bounds[bin_indices[0]]
        high = self._upper_bounds[bin_indices[-1]]
        return FactorRestriction(self._name, None if bin_mask[0] else low, None if bin_mask[-1] else high)


def _round_boundary(value: float, adjacent_value: float) -> float:
    """Return `value` if rounding preserves it, or else the rounded midpoint of `value` and `adjacent_value`."""
    decimals = -math.floor(math.log10(abs(value - adjacent_value) / 2))
    return value if round(value, decimals + 1) == value else round((value + adjacent_value) / 2, decimals) + 0


def _compute_bin_edges(column: NDArray[Any]) -> list[Any]:
    """Return the quantiles of `column`, each rounded to the fewest digits that separate it from its neighbors."""
    quantiles = np.unique(np.quantile(column, np.linspace(0, 1, _BIN_COUNT + 1), method="nearest")).tolist()
    edges = {
        round(value, -math.floor(math.log10(min(value - previous, following - value)))) + 0
        for previous, value, following in zip(quantiles, quantiles[1:], quantiles[2:], strict=False)
    }
    return sorted(edge for edge in edges if quantiles[0] < edge <= quantiles[-1])


class ScenarioDiscovery:
    """A greedy search for boxes (hyperrectangles in factor space) with a low outcome, with split-half validation.

    Each case is one sample, and all its episodes are in the same half. In a full factorial design, which needs no
    interpolation between cases, each cluster is one sample.

    Args:
        factor_values: Each factor's values, indexed [repeat, episode].
        case_ids: Each episode's case index, with the same shape. Cases must be numbered in random order.
        cluster_ids: Each episode's cluster index, with the same shape, or None if all episodes are independent.
    """

    def __init__(
        self,
        factor_values: Mapping[str, NDArray[Any]],
        case_ids: NDArray[np.intp],
        cluster_ids: NDArray[np.intp] | None = None,
    ) -> None:
        self._factor_values = factor_values
        level_counts = [len(np.unique(column.ravel()[:_MAX_SEARCH_CASES])) for column in factor_values.values()]
        is_full_factorial = math.prod(level_counts) <= case_ids.max() + 1
        if is_full_factorial:
            if cluster_ids is None:
                cluster_ids = np.arange(case_ids.size).reshape(case_ids.shape)
            case_ids = np.random.default_rng(0).permutation(cluster_ids.max() + 1)[cluster_ids]
        self._case_ids = case_ids
        self._validation_mask: BoolArray = case_ids % 2 == 1
        self._search_mask = ~self._validation_mask & (case_ids < 2 * _MAX_SEARCH_CASES)
        self._binned_factors = [
            _BinnedFactor(name, column[self._search_mask]) for name, column in factor_values.items()
        ]

    def find_lowest_boxes(
        self,
        values: Float64Array,
        estimate_mean: Callable[[BoolArray], MeanEstimate],
        threshold_fraction: float | None = None,
    ) -> list[ScenarioBox]:
        """Find the boxes in which `values` are lowest, and return those that pass validation.

        Args:
            values: The outcome, indexed [repeat, episode].
            estimate_mean: Estimates the outcome's mean over the episodes in a mask.
            threshold_fraction: If given, maximize the total deficit below this fraction of the overall mean. By
                default, maximize the contrast between the inside and the outside of a box.
        """
        values = _replace_infinities(values)
        is_finite = np.isfinite(values)
        validation_mask = self._validation_mask & is_finite
        search_mask = self._search_mask & is_finite
        if min(validation_mask.sum(), search_mask.sum()) < 2 * _MIN_EPISODES or not np.ptp(values[search_mask]):
            return []
        search_mean = values[search_mask].mean()
        threshold = search_mean if threshold_fraction is None else threshold_fraction * max(search_mean, 0)
        values = (values - threshold) / np.ptp(values[search_mask])
        boxes = []
        uncovered_mask = validation_mask
        candidates = self._iter_candidate_boxes(values[self._search_mask], use_contrast=threshold_fraction is None)
        for restrictions, is_refinement in candidates:
            masks = [restriction.compute_mask(self._factor_values[restriction.factor]) for restriction in restrictions]
            box_mask = validation_mask & np.all(masks, axis=0)
            comparison_mask = validation_mask & ~uncovered_mask if is_refinement else uncovered_mask
            if _is_significantly_lower(
                values, self._case_ids, comparison_mask & box_mask, comparison_mask & ~box_mask, _VALIDATION_Z_THRESHOLD
            ):
                support = float(box_mask.sum() / validation_mask.sum())
                inside_mean = estimate_mean(box_mask)
                outside_mean = estimate_mean(validation_mask & ~box_mask)
                boxes.append(ScenarioBox(restrictions, support, inside_mean, outside_mean))
            uncovered_mask = uncovered_mask & ~box_mask
        return boxes

    def _iter_candidate_boxes(
        self, values: Float64Array, use_contrast: bool
    ) -> Iterator[tuple[list[FactorRestriction], bool]]:
        """Yield (restrictions, is_refinement) by sequential covering, for boxes with a negative mean of `values`.

        A refinement is a sub-box of a large first box.
        """
        is_finite = np.isfinite(values)
        uncovered_mask = is_finite
        min_episode_count = max(_MIN_EPISODES, _MIN_SUPPORT * is_finite.sum())
        first_box_mean = 0.0
        for _ in range(_MAX_BOXES):
            scorer = _create_box_scorer(int(uncovered_mask.sum()), min_episode_count, use_contrast)
            bin_masks = self._grow_box(values, uncovered_mask, scorer)
            if not bin_masks:
                return
            box_mask = is_finite & self._compute_box_mask(bin_masks)
            box_values = values[box_mask & uncovered_mask]
            if (
                box_values.mean() > _MIN_RELATIVE_DEFICIT * first_box_mean
                or len(box_values) < _MIN_UNCOVERED_FRACTION * box_mask.sum()
            ):
                return
            yield self._build_restrictions(bin_masks), False
            if use_contrast and not first_box_mean and box_mask.sum() > _REFINEMENT_SUPPORT * is_finite.sum():
                inner_scorer = _create_box_scorer(len(box_values), min_episode_count, use_contrast=True)
                inner_bin_masks = self._grow_box(values - box_values.mean(), box_mask, inner_scorer)
                refined_bin_masks = bin_masks | {
                    factor: bin_mask & bin_masks.get(factor, True) for factor, bin_mask in inner_bin_masks.items()
                }
                if inner_bin_masks and len(refined_bin_masks) <= _MAX_RESTRICTIONS:
                    yield self._build_restrictions(refined_bin_masks), True
            uncovered_mask = uncovered_mask & ~box_mask
            first_box_mean = first_box_mean or box_values.mean()

    def _build_restrictions(self, bin_masks: Mapping[int, BoolArray]) -> list[FactorRestriction]:
        return [self._binned_factors[factor].to_restriction(bin_mask) for factor, bin_mask in bin_masks.items()]

    def _compute_box_mask(self, bin_masks: Mapping[int, BoolArray], excluded_factor_index: int | None = None) -> Any:
        """Return which search episodes lie in the box, ignoring any restriction on `excluded_factor_index`."""
        episode_masks = [
            bin_mask[self._binned_factors[factor].bin_indices]
            for factor, bin_mask in bin_masks.items()
            if factor != excluded_factor_index
        ]
        return np.all(episode_masks, axis=0)

    def _grow_box(self, values: Float64Array, episode_mask: BoolArray, scorer: BoxScorer) -> dict[int, BoolArray]:
        """Build a box greedily, and return the bin mask of each restricted factor by factor index.

        After a restriction is added, all restrictions are reoptimized by two passes of coordinate ascent.
        """
        bin_masks: dict[int, BoolArray] = {}
        best_score = 0.0
        for _ in range(min(_MAX_RESTRICTIONS, len(self._binned_factors))):
            box_mask = episode_mask & self._compute_box_mask(bin_masks)
            candidates = {
                index: bins.find_best_bins(box_mask, values, scorer)
                for index, bins in enumerate(self._binned_factors)
                if index not in bin_masks
            }
            factor = max(candidates, key=lambda factor_index: candidates[factor_index][0])
            score, bin_mask = candidates[factor]
            if score <= best_score * _MIN_IMPROVEMENT_RATIO:
                break
            candidate_mask = self._compute_box_mask({factor: bin_mask})
            case_ids = self._case_ids[self._search_mask]
            if not _is_significantly_lower(
                values, case_ids, box_mask & candidate_mask, box_mask & ~candidate_mask, _SPLIT_Z_THRESHOLD
            ):
                break
            bin_masks[factor] = bin_mask
            for factor_index in [*bin_masks] * 2:
                relaxed_mask = episode_mask & self._compute_box_mask(bin_masks, excluded_factor_index=factor_index)
                binned_factor = self._binned_factors[factor_index]
                _, bin_masks[factor_index] = binned_factor.find_best_bins(relaxed_mask, values, scorer)
            box_mask = episode_mask & self._compute_box_mask(bin_masks)
            best_score = float(scorer(values[box_mask].sum(), box_mask.sum()))
        return {factor: bins for factor, bins in bin_masks.items() if not bins.all()}


def _replace_infinities(values: Float64Array) -> Float64Array:
    """Return the sign of each infinite value and 0 for each finite one, if any is infinite: those decide every mean."""
    return np.asarray(np.sign(values) * np.isinf(values)) if np.isinf(values).any() else values


def _create_box_scorer(episode_count: int, min_episode_count: float, use_contrast: bool) -> BoxScorer:
    """Return a scorer of a box's total deficit, or with `use_contrast` of the variance that the split explains."""

    def score_boxes(value_sums: Any, episode_counts: Any) -> Any:
        is_valid = (
            (episode_counts >= min_episode_count)
            & (episode_count - episode_counts >= min_episode_count)
            & (value_sums < 0)
        )
        scores = (
            value_sums**2 / np.where(is_valid, episode_counts * (episode_count - episode_counts), 1)
            if use_contrast
            else -value_sums
        )
        return np.where(is_valid, scores, 0.0)

    return score_boxes


def _is_significantly_lower(
    values: Float64Array,
    case_ids: NDArray[np.intp],
    inside_mask: BoolArray,
    outside_mask: BoolArray,
    z_threshold: float,
) -> bool:
    """Return whether the case means inside are lower than those outside by `z_threshold` standard errors."""
    samples = []
    for mask in (inside_mask, outside_mask):
        counts = np.bincount(case_ids[mask])
        samples.append(np.bincount(case_ids[mask], values[mask])[counts > 0] / counts[counts > 0])
    if min(map(len, samples)) < _MIN_EPISODES // 2:
        return False
    welch_error = math.hypot(*(compute_standard_error(sample)[0] for sample in samples))
    # A few cases may agree by chance, so the standard error of the pooled sample is a lower bound.
    pooled_error = np.concatenate(samples).std() * math.sqrt(sum(1 / len(sample) for sample in samples))
    return bool(samples[1].mean() - samples[0].mean() > z_threshold * max(welch_error, pooled_error))
