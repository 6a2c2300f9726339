"""The section on the progress of training."""

import itertools
from typing import Any, override

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from ...analysis.convergence import ConvergenceStatus
from ...analysis.study_results import StudyResults
from ..charts import Chart, assign_policy_colors, format_count_axis, format_measure_axis
from ..formatting import format_gain
from .base import ReportSection

_MAX_REPEATS = 10
_CONVERGENCE_LABELS = {"levelled": "had levelled off", "rising": "was still improving"}


class TrainingSection(ReportSection):
    """Learning curves, convergence diagnostics, and the charts specific to `pareto-de` and `emas`."""

    name = "training"
    title = "Was training long enough?"

    @override
    def is_applicable(self) -> bool:
        return bool(self.results.learner_names)

    @override
    def build_context(self) -> dict[str, Any]:
        results = self.results
        # With an opponent or a trade-off, a training history concatenates several optimization runs.
        has_curves = not (self.study.opponent or self.study.tradeoff)
        return {
            "convergence_rows": [self._build_convergence_row(name) for name in results.convergence if has_curves],
            "precision_rows": list(map(self._build_precision_row, results.learner_names)),
            "learning_curve_chart": _plot_learning_curves(results) if has_curves else None,
            "complexity_chart": _plot_complexity_front(results) if has_curves else None,
            "emas_charts": _plot_emas_history(results) if has_curves else [],
        }

    @override
    def build_header_notes(self) -> list[str]:
        """Build a warning if the main policy's gain is not significant or training has not converged."""
        results = self.results
        policy_name = results.main_policy
        sentences = []
        is_inconclusive = not results.gain_precision[policy_name].is_significant and not self.study.opponent
        if is_inconclusive and (advice := self._format_repeat_advice(policy_name)):
            sentences.append(f"To settle that, {advice}.")
        if results.convergence[policy_name].state == "rising":
            sentences.append(
                f"{policy_name} was still improving when its budget ran out, so a larger budget may gain more."
            )
        if results.baseline_name == "fixed" and results.convergence["fixed"].state == "rising":
            sentences.append(
                "The search for the best fixed setting was still improving, so the gain may be overstated."
            )
        return [" ".join(sentences)] if sentences else []

    def _format_repeat_advice(self, learner_name: str) -> str:
        """Format the repeat count required for a significant gain, or return "" if `required_repeat_count` is None."""
        repeat_count = self.results.gain_precision[learner_name].required_repeat_count
        return f"about {repeat_count} repeats would be needed, if the gain is as it seems" if repeat_count else ""

    def _build_convergence_row(self, policy_name: str) -> list[Any]:
        status = self.results.convergence[policy_name]
        changes = status.total_improvement, status.tail_improvement
        cells = [format_gain(self.results, change) if change else "" for change in changes]
        histories = (
            self.results.store.get_training_history(policy_name, repeat) for repeat in self.results.repeat_numbers
        )
        if not any(history["curve"]["episodes"] for history in histories):
            return [policy_name, ("had no learning curve", "it played no training episodes"), *cells]
        return [policy_name, _describe_convergence(status), *cells]

    def _build_precision_row(self, learner_name: str) -> list[Any]:
        gain_cell = format_gain(self.results, self.results.gains[learner_name])
        return [learner_name, gain_cell, self._format_significance_cell(learner_name)]

    def _format_significance_cell(self, learner_name: str) -> str | tuple[str, str]:
        precision = self.results.gain_precision[learner_name]
        if precision.is_significant:
            return "yes"
        advice = self._format_repeat_advice(learner_name) or "it is too near 0 for any practical number of repeats"
        cause = "training runs differ" if precision.dominant_noise_source == "repeats" else "test episodes are few"
        return f"no: {advice}", f"mainly because {cause}"


def _describe_convergence(status: ConvergenceStatus) -> str | tuple[str, str]:
    if status.state in _CONVERGENCE_LABELS:
        return _CONVERGENCE_LABELS[status.state]
    if status.total_improvement is None:
        return "cannot be judged", "its curve has too few finite points"
    if status.total_improvement.ci_low > 0:
        return "had improved, and may improve further", "its late trend is within the noise"
    return "had not clearly improved", "any progress is within the noise"


def _plot_learning_curves(results: StudyResults) -> Chart:
    baseline_name = results.baseline_name
    baseline_mean = results.get_outcome_values(baseline_name).mean()
    colors = assign_policy_colors(results)
    caption = "Learning curves, one for each training run. A diamond is its final policy on the test episodes."
    with Chart(caption) as chart:
        axes = chart.axes
        baseline_line = axes.axhline(baseline_mean, color=colors[baseline_name], linestyle="--")
        legend_entries = [(baseline_line, f"{baseline_name}, on test")]
        for name, repeat in itertools.product(results.learner_names, results.repeat_numbers[:_MAX_REPEATS]):
            history = results.store.get_training_history(name, repeat)
            curve = history["curve"]
            if curve["episodes"]:
                marker = "o" if len(curve["episodes"]) < 3 else ""
                (line,) = axes.plot(curve["episodes"], curve["measure"], color=colors[name], lw=1.1, marker=marker)
                legend_entries.append((line, name))
            test_mean = results.get_outcome_values(name)[repeat - 1].mean()
            axes.plot(history["episodes"], test_mean, "D", color=colors[name], markersize=4)
        format_count_axis(axes.xaxis, "training episodes")
        format_measure_axis(axes.yaxis, results)
        chart.add_legend(legend_entries)
    return chart


def _plot_complexity_front(results: StudyResults) -> Chart | None:
    """Plot score against hidden units for the final populations of `pareto-de`, or return None if there are none."""
    populations = []
    for name, repeat in itertools.product(results.learner_names, results.repeat_numbers[:_MAX_REPEATS]):
        points = results.store.get_training_history(name, repeat)["notes"].get("front")
        if points and {"hidden_units", "score", "on_front"} <= points[0].keys():
            populations.append((name, pd.DataFrame(points).sort_values(["hidden_units", "score"])))
    if not populations:
        return None
    colors = assign_policy_colors(results)
    caption = (
        "Score against hidden units. These are the networks that Pareto evolution ended with; "
        "a line joins the Pareto front of each run."
    )
    with Chart(caption) as chart:
        axes = chart.axes
        legend_entries = []
        for name, population in populations:
            front = population[population["on_front"].astype(bool)]
            axes.plot(population["hidden_units"], population["score"], ".", color=colors[name], alpha=0.35)
            (line,) = axes.plot(front["hidden_units"], front["score"], "o-", color=colors[name])
            legend_entries.append((line, name))
        axes.set_ylabel("score on validation cases")
        format_count_axis(axes.xaxis, "hidden units")
        chart.add_legend(legend_entries)
    return chart


def _plot_emas_history(results: StudyResults) -> list[Chart]:
    """Plot the best agent's rewarded episodes and rule count against its age, for each `emas` learner.

    The charts correspond to figures 3b, 4a and 4b of Froelich, Kisiel-Dorohinicki and Nawarecki.
    """
    histories = {}
    for name in results.learner_names:
        history = pd.DataFrame(results.store.get_training_history(name, 1)["notes"].get("life", []))
        if "rewarded_spread" in history and len(history) > 1:
            histories[name] = history
    if not histories:
        return []
    colors = assign_policy_colors(results)
    charts = []
    for column, label in (("rewarded", "rewarded episodes"), ("rules", "rules")):
        with Chart(f"The best agent's {label}, by its age.") as chart:
            axes = chart.axes
            legend_entries = []
            for name, history in histories.items():
                (line,) = axes.plot(history["age"], history[column], color=colors[name])
                legend_entries.append((line, name))
                axes.plot(history["age"], history[f"{column}_spread"], color=colors[name], linewidth=0.8, linestyle=":")
            axes.set(ylabel=label, ylim=(0, None))
            format_count_axis(axes.xaxis, "age in episodes")
            if column == "rules":
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:,.0f}")
                axes.minorticks_off()
            else:
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            chart.add_legend(legend_entries)
        charts.append(chart)
    random_learners = [name for name, learner in results.study.learners.items() if learner.method == "random"]
    if random_learners:
        charts.append(_plot_random_baseline(results, random_learners[0]))
    return charts


def _plot_random_baseline(results: StudyResults, policy_name: str) -> Chart:
    """Plot the running mean of a random policy's measure over the test episodes."""
    values = results.get_outcome_values(policy_name).ravel()
    running_means = np.cumsum(values) / np.arange(1, len(values) + 1)
    indices = np.linspace(len(values) // 30, len(values) - 1, 100).astype(int)
    with Chart("Random play, for comparison: its running mean over the test episodes.") as chart:
        axes = chart.axes
        (line,) = axes.plot(indices + 1, running_means[indices], color=assign_policy_colors(results)[policy_name])
        chart.add_legend([(line, policy_name)])
        axes.set_ylim((0, 1) if results.is_success_measure else None)
        format_count_axis(axes.xaxis, "episodes")
        format_measure_axis(axes.yaxis, results)
    return chart
