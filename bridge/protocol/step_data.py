"""The arrays that a simulator and a learner exchange on each turn, independent of the transport."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..compatibility import Self
from .description import Description

FloatArray: TypeAlias = NDArray["np.floating[Any]"]
"""An array whose dtype is the simulator's `Description.precision`."""
Float64Array: TypeAlias = NDArray[np.float64]
IntArray: TypeAlias = NDArray[np.int32]
BoolArray: TypeAlias = NDArray[np.bool_]
Columns: TypeAlias = dict[str, NDArray[Any]]


def concatenate_rows(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Join `arrays` along their last axis. A single array is returned without copying."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, -1)


class State(NamedTuple):
    """The state of a batch of episodes. Tables are indexed [column, row], ordered as `Description.expanded_columns`.

    Attributes:
        episode: The id of each episode.
        squad_count: The number of squads in each episode. It is 1 if the simulator declares no squads.
        agent_count: The number of agents in each squad.
        world: The table with one row per episode.
        squads: The table with one row per squad. It has no columns if the simulator declares no squads.
        agents: The table with one row per agent.
    """

    episode: IntArray
    squad_count: IntArray
    agent_count: IntArray
    world: FloatArray
    squads: FloatArray
    agents: FloatArray

    @classmethod
    def create_empty(cls, description: Description) -> Self:
        empty_column = np.empty(0, np.int32)
        tables = (np.empty((len(table), 0), description.precision) for table in description.expanded_columns)
        return cls(empty_column, empty_column, empty_column, *tables)

    @classmethod
    def concatenate_states(cls, states: Sequence[Self]) -> Self:
        return cls._make(map(concatenate_rows, zip(*states, strict=True)))

    def take_episodes(self, episode_indices: NDArray[np.integer[Any]]) -> Self:
        """Return the state of the episodes at `episode_indices`, which index this batch and are not episode ids."""
        squad_indices = _get_group_row_indices(self.squad_count, episode_indices)
        agent_indices = _get_group_row_indices(self.agent_count, squad_indices)
        field_indices = episode_indices, episode_indices, squad_indices, episode_indices, squad_indices, agent_indices
        arrays: list[Any] = [array.take(indices, axis=-1) for array, indices in zip(self, field_indices, strict=True)]
        return type(self)(*arrays)

    def filter_episodes(self, episode_mask: NDArray[np.bool_]) -> Self:
        return self.take_episodes(np.flatnonzero(episode_mask))

    def broadcast_to_agents(self, episode_values: NDArray[Any]) -> NDArray[Any]:
        """Repeat each entry of `episode_values` once per agent of that episode."""
        return episode_values.repeat(self.squad_count).repeat(self.agent_count)

    def get_column(self, description: Description, name: str) -> FloatArray:
        """Return the column `name` with one value per agent, broadcasting it if it belongs to `world` or `squads`."""
        table_index, row_index = description.columns[name]
        values: FloatArray = (self.world, self.squads, self.agents)[table_index][row_index]
        if table_index == 0:
            return self.broadcast_to_agents(values)
        return values.repeat(self.agent_count) if table_index == 1 else values

    def get_controlled_mask(self, description: Description) -> NDArray[np.bool_]:
        """Return a mask of the agents that receive parameters."""
        if "controlled" not in description.columns:
            return np.ones(self.agents.shape[1], bool)
        return np.asarray(self.get_column(description, "controlled") != 0)


def _get_group_row_indices(group_sizes: IntArray, group_indices: NDArray[np.integer[Any]]) -> NDArray[np.int64]:
    """Return the row indices of the groups at `group_indices`, given consecutive groups of `group_sizes` rows."""
    selected_sizes = group_sizes[group_indices]
    offsets = np.cumsum(group_sizes)[group_indices] - np.cumsum(selected_sizes)
    return np.asarray(np.repeat(offsets, selected_sizes) + np.arange(selected_sizes.sum()))


class EndedEpisodes(NamedTuple):
    """The episodes that ended on this turn.

    Attributes:
        episode: The id of each episode.
        outcomes: The outcome values, indexed [outcome, episode].
        state: The final state of the episodes, or None if the simulator did not send it.
    """

    episode: IntArray
    outcomes: Float64Array
    state: State | None = None


class StepResponse(NamedTuple):
    """The simulator's message on each turn: the state of the running episodes, and the episodes that ended."""

    running: State | None = None
    ended: EndedEpisodes | None = None


class EpisodeStarts(NamedTuple):
    """The episodes to start.

    Attributes:
        episode: The id of each episode.
        seed: The random seed of each episode.
        factors: For each factor name, an array with one value per episode.
    """

    episode: IntArray
    seed: IntArray
    factors: Columns


class StepRequest(NamedTuple):
    """The learner's message on each turn.

    Attributes:
        parameters: The names of the parameters in `values`.
        values: Indexed [parameter, agent], over the controlled agents of the previous response, in the same order.
        start: The episodes to start, if any.
        decide_every: The number of turns to run before responding, if the description declares `holds`.
        last_state: Whether to include the final state of the episodes that end.
    """

    parameters: tuple[str, ...] = ()
    values: FloatArray = np.empty((0, 0), np.float32)
    start: EpisodeStarts | None = None
    decide_every: int = 1
    last_state: bool = False


class Simulator(Protocol):
    """A simulator that runs up to `capacity` episodes concurrently."""

    description: Description
    capacity: int

    def step(self, request: StepRequest) -> StepResponse:
        """Advance the running episodes with the parameters in `request`, start the new ones, and report them all.

        The caller takes ownership of the returned arrays, so the simulator must not reuse them.
        """
