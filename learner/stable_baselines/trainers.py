"""The loops that feed stepped episodes to a model, in which every agent's decisions are transitions of one policy.

They replace the library's `collect_rollouts`, which needs a constant number of agents. The networks, the buffers and
the gradient updates are the library's own.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from ...bridge.protocol.step_data import BoolArray, FloatArray
from ..policies import DeepNetwork, Signature
from ..rollout.action_codec import ActionCodec
from ..training.arena import Arena
from ..training.stepped_episode import SteppedEpisode
from .models import convert_model
from .normalizer import Normalizer


class Transition(NamedTuple):
    """One agent's decision, with the reward up to its next one.

    Attributes:
        is_terminal: Whether no reward follows, so that `next_observation` has no meaning.
        is_last: Whether the agent has no later decision in the episode, through termination or truncation.
    """

    observation: FloatArray
    action: NDArray[Any]
    reward: float
    next_observation: FloatArray
    is_terminal: bool
    is_last: bool


class ModelTrainer(ABC):
    """Trains `model`, a result of `create_model` for `signature`, on one episode at a time."""

    def __init__(self, model: Any, signature: Signature, normalizes: bool) -> None:
        self.model = model
        self._signature = signature
        self._codec = ActionCodec(signature)
        self._normalizer = Normalizer(model.get_vec_normalize_env(), normalizes)
        self._trajectories: defaultdict[int, list[Transition]] = defaultdict(list)
        """The transitions of each agent of the current episode that the model has not received yet."""

    def build_policy(self) -> DeepNetwork:
        """Return a copy of the current deterministic policy."""
        return convert_model(self.model, self._signature, self._normalizer.scaling)

    def train_on_episode(self, arena: Arena, remaining_fraction: float) -> None:
        """Play one episode of `arena`. `remaining_fraction`, from 1 down to 0, drives the model's schedules."""
        self.model._current_progress_remaining = remaining_fraction
        decisions: dict[int, tuple[FloatArray, NDArray[Any]]] = {}  # each agent's latest observation and action
        rewards = defaultdict[int, float](float)  # since that decision
        returns = defaultdict[int, float](float)
        with SteppedEpisode(arena) as episode:
            observations = self._add_observations(episode.observations)
            while not episode.is_ended:
                actions = self._sample_actions(observations, episode.allowed)
                decisions.update(zip(episode.agents.tolist(), zip(observations, actions, strict=True), strict=True))
                episode.step(self._codec.decode_actions(actions, (len(actions),)))
                for agent in np.flatnonzero(episode.rewards).tolist():
                    rewards[agent] += episode.rewards[agent]
                observations = self._add_observations(episode.observations)
                next_observations = dict(zip(episode.agents.tolist(), observations, strict=True))
                agents = [
                    agent for agent in (decisions if episode.is_ended else next_observations) if agent in decisions
                ]
                for agent in agents:
                    observation, action = decisions.pop(agent)
                    reward = rewards.pop(agent, 0.0)
                    returns[agent] = self.model.gamma * returns[agent] + reward
                    is_terminal = episode.is_ended and not (episode.is_truncated and agent in next_observations)
                    next_observation = next_observations.get(agent, observation)
                    self._trajectories[agent].append(
                        Transition(observation, action, reward, next_observation, is_terminal, episode.is_ended)
                    )
                if agents:
                    self.model.num_timesteps += len(agents)
                    self._normalizer.add_returns([returns[agent] for agent in agents])
                    self._process_step(len(agents), episode.is_ended)

    def finish_training(self) -> None:  # noqa: B027
        """Learn from the transitions that have not been used yet."""

    def _add_observations(self, observations: FloatArray) -> FloatArray:
        """Update the normalizer, and return `observations` in the form in which the model's buffer stores them."""
        if len(observations):
            self._normalizer.add_observations(observations)
        return observations

    @abstractmethod
    def _sample_actions(self, observations: FloatArray, allowed: BoolArray) -> NDArray[Any]:
        """Return an exploratory action for each row of `observations`, a result of `_add_observations`."""

    @abstractmethod
    def _process_step(self, transition_count: int, is_episode_end: bool) -> None:
        """Handle a step that added `transition_count` transitions, and update the model if that is due."""


class OnPolicyTrainer(ModelTrainer):
    """Updates a PPO model after every `n_steps` transitions, counted over all agents."""

    def __init__(self, model: Any, signature: Signature, normalizes: bool) -> None:
        super().__init__(model, signature, normalizes)
        self._segments: list[list[Transition]] = []
        self._transition_count = 0

    def _add_observations(self, observations: FloatArray) -> FloatArray:
        return self._normalizer.normalize_observations(super()._add_observations(observations))

    def _sample_actions(self, observations: FloatArray, allowed: BoolArray) -> NDArray[Any]:
        policy = self.model.policy
        policy.set_training_mode(False)
        with torch.no_grad():
            distribution = policy.get_distribution(torch.as_tensor(observations))
            if not allowed.all():
                # The policy file takes the best allowed choice, so training must choose among the allowed ones too.
                parts = distribution.distribution
                logits = torch.cat([part.logits for part in (parts if isinstance(parts, list) else [parts])], dim=1)
                distribution = distribution.proba_distribution(logits.masked_fill(~torch.as_tensor(allowed), -np.inf))
            return np.asarray(distribution.sample().numpy())

    def _process_step(self, transition_count: int, is_episode_end: bool) -> None:
        self._transition_count += transition_count
        is_update_due = self._transition_count >= self.model.n_steps
        if is_episode_end or is_update_due:
            self._segments += self._trajectories.values()
            self._trajectories.clear()
        if is_update_due:
            self._update_model()

    def finish_training(self) -> None:
        if self._transition_count > 1:
            self._update_model()

    def _update_model(self) -> None:
        """Fill a rollout buffer with the segments, one after another, and run the library's update."""
        model = self.model
        transitions = [transition for segment in self._segments for transition in segment]
        observations, actions, rewards, next_observations, terminal_mask, _ = map(
            np.array, zip(*transitions, strict=True)
        )
        last_rows = np.cumsum(list(map(len, self._segments))) - 1
        with torch.no_grad():
            values, log_probabilities, _ = model.policy.evaluate_actions(
                torch.as_tensor(observations), torch.as_tensor(actions)
            )
            last_values = model.policy.predict_values(torch.as_tensor(next_observations[last_rows])).numpy()[:, 0]
        # A segment that is cut off is bootstrapped through its last reward, as the library does after a time limit.
        rewards = self._normalizer.normalize_rewards(rewards)
        rewards[last_rows] += model.gamma * last_values * ~terminal_mask[last_rows]
        buffer = model.rollout_buffer = RolloutBuffer(
            len(transitions), model.observation_space, model.action_space, "cpu", model.gae_lambda, model.gamma
        )
        start_mask = np.isin(np.arange(len(transitions)), [0, *(last_rows + 1)])
        for row in np.arange(len(transitions))[:, None]:
            buffer.add(
                observations[row], actions[row], rewards[row], start_mask[row], values[row], log_probabilities[row]
            )
        buffer.compute_returns_and_advantage(torch.zeros(1), np.ones(1, bool))
        model.train()
        self._segments = []
        self._transition_count = 0


class OffPolicyTrainer(ModelTrainer):
    """Trains a SAC, TD3 or DQN model. As in a vector environment, `train_freq` counts a step of all agents once."""

    def __init__(self, model: Any, signature: Signature, normalizes: bool) -> None:
        super().__init__(model, signature, normalizes)
        self._elapsed_count = 0  # since the last update, in the unit of `train_freq`
        self._transition_count = 0

    def _sample_actions(self, observations: FloatArray, allowed: BoolArray) -> NDArray[Any]:
        # A masked choice is stored as it is, so that DQN learns the value of the choice that replaces it.
        model = self.model
        model.policy.set_training_mode(False)
        model._last_obs = self._normalizer.normalize_observations(observations)
        noise = model.action_noise and (lambda: np.array([model.action_noise() for _ in observations]))
        return np.asarray(model._sample_action(model.learning_starts, noise, len(observations))[1])

    def _process_step(self, transition_count: int, is_episode_end: bool) -> None:
        model = self.model
        # A buffer for n-step returns needs each agent's transitions in consecutive rows.
        if model.n_steps == 1 or is_episode_end:
            for trajectory in self._trajectories.values():
                for observation, action, reward, next_observation, is_terminal, is_last in trajectory:
                    infos = [{"TimeLimit.truncated": is_last and not is_terminal}]
                    model.replay_buffer.add(observation, next_observation, action, reward, is_last, infos)
                    model._on_step()
            self._trajectories.clear()
        self._transition_count += transition_count
        self._elapsed_count += model.train_freq.unit is TrainFrequencyUnit.STEP or is_episode_end
        if self._elapsed_count < model.train_freq.frequency:
            return
        gradient_step_count = model.gradient_steps if model.gradient_steps >= 0 else self._transition_count
        if model.num_timesteps > model.learning_starts and gradient_step_count and model.replay_buffer.size():
            model.train(gradient_steps=gradient_step_count, batch_size=model.batch_size)
        self._elapsed_count = self._transition_count = 0


def create_trainer(model: Any, signature: Signature, normalizes: bool) -> ModelTrainer:
    return (OnPolicyTrainer if isinstance(model, PPO) else OffPolicyTrainer)(model, signature, normalizes)
