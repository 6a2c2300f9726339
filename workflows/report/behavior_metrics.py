"""Metrics of policy behavior in recorded episodes: parameter values, movement, and similarity between policies."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage

from ...bridge.protocol.description import Parameter
from ...learner.policies import Policy
from ...learner.rollout.recording import Recording
from ...learner.views import create_view, get_default_view_name
from .formatting import format_percentage
from .number_format import compute_min_spacing, format_number, format_rounded

SIMILARITY_THRESHOLD = 0.15
"""The largest distance between two policies of a cluster, for any parameter.

The distance is the mean absolute difference as a fraction of the range or, for a discrete parameter, the mismatch rate.
"""
_MAX_CHOICES = 8
_MAX_POINTS_PER_CURVE = 200

MOVEMENT_METRICS = {
    "spread": "mean distance from the centre of the agents that the policy controls",
    "path_length": "distance that an agent covers in an episode",
    "time_in_contact": "share of an agent's turns with an enemy in sensor range",
    "flank_use": "mean distance from the straight line between an agent's start and its goal",
}


def build_agent_table(recording: Recording) -> pd.DataFrame:
    """Build a table with a row for each controlled agent on each turn.

    It has the columns `episode`, `turn`, `final` and `id`, any position columns, and each parameter normalized to
    [0, 1] under its integer output index.
    """
    description = recording.description
    states, is_final, outputs = recording.frames
    turn = np.arange(len(states.episode)) - np.searchsorted(states.episode, states.episode)
    rows = pd.DataFrame(
        {
            "episode": states.broadcast_to_agents(states.episode),
            "turn": states.broadcast_to_agents(turn),
            "final": states.broadcast_to_agents(is_final),
        }
    )
    for name in description.columns.keys() & {"id", "x", "y", "goal_x", "goal_y", "flag_x", "flag_y"}:
        rows[name] = states.get_column(description, name).astype(float)
    if "id" not in rows:
        rows["id"] = rows.groupby(["episode", "turn"]).cumcount()
    for output_index, parameter in enumerate(recording.signature.outputs.values()):
        values = outputs[output_index]
        rows[output_index] = np.where(np.isnan(values), np.nan, parameter.normalize_values(np.nan_to_num(values)))
    return rows[states.get_controlled_mask(description)]


def compute_movement_metrics(recording: Recording) -> dict[str, float]:
    """Compute those of `MOVEMENT_METRICS` for which the simulator provides the necessary columns.

    Missing and infinite readings are left out of the means.
    """
    rows = build_agent_table(recording)
    if rows.empty or not {"x", "y"} <= set(rows):
        return {}
    metrics = {}
    rows = rows.replace([np.inf, -np.inf], np.nan)
    positions = rows[["x", "y"]]
    agents = rows.groupby(["episode", "id"])
    centroids = rows.groupby(["episode", "turn"])[["x", "y"]].transform("mean")
    metrics["spread"] = pd.Series(np.hypot(*(positions - centroids).to_numpy().T)).mean()
    metrics["path_length"] = np.nansum(np.hypot(*agents[["x", "y"]].diff().to_numpy().T)) / agents.ngroups
    if get_default_view_name(recording.description) == "agent":
        view = create_view("agent", recording.description)
        observations = view.compute_observations(recording.frames.states)
        in_contact = observations.inputs[view.inputs.index("in_contact"), : observations.episode_offsets[-1]]
        metrics["time_in_contact"] = pd.Series(in_contact, dtype=float).mean()
    goal_columns = ["goal_x", "goal_y"] if {"goal_x", "goal_y"} <= set(rows) else ["flag_x", "flag_y"]
    if set(goal_columns) <= set(rows):
        start = agents[["x", "y"]].transform("first").to_numpy()
        goal_vector = agents[goal_columns].transform("last").to_numpy() - start
        offset = positions.to_numpy() - start
        cross_product = np.abs(goal_vector[:, 0] * offset[:, 1] - goal_vector[:, 1] * offset[:, 0])
        metrics["flank_use"] = pd.Series(cross_product / np.maximum(np.hypot(*goal_vector.T), 1)).mean()
    return {name: float(value) for name, value in metrics.items()}


def describe_parameter_variation(agent_table: pd.DataFrame, output_index: int, parameter: Parameter) -> tuple[str, str]:
    """Describe the values of `parameter` in column `output_index` of `agent_table`, and their change between turns."""
    rows = agent_table.dropna(subset=[output_index])
    if rows.empty:
        return "", ""
    values = pd.Series(parameter.denormalize_values(rows[output_index].to_numpy()), rows.index)
    changes = values.groupby([rows["episode"], rows["id"]]).diff().dropna().abs()
    if parameter.choices:
        frequencies = values.value_counts(normalize=True).head(_MAX_CHOICES).sort_index()
        resolution = compute_min_spacing(parameter.choices)
        frequency_text = ", ".join(
            f"{parameter.get_label(choice) or format_number(choice, resolution)} on {format_percentage(fraction)}"
            for choice, fraction in zip(frequencies.index.tolist(), frequencies, strict=True)
        )
        change_text = f"changes on {format_percentage((changes > 0).mean())} of turns" if len(changes) else ""
        return f"{frequency_text} of turns", change_text
    range_width = parameter.high - parameter.low
    low, median, high = (
        format_rounded(value, _get_display_resolution(parameter, value)) for value in values.quantile([0.1, 0.5, 0.9])
    )
    values_text = f"median {median}; {low} to {high} on 80% of turns" if low != high else f"mostly {median}"
    change_text = f"moves by {format_rounded(changes.mean(), range_width / 10)} on average" if len(changes) else ""
    return values_text, change_text


def _get_display_resolution(parameter: Parameter, value: float) -> float:
    """Return the smallest difference in `parameter` that must be visible near `value`."""
    return value if parameter.scale == "log" else (parameter.high - parameter.low) / 10


def compute_turn_statistics(agent_table: pd.DataFrame, output_index: int) -> Any:
    """Compute the mean and the 10th and 90th percentiles of column `output_index` of `agent_table`, by turn."""
    values_by_turn = _group_by_turn(agent_table, output_index)[output_index]
    return pd.DataFrame(
        {"mean": values_by_turn.mean(), "low": values_by_turn.quantile(0.1), "high": values_by_turn.quantile(0.9)}
    )


def compute_choice_frequencies(agent_table: pd.DataFrame, output_index: int) -> Any:
    """Compute the fraction of agents that made each choice of output `output_index`, indexed [turn, choice]."""
    values_by_turn = _group_by_turn(agent_table, output_index)[output_index]
    return values_by_turn.value_counts(normalize=True).unstack(fill_value=0).sort_index(axis=1)


def _group_by_turn(agent_table: pd.DataFrame, output_index: int) -> Any:
    """Group the rows of the turns that at least a quarter of the episodes reach, binning the turns of long episodes."""
    rows = agent_table.dropna(subset=[output_index])
    rows = rows[rows.groupby("turn")["episode"].transform("nunique") >= rows["episode"].nunique() / 4]
    stride = int(rows["turn"].to_numpy().max(initial=0)) // _MAX_POINTS_PER_CURVE + 1
    return rows.groupby(rows["turn"] // stride * stride)


def cluster_policies(policies: Mapping[str, Policy], recordings: list[Recording]) -> list[list[str]] | None:
    """Cluster `policies` by their decisions on the states of `recordings`, with complete linkage.

    Returns:
        The names in each cluster of two or more policies, or None if the policies cannot be compared.
    """
    if len(policies) < 2:
        return None
    decisions_by_policy = []
    for policy in policies.values():
        outputs = np.hstack([recording.replay_states_to_policy(policy).frames.outputs for recording in recordings])
        outputs = outputs[:, ~np.isnan(outputs).any(axis=0)]
        decisions_by_policy.append(dict(zip(policy.signature.outputs, outputs, strict=True)))
    shapes = {frozenset((name, len(values)) for name, values in decisions.items()) for decisions in decisions_by_policy}
    if len(shapes) > 1 or not any(decision_count for _, decision_count in shapes.pop()):
        return None
    parameters = recordings[0].description.parameters
    distances = [
        max(_compute_decision_distance(parameters[name], first[name], second[name]) for name in first)
        for first, second in itertools.combinations(decisions_by_policy, 2)
    ]
    cluster_labels = fcluster(linkage(distances, "complete"), SIMILARITY_THRESHOLD, "distance")
    clusters: dict[int, list[str]] = {}
    for name, cluster_label in zip(policies, cluster_labels, strict=True):
        clusters.setdefault(cluster_label, []).append(name)
    return [cluster for cluster in clusters.values() if len(cluster) > 1]


def _compute_decision_distance(parameter: Parameter, first_values: Any, second_values: Any) -> float:
    """Compute the mean normalized difference of two policies' outputs, or their mismatch rate if they are discrete."""
    differences = np.abs(parameter.normalize_values(first_values) - parameter.normalize_values(second_values))
    return float((differences > 0).mean() if parameter.choices else differences.mean())
