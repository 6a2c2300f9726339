"""Episode traces: digests of the states and outcomes of an episode, used to test whether it is reproducible."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ProtocolError
from ..protocol.action_masks import apply_action_masks, read_action_masks
from ..protocol.description import TABLE_NAMES, Description
from ..protocol.step_data import Columns, FloatArray, IntArray, State
from ..server.coupling import Coupling
from ..server.episode_queue import EpisodeQueue

ABANDONED_TRACE = "given up"
"""The trace of an episode that was abandoned after repeated failures."""


class TraceRecorder:
    """An `EpisodeHandler` that replies with constant parameters and hashes every state.

    Args:
        description: The simulator's description.
        values_by_parameter: For each parameter, one value per episode or a single value for all episodes.
        episode_count: The number of episodes in the queue.
        max_turns: The number of turns after which an episode raises `ProtocolError`.
        inspect_state: Called on every turn with the state of each single episode.
    """

    decide_every = 1
    needs_last_state = False

    def __init__(
        self,
        description: Description,
        values_by_parameter: Mapping[str, np.typing.ArrayLike],
        episode_count: int,
        max_turns: int,
        inspect_state: Callable[[State], None] = lambda state: None,
    ) -> None:
        self._description = description
        self._max_turns = max_turns
        self._inspect_state = inspect_state
        self.parameter_names = tuple(values_by_parameter)
        self._parameter_values = np.array(
            [np.broadcast_to(parameter_values, episode_count) for parameter_values in values_by_parameter.values()],
            description.precision,
        )
        self._hashers = [hashlib.sha256() for _ in range(episode_count)]
        self._turn_counts = np.zeros(episode_count, int)
        self._agent_indices: list[dict[float, int]] = [{} for _ in range(episode_count)]

    def begin_episodes(self, episode_indices: IntArray) -> None:
        self._turn_counts[episode_indices] = 0
        for episode in episode_indices:
            self._hashers[episode] = hashlib.sha256()
            self._agent_indices[episode] = {}

    def end_episodes(self, episode_indices: IntArray, state: State | None) -> None:
        pass

    def compute_parameters(self, state: State) -> FloatArray:
        self._turn_counts[state.episode] += 1
        if self._turn_counts[state.episode].max() > self._max_turns:
            raise ProtocolError(f"an episode has not ended after {self._max_turns:,} turns", "ends")
        for row, episode in enumerate(state.episode):
            episode_state = state if len(state.episode) == 1 else state.take_episodes(np.array([row]))
            self._inspect_state(episode_state)
            arrays = self._renumber_agents(episode_state)[1:]  # all fields but the episode id
            self._hashers[episode].update(b"".join(map(_to_canonical_bytes, arrays)))
        agent_episodes = state.broadcast_to_agents(state.episode)
        values = self._parameter_values.take(agent_episodes[state.get_controlled_mask(self._description)], axis=1)
        apply_action_masks(self._description, read_action_masks(self._description, state), self.parameter_names, values)
        return values

    def _renumber_agents(self, state: State) -> State:
        """Replace the ids in one episode's `state` by their order of first appearance. Results do not depend on ids."""
        if "id" not in self._description.columns:
            return state
        table_index, row_index = self._description.columns["id"]
        agent_indices = self._agent_indices[state.episode[0]]
        columns = getattr(state, TABLE_NAMES[table_index]).copy()
        columns[row_index] = [agent_indices.setdefault(key, len(agent_indices)) for key in columns[row_index].tolist()]
        return state._replace(**{TABLE_NAMES[table_index]: columns})

    def compute_traces(self, queue: EpisodeQueue) -> list[str]:
        """Return the trace of each episode of the finished `queue`."""
        pairs = zip(self._hashers, queue.outcomes.T, strict=True)
        return [
            hashlib.sha256(hasher.digest() + _to_canonical_bytes(episode_outcomes)).hexdigest()[:16]
            for hasher, episode_outcomes in pairs
        ]


def _to_canonical_bytes(array: NDArray[Any]) -> bytes:
    """Return the bytes of `array`, with one bit pattern for every NaN."""
    return bytes(np.where(np.isnan(array), np.nan, array).tobytes() if array.dtype.kind == "f" else array.tobytes())


class _FaultTolerantQueue(EpisodeQueue):
    """An `EpisodeQueue` that records abandoned episodes instead of raising."""

    abandoned_episode_indices: tuple[int, ...] = ()

    def abandon_episode(self, episode_index: int, cause: str) -> None:
        self.abandoned_episode_indices += (episode_index,)


def trace_episodes(
    coupling: Coupling, seeds: IntArray, factors: Columns, max_turns: int, tolerate_failures: bool = False
) -> list[str]:
    """Run one episode per seed, with constant parameters drawn from that seed, and return the traces.

    An episode that fails repeatedly raises `PeerError`, or has the trace `ABANDONED_TRACE` if `tolerate_failures`.
    """
    description = coupling.description
    fractions = np.array([np.random.default_rng(seed).random(len(description.parameters)) for seed in seeds.tolist()])
    parameter_names = sorted(description.parameters)
    values = {
        name: description.parameters[name].denormalize_values(parameter_fractions)
        for name, parameter_fractions in zip(parameter_names, fractions.T, strict=True)
    }
    recorder = TraceRecorder(description, values, len(seeds), max_turns)
    queue_class = _FaultTolerantQueue if tolerate_failures else EpisodeQueue
    queue = queue_class(seeds, factors, recorder, len(description.outcomes))
    coupling.run_episodes(queue)
    abandoned_episodes = queue.abandoned_episode_indices if isinstance(queue, _FaultTolerantQueue) else ()
    return [
        ABANDONED_TRACE if episode in abandoned_episodes else digest
        for episode, digest in enumerate(recorder.compute_traces(queue))
    ]
