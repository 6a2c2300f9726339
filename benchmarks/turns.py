"""CPU microseconds per turn of a learner and its simulator, with one world per message and a network as the policy.

Usage: python benchmarks/turns.py [CLIENT ...]

The first clients send the constant world of coupling.py. The others are the examples, whose figures include their
skirmish model; build them first. Each round also times a bare pyzmq and msgpack echo, which the multiples refer to.
"""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import msgpack
import numpy as np
import psutil
import zmq

from common import EXAMPLES_DIRECTORY, print_table, select_benchmarks
from coupling import AGENT_COUNT, COLUMNS, DESCRIPTIONS_BY_DTYPE, open_pyzmq_echo
from turnlink.bridge import episodes

EPISODE_TURN_COUNT = 500
MIN_ROUND_SECONDS = 0.5
ROUND_COUNT = 5
NETWORK_WIDTH = 64
MODES = ("playing", "recording", "exploring and recording")
WORLD = COLUMNS | {"id": np.arange(AGENT_COUNT, dtype=np.float32)}
SCRIPT_COMMAND = [sys.executable, str(Path(__file__).resolve()), "--client"]
CLIENTS = {
    "float32": {"command": [*SCRIPT_COMMAND, "float32"]},
    "undeclared": {"command": [*SCRIPT_COMMAND, "undeclared"]},
    "lists": {"command": [*SCRIPT_COMMAND, "lists"]},
    "pipe": {"command": [*SCRIPT_COMMAND, "pipe"], "pipe": True},
    **{
        language: EXAMPLES_DIRECTORY / language / "skirmish.study.yaml"
        for language in ("python", "c", "java", "javascript")
    },
}


def run_episode_client(dtype):
    for episode in episodes(**DESCRIPTIONS_BY_DTYPE[dtype]):
        for _ in range(EPISODE_TURN_COUNT):
            episode.decide(**WORLD)
        episode.finish(score=0)


def run_list_client(use_pipe):
    """Send the world as lists of numbers, as a client without turnlink's library does."""
    socket = zmq.Context().socket(zmq.REQ)
    if not use_pipe:
        socket.connect(os.environ["TURNLINK_ENDPOINT"])

    def send_request(message):
        if use_pipe:
            print(json.dumps(message), flush=True)
            return json.loads(input())
        socket.send(msgpack.packb(message))
        return msgpack.unpackb(socket.recv())

    agents = {name: column.tolist() for name, column in WORLD.items()}
    hello = {"type": "hello", "version": 1, "token": os.environ["TURNLINK_TOKEN"]}
    reply = send_request(hello | {"description": DESCRIPTIONS_BY_DTYPE["undeclared"]})
    while reply["type"] == "orders":
        episode = {"episode": reply["start"]["episode"]}
        for _ in range(EPISODE_TURN_COUNT):
            send_request({"type": "turn", "running": episode | {"agent_count": [AGENT_COUNT], "agents": agents}})
        reply = send_request({"type": "turn", "ended": episode | {"outcomes": {"score": [0]}}})


def build_network(description):
    from turnlink.learner.policies.deep_network import DeepNetwork
    from turnlink.learner.policies.network import Scaling, count_output_units
    from turnlink.learner.training.arena import build_signature

    signature = build_signature(description, tuple(description.parameters), None)
    input_count = len(signature.inputs)
    rng = np.random.default_rng(0)
    layers = [rng.normal(0, 0.1, (NETWORK_WIDTH, count + 1)) for count in (input_count, NETWORK_WIDTH)]
    output_weights = rng.normal(0, 0.1, (1, count_output_units(signature), NETWORK_WIDTH + 1))
    return DeepNetwork(signature, Scaling.create_identity(input_count), layers, output_weights)


@contextmanager
def open_client(client):
    """Launch `client`, and yield a function that plays a few episodes in a mode and returns their turn count."""
    from turnlink.learner.imitation.dataset import SignatureAdapter
    from turnlink.learner.reinforcement.exploration import EXPLORATION_CONFIG_DTYPE, ExplorationPolicy
    from turnlink.learner.trajectories.schedule import Schedule
    from turnlink.workflows import load_study
    from turnlink.workflows.execution.connection import open_episode_runner

    is_constant = isinstance(client, dict)
    study = load_study(
        EXAMPLES_DIRECTORY / "python" / "skirmish.study.yaml" if is_constant else client,
        {"reward": "-x"} | ({"simulator": client, "factors": {}} if is_constant else {}),
    )
    with open_episode_runner(study, "turns", 0) as runner:
        network = build_network(runner.description)
        configs = np.array([(0.1, 1, 10, 1)], EXPLORATION_CONFIG_DTYPE)
        noise_stds = np.full(len(network.signature.outputs), 0.3)
        explorer = ExplorationPolicy(SignatureAdapter(network, network.signature), configs, noise_stds)
        schedule = Schedule(np.arange(2 if is_constant else 20, dtype=np.int32), {})
        turn_counts = {}
        for mode in MODES:
            turns = runner.run_episodes(explorer if mode == MODES[2] else network, schedule, "decisions").turns
            turn_counts[mode] = len(np.unique(turns.episode.astype(np.int64) << 32 | turns.turn))

        def play_episodes(mode):
            runner.run_episodes(explorer if mode == MODES[2] else network, schedule, mode != MODES[0] and "decisions")
            return turn_counts[mode]

        yield play_episodes


def measure_turn_microseconds(workload):
    """Call `workload`, which returns its turn count, repeatedly. Return the CPU time of a turn in all processes."""
    children = psutil.Process().children(recursive=True)

    def get_cpu_seconds():
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    start_seconds = get_cpu_seconds()
    end_time = time.monotonic() + MIN_ROUND_SECONDS
    turn_count = 0
    while time.monotonic() < end_time:
        turn_count += workload()
    return 1e6 * (get_cpu_seconds() - start_seconds) / turn_count


def generate_rows():
    with open_pyzmq_echo() as run_echo_turns:
        for name, client in select_benchmarks({name: (name, client) for name, client in CLIENTS.items()}):
            with open_client(client) as play_episodes:
                workloads = [run_echo_turns, *(lambda mode=mode: play_episodes(mode) for mode in MODES)]
                timings = np.array([list(map(measure_turn_microseconds, workloads)) for _ in range(ROUND_COUNT)])
            echo, *costs = np.median(timings, axis=0)
            multiples = np.median(timings[:, 1:] / timings[:, :1], axis=0)
            yield (
                name,
                f"{echo:.0f}",
                *(f"{cost:.0f} ({ratio:.1f})" for cost, ratio in zip(costs, multiples, strict=True)),
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--client", "lists" | "pipe" as client_name]:
            run_list_client(client_name == "pipe")
        case ["--client", dtype]:
            run_episode_client(dtype)
        case _:
            print_table(("client", "echo", *MODES), generate_rows())
