"""The connection to a Dask scheduler: its authentication, the run's lease, and tasks that survive a lost worker."""

import asyncio
import logging
import operator
import pickle
import pkgutil
import secrets
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from distributed import Client, KilledWorker, Security
from distributed.client import FutureCancelledError
from distributed.comm import get_address_host, parse_address
from distributed.utils import silence_logging_cmgr

from ....bridge.errors import PeerError, TurnlinkError
from ....bridge.protocol.sockets import is_loopback_host
from ....bridge.protocol.stopwatch import Stopwatch

log = logging.getLogger(__name__)

_TASK_FUNCTION = f"{__package__}.node:execute_task"
_CONNECT_TIMEOUT_SECONDS = 10
_SCHEDULER_TIMEOUT_SECONDS = 45.0
_WORKER_LIST_MAX_AGE_SECONDS = 2.0
_TLS_HINT = "See docs/clusters.md for Dask's TLS settings"


class _DeferredCall(NamedTuple):
    """An object that is unpickled as the result of `function(*arguments)`."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def validate_address(address: str, role: str) -> None:
    """Raise TurnlinkError unless `address` uses TLS or is a loopback address. `role` is "scheduler" or "worker"."""
    try:
        scheme, host = parse_address(address)[0], get_address_host(address)
    except ValueError:
        scheme = host = ""
    if scheme not in ("tcp", "tls") or not host:
        raise TurnlinkError(
            f"invalid Dask {role} address {address!r}; expected tls://HOST:PORT or tcp://127.0.0.1:PORT"
        )
    if scheme != "tls" and not is_loopback_host(host):
        raise TurnlinkError(
            f"the Dask {role} at {address} listens beyond loopback without authentication, so anyone who reaches it "
            f"could run code as you; expected a tls:// address, or a cluster started with --host 127.0.0.1. {_TLS_HINT}"
        )


class ClusterClient:
    """A Dask client that holds the lease of the run `run_id`. Workers keep its simulators while any client does.

    Args:
        address: The scheduler's address.
        run_id: An identifier that all jobs of one run share.
        timeout_seconds: How long to wait while the cluster has no usable worker.
    """

    def __init__(self, address: str, run_id: str, timeout_seconds: float) -> None:
        validate_address(address, "scheduler")
        self._address = address
        self._timeout_seconds = timeout_seconds
        self._refusal_reasons: dict[str, str] = {}
        self._thread_counts: dict[str, int] = {}  # by worker address
        self._last_refresh_time = 0.0
        self._no_worker_stopwatch: Stopwatch | None = None
        self.lease_key = f"turnlink-lease-{run_id}"
        uses_tls = parse_address(address)[0] == "tls"
        try:
            security = Security(require_encryption=uses_tls)
            if uses_tls and not (security.tls_ca_file and security.tls_client_cert):
                raise OSError("distributed.comm.tls.ca-file and distributed.comm.tls.client.cert must both be set")
            self._client = Client(
                address,
                timeout=_CONNECT_TIMEOUT_SECONDS,
                set_as_default=False,
                security=security,
                direct_to_workers=False,
            )
        except OSError as error:
            hint = f". {_TLS_HINT}" if uses_tls else ""
            raise TurnlinkError(f"cannot connect to the Dask scheduler at {address}: {error}{hint}") from None
        try:
            # A scheduler that was reached through loopback may listen on other interfaces too.
            validate_address(self._call_scheduler(self._client.scheduler.identity, n_workers=0)["address"], "scheduler")
            self._refresh_workers()
            self._lease = self._client.submit(str, key=self.lease_key)
        except BaseException:
            self.close()
            raise

    def _call_scheduler(self, method: Callable[..., Coroutine[Any, Any, Any]], **arguments: Any) -> Any:
        try:
            return self._client.sync(method, callback_timeout=_SCHEDULER_TIMEOUT_SECONDS, **arguments)
        except OSError, RuntimeError:  # the latter if the client has closed itself
            raise self._build_connection_error() from None

    def _build_connection_error(self) -> PeerError:
        return PeerError(f"the connection to the Dask scheduler at {self._address} was lost")

    def start_coroutine[ResultT](self, coroutine: Coroutine[Any, Any, ResultT]) -> Future[ResultT]:
        """Run `coroutine` on the client's event loop, which continues while the caller computes."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)

    def _refresh_workers(self) -> None:
        if self._client.status != "running":
            raise self._build_connection_error()
        thread_counts = self._call_scheduler(self._client.scheduler.ncores)
        for address in thread_counts.keys() - self._thread_counts.keys():
            validate_address(address, "worker")
        self._thread_counts = thread_counts
        self._last_refresh_time = time.monotonic()

    def _list_usable_workers(self) -> list[str]:
        return [address for address in self._thread_counts if address not in self._refusal_reasons]

    def count_threads(self) -> int:
        """Return the number of threads of the workers that have not been refused. Call it periodically while waiting.

        Raises:
            PeerError: If the scheduler is unreachable, or if there has been no such worker for `timeout_seconds`.
        """
        if time.monotonic() - self._last_refresh_time > _WORKER_LIST_MAX_AGE_SECONDS:
            self._refresh_workers()
        if thread_count := sum(self._thread_counts.get(address, 0) for address in self._list_usable_workers()):
            self._no_worker_stopwatch = None
        elif self._no_worker_stopwatch is None:
            log.info(
                "waiting up to %g s for a worker of the Dask scheduler at %s", self._timeout_seconds, self._address
            )
            self._no_worker_stopwatch = Stopwatch()
        elif self._no_worker_stopwatch.get_elapsed_seconds() > self._timeout_seconds:
            raise PeerError(
                f"the Dask scheduler at {self._address} has had no usable worker within the deadline of "
                f"{self._timeout_seconds:g} s"
            )
        return thread_count

    def preload_workers(self) -> None:
        """Start importing turnlink on the present workers, which takes seconds. A failure shows in their first task."""
        module_name = _TASK_FUNCTION.partition(":")[0]
        task_data = pickle.dumps(_DeferredCall(bool, (_DeferredCall(pkgutil.resolve_name, (module_name,)),)))
        self._preload_futures = [
            self._client.submit(
                pickle.loads, task_data, key=f"turnlink-import-{secrets.token_hex(16)}", workers=[address]
            )
            for address in self._thread_counts
        ]

    async def run_task(self, arguments: tuple[object, ...], find_refusal_reason: Callable[[Any], str]) -> Any:
        """Call `node.execute_task` with `arguments` on a worker, and return its `ChunkResult`.

        Dask runs the task again if its worker is lost. It also runs again, elsewhere, if the worker reports a version
        mismatch or `find_refusal_reason` returns a reason for its result.
        """
        # The scheduler unpickles tasks, so this one names only the standard library. It need not have turnlink.
        task_function = _DeferredCall(pkgutil.resolve_name, (_TASK_FUNCTION,))
        task_data = pickle.dumps(_DeferredCall(operator.call, (task_function, *arguments)))
        while True:
            address, warnings, status, value = pickle.loads(await self._submit_task(task_data))
            for warning in warnings:
                log.warning("on the Dask worker %s: %s", address, warning)
            if status == "error":
                raise PeerError(f"on the Dask worker {address}: {value}")
            if not (reason := value if status == "refused" else find_refusal_reason(value)):
                return value
            await self._refuse_worker(address, reason)

    async def _submit_task(self, task_data: bytes) -> bytes:
        # Without `allow_other_workers`, a task would wait forever if the listed workers were replaced.
        options = {"workers": self._list_usable_workers(), "allow_other_workers": True} if self._refusal_reasons else {}
        if self._client.status != "running":
            raise self._build_connection_error()
        future = self._client.submit(
            pickle.loads, task_data, key=f"turnlink-episodes-{secrets.token_hex(16)}", **options
        )
        try:
            reply: bytes = await future
        except FutureCancelledError, OSError:
            raise self._build_connection_error() from None
        except KilledWorker as error:
            raise PeerError(
                f"{error.allowed_failures + 1} Dask workers were lost while they ran the same episodes, most recently "
                f"{error.last_worker.address}; check the workers' logs and memory limits"
            ) from None
        except ImportError as error:
            raise PeerError(f"a Dask worker lacks this version of turnlink: {error}; install it there") from None
        finally:
            future.release()
        return reply

    async def _refuse_worker(self, address: str, reason: str) -> None:
        """Exclude the worker at `address`. Raise PeerError if no other remains."""
        message = f"the Dask worker {address} was refused, because {reason}"
        is_new = address not in self._refusal_reasons
        self._refusal_reasons[address] = reason
        thread_counts = await self._client.scheduler.ncores()
        if not thread_counts.keys() - self._refusal_reasons.keys():
            raise PeerError(f"{message}\nNo other worker remains. Give the workers this host's files, and restart them")
        if is_new:
            log.warning("%s", message)

    def close(self) -> None:
        # If the scheduler is lost, Dask logs the traceback of its cancelled attempt to reconnect.
        with silence_logging_cmgr(logging.CRITICAL), suppress(TimeoutError):
            self._client.close(timeout=2)
