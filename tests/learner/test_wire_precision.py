"""The floating-point precision of inputs and parameters that cross the wire."""

import sys

import numpy as np
import pytest

from tests.support.scenarios import make_schedule
from tests.support.threaded_simulator import serve_in_thread
from turnlink.bridge import (
    LaunchConfig,
    Parameter,
    SimulatorServer,
)
from turnlink.learner import Constant, RuleList, Signature
from turnlink.learner.policies import Condition, Rule
from turnlink.learner.rollout.episode_runner import EpisodeRunner

VERSION_1_CLIENT_SOURCE = """
import os, struct, sys, msgpack, zmq
socket = zmq.Context().socket(zmq.REQ)
socket.linger = 0
socket.connect(os.environ["TURNLINK_ENDPOINT"])
def send_message(**message):
    socket.send(msgpack.packb(message))
    reply = msgpack.unpackb(socket.recv())
    return reply if reply["type"] == "orders" else sys.exit()
binary, offset = sys.argv[1] == "bytes", float(sys.argv[2])
parameter = {"default": offset, "low": offset - 1, "high": offset + 1}
description = {"agents": ["now"], "parameters": {"push": parameter}, "outcomes": ["score"]}
token = os.environ["TURNLINK_TOKEN"]
reply = send_message(type="hello", version=1, token=token, binary=binary, description=description)
while True:
    episode, now = reply["start"]["episode"], offset + reply["start"]["seed"][0] / 4
    agents = {"now": struct.pack("<f", now) if binary else [now]}
    state = {"episode": episode, "agent_count": [1], "agents": agents}
    push = send_message(type="turn", running=state)["parameters"]["push"]
    (push,) = struct.unpack("<f", push) if binary else push
    reply = send_message(type="turn", ended={"episode": episode, "outcomes": {"score": [push - offset]}})
"""


@pytest.mark.parametrize(("encoding", "offset"), [("lists", 1e9), ("bytes", 10)])
def test_version_1_client_uses_float32_bytes_and_float64_lists(encoding, offset):
    signature = Signature({"push": Parameter(offset, offset - 1, offset + 1)}, "features", ("now",))
    rules = [Rule((Condition.on("now", ">", offset + 0.3),), (offset + 0.25,)), Rule((), (offset - 0.5,))]
    with SimulatorServer(
        launch_config=LaunchConfig([sys.executable, "-c", VERSION_1_CLIENT_SOURCE, encoding, str(offset)])
    ) as server:
        scores = EpisodeRunner(server).run_episodes(RuleList(signature, [rules]), make_schedule(4)).outcomes["score"]
    assert scores.tolist() == [-0.5, -0.5, 0.25, 0.25]


def test_narrow_parameter_range_is_exact_with_float32_state():
    def play_episode(episode):
        parameters = episode.decide(x=[1])
        return (parameters["near"][0] - 1e9) + (parameters["other"][0] - 1e9)

    parameter = {"default": 1e9 + 0.25, "low": 1e9 - 1, "high": 1e9 + 1}
    with serve_in_thread(
        play_episode, agents={"x": "float32"}, parameters={"near": parameter, "other": parameter}
    ) as runner:
        policy = Constant(Signature({"near": Parameter(**parameter)}), np.array([1e9 + 0.5]))
        assert runner.run_episodes(policy, make_schedule(1)).outcomes["score"].tolist() == [0.75]
