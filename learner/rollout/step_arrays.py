"""The arrays of one step, indexed by episode and agent, and their assembly from the rows of states."""

from typing import NamedTuple

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray, State
from ...compiled.jit import compile_kernel
from ..policies import PolicyInput, Signature

_NO_AGENT = -1


class StepArrays(NamedTuple):
    """The result of a step. The agents of an episode are numbered in the order of their first decisions.

    Attributes:
        observations: The inputs, indexed [episode, agent, input]. They are 0 unless the agent is active.
        active: Whether each agent is due to decide or, in an ended episode, has a final observation.
        rewards: Each agent's reward since the previous step. An unknown reward counts as 0.
        action_mask: Whether each choice is allowed, indexed [episode, agent, choice], or None if none has a mask.
        ended: Whether each episode ended in this step.
    """

    observations: FloatArray
    active: BoolArray
    rewards: Float64Array
    action_mask: BoolArray | None
    ended: BoolArray


class StepBuilder:
    """Assembles consecutive `StepArrays`. The agent axis has the size `agent_count`, or grows if that is None.

    Attributes:
        step: The current step. `begin_step` allocates new arrays, so the caller may keep those of earlier steps.
        agent_counts: The number of distinct agents that have decided in each episode.
    """

    def __init__(
        self, signature: Signature, description: Description, episode_count: int, agent_count: int | None
    ) -> None:
        self.signature = signature
        self.dtype = np.dtype(description.precision)
        self.agent_counts = np.zeros(episode_count, np.int32)
        self._is_growable = agent_count is None
        self._shape = episode_count, agent_count or 1
        self._choice_count = len(signature.choices) if description.masks.keys() & signature.outputs.keys() else 0
        self._agent_indices = np.full((episode_count, 1), _NO_AGENT, np.int32)  # indexed [episode, agent id]
        self.step = self._previous_step = self._allocate_step()

    def _allocate_step(self) -> StepArrays:
        shape = self._shape
        return StepArrays(
            np.zeros((*shape, len(self.signature.inputs)), self.dtype),
            np.zeros(shape, bool),
            np.zeros(shape),
            np.ones((*shape, self._choice_count), bool) if self._choice_count else None,
            np.zeros(shape[0], bool),
        )

    def begin_step(self) -> None:
        self._previous_step = self.step
        self.step = self._allocate_step()

    def clear_episodes(self, episode_indices: IntArray) -> None:
        self._agent_indices[episode_indices] = _NO_AGENT
        self.agent_counts[episode_indices] = 0

    def compute_decided_mask(self, episode_indices: IntArray, agent_ids: Float64Array) -> BoolArray:
        """Return whether each agent, given by its episode and its id, has made a decision."""
        max_id = self._agent_indices.shape[1] - 1
        agent_indices = self._agent_indices[episode_indices, np.minimum(agent_ids, max_id).astype(np.intp)]
        return np.asarray((agent_ids <= max_id) & (agent_indices != _NO_AGENT))

    def add_observations(
        self, episode_indices: IntArray, policy_input: PolicyInput, is_final: bool
    ) -> tuple[IntArray, IntArray]:
        """Store the rows of `policy_input`, and return the episode index and the agent index of each.

        If `is_final`, the rows of agents that have never decided are skipped.
        """
        agent_ids = policy_input.agent_ids
        row_indices = np.empty((2, len(agent_ids)), np.int32)
        while not _scatter_observations(
            episode_indices,
            policy_input.episode_offsets,
            agent_ids,
            policy_input.inputs,
            is_final,
            self._agent_indices,
            self.agent_counts,
            self.step.observations,
            self.step.active,
            row_indices,
        ):
            self._grow_arrays(int(agent_ids.max()))
        row_episodes, row_agents = row_indices[0], row_indices[1]
        if policy_input.action_mask is not None and self.step.action_mask is not None:
            self.step.action_mask[row_episodes, row_agents] = policy_input.action_mask.T
        return row_episodes, row_agents

    def repeat_observations(self, episode_indices: IntArray) -> None:
        """Copy the previous step's observations of `episode_indices`, which have ended without a final state."""
        previous_step = self._previous_step
        agent_count = previous_step.active.shape[1]
        self.step.observations[episode_indices, :agent_count] = previous_step.observations[episode_indices]
        self.step.active[episode_indices, :agent_count] = previous_step.active[episode_indices]

    def add_team_rewards(self, episode_indices: IntArray, rewards: Float64Array) -> None:
        """Add the reward of each of `episode_indices` to all of its agents that have decided."""
        _accumulate_team_rewards(episode_indices, rewards, self.agent_counts, self.step.rewards)

    def add_agent_rewards(self, state: State, agent_ids: Float64Array | None, rewards: Float64Array) -> None:
        """Add the `rewards` of the agents of `state`. Without `agent_ids`, an id is an index within the episode."""
        agent_episode_indices = state.broadcast_to_agents(state.episode)
        _accumulate_agent_rewards(agent_episode_indices, agent_ids, rewards, self._agent_indices, self.step.rewards)

    def _grow_arrays(self, max_agent_id: int) -> None:
        """Extend the table of agent indices to `max_agent_id` or, if it is long enough, the agent axis."""
        if max_agent_id >= self._agent_indices.shape[1]:
            self._agent_indices = np.pad(
                self._agent_indices, ((0, 0), (0, max_agent_id + 1)), constant_values=_NO_AGENT
            )
            return
        episode_count, agent_count = self._shape
        if not self._is_growable:
            raise TurnlinkError(
                f"an episode has more than {agent_count} controlled agent(s), counting those that have left; "
                "pass the maximum as `agent_count` when creating the environment"
            )
        self._shape = episode_count, 2 * agent_count
        old_step, self.step = self.step, self._allocate_step()
        for old_array, new_array in zip(old_step, self.step, strict=True):
            if old_array is not None and new_array is not None:
                new_array[tuple(map(slice, old_array.shape))] = old_array


@compile_kernel
def _scatter_observations(
    episode_indices: IntArray,
    episode_offsets: IntArray,
    agent_ids: FloatArray,
    inputs: FloatArray,
    is_final: bool,
    agent_indices: IntArray,
    agent_counts: IntArray,
    observations: FloatArray,
    active: BoolArray,
    row_indices: IntArray,
) -> bool:
    """Copy each row of `inputs` to its agent, numbering new agents. Return False if an array is too small."""
    for index in range(len(episode_indices)):
        episode = episode_indices[index]
        for row in range(episode_offsets[index], episode_offsets[index + 1]):
            agent_id = int(agent_ids[row])
            if agent_id >= agent_indices.shape[1]:
                return False
            if agent_indices[episode, agent_id] == _NO_AGENT:
                if is_final:
                    continue
                if agent_counts[episode] == active.shape[1]:
                    return False
                agent_indices[episode, agent_id] = agent_counts[episode]
                agent_counts[episode] += 1
            agent = agent_indices[episode, agent_id]
            row_indices[0, row] = episode
            row_indices[1, row] = agent
            active[episode, agent] = True
            for column in range(observations.shape[2]):
                observations[episode, agent, column] = inputs[column, row]
    return True


@compile_kernel
def _accumulate_team_rewards(
    episode_indices: IntArray, rewards: Float64Array, agent_counts: IntArray, totals: Float64Array
) -> None:
    for row, episode in enumerate(episode_indices):
        if not np.isnan(rewards[row]):
            for agent in range(agent_counts[episode]):
                totals[episode, agent] += rewards[row]


@compile_kernel
def _accumulate_agent_rewards(
    episode_indices: IntArray,
    agent_ids: Float64Array | None,
    rewards: Float64Array,
    agent_indices: IntArray,
    totals: Float64Array,
) -> None:
    first_row = 0
    for row, episode in enumerate(episode_indices):
        if episode != episode_indices[first_row]:
            first_row = row
        agent_id = row - first_row if agent_ids is None else int(agent_ids[row])
        agent = agent_indices[episode, agent_id] if agent_id < agent_indices.shape[1] else _NO_AGENT
        if agent != _NO_AGENT and not np.isnan(rewards[row]):
            totals[episode, agent] += rewards[row]
