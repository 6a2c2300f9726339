"""Sobol indices from a metamodel: each factor's fraction of the variance of the outcome's conditional mean."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .basis import FactorBasis
from .collinearity import Collinearity
from .metamodel import Metamodel

FitQuality = Literal["good", "rough", "none", "constant", "few", "infinite"]

_DISCRETIZATION_ERROR = 0.003  # an index's error from discretizing the factors and omitting negligible terms
_MAX_UNEXPLAINED_FRACTION = 0.1  # of the non-noise variance, for a "good" fit
_INTERACTION_ORDER_RATIO = 1.5  # the assumed order of undetected interactions, relative to detected ones
_UNDETECTED_FRACTION = 0.2  # the fraction of the unexplained variance that may be terms hidden by noise
_MIN_INTERACTION_INDEX = 0.005
_MIN_MAJOR_INTERACTION_INDEX = 0.05
_MAX_INTERACTIONS = 10
_MIN_CONFOUNDED_INDEX = 0.05  # confounded factors are reported if the sum of their total indices reaches this


class SobolIndices(NamedTuple):
    """One factor's Sobol indices. The `_low` and `_high` fields are the bounds of their 95% confidence intervals.

    Attributes:
        factor: The factor's name.
        first_order: The first-order index: the fraction of the variance due to the factor's main effect.
        total: The total-effect index, which also includes all interactions of the factor.
    """

    factor: str
    first_order: float
    first_order_low: float
    first_order_high: float
    total: float
    total_low: float
    total_high: float


class PairInteraction(NamedTuple):
    """The interaction of two factors. `second_order` is their second-order Sobol index."""

    first_factor: str
    second_factor: str
    second_order: float


class SobolResult(NamedTuple):
    """The sensitivity analysis of one outcome. The three fractions are of the variance between episodes, and sum to 1.

    Attributes:
        sobol_indices: The indices of each factor, sorted by decreasing total-effect index.
        interactions: The largest pairwise interactions, sorted by decreasing second-order index.
        explained_fraction: The fraction that the metamodel predicts.
        noise_fraction: The fraction that does not depend on the factors.
        unexplained_fraction: The remaining fraction.
        fit_quality: "good" or "rough" for a small or large `unexplained_fraction`. Without indices, "none" (no effect
            detected), "constant" (zero variance), "few" (insufficient data) or "infinite" (undefined variance).
        episode_count: The number of episodes analyzed.
        confounded_factors: The names of the factors whose effects cannot be separated because of collinearity.
    """

    sobol_indices: list[SobolIndices]
    interactions: list[PairInteraction]
    explained_fraction: float
    noise_fraction: float
    unexplained_fraction: float
    fit_quality: FitQuality
    episode_count: int
    confounded_factors: tuple[str, ...] = ()

    @property
    def major_interactions(self) -> list[PairInteraction]:
        """The `interactions` with a large second-order index, between factors whose total indices are significant."""
        significant_factors = {indices.factor for indices in self.sobol_indices if indices.total_low > 0}
        return [
            interaction
            for interaction in self.interactions
            if interaction.second_order >= _MIN_MAJOR_INTERACTION_INDEX and significant_factors >= set(interaction[:2])
        ]

    @classmethod
    def create_empty(cls, fit_quality: FitQuality, episode_count: int) -> Self:
        """Create a result without indices, where `fit_quality` gives the reason."""
        variance_fractions = (0.0, 1.0, 0.0) if fit_quality == "none" else (np.nan,) * 3
        return cls([], [], *variance_fractions, fit_quality, episode_count)

    def to_list(self) -> list[Any]:
        """Return the fields as a JSON-serializable list, with None in place of NaN."""
        return [None if value != value else value for value in self]

    @classmethod
    def from_list(cls, serialized: list[Any]) -> Self:
        fields: list[Any] = [np.nan if item is None else item for item in serialized]
        factors, interactions, *other_fields = fields
        result = cls(
            [SobolIndices(*item) for item in factors], [PairInteraction(*item) for item in interactions], *other_fields
        )
        return result._replace(confounded_factors=tuple(result.confounded_factors))


def compute_sobol_indices(
    factor_names: Sequence[str],
    bases: Sequence[FactorBasis],
    model: Metamodel,
    collinearity: Collinearity,
    episode_count: int,
) -> SobolResult:
    """Compute first-order, total and second-order Sobol indices from the coefficients of `model`.

    Args:
        factor_names: The name of each factor.
        bases: The basis of each factor.
        model: The metamodel of an outcome standardized to variance 1.
        collinearity: The dependencies between the factors. The intervals of confounded factors range from 0 to their
            combined total index.
        episode_count: The number of episodes that were fitted.
    """
    partial_variances = _compute_partial_variances(bases, model)
    main_variances, interaction_variances = np.zeros((2, len(factor_names), 1 + model.error_samples.shape[1]))
    for factors, variance in partial_variances.items():
        (main_variances if len(factors) == 1 else interaction_variances)[list(factors)] += variance
    main_variances += model.marginal_lack_of_fit_variances[:, None]
    attributed_variance = np.sum(list(partial_variances.values()), axis=0) + model.marginal_lack_of_fit_variances.sum()
    main_variances = np.maximum(main_variances, 0)
    interaction_variances = np.maximum(interaction_variances, 0)
    unattributed_variance = max(model.lack_of_fit_variance - model.marginal_lack_of_fit_variances.sum(), 0)
    total_variance = np.maximum(attributed_variance, main_variances.max(axis=0) + 1e-12) + unattributed_variance
    attribution = _attribute_lack_of_fit(
        main_variances[:, 0],
        interaction_variances[:, 0],
        total_variance[0] - unattributed_variance,
        unattributed_variance,
    )
    first_order = main_variances / total_variance
    total_order = (
        main_variances + interaction_variances + attribution[:, None] * unattributed_variance
    ) / total_variance
    first_order[:, 0] /= max(first_order[:, 0].sum(), 1)
    noise = round(min(float(model.noise_variance), 1), 4)
    explained = round(float(np.clip(1 - model.prediction_mse, 0, 1 - noise)), 4)
    unexplained = abs(round(1 - noise - explained, 4))
    unmodeled_fraction = max(
        model.lack_of_fit_variance / total_variance[0],
        _UNDETECTED_FRACTION * unexplained / (explained + unexplained or 1),
    )
    first_order_intervals = _compute_intervals(
        first_order, unmodeled_fraction * first_order[:, 0], unmodeled_fraction * total_order[:, 0] / 2
    )
    total_intervals = _compute_intervals(
        total_order, unmodeled_fraction * np.maximum(attribution, total_order[:, 0]), unmodeled_fraction
    )
    # One row per factor, with the numeric fields of SobolIndices as columns.
    rows = np.concatenate([first_order_intervals, total_intervals]).T
    confounded_indices = collinearity.find_confounded_factors(rows[:, 4] > 0)
    confounded_total = rows[confounded_indices, 3].sum()
    confounded_factors = [
        factor_names[index] for index in confounded_indices if confounded_total >= _MIN_CONFOUNDED_INDEX
    ]
    if not explained or not (rows[:, 4].any() or confounded_factors):
        return SobolResult.create_empty("none", episode_count)
    if confounded_total > 0:
        rows[confounded_indices, 1] = rows[confounded_indices, 4] = 0
        rows[confounded_indices, 2] = rows[confounded_indices, 5] = min(rows[confounded_indices, 5].sum(), 1)
    factor_indices = [SobolIndices(name, *row) for name, row in zip(factor_names, rows.round(4).tolist(), strict=True)]
    interactions = _compute_pair_interactions(factor_names, partial_variances, total_variance[0])
    fit_quality: FitQuality = "rough" if unexplained > _MAX_UNEXPLAINED_FRACTION * (1 - noise) else "good"
    factor_indices.sort(key=lambda indices: -indices.total)
    return SobolResult(
        factor_indices,
        interactions,
        explained,
        noise,
        unexplained,
        fit_quality,
        episode_count,
        tuple(confounded_factors),
    )


def _compute_pair_interactions(
    factor_names: Sequence[str], partial_variances: dict[tuple[int, ...], Float64Array], total_variance: float
) -> list[PairInteraction]:
    """Return the largest second-order indices, in decreasing order."""
    interactions = []
    for factors, variances in partial_variances.items():
        second_order = round(float(variances[0] / total_variance), 4)
        if len(factors) == 2 and second_order >= _MIN_INTERACTION_INDEX:
            interactions.append(PairInteraction(factor_names[factors[0]], factor_names[factors[1]], second_order))
    interactions.sort(key=lambda interaction: -interaction.second_order)
    return interactions[:_MAX_INTERACTIONS]


def _attribute_lack_of_fit(
    main_variances: Float64Array,
    interaction_variances: Float64Array,
    attributed_variance: float,
    unattributed_variance: float,
) -> Float64Array:
    """Return the fraction of the lack of fit that involves each factor, assuming it resembles the detected terms."""
    total_interaction = max(attributed_variance - main_variances.sum(), interaction_variances.max())
    if total_interaction <= unattributed_variance / 10 + 1e-12:
        return np.asarray(np.minimum(main_variances / attributed_variance, 1))
    return np.asarray(1 - (1 - interaction_variances / total_interaction) ** _INTERACTION_ORDER_RATIO)


def _compute_intervals(samples: Float64Array, lower_margin: Any, upper_margin: Any) -> Float64Array:
    """Return the rows (estimate, low, high), with 95% intervals widened by `lower_margin` and `upper_margin`.

    `samples` is indexed [factor, sample], and its column 0 contains the point estimates.
    """
    low, high = np.quantile(samples[:, 1:], [0.025, 0.975], axis=1)
    estimates = samples[:, 0]
    bounds = (
        np.minimum(low, estimates) - lower_margin - _DISCRETIZATION_ERROR,
        np.maximum(high, estimates) + upper_margin + _DISCRETIZATION_ERROR,
    )
    return np.asarray(np.clip([estimates, *bounds], 0, 1) + 0.0)


def _compute_partial_variances(bases: Sequence[FactorBasis], model: Metamodel) -> dict[tuple[int, ...], Float64Array]:
    """Return the variance due to each set of factors: the point estimate, then one value per error sample.

    The samples include the error from the tails of a nonuniform factor, which only its extreme cases represent. As in
    the Bayesian bootstrap, their weights are multiplied by a standard exponential variable.
    """
    tail_multipliers = np.random.default_rng(0).standard_exponential((len(bases), model.error_samples.shape[1]))
    terms_by_factors = defaultdict(list)
    for term_index, term in enumerate(model.terms):
        terms_by_factors[tuple(factor for factor, _ in term)].append(term_index)
    variances = {}
    for factors, term_indices in terms_by_factors.items():
        factor_grams, tail_grams = {}, {}
        for position, factor in enumerate(factors):
            basis = bases[factor]
            functions = basis.function_values[[model.terms[term_index][position][1] for term_index in term_indices]]
            factor_grams[factor] = (functions * basis.level_weights) @ functions.T
            if basis.tail_weight:
                tail_grams[factor] = basis.tail_weight * functions[:, [0, -1]] @ functions[:, [0, -1]].T
        gram_matrix = np.prod(list(factor_grams.values()), axis=0)
        coefficients = model.coefficients[term_indices]
        errors = model.error_samples[term_indices]
        error_variances = np.einsum("ij,ij->j", errors, gram_matrix @ errors)  # the bias from estimation error
        estimate = coefficients @ gram_matrix @ coefficients - error_variances.mean()
        variances[factors] = estimate + np.append(
            0, 2 * coefficients @ gram_matrix @ errors + error_variances - error_variances.mean()
        )
        for factor, tail_gram in tail_grams.items():
            tail_matrix = np.prod(list((factor_grams | {factor: tail_gram}).values()), axis=0)
            variances[factors][1:] += (tail_multipliers[factor] - 1) * (coefficients @ tail_matrix @ coefficients)
    return variances
