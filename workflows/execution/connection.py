"""Connecting to a study's simulator."""

import json
import logging
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...bridge import Coupling, InProcess, LaunchConfig, SimulatorServer
from ...bridge.server.relayed_server import RelayedServer
from ...bridge.server.simulator_server import EPHEMERAL_LOCAL_ENDPOINT
from ...common.process import can_fork, count_available_cores
from ...learner.trajectories.checkpoint import Checkpoint
from ...simulator.scenarios import ScenarioSet
from ..config.factories import build_failure_handler
from ..config.sides import build_policy_assignment
from ..config.study import Study
from ..provenance.fingerprints import fingerprint_simulator, hash_json
from ..provenance.libraries import get_numerical_library_versions
from ..provenance.source_code import hash_training_code
from . import built_in_simulator
from .concurrency_probe import SerialRun
from .dask_cluster.connection import ClusterOptions, connect_cluster
from .launcher import PoolAccess, launch_simulator
from .progress import ProgressLogger

if TYPE_CHECKING:
    from ...learner.rollout.episode_runner import EpisodeRunner
    from ..provenance.user_code import UserCodeTracker

log = logging.getLogger(__name__)


class SimulatorConnectionOptions(NamedTuple):
    """The connection parameters that are not part of a study's settings.

    Attributes:
        pool: The pool of simulators that the jobs of a study share.
        bind_endpoint: An endpoint at which to wait for a simulator instead of launching one.
        key_directory: The directory of the encryption keys for `bind_endpoint`.
        core_count: The number of cores for the learner and a built-in simulator. The default is all of them.
        concurrency_path: The file in which the jobs of a study share the result of the concurrency probe.
        has_other_writers: Whether the user's own program may write files while the simulator runs.
        cluster: The Dask cluster on which an episode runner runs its episodes.
        serial_runs: Earlier runs of a single copy, which the concurrency probe need not repeat.
    """

    pool: PoolAccess | None = None
    bind_endpoint: str | None = None
    key_directory: Path | None = None
    core_count: int | None = None
    concurrency_path: Path | None = None
    has_other_writers: bool = False
    cluster: ClusterOptions | None = None
    serial_runs: Sequence[SerialRun] = ()


class CheckpointOptions(NamedTuple):
    """The checkpoint settings of an episode runner.

    Attributes:
        path: The checkpoint file.
        dependencies: JSON-serializable values that invalidate the stored episodes when they change. The simulator's
            settings, turnlink's training code and its libraries' versions always do.
        verify_first_entry: Whether to run the first stored episodes again, if the simulator is seeded.
    """

    path: Path
    dependencies: list[Any]
    verify_first_entry: bool = False

    def compute_identity(self, study: Study) -> str:
        return hash_json(
            [fingerprint_simulator(study), hash_training_code(), get_numerical_library_versions(), self.dependencies]
        )


def connect_simulator(
    study: Study,
    connection_options: SimulatorConnectionOptions = SimulatorConnectionOptions(),  # noqa: B008
) -> AbstractContextManager[Coupling]:
    """Return a context manager that launches or listens for the study's simulator, and yields the coupling."""
    external_simulator = study.simulator
    pool = connection_options.pool
    if connection_options.bind_endpoint:
        return SimulatorServer(connection_options.bind_endpoint, None, study.deadline, connection_options.key_directory)
    if external_simulator and external_simulator.command:
        return launch_simulator(
            study,
            connection_options.concurrency_path,
            connection_options.has_other_writers,
            pool,
            connection_options.serial_runs,
        )
    if external_simulator and external_simulator.endpoint:
        if pool:
            return RelayedServer(pool.address, priority=pool.priority, deadline=study.deadline)
        return SimulatorServer(external_simulator.endpoint, None, study.deadline, external_simulator.keys)
    if study.coupling == "in-process":
        return InProcess(ScenarioSet(study.scenario or {}).create_simulator(study.batch))
    # With two connections the learner and the simulator run concurrently, at the cost of more messages.
    connection_count = min(connection_options.core_count or count_available_cores(), 2)
    settings_json = json.dumps({"scenarios": study.scenario, "batch": study.batch, "connections": connection_count})
    command = [sys.executable, "-P", "-m", built_in_simulator.__name__, settings_json]
    fork_target = None
    if can_fork():
        ScenarioSet(study.scenario or {}).create_simulator(1)  # load the kernels once for both processes
        fork_target = partial(built_in_simulator.run_built_in_simulator, settings_json)
    launch = LaunchConfig(command, name="the built-in simulator", fork_target=fork_target)
    # An abstract socket is faster than TCP, and leaves no file behind.
    endpoint = f"ipc://@turnlink-{secrets.token_hex(8)}" if sys.platform == "linux" else EPHEMERAL_LOCAL_ENDPOINT
    return SimulatorServer(endpoint, launch, study.deadline)


@contextmanager
def open_episode_runner(
    study: Study,
    label: str,
    episode_count: int,
    checkpoint_options: CheckpointOptions | None = None,
    connection_options: SimulatorConnectionOptions = SimulatorConnectionOptions(),  # noqa: B008
    source_tracker: UserCodeTracker | None = None,
) -> Iterator[EpisodeRunner]:
    """Connect to the study's simulator, and yield an episode runner that is configured from `study`.

    Args:
        study: The study.
        label: The prefix of progress messages.
        episode_count: The total number of episodes, for progress messages.
        checkpoint_options: The checkpoint in which to store finished episodes and from which to resume.
        connection_options: The connection parameters.
        source_tracker: The record of the files on which the episodes in the checkpoint depend.
    """
    checkpoint_identity = checkpoint_options.compute_identity(study) if checkpoint_options else ""
    with ExitStack() as stack:
        connect_locally = partial(connect_simulator, study, connection_options)
        cluster = connection_options.cluster
        coupling: Coupling = stack.enter_context(
            connect_cluster(study, cluster, connect_locally, source_tracker) if cluster else connect_locally()
        )
        is_manually_started = connection_options.bind_endpoint or (
            study.simulator and study.simulator.endpoint and not connection_options.pool
        )
        if is_manually_started and isinstance(coupling, SimulatorServer):
            log.info("waiting for a simulator at %s", coupling.endpoint)
        from ...learner.rollout.episode_runner import EpisodeRunner  # import numba while the simulator starts

        runner_class = EpisodeRunner
        if cluster:
            from .dask_cluster.runner import ClusterEpisodeRunner

            runner_class = ClusterEpisodeRunner
        description = coupling.description
        checkpoint = None
        if checkpoint_options:
            verify_first_entry = checkpoint_options.verify_first_entry and description.seeded
            checkpoint = Checkpoint(checkpoint_options.path, checkpoint_identity, source_tracker, verify_first_entry)
            stack.enter_context(closing(checkpoint))
        progress = ProgressLogger(label, episode_count)
        assignments = build_policy_assignment(study, description)
        failure_handler = build_failure_handler(study, description)
        yield runner_class(
            coupling,
            study.decide_every,
            study.max_turns,
            progress,
            checkpoint,
            assignments,
            failure_handler,
            study.reward,
        )
