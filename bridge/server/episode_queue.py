"""The queue of episodes to run, including those that were lost with a simulator."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ..errors import PeerError
from ..protocol.step_data import (
    Columns,
    EpisodeStarts,
    Float64Array,
    FloatArray,
    IntArray,
    State,
    StepRequest,
    StepResponse,
)
from .retry_policy import EpisodeLoss, LossReason, RetryPolicy

NO_EPISODES: IntArray = np.empty(0, np.int32)

_EMPTY_REQUEST = StepRequest()
# A lost batch is retried in halves, which is cheap after a transient failure. One that is lost again is split into
# this many parts, which isolates a failing episode with few restarts.
_ISOLATION_PART_COUNT = 32


class EpisodeHandler(Protocol):
    """Computes parameters for the episodes of a queue. Episodes are identified by their indices in the queue."""

    parameter_names: tuple[str, ...]
    decide_every: int
    needs_last_state: bool

    def begin_episodes(self, episode_indices: IntArray) -> None:
        """Reset the state of the episodes at `episode_indices`, which are starting or restarting."""

    def compute_parameters(self, state: State) -> FloatArray:
        """Return the values of `parameter_names` for the controlled agents of `state`, indexed [parameter, agent]."""

    def end_episodes(self, episode_indices: IntArray, state: State | None) -> None:
        """Handle the end of the episodes at `episode_indices`. `state` is their final state, or None."""


class EpisodeQueue:
    """Assigns episodes to simulators, answers their turns through `handler`, and collects the outcomes.

    Args:
        seeds: The seed of each episode.
        factors: For each factor, one value per episode.
        handler: Computes the parameters on each turn.
        outcome_count: The number of outcomes that the simulator declares.
        on_episodes_ended: Called with each group of episodes that ends.
        initial_episode_indices: The episodes to queue initially, by default all. `enqueue_episodes` adds others.

    Attributes:
        outcomes: Indexed [outcome, episode].
        retry_batches: Batches of lost episodes. Each runs alone in a process, to isolate the failing episode.
        retried_mask: Which episodes have been lost at least once.
        losses: The failed attempts of each episode that was lost while it ran alone.
        failure_causes: The latest error message of each episode that has crashed or hung.
        has_batch_failure: Whether a crash or hang lost several episodes at once, so that the failing one is unknown.
    """

    def __init__(
        self,
        seeds: IntArray,
        factors: Columns,
        handler: EpisodeHandler,
        outcome_count: int,
        on_episodes_ended: Callable[[IntArray], None] | None = None,
        initial_episode_indices: IntArray | None = None,
    ) -> None:
        self.seeds = seeds
        self.factors = factors
        self.handler = handler
        self._on_episodes_ended = on_episodes_ended
        self.outcomes: Float64Array = np.zeros((outcome_count, len(seeds)))
        self.queued_episodes: IntArray = (
            np.arange(len(seeds), dtype=np.int32) if initial_episode_indices is None else initial_episode_indices
        )
        self.unfinished_count = len(self.queued_episodes)
        self.retry_batches: list[IntArray] = []
        self.retried_mask = np.zeros(len(seeds), bool)
        self.failure_causes: dict[int, str] = {}
        self.has_batch_failure = False
        self.losses: dict[int, list[EpisodeLoss]] = {}

    def enqueue_episodes(self, episode_indices: IntArray) -> None:
        self.queued_episodes = np.concatenate([self.queued_episodes, episode_indices])
        self.unfinished_count += len(episode_indices)

    def has_pending_episodes(self) -> bool:
        """Return whether the coupling should continue. Running episodes resume in its next `run_episodes` call."""
        return self.unfinished_count > 0

    def process_response(self, response: StepResponse, free_capacity: int) -> StepRequest | None:
        """Record `response`, and return the next request, or None if there is no work.

        The request starts at most `free_capacity` new episodes.
        """
        running, ended = response
        handler = self.handler
        if ended is not None:
            self.outcomes[:, ended.episode] = ended.outcomes
            self._finish_episodes(ended.episode, ended.state)
        if running is None:
            parameter_names, values = _EMPTY_REQUEST[:2]
        else:
            parameter_names = handler.parameter_names
            values = handler.compute_parameters(running)
        starts = None
        if free_capacity > 0 and len(self.queued_episodes):
            starts = self._start_episodes(self.queued_episodes[:free_capacity])
            self.queued_episodes = self.queued_episodes[free_capacity:]
        elif running is None:
            return None
        return StepRequest(parameter_names, values, starts, handler.decide_every, handler.needs_last_state)

    def build_retry_request(self, free_capacity: int) -> StepRequest:
        """Return a request that starts up to `free_capacity` episodes of the first retry batch."""
        batch = self.retry_batches.pop(0)
        if len(batch) > free_capacity:
            self.retry_batches.insert(0, batch[free_capacity:])
        starts = self._start_episodes(batch[:free_capacity])
        return StepRequest(
            start=starts, decide_every=self.handler.decide_every, last_state=self.handler.needs_last_state
        )

    def _start_episodes(self, episode_indices: IntArray) -> EpisodeStarts:
        self.handler.begin_episodes(episode_indices)
        factors = {name: values[episode_indices] for name, values in self.factors.items()}
        return EpisodeStarts(episode_indices, self.seeds[episode_indices], factors)

    def _finish_episodes(self, episode_indices: IntArray, state: State | None) -> None:
        self.unfinished_count -= len(episode_indices)
        self.handler.end_episodes(episode_indices, state)
        self.notify_episodes_ended(episode_indices)

    def notify_episodes_ended(self, episode_indices: IntArray) -> None:
        if self._on_episodes_ended:
            self._on_episodes_ended(episode_indices)

    def handle_lost_episodes(self, episode_indices: IntArray, loss: EpisodeLoss, retry_policy: RetryPolicy) -> None:
        """Schedule a retry of `episode_indices`, or abandon an episode if `retry_policy` says so.

        A lost batch is split, and `loss` counts against an episode only if that episode ran alone.
        """
        if loss.reason is LossReason.CLEAN_EXIT:
            self.queued_episodes = np.concatenate([episode_indices, self.queued_episodes])
            return
        part_count = _ISOLATION_PART_COUNT if self.retried_mask[episode_indices].all() else 2
        self.retried_mask[episode_indices] = True
        if loss.reason is not LossReason.DISCONNECTED:
            self.failure_causes |= dict.fromkeys(episode_indices.tolist(), loss.cause)
            self.has_batch_failure |= len(episode_indices) > 1
        if len(episode_indices) > 1:
            self.retry_batches[:0] = np.array_split(episode_indices, min(part_count, len(episode_indices)))
            return
        episode_index = int(episode_indices[0])
        self.losses.setdefault(episode_index, []).append(loss)
        if (abandon_reason := retry_policy.find_abandon_reason(self.losses[episode_index])) is None:
            self.retry_batches.insert(0, episode_indices)
            return
        self.abandon_episode(episode_index, f"{abandon_reason}: {loss.cause}")
        self.failure_causes.pop(episode_index, None)
        self.handler.begin_episodes(episode_indices)  # discards the data of the last attempt
        self._finish_episodes(episode_indices, None)

    def abandon_episode(self, episode_index: int, cause: str) -> None:
        """Raise `PeerError` for an episode that cannot be completed. A subclass may set its outcomes instead."""
        raise PeerError(f"{self.describe_episode(episode_index)} {cause}")

    def describe_episode(self, episode_index: int) -> str:
        factors_text = "".join(f", {name} = {values[episode_index]}" for name, values in self.factors.items())
        return f"the episode with seed {self.seeds[episode_index]}{factors_text}"

    def describe_episodes(self, episode_indices: IntArray) -> str:
        """Return the seed and factors of a single episode, or else the number of episodes."""
        episode_count = len(episode_indices)
        return self.describe_episode(episode_indices[0]) if episode_count == 1 else f"{episode_count} episodes"
