"""Runs a simulator that is defined by a single function on a thread, using the Python client and a real socket."""

import contextlib
import threading

import numpy as np

from tests.support.processes import wait_until
from turnlink.bridge import SimulatorServer, TurnlinkError, episodes
from turnlink.learner import Arena
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature
from turnlink.learner.training.objective import Objective

PUSH_PARAMETERS = {"push": {"default": 0.5, "low": 0, "high": 1}}


@contextlib.contextmanager
def serve_in_thread(play_episode, decide_every=1, thread_count=1, **description):
    """Yield an `EpisodeRunner` connected to a simulator that calls `play_episode(episode)` for each episode.

    The return value of `play_episode` is the outcome `score`, unless it calls `episode.finish` itself. Each of
    `thread_count` threads is a separate simulator.
    """
    description = {"parameters": PUSH_PARAMETERS, "outcomes": ["score"]} | description
    failures = []

    def run_client(endpoint):
        try:
            for episode in episodes(endpoint, **description):
                score = play_episode(episode)
                if episode.final_message is None:
                    episode.finish(score=score)
        except TurnlinkError:
            pass  # the server has either received or sent this error
        except Exception as error:
            failures.append(error)

    with SimulatorServer(deadline=120) as server:
        threads = [
            threading.Thread(target=run_client, args=[server.endpoint], daemon=True) for _ in range(thread_count)
        ]
        for thread in threads:
            thread.start()
        if thread_count > 1:  # a simulator that connects after `close` would wait for its deadline
            wait_until(lambda: len(server._connections) == thread_count)
        yield EpisodeRunner(server, decide_every)
    for thread in threads:
        thread.join()
    assert not failures


def make_runner_arena(runner, budget, view=None, **options):
    """Return an `Arena` on `runner` that adapts every parameter and maximizes `score`."""
    description = runner.coupling.description
    signature = build_signature(description, tuple(description.parameters), view)
    return Arena(
        runner, signature, budget, np.random.default_rng(0), objective=Objective("score", success=None), **options
    )
