"""Charts of the effects of single factors: Sobol indices and marginal means."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from ..analysis.sensitivity_analysis import SensitivityAnalysis
from ..analysis.study_results import StudyResults
from ..sensitivity.sobol import SobolResult
from ..statistics import MeanEstimate
from .charts import Chart, assign_policy_colors, mark_infinite_values, wrap_label
from .factor_axes import (
    format_bin_labels,
    format_factor_label,
    has_log_scale,
    select_extreme_indices,
    set_x_tick_labels,
)
from .number_format import format_number
from .outcome_formatter import OutcomeFormatter
from .palette import get_color, get_series_color

_MAX_BARS = 10
_MIN_LOG_AXIS_RATIO = 10  # A narrower range of a log-scale factor is drawn on a linear axis.
_MAX_CATEGORIES = 10  # The number of values of a categorical factor that fit in one chart.


def plot_sobol_indices(response_label: str, sobol_result: SobolResult) -> Chart:
    """Plot the first-order and total indices of the top factors as bars with confidence intervals."""
    top_factors = sobol_result.sobol_indices[:_MAX_BARS]
    caption = f"What matters to {response_label}: Sobol indices, with 95% confidence intervals."
    if len(top_factors) < len(sobol_result.sobol_indices):
        caption += f" These are the {len(top_factors)} largest of {len(sobol_result.sobol_indices)}."
    first_order = [(indices.first_order, indices.first_order_low, indices.first_order_high) for indices in top_factors]
    total = [(indices.total, indices.total_low, indices.total_high) for indices in top_factors]
    y_positions = np.arange(len(top_factors))
    with Chart(caption, 0.9 + 0.4 * len(top_factors)) as chart:
        axes = chart.axes
        legend_entries = []
        for label, values, offset, alpha in (("first-order", first_order, -0.18, 0.45), ("total", total, 0.18, 1)):
            estimates, ci_low, ci_high = np.array(values).T
            bars = axes.barh(y_positions + offset, estimates, 0.34, color=get_series_color(0), alpha=alpha)
            legend_entries.append((bars, label))
            axes.hlines(y_positions + offset, ci_low, ci_high, color=get_color("fixed"), linewidth=1)
        axes.set_yticks(y_positions, [wrap_label(indices.factor, 18) for indices in top_factors])
        axes.set(xlim=(0, 1.02), ylim=(len(top_factors) - 0.5, -0.5), xlabel="Sobol index")
        axes.set_xticks([0, 0.5, 1])
        axes.set_title(wrap_label(response_label, 24))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        chart.add_legend(legend_entries)
    return chart


def plot_marginal_means(
    results: StudyResults,
    sensitivity: SensitivityAnalysis,
    outcome: str,
    factors: Sequence[str],
    policy_names: Sequence[str],
) -> list[Chart]:
    """Plot each policy's mean of `outcome` against each of `factors`, in one chart per factor with a common y range."""
    formatter = OutcomeFormatter(results, outcome)
    curves_by_factor = {
        factor: {name: sensitivity.compute_marginal_means(name, outcome, factor) for name in policy_names}
        for factor in factors
    }
    all_estimates = np.array(
        [mean[:3] for curves in curves_by_factor.values() for curve in curves.values() for mean in curve]
    )
    if not len(finite_estimates := all_estimates[np.isfinite(all_estimates)]):
        return []
    low = finite_estimates.min()
    high = finite_estimates.max()
    if formatter.is_rate:
        low, high = np.clip([low, high], 0, 1)
    margin = 0.05 * (high - low) or 0.05 * abs(high) or 0.05
    return [
        _plot_factor_curves(results, sensitivity, formatter, factor, curves, (low - margin, high + margin))
        for factor, curves in curves_by_factor.items()
    ]


def _plot_factor_curves(
    results: StudyResults,
    sensitivity: SensitivityAnalysis,
    formatter: OutcomeFormatter,
    factor: str,
    curves: Mapping[str, list[MeanEstimate]],
    y_limits: Any,
) -> Chart:
    """Plot `curves`, each policy's mean in each bin of `factor`: as lines if it is numeric, else as error bars."""
    bins = sensitivity.bins_by_factor[factor]
    is_numeric = sensitivity.is_numeric_by_factor[factor]
    colors = assign_policy_colors(results)
    positions = np.array([factor_bin.center for factor_bin in bins])
    caption = f"Mean {formatter.name} by {factor}, with 95% confidence intervals."
    if any(np.isinf(estimate.mean) for curve in curves.values() for estimate in curve):
        caption += " An arrowhead marks an infinite mean."
    if not is_numeric and len(bins) > _MAX_CATEGORIES:
        caption += f" Of its {len(bins):,} values, these have the lowest and highest means."
        main_curve = next(iter(curves.values()))
        selected_indices = select_extreme_indices([estimate.mean for estimate in main_curve], _MAX_CATEGORIES)
        bins = [bins[index] for index in selected_indices]
        positions = np.arange(len(selected_indices))
        curves = {name: [curve[index] for index in selected_indices] for name, curve in curves.items()}
    with Chart(caption, 2.3) as chart:
        axes = chart.axes
        legend_entries = []
        for curve_index, (name, curve) in enumerate(curves.items()):
            means, ci_low, ci_high = np.array([estimate[:3] for estimate in curve]).T
            if is_numeric:
                axes.fill_between(positions, ci_low, ci_high, color=colors[name], alpha=0.18, linewidth=0)
                (line,) = axes.plot(positions, means, "o-", color=colors[name], markersize=3)
            else:
                offset_positions = positions + 0.12 * (curve_index - (len(curves) - 1) / 2)
                axes.vlines(offset_positions, ci_low, ci_high, color=colors[name])
                (line,) = axes.plot(offset_positions, means, "o", color=colors[name])
            mark_infinite_values(axes, "y", positions, means, colors[name])
            legend_entries.append((line, name))
        if not is_numeric:
            set_x_tick_labels(chart, positions, format_bin_labels(results, factor, bins))
            axes.set_xlim(positions.min() - 0.5, positions.max() + 0.5)
        elif has_log_scale(results, factor) and positions.max() >= _MIN_LOG_AXIS_RATIO * positions.min():
            axes.set_xscale("log")
            has_many_decades = positions.max() > _MIN_LOG_AXIS_RATIO**2 * positions.min()
            axes.xaxis.set_major_locator(LogLocator(subs=(1,) if has_many_decades else (1, 2, 5), numticks=6))
            axes.xaxis.set_major_formatter(lambda value, _: format_number(value))  # the default one emits mathtext
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=format_factor_label(results, factor), ylim=y_limits)
        formatter.format_axis(axes.yaxis)
        if len(legend_entries) > 1:
            chart.add_legend(legend_entries)
    return chart
