"""The policy that decides whether an episode that was lost with a simulator is run again."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

MIN_ATTEMPTS = 3
"""How many equal failures identify a deterministic error, on a simulator that has had no transient failure."""
_MAX_ATTEMPTS = 8  # a simulator that fails one attempt in four at random then rarely fails an episode
_MAX_HANG_COUNT = 2  # each hang takes a full deadline to detect
_MAX_COINCIDENCE_PROBABILITY = 1e-6


class LossReason(Enum):
    """The reason why a connection lost its episodes."""

    CLEAN_EXIT = auto()  # the simulator exited between episodes
    DISCONNECTED = auto()  # the connection closed, or the process was killed externally
    CRASHED = auto()  # the simulator failed or reported an error
    INVALID_MESSAGE = auto()  # the simulator violated the protocol
    HUNG = auto()  # the simulator timed out, or an episode exceeded the turn limit


class EpisodeLoss(NamedTuple):
    """One failed attempt to run an episode or a batch.

    Attributes:
        reason: The kind of failure.
        cause: The error message.
        turn_index: The number of turns that the attempt completed, or None if a deterministic error could also occur
            on a different turn in the next attempt.
    """

    reason: LossReason
    cause: str
    turn_index: int | None


class RetryPolicy:
    """Distinguishes deterministic errors from transient ones, by the rate of transient failures of one simulator."""

    def __init__(self) -> None:
        self._attempt_count = 0
        self._transient_failure_count = 0

    def record_completion(self, loss_count: int) -> None:
        """Record that an episode or a batch has ended, after `loss_count` failed attempts."""
        self._attempt_count += loss_count + 1
        self._transient_failure_count += loss_count

    def find_abandon_reason(self, losses: Sequence[EpisodeLoss]) -> str | None:
        """Return why an episode with `losses` is abandoned, as a phrase such as "hung twice", or None to retry it."""
        if sum(loss.reason is LossReason.HUNG for loss in losses) >= _MAX_HANG_COUNT:
            return "hung twice"
        repeat_count = sum(loss.turn_index == losses[-1].turn_index for loss in losses)
        transient_rate = self._transient_failure_count / max(self._attempt_count, 1)
        is_deterministic = repeat_count >= MIN_ATTEMPTS and transient_rate**repeat_count < _MAX_COINCIDENCE_PROBABILITY
        return f"failed {len(losses)} times" if is_deterministic or len(losses) >= _MAX_ATTEMPTS else None
