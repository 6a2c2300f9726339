"""A simulator with one decision per agent and a known optimal policy, at any offset and scale of its inputs."""

import numpy as np

from tests.support.scripted_simulator import make_simulator_arena
from turnlink.bridge import Description, EndedEpisodes, State, StepResponse
from turnlink.learner import Network, Scaling

IDENTITY_TRANSFORM = (0.0, 1.0)
EXTREME_TRANSFORMS = [((1e9, 1.0), (0.0, 1e-15)), ((0.0, 1e-15), (-1e9, 1.0)), ((0.0, 1e9), (0.0, 1e9))]
"""Pairs of (offset, scale): the first for the input `a` and the parameter `push`, the second for the input `b`."""


class ContextualBandit:
    """Each agent observes `a` and `b` once, and sets `push` and `gear`.

    `compute_score(a, b, push, gear)` receives `a`, `b` and `push` as fractions of their ranges.
    """

    capacity = 256

    def __init__(
        self,
        compute_score,
        a_transform=IDENTITY_TRANSFORM,
        b_transform=IDENTITY_TRANSFORM,
        agent_count=16,
        has_masks=False,
    ):
        self._compute_score = compute_score
        self._agent_count = agent_count
        self._has_masks = has_masks
        self._pending = None
        self.offsets, self.scales = np.array([a_transform, b_transform]).T[:, :, None]
        push = {"default": a_transform[0], "low": a_transform[0], "high": sum(a_transform)}
        parameters = {"push": push, "gear": {"choices": [0, 1, 2], "default": 0}}
        description = {"agents": ["a", "b"], "parameters": parameters, "outcomes": ["score"]}
        self.description = Description.from_dict(description | ({"masks": {"gear": "open"}} if has_masks else {}))

    def step(self, request):
        running = ended = None
        if self._pending:
            episodes, input_fractions = self._pending
            parameters = dict(zip(request.parameters, request.values, strict=True))
            push_fractions = (parameters["push"] - self.offsets[0]) / self.scales[0]
            scores = self._compute_score(*input_fractions, push_fractions, parameters["gear"])
            ended = EndedEpisodes(episodes, scores.reshape(1, len(episodes), -1).mean(axis=2))
            self._pending = None
        if start := request.start:
            samples = np.hstack([np.random.default_rng(seed).random((5, self._agent_count)) for seed in start.seed])
            self._pending = (start.episode, samples[:2])
            ones = np.ones_like(start.episode)
            masks = [(samples[2:] > 0.6) | (samples[2:] == samples[2:].max(axis=0))] if self._has_masks else []
            no_columns = np.empty((0, len(ones)))
            agents = np.vstack([self.offsets + self.scales * samples[:2], *masks])
            running = State(start.episode, ones, self._agent_count * ones, no_columns, no_columns, agents)
        return StepResponse(running, ended)


def compute_threshold_score(a, b, push, gear):
    """Return a score that is highest for `push` = 1 where `a` > 0.6, and `gear` = 2 where `a` + `b` > 1, else 0."""
    return -np.abs(push - (a > 0.6)) - (gear != 2 * (a + b > 1))


def make_teacher_network(bandit):
    """Return a network that is nearly optimal for `compute_threshold_score` at the scale of `bandit`."""
    centers = (bandit.offsets + bandit.scales / 2)[:, 0]
    scaling = Scaling(centers, bandit.scales[:, 0], bandit.offsets + bandit.scales * [0, 1])
    output_weights = np.array([[[20, 0, 0, -2], [0, 0, 0, 0], [0, 0, 0, -9], [5, 5, 1, -0.5]]])
    return Network(make_simulator_arena(bandit, 0).signature, scaling, np.array([[[1, 1, 0]]]), output_weights)
