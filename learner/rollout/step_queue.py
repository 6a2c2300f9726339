"""An episode queue that defers its answers to the simulators, so that its caller can make the decisions."""

from collections.abc import Callable

from ...bridge.protocol.step_data import FloatArray, IntArray, State, StepRequest, StepResponse
from ...bridge.server.retry_policy import EpisodeLoss, LossReason, RetryPolicy
from ..trajectories.checkpoint import NamedArrays
from ..trajectories.schedule import Schedule
from .checkpointed_queue import CheckpointedEpisodeQueue
from .episode_runner import EpisodeRunner
from .policy_assignment import MultiPolicyExecutor
from .policy_executor import PolicyExecutor


class StepQueue(CheckpointedEpisodeQueue):
    """A queue whose `run_episodes` returns once every running episode has a deferred state.

    An index of `schedule` may be started again after its episode has ended. A lost episode is never requeued, because
    the caller has already seen its first turns.

    Args:
        runner: The source of the coupling and of the failure settings.
        schedule: The seed and factor values of the current episode at each index.
        executor: The executor that is told when episodes begin and end.
        shares_connections: Whether a connection may run several episodes at once.
        on_state: Called with each new running state. It returns the parameter values, or None to defer the answer.
        on_end: Called with the indices of episodes that have ended, and their final state if there is one.

    Attributes:
        retry_losses: If not None, the list to which a loss is appended. Unless the coupling's retry policy then
            abandons the episode, it ends without outcomes and `needs_retry` is set.
        ignores_losses: Whether a lost episode ends without outcomes and without an error.
    """

    def __init__(
        self,
        runner: EpisodeRunner,
        schedule: Schedule,
        executor: PolicyExecutor | MultiPolicyExecutor,
        shares_connections: bool,
        on_state: Callable[[State], FloatArray | None],
        on_end: Callable[[IntArray, State | None], None],
    ) -> None:
        description = runner.coupling.description
        super().__init__(description, schedule, executor, None, None, runner.failure_handler, runner.on_progress)
        self.unfinished_count = len(schedule.seeds)  # constant, so that each simulator's quota of episodes is too
        self.retry_losses: list[EpisodeLoss] | None = None
        self.needs_retry = False
        self.ignores_losses = False
        self.active_count = 0
        """The number of episodes that are queued or running."""
        self._decide_every = runner.decide_every
        self._shares_connections = shares_connections
        self._on_state = on_state
        self._on_end = on_end
        # Both are keyed by `id(state)`, which is unique while the state is referenced.
        self._deferred_states: dict[int, State] = {}
        self._answers: dict[int, tuple[State, FloatArray]] = {}
        self._deferred_count = 0

    def enqueue_episodes(self, episode_indices: IntArray) -> None:
        super().enqueue_episodes(episode_indices)
        self.unfinished_count = len(self.seeds)
        self.active_count += len(episode_indices)
        self.failed_mask[episode_indices] = False

    def has_pending_episodes(self) -> bool:
        return self.active_count > self._deferred_count

    def is_deferred(self, state: State) -> bool:
        """Return whether `state` awaits `answer_state`. It does not if its episodes have been lost."""
        return id(state) in self._deferred_states

    def answer_state(self, state: State, values: FloatArray) -> None:
        """Set the parameter `values` that the next `run_episodes` call sends for the deferred `state`."""
        self._answers[id(state)] = self._deferred_states.pop(id(state)), values
        self._deferred_count -= len(state.episode)

    def process_response(self, response: StepResponse, free_capacity: int) -> StepRequest | None:
        running, ended = response
        if ended is not None:
            self.outcomes[:, ended.episode] = ended.outcomes
            self._finish_episodes(ended.episode, ended.state)
        if running is None:
            return super().process_response(
                StepResponse(), free_capacity if self._shares_connections else min(free_capacity, 1)
            )
        if answer := self._answers.pop(id(running), None):
            values = answer[1]
        elif id(running) in self._deferred_states:
            return None
        elif (immediate_values := self._on_state(running)) is not None:
            values = immediate_values
        else:
            self._deferred_states[id(running)] = running
            self._deferred_count += len(running.episode)
            return None
        starts = None
        # An episode that joins others starts just before their next decision, so that all decide on the same turns.
        if free_capacity > 0 and self._shares_connections and len(self.queued_episodes):  # noqa: SIM102
            if self.turn_counts[running.episode[0]] % self._decide_every == 0:
                starts = self._start_episodes(self.queued_episodes[:free_capacity])
                self.queued_episodes = self.queued_episodes[free_capacity:]
        handler = self.handler
        return StepRequest(handler.parameter_names, values, starts, handler.decide_every, handler.needs_last_state)

    def _finish_episodes(self, episode_indices: IntArray, state: State | None) -> None:
        self.active_count -= len(episode_indices)
        self._on_end(episode_indices, state)
        self.handler.end_episodes(episode_indices, None)

    def handle_lost_episodes(self, episode_indices: IntArray, loss: EpisodeLoss, retry_policy: RetryPolicy) -> None:
        if loss.reason is LossReason.CLEAN_EXIT:  # the episodes had not begun
            super().handle_lost_episodes(episode_indices, loss, retry_policy)
            return
        for key, state in list(self._deferred_states.items()):
            if state.episode[0] in episode_indices:
                self._deferred_count -= len(self._deferred_states.pop(key).episode)
        abandon_reason: str | None = "was lost"
        if self.retry_losses is not None:
            self.retry_losses.append(loss)
            abandon_reason = retry_policy.find_abandon_reason(self.retry_losses)
        self.needs_retry = abandon_reason is None
        if abandon_reason and not self.ignores_losses:
            for episode_index in episode_indices.tolist():
                self.abandon_episode(episode_index, f"{abandon_reason}: {loss.cause}")
        self._finish_episodes(episode_indices, None)

    def export_results(self) -> NamedArrays:
        """Return the outcomes and flags of all episodes, by their keys in the checkpoint format."""
        return self._get_checkpoint_columns()

    def restore_results(self, episode_indices: IntArray, entry: NamedArrays) -> None:
        """Set the outcomes and flags of `episode_indices` from `entry`, which includes those of `export_results`."""
        self._restore_episodes(episode_indices, entry)
