"""The reward that an actor-critic run learns from: declared, inferred from the inputs, or the episode's score."""

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..training.arena import Arena
from ..training.multipliers import LagrangeMultipliers
from .logged_replay import LoggedReplay
from .replay_buffer import ReplayBuffer, Transitions
from .returns import RewardSequence
from .reward_inference import LinearRewardModel, fit_reward_model

_MIN_EXPLAINED_VARIANCE = 0.75  # to accept an inferred reward; a weaker fit is usually spurious
_MIN_EXPLAINED_VARIANCE_BINARY = 0.999  # early win/loss episodes are almost all losses, and uninformative about wins
_MIN_EXPLAINED_VARIANCE_TO_RETAIN = 0.4  # lower, because noise is more of the variance once scores converge
_REFIT_GROWTH_FACTOR = 1.15  # a reward model is refitted whenever the episode count has grown by this factor
_MULTIPLIER_EPISODE_COUNT = 20  # the latest episodes, whose means set the Lagrange multipliers


class RewardSource:
    """Computes the reward of every transition in `buffer`, anew for each update, because its definition may change.

    With `logged_replay`, it also computes the rewards of the logged transitions.

    Attributes:
        has_reward: Whether the last result had a reward for each decision, as opposed to episode scores only.
        logged_rewards: The logged transitions' rewards, defined as in the last result. None while all rewards are 0.
    """

    def __init__(self, buffer: ReplayBuffer, logged_replay: LoggedReplay | None = None) -> None:
        self.has_reward = False
        self.logged_rewards: RewardSequence | None = None
        self._logged_replay = logged_replay
        self._buffer = buffer
        self._models: dict[str, tuple[int, LinearRewardModel]] = {}

    def compute_rewards(self, arena: Arena) -> RewardSequence | None:
        """Return the rewards for `arena.objective`, or None if they are all equal."""
        buffer = self._buffer
        if not buffer.row_count:
            return None
        logged_replay = self._logged_replay
        transitions = logged_replay.append_to(buffer) if logged_replay else buffer.transitions
        rewards = transitions.rewards
        if np.nan_to_num(rewards).any():
            self.has_reward = True
            if multipliers := arena.objective.multipliers:
                rewards = self._combine_criteria(arena, multipliers, transitions)
            played_rewards, logged_rewards = np.split(rewards, [buffer.row_count])
            sequence = RewardSequence.from_rewards(buffer, played_rewards)
            if logged_replay:
                self.logged_rewards = logged_replay.build_rewards(logged_rewards, played_rewards, sequence)
            return sequence
        scores = arena.objective.compute_scores(buffer.outcomes) if arena.objective.multipliers else buffer.scores
        model = self._fit_model("", scores)
        if self.has_reward:
            min_explained_variance = _MIN_EXPLAINED_VARIANCE_TO_RETAIN
        elif arena.objective.is_success_measure:
            min_explained_variance = _MIN_EXPLAINED_VARIANCE_BINARY
        else:
            min_explained_variance = _MIN_EXPLAINED_VARIANCE
        has_successors = bool(buffer.transitions.successor_mask.any())
        self.has_reward = model.explained_variance >= min_explained_variance and has_successors
        if not self.has_reward:
            return RewardSequence.from_episode_scores(buffer, scores) if np.ptp(scores) else None
        if self._models[""][0] == len(scores):
            expression = model.format_expression(buffer.signature.inputs)
            arena.note("inferred_reward", episodes=len(scores), reward=expression, explained=model.explained_variance)
        return RewardSequence.from_rewards(buffer, model.predict_rewards(buffer.transitions))

    def _fit_model(self, name: str, scores: Float64Array) -> LinearRewardModel:
        if name not in self._models or len(scores) >= _REFIT_GROWTH_FACTOR * self._models[name][0]:
            self._models[name] = len(scores), fit_reward_model(self._buffer, scores)
        return self._models[name][1]

    def _combine_criteria(
        self, arena: Arena, multipliers: LagrangeMultipliers, transitions: Transitions
    ) -> Float64Array:
        """Return the sum of a reward for each criterion, weighted by its multiplier at the latest episodes' means.

        The declared rewards stand for the study's objective. The reward for any other criterion is inferred from the
        inputs, or else is the episode's outcome per decision. A logged episode has none, and gets the mean of those.
        """
        buffer = self._buffer
        rewards = transitions.rewards
        all_scores = np.array([criterion.compute_scores(buffer.outcomes) for criterion in multipliers.criteria])
        _, (weights,) = multipliers.compute_lagrangian(all_scores[:, -_MULTIPLIER_EPISODE_COUNT:].mean(axis=1)[None])
        combined_rewards = np.zeros(len(rewards))
        for criterion, scores, weight in zip(multipliers.criteria, all_scores, weights, strict=True):
            if criterion == arena.objective.criterion:
                criterion_rewards = rewards * scores.std() / (buffer.reward_sums.std() or 1)
            elif (model := self._fit_model(repr(criterion), scores)).explained_variance >= _MIN_EXPLAINED_VARIANCE:
                criterion_rewards = model.predict_rewards(transitions)
            else:
                mean_rewards = scores / buffer.decision_counts.clip(1)
                mean_rewards = np.append(mean_rewards, mean_rewards.mean())
                criterion_rewards = mean_rewards.take(transitions.episode_indices, mode="clip")
            combined_rewards += weight * criterion_rewards
        # Multipliers span orders of magnitude, and the critics adapt faster if the scale of the values is steady.
        return combined_rewards / (float(np.nanstd(combined_rewards)) or 1)
