"""Sampling of minibatches from the replay buffer."""

from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array, FloatArray
from .replay_buffer import Transitions
from .returns import MultistepReturns, ValueNormalizer, compute_typical_reward

# How far a bootstrapped value may lie beyond the observed returns, as a fraction of their range. Continuous actions are
# always noisy, so the actor's own values can be far higher than any return.
_DISCRETE_VALUE_MARGIN = 0.1
_CONTINUOUS_VALUE_MARGIN = 2.0
_MAX_LOGGED_FRACTION = 0.8  # of a minibatch; with much less, the critics overfit a few played episodes
_MAX_GUIDE_LOGIT = 2.65  # 0.5% of the range from a bound; the actor could not recover from a more saturated action


class Minibatch(NamedTuple):
    """Transitions, encoded for the networks. Arrays are indexed [..., row] or [..., row, column].

    The rows form consecutive groups of agents that decided on the same turn. `group_mask`, indexed
    [..., group, agent], is False for the rows that only pad a smaller team. `rewards` are relative to the
    typical reward, which `returns` has in place of a first reward that is NaN. `value_bounds`, indexed [..., 2], limits
    the bootstrapped values. `logged_flags`, indexed [..., row, 1], is 1 for logged rows, or None in a run without any.
    """

    features: Any
    continuous_actions: Any
    choices: Any
    action_mask: Any
    guide_actions: Any
    guide_choices: Any
    rewards: Any
    returns: Any
    discounts: Any
    next_features: Any
    next_action_mask: Any
    noise: Any
    group_mask: Any
    value_bounds: Any
    logged_flags: Any


class MinibatchSampler:
    """Samples uniformly from the transitions whose return is known, in groups of up to `group_size` teammates.

    The last `logged_row_count` transitions are logged. They are at most `_MAX_LOGGED_FRACTION` of the samples.

    Attributes:
        value_normalizer: The units of the sampled returns.
        has_terminal_steps: Whether any return ends without bootstrapping.
    """

    def __init__(
        self,
        transitions: Transitions,
        features: FloatArray,
        rewards: Float64Array,
        returns: MultistepReturns,
        group_size: int,
        rng: np.random.Generator,
        logged_row_count: int = 0,
    ) -> None:
        values = returns.estimate_values()
        self.value_normalizer = center, scale = ValueNormalizer.from_values(values)
        self.has_terminal_steps = not returns.discounts.all()
        margin = _CONTINUOUS_VALUE_MARGIN if transitions.continuous_actions.shape[1] else _DISCRETE_VALUE_MARGIN
        margin *= group_size * np.ptp(values)  # an agent's share of a team's value varies more
        self._value_bounds = np.array(
            [values.min() - margin - center, values.max() + margin - center], np.float32
        ) / np.float32(scale)
        self._returns = returns._replace(values=(returns.values - (1 - returns.discounts) * center) / scale)
        self._rewards = ((rewards - compute_typical_reward(rewards)) / scale).astype(np.float32)
        self._transitions = transitions
        self._features = features
        self._group_size = group_size
        self._rng = rng
        rows = np.flatnonzero(~np.isnan(returns.values))
        self._rows = rows[np.argsort(transitions.turn_ids[rows], kind="stable")]
        _, team_starts, team_sizes = np.unique(transitions.turn_ids[self._rows], return_index=True, return_counts=True)
        self._team_starts = team_starts.repeat(team_sizes)
        self._team_sizes = team_sizes.repeat(team_sizes)
        self._first_logged_row = len(features) - logged_row_count
        self._played_count = int(np.searchsorted(rows, self._first_logged_row))

    def sample_minibatches(self, shape: tuple[int, ...], batch_size: int) -> Minibatch:
        """Return an array of minibatches of the given `shape`, each with at most `batch_size` rows."""
        transitions = self._transitions
        agent_indices = np.arange(self._group_size)
        positions = self._rng.integers(len(self._rows), size=(*shape, batch_size // self._group_size, 1))
        if self._played_count and (excess := 1 - self._played_count / len(self._rows) - _MAX_LOGGED_FRACTION) > 0:
            is_redrawn = self._rng.random(positions.shape) < excess / (excess + _MAX_LOGGED_FRACTION)
            positions[is_redrawn] = self._rng.integers(self._played_count, size=is_redrawn.sum())
        team_starts, team_sizes = self._team_starts[positions], self._team_sizes[positions]
        team_positions: Any = team_starts + (positions - team_starts + agent_indices) % team_sizes
        rows = self._rows[team_positions].reshape(*shape, -1)
        next_rows = self._returns.next_rows[rows]
        actions = transitions.continuous_actions.take(rows, axis=0)
        has_logged_rows = self._first_logged_row < len(self._features)
        return Minibatch(
            features=self._features.take(rows, axis=0),
            continuous_actions=actions,
            choices=transitions.one_hot_actions.take(rows, axis=0),
            action_mask=transitions.action_mask.take(rows, axis=0),
            guide_actions=transitions.guide_actions.take(rows, axis=0).clip(-_MAX_GUIDE_LOGIT, _MAX_GUIDE_LOGIT),
            guide_choices=transitions.guide_choices.take(rows, axis=0),
            rewards=self._rewards[rows],
            returns=self._returns.values[rows].astype(np.float32),
            discounts=self._returns.discounts[rows].astype(np.float32),
            next_features=self._features.take(next_rows, axis=0),
            next_action_mask=transitions.action_mask.take(next_rows, axis=0),
            noise=self._rng.standard_normal(actions.shape, np.float32),
            group_mask=agent_indices < team_sizes,
            value_bounds=np.broadcast_to(self._value_bounds, (*shape, 2)),
            logged_flags=(rows[..., None] >= self._first_logged_row).astype(np.float32) if has_logged_rows else None,
        )
