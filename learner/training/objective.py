"""The objective that learners optimize, its constraints, and the measure in which results are reported.

Any outcome name in this module may also be an expression of the simulator's outcomes.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import Float64Array
from .criterion import Criterion
from .multipliers import LagrangeMultipliers

MAX_PARETO_FRONT_SIZE = 12
"""The front is small because each policy is tested and converted to rules, and a user must choose among them."""

_BOUND_RELATIVE_TOLERANCE = 1e-9  # allows for the rounding error of a mean


class Constraint(NamedTuple):
    """A bound on an outcome's mean over episodes: a lower bound if `criterion` maximizes, else an upper bound."""

    criterion: Criterion
    bound: float
    is_strict: bool = False
    text: str = ""
    """The constraint as displayed to the user."""

    def compute_slack(self, outcomes: Mapping[str, Float64Array]) -> Float64Array:
        """Return each episode's signed distance from the bound, which is positive on the feasible side."""
        return self.criterion.compute_scores(outcomes) - self.criterion.sign * self.bound

    def is_satisfied(self, mean: float) -> bool:
        if math.isclose(mean, self.bound, rel_tol=_BOUND_RELATIVE_TOLERANCE):
            return not self.is_strict
        return bool(self.criterion.sign * (mean - self.bound) > 0)


class Objective(NamedTuple):
    """The optimization objective of a training run.

    Attributes:
        outcome: The name of the outcome to optimize.
        is_maximized: Whether higher values of `outcome` are better.
        success: The name of the outcome that is 1 if an episode succeeded, or None if there is none.
        constraints: The bounds on outcome means that a policy must satisfy.
        tradeoff: The criteria of a multi-objective run, otherwise empty.
    """

    outcome: str = "score"
    is_maximized: bool = True
    success: str | None = "success"
    is_opposing_side: bool = False
    """Whether `score` and `success` are measured for the opposing side, as when the red team learns."""
    constraints: tuple[Constraint, ...] = ()
    tradeoff: tuple[Criterion, ...] = ()
    multipliers: LagrangeMultipliers | None = None
    """If set, these compute the score instead of `outcome`, so that any method can optimize several criteria."""

    @property
    def criterion(self) -> Criterion:
        return Criterion(self.outcome, self.is_maximized)

    def compute_scores(self, outcomes: dict[str, Float64Array], member_indices: Any = None) -> Float64Array:
        """Return each episode's score, where higher is better. `member_indices` is passed to `multipliers`."""
        successes = outcomes[self.success] if self.success else np.empty(0)
        if len(invalid_values := successes[(successes < 0) | (successes > 1)]):
            raise TurnlinkError(f"the success outcome {self.success!r} must be 0 or 1; got {invalid_values[0]:g}")
        if self.multipliers:
            return self.multipliers.compute_scores(outcomes, member_indices)
        return self.criterion.compute_scores(outcomes)

    @property
    def measure(self) -> str:
        """The name of the reported outcome: `success` if the objective is the score, otherwise `outcome`."""
        if self.success and self.outcome == "score" and (self.is_maximized or self.is_opposing_side):
            return self.success
        return self.outcome

    @property
    def is_success_measure(self) -> bool:
        return self.measure == self.success and self.multipliers is None

    def compute_win_mask(self, outcomes: dict[str, Float64Array]) -> NDArray[np.bool_]:
        """Return a mask of the episodes that the learner won. Valid only if `is_success_measure` is true."""
        return np.asarray((outcomes[self.measure] > 0.5) == self.is_maximized)
