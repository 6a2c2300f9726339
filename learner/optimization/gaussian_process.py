"""A Gaussian process surrogate for the mean score of constant policies in the unit cube."""

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, IntArray

_PRIOR_LENGTH_SCALE = 0.3  # in one dimension; multiplied by the square root of the dimension count
_LOG_LENGTH_SCALE_PRIOR_STD = 1.0
_LOG_NOISE_PRIOR_STD = 3.0  # the prior is centered on a noise variance equal to the signal variance
_CATEGORICAL_DISTANCE = 0.3  # added between different choices, whose order may be arbitrary
_LOG_NOISE_STEP = 1.0  # step sizes of the coordinate search for the log hyperparameters
_LOG_LENGTH_SCALE_STEP = 0.4
_MAX_FITTED_DIMENSIONS = 6  # length scales updated per fit, to bound its cost
_JITTER = 1e-8  # relative to the signal variance; keeps the covariance matrices positive definite


def _standardize_scores(scores: Float64Array) -> tuple[Float64Array, float]:
    """Standardize `scores`, compressing low outliers so that they do not hide differences among high scores.

    Also returns the score difference that equals one standardized unit above the median.
    """
    deviations = scores - np.median(scores)
    deviation_scale = deviations.max() or -deviations.min() or 1
    deviations = deviations / deviation_scale
    deviations = np.where(deviations < 0, np.arcsinh(deviations), deviations)
    std = deviations.std() or 1
    return np.asarray((deviations - deviations.mean()) / std), float(deviation_scale * std)


class GaussianProcess:
    """A Gaussian process with a Matérn 3/2 kernel and one length scale per dimension.

    Each observation is the mean score of a constant policy. Observations in one group were evaluated on the same
    episodes, so their noise is correlated. `categorical_mask` marks the categorical dimensions.
    Predictions are in units of `score_scale`, which `fit_observations` sets.
    """

    def __init__(self, categorical_mask: NDArray[np.bool_], rng: np.random.Generator) -> None:
        self._categorical_mask = categorical_mask
        self._rng = rng
        dimension_count = len(categorical_mask)
        # Log hyperparameters: per-episode noise variance, per-group noise variance, then the length scales.
        self._prior_mean = np.array([0, -1, *[np.log(_PRIOR_LENGTH_SCALE * dimension_count**0.5)] * dimension_count])
        self._prior_std = np.array([_LOG_NOISE_PRIOR_STD] * 2 + [_LOG_LENGTH_SCALE_PRIOR_STD] * dimension_count)
        self._hyperparameters = self._prior_mean.copy()

    def fit_observations(
        self, points: Float64Array, scores: Float64Array, episode_counts: IntArray, group_ids: IntArray
    ) -> None:
        """Condition on all observations, and update the hyperparameters by coordinate ascent on their posterior.

        Args:
            points: The observed points, indexed [observation, dimension].
            scores: The mean score of each observation.
            episode_counts: The number of episodes in each mean.
            group_ids: Equal for observations that were evaluated on the same episodes.
        """
        self._train_points = points
        self._train_scores, self.score_scale = _standardize_scores(scores)
        self._episode_counts = episode_counts
        self._group_covariance = np.equal.outer(group_ids, group_ids) / episode_counts
        kernel_matrix = self._compute_matern_kernel(points, points, self._hyperparameters)
        best_log_posterior = self._compute_log_posterior(kernel_matrix, self._hyperparameters)
        for index in (0, 1, *(2 + self._rng.permutation(points.shape[1])[:_MAX_FITTED_DIMENSIONS])):
            for step in np.array([1, -1]) * (_LOG_LENGTH_SCALE_STEP if index > 1 else _LOG_NOISE_STEP):
                previous_log_posterior = best_log_posterior
                while True:
                    proposal = self._hyperparameters + step * (np.arange(len(self._hyperparameters)) == index)
                    proposal_kernel_matrix = (
                        self._compute_matern_kernel(points, points, proposal) if index > 1 else kernel_matrix
                    )
                    log_posterior = self._compute_log_posterior(proposal_kernel_matrix, proposal)
                    if log_posterior <= best_log_posterior:
                        break
                    self._hyperparameters = proposal
                    kernel_matrix = proposal_kernel_matrix
                    best_log_posterior = log_posterior
                if best_log_posterior > previous_log_posterior:
                    break
        self._inverse_covariance = np.linalg.inv(self._compute_covariance(kernel_matrix, self._hyperparameters))
        self._weights = self._inverse_covariance @ self._train_scores

    def predict_mean(self, points: Float64Array) -> Float64Array:
        """Return the posterior mean at `points`, in standardized units."""
        cross_covariance = self._compute_matern_kernel(points, self._train_points, self._hyperparameters)
        return np.asarray(cross_covariance @ self._weights)

    def sample_posterior(self, points: Float64Array, sample_count: int, std_scale: float) -> Float64Array:
        """Return posterior samples indexed [sample, point], with the standard deviation scaled by `std_scale`."""
        cross_covariance = self._compute_matern_kernel(points, self._train_points, self._hyperparameters)
        posterior_covariance = (
            self._compute_matern_kernel(points, points, self._hyperparameters)
            - cross_covariance @ self._inverse_covariance @ cross_covariance.T
        )
        jitter = _JITTER
        while True:
            try:
                cholesky_factor = np.linalg.cholesky(posterior_covariance + jitter * np.eye(len(points)))
                break
            except np.linalg.LinAlgError:
                jitter *= 100
        amplitude = std_scale * np.sqrt(self._train_scores @ self._weights / len(self._train_scores))
        return np.asarray(
            cross_covariance @ self._weights
            + amplitude * self._rng.standard_normal((sample_count, len(points))) @ cholesky_factor.T
        )

    def _compute_matern_kernel(
        self, points_a: Float64Array, points_b: Float64Array, hyperparameters: Float64Array
    ) -> Float64Array:
        """Return the Matérn 3/2 correlation matrix. This kernel tolerates ridges and abrupt changes."""
        length_scales = np.exp(hyperparameters[2:])
        scaled_a = points_a / length_scales
        scaled_b = points_b / length_scales
        squared_distances = (scaled_a**2).sum(axis=1)[:, None] + (scaled_b**2).sum(axis=1) - 2 * scaled_a @ scaled_b.T
        for axis in np.flatnonzero(self._categorical_mask):
            squared_distances += (
                np.not_equal.outer(points_a[:, axis], points_b[:, axis])
                * (_CATEGORICAL_DISTANCE / length_scales[axis]) ** 2
            )
        distances = np.sqrt(3 * np.maximum(squared_distances, 0))
        return np.asarray((1 + distances) * np.exp(-distances))

    def _compute_covariance(self, kernel_matrix: Float64Array, hyperparameters: Float64Array) -> Float64Array:
        episode_variance, group_variance = np.exp(hyperparameters[:2])
        covariance = kernel_matrix + group_variance * self._group_covariance
        covariance[np.diag_indices(len(kernel_matrix))] += episode_variance / self._episode_counts + _JITTER
        return np.asarray(covariance)

    def _compute_log_posterior(self, kernel_matrix: Float64Array, hyperparameters: Float64Array) -> float:
        """Return the log posterior of `hyperparameters`, with the maximum likelihood signal variance."""
        observation_count = len(kernel_matrix)
        # With the scores as the last row, the Cholesky factor contains the whitened scores, which saves a solve.
        bordered_matrix = np.full((observation_count + 1, observation_count + 1), 10 * observation_count / _JITTER)
        bordered_matrix[:-1, :-1] = self._compute_covariance(kernel_matrix, hyperparameters)
        bordered_matrix[-1, :-1] = bordered_matrix[:-1, -1] = self._train_scores
        try:
            cholesky_factor = np.linalg.cholesky(bordered_matrix)
        except np.linalg.LinAlgError:  # a few exactly explained scores lead to variances beyond float64's precision
            return -np.inf
        negative_log_likelihood = (
            observation_count * np.log(cholesky_factor[-1, :-1] @ cholesky_factor[-1, :-1] + _JITTER) / 2
            + np.log(np.diag(cholesky_factor)[:-1]).sum()
        )
        negative_log_prior = (((hyperparameters - self._prior_mean) / self._prior_std) ** 2).sum() / 2
        return float(-negative_log_likelihood - negative_log_prior)
