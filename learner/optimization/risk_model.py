"""A Bayesian model of the probability that a constant policy fails."""

import math

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array

_BOUNDARY_COUNT = 4096
_MEAN_EXTRA_DIMENSIONS = 0.5  # a boundary depends on one dimension, and on average this many random ones
_CENTER_RANGE = (-0.5, 1.5)  # an ellipsoid with a center outside the unit cube approximates a half-space
_UNIFORM_RISK_PRIOR = 0.25  # the probability that the failure rate is independent of the constant
_ZERO_RATE_PRIOR = 0.5  # the probability that a region never fails


class RiskModel:
    """Averages over random partitions of the unit cube into two regions, each with its own failure rate.

    A region is the inside or outside of an ellipsoid in a few dimensions. It pools the episodes of all its constants,
    so the model resolves rates that are too low to measure at any one constant.
    """

    def __init__(self, categorical_mask: NDArray[np.bool_], rng: np.random.Generator) -> None:
        shape = _BOUNDARY_COUNT, len(categorical_mask)
        is_used = rng.random(shape) < _MEAN_EXTRA_DIMENSIONS / shape[1]
        is_used[np.arange(_BOUNDARY_COUNT), rng.integers(shape[1], size=_BOUNDARY_COUNT)] = True
        self._axis_weights = is_used * rng.exponential(size=shape)
        self._centers = np.where(categorical_mask, rng.random(shape), rng.uniform(*_CENTER_RANGE, shape))
        self._squared_radii = (self._axis_weights * (rng.random(shape) - self._centers) ** 2).sum(axis=1)
        self._squared_radii[: int(_UNIFORM_RISK_PRIOR * _BOUNDARY_COUNT)] = np.inf
        self._weighted_rates = np.zeros((2, _BOUNDARY_COUNT))  # [inside or outside, boundary]

    def fit_observations(
        self, points: Float64Array, is_failure: NDArray[np.bool_], is_replay: NDArray[np.bool_]
    ) -> None:
        """Compute the posterior from the episodes of the constants at `points`, indexed [episode, dimension].

        An episode with `is_replay` repeats the case and seed of an earlier failure. Such episodes have failure rates
        of their own, so they locate the boundary without biasing the predicted rates.
        """
        unique_points, point_indices = np.unique(points, axis=0, return_inverse=True)
        is_inside = self._compute_inside_mask(unique_points)
        categories = 2 * is_replay + is_failure
        point_counts = np.zeros((len(unique_points), 4))
        np.add.at(point_counts, (point_indices, categories), 1)
        inside_counts = is_inside @ point_counts
        region_counts = np.array([inside_counts, point_counts.sum(axis=0) - inside_counts], np.intp)
        success_counts, failure_counts, replay_success_counts, replay_failure_counts = region_counts.transpose(2, 0, 1)
        log_likelihoods = _compute_log_evidence(failure_counts, success_counts) + _compute_log_evidence(
            replay_failure_counts, replay_success_counts
        )
        zero_rate_terms = np.where(failure_counts + replay_failure_counts, -np.inf, math.log(_ZERO_RATE_PRIOR))
        positive_rate_terms = math.log(1 - _ZERO_RATE_PRIOR) + log_likelihoods
        log_evidence = np.asarray(np.logaddexp(zero_rate_terms, positive_rate_terms))
        rates = (
            np.exp(positive_rate_terms - log_evidence) * (failure_counts + 0.5) / (failure_counts + success_counts + 1)
        )
        log_weights = log_evidence.sum(axis=0)
        self._weighted_rates = rates * np.exp(log_weights - np.logaddexp.reduce(log_weights))

    def predict_failure_rates(self, points: Float64Array) -> Float64Array:
        """Return the posterior mean failure rate at each of `points`."""
        inside_rates, outside_rates = self._weighted_rates
        return np.asarray(np.where(self._compute_inside_mask(points).T, inside_rates, outside_rates).sum(axis=1))

    def _compute_inside_mask(self, points: Float64Array) -> NDArray[np.bool_]:
        """Return whether each point is inside each ellipsoid, indexed [boundary, point]."""
        weighted_centers = self._axis_weights * self._centers
        limits = self._squared_radii - (weighted_centers * self._centers).sum(axis=1)
        return np.asarray(self._axis_weights @ points.T**2 - 2 * weighted_centers @ points.T <= limits[:, None])


def _compute_log_evidence(failure_counts: NDArray[np.intp], success_counts: NDArray[np.intp]) -> Float64Array:
    """Return the log probability of Bernoulli sequences with these counts, under the Jeffreys prior on their rate."""
    episode_counts = failure_counts + success_counts
    increments = np.arange(episode_counts.max())
    # The logarithms of the rising factorials of 1/2 and of 1.
    log_half_factorials, log_factorials = (np.append(0, np.log(increments + start).cumsum()) for start in (0.5, 1))
    return np.asarray(
        log_half_factorials[failure_counts] + log_half_factorials[success_counts] - log_factorials[episode_counts]
    )
