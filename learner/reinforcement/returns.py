"""The critic's targets: rewards, step types, normalization and multistep returns."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, FloatArray
from .replay_buffer import ReplayBuffer, Transitions

CONTINUING, TERMINATED, TRUNCATED, SUCCESSOR_MISSING = range(4)
"""The step types. TRUNCATED is a time limit that no input shows. SUCCESSOR_MISSING means the next row was dropped."""

_DOUBLING_COUNT = 12  # 4,096 multistep returns, after which the discount is negligible even beside a large offset
_MAX_NORMALIZER_SAMPLE_SIZE = 10_000
_MIN_SCALE_FRACTION = 0.1  # of the standard deviation; a lower bound on the scale for when most values are equal


class RewardSequence(NamedTuple):
    """The reward (NaN if unknown) and step type of each transition in a replay buffer."""

    reward_values: Float64Array
    step_types: NDArray[np.int8]

    @classmethod
    def from_rewards(cls, buffer: ReplayBuffer, rewards: Float64Array) -> Self:
        """Combine `rewards` with step types.

        An episode's outcome `truncated` distinguishes truncation from termination. Without it, a time limit is inferred
        if several episodes have the maximum length. A time limit that an input shows is part of the state, so it is
        terminal.
        """
        transitions = buffer.transitions
        episode_lengths = buffer.episode_lengths
        step_types = _compute_step_types(transitions)
        is_longest = episode_lengths == episode_lengths.max()
        is_at_max_length = (
            transitions.last_decision_mask
            & (transitions.remaining_turn_counts == 0)
            & is_longest[transitions.episode_indices]
            & (is_longest.sum() > 1)
        )
        truncation_flags = buffer.outcomes.get("truncated", np.full(len(episode_lengths), np.nan))[
            transitions.episode_indices
        ]
        is_reported = np.isin(truncation_flags, (0, 1))
        is_truncated = np.where(is_reported, transitions.last_cycle_mask & (truncation_flags == 1), is_at_max_length)
        # A single episode can end at an extreme input by chance, which is no evidence of a clock.
        is_single_report = is_reported.any() and len(np.unique(transitions.episode_indices[is_truncated])) == 1
        if is_truncated.any() and (
            is_single_report or not _is_separable(transitions.inputs, is_truncated, ~transitions.last_decision_mask)
        ):
            step_types[is_truncated] = TRUNCATED
        elif is_at_max_length.sum() == transitions.last_decision_mask.sum():
            # Every trajectory runs to the time limit, so a constant offset in the reward only makes fitting harder.
            rewards = rewards - np.nanmedian(rewards)
        return cls(rewards, step_types)

    @classmethod
    def from_episode_scores(cls, buffer: ReplayBuffer, scores: Float64Array) -> Self:
        """Return sparse rewards: the centered episode score at each agent's last decision, and 0 elsewhere."""
        transitions = buffer.transitions
        return cls(
            np.where(transitions.last_decision_mask, scores[transitions.episode_indices] - scores.mean(), 0),
            _compute_step_types(transitions),
        )


def compute_typical_reward(reward_values: Float64Array) -> float:
    """Return the median of the known rewards, or 0 if there are none."""
    known_values = reward_values[~np.isnan(reward_values)]
    return float(np.median(known_values)) if len(known_values) else 0


def _compute_step_types(transitions: Transitions) -> NDArray[np.int8]:
    return np.where(
        transitions.successor_mask, CONTINUING, np.where(transitions.last_decision_mask, TERMINATED, SUCCESSOR_MISSING)
    ).astype(np.int8)


def _is_separable(inputs: FloatArray, mask_a: NDArray[np.bool_], mask_b: NDArray[np.bool_]) -> bool:
    """Return whether a threshold on one input, such as a clock, separates the rows of `mask_a` and `mask_b`."""
    if not mask_b.any():
        return True
    return any(
        column[mask_a].min() > column[mask_b].max() or column[mask_a].max() < column[mask_b].min()
        for column in inputs.T
    )


class ValueNormalizer(NamedTuple):
    """Maps a network output x to `center + scale * sinh(x)`, so that errors in large values are relative."""

    center: float
    scale: float

    @classmethod
    def from_values(cls, values: Float64Array) -> Self:
        """Estimate a robust center and scale from `values`."""
        values = values[:: len(values) // _MAX_NORMALIZER_SAMPLE_SIZE + 1]
        low, median, high = np.quantile(values, [0.2, 0.5, 0.8])
        return cls(median, max((high - low) / 2, _MIN_SCALE_FRACTION * values.std()) or abs(median) or 1)


class MultistepReturns(NamedTuple):
    """For each transition, the target `values + discounts * V(next_rows)`. A value is NaN if it is unknown."""

    values: Float64Array
    discounts: Float64Array
    next_rows: NDArray[np.intp]

    @classmethod
    def from_rewards(cls, rewards: RewardSequence, discounts: Float64Array, step_count: int) -> Self:
        """Sum up to `step_count` rewards from each transition, which has its own element of `discounts`.

        A return stops before a step whose reward is unknown, and the return of that step has the typical reward
        instead. The state after a truncated step is not recorded, so that step bootstraps from its own state.
        """
        reward_values, step_types = rewards
        is_omitted = np.isnan(reward_values)
        is_unknown = step_types == SUCCESSOR_MISSING
        returns = one_step = cls(
            np.where(is_unknown, np.nan, np.where(is_omitted, compute_typical_reward(reward_values), reward_values)),
            np.where(step_types == TERMINATED, 0, discounts),
            np.arange(len(step_types)) + (step_types == CONTINUING),
        )
        is_stop = is_omitted | is_unknown | (step_types == TRUNCATED)
        extension = cls(
            np.where(is_stop, 0, one_step.values),
            np.where(is_stop, 1, one_step.discounts),
            np.where(is_stop, np.arange(len(step_types)), one_step.next_rows),
        )
        for _ in range(step_count - 1):
            returns = returns.append_returns(extension)
        return returns

    def append_returns(self, other: Self) -> Self:
        """Return the returns that continue from `next_rows` with those of `other`."""
        rows = self.next_rows
        values = self.values + self.discounts * other.values[rows]
        return type(self)(values, self.discounts * other.discounts[rows], other.next_rows[rows])

    def estimate_values(self) -> Float64Array:
        """Return each transition's discounted return under the recorded behavior, with the mean for unknown parts."""
        is_known = ~np.isnan(self.values)
        mean_value = self.values.sum(where=is_known) / (1 - self.discounts).sum(where=is_known)
        returns = self._replace(values=np.where(is_known, self.values, (1 - self.discounts) * mean_value))
        for _ in range(_DOUBLING_COUNT):
            returns = returns.append_returns(returns)
        return returns.values
