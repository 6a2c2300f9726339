"""Recorded decisions and states: the common data format of learning, rule extraction and replay."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray, State
from ...compiled.simd import LANE_COUNT
from ..policies import Decision, Policy, PolicyInput, Signature
from ..policies.action_masks import apply_action_mask
from ..policies.input_encoding import InputConverter


class Turns(NamedTuple):
    """A table of recorded decisions, with one row per decision, sorted by episode and then by turn.

    The last axis of every array is the row. A long episode may be subsampled in segments of one agent's consecutive
    decisions, so use `successors` to find transitions.

    Attributes:
        episode: The index of the episode in its schedule.
        turn: The 0-based turn index within the episode.
        agent: The agent id, which is unique within the episode.
        inputs: The policy's inputs, indexed [input, row].
        outputs: The policy's outputs, indexed [output, row].
        rule: The index of the rule that fired, or -1.
        reward: The sum of the rewards of the following states, up to and including that of the agent's next decision.
            It is NaN where unknown, and may be infinite.
        allowed: The action mask, indexed [choice, row]. The first axis is empty if the simulator has no masks.
        wait: The number of turns until the agent's next decision, or 0 for its last decision.
        left: The number of turns until the episode's last decision.
    """

    episode: IntArray
    turn: IntArray
    agent: IntArray
    inputs: FloatArray
    outputs: FloatArray
    rule: IntArray
    reward: Float64Array = np.empty(0)
    allowed: NDArray[np.bool_] = np.empty((0, 0), bool)
    wait: IntArray = np.empty(0, np.int32)
    left: IntArray = np.empty(0, np.int32)

    @classmethod
    def create_empty(cls, signature: Signature) -> Self:
        """Return a table with the inputs and outputs of `signature` and no rows."""
        empty_column = np.empty(0, np.int32)
        empty_matrices = (np.empty((len(names), 0), np.float32) for names in (signature.inputs, signature.outputs))
        return cls._make(
            [empty_column, empty_column, empty_column, *empty_matrices, empty_column, *cls._field_defaults.values()]
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Create a table from the result of `to_arrays`.

        Format version 1 has no keys after `turns.rule`. Its rewards are NaN, and `wait` and `left` are reconstructed.
        """
        episode = arrays["turns.episode"]
        turn = arrays["turns.turn"]
        turns = cls(
            episode=episode,
            turn=turn,
            agent=arrays["turns.agent"],
            inputs=arrays["turns.inputs"],
            outputs=arrays["turns.outputs"],
            rule=arrays["turns.rule"],
        )
        if "turns.reward" in arrays:
            return turns._replace(
                reward=arrays["turns.reward"],
                allowed=arrays["turns.allowed"],
                wait=arrays["turns.wait"],
                left=arrays["turns.left"],
            )
        turns = turns._replace(reward=np.full(len(turn), np.nan), allowed=np.empty((0, len(turn)), bool))
        next_rows = turns._find_next_rows()
        last_rows = np.searchsorted(episode, episode, side="right") - 1
        return turns._replace(wait=np.where(next_rows < 0, 0, turn[next_rows] - turn), left=turn[last_rows] - turn)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays by their keys in recordings and checkpoints."""
        return {
            "turns.episode": self.episode,
            "turns.turn": self.turn,
            "turns.agent": self.agent,
            "turns.inputs": self.inputs,
            "turns.outputs": self.outputs,
            "turns.rule": self.rule,
            "turns.reward": self.reward,
            "turns.allowed": self.allowed,
            "turns.wait": self.wait,
            "turns.left": self.left,
        }

    @classmethod
    def concatenate_rows(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the rows of one or more `batches`, without sorting them or renumbering their episodes."""
        # Empty batches are skipped because their `allowed` may have a different number of choices.
        batches = [batch for batch in batches if batch.row_count] or batches[:1]
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*batches, strict=True)))

    @property
    def row_count(self) -> int:
        return len(self.episode)

    def select_rows(self, row_selector: Any) -> Self:
        """Return the rows that `row_selector`, an index array or a boolean mask, selects."""
        row_selector = np.flatnonzero(row_selector) if row_selector.dtype == bool else row_selector
        return type(self)(*(array.take(row_selector, axis=-1) for array in self))

    def sample_rows(self, max_row_count: int, rng: np.random.Generator) -> Self:
        """Return at most `max_row_count` rows, sampled uniformly without replacement, in their original order."""
        if self.row_count <= max_row_count:
            return self
        return self.select_rows(np.sort(rng.choice(self.row_count, max_row_count, replace=False)))

    def compute_trajectory_ids(self) -> IntArray:
        """Return the trajectory of each row: a consecutive index, from 0, of its (episode, agent) pair."""
        keys = self.episode.astype(np.int64) << 32 | self.agent.astype(np.uint32)
        return np.unique(keys, return_inverse=True)[1].astype(np.int32)

    def successors(self) -> NDArray[np.intp]:
        """Return, for each row, the row of the same agent's next decision, or -1 if the table does not contain it."""
        next_rows = self._find_next_rows()
        return np.where(self.turn[next_rows] == self.turn + self.wait, next_rows, -1)

    def _find_next_rows(self) -> NDArray[np.intp]:
        """Return the next row of each row's trajectory, or -1. Decisions between the two may have been dropped."""
        trajectory_ids = self.compute_trajectory_ids()
        next_rows = np.full(self.row_count, -1)
        order = np.argsort(trajectory_ids, kind="stable")
        next_rows[order[:-1]] = np.where(np.diff(trajectory_ids[order]) == 0, order[1:], -1)
        return next_rows

    def query_policy(self, policy: Policy, input_names: Sequence[str] | None = None) -> Decision:
        """Evaluate the first member of `policy` on the recorded inputs.

        Args:
            policy: The policy to evaluate. A stochastic policy uses each row's `episode` as the seed.
            input_names: The names of `inputs`, if they differ from `policy.signature.inputs`.

        Returns:
            The outputs, with the recorded action mask applied, and the rule index of each row.
        """
        inputs = self.inputs
        if input_names is not None:
            inputs = InputConverter(input_names, policy.signature.inputs).convert_inputs(inputs)
        outputs = np.empty((len(policy.signature.outputs), self.row_count), inputs.dtype)
        rule_indices = np.full(self.row_count, -1, np.int32)
        # A policy with memory must be evaluated turn by turn. Any other takes all rows in one batch.
        if policy.memory_size:
            trajectory_ids = self.compute_trajectory_ids()
            row_batches = [np.flatnonzero(self.turn == turn) for turn in np.unique(self.turn)]
        else:
            trajectory_ids = np.zeros(self.row_count, np.int32)
            row_batches = [np.arange(self.row_count)]
        memory = np.zeros((trajectory_ids.max(initial=0) + 1, policy.memory_size), inputs.dtype)
        action_mask = self.allowed if self.allowed.size else None
        for rows in row_batches:
            episode = self.episode[rows]
            turn = self.turn[rows]
            # Each (episode, turn) group is presented to the policy as one episode of the batch.
            group_starts = np.flatnonzero((np.diff(episode, prepend=-1) != 0) | (np.diff(turn, prepend=-1) != 0))
            policy_input = PolicyInput(
                inputs=np.pad(inputs.take(rows, axis=1), ((0, 0), (0, LANE_COUNT))),
                episode_offsets=np.append(group_starts, len(rows)).astype(np.int32),
                member_indices=np.zeros(len(group_starts), np.int32),
                seeds=episode[group_starts],
                turn_indices=turn[group_starts],
                agent_ids=self.agent[rows].astype(inputs.dtype),
                memory=memory[trajectory_ids[rows]],
                action_mask=None if action_mask is None else action_mask.take(rows, axis=1),
            )
            decision = policy.compute_decisions(policy_input)
            outputs[:, rows] = decision.outputs
            memory[trajectory_ids[rows]] = policy_input.memory
            rule_indices[rows] = -1 if decision.rule_indices is None else decision.rule_indices
        return Decision(apply_action_mask(policy.signature, outputs, action_mask), rule_indices)


class StateFrames(NamedTuple):
    """All recorded states, with one frame per episode and turn, sorted by episode and then by turn."""

    states: State
    final_mask: NDArray[np.bool_]  # whether each frame is its episode's final state, which has no decisions
    outputs: FloatArray  # [output, agent]: the values that each agent of `states` received, or NaN


def serialize_state(state: State) -> dict[str, NDArray[Any]]:
    """Return the arrays of `state` by their keys in recordings and checkpoints."""
    return {
        "state.episode": state.episode,
        "state.squad_count": state.squad_count,
        "state.agent_count": state.agent_count,
        "state.world": state.world,
        "state.squads": state.squads,
        "state.agents": state.agents,
    }


def deserialize_state(arrays: Mapping[str, NDArray[Any]]) -> State:
    """Create a state from the result of `serialize_state`."""
    return State(
        episode=arrays["state.episode"],
        squad_count=arrays["state.squad_count"],
        agent_count=arrays["state.agent_count"],
        world=arrays["state.world"],
        squads=arrays["state.squads"],
        agents=arrays["state.agents"],
    )
