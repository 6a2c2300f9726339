"""An episode queue that saves finished episodes to a checkpoint and restores those of an earlier run."""

import hashlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import PeerError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import IntArray
from ...bridge.server.episode_queue import NO_EPISODES, EpisodeQueue
from ..policies import Policy
from ..trajectories.checkpoint import Checkpoint
from ..trajectories.recorder import TrajectoryRecorder
from ..trajectories.schedule import Schedule, is_test_seed
from .failure_handler import FailureHandler
from .policy_assignment import MultiPolicyExecutor
from .policy_executor import PolicyExecutor

MAX_CHECKPOINT_BYTES_PER_SECOND = 2_000_000
"""Episodes that produce recorded data faster than this are not saved, and are run again on resuming."""


class CheckpointedEpisodeQueue(EpisodeQueue):
    """An episode queue with checkpointing and failure handling.

    It starts empty, and `restore_or_enqueue_episodes` adds the episodes of `schedule` in order. `on_progress` is as in
    `EpisodeRunner`.

    Attributes:
        turn_counts: The number of turns that each episode has run.
        control_flags: Each episode's bit flags, as defined in `trajectories.squads`.
        nonfinite_flags: The flags of `NonfiniteReadingTracker`, indexed [column, episode].
        finished_mask: Whether each episode has ended or was restored.
        failed_mask: Whether each episode was abandoned and given the fallback outcomes.
        turn_limits: If not None, the turn count of each episode above which it is no longer considered pending.
    """

    def __init__(
        self,
        description: Description,
        schedule: Schedule,
        executor: PolicyExecutor | MultiPolicyExecutor,
        recorder: TrajectoryRecorder | None,
        checkpoint: Checkpoint | None,
        failure_handler: FailureHandler,
        on_progress: Callable[[int, bool], None],
    ) -> None:
        super().__init__(
            schedule.seeds, schedule.factors, executor, len(description.outcomes), initial_episode_indices=NO_EPISODES
        )
        self.schedule = schedule
        self.turn_counts = executor.turn_counts
        self.control_flags = executor.control_flags
        self.nonfinite_flags = executor.nonfinite_tracker.flags
        self.finished_mask = np.zeros(len(schedule.seeds), bool)
        self.failed_mask = np.zeros(len(schedule.seeds), bool)
        self.turn_limits: Any = None
        self._awaited_episode = 0
        self._enqueued_count = 0
        self._outcome_names = description.outcomes
        self._recorder = recorder
        self._checkpoint = checkpoint
        self._failure_handler = failure_handler
        self._on_progress = on_progress
        self._checkpoint_ranges: list[tuple[int, int, bytes]] = []
        self._unsaved_episodes: list[IntArray] = []
        self._start_time = time.monotonic()
        # A recording without states is subsampled according to its episode count.
        self._is_extensible = any(map(is_test_seed, schedule.seeds[:1])) and (not recorder or recorder.records_states)

    def restore_or_enqueue_episodes(self, episode_count: int, policy: Policy, settings_key: str) -> None:
        """Restore the next `episode_count` episodes from the checkpoint, and enqueue those that it lacks.

        The checkpoint key covers their schedule rows, `policy`, and `settings_key`, which must identify every other
        setting that affects the episodes. For test episodes it covers only the first row, and each entry has a digest
        of its own rows, so that a longer test can restore the episodes of a shorter one.
        """
        start = self._enqueued_count
        self._enqueued_count += episode_count
        if self._checkpoint:
            rows = self.schedule.select_rows(slice(start, start + 1 if self._is_extensible else self._enqueued_count))
            settings = (settings_key, self._outcome_names, policy.kind, policy.signature)
            key = self._checkpoint.create_schedule_key(rows, settings, policy.compute_fingerprint())
            self._checkpoint_ranges.append((start, self._enqueued_count, key))
            for entry in self._checkpoint.pop_entries(key):
                if not self._is_extensible or self._matches_schedule(start + entry["episodes"], entry):
                    self._restore_episodes(start + entry["episodes"], entry)
        episodes = start + np.flatnonzero(~self.finished_mask[start : self._enqueued_count]).astype(np.int32)
        self._on_progress(episode_count - len(episodes), True)
        self.enqueue_episodes(episodes)

    def has_pending_episodes(self) -> bool:
        """Return whether any unfinished episode is still within its turn limit."""
        if self.turn_limits is None or not self.unfinished_count:
            return self.unfinished_count > 0
        # While the cached episode is still pending, the other episodes need not be scanned.
        episode = self._awaited_episode
        if self.finished_mask[episode] or self.turn_counts[episode] > self.turn_limits[episode]:
            unfinished_episodes = np.flatnonzero(~self.finished_mask[: self._enqueued_count])
            remaining_turns = self.turn_limits[unfinished_episodes] - self.turn_counts[unfinished_episodes]
            self._awaited_episode = unfinished_episodes[remaining_turns.argmax()]
            return bool(remaining_turns.max() >= 0)
        return True

    def abandon_episode(self, episode_index: int, cause: str) -> None:
        """Assign the fallback outcomes to a failed episode. Raise PeerError with `cause` if none are configured.

        Also raise PeerError if a batch of a nondeterministic simulator failed, since the faulty episode is unknown.
        """
        if self.has_batch_failure and self._failure_handler.is_deterministic is False:
            raise PeerError(
                f"an unidentified episode of a batch, possibly {self.describe_episode(episode_index)}, {cause}\n"
                "To identify and score the failed episode, make the simulator deterministic given its seeds, "
                "or set its `capacity` to 1"
            )
        self.outcomes[:, episode_index] = self._failure_handler.get_failure_outcomes(
            self._outcome_names, f"{self.describe_episode(episode_index)} {cause}"
        )
        self.failed_mask[episode_index] = True

    def notify_episodes_ended(self, episode_indices: IntArray) -> None:
        self.finished_mask[episode_indices] = True
        if self._recorder:
            self._recorder.end_episodes(episode_indices)
        self._on_progress(len(episode_indices), False)
        if self._checkpoint:
            self._unsaved_episodes.append(episode_indices)
            if self._checkpoint.is_flush_due or not self.unfinished_count:  # a submitted queue is awaited much later
                self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Add the newly finished episodes to the checkpoint, except those with an unresolved failure."""
        if not self._checkpoint:
            return
        finished_episodes = np.concatenate([NO_EPISODES, *self._unsaved_episodes])
        has_unresolved_failure = np.isin(finished_episodes, list(self.failure_causes))
        self._unsaved_episodes = [finished_episodes[has_unresolved_failure]]
        finished_episodes = finished_episodes[~has_unresolved_failure]
        recorder = self._recorder
        max_size_bytes = MAX_CHECKPOINT_BYTES_PER_SECOND * (time.monotonic() - self._start_time + 1)
        if not recorder or recorder.size_bytes <= max_size_bytes:
            for start, end, key in self._checkpoint_ranges:
                episodes = finished_episodes[(start <= finished_episodes) & (finished_episodes < end)]
                if len(episodes):
                    self._checkpoint.add_entry(key, {"episodes": episodes - start} | self.export_episodes(episodes))
        if self._checkpoint.is_flush_due:
            self._checkpoint.flush()

    def export_episodes(self, episode_indices: IntArray) -> dict[str, Any]:
        """Return the results and the recorded data of the finished `episode_indices`, as a checkpoint entry."""
        columns = {name: column[..., episode_indices] for name, column in self._get_checkpoint_columns().items()}
        if not columns["nonfinite"].any():
            del columns["nonfinite"]
        if self._is_extensible:
            columns["schedule"] = self._hash_schedule_rows(episode_indices)
        return columns | (self._recorder.export_episodes(episode_indices) if self._recorder else {})

    def import_episodes(self, episode_indices: IntArray, entry: dict[str, Any]) -> None:
        """Finish the enqueued `episode_indices` with `entry`, from `export_episodes` of the queue that ran them."""
        self._restore_episodes(episode_indices, entry)
        self.unfinished_count -= len(episode_indices)
        self.notify_episodes_ended(episode_indices)

    def _get_checkpoint_columns(self) -> dict[str, Any]:
        """Return the per-episode arrays by their keys in the checkpoint format."""
        return {
            "outcomes": self.outcomes,
            "turns": self.turn_counts,
            "retried": self.retried_mask,
            "failed": self.failed_mask,
            "steered": self.control_flags,
            "nonfinite": self.nonfinite_flags,
        }

    def _hash_schedule_rows(self, episode_indices: IntArray) -> NDArray[np.uint8]:
        digest = hashlib.sha256(b"".join(self.schedule.select_rows(episode_indices).to_bytes())).digest()
        return np.frombuffer(digest, np.uint8)

    def _matches_schedule(self, episode_indices: IntArray, entry: dict[str, Any]) -> bool:
        """Return whether `entry` holds the scheduled episodes at `episode_indices`, all of which are unfinished."""
        return (
            int(episode_indices.max()) < self._enqueued_count
            and not self.finished_mask[episode_indices].any()
            and np.array_equal(entry["schedule"], self._hash_schedule_rows(episode_indices))
        )

    def _restore_episodes(self, episode_indices: IntArray, entry: dict[str, Any]) -> None:
        for name, column in self._get_checkpoint_columns().items():
            column[..., episode_indices] = entry.get(name, 0)  # "nonfinite" is omitted if it is all zeros
        self.finished_mask[episode_indices] = True
        if self._recorder:
            self._recorder.restore_episodes(entry)
