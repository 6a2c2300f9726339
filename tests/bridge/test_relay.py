"""Tests of the relay between simulators and the jobs of a study."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import msgpack
import numpy as np
import psutil
import pytest
import zmq

from tests.support.processes import posix_only, start_process, wait_until
from tests.support.relay import StaticLauncher, open_relay
from turnlink.bridge import LaunchConfig, PeerError
from turnlink.bridge.conformance.tracing import trace_episodes
from turnlink.bridge.server.leases import Demand, RelayClient, RelayJob, iter_matches
from turnlink.bridge.server.relay_protocol import pause_relay
from turnlink.bridge.server.relayed_server import RelayedServer

DESCRIPTION = {"agents": ["s"], "parameters": {"p": {"default": 0.5, "low": 0, "high": 1}}, "outcomes": ["score"]}
RELAY_PROGRAM = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from turnlink.bridge.server.relay import Relay
relay = Relay("tcp://127.0.0.1:*")
print(relay.address, flush=True)
while True:
    relay.forward_messages()
"""


@posix_only("RLIMIT_NOFILE")
def test_relay_uses_one_file_descriptor_per_client():
    with start_process(sys.executable, "-c", RELAY_PROGRAM) as relay_process:
        address = relay_process.stdout.readline().strip()
        context = zmq.Context()
        clients = [context.socket(zmq.REQ) for _ in range(200)]
        for client in clients:
            client.connect(address.split()[-1])
            client.send(msgpack.packb({"type": "hello", "version": 1, "description": DESCRIPTION}))
        with RelayedServer(address, deadline=60) as server:
            server._run_event_loop(lambda: server._transport.process_count < len(clients))
        assert relay_process.poll() is None
        assert not any(client.poll(0) for client in clients)
        context.destroy(0)


# It logs its start and the seed of each episode. An episode does not end while the file `gate-SEED` exists.
MODEL = """
import json, os, sys, time

def exchange(message):
    print(json.dumps(message), flush=True)
    return json.loads(sys.stdin.readline())

def log_event(name, value):
    with open(name, "a") as log:
        print(value, file=log)

log_event("starts", os.getpid())
{on_start}
reply = exchange({{"type": "hello", "version": 1, "description": {{"outcomes": ["y"]}}}})
while reply["type"] == "orders":
    (seed,) = reply["start"]["seed"]
    log_event("seeds", seed)
    while os.path.exists(f"gate-{{seed}}"):
        time.sleep(0.005)
    {on_episode}
    reply = exchange({{"type": "turn", "ended": {{"episode": reply["start"]["episode"], "outcomes": {{"y": [seed]}}}}}})
    {after_episode}
"""


@pytest.fixture
def open_pool(tmp_path):
    @contextmanager
    def open_pool(worker_count, on_start="", on_episode="", after_episode=""):
        program = MODEL.format(on_start=on_start, on_episode=on_episode, after_episode=after_episode)
        launcher = StaticLauncher(LaunchConfig([sys.executable, "-Sc", program], worker_count, tmp_path, use_pipe=True))

        def run_job(seeds, priority=0, deadline=60):
            with RelayedServer(relay.address, worker_count, priority, deadline) as server:
                return trace_episodes(server, np.array(seeds, np.int32), {}, 9)

        def read_log(name):
            return list(map(int, (tmp_path / name).read_text().split())) if (tmp_path / name).exists() else []

        with open_relay(launcher=launcher) as relay, ThreadPoolExecutor(4) as executor:
            yield SimpleNamespace(
                relay=relay, launcher=launcher, run_job=run_job, read_log=read_log, submit=executor.submit
            )
        assert not any(map(psutil.pid_exists, read_log("starts")))

    return open_pool


def test_job_uses_the_workers_that_another_leaves_idle(open_pool, tmp_path):
    (tmp_path / "gate-1").touch()
    with open_pool(2) as pool:
        blocked_job = pool.submit(pool.run_job, [1, 2])
        wait_until(lambda: len(pool.read_log("seeds")) == 2)
        traces = pool.run_job([2, 3, 4])
        assert not blocked_job.done()
        (tmp_path / "gate-1").unlink()
        assert blocked_job.result()[1] == traces[0]
        assert len(pool.read_log("starts")) == 2


def test_only_usable_workers_are_launched(open_pool):
    with open_pool(8) as pool:
        pool.run_job([1, 2])
        pool.run_job([3])
    assert len(pool.read_log("starts")) <= 2


def test_higher_priority_takes_over_between_episodes(open_pool, tmp_path):
    (tmp_path / "gate-1").touch()
    with open_pool(1, on_episode="time.sleep(0.11)") as pool:
        pool.submit(pool.run_job, [1, 2, 3])
        wait_until(lambda: pool.read_log("seeds"))
        pool.submit(pool.run_job, [7, 8], priority=1)
        wait_until(lambda: sum(job.demand.connection_count for job in list(pool.relay._jobs.values())) == 5)
        (tmp_path / "gate-1").unlink()
    assert pool.read_log("seeds") == [1, 7, 8, 2, 3]


@pytest.mark.faulty
def test_crash_is_reported_with_its_output_and_costs_other_jobs_nothing(open_pool):
    with open_pool(2, on_episode="if seed == 5: sys.exit('injected failure')") as pool:
        other_job = pool.submit(pool.run_job, range(10, 30))
        with pytest.raises(PeerError, match=r"(?s)seed 5 failed 3 times.*exited with status 1.*\| injected failure"):
            pool.run_job([5])
        other_job.result()
    assert sorted(pool.read_log("seeds")) == [5, 5, 5, *range(10, 30)]


@pytest.mark.slow
@pytest.mark.faulty
def test_hung_worker_is_replaced(open_pool, tmp_path):
    (tmp_path / "gate-1").touch()
    with open_pool(1) as pool:
        with pytest.raises(PeerError, match=r"(?s)seed 1 hung twice.*past the deadline of 1 s"):
            pool.run_job([1], deadline=1)
        pool.run_job([2])
    assert len(pool.read_log("starts")) == 3


def test_worker_that_exits_after_each_episode_is_no_failure(open_pool, caplog):
    with open_pool(1, after_episode="break") as pool:
        pool.run_job([1, 2])
        pool.run_job([3])
    assert pool.read_log("seeds") == [1, 2, 3]
    assert not caplog.text


def test_launch_failure_reaches_the_job(open_pool):
    with (
        open_pool(1, on_start="sys.exit('no licence')") as pool,
        pytest.raises(PeerError, match=r"(?s)before sending a hello message.*\| no licence"),
    ):
        pool.run_job([1])


def test_pause_and_changed_sources_restart_the_workers(open_pool):
    with open_pool(1) as pool:
        pool.run_job([1])
        with pause_relay(pool.relay.address):
            waiting_job = pool.submit(pool.run_job, [2])
            wait_until(lambda: any(job.demand.connection_count for job in list(pool.relay._jobs.values())))
            (first_pid,) = pool.read_log("starts")
            assert not psutil.pid_exists(first_pid)
        waiting_job.result()
        pool.launcher.has_changed = True
        pool.run_job([3])
    assert len(pool.read_log("starts")) == 3


def test_connections_of_one_process_serve_one_job_and_equal_jobs_get_equal_shares():
    clients = [RelayClient(bytes([index]), b"", None, process_key=index // 2) for index in range(8)]
    clients[7].is_retired = True
    jobs = [RelayJob(b"first", Demand(8)), RelayJob(b"second", Demand(8)), RelayJob(b"last", Demand(8, priority=-1))]
    for job, client in iter_matches(jobs, clients):
        job.clients[client.peer_id] = client
    process_keys = [sorted(client.process_key for client in job.clients.values()) for job in jobs]
    assert process_keys == [[0, 0, 2, 2], [1, 1, 3], []]
