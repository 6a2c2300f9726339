"""Regression metamodel of one outcome: fitting, holdout validation, and separation of noise from lack of fit."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from ...bridge.protocol.step_data import Float64Array
from .design_points import DesignPoints, Term, build_main_effect_terms
from .evidence import compute_robust_evidence
from .least_squares import ERROR_SAMPLE_COUNT, MIN_LEVERAGE_COMPLEMENT, LeastSquares, SweepOperator
from .residual_covariance import estimate_joint_lack_of_fit, estimate_marginal_lack_of_fit
from .term_selection import TermSelection, select_terms

_MIN_POINTS = 10
_MIN_EXTRA_POINTS = 4  # required in addition to one point per factor
_HOLDOUT_DIVISOR = 5  # a fifth of the points is held out
_TAIL_LEVEL_COUNT = 3  # the outermost levels at each end of a nonuniform factor, which are not held out
_SEARCH_PASSES = 10
_REFIT_PASSES = 2
_MAX_SEARCH_POINTS = 8000  # limits the initial term search
_MAX_SEARCH_VALUES = 160_000  # limits points times factors in that search
_MAX_FACTORIAL_POINTS = 40  # a full factorial up to this size gets a saturated model
_MAX_LOW_NOISE_FACTORIAL_POINTS = 300  # replaces that limit when the noise is low
_LOW_NOISE_THRESHOLD = 0.005  # the fraction of the variance that a saturated model may absorb from noise
_MIN_EVIDENCE = 5.0  # a chi-square net of the term penalties, which pure noise rarely reaches
_SIGNIFICANCE_LEVEL = 0.01  # of the F-test for any effect in a full factorial
_MAX_AUXILIARY_TERMS = 130
_POINTS_PER_AUXILIARY_TERM = 8
_MIN_AUXILIARY_TOLERANCE = 0.02  # the minimum 1 - R^2 of an auxiliary term against the other terms
_MAX_ACTIVE_FACTORS = 6  # factors whose interactions get auxiliary terms


class Metamodel(NamedTuple):
    """A fitted metamodel of a standardized outcome. Variances are per episode.

    Attributes:
        terms: The terms, excluding the intercept.
        coefficients: The coefficient of each term.
        error_samples: Samples of the coefficients' estimation errors, indexed [term, sample].
        noise_variance: The variance that does not depend on the factors.
        lack_of_fit_variance: The variance that depends on the factors, but that the terms do not explain.
        marginal_lack_of_fit_variances: The part of `lack_of_fit_variance` due to each factor's main effect.
        prediction_mse: The mean squared error on unseen episodes. 1 or more means that no effect was detected.
    """

    terms: list[Term]
    coefficients: Float64Array
    error_samples: Float64Array
    noise_variance: float
    lack_of_fit_variance: float
    marginal_lack_of_fit_variances: Float64Array
    prediction_mse: float


def fit_metamodel(
    points: DesignPoints, within_sums_of_squares: Float64Array, is_deterministic: bool, outcome_count: int
) -> Metamodel | None:
    """Fit a metamodel to `points`, or return None if there are too few.

    Args:
        points: The distinct cases, with their mean outcomes.
        within_sums_of_squares: For each point, the sum of squared deviations of its episodes from their mean.
        is_deterministic: Whether the noise variance is known to be 0.
        outcome_count: The number of outcomes that are tested for an effect, for a Bonferroni correction.
    """
    replicate_dof = points.episode_counts.sum() - points.point_count
    known_noise_variance: float | None = None
    if is_deterministic:
        known_noise_variance = 0.0
    elif replicate_dof >= points.point_count / 4:
        known_noise_variance = within_sums_of_squares.sum() / replicate_dof
    if known_noise_variance is not None and _is_small_factorial(points, known_noise_variance):
        return _fit_anova(points, within_sums_of_squares, known_noise_variance, _SIGNIFICANCE_LEVEL / outcome_count)
    if points.point_count < max(_MIN_POINTS, sum(basis.level_count > 1 for basis in points.bases) + _MIN_EXTRA_POINTS):
        return None
    points = _move_tail_points_out_of_holdout(points)
    selection, holdout_errors = _select_terms_with_holdout(points)
    if compute_robust_evidence(points, selection) < _MIN_EVIDENCE + 2 * math.log(outcome_count):
        return _build_null_model()
    terms, columns = _add_auxiliary_terms(points, selection.terms)
    least_squares = LeastSquares(columns, points.weighted_outcomes)
    # Leave-one-out errors are optimistic, since every point influenced term selection. The holdout measures the bias.
    squared_loo_errors = least_squares.compute_loo_residuals(1 + len(selection.terms)) ** 2
    optimism = max(float(np.mean(holdout_errors**2 - squared_loo_errors[: len(holdout_errors)])), 0)
    prediction_mse = (
        squared_loo_errors.sum() + optimism * points.point_count + within_sums_of_squares.sum()
    ) / points.episode_counts.sum()
    degrees_of_freedom = points.point_count - len(columns)
    residuals = least_squares.compute_residuals()
    residual_variance = float(residuals @ residuals / degrees_of_freedom)
    marginal_lack_of_fit = estimate_marginal_lack_of_fit(points, residuals / points.sqrt_weights)
    if known_noise_variance is None:
        joint_lack_of_fit = estimate_joint_lack_of_fit(points, selection, residuals / points.sqrt_weights)
        lack_of_fit = min(
            max(joint_lack_of_fit, float(marginal_lack_of_fit.sum())) * points.point_count / degrees_of_freedom,
            float(residual_variance / points.episode_counts.mean()),
        )
        noise_variance = max(residual_variance - lack_of_fit * points.episode_counts.mean(), 0)
    else:
        noise_variance = known_noise_variance
        noise_margin = 2 * noise_variance * math.sqrt(2 / degrees_of_freedom + 2 / max(replicate_dof, 1))
        excess_variance = residual_variance - noise_variance
        lack_of_fit = excess_variance / points.episode_counts.mean() if excess_variance > noise_margin else 0
    marginal_lack_of_fit *= min(lack_of_fit / (marginal_lack_of_fit.sum() or 1), 1)
    variance_inflation = min(1 + optimism / max(squared_loo_errors.mean(), np.finfo(float).tiny), 2)
    variances = (
        residuals**2 / np.maximum(1 - least_squares.compute_leverages(), MIN_LEVERAGE_COMPLEMENT) * variance_inflation
    )
    return Metamodel(
        terms,
        least_squares.coefficients[1:],
        least_squares.sample_coefficient_errors(variances, degrees_of_freedom)[1:],
        noise_variance,
        lack_of_fit,
        marginal_lack_of_fit,
        prediction_mse,
    )


def _is_small_factorial(points: DesignPoints, noise_variance: float) -> bool:
    has_low_noise = noise_variance / points.episode_counts.mean() < _LOW_NOISE_THRESHOLD
    max_points = _MAX_LOW_NOISE_FACTORIAL_POINTS if has_low_noise else _MAX_FACTORIAL_POINTS
    return points.point_count == math.prod(basis.level_count for basis in points.bases) <= max_points


def _build_null_model() -> Metamodel:
    """Build the model without terms, which attributes all variance to noise."""
    return Metamodel([], np.zeros(0), np.zeros((0, ERROR_SAMPLE_COUNT)), 1, 0, np.zeros(0), 1)


def _fit_anova(
    points: DesignPoints, within_sums_of_squares: Float64Array, noise_variance: float, significance_level: float
) -> Metamodel:
    """Fit the saturated model (ANOVA) of a small full factorial, or the null model if the F-test finds no effect."""
    terms_by_factor = [
        [(), *(((factor, function_index),) for function_index in basis.spanning_indices)]
        for factor, basis in enumerate(points.bases)
    ]
    terms = [sum(subterms, ()) for subterms in itertools.product(*terms_by_factor)]
    episode_count = points.episode_counts.sum()
    grand_mean = np.average(points.outcome_means, weights=points.episode_counts)
    between_variance = np.average((points.outcome_means - grand_mean) ** 2, weights=points.episode_counts)
    replicate_dof = int(episode_count) - points.point_count
    if points.point_count == 1:
        return _build_null_model()
    if noise_variance:
        f_statistic = between_variance * episode_count / (points.point_count - 1) / noise_variance
        if fdtrc(points.point_count - 1, replicate_dof, f_statistic) > significance_level:
            return _build_null_model()
    least_squares = LeastSquares(points.evaluate_terms(terms), points.weighted_outcomes)
    variances = np.where(
        points.episode_counts > 1, within_sums_of_squares / np.maximum(points.episode_counts - 1, 1), noise_variance
    )
    error_samples = least_squares.sample_coefficient_errors(variances, replicate_dof or ERROR_SAMPLE_COUNT)
    prediction_mse = noise_variance * (1 + points.point_count / episode_count)
    return Metamodel(
        terms[1:],
        least_squares.coefficients[1:],
        error_samples[1:],
        noise_variance,
        0,
        np.zeros(len(points.bases)),
        prediction_mse,
    )


def _move_tail_points_out_of_holdout(points: DesignPoints) -> DesignPoints:
    """Reorder `points` so that the leading ones, which are held out, are not in the tail of a nonuniform factor.

    The holdout error would otherwise be that of an extrapolation, which the final model does not make.
    """
    is_in_tail = np.zeros(points.point_count, bool)
    for basis, level_indices in zip(points.bases, points.level_indices, strict=True):
        if basis.tail_weight:
            first_upper_index = len(basis.level_weights) - _TAIL_LEVEL_COUNT
            is_in_tail |= (level_indices < _TAIL_LEVEL_COUNT) | (level_indices >= first_upper_index)
    is_held_out = ~is_in_tail & (np.cumsum(~is_in_tail) <= points.point_count // _HOLDOUT_DIVISOR)
    return points.select_points(np.argsort(~is_held_out, kind="stable"))


def _select_terms_with_holdout(points: DesignPoints) -> tuple[TermSelection, Float64Array]:
    """Select terms on a training subset, then refine the selection on all `points`.

    Returns:
        The refined selection, and the initial model's errors on the holdout, which is the leading points.
    """
    holdout_count = points.point_count // _HOLDOUT_DIVISOR
    training_count = min(_MAX_SEARCH_POINTS, _MAX_SEARCH_VALUES // len(points.bases))
    training_points = points.select_points(slice(holdout_count, holdout_count + training_count))
    holdout_points = points.select_points(slice(holdout_count))
    selection = select_terms(training_points, _build_initial_terms(training_points), _SEARCH_PASSES)
    predictions = selection.coefficients @ holdout_points.evaluate_terms([(), *selection.terms])
    holdout_errors = holdout_points.weighted_outcomes - predictions
    initial_terms = list(dict.fromkeys(selection.terms + _build_initial_terms(points)))
    return select_terms(points, initial_terms, _REFIT_PASSES), holdout_errors


def _build_initial_terms(points: DesignPoints) -> list[Term]:
    """Return all linear terms, or [] if their count is too large for `points`.

    In a small sample, linear effects are confounded unless they are fitted jointly.
    """
    terms = build_main_effect_terms(points.bases, 1)
    return terms if len(terms) + 3 <= points.point_count and len(terms) <= _MAX_AUXILIARY_TERMS else []


def _add_auxiliary_terms(points: DesignPoints, selected_terms: list[Term]) -> tuple[list[Term], Float64Array]:
    """Return `selected_terms` plus low-order auxiliary terms, and their columns preceded by the intercept's.

    Without auxiliary terms, an effect too small to be selected would be estimated as 0 with a zero-width interval.
    """
    bases = points.bases
    active_factors = list(dict.fromkeys(factor for term in selected_terms for factor, _ in term))[:_MAX_ACTIVE_FACTORS]

    def build_pair_terms(max_degree: int) -> list[Term]:
        factor_pairs = itertools.combinations(sorted(active_factors), 2)
        return [
            first_term + second_term
            for i, j in factor_pairs
            for first_term in build_main_effect_terms(bases, max_degree, [i])
            for second_term in build_main_effect_terms(bases, max_degree, [j])
        ]

    linear_terms = _build_initial_terms(points)
    candidates = [
        *build_main_effect_terms(bases, 2),
        *build_pair_terms(1),
        *build_main_effect_terms(bases, 4, active_factors),
        *build_pair_terms(2),
    ]
    max_terms = min(_MAX_AUXILIARY_TERMS, points.point_count // _POINTS_PER_AUXILIARY_TERM)
    unselected_terms = [term for term in dict.fromkeys(linear_terms + candidates) if term not in selected_terms]
    auxiliary_terms = unselected_terms[: max(max_terms, len(linear_terms))]
    all_terms = [(), *selected_terms, *auxiliary_terms]
    columns = points.evaluate_terms(all_terms)
    sweep = SweepOperator(columns, points.weighted_outcomes)
    for index in range(len(all_terms)):
        if index <= len(selected_terms) or (
            sweep.tolerances[index] > _MIN_AUXILIARY_TOLERANCE and sweep.selected_mask.sum() + 2 < points.point_count
        ):
            sweep.toggle_column(index)
    return list(itertools.compress(all_terms, sweep.selected_mask))[1:], columns[sweep.selected_mask]
