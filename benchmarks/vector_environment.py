"""The cost of a step through `make_vector_env` and through Gymnasium's `AsyncVectorEnv`, on the same Python model.

Usage: python benchmarks/vector_environment.py

The model is Gymnasium's CartPole without wrappers, with one process per worker. All take random actions, so an episode
lasts about 22 steps and the cost includes the automatic resets. `AsyncVectorEnv` runs one model per process. turnlink
does so with the client `episodes`, and runs several per process with `run_batch_client`.
"""

import json
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AsyncVectorEnv

from turnlink.bridge import Description, EndedEpisodes, State, StepResponse, episodes, run_batch_client

WORKER_COUNTS = (2, 8)
BATCH_SIZE = 16  # episodes per worker
STEP_COUNT = 2000
ROUND_COUNT = 7


DESCRIPTION = {
    "agents": ["reward"],
    "vectors": {"observation": 4},
    "reward": "reward",
    "parameters": {"action": {"choices": [0, 1]}},
    "outcomes": ["score"],
}


def run_single_simulator():
    model = CartPoleEnv()
    for episode in episodes(**DESCRIPTION):
        observation, _ = model.reset(seed=episode.seed)
        reward = score = 0.0
        is_terminated = False
        while not is_terminated:
            action = episode.decide(observation=observation[None], reward=reward)["action"]
            observation, reward, is_terminated, _, _ = model.step(int(action[0]))
            score += reward
        episode.finish({"observation": observation[None], "reward": reward}, score=score)


class BatchSimulator:
    """Steps a separate model object for each episode, one after another."""

    capacity = 2 * BATCH_SIZE

    def __init__(self):
        self.description = Description.from_dict(DESCRIPTION)
        self._running = []  # (episode, model, score, observation)
        self._idle_models = [CartPoleEnv() for _ in range(self.capacity)]

    def step(self, request):
        running, ended = [], []
        for (episode, model, score, _), action in zip(self._running, request.values.ravel().tolist(), strict=True):
            observation, reward, is_terminated, _, _ = model.step(int(action))
            (ended if is_terminated else running).append((episode, model, score + reward, observation))
        self._idle_models += [model for _, model, _, _ in ended]
        for episode, seed in zip(*request.start[:2], strict=True) if request.start else ():
            model = self._idle_models.pop()
            running.append((episode, model, 0.0, model.reset(seed=int(seed))[0]))
        self._running = running
        ended_episodes = None
        if ended:
            final_state = self._build_state(ended)
            ended_episodes = EndedEpisodes(final_state.episode, np.array([[entry[2] for entry in ended]]), final_state)
        return StepResponse(self._build_state(running) if running else None, ended_episodes)

    def _build_state(self, entries):
        episode_ids, _, scores, observations = zip(*entries, strict=True)
        counts = np.ones(len(entries), np.int32)
        agents = np.vstack([np.sign(scores), np.transpose(observations)])  # every step has the reward 1
        empty_table = np.empty((0, len(entries)))
        return State(np.array(episode_ids, np.int32), counts, counts, empty_table, empty_table, agents)


def create_turnlink_environment(directory, worker_count, batch_size=1):
    from turnlink.workflows import make_vector_env

    command = [sys.executable, str(Path(__file__).resolve()), "single" if batch_size == 1 else "batched"]
    simulator = {"command": command, "workers": worker_count}
    study_path = Path(tempfile.mkdtemp(dir=directory), "cartpole.study.yaml")
    study_path.write_text(json.dumps({"simulator": simulator}), encoding="utf-8")
    return make_vector_env(study_path, worker_count * batch_size)


def measure_step_microseconds(environment, step_count):
    """Return the mean time of a vector step, divided by the number of sub-environments."""
    actions = np.random.default_rng(0).integers(2, size=(step_count, environment.num_envs))
    start_time = time.perf_counter()
    for step_actions in actions:
        environment.step(step_actions)
    return 1e6 * (time.perf_counter() - start_time) / actions.size


def compare_environments(worker_count):
    """Return the median result of `measure_step_microseconds` for each column of the table, over alternating rounds."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        environments = [stack.enter_context(closing(AsyncVectorEnv([CartPoleEnv] * worker_count)))]
        for batch_size in (1, BATCH_SIZE):
            environment = create_turnlink_environment(directory, worker_count, batch_size)
            environments.append(stack.enter_context(closing(environment)))
        for environment in environments:
            environment.reset(seed=0)
            measure_step_microseconds(environment, 100)  # loads the kernels
        timings = [
            [measure_step_microseconds(environment, STEP_COUNT) for environment in environments]
            for _ in range(ROUND_COUNT)
        ]
    return np.median(timings, axis=0)


def main():
    from common import print_table

    print("Microseconds per step of one sub-environment")
    header = ("workers", "`AsyncVectorEnv`", "`make_vector_env`", f"the same, {BATCH_SIZE} episodes per worker")
    rows = ((count, *(f"{value:.0f}" for value in compare_environments(count))) for count in WORKER_COUNTS)
    print_table(header, rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["single"]:
            run_single_simulator()
        case ["batched"]:
            run_batch_client([BatchSimulator()])
        case _:
            main()
