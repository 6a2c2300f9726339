"""Sentences that summarize the Sobol indices of one response."""

import numpy as np

from ..sensitivity.sobol import SobolResult
from .formatting import format_percentage

_MIN_REPORTED_INDEX = 0.05  # The smallest Sobol index for which a factor is mentioned.
# As a fraction of the total variance. At a success rate of 0.5, it is a standard deviation of 3.5 percentage points.
_MIN_EXPLAINED_FRACTION = 0.005
_MAX_LISTED_FACTORS = 3
_MAX_CONFOUNDED_FACTORS = 6
_TOO_NOISY_MESSAGE = "the episodes are too few or too noisy to say which factor matters"
_NO_EFFECT_MESSAGES = {
    "none": "no factor's effect stands out from the noise",
    "constant": "it is the same in every episode",
    "few": "there are too few episodes to tell",
    "infinite": "some episodes have an infinite value, so there is no variance to attribute",
}


def has_significant_effect(sobol_result: SobolResult) -> bool:
    """Return whether the explained fraction reaches `_MIN_EXPLAINED_FRACTION` and some total index is significant."""
    return sobol_result.explained_fraction >= _MIN_EXPLAINED_FRACTION and any(
        indices.total_low > 0 for indices in sobol_result.sobol_indices
    )


def is_ranking_known(sobol_result: SobolResult) -> bool:
    """Return whether the top factor is significantly above every confounded factor, which holds if there is none."""
    return all(
        indices.total_high < sobol_result.sobol_indices[0].total_low
        for indices in sobol_result.sobol_indices
        if indices.factor in sobol_result.confounded_factors
    )


def summarize_effects(response_label: str, sobol_result: SobolResult) -> str:
    """Describe the top factors, the interactions and the variance decomposition of a response."""
    if not has_significant_effect(sobol_result):
        return f"For {response_label}, {explain_missing_effects(sobol_result)}."
    if sobol_result.confounded_factors:
        sentences = [
            f"For {response_label}, {describe_confounding(sobol_result)}.",
            f"Of the other factors, what matters most is {format_top_factors(sobol_result)}.",
        ]
    else:
        sentences = [f"For {response_label}, what matters most is {format_top_factors(sobol_result)}."]
    interactions = [
        f"{interaction.first_factor} with {interaction.second_factor} "
        f"({format_variance_fraction(interaction.second_order)})"
        for interaction in sobol_result.major_interactions
    ]
    if interactions:
        sentences.append(f"Some factors interact: {', '.join(interactions[:_MAX_LISTED_FACTORS])}.")
    explained = format_variance_fraction(sobol_result.explained_fraction)
    noise = format_variance_fraction(sobol_result.noise_fraction)
    unexplained = format_variance_fraction(sobol_result.unexplained_fraction)
    sentences.append(
        f"Of the variance between episodes, {explained} is explained by the factors, {noise} is noise, "
        f"and {unexplained} is unexplained."
    )
    if sobol_result.fit_quality == "rough":
        sentences.append("The fit is rough, so the confidence intervals have been widened.")
    return " ".join(sentences)


def describe_dominant_factors(sobol_result: SobolResult, measure_label: str) -> str:
    """Describe the factor with the largest total index, and any whose index lies within its confidence interval."""
    threshold = sobol_result.sobol_indices[0].total_low
    top_factors = [indices.factor for indices in sobol_result.sobol_indices if not indices.total < threshold]
    if len(top_factors) > _MAX_LISTED_FACTORS or len(top_factors) == len(sobol_result.sobol_indices):
        return f"The factors matter to {measure_label}, but no one of them clearly matters most."
    if len(top_factors) > 1:
        return f"Of the factors, {_join_names(top_factors)} matter most to {measure_label}."
    return f"Of the factors, {top_factors[0]} matters most to {measure_label}."


def format_top_factors(sobol_result: SobolResult) -> str:
    """Format the names and total indices of up to `_MAX_LISTED_FACTORS` top factors that are not confounded."""
    candidates = [
        indices for indices in sobol_result.sobol_indices if indices.factor not in sobol_result.confounded_factors
    ][:_MAX_LISTED_FACTORS]
    # A factor whose index could be 0 is listed only if it outranks a significant one.
    significant_count = max((rank for rank, indices in enumerate(candidates, 1) if indices.total_low > 0), default=0)
    top_factors = [
        indices for indices in candidates[:significant_count] if indices.total >= _MIN_REPORTED_INDEX
    ] or candidates[:1]
    return ", ".join(f"{indices.factor} ({format_variance_fraction(indices.total)})" for indices in top_factors)


def explain_missing_effects(sobol_result: SobolResult) -> str:
    """Return a clause that says why `sobol_result` shows no significant effect."""
    if (
        sobol_result.sobol_indices
        and sobol_result.explained_fraction < _MIN_EXPLAINED_FRACTION
        and sobol_result.unexplained_fraction < _MIN_REPORTED_INDEX
    ):
        return "the factors hardly matter: they explain under 1% of the variance between episodes"
    if sobol_result.confounded_factors:
        return describe_confounding(sobol_result)
    return _NO_EFFECT_MESSAGES.get(sobol_result.fit_quality, _TOO_NOISY_MESSAGE)


def describe_confounding(sobol_result: SobolResult) -> str:
    """Return a clause that names the `confounded_factors` of `sobol_result`, which must have some."""
    names = list(sobol_result.confounded_factors)
    if len(names) == 1:
        return (
            f"the effect of {names[0]} cannot be separated, because it is collinear with other factors in this design"
        )
    if len(names) > _MAX_CONFOUNDED_FACTORS:
        names[_MAX_CONFOUNDED_FACTORS - 1 :] = [f"{len(names) - _MAX_CONFOUNDED_FACTORS + 1} other factors"]
    return f"the effects of {_join_names(names)} cannot be separated, because they are collinear in this design"


def _join_names(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def format_variance_fraction(fraction: float) -> str:
    """Format an estimated `fraction` as a percentage, clipped to between 0% and 100%."""
    return format_percentage(float(np.clip(fraction, 0, 1)))
