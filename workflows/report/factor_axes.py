"""Axis labels, tick labels and bin selection for charts that have a factor on an axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..analysis.study_results import StudyResults
from ..config.cases import get_factor_domains
from ..sensitivity.binning import Bin
from .charts import Chart, wrap_label
from .extrapolation import is_outside_training_range
from .glossary import Glossary, format_label_with_unit
from .number_format import compute_min_spacing, format_number, format_rounded

_MAX_TICK_LABEL_CHARS = 36  # The total length of the tick labels that fit side by side.
_ROTATED_LABEL_INCHES_PER_CHAR = 0.03


def format_factor_label(results: StudyResults, factor: str) -> str:
    return format_label_with_unit(factor, Glossary.from_results(results).describe_factor(factor))


def has_log_scale(results: StudyResults, factor: str) -> bool:
    """Return whether the test domain of `factor` has `scale: log`."""
    domain = get_factor_domains(results.study, results.description, "test").get(factor)
    return domain is not None and domain.scale == "log"


def format_bin_labels(results: StudyResults, factor: str, bins: Sequence[Bin]) -> list[str]:
    """Format the bounds of each bin of `factor`, with an asterisk if the bin extends beyond the training range."""
    bin_bounds = [(factor_bin.low, factor_bin.high) for factor_bin in bins]
    resolution = compute_min_spacing(factor_bin.center for factor_bin in bins)
    if all(low == high for low, high in bin_bounds):
        labels = [
            str(low) if isinstance(low, str | bool) else format_number(low, resolution, 3) for low, _ in bin_bounds
        ]
    elif isinstance(bins[0].low, str | bool):
        labels = [" to ".join(dict.fromkeys(map(str, pair))) for pair in bin_bounds]
    elif has_log_scale(results, factor):
        labels = [
            "\N{EN DASH}".join(dict.fromkeys(format_number(bound, min(high - low, bound), 2) for bound in (low, high)))
            for low, high in bin_bounds
        ]
    else:
        is_integer = all(float(bound).is_integer() for pair in bin_bounds for bound in pair)
        separator = " to " if float(bins[0].low) < 0 else "\N{EN DASH}"
        formatted_bounds = (
            [format_rounded(float(bound), 10 if is_integer else resolution) for bound in pair] for pair in bin_bounds
        )
        labels = [separator.join(dict.fromkeys(pair)) for pair in formatted_bounds]
    return [
        f"{label}*" if is_outside_training_range(results, factor, np.array(pair)).any() else label
        for label, pair in zip(labels, bin_bounds, strict=True)
    ]


def set_x_tick_labels(chart: Chart, positions: Any, labels: list[str]) -> None:
    """Place `labels` at `positions`. If they do not fit side by side, rotate them and make the chart taller."""
    if max(map(len, labels)) * len(labels) <= _MAX_TICK_LABEL_CHARS:
        chart.axes.set_xticks(positions, labels, fontsize=8)
        return
    labels = [wrap_label(label, 16, 1) for label in labels]
    extra_height = _ROTATED_LABEL_INCHES_PER_CHAR * max(map(len, labels))
    chart.figure.set_figheight(chart.figure.get_figheight() + extra_height)
    chart.axes.set_xticks(positions, labels, fontsize=8, rotation=35, ha="right", rotation_mode="anchor")


def select_extreme_indices(means: Any, max_count: int) -> Any:
    """Return the indices of at most `max_count` of the lowest and highest `means`, in ascending order, ignoring NaN."""
    order = np.argsort(means, kind="stable")[: np.count_nonzero(~np.isnan(means))]
    return order if len(order) <= max_count else np.concatenate([order[: max_count // 2], order[-(max_count // 2) :]])
