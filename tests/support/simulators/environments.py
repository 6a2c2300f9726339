"""Small PettingZoo and Gymnasium environments for testing the adapters."""

import random

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(np.array([[0, 1e9], [-np.inf, 2]]), np.array([[1e-15, 1e9 + 1], [np.inf, 2]]), dtype=np.float64),
    "integer": spaces.Box(-3, 200, (), np.int16),
    "multi_discrete": spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]),
    "multi_binary": spaces.MultiBinary(2),
    "nested": spaces.Dict({"go to": spaces.Tuple([spaces.Discrete(2), spaces.Box(1, np.inf, (1,))])}),
}
ACTION_MASKS = {
    "discrete": np.int8([0, 1, 0]),
    "multi_discrete": np.int8([0, 1, 1, 0, 0]),
    "multi_binary": np.int8([1, 0]),
    "nested": {"go to": (np.int8([0, 1]), None)},
}
ALLOWED_ACTIONS = {"discrete": 0, "multi_discrete": [[6, -1]], "multi_binary": [1, 0]}
"""The only action that each agent's mask allows."""


class HeterogeneousEnv(pettingzoo.ParallelEnv):
    """A three-turn environment with one agent per entry of `ACTION_SPACES`, which asserts that actions are valid.

    Each reward is the turn number. The agent `discrete` has its mask in its observation, and terminates after the
    first turn. The other agents have masks only on the second turn, in their infos.
    """

    render_mode = None

    def __init__(self):
        self.metadata = {"name": "heterogeneous"}
        self.possible_agents = list(ACTION_SPACES)

    def action_space(self, agent):
        return ACTION_SPACES[agent]

    def observation_space(self, agent):
        if agent == "discrete":
            return spaces.Dict(observation=spaces.Discrete(4), action_mask=spaces.MultiBinary(3))
        return spaces.Box(0, np.inf, (1,), np.float64)

    def reset(self, seed=None, options=None):
        self.agents = list(ACTION_SPACES)
        self.turn = 0
        return self._build_observations_and_infos()

    def _build_observations_and_infos(self):
        observations = {agent: np.array([1.8e9 + self.turn]) for agent in self.agents}
        if "discrete" in observations:
            observations["discrete"] = {"observation": self.turn, "action_mask": ACTION_MASKS["discrete"]}
        infos = {agent: {"action_mask": ACTION_MASKS.get(agent)} if self.turn == 1 else {} for agent in self.agents}
        return observations, infos

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        for agent, action in actions.items():
            assert ACTION_SPACES[agent].contains(action), (agent, action)
            if agent == "discrete" or (self.turn == 1 and agent in ALLOWED_ACTIONS):
                assert np.array_equal(action, ALLOWED_ACTIONS[agent]), (agent, action)
        if self.turn == 1:
            assert actions["nested"]["go to"][0] == 1
        self.turn += 1
        observations, infos = self._build_observations_and_infos()
        terminations = {agent: agent == "discrete" for agent in actions}
        truncations = dict.fromkeys(actions, self.turn == 3)
        self.agents = [agent for agent in actions if not terminations[agent] and not truncations[agent]]
        infos = {agent: info | {"turn": self.turn} for agent, info in infos.items()}
        return observations, dict.fromkeys(actions, self.turn), terminations, truncations, infos


def parallel_env(use_aec=False):
    return parallel_to_aec(HeterogeneousEnv()) if use_aec else HeterogeneousEnv()


class EchoEnv(gymnasium.Env):
    """A one-turn environment whose reward equals the action."""

    observation_space = spaces.Box(0, 1, (2, 2))
    action_space = spaces.Box(1e9, 1e9 + 1, (1,), np.float64)

    def reset(self, seed=None, options=None):
        return np.float32([[0, 0.25], [0.5, 1]]), {}

    def step(self, action):
        return self.reset()[0], action[0], True, False, {}


class GlobalRandomEnv(EchoEnv):
    """A one-turn environment that reports a sample of each generator that its `reset` does not seed."""

    def __init__(self):
        self.construction_sample = random.random() + np.random.random()

    def reset(self, seed=None, options=None):
        self.samples = {
            "construction": self.construction_sample,
            "python": random.random(),
            "numpy": np.random.random(),
            "own": self.np_random.random(),
            "observation_space": self.observation_space.sample().sum(),
            "action_space": self.action_space.sample(),
        }
        return np.zeros((2, 2), np.float32), {}

    def step(self, action):
        return np.zeros((2, 2), np.float32), 0, True, False, self.samples


class EndlessEnv(gymnasium.Env):
    """An environment that never ends. Its reward is `gain`, and its `info` reports its settings and step count."""

    action_space = spaces.Discrete(2)

    def __init__(self, gain: float = 1, size=1, is_windy=False, weather="dry"):
        self.observation_space = spaces.Box(0, 1, (len(range(size)),))
        self.gain = gain
        self.settings = {"is_windy": is_windy, "is_wet": weather == "wet"}

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return self.observation_space.sample(), {"start": (options or {}).get("start", -1), "cost": 100}

    def step(self, action):
        self.step_count += 1
        info = {"cost": np.float32(2), "score": self.step_count, "settings": {**self.settings}, "label": "text"}
        return self.observation_space.sample(), self.gain, False, False, info | ({"has acted": True} if action else {})


gymnasium.register("Echo-v0", EchoEnv)
gymnasium.register("Endless-v0", EndlessEnv, max_episode_steps=2)
if hasattr(pettingzoo, "register"):  # PettingZoo 1.24 has no registry
    pettingzoo.register("parallel", "Heterogeneous-v0", parallel_env)
    pettingzoo.register("aec", "HeterogeneousAec-v0", parallel_env, kwargs={"use_aec": True})
