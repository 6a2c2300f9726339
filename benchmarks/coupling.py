"""Microseconds per environment step between two processes, with trivial work at both ends.

Every transport carries the same data: 6 float32 columns for 24 agents one way, and 3 parameters per agent the other.
turnlink converts columns to float64 unless they are declared as float32, so both cases are timed.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgpack
import numpy as np
import zmq

from common import print_table
from turnlink.bridge import (
    Description,
    EndedEpisodes,
    LaunchConfig,
    SimulatorServer,
    State,
    StepResponse,
    episodes,
    run_batch_client,
)
from turnlink.bridge.server.episode_queue import EpisodeQueue

AGENT_COUNT = 24
TURN_COUNT = 5000
BATCHED_TURN_COUNT = 100
BATCHED_EPISODE_COUNT = 2048
COLUMNS = dict(zip(("id", "side", "x", "y", "sensor", "fire"), np.ones((6, AGENT_COUNT), np.float32), strict=True))
PARAMETER_NAMES = ("r", "alpha", "tau")
BASE_DESCRIPTION = {
    "agents": list(COLUMNS),
    "parameters": {name: {"default": 0, "low": 0, "high": 1} for name in PARAMETER_NAMES},
    "outcomes": ["score"],
}
DESCRIPTIONS_BY_DTYPE = {
    "undeclared": BASE_DESCRIPTION,
    "float32": BASE_DESCRIPTION | {"agents": dict.fromkeys(COLUMNS, "float32")},
}
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def measure_step_microseconds(workload, step_count):
    """Return the minimum microseconds per step over five calls of `workload`, which runs `step_count` steps."""
    durations = []
    for _ in range(5):
        start_time = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start_time)
    return min(durations) / step_count * 1e6


def decode_arrays(message, key):
    return {name: np.frombuffer(data, np.float32) for name, data in msgpack.unpackb(message)[key].items()}


def run_pyzmq_simulator(endpoint):
    socket = zmq.Context().socket(zmq.REQ)
    socket.connect(endpoint)
    while True:
        socket.send(msgpack.packb({"agents": {name: column.tobytes() for name, column in COLUMNS.items()}}))
        decode_arrays(socket.recv(), "parameters")


@contextmanager
def open_pyzmq_echo():
    """Start a bare simulator, and yield a function that answers `TURN_COUNT` of its turns and returns that count."""
    socket = zmq.Context().socket(zmq.REP)
    values = np.zeros(AGENT_COUNT, np.float32)
    port = socket.bind_to_random_port("tcp://127.0.0.1")
    simulator_process = SPAWN_CONTEXT.Process(target=run_pyzmq_simulator, args=[f"tcp://127.0.0.1:{port}"])
    simulator_process.start()

    def run_steps():
        for _ in range(TURN_COUNT):
            decode_arrays(socket.recv(), "agents")
            socket.send(msgpack.packb({"parameters": {name: values.tobytes() for name in PARAMETER_NAMES}}))
        return TURN_COUNT

    try:
        yield run_steps
    finally:
        simulator_process.kill()
        socket.close(linger=0)


def benchmark_pyzmq():
    with open_pyzmq_echo() as run_steps:
        return measure_step_microseconds(run_steps, TURN_COUNT)


def create_gymnasium_environment():
    from gymnasium import Env, spaces

    class ConstantEnv(Env):
        def __init__(self):
            # Not class attributes: cloudpickle omits the globals that only a class body reads.
            self.observation_space = spaces.Dict({name: spaces.Box(0, 1, (AGENT_COUNT,)) for name in COLUMNS})
            self.action_space = spaces.Dict({name: spaces.Box(0, 1, (AGENT_COUNT,)) for name in PARAMETER_NAMES})

        def reset(self, seed=None, options=None):
            return COLUMNS, {}

        def step(self, action):
            return COLUMNS, 0.0, False, False, {}

    return ConstantEnv()


def benchmark_gymnasium():
    from gymnasium.vector import AsyncVectorEnv

    environment = AsyncVectorEnv([create_gymnasium_environment])
    actions = dict.fromkeys(PARAMETER_NAMES, np.zeros((1, AGENT_COUNT), np.float32))
    environment.reset()

    def run_steps():
        for _ in range(TURN_COUNT):
            environment.step(actions)

    try:
        return measure_step_microseconds(run_steps, TURN_COUNT)
    finally:
        environment.close()


def run_dm_env_rpc_simulator(port_queue):
    import grpc
    from dm_env_rpc.v1 import dm_env_rpc_pb2 as messages
    from dm_env_rpc.v1 import dm_env_rpc_pb2_grpc as service
    from dm_env_rpc.v1.tensor_utils import pack_tensor, unpack_tensor

    class ConstantServicer(service.EnvironmentServicer):
        def Process(self, requests, context):
            for request in requests:
                for tensor in request.step.actions.values():
                    unpack_tensor(tensor)
                observations = dict(enumerate(map(pack_tensor, COLUMNS.values())))
                yield messages.EnvironmentResponse(step=messages.StepResponse(observations=observations))

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_EnvironmentServicer_to_server(ConstantServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    port_queue.put(port)
    server.wait_for_termination()


def benchmark_dm_env_rpc():
    import grpc
    from dm_env_rpc.v1.connection import Connection
    from dm_env_rpc.v1.dm_env_rpc_pb2 import StepRequest
    from dm_env_rpc.v1.tensor_utils import pack_tensor, unpack_tensor

    port_queue = SPAWN_CONTEXT.Queue()
    simulator_process = SPAWN_CONTEXT.Process(target=run_dm_env_rpc_simulator, args=[port_queue])
    simulator_process.start()
    connection = Connection(grpc.insecure_channel(f"127.0.0.1:{port_queue.get()}"))
    values = np.zeros(AGENT_COUNT, np.float32)
    step_count = TURN_COUNT // 5

    def run_steps():
        for _ in range(step_count):
            actions = {index: pack_tensor(values) for index in range(len(PARAMETER_NAMES))}
            response = connection.send(StepRequest(actions=actions))
            for tensor in response.observations.values():
                unpack_tensor(tensor)

    try:
        return measure_step_microseconds(run_steps, step_count)
    finally:
        simulator_process.kill()


class ZeroParameterHandler:
    """An `EpisodeHandler` that sets every parameter to zero."""

    parameter_names: tuple[str, ...] = PARAMETER_NAMES
    decide_every = 1
    needs_last_state = False

    def begin_episodes(self, episode_indices):
        pass

    def end_episodes(self, episode_indices, state):
        pass

    def compute_parameters(self, state):
        return np.zeros((len(PARAMETER_NAMES), state.agents.shape[1]), np.float32)


class ConstantBatchSimulator:
    """A batched simulator that returns the same state for `BATCHED_TURN_COUNT` turns."""

    capacity = 1024

    def __init__(self, description):
        self.description = Description.from_dict(description)

    def step(self, request):
        if request.start:
            episode_count = len(request.start.episode)
            ones = np.ones(episode_count, np.int32)
            empty_table = np.empty((0, episode_count), np.float32)
            agents = np.ones((len(COLUMNS), AGENT_COUNT * episode_count), np.float32)
            self.state = State(request.start.episode, ones, AGENT_COUNT * ones, empty_table, empty_table, agents)
            self.turn = 0
        self.turn += 1
        if self.turn <= BATCHED_TURN_COUNT:
            return StepResponse(self.state)
        return StepResponse(None, EndedEpisodes(self.state.episode, np.zeros((1, len(self.state.episode)))))


def run_single_episode_simulator(description):
    for episode in episodes(**description):
        for _ in range(TURN_COUNT):
            episode.decide(**COLUMNS)
        episode.finish(score=0)


def benchmark_turnlink(mode, dtype, episode_count, turn_count):
    """Time turnlink's bridge, with this script as the simulator in `mode`, which is "single" or "batched"."""
    with SimulatorServer(launch_config=LaunchConfig([sys.executable, __file__, mode, dtype])) as server:

        def run_steps():
            server.run_episodes(EpisodeQueue(np.arange(episode_count, dtype=np.int32), {}, ZeroParameterHandler(), 1))

        return measure_step_microseconds(run_steps, episode_count * turn_count)


def main():
    timings = {"bare pyzmq and msgpack": benchmark_pyzmq()}
    for dtype in DESCRIPTIONS_BY_DTYPE:
        timings[f"turnlink, 1 episode per message, {dtype}"] = benchmark_turnlink("single", dtype, 1, TURN_COUNT)
    for dtype in DESCRIPTIONS_BY_DTYPE:
        label = f"turnlink, 1,024 episodes per message, {dtype}"
        timings[label] = benchmark_turnlink("batched", dtype, BATCHED_EPISODE_COUNT, BATCHED_TURN_COUNT)
    timings["Gymnasium AsyncVectorEnv"] = benchmark_gymnasium()
    timings["dm_env_rpc"] = benchmark_dm_env_rpc()
    rows = [(label, f"{microseconds:.3g}") for label, microseconds in timings.items()]
    print_table(("transport", "µs per step"), rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["single", dtype]:
            run_single_episode_simulator(DESCRIPTIONS_BY_DTYPE[dtype])
        case ["batched", dtype]:
            run_batch_client([ConstantBatchSimulator(DESCRIPTIONS_BY_DTYPE[dtype]) for _ in range(2)])
        case _:
            main()
