"""The job's side: an episode runner that splits each queue into chunks, and runs those as Dask tasks."""

import asyncio
import math
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from ....bridge import Coupling, Description
from ....bridge.errors import TurnlinkError
from ....bridge.protocol.step_data import IntArray
from ....bridge.server.episode_queue import NO_EPISODES, EpisodeQueue
from ....learner.policies import Policy
from ....learner.rollout.checkpointed_queue import CheckpointedEpisodeQueue
from ....learner.rollout.episode_runner import EpisodeRunner
from ....learner.trajectories.recorder import RecordingMode, TrajectoryRecorder
from ....learner.trajectories.schedule import Schedule
from ...config.study import Study
from ...provenance.fingerprints import fingerprint_simulator, hash_json
from ...provenance.simulator_outputs import acquire_directory_lock
from ...provenance.user_code import UserCodeTracker, find_changed_sources
from .client import ClusterClient
from .messages import Chunk, ChunkResult, SessionConfig, serialize_chunk
from .reference import SimulatorReference
from .versions import get_code_versions, get_plugin_versions

_MIN_TASK_SECONDS = 0.1  # a task costs a few milliseconds
_MAX_TASKS_PER_QUEUE = 4096
_POLL_SECONDS = 0.5


def compute_chunk_size(episode_count: int, thread_count: int, reference: SimulatorReference) -> int:
    """Return the episodes per task: as few as keep a task's overhead low and use a batch simulator's capacity."""
    return max(
        min(reference.capacity, math.ceil(episode_count / thread_count)),
        int(_MIN_TASK_SECONDS / reference.episode_seconds),
        math.ceil(episode_count / _MAX_TASKS_PER_QUEUE),
    )


class ClusterCoupling(Coupling):
    """Runs chunks on a Dask cluster. A queue that is answered in this process runs on a local simulator instead.

    Args:
        study: The study.
        client: The connection to the scheduler.
        reference: The simulator as observed on this host.
        connect_locally: Returns the local coupling. It is called only if a method steps episodes itself.
        source_tracker: The record of the files that user code uses, to which those on the workers are added.
    """

    def __init__(
        self,
        study: Study,
        client: ClusterClient,
        reference: SimulatorReference,
        connect_locally: Callable[[], AbstractContextManager[Coupling]],
        source_tracker: UserCodeTracker | None,
    ) -> None:
        self.client = client
        self.reference = reference
        self.populations = WeakKeyDictionary[EpisodeQueue, Policy]()
        """The policy that each queue was created with. A caller may replace its members between groups of episodes."""
        self._study = study
        self._connect_locally = connect_locally
        self._source_tracker = source_tracker
        self._verified_digests: dict[str, str] = {}
        self._exit_stack = ExitStack()
        self._running_tasks: set[Future[ChunkResult]] = set()
        self._finished_tasks: SimpleQueue[tuple[CheckpointedEpisodeQueue, IntArray, Future[ChunkResult]]]
        self._finished_tasks = SimpleQueue()
        self._task_semaphores: dict[int, asyncio.Semaphore] = {}  # by `max_running_episodes`
        config = SessionConfig(study, client.lease_key, reference, get_plugin_versions(study))
        session_key = hash_json(
            [client.lease_key, fingerprint_simulator(study), reference.source_digests, config.plugin_versions]
        )
        self._session_arguments = get_code_versions(), session_key, pickle.dumps(config)

    @cached_property
    def description(self) -> Description:
        return Description.from_dict(self.reference.description)

    @cached_property
    def _local_coupling(self) -> Coupling:
        if simulator := self._study.simulator:  # the jobs of a study run at once, and would reuse worker indices
            self._exit_stack.enter_context(acquire_directory_lock(simulator.cwd, "local-copies"))
        coupling = self._exit_stack.enter_context(self._connect_locally())
        if differing_keys := coupling.description.find_differing_keys(self.description):
            raise TurnlinkError(f"the simulator's {differing_keys[0]} changed during the run")
        return coupling

    def get_capacity(self) -> tuple[int, int] | None:
        return self._local_coupling.get_capacity()

    def run_episodes(self, queue: EpisodeQueue) -> None:
        self._local_coupling.run_episodes(queue)

    def submit_chunk(self, queue: CheckpointedEpisodeQueue, episode_indices: IntArray, chunk: Chunk) -> None:
        """Start a task for `chunk`, which holds the episodes of `queue` at `episode_indices`."""
        try:
            chunk_data = serialize_chunk(chunk)
        except (pickle.PicklingError, TypeError) as error:
            raise TurnlinkError(f"{type(chunk.policy).__name__} cannot be sent to a Dask worker: {error}") from None
        task = self.client.start_coroutine(self._run_task(chunk_data))
        self._running_tasks.add(task)
        task.add_done_callback(lambda task: self._finished_tasks.put((queue, episode_indices, task)))

    async def _run_task(self, chunk_data: bytes) -> ChunkResult:
        limit = self.max_running_episodes
        async with self._task_semaphores.setdefault(limit, asyncio.Semaphore(limit)) if limit else nullcontext():
            result: ChunkResult = await self.client.run_task(
                (*self._session_arguments, chunk_data), self._find_source_mismatch
            )
        return result

    def _find_source_mismatch(self, result: ChunkResult) -> str:
        """Return a refusal reason if user code has read a file on the worker that differs from this host's."""
        new_digests = dict(result.source_digests.items() - self._verified_digests.items())
        if changed_names := find_changed_sources(new_digests, self._study.folder):
            return f"it has another version of {changed_names[0]}"
        self._verified_digests |= new_digests
        return ""

    def import_next_result(self) -> ChunkResult | None:
        """Add the next finished chunk to its queue and return its result, or return None after `_POLL_SECONDS`."""
        try:
            queue, episode_indices, task = self._finished_tasks.get(timeout=_POLL_SECONDS)
        except Empty:
            self.client.count_threads()  # raises if the scheduler or all workers are lost
            return None
        if task not in self._running_tasks:  # it was cancelled
            return None
        self._running_tasks.remove(task)
        result = task.result()
        if tracker := self._source_tracker:
            tracker.add_written_paths(result.written_paths)
            if not tracker.merge_digests(result.source_digests):
                raise TurnlinkError("a file that user code reads changed during the run; run the command again")
        queue.import_episodes(episode_indices, result.entry)
        return result

    def cancel_submissions(self) -> None:
        while self._running_tasks:
            with suppress(RuntimeError):  # the client's event loop has closed
                self._running_tasks.pop().cancel()

    def close(self, error_message: str | None = None) -> None:
        self.cancel_submissions()
        self._exit_stack.close()


class ClusterEpisodeRunner(EpisodeRunner):
    """An episode runner that sends its policies to the workers of a `ClusterCoupling`."""

    coupling: ClusterCoupling

    def create_queue(
        self, policy: Policy, schedule: Schedule, recorder: TrajectoryRecorder | None = None
    ) -> CheckpointedEpisodeQueue:
        queue = super().create_queue(policy, schedule, recorder)
        self.coupling.populations[queue] = policy
        return queue

    def start_queue(
        self, queue: CheckpointedEpisodeQueue, policy: Policy, recording_mode: RecordingMode | Literal[False]
    ) -> None:
        episode_indices, queue.queued_episodes = queue.queued_episodes, NO_EPISODES
        if not len(episode_indices):
            return
        while not (thread_count := self.coupling.client.count_threads()):
            self._import_next_result()
        population = self.coupling.populations[queue]
        limit = self.coupling.max_running_episodes
        thread_count = min(thread_count, limit or thread_count)
        chunk_size = compute_chunk_size(len(episode_indices), thread_count, self.coupling.reference)
        for chunk_indices in np.array_split(episode_indices, math.ceil(len(episode_indices) / chunk_size)):
            schedule = queue.schedule.select_rows(chunk_indices)
            assert schedule.member_indices is not None
            members, member_indices = np.unique(schedule.member_indices, return_inverse=True)
            chunk = Chunk(
                population.select(members) if len(members) < len(population) else population,
                schedule._replace(member_indices=member_indices.astype(np.int32)),
                chunk_indices if recording_mode else np.arange(len(chunk_indices), dtype=np.int32),
                len(queue.seeds) if recording_mode else len(chunk_indices),
                limit and limit // thread_count,
                recording_mode,
                self.decide_every,
                self.max_turns,
                self.assignment,
                replace(self.failure_handler, derived_expressions=()),
                self.reward,
            )
            self.coupling.submit_chunk(queue, chunk_indices, chunk)

    def finish_queue(
        self, queue: CheckpointedEpisodeQueue, policy: Policy, recording_mode: RecordingMode | Literal[False]
    ) -> None:
        self.start_queue(queue, policy, recording_mode)
        while queue.unfinished_count:
            self._import_next_result()

    def _import_next_result(self) -> None:
        result = self.coupling.import_next_result()
        if result and self.failure_handler.is_deterministic is None:
            self.failure_handler.is_deterministic = result.is_deterministic
