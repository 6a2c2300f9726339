"""Invariance of training to the offset and scale of inputs and outputs."""

import json
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.scenarios import make_schedule
from tests.support.threaded_simulator import make_runner_arena, serve_in_thread
from turnlink.bridge import (
    Description,
    EndedEpisodes,
    InProcess,
    State,
    StepResponse,
)
from turnlink.common import plugins
from turnlink.learner import RuleList
from turnlink.learner.policies import Condition, Rule
from turnlink.learner.policies.serialization import deserialize_policy, serialize_policy
from turnlink.learner.rollout.episode_runner import EpisodeRunner


class AffineTransform(NamedTuple):
    offset: float
    scale: float

    def transform_values(self, fractions):
        return self.offset + self.scale * fractions


class TrackingSimulator:
    """One agent observes `signal` once, and should set `push` to the same fraction of its range."""

    capacity = 512

    def __init__(self, signal_transform, push_transform):
        self._signal_transform = signal_transform
        self._push_transform = push_transform
        low = push_transform.offset
        push_parameter = {"default": low, "low": low, "high": low + push_transform.scale}
        self.description = Description.from_dict(
            {"agents": ["signal"], "parameters": {"push": push_parameter}, "outcomes": ["score"]}
        )
        self._episodes = None
        self._target_fractions = None

    def step(self, request):
        state = ended_episodes = None
        if self._episodes is not None:
            fractions = (request.values[0] - self._push_transform.offset) / self._push_transform.scale
            ended_episodes = EndedEpisodes(self._episodes, -np.abs(fractions - self._target_fractions)[None])
            self._episodes = None
        if start := request.start:
            self._episodes = start.episode
            self._target_fractions = start.seed * 0.6180339887498949 % 1
            ones = np.ones_like(start.episode)
            empty_table = np.empty((0, len(start.episode)))
            signals = self._signal_transform.transform_values(self._target_fractions[None])
            state = State(start.episode, ones, ones, empty_table, empty_table, signals)
        return StepResponse(state, ended_episodes)


def make_step_teacher(signature, signal_transform, push_transform):
    """Return rules that approximate the optimal policy with three steps."""
    rules = []
    for index in range(3):
        threshold = signal_transform.offset + signal_transform.scale * (index + 1) / 3
        conditions = (Condition.on("signal", "<", threshold),) if index < 2 else ()
        rules.append(Rule(conditions, (push_transform.offset + push_transform.scale * (index + 0.5) / 3,)))
    return RuleList(signature, [rules])


def compute_trained_score(method_name, signal_transform, push_transform):
    """Train a policy, and return its mean score after a JSON round trip."""
    runner = EpisodeRunner(InProcess(TrackingSimulator(signal_transform, push_transform)))
    method = plugins.load_plugin("method", method_name)()
    arena = make_runner_arena(runner, 3000)
    if method.accepts_teacher:
        teacher = make_step_teacher(arena.signature, signal_transform, push_transform)
        arena = make_runner_arena(runner, 600, teacher=teacher)
    policy = deserialize_policy(json.loads(json.dumps(serialize_policy(method.train(arena)))))
    return runner.run_episodes(policy, make_schedule(500)).outcomes["score"].mean()


def make_transforms():
    """Return three extreme transforms and three random ones."""
    rng = np.random.default_rng(14)
    scales = 10.0 ** rng.uniform(-18, 12, 3)
    offsets = scales * rng.choice([-1, 1], 3) * 10.0 ** rng.uniform(2, 9, 3)
    pairs = [(1e9 - 1, 2.0), (0.0, 1e-15), (0.0, 1e9), *zip(offsets.tolist(), scales.tolist(), strict=True)]
    return [AffineTransform(*pair) for pair in pairs]


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["strategy", "pareto-de", "q-learning", "emas", "hmm"])
def test_trained_score_is_invariant_to_offset_and_scale(method_name):
    identity = AffineTransform(0.0, 1.0)
    expected = compute_trained_score(method_name, identity, identity)
    assert expected > -0.2  # the best constant scores -0.25
    transforms = make_transforms()
    for signal_transform, push_transform in zip(transforms, reversed(transforms), strict=True):
        score = compute_trained_score(method_name, signal_transform, push_transform)
        assert score == pytest.approx(expected, abs=0.02), (signal_transform, push_transform)


def test_timestamp_input_without_declared_dtype_is_learned():
    def play_episode(episode):
        seconds = np.random.default_rng(episode.seed).uniform(0, 60)
        return (episode.decide(now=[1.8e9 + seconds])["push"][0] > 0.5) == (seconds > 30)

    with serve_in_thread(play_episode, agents=["now"]) as runner:
        policy = plugins.load_plugin("method", "strategy")().train(make_runner_arena(runner, 600))
        assert runner.run_episodes(policy, make_schedule(200)).outcomes["score"].mean() > 0.9
