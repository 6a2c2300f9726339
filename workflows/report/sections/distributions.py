"""The section on the distribution of the measure, and on the worst episodes."""

from typing import Any, override

import numpy as np

from ...analysis.distributions import compute_quantiles
from ...analysis.policy_comparison import PolicyComparison
from ...analysis.result_store import PolicyRef
from ...execution.worst_episodes import rank_worst_episodes
from ..charts import Chart, assign_policy_colors, format_measure_axis, wrap_label
from ..comparison_summary import select_compared_policies
from ..formatting import format_measure, format_rate
from ..number_format import compute_range_width, format_number
from ..viewer.payload import build_replay_payload
from .base import ReportSection

_MAX_POLICIES = 30
_MAX_WORST_POLICIES = 3
_MAX_WORST_EPISODES = 5
_MAX_FACTORS = 4
_BOX_PROBABILITIES = (0.05, 0.25, 0.5, 0.75, 0.95)


class DistributionsSection(ReportSection):
    """Each policy's quantiles and paired win rate, and the worst test episodes with their replays."""

    name = "distributions"

    @property
    @override
    def title(self) -> str:
        return "Win rates and worst episodes" if self.results.is_binary_measure else "Distributions and worst episodes"

    @override
    def is_applicable(self) -> bool:
        return self.results.has_objective and len(self.results.policy_names) > 1

    @override
    def build_context(self) -> dict[str, Any]:
        results = self.results
        names = results.policy_names[:_MAX_POLICIES]
        compared_names = select_compared_policies(self.analysis)[:_MAX_WORST_POLICIES]
        tail_percentiles = (5, 1, 0) if results.objective.is_maximized else (95, 99, 100)
        probabilities = np.divide([50, *tail_percentiles], 100).tolist()
        tail_headings = ["5th", "1st"] if results.objective.is_maximized else ["95th", "99th"]
        has_quantiles = not results.is_binary_measure
        return {
            "chart": self._plot_boxes(names) if has_quantiles else None,
            "quantile_header": ["policy", "mean", "median", *(f"{text} percentile" for text in tail_headings), "worst"],
            "quantile_rows": [self._build_quantile_row(name, probabilities) for name in names if has_quantiles],
            "win_rate_rows": [self._build_win_rate_row(name) for name in names if name != results.baseline_name],
            "worst_episodes": [self._build_worst_context(name, compared_names) for name in compared_names],
        }

    def _build_quantile_row(self, policy_name: str, probabilities: list[float]) -> list[str]:
        values = self.results.get_outcome_values(policy_name)
        statistics = [values.mean(), *compute_quantiles(values, probabilities)]
        return [policy_name, *(format_measure(self.results, value) for value in statistics)]

    def _build_win_rate_row(self, policy_name: str) -> list[Any]:
        results = self.results
        scores = PolicyComparison.from_names(results, policy_name, results.baseline_name).paired_scores
        estimate = scores.estimate_win_rate(results.is_trained(policy_name, results.baseline_name))
        win_text, tie_text, loss_text = map(format_rate, scores.compute_rates())
        interval = f"{format_rate(estimate.ci_low)} to {format_rate(estimate.ci_high)}"
        return [policy_name, (win_text, interval), tie_text, loss_text]

    def _build_worst_context(self, policy_name: str, compared_names: list[str]) -> dict[str, Any]:
        """Build the table of a policy's worst episodes, with the measure of `compared_names` on the same cases."""
        results = self.results
        outcomes = {name: values.ravel() for name, values in results.get_policy_outcomes(policy_name).items()}
        column_names = list(dict.fromkeys([policy_name, *compared_names]))
        values_by_column = [results.get_outcome_values(name).ravel() for name in column_names]
        first_row_number = results.policy_names.index(policy_name) * len(values_by_column[0]) + 1
        rows = []
        for index in rank_worst_episodes(results.objective, outcomes)[:_MAX_WORST_EPISODES].tolist():
            repeat_index, case_index = divmod(index, results.test_episode_count)
            label = f"repeat {repeat_index + 1}, " * (self.study.repeats > 1) + f"case {case_index + 1}"
            cells = [self._format_episode_value(values[index]) for values in values_by_column]
            rows.append([(label, self._format_factors(repeat_index + 1, case_index)), *cells, first_row_number + index])
        return {
            "name": policy_name,
            "header": ["episode", *column_names, "row"],
            "rows": rows,
            **self._build_replay_context(policy_name),
        }

    def _format_episode_value(self, value: float) -> str:
        if self.results.is_success_measure and value in (0, 1):
            return "success" if value else "no success"
        return format_measure(self.results, value)

    def _format_factors(self, repeat_number: int, case_index: int) -> str:
        factors = list(self.results.test_schedules[repeat_number].factors.items())
        texts = []
        for name, column in factors[:_MAX_FACTORS]:
            value = column[case_index].item()
            text = format_number(value, compute_range_width(column) / 10, 3) if isinstance(value, float) else value
            texts.append(f"{name} = {text}")
        return ", ".join([*texts, *["…"] * (len(factors) > _MAX_FACTORS)])

    def _build_replay_context(self, policy_name: str) -> dict[str, Any]:
        """Build the viewer's payload for the worst recorded episodes of repeat 1, which is "" if there are none."""
        results = self.results
        policy_ref = PolicyRef(policy_name, 1)
        if not (worst := results.store.get_test_result(policy_ref).get("worst_episodes")):
            return {"replays": ""}
        recording = results.store.load_worst_episodes(policy_ref)._replace(description=results.description)
        labels = [f"case {index + 1}" for index in worst["indices"]]
        runs = {policy_name: (results.load_policy(policy_ref), recording)}
        return {
            "replays": build_replay_payload(self.study, runs, results.objective.measure, labels),
            "candidate_count": worst["candidates"],
        }

    def _plot_boxes(self, policy_names: list[str]) -> Chart:
        results = self.results
        colors = assign_policy_colors(results)
        caption = (
            f"The distribution of {results.objective.measure}. A box spans the quartiles and has a line at the median. "
            "Whiskers reach the 5th and 95th percentiles, and a diamond is the mean."
        )
        with Chart(caption, height_inches=0.7 + 0.34 * len(policy_names)) as chart:
            axes = chart.axes
            for row, name in enumerate(policy_names):
                values = results.get_outcome_values(name)
                quantiles = compute_quantiles(values, _BOX_PROBABILITIES)
                style: dict[str, Any] = {"color": colors[name], "solid_capstyle": "butt"}
                axes.plot(quantiles[[0, 4]], [row, row], linewidth=1, **style)
                axes.plot(quantiles[[1, 3]], [row, row], linewidth=11, alpha=0.4, **style)
                axes.plot(quantiles[2], row, "|", markersize=13, markeredgewidth=2, **style)
                axes.plot(values.mean(), row, "D", **style)
            axes.set_yticks(range(len(policy_names)), [wrap_label(name, 18) for name in policy_names])
            axes.set_ylim(len(policy_names) - 0.5, -0.5)
            format_measure_axis(axes.xaxis, results)
        return chart
