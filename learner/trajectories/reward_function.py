"""Computation of rewards from a state, by an expression of the simulator's columns."""

from typing import Any

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.expressions import Expression
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array, IntArray, State
from ..policies.base import PREVIOUS_PREFIX
from .lagged_columns import LaggedColumns


def parse_reward_expression(text: str, description: Description) -> Expression:
    """Parse `text`. Raise TurnlinkError unless it reads at least one column and has no unknown names."""
    expression = Expression(text)
    lagged_names = [name for name in expression.names if _find_source_column(name, description) in description.columns]
    expression.validate_names(dict.fromkeys([*description.columns, *lagged_names]), "column")
    if not expression.names:
        raise TurnlinkError(f"the reward {text!r} is constant; it must reference a column of {description.name}")
    return expression


def get_agent_ids(description: Description, state: State) -> Float64Array:
    """Return each agent's `id` or, without that column, its index in its episode."""
    if "id" in description.columns:
        return state.get_column(description, "id").astype(np.float64)
    episode_indices = state.broadcast_to_agents(np.arange(len(state.episode)))
    return np.asarray(np.arange(len(episode_indices)) - np.searchsorted(episode_indices, episode_indices), np.float64)


def _find_source_column(name: str, description: Description) -> str:
    """Return `name` without as many `previous_` prefixes as it takes to reach a column."""
    while name not in description.columns and name.startswith(PREVIOUS_PREFIX):
        name = name.removeprefix(PREVIOUS_PREFIX)
    return name


class RewardFunction:
    """A function that computes rewards from consecutive states by evaluating `expression_text`.

    If it reads only `world` columns, it is a team reward (`is_team_reward`). Otherwise each agent has its own reward.
    `previous_x` is `x` in the agent's previous state, or in the current one if there is none.
    """

    def __init__(self, description: Description, expression_text: str) -> None:
        self._description = description
        self._expression = parse_reward_expression(expression_text, description)
        source_columns = {name: _find_source_column(name, description) for name in self._expression.names}
        self._column_names = sorted(set(source_columns.values()))
        self.is_team_reward = all(description.columns[name][0] == 0 for name in self._column_names)
        max_lag = max((len(name) - len(column)) // len(PREVIOUS_PREFIX) for name, column in source_columns.items())
        self._lags = [LaggedColumns(len(self._column_names)) for _ in range(max_lag)]

    def clear_episodes(self, episode_indices: IntArray) -> None:
        """Discard the previous states of `episode_indices`, which are starting or have ended."""
        for lag in self._lags:
            lag.clear_episodes(episode_indices)

    def compute_agent_rewards(self, state: State) -> Float64Array:
        """Return the reward of each agent of `state`, including uncontrolled agents."""
        columns = {name: state.get_column(self._description, name) for name in self._column_names}
        if self._lags:
            self._add_lags(columns, state.broadcast_to_agents(state.episode), get_agent_ids(self._description, state))
        return self._expression(columns)

    def compute_team_rewards(self, state: State) -> Float64Array:
        """Return the team reward of each episode or, for a per-agent reward, the sum over its controlled agents."""
        if self.is_team_reward:
            columns = {name: state.world[self._description.columns[name][1]] for name in self._column_names}
            if self._lags:
                self._add_lags(columns, state.episode, np.zeros(len(state.episode)))
            return self._expression(columns)
        is_controlled = state.get_controlled_mask(self._description)
        episode_count = len(state.episode)
        sums = np.bincount(
            state.broadcast_to_agents(np.arange(episode_count))[is_controlled],
            self.compute_agent_rewards(state)[is_controlled],
            episode_count,
        )
        return sums.astype(np.float64)

    def _add_lags(self, columns: dict[str, Any], episode_indices: IntArray, agent_ids: Float64Array) -> None:
        """Add the `previous_` values to `columns`, and store the current ones for the next state."""
        values = np.array(list(columns.values()), np.float64)
        for lag_count, lag in enumerate(self._lags, 1):
            values = lag.exchange_values(episode_indices, agent_ids, values)
            for name, column in zip(self._column_names, values, strict=True):
                if (lagged_name := PREVIOUS_PREFIX * lag_count + name) not in self._description.columns:
                    columns[lagged_name] = column
