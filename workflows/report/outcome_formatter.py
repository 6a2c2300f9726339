"""Formatting of one outcome, or of the gain, in tables and on chart axes."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.ticker import PercentFormatter

from ..analysis.sensitivity_analysis import GAIN_OUTCOME
from ..analysis.study_results import StudyResults
from ..statistics import MeanEstimate
from .formatting import format_difference, get_gain_unit
from .glossary import Glossary, format_label_with_unit
from .number_format import compute_range_width, format_rounded

_RELATIVE_WIDTH_TOLERANCE = 1e-13  # An interval narrower than this fraction of its mean is rounding error.


class OutcomeFormatter:
    """A formatter for the values of one outcome.

    Attributes:
        name: The name of the outcome, or `GAIN_OUTCOME`.
        is_gain: Whether the values are gains over the baseline.
        is_rate: Whether the values are success rates, shown as percentages or, for a gain, in percentage points.
    """

    def __init__(self, results: StudyResults, name: str) -> None:
        self._results = results
        self.name = name
        self.is_gain = name == GAIN_OUTCOME
        self.is_rate = results.is_success_measure if self.is_gain else name == results.objective.success

    @property
    def label(self) -> str:
        """The outcome's name and unit."""
        if self.is_gain:
            return f"gain, in {get_gain_unit(self._results)}"
        return format_label_with_unit(self.name, Glossary.from_results(self._results).describe_outcome(self.name))

    def _format_value(self, value: float, resolution: float) -> str:
        """Format `value` with enough digits to show a difference of `resolution`."""
        if math.isnan(value):
            return ""
        if self.is_rate:
            return format_difference(self._results, value) if self.is_gain else f"{min(max(value, 0), 1):z.1%}"
        return self._add_sign(format_rounded(value, resolution))

    def _add_sign(self, text: str) -> str:
        """Prefix `text` with a plus sign if it is a positive gain."""
        return f"+{text}" if self.is_gain and text[0].isalnum() and text.strip("0.") else text

    def format_estimates(self, means: Sequence[MeanEstimate]) -> list[tuple[str, str]]:
        """Format each of `means` as (mean, confidence interval), all with the same precision.

        The interval is "" if it is unknown or has no width.
        """
        widths = [
            width if (width := mean.ci_high - mean.ci_low) > abs(mean.mean) * _RELATIVE_WIDTH_TOLERANCE else 0
            for mean in means
        ]
        resolution = min(filter(None, widths), default=compute_range_width(mean.mean for mean in means) / 10)
        formatted = []
        for mean, width in zip(means, widths, strict=True):
            mean_text, low, high = (
                self._format_value(value, resolution) for value in (mean.mean, *self._clip_interval(mean))
            )
            if mean.episode_count and not mean_text:  # there are infinite values of both signs
                mean_text = "undefined"
            formatted.append((mean_text, f"{low} to {high}" if width and low != high else ""))
        return formatted

    def _clip_interval(self, estimate: MeanEstimate) -> tuple[float, float]:
        """Clip a confidence interval to the outcome's documented range, which it may exceed with few repeats."""
        ci_low = estimate.ci_low
        ci_high = estimate.ci_high
        if self.is_gain:
            return ci_low, ci_high
        documentation = Glossary.from_results(self._results).describe_outcome(self.name)
        if documentation.low is not None and documentation.low <= estimate.mean:
            ci_low = max(ci_low, documentation.low)
        if documentation.high is not None and documentation.high >= estimate.mean:
            ci_high = min(ci_high, documentation.high)
        return ci_low, ci_high

    def format_compact(self, value: float, resolution: float) -> str:
        """Format `value` briefly for a heat map cell, where `resolution` is the width of the color scale."""
        text = format_rounded(100 * value, 10) if self.is_rate else format_rounded(value, resolution / 2)
        return self._add_sign(text)

    def format_axis(self, axis: Any) -> None:
        """Set the label and the tick format of a matplotlib `axis`."""
        axis.set_label_text(self.label)
        if self.is_rate:
            axis.set_major_formatter(PercentFormatter(1, symbol="" if self.is_gain else "%"))
