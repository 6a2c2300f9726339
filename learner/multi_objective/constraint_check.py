"""The result of comparing a policy's mean outcome with the bound of a constraint."""

from typing import NamedTuple

from ..training.objective import Constraint


class ConstraintCheck(NamedTuple):
    """An estimate of the mean that `constraint` bounds, from `episode_count` episodes, with its confidence interval."""

    constraint: Constraint
    mean: float
    ci_low: float
    ci_high: float
    episode_count: int

    @property
    def is_satisfied(self) -> bool:
        return self.episode_count > 0 and self.constraint.is_satisfied(self.mean)

    @property
    def is_conclusive(self) -> bool:
        """Whether the whole confidence interval is on the same side of the bound as the mean."""
        return self.episode_count > 1 and all(
            self.constraint.is_satisfied(limit) == self.is_satisfied for limit in (self.ci_low, self.ci_high)
        )
