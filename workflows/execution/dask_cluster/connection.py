"""Connecting a job to a Dask cluster. Only the functions here import Dask, so this module is safe to import."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ....bridge import Coupling
from ....bridge.errors import TurnlinkError
from ....bridge.protocol.sockets import resolve_timeout_seconds
from ....common.extras import require_extra
from ...config.study import Study

if TYPE_CHECKING:
    from ...provenance.user_code import UserCodeTracker
    from .client import ClusterClient
    from .runner import ClusterCoupling


class ClusterOptions(NamedTuple):
    """The Dask cluster of a run.

    Attributes:
        address: The scheduler's address.
        run_id: A random identifier of the run, whose jobs share the copies of the simulator on the workers.
        reference_path: The file in which the jobs of a study share the `SimulatorReference`.
    """

    address: str
    run_id: str
    reference_path: Path | None = None


def _connect_client(study: Study, options: ClusterOptions) -> ClusterClient:
    if study.simulator and not study.simulator.command:
        raise TurnlinkError("`scheduler` cannot use a manually started simulator; replace `endpoint` by `command`")
    require_extra("distributed", "dask", "`scheduler`")
    from .client import ClusterClient

    return ClusterClient(options.address, options.run_id, resolve_timeout_seconds(study.deadline))


def acquire_lease(study: Study, options: ClusterOptions) -> ClusterClient:
    """Return a client that keeps the run's simulators on the workers, until it is closed or this process exits."""
    client = _connect_client(study, options)
    client.preload_workers()
    return client


def probe_simulator_locally(study: Study, options: ClusterOptions) -> None:
    """Run the local probe episodes that the first `connect_cluster` call would run."""
    from .reference import open_reference

    with open_reference(study, options.run_id, options.reference_path):
        pass


@contextmanager
def connect_cluster(
    study: Study,
    options: ClusterOptions,
    connect_locally: Callable[[], AbstractContextManager[Coupling]],
    source_tracker: UserCodeTracker | None,
) -> Iterator[ClusterCoupling]:
    """Yield a coupling to the cluster. `connect_locally` and `source_tracker` are as in `ClusterCoupling`."""
    with closing(_connect_client(study, options)) as client:
        from .reference import open_reference
        from .runner import ClusterCoupling

        with (
            open_reference(study, options.run_id, options.reference_path) as reference,
            ClusterCoupling(study, client, reference, connect_locally, source_tracker) as coupling,
        ):
            yield coupling
