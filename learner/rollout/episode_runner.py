"""Execution of a schedule of episodes with a policy, over any coupling."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import BoolArray, Float64Array
from ...bridge.server.coupling import Coupling
from ..policies import Policy
from ..trajectories.checkpoint import Checkpoint
from ..trajectories.recorder import RecordingMode, TrajectoryRecorder
from ..trajectories.reward_function import RewardFunction
from ..trajectories.schedule import Schedule
from ..trajectories.turns import StateFrames, Turns
from .checkpointed_queue import CheckpointedEpisodeQueue
from .failure_handler import FailureHandler
from .nonfinite_readings import NonfiniteColumn, find_nonfinite_columns
from .policy_assignment import PolicyAssignment, add_controlled_column, create_executor
from .policy_executor import MAX_TURNS

_NONDETERMINISTIC_FAILURE_MESSAGE = (
    "crashed or hung, and cannot be retried because this simulator is not deterministic given its seeds"
)


class RolloutResult(NamedTuple):
    """The result of running a schedule of episodes.

    Attributes:
        outcomes: The value of each outcome per episode, by name.
        turns: The table of recorded decisions, or None if recording was disabled.
        frames: The recorded states, or None if the recording mode excludes them.
    """

    outcomes: dict[str, Float64Array]
    turns: Turns | None = None
    frames: StateFrames | None = None


class PendingBatch[ResultT](NamedTuple):
    """Episodes that were submitted, and may already be running.

    Attributes:
        wait_for_result: Blocks until the episodes have ended. Every call returns the same result.
    """

    wait_for_result: Callable[[], ResultT]


@dataclass
class EpisodeRunner:
    """Runs episodes over a coupling, with checkpointing, recording and failure handling.

    Attributes:
        coupling: The connection to the simulator.
        decide_every: The number of turns between an agent's decisions.
        max_turns: The turn count after which an unfinished episode is an error.
        on_progress: Called with the number of newly finished episodes, and whether they came from `checkpoint`.
        checkpoint: The log to which finished episodes are saved, and from which they are restored.
        assignment: The agent groups that use a fixed policy instead of the policy being run.
        failure_handler: The handler of episodes that crash, hang or lack an outcome.
        reward: The study's reward expression, which overrides the simulator's reward column.
        has_controlled_agent: Whether any episode so far has had a controlled agent.
        observed_control_flags: The distinct control flags of finished episodes, for `decode_controlled_squads`.
        nonfinite_columns: The columns with a missing or infinite reading in any episode passed to `collect_outcomes`.
    """

    coupling: Coupling
    decide_every: int = 1
    max_turns: int = MAX_TURNS
    on_progress: Callable[[int, bool], None] = lambda episode_count, is_restored: None
    checkpoint: Checkpoint | None = None
    assignment: PolicyAssignment = ()
    failure_handler: FailureHandler = field(default_factory=FailureHandler)
    reward: str | None = None
    has_controlled_agent: bool = False
    observed_control_flags: set[int] = field(default_factory=set)
    nonfinite_columns: set[NonfiniteColumn] = field(default_factory=set)

    @property
    def description(self) -> Description:
        """The description of recorded states. With an `assignment`, it always has a `controlled` column."""
        return add_controlled_column(self.coupling.description) if self.assignment else self.coupling.description

    def copy_with_assignment(self, assignment: PolicyAssignment) -> EpisodeRunner:
        """Return a runner with `assignment` and the same coupling, checkpoint and failure handler."""
        return replace(self, assignment=assignment, has_controlled_agent=False, observed_control_flags=set())

    @property
    def reward_expression(self) -> str | None:
        """The expression of the recorded reward, or None if there is no reward."""
        column = self.coupling.description.reward
        return self.reward or (f"`{column}`" if column else None)

    def run_episodes(
        self, policy: Policy, schedule: Schedule, recording_mode: RecordingMode | Literal[False] = False
    ) -> RolloutResult:
        """Run all episodes of `schedule` to completion.

        Args:
            policy: The policy of all controlled agents that `assignment` does not cover.
            schedule: The seed, factor values and population member of each episode.
            recording_mode: The data to record, or False to return only the outcomes.

        Returns:
            The results, in the order of `schedule`.
        """
        recorder = self._create_recorder(policy, schedule, recording_mode)
        queue = self.create_queue(policy, schedule, recorder)
        self.run_next_episodes(queue, len(schedule.seeds), policy, recording_mode)
        return self._collect_result(queue, recorder)

    def submit_episodes(
        self, policy: Policy, schedule: Schedule, recording_mode: RecordingMode | Literal[False] = False
    ) -> PendingBatch[RolloutResult]:
        """Start the episodes that `run_episodes` would run, and return without waiting for them.

        `policy` may be called from another thread until the result is awaited, and must not change meanwhile. The
        runner's flags and counts are updated only by that wait, so they do not depend on timing.
        """
        recorder = self._create_recorder(policy, schedule, recording_mode)
        queue = self.create_queue(policy, schedule, recorder)
        self._enqueue_next_episodes(queue, len(schedule.seeds), policy, recording_mode)
        self.start_queue(queue, policy, recording_mode)

        def wait_for_result() -> RolloutResult:
            self._wait_for_queue(queue, policy, recording_mode)
            return self._collect_result(queue, recorder)

        return PendingBatch(cache(wait_for_result))

    def start_queue(
        self, queue: CheckpointedEpisodeQueue, policy: Policy, recording_mode: RecordingMode | Literal[False]
    ) -> None:
        """Let `queue.queued_episodes` start, without blocking. `finish_queue` follows, with the same arguments."""
        self.coupling.submit_episodes(queue)

    def finish_queue(
        self, queue: CheckpointedEpisodeQueue, policy: Policy, recording_mode: RecordingMode | Literal[False]
    ) -> None:
        """Block while `queue` has pending episodes, starting them unless `start_queue` has.

        Only these two methods run episodes, so a subclass can override them to run `policy` elsewhere.
        """
        self.coupling.run_episodes(queue)
        if queue.failure_causes:
            self._resolve_failures(queue)

    def _create_recorder(
        self, policy: Policy, schedule: Schedule, recording_mode: RecordingMode | Literal[False]
    ) -> TrajectoryRecorder | None:
        if not recording_mode:
            return None
        description = self.description
        reward_function = RewardFunction(description, self.reward_expression) if self.reward_expression else None
        return TrajectoryRecorder(description, policy.signature, len(schedule.seeds), recording_mode, reward_function)

    def _collect_result(self, queue: CheckpointedEpisodeQueue, recorder: TrajectoryRecorder | None) -> RolloutResult:
        outcomes = self.collect_outcomes(queue, np.arange(len(queue.seeds)))
        if recorder is None:
            return RolloutResult(outcomes)
        return RolloutResult(outcomes, recorder.get_turns(), recorder.get_frames() if recorder.records_states else None)

    def create_queue(
        self, policy: Policy, schedule: Schedule, recorder: TrajectoryRecorder | None = None
    ) -> CheckpointedEpisodeQueue:
        """Create a queue for `schedule`, whose episodes `run_next_episodes` then runs in consecutive groups."""
        description = self.coupling.description
        episode_count = len(schedule.seeds)
        description.validate_factors(schedule.factors)
        member_indices = (
            np.zeros(episode_count, np.int32)
            if schedule.member_indices is None
            else np.array(schedule.member_indices, np.int32)
        )
        is_in_range = 0 <= member_indices.min(initial=0) <= member_indices.max(initial=0) < len(policy)
        if len(member_indices) != episode_count or not is_in_range:
            raise ValueError(
                f"member_indices must contain {episode_count} indices from 0 to {len(policy) - 1}, got {member_indices}"
            )
        schedule = Schedule(np.array(schedule.seeds, np.int32), schedule.factors, member_indices)
        executor = create_executor(
            policy, description, schedule, self.decide_every, recorder, self.max_turns, self.assignment
        )
        executor.needs_last_state |= bool(recorder and recorder.reward_function)
        return CheckpointedEpisodeQueue(
            description, schedule, executor, recorder, self.checkpoint, self.failure_handler, self.on_progress
        )

    def run_next_episodes(
        self,
        queue: CheckpointedEpisodeQueue,
        episode_count: int,
        policy: Policy,
        recording_mode: RecordingMode | Literal[False] = False,
    ) -> None:
        """Run or restore the next `episode_count` episodes of `queue`.

        `policy` and `recording_mode` only determine the checkpoint key, and must describe how these episodes are run.
        """
        self._enqueue_next_episodes(queue, episode_count, policy, recording_mode)
        self._wait_for_queue(queue, policy, recording_mode)

    def _enqueue_next_episodes(
        self,
        queue: CheckpointedEpisodeQueue,
        episode_count: int,
        policy: Policy,
        recording_mode: RecordingMode | Literal[False],
    ) -> None:
        self.require_idle_coupling()
        settings_key = self.build_settings_key(recording_mode and (recording_mode, self.reward_expression))
        with self.coupling.pause_submissions():  # submitted queues share the checkpoint and `on_progress`
            queue.restore_or_enqueue_episodes(episode_count, policy, settings_key)

    def _wait_for_queue(
        self, queue: CheckpointedEpisodeQueue, policy: Policy, recording_mode: RecordingMode | Literal[False]
    ) -> None:
        try:
            with self.coupling.pause_submissions():
                self.finish_queue(queue, policy, recording_mode)
                queue.save_checkpoint()
                self.add_control_flags(queue.control_flags, queue.finished_mask)
        except BaseException:
            self.coupling.cancel_submissions()
            queue.save_checkpoint()
            raise

    def require_idle_coupling(self) -> None:
        """Raise TurnlinkError if the simulator is waiting for the decisions of a `Stepper`."""
        if self.coupling.is_stepping:
            raise TurnlinkError(
                "cannot start episodes while a `SteppedEpisode` is running; leave its `with` block first"
            )

    def build_settings_key(self, recording_key: object) -> str:
        """Return the part of a checkpoint key that identifies this runner's settings and what is recorded."""
        assignment_key = [
            (group, group_policy.signature, group_policy.compute_fingerprint())
            for group, group_policy in self.assignment
        ]
        fallback_outcomes = self.failure_handler.fallback_outcomes
        return repr((recording_key, self.decide_every, assignment_key, fallback_outcomes, self.max_turns))

    def add_control_flags(self, control_flags: NDArray[np.int64], finished_mask: BoolArray) -> None:
        """Update `has_controlled_agent` and `observed_control_flags` from the `control_flags` of some episodes."""
        self.has_controlled_agent |= bool(control_flags.any())
        self.observed_control_flags.update(np.unique(control_flags[finished_mask]).tolist())

    def _resolve_failures(self, queue: CheckpointedEpisodeQueue) -> None:
        """Accept the retried episodes if the simulator is deterministic, and otherwise abandon them."""
        # The determinism probe needs an idle simulator, so finish every running episode first.
        if queue.unfinished_count:
            turn_limits = queue.turn_limits
            queue.turn_limits = None
            self.coupling.run_episodes(queue)
            queue.turn_limits = turn_limits
        retried_schedule = queue.schedule.select_rows(np.array(sorted(queue.failure_causes), int))
        if queue.failure_causes and not self.failure_handler.is_retry_reproducible(
            self.coupling, retried_schedule, self.max_turns
        ):
            for episode, cause in sorted(queue.failure_causes.items()):
                queue.abandon_episode(episode, f"{_NONDETERMINISTIC_FAILURE_MESSAGE}: {cause}")
        queue.failure_causes.clear()

    def collect_outcomes(self, queue: CheckpointedEpisodeQueue, episode_indices: Any) -> dict[str, Float64Array]:
        """Return the outcomes of the finished `episode_indices`, including fallback values and derived outcomes.

        This adds to the failure handler's retry and failure counts, so call it once per episode.
        """
        outcomes = dict(zip(self.coupling.description.outcomes, queue.outcomes[:, episode_indices], strict=True))
        self.nonfinite_columns |= find_nonfinite_columns(self.description, queue.nonfinite_flags[:, episode_indices])
        is_failed = queue.failed_mask[episode_indices]
        for name in self.failure_handler.required_outcomes:
            if (is_missing := np.isnan(outcomes[name])).any():
                outcomes[name][is_missing] = self.failure_handler.get_fallback_value(
                    name, queue.describe_episode(episode_indices[is_missing.argmax()])
                )
                is_failed |= is_missing
        self.failure_handler.retried_count += int(queue.retried_mask[episode_indices].sum())
        self.failure_handler.failed_count += int(is_failed.sum())
        return outcomes | self.failure_handler.compute_derived_outcomes(
            outcomes, lambda row: queue.describe_episode(episode_indices[row])
        )
