"""The section that compares each policy with the baseline."""

from typing import Any, override

import numpy as np

from ...analysis.policy_comparison import PolicyComparison
from ...analysis.result_tables import build_comparison_table
from ..charts import Chart, assign_policy_colors, mark_infinite_values, wrap_label
from ..formatting import (
    classify_gain,
    format_comparison_row,
    format_gain,
    format_measure,
    format_rate,
    get_gain_unit,
    get_measure_label,
)
from .base import ReportSection

_MAX_PLOTTED_POLICIES = 30
_MAX_COMPARISONS = 45


class GainsSection(ReportSection):
    """Each policy's gain over the baseline, and the pairwise comparisons of the learners."""

    name = "gains"
    title = "Gains"

    @override
    def is_applicable(self) -> bool:
        return len(self.results.policy_names) > 1

    @override
    def build_context(self) -> dict[str, Any]:
        header = ["policy", get_measure_label(self.results), "gain", "95% CI", f"against {self.results.baseline_name}"]
        if self.study.repeats > 1:
            header.append("worst and best repeat")
        return {
            "chart": self._plot_gains(),
            "gain_header": [*header, "training episodes"],
            "gain_rows": [self._build_gain_row(row) for row in build_comparison_table(self.analysis).itertuples()],
            "pairwise_rows": self._build_pairwise_rows(),
        }

    def _build_pairwise_rows(self) -> list[list[str]]:
        comparisons = self.results.learner_comparisons[:_MAX_COMPARISONS]
        return [format_comparison_row(self.results, *comparison) for comparison in comparisons]

    def _build_gain_row(self, comparison_row: Any) -> list[Any]:
        """Build the table cells for one row of comparison.csv."""
        results = self.results
        policy_name = comparison_row.policy
        cells = [(policy_name, self._format_policy_caveats(policy_name)), format_measure(results, comparison_row.mean)]
        if policy_name == results.baseline_name:
            cells += ["", "", "the baseline"]
        else:
            gain = results.gains[policy_name]
            cells += [*format_gain(results, gain), self._format_conclusion(policy_name)]
        if self.study.repeats > 1:
            worst_to_best = sorted(results.get_outcome_values(policy_name).mean(axis=1))[:: results.objective_sign]
            cells.append(f"{format_measure(results, worst_to_best[0])}, {format_measure(results, worst_to_best[-1])}")
        return [*cells, f"{comparison_row.training_episodes:,}"]

    def _format_conclusion(self, policy_name: str) -> str | tuple[str, str]:
        """Classify a policy's gain in the mean, and add its win rate or median if they favor the other policy."""
        results = self.results
        conclusion = classify_gain(results.gains[policy_name])
        if not results.has_objective:
            return {"better": "higher", "worse": "lower"}.get(conclusion, conclusion)
        comparison = PolicyComparison.from_names(results, policy_name, results.baseline_name)
        win_rate, _, loss_rate = comparison.paired_scores.compute_rates()
        direction, rate = ("better", win_rate) if comparison.gain.gain < 0 else ("worse", loss_rate)
        details = [f"in {format_rate(rate)} of episodes"] * comparison.contradicts_win_rate
        details += ["in the median"] * comparison.contradicts_median
        return (f"{conclusion} in the mean", f"but {direction} {' and '.join(details)}") if details else conclusion

    def _format_policy_caveats(self, policy_name: str) -> str:
        """Format the warnings for a constant policy, a kept controller and violated constraints, or return ""."""
        caveats = []
        if policy_name in self.study.learners and (constant_count := self.results.count_constant_repeats(policy_name)):
            caveats.append(f"ended with a constant setting in {constant_count} of {self.study.repeats}")
        if policy_name in self.study.learners and (kept_names := self.results.list_kept_baselines(policy_name)):
            caveats.append(f"kept the study's own controller in {len(kept_names)} of {self.study.repeats}")
        if violations := self.analysis.multi_objective.find_violated_constraints(policy_name):
            caveats.append(f"violated {' and '.join(constraint.text for constraint in violations)}")
        return "; ".join(caveats)

    def _plot_gains(self) -> Chart:
        results = self.results
        policy_names = [name for name in results.policy_names if name != results.baseline_name][:_MAX_PLOTTED_POLICIES]
        scale, limit = (100, 1) if results.is_success_measure else (1, np.inf)
        colors = assign_policy_colors(results)
        caption = f"Each policy's gain over {results.baseline_name}, with its 95% confidence interval."
        with Chart(caption, height_inches=0.7 + 0.34 * len(policy_names)) as chart:
            axes = chart.axes
            axes.axvline(0, color=colors[results.baseline_name], linewidth=1)
            for row, name in enumerate(policy_names):
                gain = results.gains[name]
                bounds = scale * np.clip([gain.ci_low, gain.ci_high], -limit, limit)
                axes.plot(bounds, [row, row], color=colors[name], linewidth=2.5)
                axes.plot(scale * gain.gain, row, "o", color=colors[name], markersize=7)
                if np.isinf(gain.gain):
                    mark_infinite_values(axes, "x", [row], [gain.gain], colors[name])
            axes.set_yticks(range(len(policy_names)), [wrap_label(name, 18) for name in policy_names])
            axes.set_ylim(len(policy_names) - 0.5, -0.5)
            axes.set_xlabel(f"gain, in {get_gain_unit(results)}")
        return chart
