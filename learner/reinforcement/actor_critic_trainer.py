"""The actor-critic training loop, which collects rollouts and updates the networks, in turn or with a fixed lag."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..imitation.dataset import SignatureAdapter
from ..policies import Constant, Policy, Signature
from ..training.arena import Arena
from ..training.batch_sizes import compute_batch_size, compute_window_size
from ..training.episodes import EpisodeResults
from ..training.pipeline import EpisodePipeline
from . import schedules
from .action_space import HybridActionSpace
from .exploration import ExplorationPolicy
from .features import FeatureMap
from .history import MAX_HISTORY_LENGTH, select_history
from .logged_replay import MAX_WARMUP_BUDGET, LoggedReplay
from .minibatches import MinibatchSampler
from .replay_buffer import ReplayBuffer
from .returns import MultistepReturns, RewardSequence
from .rewards import RewardSource

if TYPE_CHECKING:
    from .soft_actor_critic import SoftActorCritic

_GUIDE_NOISE_STD = 0.6  # in logits
_IMITATION_UPDATE_COUNT = 3000
_SNAPSHOT_COUNT = 12  # per run


class _Snapshot(NamedTuple):
    """A policy, and the range of the episodes that were played, with exploration, just before and after it."""

    policy: Policy
    episodes: slice


def _import_jax() -> None:
    importlib.import_module(".soft_actor_critic", __package__)


class ActorCriticTrainer:
    """Trains a soft actor-critic from a replay buffer. Successive calls of `train_policy` continue the same run.

    The constructor plays the warm-up episodes with `arena.start`, which then guides the actor, or else at random.
    The networks also learn from `arena.data`, which counts toward no schedule or episode statistic.

    If `window_size` is positive, up to that many episodes stay in flight during updates, starting in the constructor.

    Args:
        arena: Plays the warm-up episodes.
        episode_budget: The expected total number of episodes, which sets the schedules.
        hidden_unit_count: If given, the actor has one hidden layer of this size instead of two larger ones.
        horizon: The effective horizon in decisions. By default it is derived from the episode lengths.

    Attributes:
        policy: The latest policy, or None until there has been a signal to learn from.
    """

    def __init__(
        self, arena: Arena, episode_budget: int, hidden_unit_count: int | None = None, horizon: int | None = None
    ) -> None:
        self.policy: Policy | None = None
        self._guide = arena.start
        self._budget = episode_budget
        self._hidden_unit_count = hidden_unit_count
        self._horizon = horizon
        self._learner: SoftActorCritic | None = None
        self._team: tuple[int, float] | None = None
        self._snapshots: list[_Snapshot] = []
        self._pending_update_count = 0.0
        self._fitted_row_count = 0
        self._set_signature(arena, arena.signature.add_history(MAX_HISTORY_LENGTH if arena.may_add_history else 0))
        # The context of a batch is the names of its recorded inputs.
        self._pipeline = EpisodePipeline[tuple[str, ...]](0)
        self._select_inputs(arena, self._play_warmup_episodes(arena))
        self._logged_replay = None
        if arena.data:
            guide = self._adapted_guide if self._guide else None
            self._logged_replay = LoggedReplay(arena.data, arena, self._action_space, guide)
        self._reward_source = RewardSource(self._buffer, self._logged_replay)
        self._rewards = self._reward_source.compute_rewards(arena)

    @classmethod
    def resume_or_create(
        cls, arena: Arena, episode_budget: int, hidden_unit_count: int | None, horizon: int | None = None
    ) -> Self:
        """Return the trainer of the run's previous phase with `episode_budget` more episodes, or else a new one."""
        if trainer := arena.take_earlier_search(cls):
            trainer._extend_budget(episode_budget, arena.parallel_episodes)
            return trainer
        return cls(arena, episode_budget, hidden_unit_count, horizon)

    def _extend_budget(self, episode_count: int, parallel_episodes: int | None) -> None:
        """Set the schedules to those of a run that has `episode_count` episodes left."""
        self._budget = self.episode_count + episode_count
        self._pipeline.window_size = compute_window_size(self._budget, parallel_episodes)
        self._buffer.extend_capacity(self._budget)
        self._fitted_row_count = self._buffer.row_count
        self._snapshots = []

    @property
    def has_reward(self) -> bool:
        """Whether training uses a declared or inferred reward, as opposed to episode scores only."""
        return self._reward_source.has_reward

    @property
    def signature(self) -> Signature:
        """The arena's signature, with the lagged inputs that were selected."""
        return self._action_space.signature

    @property
    def episode_count(self) -> int:
        return len(self._buffer.scores)

    @property
    def submitted_count(self) -> int:
        """`episode_count`, plus the episodes in flight."""
        return self.episode_count + self._pipeline.pending_count

    @property
    def window_size(self) -> int:
        return self._pipeline.window_size

    @property
    def _batch_size(self) -> int:
        return compute_batch_size(self._budget, self.window_size)

    @property
    def _progress(self) -> float:
        return min(self.episode_count / self._budget, 1)

    def train_policy(self, arena: Arena, final_episode_count: int | None = None) -> None:
        """Train for `arena.objective` until the budget of `arena` and any reserved episodes are exhausted.

        The learning rate decays until `episode_count` reaches `final_episode_count`, by default the run's budget.
        """
        self._rewards = self._reward_source.compute_rewards(arena)
        first_episode_count = 0
        if final_episode_count is not None:  # one of several runs, each of which must adapt to its own objective
            first_episode_count = self.episode_count
            run_budget = final_episode_count - first_episode_count
            self._pipeline.window_size = compute_window_size(run_budget, arena.parallel_episodes)
        self._run_iterations(arena, (first_episode_count, final_episode_count or self._budget), lambda: True)

    def train_one_window(self, arena: Arena) -> None:
        """Learn from the episodes in flight, and replace them with the reserved episodes of `arena`."""
        final_count = self.submitted_count
        self._run_iterations(arena.limit_budget(0), (0, self._budget), lambda: self.episode_count < final_count)

    def submit_reserved_episodes(self, arena: Arena) -> None:
        """Train until all reserved episodes of `arena` are submitted, and leave the last of them in flight."""
        self._run_iterations(arena.limit_budget(0), (0, self._budget), lambda: arena.history.reserved_episode_count > 0)

    def _run_iterations(self, arena: Arena, decay_bounds: tuple[int, int], should_continue: Callable[[], bool]) -> None:
        if self.window_size and not self._learner:  # the first update takes seconds to compile
            self._fill_window(arena)
        while True:
            self._update_policy(arena, float(np.interp(self.episode_count, decay_bounds, (0, 1))))
            self._fill_window(arena)
            if not (self._pipeline.pending_count and should_continue()):
                return
            self._store_results(arena, *self._pipeline.consume_oldest_batch())
            self._rewards = self._reward_source.compute_rewards(arena)

    def _play_warmup_episodes(self, arena: Arena) -> list[tuple[EpisodeResults, tuple[str, ...]]]:
        """Fill the replay buffer until the history can be selected, and return the batches that were added."""
        pipeline = self._pipeline
        has_declared_reward = arena.runner.reward_expression is not None
        window_size = compute_window_size(min(self._budget, arena.remaining), arena.parallel_episodes)
        # Without a declared reward, the caller may abandon this run, which would waste any further episodes.
        if has_declared_reward or arena.parallel_episodes:
            pipeline.window_size = window_size
            arena = replace(arena, concurrent_task=_import_jax)
        warmup_budget = min(self._budget, MAX_WARMUP_BUDGET) if arena.data else self._budget
        batches = []
        while count := min(
            schedules.count_missing_warmup_episodes(self._buffer, warmup_budget, has_declared_reward),
            arena.remaining + pipeline.pending_count,
        ):
            if not pipeline.pending_count:
                self._submit_batch(arena, count)
            if pipeline.window_size:
                self._fill_window(arena)
                _import_jax()
            batches.append(pipeline.consume_oldest_batch())
            self._store_results(arena, *batches[-1])
        pipeline.window_size = window_size
        return batches

    def _fill_window(self, arena: Arena) -> None:
        """Submit batches while the window has capacity, taking any reserved episodes first."""
        max_pending_count = arena.parallel_episodes or schedules.compute_max_lag(self.episode_count, self._budget)
        while True:
            reserved_count = arena.history.reserved_episode_count
            episode_count = min(self._batch_size, reserved_count or arena.remaining)
            if not (episode_count and self._pipeline.has_capacity(episode_count, max_pending_count)):
                return
            self._submit_batch(arena.claim_reserved_episodes(episode_count) if reserved_count else arena, episode_count)

    def select_top_policies(self, max_count: int) -> list[Policy]:
        """Return at most `max_count` policies: the latest, then the earlier ones with the best training scores."""
        scores = self._buffer.scores
        snapshots = sorted(self._snapshots, key=lambda snapshot: scores[snapshot.episodes].mean())[::-1]
        policies = [self.policy, *(snapshot.policy for snapshot in snapshots)] if self.policy else []
        return list(dict.fromkeys(policies))[:max_count]

    def imitate_guide(self, arena: Arena, hidden_unit_count: int | None) -> Policy:
        """Return a new network that is fitted to the guide's decisions in every stored state."""
        from .losses import LossSettings
        from .soft_actor_critic import SoftActorCritic, UpdateSettings

        if not self._buffer.row_count:
            return Constant(arena.signature)
        width = schedules.compute_width(self._action_space)
        learner = SoftActorCritic(self._action_space, width, hidden_unit_count, arena.rng)
        rewards = RewardSequence.from_rewards(self._buffer, np.zeros(self._buffer.row_count))
        sampler, feature_map = self._create_sampler(arena, rewards)
        for learning_rate_scale in (2, 0.5):
            settings = UpdateSettings(learning_rate_scale, 1, LossSettings(0, 1, imitation_weight=1, value_weight=0))
            learner.update_networks(sampler, _IMITATION_UPDATE_COUNT / 2, settings)
        return learner.build_policy(feature_map)

    def _set_signature(self, arena: Arena, signature: Signature) -> None:
        """Start an empty replay buffer for the inputs of `signature`."""
        self._action_space = HybridActionSpace(signature)
        self._buffer = ReplayBuffer(self._action_space, self._budget, arena.rng)
        # The guide's own inputs are recorded too, after the others.
        self._adapted_guide = SignatureAdapter(self._guide or Constant(arena.signature), signature)

    def _select_inputs(self, arena: Arena, warmup_batches: list[tuple[EpisodeResults, tuple[str, ...]]]) -> None:
        """Keep only the useful lagged inputs, and store `warmup_batches` again without the others."""
        signature = self._action_space.signature
        input_count = len(arena.signature.inputs)
        indices = select_history(self._buffer.transitions, input_count, arena.rng) if self._buffer.row_count else []
        lagged_names = [signature.inputs[index] for index in indices]
        self._set_signature(arena, replace(signature, inputs=(*arena.signature.inputs, *lagged_names)))
        for batch in warmup_batches:
            self._store_results(arena, *batch)

    def _submit_batch(self, arena: Arena, episode_count: int) -> None:
        """Start `episode_count` episodes with exploration."""
        pending_count = self._pipeline.pending_count
        space = self._action_space
        noise_stds: Float64Array = np.full(space.layout.continuous_count, _GUIDE_NOISE_STD)
        if self.policy and self._learner:
            arena.recommend_policy(self.policy)
            policy = SignatureAdapter(self.policy, self._adapted_guide.signature)
            configs = schedules.build_exploration_configs(
                self._buffer, space, episode_count, self._budget, pending_count
            )
            noise_stds = self._learner.noise_stds
        else:
            policy = self._adapted_guide
            has_declared_reward = arena.runner.reward_expression is not None
            configs = schedules.build_warmup_configs(
                self._buffer,
                space,
                episode_count,
                self._budget,
                self._guide is not None,
                has_declared_reward,
                pending_count,
            )
        # With multipliers, `play` would discard the declared reward.
        arena = replace(arena, objective=arena.objective._replace(multipliers=None))
        exploration_policy = ExplorationPolicy(policy, configs, noise_stds)
        self._pipeline.submit_batch(arena, exploration_policy, episode_count, self._adapted_guide.signature.inputs)

    def _store_results(self, arena: Arena, results: EpisodeResults, recorded_names: tuple[str, ...]) -> None:
        """Add `results` to the replay buffer, without those of the inputs `recorded_names` that were not selected."""
        turns = results.turns
        if (input_names := self._adapted_guide.signature.inputs) != recorded_names:
            turns = turns._replace(inputs=turns.inputs[list(map(recorded_names.index, input_names))])
        labels = turns.outputs
        if self._guide and turns.row_count:
            with arena.runner.coupling.pause_submissions():  # a user's controller need not be thread-safe
                labels = turns.query_policy(self._adapted_guide).outputs
        self._buffer.add_episodes(results._replace(turns=turns), labels)

    def _create_sampler(
        self, arena: Arena, rewards: RewardSequence, logged_rewards: RewardSequence | None = None
    ) -> tuple[MinibatchSampler, FeatureMap]:
        """Return a sampler of the played transitions and, with `logged_rewards`, of the logged ones."""
        buffer = self._buffer
        transitions = buffer.transitions
        horizon = self._horizon or schedules.compute_horizon(
            buffer, rewards, self.has_reward, arena.runner.decide_every, self._progress
        )
        self._team = self._team or schedules.measure_team(buffer, rewards)  # a new size would need a new compilation
        if self._logged_replay and logged_rewards:
            transitions = self._logged_replay.append_to(buffer)
            rewards = RewardSequence(
                np.append(rewards.reward_values, logged_rewards.reward_values),
                np.append(rewards.step_types, logged_rewards.step_types),
            )
        # Discounting by elapsed turns keeps a policy from preferring long waits between decisions.
        waits = transitions.wait_turn_counts.astype(np.float64)
        durations = np.where(waits > 0, waits * np.count_nonzero(waits) / max(float(waits.sum()), 1), 1)
        step_count = schedules.compute_return_step_count(buffer, self.has_reward)
        returns = MultistepReturns.from_rewards(rewards, (1 - 1 / horizon) ** durations, step_count)
        inputs = np.ascontiguousarray(transitions.inputs.T)
        feature_map = FeatureMap.fit_inputs(buffer.signature.inputs, inputs[:, : buffer.row_count])
        sampler = MinibatchSampler(
            transitions,
            feature_map.compute_features(inputs),
            rewards.reward_values,
            returns,
            self._team[0],
            arena.rng,
            logged_row_count=len(transitions.rewards) - buffer.row_count,
        )
        return sampler, feature_map

    def _update_policy(self, arena: Arena, decay_progress: float) -> None:
        """Update the networks in proportion to the number of new transitions, if there is a training signal."""
        buffer, rewards, space = self._buffer, self._rewards, self._action_space
        if rewards is None or buffer.row_count == self._fitted_row_count:
            return
        from .losses import LossSettings  # JAX takes a second to import
        from .soft_actor_critic import SoftActorCritic, UpdateSettings

        width = schedules.compute_width(space)
        self._learner = self._learner or SoftActorCritic(
            space, width, self._hidden_unit_count, arena.rng, has_logged_rows=bool(self._logged_replay)
        )
        sampler, feature_map = self._create_sampler(arena, rewards, self._reward_source.logged_rewards)
        assert self._team
        loss_settings = LossSettings(
            schedules.compute_pessimism(buffer, space),
            individual_weight=self._team[1],
            imitation_weight=schedules.compute_imitation_weight(self._progress) if self._guide else 0,
        )
        settings = UpdateSettings(
            schedules.compute_learning_rate_scale(decay_progress),
            schedules.compute_noise_std(self._progress),
            loss_settings,
        )
        # The updates for the logged episodes are distributed over the played ones.
        total_count = self._budget + (
            self._logged_replay.count_equivalent_episodes(buffer, self._budget) if self._logged_replay else 0
        )
        update_ratio = schedules.compute_update_ratio(buffer, total_count, width, self.has_reward) * (
            total_count / self._budget
        )
        self._pending_update_count += update_ratio * (buffer.row_count - self._fitted_row_count)
        self._pending_update_count -= self._learner.update_networks(sampler, self._pending_update_count, settings)
        self._fitted_row_count = buffer.row_count
        self.policy = self._learner.build_policy(feature_map)
        if self.episode_count >= (len(self._snapshots) + 1) * self._budget / _SNAPSHOT_COUNT:
            radius = max(self._budget // (2 * _SNAPSHOT_COUNT), self._batch_size)
            first_index = self.submitted_count  # of the episodes that this policy plays
            episodes = slice(max(first_index - radius, 0), first_index + radius)
            self._snapshots.append(_Snapshot(self.policy, episodes))
