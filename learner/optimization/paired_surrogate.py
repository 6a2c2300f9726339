"""A Gaussian process for scores under common random numbers.

The kernel follows Pearce, Poloczek and Branke, "Bayesian optimization allowing for common random numbers" (2022): a
score is the sum of a shared function, an offset for its block of episodes, a function specific to that block, and
independent noise.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from ...bridge.protocol.step_data import Float64Array

# The log variances of the shared function, the block offsets, the block-specific functions and the noise.
_LOG_VARIANCE_PRIOR_MEANS = (-0.5, -1.5, -2.0, -3.5)
_LOG_VARIANCE_PRIOR_STDS = (1.0, 2.0, 1.5, 2.0)
_PRIOR_LENGTH_SCALE = 0.3  # in one dimension; multiplied by the square root of the dimension count
_LOG_LENGTH_SCALE_PRIOR_STD = 0.8
_MAX_PRIOR_DEVIATION = 4  # in prior standard deviations; keeps the covariance matrix well conditioned
_MAX_FIT_EVALUATIONS = 12  # each fit continues from the previous one
_LOSS_SCALE_FACTOR = 3  # in median losses; the logarithm compresses mainly the losses beyond this
_JITTER = 1e-6


def _compute_matern_terms(points_a: Float64Array, points_b: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the Matérn 5/2 correlations of scaled points, and -2 times their derivatives by the squared distance."""
    distances = 5**0.5 * cdist(points_a, points_b)
    decays = np.exp(-distances)
    return (1 + distances + distances**2 / 3) * decays, 5 / 3 * (1 + distances) * decays


class PairedSurrogate:
    """Predicts one criterion's score in every block of episodes, at points of the unit cube.

    It fits the logarithm of each score's distance below the best, so that heavy tails do not dominate the fit.
    Predictions are transformed back for each block, so their average estimates the mean score and not the median.
    """

    def __init__(self, dimension_count: int) -> None:
        log_length_scale = np.log(_PRIOR_LENGTH_SCALE * dimension_count**0.5)
        self._prior_means = np.array([*_LOG_VARIANCE_PRIOR_MEANS, *[log_length_scale] * dimension_count])
        self._prior_stds = np.array([*_LOG_VARIANCE_PRIOR_STDS, *[_LOG_LENGTH_SCALE_PRIOR_STD] * dimension_count])
        self._hyperparameters = self._prior_means.copy()

    def fit_observations(self, points: Float64Array, block_ids: NDArray[np.intp], scores: Float64Array) -> None:
        """Condition on the `scores` of `points` ([observation, dimension]) in the blocks `block_ids`."""
        self._points = points
        self._block_ids = np.unique(block_ids)
        self._block_mask = np.equal.outer(block_ids, self._block_ids)  # [observation, block]
        self._is_same_block = np.equal.outer(block_ids, block_ids)
        self._best_score = scores.max()
        losses = self._best_score - scores
        self._loss_scale = _LOSS_SCALE_FACTOR * float(np.median(losses[losses > 0])) if losses.any() else 0.0
        log_losses = np.log1p(losses / (self._loss_scale or 1))
        self._log_mean, self._log_std = log_losses.mean(), log_losses.std() or 1
        self._targets = (log_losses - self._log_mean) / self._log_std
        limits = self._prior_means + _MAX_PRIOR_DEVIATION * np.outer([-1, 1], self._prior_stds)
        options = {"maxfun": _MAX_FIT_EVALUATIONS}
        self._hyperparameters = minimize(
            self._update_posterior, self._hyperparameters, jac=True, method="L-BFGS-B", bounds=limits.T, options=options
        ).x
        self._update_posterior(self._hyperparameters)

    def _update_posterior(self, hyperparameters: Float64Array) -> tuple[float, Float64Array]:
        """Condition on the observations. Return the negative log posterior of `hyperparameters` and its gradient."""
        self._variances, self._length_scales = np.split(np.exp(hyperparameters), [len(_LOG_VARIANCE_PRIOR_MEANS)])
        shared_variance, offset_variance, block_variance, noise_variance = self._variances
        scaled_points = self._points / self._length_scales
        correlations, slopes = _compute_matern_terms(scaled_points, scaled_points)
        identity = np.eye(len(scaled_points))
        terms = (
            shared_variance * correlations,
            offset_variance * self._is_same_block,
            block_variance * self._is_same_block * correlations,
            noise_variance * identity,
        )
        factor = cho_factor(sum(terms) + _JITTER * identity, check_finite=False)
        self._precision = cho_solve(factor, identity, check_finite=False)
        self._weights = self._precision @ self._targets
        residual = self._precision - np.outer(self._weights, self._weights)
        pair_weights = residual * slopes * (shared_variance + block_variance * self._is_same_block)
        length_gradient = pair_weights.sum(axis=1) @ scaled_points**2
        length_gradient -= (scaled_points * (pair_weights @ scaled_points)).sum(axis=0)
        gradient = np.append([np.vdot(residual, term) / 2 for term in terms], length_gradient)
        z_scores = (hyperparameters - self._prior_means) / self._prior_stds
        loss = (self._targets @ self._weights + z_scores @ z_scores) / 2 + np.log(np.diag(factor[0])).sum()
        return float(loss), gradient + z_scores / self._prior_stds

    def compute_correlations(self, points_a: Float64Array, points_b: Float64Array) -> Float64Array:
        """Return the prior correlation of each of `points_a` with each of `points_b`."""
        return _compute_matern_terms(points_a / self._length_scales, points_b / self._length_scales)[0]

    def _predict_targets(self, points: Float64Array) -> Float64Array:
        """Return the posterior mean of the standardized log loss, indexed [point, fitted block]."""
        shared_variance, offset_variance, block_variance, _ = self._variances
        correlations = self.compute_correlations(points, self._points)
        block_means = (offset_variance + block_variance * correlations) @ (self._block_mask * self._weights[:, None])
        return np.asarray((shared_variance * correlations @ self._weights)[:, None] + block_means)

    def compute_block_weights(self, points: Float64Array, block_count: int) -> Float64Array:
        """Return the relative scale of the scores, indexed [point, block]. It is 1 for a block without a fit."""
        scales = np.exp(self._log_std * self._predict_targets(points))
        weights = np.ones((len(points), block_count))
        weights[:, self._block_ids] = scales / scales.mean(axis=1, keepdims=True)
        return weights

    def predict_scores(self, points: Float64Array, deviations: Float64Array | float = 0) -> Float64Array:
        """Return equally likely scores of a block at each of `points`, indexed [point, score].

        `deviations` is a row of `sample_deviations`, or 0 for the posterior mean.
        """
        means = self._predict_targets(points) + np.reshape(deviations, (-1, 1))
        noise_std = self._variances[-1] ** 0.5
        targets = np.hstack([means - noise_std, means + noise_std])
        return np.asarray(self._best_score - self._loss_scale * np.expm1(self._log_mean + self._log_std * targets))

    def compute_covariance(self, points: Float64Array) -> Float64Array:
        """Return the posterior covariance of the shared function at `points`, in the units of a deviation."""
        cross_covariance = self._variances[0] * self.compute_correlations(points, self._points)
        prior_covariance = self._variances[0] * self.compute_correlations(points, points)
        return np.asarray(prior_covariance - cross_covariance @ self._precision @ cross_covariance.T)

    def sample_deviations(self, points: Float64Array, sample_count: int, rng: np.random.Generator) -> Float64Array:
        """Return posterior samples of the shared function minus its mean, indexed [sample, point]."""
        factor = np.linalg.cholesky(self.compute_covariance(points) + _JITTER * np.eye(len(points)))
        return np.asarray(rng.standard_normal((sample_count, len(points))) @ factor.T)
