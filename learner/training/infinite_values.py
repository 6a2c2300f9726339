"""Finite surrogates for infinite outcomes and rewards, with which a training method can do arithmetic."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..trajectories.turns import Turns
from .objective import Constraint

# A surrogate's distance from the finite values, in units of their range, is this divided by the frequency of infinite
# values. However rare they are, they then outweigh finite differences in a mean, which a regression can still resolve.
_MEAN_SHIFT = 10
_VALIDATION_MARGIN = 1e6  # the minimum distance in validation, where a single infinite episode must decide
_DEFAULT_SURROGATE = 1e15  # used until a finite value is known; a sum of its squares is finite in float32


class _SurrogateRange:
    """The range of the finite values of one quantity so far, beyond which its infinite values are placed.

    Attributes:
        extra_limits: Other values that a surrogate must be beyond.
    """

    def __init__(self, *extra_limits: float) -> None:
        self.low = math.inf
        self.high = -math.inf
        self.extra_limits = set(extra_limits)
        self.infinity_count = 0
        self._value_count = 0

    def replace_infinities(self, values: Float64Array, min_margin: float) -> Float64Array:
        """Add `values` to the range, and return them with the infinite ones at least `min_margin` ranges beyond it."""
        finite_values = values[np.isfinite(values)]
        self.low = float(finite_values.min(initial=self.low))
        self.high = float(finite_values.max(initial=self.high))
        self._value_count += values.size
        if finite_values.size == values.size or not (infinity_count := int(np.isinf(values).sum())):
            return values
        self.infinity_count += infinity_count
        if self.low > self.high:
            return values.clip(-_DEFAULT_SURROGATE, _DEFAULT_SURROGATE)
        limits = (self.low, self.high, *self.extra_limits)
        margin = max(_MEAN_SHIFT * self._value_count / self.infinity_count, min_margin)
        distance = margin * (max(limits) - min(limits) or abs(self.low) or 1)
        return values.clip(min(limits) - distance, max(limits) + distance)


class InfinityReplacer:
    """Replaces infinite values by surrogates that are beyond every finite value of the training run so far."""

    def __init__(self) -> None:
        self._outcome_ranges: defaultdict[str, _SurrogateRange] = defaultdict(_SurrogateRange)
        self._reward_range = _SurrogateRange(0)
        self._max_turn_count = 0

    def replace_in_outcomes(
        self, outcomes: dict[str, Float64Array], constraints: Iterable[Constraint], is_validation: bool
    ) -> dict[str, Float64Array]:
        """Return `outcomes` with surrogates, which are beyond the bounds of these and all earlier `constraints`."""
        for constraint in constraints:
            self._outcome_ranges[constraint.criterion.outcome].extra_limits.add(constraint.bound)
        min_margin = _VALIDATION_MARGIN if is_validation else 0
        return {
            name: self._outcome_ranges[name].replace_infinities(values, min_margin) for name, values in outcomes.items()
        }

    def replace_in_rewards(self, turns: Turns) -> Turns:
        """Return `turns` with surrogate rewards, each of which outweighs the finite rewards of a whole episode."""
        return turns._replace(reward=self.replace_in_step_rewards(turns.reward, int(turns.turn.max(initial=0)) + 1))

    def replace_in_step_rewards(self, rewards: Float64Array, turn_count: int) -> Float64Array:
        """As `replace_in_rewards`, for `rewards` from episodes that have had at most `turn_count` turns."""
        self._max_turn_count = max(self._max_turn_count, turn_count)
        return self._reward_range.replace_infinities(rewards, self._max_turn_count)

    def restore_mean(self, outcome_name: str, mean: float) -> float:
        """Return the validation `mean` of an outcome, or infinity if surrogates have put it beyond the finite range."""
        value_range = self._outcome_ranges[outcome_name]
        if not value_range.infinity_count or value_range.low <= mean <= value_range.high:
            return mean
        return math.copysign(math.inf, mean - value_range.high if math.isfinite(value_range.high) else mean)
