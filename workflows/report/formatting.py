"""Formatting of a study's measure, gains and confidence intervals."""

import math

from ..analysis.study_results import StudyResults
from ..statistics import GainEstimate
from .number_format import compute_range_width, format_number, format_rounded


def get_measure_label(results: StudyResults) -> str:
    return "success" if results.is_success_measure else results.objective.measure


def get_gain_unit(results: StudyResults) -> str:
    return "points of success" if results.is_success_measure else results.objective.measure


def classify_gain(gain: GainEstimate) -> str:
    """Classify `gain` as better, worse or inconclusive, by comparing its confidence interval with 0."""
    return "better" if gain.ci_low > 0 else "worse" if gain.ci_high < 0 else "no clear difference"


def format_measure(results: StudyResults, value: float) -> str:
    """Format `value`, a mean of the measure, with enough digits to distinguish the policies' means."""
    if results.is_success_measure:
        return f"{value:.1%}"
    gains = [results.gains[name] for name in results.policy_names if name != results.baseline_name]
    magnitudes = [magnitude for gain in gains if (magnitude := max(abs(gain.gain), gain.ci_high - gain.gain)) > 0]
    return format_number(value, min(magnitudes, default=0)) or "undefined"


def format_policy_mean(results: StudyResults, policy_name: str) -> str:
    """Format a policy's mean of the measure over the test episodes of all repeats."""
    return format_measure(results, results.get_outcome_values(policy_name).mean())


def format_outcome_mean(results: StudyResults, outcome: str, value: float) -> str:
    """Format `value`, a mean of `outcome`, with enough digits for the range of the policies' means."""
    if outcome == results.objective.success:
        return f"{value:.1%}"
    means = [results.means[policy_name][outcome].mean for policy_name in results.policy_names]
    return format_number(value, compute_range_width(means) / 10, 3)


def format_difference(
    results: StudyResults, value: float, with_sign: bool = True, estimate: GainEstimate | None = None
) -> str:
    """Format a difference in the measure. A success rate difference is in percentage points, clipped to 100.

    If `value` is part of an `estimate`, it is rounded to the precision that the confidence interval supports.
    """
    if math.isnan(value):
        return ""
    interval_width = estimate.ci_high - estimate.ci_low if estimate else 0
    if results.is_success_measure:
        text = f"{100 * min(abs(value), 1):.1f}"
    elif 0 < interval_width < math.inf:
        text = format_rounded(abs(value), interval_width / 2)
    else:
        text = format_number(abs(value))
    if not with_sign or not float(text.replace(",", "")):
        return text
    return ("+" if value > 0 else "\N{MINUS SIGN}") + text


def format_gain(results: StudyResults, gain: GainEstimate) -> tuple[str, str]:
    """Format the point estimate and the confidence interval of `gain`."""
    estimate, ci_low, ci_high = (format_difference(results, value, estimate=gain) for value in gain)
    if gain.ci_high - gain.ci_low == math.inf:
        return estimate, "unbounded"
    return estimate, f"{ci_low} to {ci_high}" if ci_low and ci_high else "unknown"


def format_comparison_row(results: StudyResults, first_name: str, second_name: str, gain: GainEstimate) -> list[str]:
    """Format the table cells for the `gain` of `first_name` over `second_name`: pair, gain, interval and conclusion."""
    winner = first_name if gain.ci_low > 0 else second_name if gain.ci_high < 0 else None
    conclusion = f"{winner} is better" if winner else classify_gain(gain)
    return [f"{first_name} against {second_name}", *format_gain(results, gain), conclusion]


def format_rate(fraction: float) -> str:
    """Format `fraction` as `format_percentage` does, but never round it up to 100%."""
    return "over 99%" if 0.995 <= fraction < 1 else format_percentage(fraction)


def format_percentage(fraction: float) -> str:
    """Format `fraction` as an integer percentage, or as "" if it is NaN."""
    if math.isnan(fraction):
        return ""
    return "under 1%" if 0 < fraction < 0.005 else f"{fraction:z.0%}".replace("-", "\N{MINUS SIGN}")
