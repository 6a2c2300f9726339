"""Matplotlib charts, rendered as inline SVG in a common size and style."""

import io
import math
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ..analysis.study_results import StudyResults
from .formatting import get_measure_label
from .palette import COLORS, SERIES_COLORS, get_color, get_series_color

_FIGURE_WIDTH_INCHES = 3.8  # Fits a phone screen or a journal column at full size.
_LINE_WIDTH_CHARS = 44  # The number of characters that fit across a figure.
_LEGEND_ROW_INCHES = 0.19
_MAX_LEGEND_ENTRIES = 12
_CSS_VARIABLES = {color.light: f"var(--{name}, {color.light})" for name, color in COLORS.items()}

_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "turnlink",
    "text.parse_math": False,  # A name that contains dollar signs is plain text.
    # This font ships with matplotlib and is wider than the fonts that replace it in the browser, so labels fit.
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.facecolor": "none",
    "figure.facecolor": "none",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 5,
    "axes.prop_cycle": f"cycler(color={SERIES_COLORS})",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), get_color("ink")),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), get_color("baseline")),
    "grid.color": get_color("border"),
}


def _create_style_context() -> Any:
    """Create a context that applies the report's style and ignores the user's matplotlib settings."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    return matplotlib.rc_context(defaults | _RC_PARAMS)


class Chart:
    """A context manager that creates a figure on entry and converts it to SVG on exit.

    Draw on `axes` inside the `with` block, using colors from `palette`. A template renders it with `{{ chart }}`.

    Args:
        caption: The text below the chart. Its first sentence also names the downloaded SVG file.
        height_inches: The height of the figure, excluding the legend.
    """

    def __init__(self, caption: str, height_inches: float = 2.6) -> None:
        self.caption = caption
        self._height_inches = height_inches
        self._svg = Markup()

    def __enter__(self) -> Chart:
        self._style_context = _create_style_context()
        self._style_context.__enter__()
        self.figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, self._height_inches), layout="constrained")
        self.axes = self.figure.subplots()
        for axis in (self.axes.xaxis, self.axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            self._svg = Markup() if exception_type else self._to_svg()
        finally:
            self._style_context.__exit__(None, None, None)

    def add_legend(self, entries: Iterable[tuple[Any, str]]) -> None:
        """Add a legend below the axes. `entries` are pairs (artist, label), and each label is shown once."""
        handles = dict(list({label: handle for handle, label in entries}.items())[:_MAX_LEGEND_ENTRIES])
        if not handles:
            return
        labels = [wrap_label(label, _LINE_WIDTH_CHARS - 6) for label in handles]
        column_count = min(max(_LINE_WIDTH_CHARS // (max(map(len, labels)) + 6), 1), len(labels))
        row_count = math.ceil(sum(label.count("\n") + 1 for label in labels) / column_count)
        self.figure.set_figheight(self.figure.get_figheight() + _LEGEND_ROW_INCHES * row_count)
        self.figure.legend(handles.values(), labels, loc="outside lower center", ncols=column_count, columnspacing=1)

    def _to_svg(self) -> Markup:
        """Lay out the figure and return it as an `<svg>` element that is safe to embed in the page."""
        for axes in self.figure.axes:
            for text, width in (
                (axes.title, 32),
                (axes.xaxis.label, 36),
                (axes.yaxis.label, int(9 * self._height_inches)),
            ):
                text.set_text(wrap_label(text.get_text(), width))
        buffer = io.StringIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            ConstrainedLayoutEngine().execute(self.figure)
            self.figure.set_layout_engine(None)  # Otherwise `savefig` would draw the figure twice.
            self.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        svg_body = buffer.getvalue().partition("<svg")[2]
        # The style sheet of an inline SVG would apply to the whole page.
        svg_body = re.sub(r"<defs>\s*<style.*?</defs>", "", svg_body, count=1, flags=re.DOTALL)
        svg_body = re.sub(r"<[^>]+>", _rewrite_svg_tag, svg_body)
        return Markup('<svg role="img" stroke-linejoin="round" aria-label="{}"').format(self.caption) + Markup(svg_body)

    def __html__(self) -> Markup:
        button = Markup('<button type="button" class="save-button" aria-label="Save as SVG: {}">Save SVG</button>')
        caption = Markup("<figcaption>{} {}</figcaption>").format(self.caption, button.format(self.caption))
        return Markup("<figure>{}{}</figure>").format(self._svg, caption)


def _rewrite_svg_tag(tag_match: re.Match[str]) -> str:
    """Replace palette colors in an SVG tag with CSS variables, and remove group ids, which would repeat on a page."""
    tag = re.sub(
        r"(?<=: )#[0-9a-f]{6}\b", lambda color_match: _CSS_VARIABLES.get(color_match[0], color_match[0]), tag_match[0]
    )
    return re.sub(r'^<g id="[^"]*"', "<g", tag).replace("'DejaVu Sans'", "Helvetica, Arial, sans-serif")


def wrap_label(text: str, width: int, max_lines: int = 2) -> str:
    """Wrap `text` into at most `max_lines` lines of `width` characters.

    Text that is still too long is elided in the middle, because similar names tend to differ at the end.
    """
    wide_char_count = sum(unicodedata.east_asian_width(char) in "WF" for char in text)  # These are double width.
    width = max(width * len(text) // (len(text) + wide_char_count or 1), 2)
    if len(text) <= width or "\n" in text:
        return text
    if len(lines := textwrap.wrap(text, width)) > max_lines or max(map(len, text.split())) > width:
        lines = textwrap.wrap(re.sub(r"([._])", "\\1\t", text), width, expand_tabs=False, replace_whitespace=False)
        lines = [line.replace("\t", "") for line in lines]
    if len(lines) > max_lines:
        lines[max_lines - 1 :] = ["\N{HORIZONTAL ELLIPSIS}" + text[1 - width :]]
    return "\n".join(lines)


def assign_policy_colors(results: StudyResults) -> dict[str, str]:
    """Return the color of each policy, which is the same in every chart."""
    if results.study.is_sweep:
        return {name: get_series_color(index) for index, name in enumerate(results.policy_names)}
    learner_colors = {name: get_series_color(index) for index, name in enumerate(results.learner_names)}
    baseline_colors = dict.fromkeys([*results.study.baselines, *results.study.tuned_baselines], get_color("baseline"))
    return {"untuned": get_color("untuned"), "fixed": get_color("fixed")} | baseline_colors | learner_colors


def mark_infinite_values(axes: Any, axis_name: str, positions: Any, values: Any, color: str) -> None:
    """Draw an arrowhead at the edge of `axes` for each of `values` that is infinite.

    `axis_name`, "x" or "y", is the axis of `values`, and `positions` are their coordinates on the other axis.
    """
    is_horizontal = axis_name == "x"
    transform = axes.get_yaxis_transform() if is_horizontal else axes.get_xaxis_transform()
    for position, value in zip(positions, values, strict=True):
        if math.isinf(value):
            edge = int(value > 0)
            point, markers = ((edge, position), "<>") if is_horizontal else ((position, edge), "v^")
            axes.plot(*point, markers[edge], color=color, transform=transform, clip_on=False)


def format_measure_axis(axis: Any, results: StudyResults) -> None:
    """Label `axis` with the study's measure, and use percentage ticks for a success rate."""
    axis.set_label_text(get_measure_label(results))
    if results.is_success_measure:
        axis.set_major_formatter(PercentFormatter(1, decimals=None))


def format_count_axis(axis: Any, label: str) -> None:
    """Label `axis`, and give it integer ticks with SI prefixes, such as 20k."""
    axis.set_label_text(label)
    axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(EngFormatter(sep=""))
