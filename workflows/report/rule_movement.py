"""Descriptions of how grid agents move under each rule, computed from their recorded steps."""

from typing import Any

import numpy as np
import pandas as pd

from ...learner.rollout.recording import Recording

_MIN_STEPS = 20  # The mean of this many steps has a standard error of at most 0.2 cells.
_MAX_STEPS = 600  # The number of steps sampled for each rule.
_MAX_PAIRS = 2_000_000  # The number of (step, nearby agent) pairs over all rules.
_MIN_REPORTED_FRACTION = 0.15  # Steps with, or without, an enemy in sight are described from this fraction up.
# Speeds are in cells per turn. A step directly towards a target closes the distance by 0.92 to 1.41 cells.
_MIN_DIRECTED_SPEED = 0.2
_MIN_DIRECT_APPROACH_SPEED = 0.75
_MAX_STATIONARY_MOVE_RATE = 0.3  # Agents that move on a smaller fraction of turns count as stationary.


def describe_movement_by_rule(recording: Recording) -> dict[int, str]:
    """Describe the movement under each rule with at least `_MIN_STEPS` steps, keyed by the 0-based rule index."""
    agent_table = _build_agent_table(recording)
    max_agent_count = max(int(np.bincount(agent_table["frame"], minlength=1).max()), 1)
    rule_count = recording.turns.rule.max(initial=0) + 1
    max_steps = int(np.clip(_MAX_PAIRS // max_agent_count // rule_count, _MIN_STEPS, _MAX_STEPS))
    steps = _build_step_table(recording, agent_table)
    rule_groups = steps.groupby("rule")["rule"]
    step_counts = rule_groups.transform("size")
    is_sampled = rule_groups.cumcount() * max_steps % step_counts < max_steps  # Evenly spaced within each rule.
    sample = steps[(step_counts >= _MIN_STEPS) & is_sampled]
    sample = sample.assign(closing_speed=_compute_closing_speed(sample, agent_table))
    return {int(str(rule)): _describe_movement(rule_steps) for rule, rule_steps in sample.groupby("rule")}


def _build_agent_table(recording: Recording) -> pd.DataFrame:
    """Build a table with a row for each agent in each frame of `recording`."""
    description = recording.description
    states = recording.frames.states
    frame = np.arange(len(states.episode))
    frame_columns: dict[str, Any] = {
        "frame": frame,
        "episode": states.episode,
        "decision": frame - np.searchsorted(states.episode, states.episode),
    }
    column_names = ("id", "x", "y", "team", "turn", "sensor_range", "goal_x", "goal_y", "seen")
    agent_columns = {
        name: states.get_column(description, name).astype(float) for name in column_names if name in description.columns
    }
    table = pd.DataFrame(
        {"seen": 1.0}
        | {name: states.broadcast_to_agents(column) for name, column in frame_columns.items()}
        | agent_columns
    )
    table["is_controlled"] = np.asarray(~np.isnan(recording.frames.outputs).all(axis=0))
    return table.astype({"id": int})


def _build_step_table(recording: Recording, agent_table: pd.DataFrame) -> pd.DataFrame:
    """Build a table of the decisions whose agent survived to its next decision.

    Each row has the rule that fired, the displacement `dx` and `dy`, its duration in `turns`, and `goal_speed`.
    """
    displacements = -agent_table.groupby(["episode", "id"])[["x", "y", "turn"]].diff(-1)
    steps = agent_table.assign(dx=displacements["x"], dy=displacements["y"], turns=displacements["turn"])
    steps = steps[steps["is_controlled"] & (steps["turns"] > 0)]
    turns = recording.turns
    fired_rules = pd.DataFrame(
        {"episode": turns.episode, "decision": turns.turn, "id": turns.agent, "rule": turns.rule}
    )
    if recording.signature.view == "team":
        fired_rules = fired_rules.drop(columns="id")
    steps = steps.merge(fired_rules[fired_rules["rule"] >= 0])
    return steps.assign(goal_speed=_compute_approach_speed(steps, steps["goal_x"], steps["goal_y"]))


def _compute_approach_speed(steps: pd.DataFrame, target_x: pd.Series, target_y: pd.Series) -> pd.Series:
    """Compute the speed, in cells per turn, at which each of `steps` approached its target position."""
    offset_x = target_x - steps["x"]
    offset_y = target_y - steps["y"]
    distance_before = np.hypot(offset_x, offset_y)
    distance_after = np.hypot(offset_x - steps["dx"], offset_y - steps["dy"])
    return pd.Series((distance_before - distance_after) / steps["turns"])


def _compute_closing_speed(steps: pd.DataFrame, agent_table: pd.DataFrame) -> pd.Series:
    """Compute each step's mean approach speed towards the enemies in sensor range, or NaN if there were none."""
    visible_agents = agent_table.loc[agent_table["seen"] != 0, ["frame", "team", "x", "y"]]
    observers = steps[["frame", "team", "x", "y", "dx", "dy", "turns", "sensor_range"]].reset_index(names="step")
    pairs = observers.merge(visible_agents, on="frame", suffixes=("", "_other"))
    distance = np.hypot(pairs["x_other"] - pairs["x"], pairs["y_other"] - pairs["y"])
    pairs = pairs[(pairs["team"] != pairs["team_other"]) & (distance <= pairs["sensor_range"])]
    approach_speeds = _compute_approach_speed(pairs, pairs["x_other"], pairs["y_other"])
    return approach_speeds.groupby(pairs["step"]).mean().reindex(steps.index)


def _describe_movement(steps: pd.DataFrame) -> str:
    """Describe `steps` in one sentence, split by whether an enemy is in sensor range if the movement class differs."""
    no_contact_steps = steps[steps["closing_speed"].isna()]
    contact_steps = steps[steps["closing_speed"].notna()]
    if len(contact_steps) < _MIN_REPORTED_FRACTION * len(steps):
        return f"With no enemy in sight, agents {_format_movement(no_contact_steps)}."
    if len(no_contact_steps) < _MIN_REPORTED_FRACTION * len(steps):
        return f"With enemies in sight, agents {_format_movement(contact_steps)}."
    if _classify_movement(no_contact_steps)[0] == _classify_movement(contact_steps)[0]:
        return f"Agents {_format_movement(steps.assign(closing_speed=np.nan))}, with enemies in sight or not."
    return (
        f"With enemies in sight, agents {_format_movement(contact_steps)}; "
        f"with none, they {_format_movement(no_contact_steps)}."
    )


def _classify_movement(steps: pd.DataFrame) -> tuple[str, float | None]:
    """Return a verb phrase for the mean movement in `steps`, and its speed, which is None if it has no direction."""
    goal_speed = steps["goal_speed"].mean()
    closing_speed = steps["closing_speed"].mean()
    if closing_speed <= -_MIN_DIRECTED_SPEED and goal_speed < -closing_speed:
        return "move away from them", closing_speed
    if closing_speed >= max(goal_speed, _MIN_DIRECTED_SPEED):
        is_direct = closing_speed >= _MIN_DIRECT_APPROACH_SPEED
        return "rush at them" if is_direct else "edge towards them", closing_speed
    if goal_speed >= _MIN_DIRECTED_SPEED:
        is_direct = goal_speed >= _MIN_DIRECT_APPROACH_SPEED
        return "make straight for the goal" if is_direct else "drift towards the goal", goal_speed
    if goal_speed <= -_MIN_DIRECTED_SPEED:
        return "move away from the goal", goal_speed
    move_rate = steps[["dx", "dy"]].any(axis=1).mean()
    return "hold their ground" if move_rate < _MAX_STATIONARY_MOVE_RATE else "mill about", None


def _format_movement(steps: pd.DataFrame) -> str:
    phrase, speed = _classify_movement(steps)
    return phrase if speed is None else f"{phrase} ({abs(speed):.1f} cells a turn)"
