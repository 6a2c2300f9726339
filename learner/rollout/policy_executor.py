"""Execution of one policy: from the state of a batch of episodes to the parameters of their controlled agents."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ...bridge.errors import ProtocolError, TurnlinkError, format_suggestion
from ...bridge.protocol.action_masks import apply_action_masks, read_action_masks
from ...bridge.protocol.description import TABLE_NAMES, Description
from ...bridge.protocol.step_data import BoolArray, FloatArray, IntArray, State
from ..policies import Decision, Policy, PolicyInput, Signature
from ..policies.action_masks import apply_action_mask, build_action_mask
from ..trajectories.recorder import TrajectoryRecorder
from ..trajectories.schedule import Schedule
from ..trajectories.squads import CONTROLLED_FLAG, has_squads, update_control_flags, validate_controlled_squads
from ..views import ObservationBatch
from .action_repeat import ActionRepeatBuffer
from .agent_id_map import AgentIdMap
from .agent_memory import AgentMemory
from .input_builder import PolicyInputBuilder
from .nonfinite_readings import NonfiniteReadingTracker

MAX_TURNS = 1_000_000


def validate_outputs(signature: Signature, description: Description) -> None:
    """Raise TurnlinkError if an output of `signature` allows values that the simulator does not accept."""
    for name, output in signature.outputs.items():
        if (parameter := description.parameters.get(name)) is None:
            raise TurnlinkError(
                f"{description.name} has no parameter {name!r}; {format_suggestion(name, description.parameters)}"
            )
        if parameter.choices:
            is_compatible = set() < set(output.choices) <= set(parameter.choices)
        else:
            is_compatible = parameter.low <= output.low and output.high <= parameter.high
        if not is_compatible:
            raise TurnlinkError(
                f"incompatible parameter {name}: the policy defines it as {output.to_dict()}, "
                f"but {description.name} accepts only {parameter.to_dict()}"
            )


class PendingDecisions(NamedTuple):
    """A turn whose policy inputs have been computed, but whose decisions have not been applied yet.

    Attributes:
        state: The state, in the simulator's precision and with remapped ids.
        observations: The view's inputs for all rows, including those that repeat an earlier decision.
        masks: The simulator's action masks by parameter, or None if it has none.
        repeat_rows: The rows of the `ActionRepeatBuffer` and the mask of the due ones, or None without action repeat.
        policy_input: The input for the rows that decide. It is None if action repeat skips the whole turn.
        extended_inputs: The inputs of those rows before selection and encoding, from which lagged values are stored.
        memory: The memory of those rows.
    """

    state: State
    observations: ObservationBatch
    masks: dict[str, BoolArray] | None
    repeat_rows: tuple[FloatArray, BoolArray] | None
    policy_input: PolicyInput | None = None
    extended_inputs: FloatArray = np.empty((0, 0))
    memory: FloatArray = np.empty((0, 0))


type PreparedTurn = tuple[PendingDecisions, Callable[[Decision | None], FloatArray]]
"""A turn, and the function that takes its decisions and returns the values to send to the simulator."""


class PolicyExecutor:
    """An episode handler that computes the controlled agents' parameters with one policy.

    `compute_parameters` evaluates the policy. A caller that makes the decisions itself calls `prepare_turn` instead.

    Args:
        policy: The policy to run.
        description: The simulator's description.
        schedule: The episodes, which the `episode_indices` of other methods refer to.
        decide_every: The number of turns between an agent's decisions.
        recorder: The recorder of decisions and states, if any.
        max_turns: The turn count after which an unfinished episode is an error.
        turns_per_message: The number of turns per step request, for a simulator that declares `holds`. It defaults to
            `decide_every`, and must be 1 if `recorder` records every turn.
        assignment_index: The 1-based position of `policy` in a `PolicyAssignment`, or 0 for the main policy.
    """

    def __init__(
        self,
        policy: Policy,
        description: Description,
        schedule: Schedule,
        decide_every: int = 1,
        recorder: TrajectoryRecorder | None = None,
        max_turns: int = MAX_TURNS,
        turns_per_message: int | None = None,
        assignment_index: int = 0,
    ) -> None:
        signature = policy.signature
        episode_count = len(schedule.seeds)
        dtype = description.precision
        validate_outputs(signature, description)
        self._policy = policy
        self._description = description
        self._member_indices = (
            np.zeros_like(schedule.seeds) if schedule.member_indices is None else schedule.member_indices
        )
        self._seeds = schedule.seeds
        self._recorder = recorder
        self._input_builder = PolicyInputBuilder(signature, description, schedule, assignment_index)
        self.needs_last_state = recorder is not None and recorder.records_states
        defaulted_parameters = {
            name: parameter
            for name, parameter in description.parameters.items()
            if not description.own_defaults and name not in signature.outputs
        }
        self._defaults = np.array([[parameter.default] for parameter in defaulted_parameters.values()], dtype)
        self.parameter_names = (*signature.outputs, *defaulted_parameters)
        self._integer_output_indices = [
            row for row, name in enumerate(signature.outputs) if description.parameters[name].whole
        ]
        self.decide_every = (turns_per_message or decide_every) if description.holds else 1
        self.turn_counts = np.zeros(episode_count, np.int32)
        """The number of turns of each episode for which parameters have been computed."""
        self.control_flags = np.zeros(episode_count, np.int64)
        """Each episode's flags (see `trajectories.squads`). At least one is nonzero once any agent was controlled."""
        self.nonfinite_tracker = NonfiniteReadingTracker(description, episode_count)
        self._has_controlled_agent = False
        self._tracks_squads = has_squads(description) and not description.squad_names
        self._max_turns = max_turns
        self._elapsed_turns = 0
        self._dtype = np.dtype(dtype)
        self._agent_id_map = AgentIdMap(description, episode_count) if "id" in description.columns else None
        memory_size = self._input_builder.memory_size + policy.memory_size
        self._memory = AgentMemory(episode_count, memory_size, dtype) if memory_size else None
        self._shared_memory = (
            np.zeros((episode_count, policy.shared_memory_size), dtype) if policy.shared_memory_size else None
        )
        self._action_repeat = None
        if decide_every != self.decide_every:
            self._action_repeat = ActionRepeatBuffer(episode_count, signature, dtype, decide_every, description.holds)
        components = (self._agent_id_map, self._memory, self._action_repeat)
        self._stateful_components = [component for component in components if component]

    @property
    def repeats_actions(self) -> bool:
        """Whether some of the simulator's messages are answered with the outputs of an earlier decision."""
        return self._action_repeat is not None

    def reload_schedule(self, schedule: Schedule) -> None:
        """Read the seeds and factor values again, after those of episodes that are not running have been replaced."""
        self._seeds = schedule.seeds
        self._input_builder.reload_schedule(schedule)

    def begin_episodes(self, episode_indices: IntArray) -> None:
        """Reset the state of `episode_indices`, which are starting or restarting."""
        self.turn_counts[episode_indices] = 0
        self.nonfinite_tracker.begin_episodes(episode_indices)
        if self._shared_memory is not None:
            self._shared_memory[episode_indices] = 0
        for component in self._stateful_components:
            component.begin_episodes(episode_indices)
        if self._recorder:
            self._recorder.start_episodes(episode_indices)

    def end_episodes(self, episode_indices: IntArray, state: State | None) -> None:
        """Record the final `state` of `episode_indices`, if there is one, and release their memory."""
        if self._recorder and state is not None:
            self._recorder.add_state(self.preprocess_state(state), None)
        for component in self._stateful_components:
            component.end_episodes(episode_indices)

    def compute_parameters(self, state: State) -> FloatArray:
        """Return the values of `parameter_names` for `state`, indexed [parameter, controlled agent]."""
        pending = self.prepare_decisions(state)
        return self.apply_decisions(pending, self.evaluate_policy(pending))

    def prepare_turn(self, state: State) -> PreparedTurn:
        """Run `compute_parameters` up to the evaluation of the policy, and return the rest of it as a function."""
        pending = self.prepare_decisions(state)
        return pending, partial(self.apply_decisions, pending)

    def prepare_decisions(self, state: State) -> PendingDecisions:
        """Begin the turn of `state`, and compute the policy's inputs for the rows that are due to decide."""
        turn_indices = self.turn_counts.take(state.episode)
        self.turn_counts.put(state.episode, turn_indices + self.decide_every)
        self._elapsed_turns += self.decide_every
        if self._elapsed_turns > self._max_turns and turn_indices.max() >= self._max_turns:
            raise ProtocolError(f"an episode has not ended after {self._max_turns:,} turns", "ends")
        description = self._description
        signature = self._policy.signature
        state = self.preprocess_state(state)
        self.nonfinite_tracker.add_state(state)
        if signature.squads and (description.births or not turn_indices.all()):
            validate_controlled_squads(signature, description, state)
        observations = self._input_builder.compute_observations(state)
        masks = None
        action_mask = None
        if not self._has_controlled_agent and len(observations.agent_ids):
            self._has_controlled_agent = True
            self.control_flags[state.episode[np.diff(observations.episode_offsets) > 0]] |= CONTROLLED_FLAG
        if self._tracks_squads and len(observations.agent_ids):
            update_control_flags(self.control_flags, description, state)
        if description.masks:
            masks = read_action_masks(description, state)
            action_mask = build_action_mask(signature, description, _aggregate_masks_by_row(masks, observations))
        if self._action_repeat is None:
            policy_arrays = self._build_policy_input(state.episode, observations, turn_indices, action_mask)
            return PendingDecisions(state, observations, masks, None, *policy_arrays)
        rows = self._action_repeat.read_rows(state.episode, observations.episode_offsets, observations.agent_ids)
        if not (is_due := self._action_repeat.compute_due_mask(rows, observations, turn_indices, action_mask)).any():
            return PendingDecisions(state, observations, masks, (rows, is_due))
        due_action_mask = None if action_mask is None else action_mask[:, is_due]
        due_observations = observations.select_rows(is_due)
        policy_arrays = self._build_policy_input(state.episode, due_observations, turn_indices, due_action_mask)
        return PendingDecisions(state, observations, masks, (rows, is_due), *policy_arrays)

    def compute_final_inputs(self, state: State) -> PolicyInput:
        """Return the policy's inputs for a final `state` from `preprocess_state`. Call it before `end_episodes`."""
        observations = self._input_builder.compute_observations(state)
        return self._build_policy_input(state.episode, observations, self.turn_counts.take(state.episode), None)[0]

    def evaluate_policy(self, pending: PendingDecisions) -> Decision | None:
        """Return the policy's decisions for `pending`, or None if action repeat skips the turn."""
        if pending.policy_input is None:
            return None
        if self._shared_memory is None:
            return self._policy.compute_decisions(pending.policy_input)
        return self._evaluate_with_shared_memory(self._shared_memory, pending.state.episode, pending.policy_input)

    def apply_decisions(self, pending: PendingDecisions, decision: Decision | None) -> FloatArray:
        """End the turn of `pending` with `decision`, and return the values as `compute_parameters` does."""
        state, observations, masks, repeat_rows = pending[:4]
        if decision is not None:
            values = self._store_decisions(pending, decision)
        if self._action_repeat is not None and repeat_rows is not None:
            rows, is_due = repeat_rows
            if decision is not None:
                rows[is_due, 1:] = values.T
            self._action_repeat.advance_countdown(rows, is_due)
            self._action_repeat.write_rows(state.episode, observations.episode_offsets, observations.agent_ids, rows)
            values = rows[:, 1:].T.copy()
        if observations.agent_counts is not None:
            values = np.repeat(values, observations.agent_counts, axis=1)
        if len(self._defaults):
            all_values = np.empty((len(self.parameter_names), values.shape[1]), self._dtype)
            all_values[: len(values)] = values
            all_values[len(values) :] = self._defaults
            values = all_values
        if masks:
            apply_action_masks(self._description, masks, self.parameter_names, values)
        if self._recorder:
            self._recorder.add_state(state, values[: len(self._policy.signature.outputs)])
        return values

    def preprocess_state(self, state: State) -> State:
        """Cast `state` to the simulator's precision, which the transport may have changed, and remap its ids."""
        if not state.agents.dtype == state.world.dtype == state.squads.dtype == self._dtype:
            state = state._replace(
                **{name: getattr(state, name).astype(self._dtype, order="C") for name in TABLE_NAMES}
            )
        return self._agent_id_map.remap_ids(state) if self._agent_id_map else state

    def _build_policy_input(
        self,
        episode_indices: IntArray,
        observations: ObservationBatch,
        turn_indices: IntArray,
        action_mask: BoolArray | None,
    ) -> tuple[PolicyInput, FloatArray, FloatArray]:
        """Return the `policy_input`, `extended_inputs` and `memory` of `PendingDecisions`."""
        input_builder = self._input_builder
        if self._memory:
            memory = self._memory.read_rows(episode_indices, observations.episode_offsets, observations.agent_ids)
            policy_memory = memory[:, input_builder.memory_size :]
        else:
            memory = policy_memory = np.empty((len(observations.agent_ids), 0), self._dtype)
        extended_inputs = input_builder.append_factors_and_lags(observations, episode_indices, memory)
        policy_input = PolicyInput(
            input_builder.select_inputs(extended_inputs),
            observations.episode_offsets,
            self._member_indices.take(episode_indices),
            self._seeds.take(episode_indices),
            turn_indices,
            observations.agent_ids,
            policy_memory,
            action_mask,
        )
        return policy_input, extended_inputs, memory

    def _store_decisions(self, pending: PendingDecisions, decision: Decision) -> FloatArray:
        """Return the valid outputs ([output, row]) of `decision`, updating the agents' memory and the recording."""
        state, observations, _, _, policy_input, extended_inputs, memory = pending
        assert policy_input is not None
        action_mask = policy_input.action_mask
        if self.nonfinite_tracker.has_nonfinite_reading and not np.isfinite(decision.outputs).all():
            raise TurnlinkError(
                f"a policy of kind {self._policy.kind} returned a non-finite value after a missing or infinite "
                "reading; its `compute_decisions` must accept NaN and infinity in `inputs`"
            )
        if action_mask is not None or self._integer_output_indices or decision.outputs.dtype != self._dtype:
            outputs = apply_action_mask(self._policy.signature, decision.outputs.astype(self._dtype), action_mask)
            outputs[self._integer_output_indices] = np.rint(outputs[self._integer_output_indices])
            decision = decision._replace(outputs=outputs)
        if self._memory:
            self._input_builder.store_lagged_values(extended_inputs, decision.outputs, memory)
            self._memory.write_rows(state.episode, policy_input.episode_offsets, policy_input.agent_ids, memory)
        if self._recorder:
            self._recorder.add_decisions(policy_input, decision, is_team_decision=observations.agent_counts is not None)
        return decision.outputs

    def _evaluate_with_shared_memory(
        self, shared_memory: FloatArray, episode_indices: IntArray, policy_input: PolicyInput
    ) -> Decision:
        """Evaluate the policy with `shared_memory` copied to every row, and update it from each episode's first row."""
        shared_size = shared_memory.shape[1]
        has_rows = np.diff(policy_input.episode_offsets) > 0
        policy_input.memory[:, :shared_size] = policy_input.broadcast_to_rows(shared_memory[episode_indices].T).T
        decision = self._policy.compute_decisions(policy_input)
        first_rows = policy_input.episode_offsets[:-1][has_rows]
        shared_memory[episode_indices[has_rows]] = policy_input.memory[first_rows, :shared_size]
        return decision


def _aggregate_masks_by_row(masks: dict[str, BoolArray], observations: ObservationBatch) -> dict[str, BoolArray]:
    """Reduce per-agent `masks` to per-row masks, which allow a choice if it is allowed for any agent.

    An agent for which the row's choice is masked later gets the nearest allowed choice.
    """
    if observations.agent_counts is None or not len(observations.agent_counts):
        return masks
    first_agents = np.cumsum(observations.agent_counts) - observations.agent_counts
    return {name: np.logical_or.reduceat(mask, first_agents, axis=1) for name, mask in masks.items()}
