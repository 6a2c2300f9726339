"""Assignment of fixed policies to groups of agents, while the other agents use the main policy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.action_masks import apply_action_masks, read_action_masks
from ...bridge.protocol.description import TABLE_NAMES, Description
from ...bridge.protocol.step_data import FloatArray, IntArray, State
from ..policies import Constant, Decision, Policy
from ..policies.delegation import scatter_rows
from ..trajectories.recorder import TrajectoryRecorder
from ..trajectories.schedule import Schedule
from .agent_groups import AgentGroup, compute_label_mask
from .context_inputs import DefaultValueTable
from .policy_executor import PendingDecisions, PolicyExecutor, PreparedTurn


class GroupPolicy(NamedTuple):
    """An agent group and its policy, which applies regardless of the squads that it was trained for."""

    group: AgentGroup
    policy: Policy


PolicyAssignment = tuple[GroupPolicy, ...]
"""An agent uses the policy of the first group that contains it, or the main policy if there is none."""


def add_controlled_column(description: Description) -> Description:
    """Return `description` with a `controlled` column, through which each executor is given its own agents."""
    if "controlled" in description.columns:
        return description
    return replace(description, agents=description.agents | {"controlled": "uint8"})


class MultiPolicyExecutor:
    """An episode handler that partitions the controlled agents among several `PolicyExecutor`s.

    Each executor receives a state in which only its own agents are controlled. A step request must have the same
    parameters for all agents, so an agent gets its default value for a parameter that its policy does not set.
    """

    def __init__(
        self,
        main_executor: PolicyExecutor,
        group_executors: Sequence[tuple[AgentGroup, PolicyExecutor]],
        simulator_description: Description,
        schedule: Schedule,
    ) -> None:
        self._description = description = add_controlled_column(simulator_description)
        self._adds_controlled_column = description is not simulator_description
        self._groups = [(group.parse_labels(description), group.is_negated) for group, _ in group_executors]
        for column in {column for labels, _ in self._groups for column, _ in labels}:
            if description.columns["controlled"][0] < max(description.columns.get(column, (1,))[0], 1):
                raise TurnlinkError(
                    f"cannot assign policies by {column}: the `controlled` column of {description.name} cannot "
                    f"vary by {column}; declare it in `agents`"
                )
        self._executors = [*(executor for _, executor in group_executors), main_executor]
        self.parameter_names = tuple(
            dict.fromkeys(name for executor in reversed(self._executors) for name in executor.parameter_names)
        )
        self._parameter_indices = [
            np.array(list(map(self.parameter_names.index, executor.parameter_names)), np.int32)
            for executor in self._executors
        ]
        self._default_table = self._build_default_table(schedule)
        self.main_executor = main_executor
        self.decide_every = main_executor.decide_every
        self.needs_last_state = main_executor.needs_last_state
        self.turn_counts = main_executor.turn_counts
        self.control_flags = main_executor.control_flags
        self.nonfinite_tracker = main_executor.nonfinite_tracker

    def _build_default_table(self, schedule: Schedule) -> DefaultValueTable | None:
        if not self.parameter_names:
            return None
        return DefaultValueTable(self._description, schedule.factors, self.parameter_names)

    def reload_schedule(self, schedule: Schedule) -> None:
        self._default_table = self._build_default_table(schedule)
        for executor in self._executors:
            executor.reload_schedule(schedule)

    def begin_episodes(self, episode_indices: IntArray) -> None:
        for executor in self._executors:
            executor.begin_episodes(episode_indices)

    def end_episodes(self, episode_indices: IntArray, state: State | None) -> None:
        *group_executors, main_executor = self._executors
        if state is not None:
            state = self.select_main_state(state)
        main_executor.end_episodes(episode_indices, state)
        for executor in group_executors:
            executor.end_episodes(episode_indices, None)

    def select_main_state(self, state: State) -> State:
        """Return `state` with only the agents of the main policy controlled."""
        return self._partition_state(self._append_controlled_column(state))[-1][0]

    def compute_parameters(self, state: State) -> FloatArray:
        """Return the merged values of all executors, indexed [parameter, controlled agent]."""
        pending, apply_decisions = self.prepare_turn(state)
        return apply_decisions(self.main_executor.evaluate_policy(pending))

    def prepare_turn(self, state: State) -> PreparedTurn:
        """As `PolicyExecutor.prepare_turn`, for the agents of the main policy."""
        state = self._append_controlled_column(state)
        partitions = self._partition_state(state)
        pending = self.main_executor.prepare_decisions(partitions[-1][0])
        return pending, partial(self._merge_values, state, partitions, pending)

    def _merge_values(
        self,
        state: State,
        partitions: list[tuple[State, IntArray]],
        pending: PendingDecisions,
        decision: Decision | None,
    ) -> FloatArray:
        """Apply the main policy's `decision`, evaluate the other policies, and merge their values."""
        description = self._description
        controlled_count = sum(len(agent_indices) for _, agent_indices in partitions)
        values = np.empty((len(self.parameter_names), controlled_count), description.precision)
        if self._default_table and min(map(len, self._parameter_indices)) < len(values):
            values[:] = self._default_table(state).compress(state.get_controlled_mask(description), axis=1)
        for executor, parameter_indices, (executor_state, agent_indices) in zip(
            self._executors, self._parameter_indices, partitions, strict=True
        ):
            executor_values = (
                executor.apply_decisions(pending, decision)
                if executor is self.main_executor
                else executor.compute_parameters(executor_state)
            )
            scatter_rows(np.ascontiguousarray(executor_values, values.dtype), parameter_indices, agent_indices, values)
        if description.masks:
            apply_action_masks(description, read_action_masks(description, state), self.parameter_names, values)
        return values

    def _append_controlled_column(self, state: State) -> State:
        if not self._adds_controlled_column:
            return state
        return state._replace(agents=np.pad(state.agents, ((0, 1), (0, 0)), constant_values=1))

    def _partition_state(self, state: State) -> list[tuple[State, IntArray]]:
        """Return, for each executor, its state and the indices of its agents among all controlled agents."""
        description = self._description
        lookup_state = state
        table_index, column_index = description.columns["controlled"]
        if table_index == 1:  # `controlled` is a squad column, so one lookup per squad is enough
            lookup_state = state._replace(agent_count=np.ones(len(state.agent_count), np.int32))
        is_controlled = lookup_state.get_controlled_mask(description)
        executor_indices = np.where(is_controlled, np.int16(len(self._groups)), np.int16(-1))
        for executor_index, (labels, is_negated) in reversed(list(enumerate(self._groups))):
            label_masks = (compute_label_mask(description, lookup_state, *label) for label in labels)
            is_member = reduce(np.logical_or, label_masks) != is_negated
            executor_indices[is_controlled & is_member] = executor_index
        agent_executor_indices = (
            executor_indices[is_controlled].repeat(state.agent_count[is_controlled])
            if table_index == 1
            else executor_indices[is_controlled]
        )
        partitions = []
        for executor_index in range(len(self._executors)):
            columns = getattr(state, TABLE_NAMES[table_index]).copy()
            columns[column_index] = executor_indices == executor_index
            agent_indices = (agent_executor_indices == executor_index).nonzero()[0].astype(np.int32)
            partitions.append((state._replace(**{TABLE_NAMES[table_index]: columns}), agent_indices))
        return partitions


def create_executor(
    policy: Policy,
    description: Description,
    schedule: Schedule,
    decide_every: int,
    recorder: TrajectoryRecorder | None,
    max_turns: int,
    assignment: PolicyAssignment,
    needs_every_turn: bool = False,
) -> PolicyExecutor | MultiPolicyExecutor:
    """Create the episode handler that runs `policy` and the policies of `assignment`.

    An assigned policy uses the `decide_every` of its signature if it has one, and otherwise `decide_every`.
    With `needs_every_turn`, a simulator that declares `holds` sends every state even if `recorder` does not need it.
    """
    records_every_turn = recorder is not None and (recorder.records_states or recorder.reward_function is not None)
    decision_intervals = [group_policy.signature.decide_every or decide_every for _, group_policy in assignment]
    can_hold_indefinitely = description.holds and not description.births and not description.masks
    policies = (policy, *(group_policy for _, group_policy in assignment))
    if can_hold_indefinitely and not recorder and all(type(candidate) is Constant for candidate in policies):
        # Constant policies need only one decision per episode.
        decide_every = max_turns
        decision_intervals = [max_turns] * len(assignment)
    stride = 1 if records_every_turn or needs_every_turn else math.gcd(decide_every, *decision_intervals)
    executor_description = add_controlled_column(description) if assignment else description
    executor_factory = partial(
        PolicyExecutor, description=executor_description, max_turns=max_turns, turns_per_message=stride
    )
    main_executor = executor_factory(policy, schedule=schedule, decide_every=decide_every, recorder=recorder)
    if not assignment:
        return main_executor
    single_member_schedule = schedule._replace(member_indices=None)
    group_executors = []
    for index, (group, group_policy) in enumerate(assignment):
        executor = executor_factory(
            group_policy.copy_with_training_metadata(decision_intervals[index], None),
            schedule=single_member_schedule,
            decide_every=decision_intervals[index],
            assignment_index=index + 1,
        )
        group_executors.append((group, executor))
    return MultiPolicyExecutor(main_executor, group_executors, description, schedule)
