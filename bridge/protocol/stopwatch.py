"""The clock that measures timeouts."""

import time

# A waiting process reads the stopwatch 50 times per second, so a longer gap means that it was not waiting.
_MAX_GAP_SECONDS = 1.0


class Stopwatch:
    """Measures the time that this process spends waiting for a peer. It must be read regularly during the wait.

    Each gap between reads counts as at most `_MAX_GAP_SECONDS`, so suspension or computation does not cause a timeout.
    """

    def __init__(self) -> None:
        self._elapsed_seconds = 0.0
        self._last_read_time = time.monotonic()

    def get_elapsed_seconds(self) -> float:
        now = time.monotonic()
        self._elapsed_seconds += min(now - self._last_read_time, _MAX_GAP_SECONDS)
        self._last_read_time = now
        return self._elapsed_seconds
