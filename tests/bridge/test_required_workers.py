"""`require_all_workers` raises for a worker that fails, and not for one that exits between episodes."""

import sys

import numpy as np
import pytest

from turnlink.bridge import LaunchConfig, PeerError, SimulatorServer
from turnlink.bridge.conformance.tracing import trace_episodes

SINGLE_EPISODE_SIMULATOR = """
import json, os, sys

def exchange(message):
    print(json.dumps(message), flush=True)
    return json.loads(sys.stdin.readline())

if os.environ["TURNLINK_WORKER_INDEX"] == sys.argv[1]:
    sys.exit("no licence")
description = {"factors": {"x": {}}, "outcomes": ["y"]}
if start := exchange({"type": "hello", "version": 1, "description": description}).get("start"):
    exchange({"type": "turn", "ended": {"episode": start["episode"], "outcomes": {"y": start["factors"]["x"]}}})
"""


def launch_workers(failing_index=None):
    command = [sys.executable, "-S", "-c", SINGLE_EPISODE_SIMULATOR, str(failing_index)]
    return SimulatorServer(launch_config=LaunchConfig(command, worker_count=2, use_pipe=True), deadline=60)


def test_worker_that_exits_after_each_episode_is_restarted():
    with launch_workers() as server, server.require_all_workers(60):
        traces = trace_episodes(server, np.arange(6, dtype=np.int32), {"x": np.arange(6.0)}, None)
    assert len(set(traces)) == 6


def test_worker_that_cannot_start_raises():
    with launch_workers(failing_index=1) as server, pytest.raises(PeerError, match="no licence"):
        server.require_all_workers(60).__enter__()
