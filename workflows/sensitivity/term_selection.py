"""Selection of a metamodel's terms by penalized stepwise regression."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .basis import FactorBasis
from .design_points import DesignPoints, Term, build_main_effect_terms
from .least_squares import SweepOperator

_MAX_TERMS = 150
_MAX_INTERACTION_ORDER = 5  # factors per term
_MAX_PARENTS = 60  # terms that one pass tries to multiply by another basis function
_MAX_CANDIDATES = 60
_MAX_SHIFTED_KNOTS = 8  # step and hinge functions that one pass tries at adjacent knots
_MAX_PRUNING_PASSES = 30
# A term that depends on fewer than min(7, point_count / 15) effective points is assumed to fit outliers.
_MIN_EFFECTIVE_POINTS = 7
_EFFECTIVE_POINTS_DIVISOR = 15
_MAX_FACTORS_FOR_TRIPLES = 8  # up to this many factors, pure three-way interactions are also screened
_MIN_VARIANCE_FRACTION = 5e-5  # a term that explains less of the variance is dropped even if significant
_MIN_TOLERANCE = 1e-6  # the minimum 1 - R^2 of a new term against the selected ones, for numerical accuracy
# A selected term is kept only if its tolerance is at least min(12 / point_count, 0.05).
_MIN_SUPPORT_POINTS = 12
_SUFFICIENT_TOLERANCE = 0.05
_TERM_PENALTY = 3.0  # the chi-square penalty of any term
_REUSE_PENALTY = 1.0  # the chi-square penalty of a basis function that another term already uses


class TermSelection(NamedTuple):
    """The result of stepwise regression.

    Attributes:
        terms: The selected terms, excluding the intercept.
        coefficients: The intercept, followed by the coefficient of each term.
        penalized_chi_square: The likelihood-ratio chi-square statistic minus `penalty`.
        penalty: The sum of the terms' multiple-comparison penalties.
    """

    terms: list[Term]
    coefficients: Float64Array
    penalized_chi_square: float
    penalty: float


def select_terms(points: DesignPoints, terms: list[Term], max_passes: int) -> TermSelection:
    """Improve the initial `terms` by up to `max_passes` of penalized stepwise regression, then prune them."""
    selection, columns = _run_stepwise_regression(points, terms, [], allow_changes=False)
    for _ in range(max_passes):
        penalties = _TermPenalties(points.bases, selection.terms)
        residuals = points.weighted_outcomes - selection.coefficients @ columns
        ranked_terms = [
            selection.terms[index] for index in np.argsort(-np.abs(selection.coefficients[1:]), kind="stable")
        ]
        candidates = _screen_candidates(points, _build_parent_terms(points.bases, ranked_terms), residuals, penalties)
        previous_terms = selection.terms
        selection, columns = _run_stepwise_regression(
            points, previous_terms, candidates + _build_shifted_terms(points.bases, ranked_terms)
        )
        if selection.terms == previous_terms:
            break
    for _ in range(_MAX_PRUNING_PASSES):
        previous_terms = selection.terms
        inflations = _compute_noise_inflation(points, previous_terms, columns)
        selection, columns = _run_stepwise_regression(points, previous_terms, [], inflations)
        if selection.terms == previous_terms:
            break
    return selection


def _compute_noise_inflation(points: DesignPoints, terms: list[Term], columns: Float64Array) -> Float64Array:
    """Return each term's variance inflation due to heteroscedasticity, from leave-one-out errors.

    The term with the smallest effective sample size gets infinity if that size is below the minimum. At most one term
    is flagged per call, because removing one of two nearly collinear terms increases the other's effective sample size.
    """
    target = points.weighted_outcomes
    dual_basis = np.linalg.inv(columns @ columns.T) @ columns  # each row is orthogonal to all other terms
    coefficients = dual_basis @ target
    squared_norms = np.einsum("ij,ij->i", dual_basis, dual_basis)
    residuals = target - coefficients @ columns
    leverages = np.einsum("ij,ij->j", dual_basis, columns)
    squared_loo_errors = (residuals / np.maximum(1 - leverages, 0.01)) ** 2 + 1e-30
    inflations = np.maximum(dual_basis**2 @ squared_loo_errors / squared_norms / squared_loo_errors.mean(), 1)
    # The contribution of each point to each coefficient.
    contributions = dual_basis * (residuals + (coefficients / squared_norms)[:, None] * dual_basis)
    effective_counts = coefficients**2 / (np.einsum("ij,ij->i", contributions, contributions) + 1e-300)
    effective_counts[0] = np.inf  # the intercept is never dropped
    # A true effect of a skewed factor also rests on few points.
    effective_counts[1:][[_is_power_term(points.bases, term) for term in terms]] = np.inf
    if effective_counts.min() < min(_MIN_EFFECTIVE_POINTS, len(target) / _EFFECTIVE_POINTS_DIVISOR):
        inflations[effective_counts.argmin()] = np.inf
    return np.asarray(inflations)


def _is_power_term(bases: Sequence[FactorBasis], term: Term) -> bool:
    """Return whether `term` is a product of powers of nonuniform factors and, optionally, low-order functions."""
    other_functions = [(factor, index) for factor, index in term if index not in bases[factor].power_indices]
    return len(other_functions) < len(term) and all(
        index in bases[factor].get_low_order_indices(2) for factor, index in other_functions
    )


class _TermPenalties:
    """Multiple-comparison penalties: twice the logarithm of the number of terms with equal prior probability.

    Factors and basis functions in `selected_terms` have a higher prior probability, and so lower penalties.
    """

    def __init__(self, bases: Sequence[FactorBasis], selected_terms: list[Term]) -> None:
        self._bases = bases
        self.selected_terms = set(selected_terms)
        self._function_counts = Counter(pair for term in selected_terms for pair in term)
        self._factor_counts = Counter(factor for term in selected_terms for factor, _ in term)

    def compute_factor_penalty(self, factor_index: int, excluded_count: int = 0) -> float:
        """Return the penalty for `factor_index`, ignoring `excluded_count` of the selected terms that contain it."""
        is_used = self._factor_counts[factor_index] > excluded_count
        return 2 * math.log(len(self._factor_counts) if is_used else len(self._bases))

    def compute_function_penalties(self, factor_index: int) -> Float64Array:
        penalties = self._bases[factor_index].penalties.copy()
        used_functions = self.get_used_function_indices(factor_index)
        penalties[used_functions] = np.minimum(penalties[used_functions], _REUSE_PENALTY)
        return penalties

    def get_used_function_indices(self, factor_index: int) -> list[int]:
        return [
            function_index
            for function_factor, function_index in self._function_counts
            if function_factor == factor_index
        ]

    def compute_term_penalty(self, term: Term) -> float:
        excluded_count = int(term in self.selected_terms)  # a selected term gets no discount for reusing itself
        penalty = _TERM_PENALTY
        for factor, function_index in term:
            base_penalty = self._bases[factor].penalties[function_index]
            is_reused = self._function_counts[factor, function_index] > excluded_count
            function_penalty = min(base_penalty, _REUSE_PENALTY) if is_reused else base_penalty
            penalty += self.compute_factor_penalty(factor, excluded_count) + function_penalty
        return penalty


def _build_parent_terms(bases: Sequence[FactorBasis], terms: list[Term]) -> list[Term]:
    """Return the terms to extend: `terms`, their subterms with one factor removed, and low-order terms.

    The low-order terms make it possible to find interactions whose factors have no main effects.
    """
    subterms = (subterm for term in terms for subterm in (term, *itertools.combinations(term, len(term) - 1)))
    parents = [subterm for subterm in dict.fromkeys(subterms) if len(subterm) < _MAX_INTERACTION_ORDER][:_MAX_PARENTS]
    has_few_factors = len(bases) <= _MAX_FACTORS_FOR_TRIPLES
    low_order_terms = build_main_effect_terms(bases, 2 if has_few_factors else 1)[: 2 * _MAX_PARENTS]
    linear_powers = [((factor, basis.power_indices[0]),) for factor, basis in enumerate(bases) if basis.power_indices]
    low_order_terms += linear_powers[:_MAX_PARENTS]
    if 2 < len(bases) <= _MAX_FACTORS_FOR_TRIPLES:
        linear_functions = [(factor, 0) for factor, basis in enumerate(bases) if basis.level_count > 1]
        low_order_terms += itertools.combinations(linear_functions, 2)
    return [parent for parent in dict.fromkeys([(), *parents, *low_order_terms]) if len(parent) < len(bases)]


def _screen_candidates(
    points: DesignPoints, parent_terms: list[Term], residuals: Float64Array, penalties: _TermPenalties
) -> list[Term]:
    """Return the products of a parent and one basis function with the best penalized fit to `residuals`."""
    columns = points.evaluate_terms(parent_terms)
    variances = np.einsum("ij,ij->i", columns, columns) * (residuals @ residuals) / points.point_count
    columns *= residuals
    parent_penalties = np.array([penalties.compute_term_penalty(parent) for parent in parent_terms])
    contains_factor = np.zeros((len(points.bases), len(parent_terms)), bool)
    for parent_index, parent in enumerate(parent_terms):
        contains_factor[[factor for factor, _ in parent], parent_index] = True
    scores, function_ids = [], []
    for factor, sums in enumerate(points.sum_columns_by_level(columns)):
        basis = points.bases[factor]
        function_penalties = penalties.compute_function_penalties(factor)
        base_penalties = np.where(
            contains_factor[factor] | (variances <= 0),
            np.inf,
            parent_penalties + penalties.compute_factor_penalty(factor),
        )
        used_indices = np.array(penalties.get_used_function_indices(factor), int)
        for family_index, function_indices in enumerate([*basis.screening_indices, used_indices]):
            gains = (basis.function_values[function_indices] @ sums) ** 2 / np.where(variances > 0, variances, 1)
            gains -= function_penalties[function_indices, None] + base_penalties
            if 0 < family_index < len(basis.screening_indices):
                # Step or hinge functions with nearby knots are highly correlated, so the best one suffices.
                best_indices = gains.argmax(axis=0)[None]
            else:
                best_indices = np.argsort(-gains, 0, "stable")[:3]
            scores.append(np.take_along_axis(gains, best_indices, 0))
            function_ids.append(
                np.stack([np.full(best_indices.shape, factor), function_indices[best_indices]], axis=-1)
            )
    score_matrix = np.concatenate(scores)
    id_matrix = np.concatenate(function_ids)
    candidates: dict[Term, None] = {}
    for flat_index in np.argsort(-score_matrix, axis=None, kind="stable")[: 4 * _MAX_CANDIDATES]:
        row, parent_index = divmod(int(flat_index), len(parent_terms))
        term = tuple(sorted((*parent_terms[parent_index], tuple(id_matrix[row, parent_index].tolist()))))
        if score_matrix[row, parent_index] > -np.inf and term not in penalties.selected_terms:
            candidates[term] = None
    return list(candidates)[:_MAX_CANDIDATES]


def _build_shifted_terms(bases: Sequence[FactorBasis], terms: list[Term]) -> list[Term]:
    """Return variants of `terms` with one knot shifted.

    Screening does not detect these, because a small error in a knot position causes large residuals at few points.
    """
    knot_positions = [
        (term, position)
        for term in terms
        for position, (factor, function_index) in enumerate(term)
        if bases[factor].get_adjacent_knot_indices(function_index)
    ]
    return [
        (*term[:position], (term[position][0], function_index), *term[position + 1 :])
        for term, position in knot_positions[:_MAX_SHIFTED_KNOTS]
        for function_index in bases[term[position][0]].get_adjacent_knot_indices(term[position][1])
    ]


def _run_stepwise_regression(
    points: DesignPoints,
    terms: list[Term],
    candidate_terms: list[Term],
    variance_inflations: Any = 1,
    allow_changes: bool = True,
) -> tuple[TermSelection, Float64Array]:
    """Run forward-backward stepwise regression from `terms`, and return the selection and its columns.

    Args:
        points: The data to fit.
        terms: The initially selected terms.
        candidate_terms: Other terms that may be added.
        variance_inflations: Divisors of each term's reduction in the residual sum of squares.
        allow_changes: If false, only nearly collinear terms are removed.
    """
    all_terms = list(dict.fromkeys([(), *terms, *candidate_terms]))
    columns = points.evaluate_terms(all_terms)
    term_penalties = _TermPenalties(points.bases, terms)
    penalties = np.array([term_penalties.compute_term_penalty(term) for term in all_terms])
    sweep = SweepOperator(columns, points.weighted_outcomes)
    sweep.toggle_column(0)
    total_ss = sweep.residual_sum_of_squares
    for index in range(1, len(terms) + 1):
        if sweep.tolerances[index] > _MIN_TOLERANCE:
            sweep.toggle_column(index)
    min_rss_change = _MIN_VARIANCE_FRACTION * total_ss
    max_terms = min(_MAX_TERMS, points.point_count // 2)
    for _ in range(2 * len(all_terms) if allow_changes and total_ss > 0 else 0):
        is_selected = sweep.selected_mask
        rss_changes = sweep.compute_rss_changes() / variance_inflations
        rss = sweep.residual_sum_of_squares + min_rss_change
        degrees_of_freedom = points.point_count - np.count_nonzero(is_selected)
        net_scores = (
            np.where(rss_changes > min_rss_change, degrees_of_freedom * np.log1p(rss_changes / rss), 0) - penalties
        )
        net_scores[0] = 0
        if net_scores[is_selected].min() < 0:
            sweep.toggle_column(int(np.where(is_selected, net_scores, 0).argmin()))
            continue
        is_eligible = ~is_selected & (sweep.tolerances > _MIN_TOLERANCE) & (rss_changes > min_rss_change)
        rss_reductions = np.where(is_eligible, np.minimum(rss_changes, sweep.residual_sum_of_squares), 0)
        net_scores = (1 - degrees_of_freedom) * np.log1p(-rss_reductions / rss) - penalties
        if net_scores.max() <= 0 or points.point_count - degrees_of_freedom > max_terms:
            break
        sweep.toggle_column(int(net_scores.argmax()))
    # Two terms that differ at only a few points can fit those points exactly, and diverge between them.
    min_tolerance = min(_MIN_SUPPORT_POINTS / points.point_count, _SUFFICIENT_TOLERANCE)
    while (is_collinear := sweep.selected_mask & (sweep.tolerances < min_tolerance))[1:].any():
        sweep.toggle_column(1 + int(np.where(is_collinear, sweep.compute_rss_changes(), np.inf)[1:].argmin()))
    selected_indices = np.flatnonzero(sweep.selected_mask)
    log_likelihood_ratio = (
        (points.point_count - len(selected_indices))
        * math.log(total_ss / (sweep.residual_sum_of_squares + min_rss_change))
        if total_ss > 0
        else 0
    )
    penalty = penalties[selected_indices[1:]].sum()
    selection = TermSelection(
        [all_terms[index] for index in selected_indices[1:]],
        sweep.coefficients[selected_indices],
        log_likelihood_ratio - penalty,
        penalty,
    )
    return selection, columns[selected_indices]
