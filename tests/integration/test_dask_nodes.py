"""Tests of Dask clusters whose nodes are separate processes, in network namespaces or under Slurm."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.dask_clusters import (
    DaskCluster,
    create_tls_environment,
    read_documented_block,
    read_events,
    write_gated_study,
)
from tests.support.namespaces import PrivateNetwork
from tests.support.paths import ROOT
from tests.support.processes import (
    SNAKEMAKE_COMMAND,
    TURNLINK_COMMAND,
    posix_only,
    read_published_files,
    run_turnlink,
    start_process,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.extended, posix_only("the cluster's scripts")]

TRAINING_SETTINGS = "budget: 200\nlearners: {adaptive: strategy}"
STUDY_SETTINGS = "budget: 40\nrepeats: 1\ntest_episodes: 10\nlearners: {adaptive: strategy}"


def build_train_command(study_path, cluster):
    return [
        *TURNLINK_COMMAND,
        "train",
        study_path,
        "--out",
        study_path.parent.with_name("cluster.json"),
        "--scheduler",
        cluster.address,
    ]


def wait_for_copies_to_stop(directory):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(is_running(start.pid) for start in read_events(directory, "starts")))


def test_lost_and_mismatched_nodes_do_not_change_the_result(tmp_path):
    study_path = write_gated_study(tmp_path, TRAINING_SETTINGS)
    environment = create_tls_environment(tmp_path)
    (tmp_path / "project-events/gate").touch()
    (tmp_path / "old.py").write_text((tmp_path / "project/gated.py").read_text() + "# an older version\n")
    mount_script = f'mount --bind {tmp_path}/old.py {tmp_path}/project/gated.py && exec "$@"'
    with PrivateNetwork(4) as network:
        head, good_host, lost_host, stale_host = network.hosts
        with DaskCluster(tmp_path, head.ip_address, head.prefix, environment) as cluster:
            good_worker = cluster.start_worker(2, good_host.ip_address, good_host.prefix)
            cluster.start_worker(2, lost_host.ip_address, lost_host.prefix, {"UNGATED_EPISODE_COUNT": "2"})
            stale_prefix = [*stale_host.prefix, "unshare", "--mount", "sh", "-c", mount_script, "sh"]
            stale_worker = cluster.start_worker(2, stale_host.ip_address, stale_prefix)
            with start_process(*head.prefix, *build_train_command(study_path, cluster), env=environment) as process:
                wait_until(lambda: read_events(tmp_path, "blocked") or process.poll() is not None)
                for host in network.hosts:  # the one other port is Dask's TLS port
                    assert sum(not address.startswith("127.") for address in host.list_listening_addresses()) == 1
                network.disconnect_host(lost_host)
                output, _ = process.communicate()
            assert process.returncode == 0, output
            wait_for_copies_to_stop(tmp_path)
    assert f"worker tls://{stale_host.ip_address}" in output
    assert "was refused, because it has another version of gated.py" in output
    worker_pids = {episode.parent_pid for episode in read_events(tmp_path, "episodes")}
    assert good_worker.pid in worker_pids
    assert stale_worker.pid not in worker_pids
    run_turnlink("train", study_path, "--out", tmp_path / "local.json")
    assert (tmp_path / "cluster.json").read_bytes() == (tmp_path / "local.json").read_bytes()


def test_unreachable_scheduler_fails_the_run_and_stops_its_simulators(tmp_path):
    study_path = write_gated_study(tmp_path, TRAINING_SETTINGS)
    environment = create_tls_environment(tmp_path)
    (tmp_path / "project-events/gate").touch()
    with PrivateNetwork(2) as network:
        head, user_host = network.hosts
        with DaskCluster(tmp_path, head.ip_address, head.prefix, environment) as cluster:
            worker = cluster.start_worker(1, head.ip_address, head.prefix, {"UNGATED_EPISODE_COUNT": "2"})
            command = build_train_command(study_path, cluster)
            with start_process(*user_host.prefix, *command, env=environment) as process:
                wait_until(lambda: read_events(tmp_path, "blocked") or process.poll() is not None)
                network.disconnect_host(user_host)
                output, _ = process.communicate(timeout=60)
            assert f"Error: the connection to the Dask scheduler at {cluster.address} was lost" in output
            assert "Traceback" not in output
            wait_for_copies_to_stop(tmp_path)
            assert worker.poll() is None


def test_unauthenticated_scheduler_is_refused_even_through_loopback(tmp_path):
    study_path = write_gated_study(tmp_path, TRAINING_SETTINGS)
    with PrivateNetwork(1) as network:
        (head,) = network.hosts
        head.run_ip_commands("route add default dev eth0")  # Dask advertises the address of the default route
        with DaskCluster(tmp_path, "0.0.0.0", head.prefix) as cluster:
            cluster.address = cluster.address.replace(head.ip_address, "127.0.0.1")
            with start_process(*head.prefix, *build_train_command(study_path, cluster)) as process:
                output, _ = process.communicate()
    assert f"scheduler at tcp://{head.ip_address}" in output
    assert "listens beyond loopback without authentication" in output


def test_run_fails_if_only_mismatched_workers_or_none_remain(tmp_path):
    study_path = write_gated_study(tmp_path, TRAINING_SETTINGS)
    library_directory = tmp_path / "libraries/scipy-0.1.dist-info"
    library_directory.mkdir(parents=True)
    (library_directory / "METADATA").write_text("Name: scipy\nVersion: 0.1\n")
    cases = {
        "its simulator computes another episode from the same seed": {"SIGNAL_OFFSET": "0.001"},
        "another version of the library scipy: 0.1, expected": {"PYTHONPATH": str(library_directory.parent)},
    }
    with DaskCluster(tmp_path) as cluster:
        arguments = build_train_command(study_path, cluster)[len(TURNLINK_COMMAND) :]
        for expected_message, worker_environment in cases.items():
            worker = cluster.start_worker(1, environment=worker_environment)
            assert expected_message in run_turnlink(*arguments, expect_failure=True).stderr
            worker.kill()
        result = run_turnlink(*arguments, "--deadline", 3, expect_failure=True)
    assert "has had no usable worker within the deadline of 3 s" in result.stderr


@pytest.fixture(scope="module")
def local_study(tmp_path_factory):
    """Return the path of a study, and the files of its local run."""
    study_path = write_gated_study(tmp_path_factory.mktemp("study"), STUDY_SETTINGS)
    run_turnlink("study", study_path, "--out", study_path.parent / "local")
    return study_path, read_published_files(study_path.parent / "local")


@pytest.mark.timeout(600)
def test_snakemake_jobs_share_copies_and_match_local_study(local_study, tmp_path):
    study_path, expected_files = local_study
    directory = study_path.parent.parent
    (directory / "project-events/starts.log").unlink()
    with DaskCluster(tmp_path) as cluster:
        worker = cluster.start_worker(3)
        command = [*SNAKEMAKE_COMMAND, "-s", ROOT / "Snakefile", "-c2", "--configfile", study_path]
        command += ["--config", "out=shared", f"scheduler={cluster.address}"]
        process = subprocess.run(command, cwd=study_path.parent, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        wait_for_copies_to_stop(directory)
    assert sum(start.parent_pid == worker.pid for start in read_events(directory, "starts")) == 3
    assert read_published_files(study_path.parent / "shared") == expected_files


@pytest.mark.timeout(600)
@pytest.mark.skipif("TURNLINK_TEST_SLURM" not in os.environ, reason="set TURNLINK_TEST_SLURM to submit Slurm jobs")
def test_documented_slurm_recipe_matches_local_study(local_study, tmp_path):
    study_path, expected_files = local_study
    environment = create_tls_environment(tmp_path)
    source = read_documented_block("py")
    with start_process(sys.executable, "-c", source, env=environment, cwd=study_path.parent) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    assert read_published_files(study_path.parent / "results") == expected_files
