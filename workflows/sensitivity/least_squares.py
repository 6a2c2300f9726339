"""Linear least squares: a fit with coefficient errors, and the sweep operator for stepwise regression."""

import numpy as np
from scipy.linalg import solve_triangular

from ...bridge.protocol.step_data import Float64Array

MIN_LEVERAGE_COMPLEMENT = 0.01  # a floor on 1 - leverage, which is a divisor
ERROR_SAMPLE_COUNT = 1000


class LeastSquares:
    """A least-squares fit by Cholesky decomposition, including the nested fits to the leading columns.

    Args:
        columns: The regressors, indexed [column, point].
        target: The dependent variable at each point.
    """

    def __init__(self, columns: Float64Array, target: Float64Array) -> None:
        cholesky_factor = np.linalg.cholesky(columns @ columns.T)
        self._inverse_cholesky = solve_triangular(cholesky_factor, np.eye(len(cholesky_factor)), lower=True)
        self._basis = self._inverse_cholesky @ columns  # orthonormal
        self._target = target
        self._projections = self._basis @ target
        self.coefficients: Float64Array = self._inverse_cholesky.T @ self._projections

    def compute_residuals(self, column_count: int | None = None) -> Float64Array:
        return np.asarray(self._target - self._projections[:column_count] @ self._basis[:column_count])

    def compute_leverages(self, column_count: int | None = None) -> Float64Array:
        return np.asarray(np.einsum("ij,ij->j", self._basis[:column_count], self._basis[:column_count]))

    def compute_loo_residuals(self, column_count: int) -> Float64Array:
        """Return the leave-one-out residuals of the fit to the first `column_count` columns."""
        leverage_complements = np.maximum(1 - self.compute_leverages(column_count), MIN_LEVERAGE_COMPLEMENT)
        return np.asarray(self.compute_residuals(column_count) / leverage_complements)

    def sample_coefficient_errors(self, variances: Float64Array, degrees_of_freedom: int) -> Float64Array:
        """Sample coefficient errors from a multivariate t distribution, indexed [column, sample].

        `variances` has one entry per point, which allows for heteroscedastic outcomes such as binary ones.
        """
        weighted_basis = self._basis * np.sqrt(variances)
        covariance = weighted_basis @ weighted_basis.T
        covariance += np.eye(len(covariance)) * (1e-9 * covariance.trace() + 1e-30)
        rng = np.random.default_rng(0)
        pair_count = ERROR_SAMPLE_COUNT // 2  # antithetic pairs
        normal_samples = rng.standard_normal((len(covariance), pair_count))
        t_samples = normal_samples * np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, pair_count))
        errors = self._inverse_cholesky.T @ np.linalg.cholesky(covariance) @ t_samples
        return np.concatenate([errors, -errors], axis=1)


class SweepOperator:
    """Least squares on a subset of `columns`, which the sweep operator updates one column at a time.

    Args:
        columns: The regressors, indexed [column, point].
        target: The dependent variable at each point.

    Attributes:
        selected_mask: Whether each column is in the subset.
    """

    def __init__(self, columns: Float64Array, target: Float64Array) -> None:
        cross_products = columns @ target
        self._matrix = np.block([[columns @ columns.T, cross_products[:, None]], [cross_products, target @ target]])
        self._squared_norms = np.maximum(self._matrix.diagonal()[:-1], np.finfo(float).tiny)
        self.selected_mask = np.zeros(len(columns), bool)

    def toggle_column(self, index: int) -> None:
        """Add the column `index` to the selection, or remove it if it is selected."""
        matrix = self._matrix
        row = matrix[index].copy()
        pivot = matrix[index, index]
        matrix -= np.outer(row, row / pivot)
        matrix[index] = matrix[:, index] = (-row if self.selected_mask[index] else row) / pivot
        matrix[index, index] = -1 / pivot
        self.selected_mask[index] = not self.selected_mask[index]

    @property
    def residual_sum_of_squares(self) -> float:
        return max(float(self._matrix[-1, -1]), 0)

    @property
    def tolerances(self) -> Float64Array:
        """Each column's 1 - R^2 against the other selected columns."""
        diagonal = self._matrix.diagonal()[:-1]
        return np.asarray(np.divide(-1, diagonal, out=diagonal.copy(), where=self.selected_mask) / self._squared_norms)

    @property
    def coefficients(self) -> Float64Array:
        return np.asarray(self._matrix[-1, :-1])

    def compute_rss_changes(self) -> Float64Array:
        """Return the absolute change in the residual sum of squares from toggling each column."""
        return np.asarray(self.coefficients**2 / np.maximum(np.abs(self._matrix.diagonal()[:-1]), 1e-200))
