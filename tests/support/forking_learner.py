"""A learner whose `LaunchConfig` has a `fork_target`. Usage: `python -m tests.support.forking_learner SCENARIO`.

Unless the scenario says otherwise, it runs three episodes and prints how the worker of each was started.
"""

import os
import secrets
import socket
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import psutil
import zmq

START_METHODS = ("fork", "command")


def run_simulator(start_method, scenario):
    """Report the index of `start_method` as the outcome of each episode."""
    from turnlink.bridge import episodes

    if scenario == "non-ascii-output":
        sys.exit("modèle")
    if scenario == "slow-bind":
        with socket.socket(socket.AF_UNIX) as probe_socket:  # unlike ZeroMQ, this fails if the endpoint is not bound
            probe_socket.connect(os.environ["TURNLINK_ENDPOINT"].replace("ipc://@", "\0"))
    for episode in episodes(agents=["x"], outcomes=["start_method"]):
        episode.finish(start_method=START_METHODS.index(start_method))
        if scenario == "relaunch" and start_method == "fork":
            break


def run_learner(scenario, stack):
    import numpy as np

    from turnlink.bridge import LaunchConfig, PeerError, SimulatorServer, TurnlinkError
    from turnlink.bridge.conformance.tracing import TraceRecorder
    from turnlink.bridge.server.episode_queue import EpisodeQueue
    from turnlink.bridge.server.listener import Listener

    def bind_slowly(*arguments):
        time.sleep(1)
        return Listener(*arguments)

    endpoint = f"ipc://@turnlink-test-{secrets.token_hex(8)}"
    command = [sys.executable, "-P", __file__, scenario, "--simulator"]
    launch_config = LaunchConfig(command, fork_target=partial(run_simulator, "fork", scenario))
    match scenario:
        case "python-thread":
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        case "native-thread":
            context = stack.enter_context(zmq.Context())
            stack.enter_context(context.socket(zmq.PAIR))  # the first socket starts the I/O threads
        case "wildcard-port":
            endpoint = "tcp://127.0.0.1:*"
        case "slow-bind":
            stack.enter_context(patch("turnlink.bridge.server.simulator_server.Listener", bind_slowly))
        case "failed-bind":
            occupying_socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            endpoint = f"tcp://127.0.0.1:{occupying_socket.getsockname()[1]}"
    try:
        with SimulatorServer(endpoint, launch_config, deadline=60) as server:
            recorder = TraceRecorder(server.description, {}, episode_count=3, max_turns=1)
            queue = EpisodeQueue(np.arange(3, dtype=np.int32), {}, recorder, outcome_count=1)
            server.run_episodes(queue)
        print(*(START_METHODS[int(index)] for index in queue.outcomes[0]))
    except PeerError as error:
        print(ascii(str(error).splitlines()[-1]))
    except TurnlinkError:
        print("child processes:", len(psutil.Process().children()))


if __name__ == "__main__":
    from turnlink.common.process import limit_blas_threads

    limit_blas_threads()  # must precede the import of NumPy, which would otherwise start threads
    if "--simulator" in sys.argv:
        run_simulator("command", sys.argv[1])
    else:
        with ExitStack() as exit_stack:
            run_learner(sys.argv[1], exit_stack)
