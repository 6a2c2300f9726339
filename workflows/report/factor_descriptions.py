"""Text that describes the values of factors: a factor's domain, and a box in factor space."""

import math

from ...bridge.protocol.description import Factor
from ..config.distributions import build_distribution
from ..config.factor_domains import FactorDomain
from ..sensitivity.scenario_discovery import FactorRestriction, ScenarioBox
from .glossary import format_choices, format_range
from .number_format import format_number


def format_factor_domain(name: str, domain: FactorDomain, factor: Factor) -> str:
    """Format `domain`, with any truncation by the range that the simulator declares for `factor`."""
    if domain.choices is not None:
        return format_choices(domain.choices)
    range_text = format_range(domain.low, domain.high)
    if domain.mean is not None and domain.sd is not None:
        distribution = build_distribution(name, domain, factor)
        support_low = 0 if domain.distribution == "lognormal" else -math.inf
        range_text = format_range(
            distribution.low if distribution.low > support_low else None,
            distribution.high if distribution.high < math.inf else None,
        )
        mean, sd = format_number(domain.mean, domain.sd), format_number(domain.sd)
        parts = [
            f"{domain.distribution} with mean {mean} and sd {sd}",
            range_text and f"truncated ({range_text})",
        ]
    elif domain.mode is not None:
        parts = [range_text, f"triangular with mode {format_number(domain.mode)}"]
    else:
        parts = [range_text, "on a log scale" if domain.scale == "log" else ""]
    return ", ".join(filter(None, [*parts, f"at {domain.levels} levels" if domain.levels else ""]))


def format_box(box: ScenarioBox) -> str:
    """Format the restrictions of `box` as a conjunction of clauses."""
    return " and ".join(map(_format_restriction, box.restrictions))


def _format_restriction(restriction: FactorRestriction) -> str:
    """Format `restriction` as a clause, such as "demand is at least 12"."""
    if restriction.choices:
        return f"{restriction.factor} is {format_choices(restriction.choices)}"
    low, high = (
        None if bound is None else format_number(bound, min_digit_count=15)
        for bound in (restriction.low, restriction.high)
    )
    if low is None or high is None:
        return f"{restriction.factor} is at least {low}" if high is None else f"{restriction.factor} is at most {high}"
    return f"{restriction.factor} is {low}" if low == high else f"{restriction.factor} is from {low} to {high}"
