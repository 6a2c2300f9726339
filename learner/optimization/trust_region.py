"""Bayesian optimization of a controller's numbers, by Thompson sampling in a shrinking trust region."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array
from ..policies import Policy, Signature
from ..training.arena import Arena
from ..training.episodes import Episodes
from ..trajectories.schedule import sample_latin_hypercube
from .bayesian_optimizer import drop_duplicate_rows
from .paired_surrogate import PairedSurrogate
from .pareto import compute_nondominated_mask

_MAX_OBSERVATIONS = 400  # a larger budget increases the number of episodes in a block instead
_MAX_FITTED_OBSERVATIONS = 200  # the nearest to the center; the cost of a fit is cubic in this number
_OBSERVATIONS_PER_BLOCK = 4  # enough to cancel the block's effect, few enough to vary the cases
_MIN_BLOCK_COUNT = 3
_USAGE_OFFSET = 0.3  # in observations; lets the weights decide among unused blocks
_ITERATION_COUNT = 24
_MIN_ITERATION_COUNT = 4  # if `parallel_episodes` enlarges the batches
_MIN_BATCH_SIZE = 4  # observations
_DESIGN_FRACTION = 0.2  # of the observations
_MAX_GLOBAL_DIMENSIONS = 4  # with more, the initial trust region is smaller than the unit cube
_FINAL_RADIUS = 0.15
_MIN_STEP_FRACTION = 0.05  # of the radius
_CANDIDATE_COUNT = 300
_MAX_EXTRA_DIMENSIONS = 4  # the mean number that a neighbor changes besides one is uniform up to this
_LOCAL_SEARCH_ROUNDS = 3
_PESSIMISM = 1.0  # posterior standard deviations by which a recommendation is penalized
# Feasibility is later verified on about this fraction of the budget, and needs this many standard errors of slack.
_VERIFICATION_FRACTION = 1 / 15
_VERIFICATION_Z_SCORE = 2.0
_MARGIN_FACTORS = (1, 2, 0.3, 4)  # the surrogate can misjudge a constraint, so finalists have several margins
_FRONT_DIRECTION_COUNT = 12
_WEIGHTED_SUM_FRACTION = 0.05  # of the augmented Chebyshev scalarization
_MIN_STEP_COUNT = 300  # the number of decimals must divide a range into at least this many steps
_SWEEP_POINT_COUNT = 21


class TrustRegionSearch:
    """Searches for the best values of `numbers`.

    Each objective and constraint has its own surrogate. An observation is the mean result of one set of values in one
    block of episodes, and several sets share each block. All arrays of values are indexed [set, number].

    Args:
        arena: Supplies the objectives and constraints. Its budget, of at least one episode, sets the block size.
        numbers: Has an output for each number.
        build_policy: Returns a population with a member for each set of values.
        initial_values: The sets to evaluate first. The search starts around the first.
    """

    def __init__(
        self,
        arena: Arena,
        numbers: Signature,
        build_policy: Callable[[Float64Array], Policy],
        initial_values: Float64Array,
    ) -> None:
        self._numbers = numbers
        self._build_policy = build_policy
        self._initial_values = initial_values
        self._dimension_count = dimension_count = len(numbers.outputs)
        self._block_size = max(math.ceil(arena.remaining / _MAX_OBSERVATIONS), 1)
        constraints = arena.objective.constraints
        self._lower_bounds = np.array([constraint.criterion.sign * constraint.bound for constraint in constraints])
        self._objective_count = len(arena.objective.tradeoff) or 1
        self._surrogates = [PairedSurrogate(dimension_count) for _ in range(self._objective_count + len(constraints))]
        self._blocks: list[Episodes] = []
        self._values = np.empty((0, dimension_count))
        self._block_ids = np.empty(0, np.intp)
        self._scores = np.empty((len(self._surrogates), 0))  # [criterion, observation]
        self._initial_radius = min(_MAX_GLOBAL_DIMENSIONS / dimension_count, 1) ** 0.5
        self._centers = initial_values[:1]

    def can_spend_budget(self, episode_count: int) -> bool:
        """Return whether the block size suits `episode_count` more episodes."""
        return episode_count <= _MAX_OBSERVATIONS * self._block_size

    def run_search(self, arena: Arena) -> None:
        """Spend the budget of `arena`. A later call continues the search."""
        self._arena = arena
        self._observation_budget = budget = len(self._values) + arena.remaining // self._block_size
        verification_count = max(_VERIFICATION_FRACTION * arena.remaining, 1)
        self._margin = _VERIFICATION_Z_SCORE * (self._block_size / verification_count) ** 0.5
        if not len(self._values):
            self._evaluate_initial_design()
        batch_size = max(math.ceil(budget / _ITERATION_COUNT), _MIN_BATCH_SIZE)
        batch_size = arena.compute_batch_size(batch_size * self._block_size, _MIN_ITERATION_COUNT) // self._block_size
        while remaining_count := budget - len(self._values):
            values = self._suggest_values(min(batch_size, remaining_count))
            arena.recommend_policy(self._build_policy(self._centers[:1]))
            self._evaluate_values(values, self._assign_blocks(values))

    def _evaluate_initial_design(self) -> None:
        budget = self._observation_budget
        design_size = min(math.ceil(_DESIGN_FRACTION * budget), 10 * self._dimension_count)
        anchors = np.repeat(self._initial_values, _MIN_BLOCK_COUNT, axis=0)
        design = np.vstack([anchors, self._sample_region(design_size)])[:budget]
        block_count = max(len(design) // _OBSERVATIONS_PER_BLOCK, _MIN_BLOCK_COUNT)
        self._evaluate_values(design, np.arange(len(design)) % block_count)

    @property
    def _radius(self) -> float:
        """Half the side of the trust region, which shrinks geometrically as the budget is spent."""
        progress = len(self._values) / self._observation_budget
        return float(self._initial_radius * min(_FINAL_RADIUS / self._initial_radius, 1) ** progress)

    def _to_values(self, points: Float64Array) -> Float64Array:
        """Convert `points` of the unit cube to values, rounded for readability."""
        values = self._numbers.at(points)
        for column, domain in zip(values.T, self._numbers.outputs.values(), strict=True):
            width = domain.low if domain.scale == "log" else domain.high - domain.low
            column[:] = column.round(math.ceil(math.log10(_MIN_STEP_COUNT / width))).clip(domain.low, domain.high)
        return values

    def _sample_region(self, sample_count: int) -> Float64Array:
        """Return a Latin hypercube sample of the trust region around the first center."""
        center = self._numbers.to_fractions(self._centers[0])
        low, high = (center - self._radius).clip(0), (center + self._radius).clip(max=1)
        return self._to_values(low + (high - low) * sample_latin_hypercube(self._arena.rng, sample_count, len(center)))

    def _sample_neighbors(self, centers: Float64Array, sample_count: int) -> Float64Array:
        """Return copies of `centers` that are perturbed in a few dimensions by log-uniform steps."""
        rng = self._arena.rng
        parents = np.resize(centers, (sample_count, self._dimension_count))
        step_sizes = self._radius * _MIN_STEP_FRACTION ** rng.random((sample_count, 1))
        points = self._numbers.to_fractions(parents) + step_sizes * rng.standard_normal(parents.shape)
        # A user's number is often exactly on a limit, so many neighbors must leave it unchanged.
        extra_counts = rng.uniform(0, min(_MAX_EXTRA_DIMENSIONS, self._dimension_count), (sample_count, 1))
        draws = rng.random(parents.shape) * self._dimension_count
        is_perturbed = (draws < extra_counts) | (draws == draws.min(axis=1, keepdims=True))
        return np.where(is_perturbed, self._to_values(points), parents)

    def _assign_blocks(self, values: Float64Array) -> NDArray[np.intp]:
        """Return for each set of `values` the block that has the fewest observations near it, relative to its weight.

        As in Neyman allocation, a block's weight is the scale of its scores, so severe episodes are replayed more.
        """
        points = self._numbers.to_fractions(np.vstack([self._values, values]))
        block_count = max(len(points) // _OBSERVATIONS_PER_BLOCK, len(self._blocks))
        block_ids = self._block_ids
        new_points = points[len(block_ids) :]
        weights = np.mean(
            [surrogate.compute_block_weights(new_points, block_count) for surrogate in self._surrogates], axis=0
        )
        for correlations, block_weights in zip(
            self._surrogates[0].compute_correlations(new_points, points), weights, strict=True
        ):
            usage = np.bincount(block_ids, correlations[: len(block_ids)] ** 2, block_count)
            block_ids = np.append(block_ids, ((usage + _USAGE_OFFSET) / block_weights).argmin())
        return block_ids[len(self._block_ids) :]

    def _evaluate_values(self, values: Float64Array, block_ids: NDArray[np.intp]) -> None:
        """Play each set of `values` in its block, then update the surrogates and the centers."""
        arena = self._arena
        self._blocks += [arena.draw(self._block_size) for _ in range(len(self._blocks), block_ids.max() + 1)]
        blocks = [self._blocks[block_id] for block_id in block_ids]
        episodes = Episodes(np.hstack([block.case for block in blocks]), np.hstack([block.seed for block in blocks]))
        results = arena.play(self._build_policy(values), episodes, np.arange(len(values)).repeat(self._block_size))
        scores = [criterion.compute_scores(results.outcomes) for criterion in arena.objective.tradeoff]
        scores = scores or [results.score]
        scores += [constraint.criterion.compute_scores(results.outcomes) for constraint in arena.objective.constraints]
        self._scores = np.hstack([self._scores, np.reshape(scores, (len(scores), len(values), -1)).mean(axis=2)])
        self._values = np.vstack([self._values, values])
        self._block_ids = np.append(self._block_ids, block_ids)
        points = self._numbers.to_fractions(self._values)
        distances = np.linalg.norm(points[:, None] - self._numbers.to_fractions(self._centers), axis=2).min(axis=1)
        indices = np.argsort(distances, kind="stable")[:_MAX_FITTED_OBSERVATIONS]
        for surrogate, criterion_scores in zip(self._surrogates, self._scores, strict=True):
            surrogate.fit_observations(points[indices], self._block_ids[indices], criterion_scores[indices])
        self._fitted_values = drop_duplicate_rows(self._values[np.sort(indices)])
        means = self._predict_criteria(self._fitted_values)[: self._objective_count]
        front = means[:, compute_nondominated_mask(means.T)]
        self._ideal_point, self._front_ranges = front.max(axis=1), np.where(np.ptp(front, 1) > 0, np.ptp(front, 1), 1)
        self._centers = self._select_best_values(self._fitted_values)

    def _predict_criteria(
        self, values: Float64Array, deviations: Float64Array | None = None, margin_factor: float = 1
    ) -> Float64Array:
        """Return the mean of each objective and then the slack of each constraint, indexed [criterion, set]."""
        points = self._numbers.to_fractions(values)
        rows = []
        for index, surrogate in enumerate(self._surrogates):
            scores = surrogate.predict_scores(points, 0 if deviations is None else deviations[index])
            rows.append(scores.mean(axis=1))
            if index >= self._objective_count:
                margins = margin_factor * self._margin * scores.std(axis=1)
                rows[-1] -= self._lower_bounds[index - self._objective_count] + margins
        return np.array(rows)

    def _find_best_index(self, predictions: Float64Array, weights: Float64Array) -> int:
        """Return the index of the feasible set with the best scalarized objectives, or else of the least infeasible."""
        means, slack = np.split(predictions, [self._objective_count])
        scales = self._scores[self._objective_count :].std(axis=1, keepdims=True)
        violations = (-slack.clip(max=0) / np.where(scales > 0, scales, 1)).sum(axis=0)
        gains = (means.T - self._ideal_point) / self._front_ranges
        utilities = (weights * gains).min(axis=1) + _WEIGHTED_SUM_FRACTION * gains.mean(axis=1)
        return int(np.lexsort([-utilities, violations])[0])

    def _sample_weights(self, sample_count: int) -> Float64Array:
        """Return weights of the objectives, indexed [sample, objective]."""
        return self._arena.rng.dirichlet(np.full(self._objective_count, 0.7), sample_count)

    def _select_best_values(self, candidates: Float64Array, margin_factor: float = 1) -> Float64Array:
        """Return the best of `candidates` by a pessimistic prediction. A trade-off has one for each of many weights."""
        points = self._numbers.to_fractions(candidates)
        variances = np.array([surrogate.compute_covariance(points).diagonal() for surrogate in self._surrogates])
        predictions = self._predict_criteria(candidates, _PESSIMISM * variances.clip(0) ** 0.5, margin_factor)
        all_weights = np.eye(self._objective_count)
        if self._objective_count > 1:
            all_weights = np.vstack([all_weights, self._sample_weights(_FRONT_DIRECTION_COUNT)])
        return drop_duplicate_rows(candidates[[self._find_best_index(predictions, weights) for weights in all_weights]])

    def _refine_centers(self, margin_factor: float = 1) -> Float64Array:
        """Return the best values by a local search of the surrogates, which need not have been evaluated."""
        best_values = self._select_best_values(self._fitted_values, margin_factor)
        for _ in range(_LOCAL_SEARCH_ROUNDS):
            neighbors = self._sample_neighbors(best_values, _CANDIDATE_COUNT // _LOCAL_SEARCH_ROUNDS)
            best_values = self._select_best_values(np.vstack([best_values, neighbors]), margin_factor)
        return best_values

    def _suggest_values(self, batch_size: int) -> Float64Array:
        """Return the best candidate in each of `batch_size` posterior samples."""
        centers = drop_duplicate_rows(np.vstack([self._refine_centers(), self._centers]))
        samples = (
            self._sample_neighbors(centers, _CANDIDATE_COUNT * 2 // 3),
            self._sample_region(_CANDIDATE_COUNT // 3),
        )
        candidates = drop_duplicate_rows(np.vstack([centers, *samples]))
        points = self._numbers.to_fractions(candidates)
        deviations = [
            surrogate.sample_deviations(points, batch_size, self._arena.rng) for surrogate in self._surrogates
        ]
        indices = [
            self._find_best_index(self._predict_criteria(candidates, sample), weights)
            for sample, weights in zip(np.stack(deviations, axis=1), self._sample_weights(batch_size), strict=True)
        ]
        return candidates[indices]

    def select_finalists(self) -> Float64Array:
        """Return the sets of values that are worth validating, with the most promising first."""
        if len(self._lower_bounds) and self._objective_count == 1:
            return drop_duplicate_rows(np.vstack([self._refine_centers(factor) for factor in _MARGIN_FACTORS]))
        return drop_duplicate_rows(np.vstack([self._refine_centers(), self._centers]))

    def estimate_importances(self) -> Float64Array:
        """Return each number's fraction of the predicted changes in the criteria, as it alone crosses its range."""
        ranges = np.empty((len(self._surrogates), self._dimension_count))
        for index, domain in enumerate(self._numbers.outputs.values()):
            values = np.tile(self._centers[0], (_SWEEP_POINT_COUNT, 1))
            values[:, index] = domain.denormalize_values(np.linspace(0, 1, _SWEEP_POINT_COUNT))
            ranges[:, index] = np.ptp(self._predict_criteria(values, margin_factor=0), axis=1)
        totals = ranges.sum(axis=1, keepdims=True)
        importances = (ranges / np.where(totals > 0, totals, 1)).sum(axis=0)
        return np.asarray(importances / (importances.sum() or 1))
