"""The server's record of one connection: its state, and the episodes assigned to it.

A peer is in one of four states, and in each state one side must act within a time limit:

    NEW      no hello received   its first request is either rejected immediately or accepted as a hello
    WAITING  request received    the server replies when it has work, or within half of the peer's deadline
    BUSY     reply sent          the peer sends its next request within the server's deadline, or is dropped
    DROPPED  failed              every request gets an error reply, and a launched simulator is restarted

Only WAITING and BUSY peers have a `Connection`. docs/architecture.md lists the transitions.
"""

import time
from collections.abc import Iterable

import numpy as np

from ..errors import ProtocolError
from ..protocol.codec import Codec, HelloMessage
from ..protocol.step_data import IntArray, State, StepRequest, StepResponse
from .episode_queue import NO_EPISODES
from .retry_policy import LossReason
from .worker import ExitReport, Worker

# How long to wait for the exit status of a process that has disconnected between episodes, or during one.
_CLEAN_EXIT_TIMEOUT_SECONDS = 0.3
_CRASH_EXIT_TIMEOUT_SECONDS = 2.0


class Connection:
    """The server-side state of an accepted connection.

    Attributes:
        peer_id: The ZeroMQ routing id.
        worker: The process that the server launched, or None for a manually started simulator.
        name: The name of the process, which is shared by all its connections.
        running_episodes: The episodes that the last response reported as running.
        assigned_episodes: `running_episodes`, plus the episodes started since that response.
        deferred_state: The running state of the last response, if the queue has not answered it yet.
        turn_count: The number of responses since an episode was last started.
        is_retrying: Whether `assigned_episodes` are lost episodes, which never share a process with others.
        is_awaiting_reply: True in the WAITING state, and False in the BUSY state.
        wait_start_time: When the connection started waiting, by `time.monotonic`.
        last_reply_time: When the last reply was sent, by the server's `Stopwatch`.
    """

    def __init__(
        self, peer_id: bytes, hello: HelloMessage, codec: Codec, worker: Worker | None, connection_number: int
    ) -> None:
        self.peer_id = peer_id
        self.hello = hello
        self.codec = codec
        self.worker = worker
        process_label = hello.process or connection_number
        self.name = worker.name if worker else f"the simulator {hello.description.name!r} ({process_label})"
        self.running_episodes: IntArray = NO_EPISODES
        self.assigned_episodes: IntArray = NO_EPISODES
        self.deferred_state: State | None = None
        self.has_completed_episode = False
        self.turn_count = 0
        self.is_retrying = False
        self.is_awaiting_reply = True
        self.wait_start_time = time.monotonic()
        self.last_reply_time = 0.0

    def select_siblings(self, connections: Iterable["Connection"]) -> list["Connection"]:
        """Return those of `connections` that belong to the same process, including this one."""
        return [candidate for candidate in connections if candidate.name == self.name]

    def record_response(self, response: StepResponse) -> None:
        """Update the state from `response`. Raise `ProtocolError` unless it lists each assigned episode once."""
        running, ended = response
        reported_episodes = running_episodes = NO_EPISODES if running is None else running.episode
        if ended is not None:
            reported_episodes = np.concatenate([running_episodes, ended.episode])
        if reported_episodes is not self.assigned_episodes and not _has_same_elements(
            reported_episodes, self.assigned_episodes
        ):
            raise _build_mismatch_error(reported_episodes, self.assigned_episodes)
        self.running_episodes = self.assigned_episodes = running_episodes
        self.is_awaiting_reply = True
        self.turn_count += 1
        if ended is not None:
            self.has_completed_episode = True
            self.is_retrying &= running is not None

    def record_request(self, request: StepRequest, current_time: float) -> None:
        """Update the state for `request`, which is sent at the stopwatch time `current_time`."""
        if request.start is not None:
            self.assigned_episodes = np.concatenate([self.running_episodes, request.start.episode])
            self.turn_count = 0
            if self.worker:
                self.worker.has_started_episode = True
        self.deferred_state = None
        self.is_awaiting_reply = False
        self.last_reply_time = current_time

    def build_exit_report(self, running_description: str, timeout_seconds: float = 0) -> ExitReport:
        """Return `Worker.build_exit_report`, or only `running_description` for a manually started simulator."""
        if self.worker:
            return self.worker.build_exit_report(running_description, timeout_seconds)
        return ExitReport(f"{self.name} {running_description}")

    def classify_disconnect(self) -> tuple[LossReason, ExitReport]:
        """Determine why the connection closed. Closing between episodes is not a failure, unless the process failed."""
        is_unused_worker = self.worker is not None and not len(self.assigned_episodes)
        is_between_episodes = not len(self.running_episodes) and (self.has_completed_episode or is_unused_worker)
        timeout_seconds = _CLEAN_EXIT_TIMEOUT_SECONDS if is_between_episodes else _CRASH_EXIT_TIMEOUT_SECONDS
        exit_report = self.build_exit_report("has disconnected", timeout_seconds)
        exit_status = self.worker.voluntary_exit_status if self.worker else None
        if is_between_episodes and not exit_status:
            return LossReason.CLEAN_EXIT, exit_report
        return LossReason.DISCONNECTED if exit_status is None else LossReason.CRASHED, exit_report


def _has_same_elements(first_array: IntArray, second_array: IntArray) -> bool:
    return (
        first_array.tobytes() == second_array.tobytes()
        or np.sort(first_array).tobytes() == np.sort(second_array).tobytes()
    )


def _build_mismatch_error(reported_ids: IntArray, expected_ids: IntArray) -> ProtocolError:
    if len(unexpected := np.setdiff1d(reported_ids, expected_ids)):
        if np.isin(unexpected.byteswap(), expected_ids).all():
            return ProtocolError(f"episode id {unexpected[0]} is big-endian; expected little-endian", "byte order")
        return ProtocolError(f"episode {unexpected[0]} is not assigned to this connection", "episodes")
    if len(missing := np.setdiff1d(expected_ids, reported_ids)):
        return ProtocolError(f"episode {missing[0]} was started, but is not in 'running' or 'ended'", "episodes")
    values, counts = np.unique(reported_ids, return_counts=True)
    return ProtocolError(f"episode {values[np.argmax(counts)]} is listed twice in one turn; expected once", "episodes")
