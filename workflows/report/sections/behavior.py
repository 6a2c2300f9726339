"""The section on how the policies behave in the recorded test episodes."""

from typing import Any, override

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from ....bridge.protocol.description import Parameter
from ....learner.rollout.recording import Recording
from ...analysis.result_store import PolicyRef
from .. import behavior_metrics
from ..charts import Chart, assign_policy_colors, format_count_axis
from ..formatting import format_percentage
from ..glossary import Glossary, format_label_with_unit
from ..number_format import compute_min_spacing, format_number
from ..palette import SERIES_COLORS, get_series_color
from .base import ReportSection

_MAX_LEARNERS = 6
_MAX_PARAMETERS = 9
_MAX_REPEATS = 5
_CLUSTERING_EPISODES = 2  # The number of episodes of each recording on which the policies' decisions are compared.


class BehaviorSection(ReportSection):
    """Parameter values over an episode, movement metrics, and clusters of similar policies."""

    name = "behavior"
    title = "Behaviour"

    @override
    def is_applicable(self) -> bool:
        learner_names = self.results.learner_names
        return bool(learner_names and self.results.recordings[learner_names[0]].turns.row_count)

    @override
    def build_context(self) -> dict[str, Any]:
        policy_names = [*self.results.learner_names[:_MAX_LEARNERS], "fixed"]
        recordings = {name: self.results.recordings[name] for name in policy_names}
        main_recording = recordings[policy_names[0]]
        agent_tables = {name: behavior_metrics.build_agent_table(recording) for name, recording in recordings.items()}
        charts = []
        variation_rows = []
        for parameter_name, parameter in list(main_recording.signature.outputs.items())[:_MAX_PARAMETERS]:
            parameter_data = {
                name: (agent_tables[name], list(recording.signature.outputs).index(parameter_name))
                for name, recording in recordings.items()
                if parameter_name in recording.signature.outputs
            }
            if chart := self._plot_parameter(parameter_name, parameter, parameter_data):
                charts.append(chart)
            for name, (agent_table, output_index) in parameter_data.items():
                if name != "fixed":
                    cells = behavior_metrics.describe_parameter_variation(agent_table, output_index, parameter)
                    variation_rows.append([(parameter_name, name), *cells])
        return {
            "episode_count": len(main_recording.schedule.seeds),
            "charts": charts,
            "variation_rows": variation_rows,
            "policy_names": policy_names,
            "movement_rows": _build_movement_rows(list(recordings.values())),
            "clusters": self._cluster_policies(recordings),
            "similarity_threshold": format_percentage(behavior_metrics.SIMILARITY_THRESHOLD),
        }

    def _cluster_policies(self, recordings: dict[str, Recording]) -> list[list[str]] | None:
        """Cluster the first repeats of the policies named in `recordings` by their decisions on recorded states."""
        policies = {}
        for name in recordings:
            for repeat in self.results.repeat_numbers[:_MAX_REPEATS]:
                label = f"{name} (repeat {repeat})" if self.study.repeats > 1 else name
                policies[label] = self.results.load_policy(PolicyRef(name, repeat))
        samples = [recording.take_first_episodes(_CLUSTERING_EPISODES) for recording in recordings.values()]
        return behavior_metrics.cluster_policies(policies, samples)

    def _plot_parameter(
        self, parameter_name: str, parameter: Parameter, parameter_data: dict[str, tuple[pd.DataFrame, int]]
    ) -> Chart | None:
        """Plot a parameter against the turn, or return None if episodes have a single decision.

        `parameter_data` maps each policy name, main learner first, to its agent table and the parameter's output index.
        """
        main_policy, main_data = next(iter(parameter_data.items()))
        if len(behavior_metrics.compute_turn_statistics(*main_data)) < 2:
            return None
        documentation = Glossary.from_results(self.results).describe_parameter(parameter_name)
        axis_label = format_label_with_unit(parameter_name, documentation)
        if 0 < len(parameter.choices) <= len(SERIES_COLORS):
            caption = f"Which {axis_label} the agents of {main_policy} choose, over an episode."
            return _plot_choice_frequencies(caption, parameter, *main_data)
        colors = assign_policy_colors(self.results)
        caption = (
            f"{parameter_name} over an episode: the mean over agents, "
            f"and for {main_policy} the 10th to 90th percentile."
        )
        with Chart(caption, 2.2) as chart:
            axes = chart.axes
            legend_entries = []
            for name, (agent_table, output_index) in parameter_data.items():
                table = behavior_metrics.compute_turn_statistics(agent_table, output_index)
                color = colors[name]
                (line,) = axes.plot(table.index, table["mean"], "--" if name == "fixed" else "-", color=color)
                legend_entries.append((line, name))
                if name == main_policy:
                    axes.fill_between(table.index, table["low"], table["high"], color=color, alpha=0.2, linewidth=0)
            ticks = np.array(
                parameter.choices[:: len(parameter.choices) // 6 + 1]
                or parameter.denormalize_values(np.linspace(0, 1, 4 if parameter.scale == "log" else 3))
            )
            tick_labels = [
                parameter.get_label(tick) or format_number(tick, compute_min_spacing(ticks), 2) for tick in ticks
            ]
            axes.set_yticks(parameter.normalize_values(ticks), tick_labels)
            axes.set(ylabel=axis_label, ylim=(-0.04, 1.04))
            format_count_axis(axes.xaxis, "turn")
            chart.add_legend(legend_entries)
        return chart


def _build_movement_rows(recordings: list[Recording]) -> list[list[Any]]:
    """Build a row for each movement metric that all `recordings` have, with a cell for each recording."""
    metrics_by_policy = [behavior_metrics.compute_movement_metrics(recording) for recording in recordings]
    rows = []
    for key, description in behavior_metrics.MOVEMENT_METRICS.items():
        if all(key in metrics for metrics in metrics_by_policy):
            cells = (
                format_percentage(metrics[key]) if key == "time_in_contact" else format_number(metrics[key], 0, 3)
                for metrics in metrics_by_policy
            )
            rows.append([(key.replace("_", " "), description), *cells])
    return rows


def _plot_choice_frequencies(caption: str, parameter: Parameter, agent_table: pd.DataFrame, output_index: int) -> Chart:
    """Plot the fraction of agents that make each choice of `parameter` against the turn, as stacked areas."""
    frequencies = behavior_metrics.compute_choice_frequencies(agent_table, output_index)
    choices = parameter.denormalize_values(frequencies.columns.to_numpy())
    colors = [get_series_color(choice_index) for choice_index in parameter.find_nearest_choice_indices(choices)]
    resolution = compute_min_spacing(parameter.choices)
    labels = [parameter.get_label(choice) or format_number(choice, resolution) for choice in choices]
    with Chart(caption, 2.2) as chart:
        axes = chart.axes
        areas = axes.stackplot(frequencies.index, frequencies.to_numpy().T, colors=colors, step="mid", linewidth=0)
        axes.set(ylabel="share of agents", ylim=(0, 1), xlim=(frequencies.index[0], frequencies.index[-1]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        format_count_axis(axes.xaxis, "turn")
        chart.add_legend(zip(areas, labels, strict=True))
    return chart
