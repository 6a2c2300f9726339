"""A simulator as a Gymnasium environment or vector environment, in which one action sets all controlled agents."""

from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.utils.seeding import np_random
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...learner.rollout.action_codec import ActionCodec
from ...learner.rollout.step_arrays import StepArrays
from .session import EnvironmentSession


class _JointEpisodes:
    """Presents all agents of each of `episode_count` episodes as one. A single agent has no agent axis."""

    def __init__(self, session: EnvironmentSession, episode_count: int) -> None:
        self._session = session
        self._codec = ActionCodec(session.signature)
        self._batch_shape = episode_count, session.agent_count
        self._has_agent_axis = session.agent_count > 1
        self.observation_space = session.build_observation_space(*[session.agent_count] * self._has_agent_axis)
        self.action_space: Space[Any] = self._codec.build_space()
        if self._has_agent_axis:
            self.action_space = batch_space(self.action_space, session.agent_count)

    def convert_observations(self, step: StepArrays) -> tuple[NDArray[Any], dict[str, Any]]:
        """Return the observations and the info arrays of `step`, each indexed by episode first."""
        agents = slice(None) if self._has_agent_axis else 0
        infos: dict[str, Any] = {"alive": step.active.copy()} if self._has_agent_axis else {}
        if step.action_mask is not None:
            infos["action_mask"] = step.action_mask[:, agents].astype(np.int8)
        return step.observations[:, agents].copy(), infos

    def apply_actions(self, actions: Any) -> StepArrays:
        return self._session.advance_episodes(self._codec.decode_actions(actions, self._batch_shape))

    def compute_rewards(self, step: StepArrays) -> NDArray[np.float64]:
        """Return each episode's team reward, or the sum of its agents' rewards."""
        if self._has_agent_axis and not self._session.is_team_reward:
            return np.asarray(step.rewards.sum(axis=1))
        return step.rewards[:, 0]


class SimulatorEnvironment(Env[Any, Any]):
    """The result of `make_env`.

    Attributes:
        inputs: The name of each element on the last axis of an observation.
        outputs: The name of the parameter that each element on the last axis of an action sets.
    """

    def __init__(self, session: EnvironmentSession) -> None:
        self._session = session
        self._episodes = _JointEpisodes(session, 1)
        self._is_ended = False
        self.observation_space = self._episodes.observation_space
        self.action_space = self._episodes.action_space
        self.inputs = session.signature.inputs
        self.outputs = tuple(session.signature.outputs)
        self.np_random = session.rng

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode. `options={"factors": {name: value}}` sets factors for it."""
        super().reset(seed=seed)
        step = self._session.start_episodes([self.np_random], options)
        self._is_ended = False
        return self._convert_observation(step)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Run the episode to its next decision. The `info` of its last step has its outcomes."""
        if self._is_ended:
            raise TurnlinkError("`step` was called after the episode ended; call `reset` first")
        step = self._episodes.apply_actions(action)
        observation, info = self._convert_observation(step)
        self._is_ended = bool(step.ended[0])
        is_truncated = False
        if self._is_ended:
            outcomes, truncated_mask = self._session.finish_episodes(step, np.zeros(1, np.intp))
            info = {name: column.item() for name, column in outcomes.items()} | info
            is_truncated = bool(truncated_mask[0])
        reward = self._episodes.compute_rewards(step).item()
        return observation, reward, self._is_ended and not is_truncated, is_truncated, info

    def close(self) -> None:
        self._session.close()

    def _convert_observation(self, step: StepArrays) -> tuple[Any, dict[str, Any]]:
        observations, infos = self._episodes.convert_observations(step)
        return observations[0], {name: array[0] for name, array in infos.items()}


class SimulatorVectorEnvironment(VectorEnv[Any, Any, Any]):
    """The result of `make_vector_env`. `inputs` and `outputs` are as in `SimulatorEnvironment`."""

    def __init__(self, session: EnvironmentSession, num_envs: int) -> None:
        self._session = session
        self._episodes = _JointEpisodes(session, num_envs)
        self._rngs = session.rng.spawn(num_envs)
        self._ended_indices = np.empty(0, np.intp)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self.single_observation_space = self._episodes.observation_space
        self.single_action_space = self._episodes.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.inputs = session.signature.inputs
        self.outputs = tuple(session.signature.outputs)

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode in every sub-environment. Sub-environment `i` gets the seed `seed + i`, or `seed[i]`.

        `options={"factors": {name: value}}` sets factors for all episodes until the next call.
        """
        if options and "reset_mask" in options:
            raise TurnlinkError("the option `reset_mask` is not supported; an ended episode is reset by the next step")
        if seed is not None:
            seeds = seed if isinstance(seed, list | tuple) else range(seed, seed + self.num_envs)
            if len(seeds) != self.num_envs:
                raise TurnlinkError(f"`seed` has {len(seeds)} elements; expected num_envs = {self.num_envs}")
            super().reset(seed=seeds[0])
            self._rngs = [np_random(episode_seed)[0] for episode_seed in seeds]
        step = self._session.start_episodes(self._rngs, options)
        self._ended_indices = np.empty(0, np.intp)
        return self._convert_observations(step)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Run every episode to its next decision. One that ended in the previous step is replaced by a new one."""
        if len(self._ended_indices):
            self._session.restart_episodes(self._ended_indices, self._rngs)
            self._ended_indices = self._ended_indices[:0]
        step = self._episodes.apply_actions(actions)
        observations, infos = self._convert_observations(step)
        terminations = step.ended
        truncations = np.zeros(self.num_envs, bool)
        self._ended_indices = ended_indices = step.ended.nonzero()[0]
        if len(ended_indices):
            outcomes, truncations[ended_indices] = self._session.finish_episodes(step, ended_indices)
            terminations = step.ended & ~truncations
            for name in outcomes.keys() - infos.keys():
                infos[name] = np.zeros(self.num_envs)
                infos[name][ended_indices] = outcomes[name]
                infos[f"_{name}"] = step.ended.copy()
        return observations, self._episodes.compute_rewards(step), terminations, truncations, infos

    def close_extras(self, **kwargs: Any) -> None:
        self._session.close()

    def _convert_observations(self, step: StepArrays) -> tuple[Any, dict[str, Any]]:
        observations, infos = self._episodes.convert_observations(step)
        return observations, infos | {f"_{name}": np.ones(self.num_envs, bool) for name in infos}
