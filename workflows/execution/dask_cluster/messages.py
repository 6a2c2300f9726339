"""What a job sends to a Dask worker and receives from it. None of it is stored."""

import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cloudpickle

from ....bridge.protocol.step_data import IntArray
from ....learner.policies import Policy
from ....learner.policies.function import FunctionPolicy
from ....learner.policies.user_function import FunctionReference, UserFunction
from ....learner.rollout.failure_handler import FailureHandler
from ....learner.rollout.policy_assignment import PolicyAssignment
from ....learner.trajectories.recorder import RecordingMode
from ....learner.trajectories.schedule import Schedule
from ...config.study import Study
from .reference import SimulatorReference


class SessionConfig(NamedTuple):
    """What a worker needs to start copies of a simulator, and to verify that they match the job's.

    Attributes:
        study: The study.
        lease_key: The key of a Dask task that the scheduler forgets when the run's last client has disconnected.
        reference: The simulator as observed on the job's host.
        plugin_versions: The result of `get_plugin_versions` on the job's host.
    """

    study: Study
    lease_key: str
    reference: SimulatorReference
    plugin_versions: dict[str, str]


class Chunk(NamedTuple):
    """The episodes of one Dask task. The attributes after `recording_mode` are those of the job's `EpisodeRunner`.

    Attributes:
        policy: The members of the job's population that `schedule` refers to.
        schedule: The episodes.
        episode_indices: Their indices in a queue of `queue_size` episodes. Both determine which decisions are sampled.
        max_running_episodes: The limit on the episodes that a batch simulator runs at once.
    """

    policy: Policy
    schedule: Schedule
    episode_indices: IntArray
    queue_size: int
    max_running_episodes: int | None
    recording_mode: RecordingMode | Literal[False]
    decide_every: int
    max_turns: int
    assignment: PolicyAssignment
    failure_handler: FailureHandler
    reward: str | None


class ChunkResult(NamedTuple):
    """The result of a `Chunk`.

    Attributes:
        entry: The finished episodes, in the format of a checkpoint entry.
        is_deterministic: `FailureHandler.is_deterministic` after the episodes.
        source_digests: The files and libraries that user code has used on the worker.
        written_paths: The files that user code has opened for writing on the worker.
    """

    entry: dict[str, Any]
    is_deterministic: bool | None
    source_digests: dict[str, str]
    written_paths: list[Path]


class _ChunkPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Replaces a user's function by its reference, so that the worker loads the file and verifies its digest."""

    def persistent_id(self, value: object) -> object:
        if type(value) is FunctionPolicy:
            return value.signature, value.to_dict()["function"], value.arguments
        return None


class _ChunkUnpickler(pickle.Unpickler):
    load_function: Callable[[FunctionReference], UserFunction]

    def persistent_load(self, persistent_id: Any) -> FunctionPolicy:
        signature, stored_reference, arguments = persistent_id
        reference = FunctionReference.from_dict(stored_reference)
        return FunctionPolicy(signature, reference, self.load_function(reference), arguments)


def serialize_chunk(chunk: Chunk) -> bytes:
    _ChunkPickler(stream := io.BytesIO()).dump(chunk)
    return stream.getvalue()


def deserialize_chunk(data: bytes, load_function: Callable[[FunctionReference], UserFunction]) -> Chunk:
    unpickler = _ChunkUnpickler(io.BytesIO(data))
    unpickler.load_function = load_function
    chunk: Chunk = unpickler.load()
    return chunk
