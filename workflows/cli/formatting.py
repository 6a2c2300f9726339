"""Formatting of result tables for the terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..report.number_format import format_number

if TYPE_CHECKING:
    from ..analysis.study_results import StudyResults
    from ..api.evaluate import EvaluationResult

_MAX_SETTING_ROWS = 30
_MAX_SETTING_WIDTH = 60


def format_evaluation(evaluation: EvaluationResult) -> str:
    """Format the outcome means of `evaluation`, each policy's difference from the first, and the constraint results."""
    from ..execution.constraint_messages import format_constraint_check

    mean_rows = [
        [outcome, name, mean_text or "undefined", interval_text, f"{mean.episode_count:,}"]
        for outcome, means in evaluation.means.items()
        for name, mean in means.items()
        for mean_text, interval_text in [_format_estimate_columns(*mean[:3])]
    ]
    sections = [_format_table(["outcome", "policy", "mean", "95% CI", "episodes"], mean_rows)]
    if evaluation.differences:
        reference_policy = next(iter(evaluation.means[evaluation.measure]))
        header = ["policy", f"{evaluation.measure}, difference from {reference_policy}", "95% CI"]
        rows = [[name, *_format_estimate_columns(*difference)] for name, difference in evaluation.differences.items()]
        sections.append(_format_table(header, rows))
    constraint_lines = [
        format_constraint_check(name, check, "test")
        for name, checks in evaluation.constraint_checks.items()
        for check in checks
    ]
    if constraint_lines:
        sections.append("\n".join(constraint_lines))
    return "\n\n".join(sections)


def format_comparison(studies: Mapping[str, StudyResults], table: Any) -> str:
    """Format `table`, the DataFrame that `compare_studies` built from `studies`, and the settings that differ."""
    rows = []
    for row in table.itertuples():
        mean = _format_estimate_inline(row.mean, row.low, row.high)
        gain = "" if row.policy == row.against else _format_estimate_inline(row.gain, row.gain_low, row.gain_high)
        difference = _format_estimate_inline(row.difference, row.difference_low, row.difference_high)
        if row.paired:
            difference += ", paired"
        rows.append([row.study, row.policy, row.measure, mean, gain and f"{gain} over {row.against}", difference])
    header = ["study", "policy", "measure", "mean (95% CI)", "gain", f"difference from {next(iter(studies))}"]
    return f"{_format_table(header, rows)}\n\n{_format_differing_settings(studies)}"


def _format_differing_settings(studies: Mapping[str, StudyResults]) -> str:
    from ..analysis.study_comparison import find_differing_settings

    rows = [[path, *map(_truncate_setting, values)] for path, values in find_differing_settings(studies).items()]
    if not rows:
        return "No setting differs."
    text = _format_table(["setting", *studies], rows[:_MAX_SETTING_ROWS])
    omitted_count = len(rows) - _MAX_SETTING_ROWS
    return f"{text}\nand {omitted_count} more" if omitted_count > 0 else text


def _truncate_setting(value: str) -> str:
    return value if len(value) <= _MAX_SETTING_WIDTH else f"{value[: _MAX_SETTING_WIDTH - 3]}..."


def _format_estimate_columns(value: float, ci_low: float, ci_high: float) -> tuple[str, str]:
    """Format `value` and its confidence interval, rounded to the third significant digit of the interval's width."""
    width = ci_high - ci_low
    if not math.isfinite(width):
        return format_number(value), f"{format_number(ci_low)} to {format_number(ci_high)}" if ci_low < ci_high else ""
    if width:
        decimals = 2 - math.floor(math.log10(width))
        value, ci_low, ci_high = (round(number, decimals) for number in (value, ci_low, ci_high))
    return format_number(value, width), f"{format_number(ci_low, width)} to {format_number(ci_high, width)}"


def _format_estimate_inline(value: float, ci_low: float, ci_high: float) -> str:
    """Format `value`, followed by its confidence interval in parentheses if it has one."""
    value_text, interval_text = _format_estimate_columns(value, ci_low, ci_high)
    return f"{value_text} ({interval_text})" if interval_text else value_text


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format `header` and `rows` as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in (header, *rows))
