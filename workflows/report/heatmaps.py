"""Heat maps of the measure and the gain over two factors."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from ..analysis.sensitivity_analysis import GAIN_OUTCOME, HeatmapData, SensitivityAnalysis
from ..analysis.study_results import StudyResults
from .charts import Chart, wrap_label
from .factor_axes import format_bin_labels, format_factor_label, select_extreme_indices, set_x_tick_labels
from .number_format import compute_range_width
from .outcome_formatter import OutcomeFormatter
from .palette import get_color

_MAX_BINS_PER_AXIS = 8
# Odd, so that a gain of 0 has its own shade, and small enough that matplotlib does not rasterize the color bar.
_COLORMAP_LEVELS = 21
_DARK_LUMINANCE = 0.5  # Cells darker than this have white text.
_LUMINANCE_WEIGHTS = (0.3, 0.59, 0.11)
_MAX_CELL_ROW_CHARS = 36  # The total length of the values that fit in one row of cells.


def plot_heatmaps(results: StudyResults, sensitivity: SensitivityAnalysis, policy_names: Sequence[str]) -> list[Chart]:
    """Plot each policy's measure on one color scale, and then each policy's gain on another."""
    measure = results.objective.measure
    non_baselines = [name for name in policy_names if name != results.baseline_name]
    selected_bins = _select_bins(sensitivity.compute_heatmap(results.main_policy, measure))
    charts = []
    for outcome, names in ((measure, policy_names), (GAIN_OUTCOME, non_baselines)):
        heatmaps = {name: _slice_heatmap(sensitivity.compute_heatmap(name, outcome), *selected_bins) for name in names}
        values = np.array([heatmap.means for heatmap in heatmaps.values()])
        formatter = OutcomeFormatter(results, outcome)
        if np.isfinite(values).any():
            color_scale = _build_color_scale(formatter, values[np.isfinite(values)])
            charts += [
                _plot_heatmap(results, sensitivity, name, heatmap, formatter, color_scale)
                for name, heatmap in heatmaps.items()
            ]
    return charts


def _select_bins(heatmap: HeatmapData) -> list[Any]:
    """Return the x and y indices of the bins to show: all or, if too many, those with the lowest and highest means."""
    indices_by_axis = []
    for axis, bins in enumerate((heatmap.x_bins, heatmap.y_bins)):
        if len(bins) <= _MAX_BINS_PER_AXIS:
            indices_by_axis.append(np.arange(len(bins)))
            continue
        counts = heatmap.episode_counts.sum(axis=axis)
        means = np.nansum(heatmap.means * heatmap.episode_counts, axis=axis) / np.where(counts > 0, counts, np.nan)
        indices_by_axis.append(select_extreme_indices(means, _MAX_BINS_PER_AXIS))
    return indices_by_axis


def _slice_heatmap(heatmap: HeatmapData, x_indices: Any, y_indices: Any) -> HeatmapData:
    x_bins = [heatmap.x_bins[index] for index in x_indices]
    y_bins = [heatmap.y_bins[index] for index in y_indices]
    selection = np.ix_(y_indices, x_indices)
    return HeatmapData(x_bins, y_bins, heatmap.means[selection], heatmap.episode_counts[selection])


def _build_color_scale(formatter: OutcomeFormatter, values: Any) -> ScalarMappable:
    """Build a color scale that covers `values`: diverging around 0 for a gain, and sequential for an outcome."""
    if formatter.is_gain:
        high = np.nanmax(np.abs(values)) or 1
        low = -high
    else:
        low, high = (0, 1) if formatter.is_rate else (np.nanmin(values), np.nanmax(values))
        high = high if high > low else low + max(abs(low), 1)
    colormap = matplotlib.colormaps["PuOr" if formatter.is_gain else "Blues"].resampled(_COLORMAP_LEVELS)
    return ScalarMappable(Normalize(low, high), colormap)


def _plot_heatmap(
    results: StudyResults,
    sensitivity: SensitivityAnalysis,
    policy_name: str,
    heatmap: HeatmapData,
    formatter: OutcomeFormatter,
    color_scale: Any,
) -> Chart:
    """Plot one policy's `heatmap`, with annotated cells and a color bar."""
    assert sensitivity.heatmap_factors
    x_factor, y_factor = sensitivity.heatmap_factors
    if formatter.is_gain:
        title = f"the gain of {policy_name}"
        caption = f"The gain of {policy_name} over {results.baseline_name}."
    elif len(results.policy_names) > 1:
        title = policy_name
        caption = f"Mean {formatter.name} of {policy_name}."
    else:
        title = ""
        caption = f"Mean {formatter.name}."
    caption += " Small numbers count the episodes."
    truncated_factors = [
        factor for factor in (x_factor, y_factor) if len(sensitivity.bins_by_factor[factor]) > _MAX_BINS_PER_AXIS
    ]
    if truncated_factors:
        caption += (
            f" Of {' and '.join(truncated_factors)}, only the values with the lowest and highest means are shown."
        )
    x_labels = format_bin_labels(results, x_factor, heatmap.x_bins)
    y_labels = [wrap_label(label, 14) for label in format_bin_labels(results, y_factor, heatmap.y_bins)]
    with Chart(caption, 3.7) as chart:
        axes = chart.axes
        axes.pcolormesh(
            heatmap.means.clip(color_scale.norm.vmin, color_scale.norm.vmax),
            cmap=color_scale.cmap,
            norm=color_scale.norm,
            edgecolors=get_color("paper"),
            linewidth=0.5,
        )
        _annotate_cells(axes, heatmap, formatter, color_scale)
        set_x_tick_labels(chart, np.arange(len(x_labels)) + 0.5, x_labels)
        axes.set_yticks(np.arange(len(y_labels)) + 0.5, y_labels, fontsize=8)
        axes.set(xlabel=format_factor_label(results, x_factor), ylabel=format_factor_label(results, y_factor))
        axes.set_title(title)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        colorbar = chart.figure.colorbar(
            color_scale, ax=axes, location="bottom", aspect=30, pad=0.02, ticks=MaxNLocator(5)
        )
        formatter.format_axis(colorbar.ax.xaxis)
    return chart


def _annotate_cells(axes: Any, heatmap: HeatmapData, formatter: OutcomeFormatter, color_scale: Any) -> None:
    """Annotate each nonempty cell with its episode count and, if all labels fit, its mean."""
    nonempty_cells = [tuple(cell) for cell in np.argwhere(~np.isnan(heatmap.means))]
    value_range = compute_range_width([color_scale.norm.vmin, color_scale.norm.vmax])
    texts = {cell: formatter.format_compact(heatmap.means[cell], value_range) for cell in nonempty_cells}
    has_space = max(map(len, texts.values()), default=0) * len(heatmap.x_bins) <= _MAX_CELL_ROW_CHARS
    for (row, column), text in texts.items():
        clipped_mean = np.clip(heatmap.means[row, column], color_scale.norm.vmin, color_scale.norm.vmax)
        luminance = np.dot(color_scale.to_rgba(clipped_mean)[:3], _LUMINANCE_WEIGHTS)
        style = {"color": "white" if luminance < _DARK_LUMINANCE else "black", "ha": "center", "in_layout": False}
        count_text = ("" if has_space else "n=") + f"{heatmap.episode_counts[row, column]:,}"
        axes.text(column + 0.5, row + 0.5, text if has_space else "", va="baseline", fontsize=8.5, **style)
        axes.text(column + 0.5, row + 0.42, count_text, va="top", fontsize=6.5, **style)
