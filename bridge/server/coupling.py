"""The learner's interface to a simulator, and its in-process implementation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ..compatibility import Self
from ..protocol.description import Description
from ..protocol.step_data import Simulator, StepResponse
from .episode_queue import EpisodeQueue


class Coupling(ABC):
    """Runs queues of episodes on one or more simulators. Use it as a context manager.

    A queue may defer its answer to a running state by returning None from `process_response`. The coupling then
    presents the same `State` object again, at the latest in the next `run_episodes` call.
    """

    is_stepping = False
    """Whether a queue has running episodes whose states it defers, so that no other queue may run."""
    max_running_episodes: int | None = None
    """The limit on the episodes that run at once, over all queues and simulators."""

    def get_capacity(self) -> tuple[int, int] | None:
        """Return the number of simulators and the capacity of each, or None if further ones may connect."""
        return None

    @property
    @abstractmethod
    def description(self) -> Description:
        """The simulator's description. May block until a simulator connects."""

    @abstractmethod
    def run_episodes(self, queue: EpisodeQueue) -> None:
        """Run each episode of `queue` exactly once, until `queue.has_pending_episodes()` is False.

        Unless `queue` was submitted, the episodes of all submitted queues may have to end first.
        """

    def submit_episodes(self, queue: EpisodeQueue) -> None:  # noqa: B027
        """Allow the episodes of `queue` to run, on any thread, before the `run_episodes` call that waits for them."""

    def pause_submissions(self) -> AbstractContextManager[None]:
        """Return a context in which no other thread calls a submitted queue."""
        return nullcontext()

    def cancel_submissions(self) -> None:  # noqa: B027
        """Stop calling all submitted queues, after an error that ends the run."""

    @contextmanager
    def limit_running_episodes(self, max_episode_count: int | None) -> Iterator[None]:
        """Set `max_running_episodes` for the block, and cancel any submissions that remain after it."""
        outer_limit, self.max_running_episodes = self.max_running_episodes, max_episode_count
        try:
            yield
        finally:
            self.max_running_episodes = outer_limit
            self.cancel_submissions()

    def close(self, error_message: str | None = None) -> None:  # noqa: B027
        """Stop the simulators, sending them `error_message` if an error ended the run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        self.close(None if error is None else str(error) or "the learner was interrupted")


class InProcess(Coupling):
    """A coupling that calls `simulator.step` directly, without serialization."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._pending_response = StepResponse()

    @property
    def description(self) -> Description:
        return self._simulator.description

    def get_capacity(self) -> tuple[int, int]:
        return 1, self._simulator.capacity

    def run_episodes(self, queue: EpisodeQueue) -> None:
        response = self._pending_response
        capacity = min(self._simulator.capacity, self.max_running_episodes or self._simulator.capacity)
        self._pending_response = StepResponse()
        while queue.has_pending_episodes():
            request = queue.process_response(response, compute_free_capacity(capacity, response))
            response = StepResponse(response.running) if request is None else self._simulator.step(request)
        self._pending_response = response


def compute_free_capacity(capacity: int, response: StepResponse) -> int:
    """Return how many episodes may start after `response`.

    Starting episodes has a fixed cost, so the result is 0 until a quarter of `capacity` is free.
    """
    free_capacity = capacity - (0 if response.running is None else len(response.running.episode))
    return free_capacity if 4 * free_capacity >= capacity else 0
