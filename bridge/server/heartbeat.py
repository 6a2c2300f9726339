"""A background thread that services connections while the learner is busy, for example fitting a model."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INTERVAL_SECONDS = 0.1  # between calls, and from the end of a pause to the first call
_ACTIVE_INTERVAL_SECONDS = 0.002
# A turn releases the GIL at every socket call. Regaining it from a busy thread takes 5 ms each time by default.
_ACTIVE_SWITCH_INTERVAL_SECONDS = 0.0001


class HeartbeatThread:
    """Calls `callback` periodically on a daemon thread, except inside `pause_callback`.

    While `is_active()` is true, it calls `active_callback` instead, at a much shorter interval.

    Attributes:
        is_pause_requested: Whether another thread is waiting for the running callback to return.
    """

    def __init__(
        self, callback: Callable[[], None], active_callback: Callable[[], None], is_active: Callable[[], bool]
    ) -> None:
        self.is_pause_requested = False
        self._callback = callback
        self._active_callback = active_callback
        self._is_active = is_active
        self._wake_event = threading.Event()
        self._lock = threading.RLock()
        self._stop_event = threading.Event()
        self._last_resume_time = time.monotonic()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        while not self._stop_event.is_set():
            if self._wake_event.wait(_INTERVAL_SECONDS):
                self._wake_event.clear()
            if self._is_active():
                self._run_active_loop()
            else:
                self._try_callback(self._call_if_idle, timeout_seconds=0)

    def _run_active_loop(self) -> None:
        switch_interval_seconds = sys.getswitchinterval()
        sys.setswitchinterval(_ACTIVE_SWITCH_INTERVAL_SECONDS)
        while not self._stop_event.wait(_ACTIVE_INTERVAL_SECONDS) and self._is_active():
            self._try_callback(self._active_callback, _INTERVAL_SECONDS)
        if switch_interval_seconds > 2 * _ACTIVE_SWITCH_INTERVAL_SECONDS:  # or else another server's thread restores it
            sys.setswitchinterval(switch_interval_seconds)

    def _call_if_idle(self) -> None:
        if time.monotonic() - self._last_resume_time > _INTERVAL_SECONDS and not self._is_active():
            self._callback()

    def _try_callback(self, callback: Callable[[], None], timeout_seconds: float) -> None:
        """Call `callback`, unless an earlier call has failed or a pause outlasts `timeout_seconds`."""
        if not self._lock.acquire(timeout=timeout_seconds):
            return
        try:
            if self._error is None:
                callback()
        except BaseException as error:  # a user's policy may call `sys.exit`
            self._error = error
        finally:
            self._lock.release()

    @contextmanager
    def pause_callback(self, discard_error: bool = False) -> Iterator[None]:
        """Suspend the callbacks during the block. Re-raise the exception of an earlier call, unless `discard_error`."""
        self.is_pause_requested = True
        with self._lock:
            self.is_pause_requested = False
            error, self._error = self._error, None
            if error and not discard_error:
                raise error
            try:
                yield
            finally:
                self._last_resume_time = time.monotonic()

    def wake_thread(self) -> None:
        """Make the thread check `is_active` now."""
        self._wake_event.set()

    def stop_thread(self) -> None:
        self.is_pause_requested = True
        self._stop_event.set()
        self.wake_thread()
        self._thread.join()
