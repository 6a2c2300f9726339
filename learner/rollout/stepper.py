"""Step-level access: episodes that pause at each decision and return to the caller, without threads."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray, State
from ...bridge.server.episode_queue import NO_EPISODES
from ..policies import Constant, Decision, Signature
from ..trajectories.reward_function import RewardFunction, get_agent_ids
from ..trajectories.schedule import Schedule
from ..trajectories.squads import replace_controlled_mask
from .episode_runner import EpisodeRunner
from .policy_assignment import MultiPolicyExecutor, create_executor
from .step_arrays import StepArrays, StepBuilder
from .step_queue import StepQueue


class _FallbackPolicy(Constant):
    """The defaults, which finish abandoned episodes. Unlike `Constant` itself, it is evaluated at every decision."""


class _DeferredTurn(NamedTuple):
    """The merged states of one or more connections, which await the caller's decisions.

    Attributes:
        states: Each state, with the number of its controlled agents, or None if it is the only state.
        apply_decisions: The function that converts the decisions to the values for all of `states`.
        episode_indices: The episode of each deciding row.
        agent_indices: The index of each deciding row on the step's agent axis.
    """

    states: list[tuple[State, int | None]]
    apply_decisions: Callable[[Decision | None], FloatArray]
    episode_indices: IntArray
    agent_indices: IntArray


class Stepper:
    """Runs the episodes of `schedule` concurrently, one decision at a time.

    It is the executor of `EpisodeRunner` with the policy's evaluation left to the caller, so inputs, masks, action
    repeat and the policies of other agents are the same. An episode runs on until one of its agents is due to decide.
    Episodes that share a connection run until that is true for any of them.

    Args:
        runner: The source of the coupling and of the settings. It can run nothing else until all episodes have ended.
        signature: The inputs to compute and the parameters to set.
        schedule: The first episode at each index.
        agent_count: The size of the agent axis. If None, it grows as needed.
        computes_rewards: Whether to evaluate the runner's reward expression, if it has one.

    Raises:
        TurnlinkError: If the simulators cannot run that many episodes at once.
    """

    def __init__(
        self,
        runner: EpisodeRunner,
        signature: Signature,
        schedule: Schedule,
        agent_count: int | None = None,
        computes_rewards: bool = True,
    ) -> None:
        runner.require_idle_coupling()
        coupling = runner.coupling
        coupling.description.validate_factors(schedule.factors)
        episode_count = len(schedule.seeds)
        self._runner = runner
        self._description = description = runner.description
        self._schedule = Schedule(
            np.array(schedule.seeds, np.int32), {name: column.copy() for name, column in schedule.factors.items()}
        )
        expression = runner.reward_expression if computes_rewards else None
        self._reward_function = RewardFunction(description, expression) if expression else None
        self.is_team_reward = self._reward_function is None or self._reward_function.is_team_reward
        """Whether all agents of an episode receive the same reward."""
        self._executor = executor = create_executor(
            _FallbackPolicy(signature),
            coupling.description,
            self._schedule,
            runner.decide_every,
            None,
            runner.max_turns,
            runner.assignment,
            needs_every_turn=expression is not None,
        )
        executor.needs_last_state = True
        self._main_executor = executor.main_executor if isinstance(executor, MultiPolicyExecutor) else executor
        repeats_actions = self._main_executor.repeats_actions
        # Without `holds`, each agent has its own countdown, so the episodes of a connection would not decide together.
        shares_connections = description.holds or not repeats_actions
        validate_capacity(runner, episode_count, shares_connections)
        self._can_merge_states = episode_count > 1 and not repeats_actions and not runner.assignment
        self._has_controlled_column = "controlled" in description.columns
        self._is_team_decision = False
        self._is_draining = False
        self._builder = StepBuilder(signature, description, episode_count, agent_count)
        self._unprepared_states: list[tuple[State, int | None]] = []
        self._deferred_turns: list[_DeferredTurn] = []
        self.queue = StepQueue(
            runner, self._schedule, executor, shares_connections, self._receive_state, self._receive_end
        )
        self.queue.enqueue_episodes(np.arange(episode_count, dtype=np.int32))

    @property
    def agent_counts(self) -> IntArray:
        """The number of distinct agents that have decided so far in each episode."""
        return self._builder.agent_counts

    def advance_episodes(self, values: FloatArray | None = None) -> StepArrays:
        """Apply `values`, and run every episode to its next decision or its end.

        Args:
            values: Valid parameter values, indexed [episode, agent, output]. Only those of the previous step's active
                agents are read. The first call, which starts the episodes, takes None.
        """
        queue = self.queue
        for turn in self._deferred_turns:
            assert values is not None
            outputs = values[turn.episode_indices, turn.agent_indices].T.astype(self._builder.dtype, order="C")
            self._answer_turn(turn, Decision(outputs))
        self._deferred_turns = []
        self._builder.begin_step()
        coupling = self._runner.coupling
        coupling.is_stepping = True
        coupling.run_episodes(queue)
        coupling.is_stepping = queue.active_count > 0
        if self._deferred_turns:
            self._deferred_turns = [turn for turn in self._deferred_turns if queue.is_deferred(turn.states[0][0])]
        if states := [entry for entry in self._unprepared_states if queue.is_deferred(entry[0])]:
            self._prepare_turn(State.concatenate_states([state for state, _ in states]), states)
        self._unprepared_states = []
        return self._builder.step

    def restart_episodes(self, episode_indices: IntArray, schedule: Schedule) -> None:
        """Replace the ended episodes at `episode_indices` with those of `schedule`, which start in the next step."""
        self._schedule.seeds[episode_indices] = schedule.seeds
        for name, column in self._schedule.factors.items():
            column[episode_indices] = schedule.factors[name]
        self._executor.reload_schedule(self._schedule)
        self._builder.clear_episodes(episode_indices)
        if self._reward_function:
            self._reward_function.clear_episodes(episode_indices)
        self.queue.enqueue_episodes(episode_indices)

    def collect_outcomes(self, episode_indices: NDArray[np.integer]) -> tuple[dict[str, Float64Array], BoolArray]:
        """Return the outcomes of ended episodes, as `EpisodeRunner.collect_outcomes`, and which were truncated."""
        outcomes = self._runner.collect_outcomes(self.queue, episode_indices)
        return outcomes, outcomes.get("truncated", np.zeros(len(episode_indices))) == 1

    def drain_episodes(self) -> None:
        """Finish the running episodes with default values, because the protocol cannot cancel an episode."""
        queue = self.queue
        self._is_draining = queue.ignores_losses = True
        queue.active_count -= len(queue.queued_episodes)
        queue.queued_episodes = NO_EPISODES
        defaults = self._builder.signature.defaults
        self.advance_episodes(np.broadcast_to(defaults, (*self._builder.step.active.shape, len(defaults))))

    def _answer_turn(self, turn: _DeferredTurn, decision: Decision) -> None:
        values = turn.apply_decisions(decision)
        offset = 0
        for state, controlled_count in turn.states:
            end = values.shape[1] if controlled_count is None else offset + controlled_count
            self.queue.answer_state(state, values[:, offset:end])
            offset = end

    def _receive_state(self, state: State) -> FloatArray | None:
        """Return the values for `state` if no agent is due to decide, and otherwise keep it for the caller."""
        if self._is_draining:
            return self._executor.compute_parameters(state)
        if self._can_merge_states:
            controlled_count = state.agents.shape[1]
            if self._has_controlled_column:
                controlled_count = int(np.count_nonzero(state.get_column(self._description, "controlled")))
            if controlled_count:
                self._unprepared_states.append((state, controlled_count))
                return None
        return self._prepare_turn(state, [(state, None)])

    def _prepare_turn(self, state: State, source_states: list[tuple[State, int | None]]) -> FloatArray | None:
        """Add `state`, the concatenation of `source_states`, to the step. Return as `_receive_state` does."""
        pending, apply_decisions = self._executor.prepare_turn(state)
        if pending.observations.agent_counts is not None:
            self._is_team_decision = self.is_team_reward = True
        self._add_rewards(pending.state)
        policy_input = pending.policy_input
        if policy_input is None or not policy_input.row_count:
            return apply_decisions(self._main_executor.evaluate_policy(pending))
        row_indices = self._builder.add_observations(state.episode, policy_input, is_final=False)
        self._deferred_turns.append(_DeferredTurn(source_states, apply_decisions, *row_indices))
        return None

    def _receive_end(self, episode_indices: IntArray, state: State | None) -> None:
        self._builder.step.ended[episode_indices] = True
        if self._is_draining:
            return
        if state is None:
            self._builder.repeat_observations(episode_indices)
            return
        if isinstance(self._executor, MultiPolicyExecutor):
            state = self._executor.select_main_state(state)
        state = self._main_executor.preprocess_state(state)
        self._add_rewards(state)
        description = self._description
        if description.columns.get("controlled", (0,))[0] == 2 and not self._is_team_decision:
            # A simulator may mark no agent as controlled in a final state, but bootstrapping needs their observations.
            agent_ids = get_agent_ids(description, state)
            has_decided = self._builder.compute_decided_mask(state.broadcast_to_agents(state.episode), agent_ids)
            state = replace_controlled_mask(description, state, has_decided)
        self._builder.add_observations(state.episode, self._main_executor.compute_final_inputs(state), is_final=True)

    def _add_rewards(self, state: State) -> None:
        if self._reward_function is None:
            return
        if self.is_team_reward:
            self._builder.add_team_rewards(state.episode, self._reward_function.compute_team_rewards(state))
        else:
            agent_ids = get_agent_ids(self._description, state) if "id" in self._description.columns else None
            self._builder.add_agent_rewards(state, agent_ids, self._reward_function.compute_agent_rewards(state))


def validate_capacity(runner: EpisodeRunner, episode_count: int, shares_connections: bool) -> None:
    """Raise TurnlinkError if the simulators of `runner` are known to be too few to step `episode_count` episodes."""
    if episode_count == 1 or (simulators := runner.coupling.get_capacity()) is None:
        return
    simulator_count, capacity = simulators
    # A batch simulator starts no episode while less than a quarter of its capacity is free.
    max_episode_count = simulator_count * (3 * capacity // 4 + 1 if shares_connections else 1)
    if episode_count > max_episode_count:
        raise TurnlinkError(
            f"num_envs is {episode_count}, but {simulator_count} process(es) of {runner.description.name} can step at "
            f"most {max_episode_count} episode(s) at once; reduce num_envs or increase `simulator.workers`"
        )
