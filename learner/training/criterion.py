"""An outcome with a direction of improvement."""

from collections.abc import Mapping
from typing import NamedTuple

from ...bridge.expressions import Expression
from ...bridge.protocol.step_data import Float64Array


def evaluate_outcome(outcomes: Mapping[str, Float64Array], outcome_name: str) -> Float64Array:
    """Return the value in each episode of `outcome_name`, which is an outcome or an expression of outcomes."""
    return outcomes[outcome_name] if outcome_name in outcomes else Expression(outcome_name)(outcomes)


class Criterion(NamedTuple):
    """The name of an `outcome`, or an expression of outcomes, and whether it is maximized or minimized."""

    outcome: str
    is_maximized: bool = True

    @property
    def sign(self) -> int:
        """1 if the outcome is maximized, otherwise -1."""
        return 1 if self.is_maximized else -1

    def compute_scores(self, outcomes: Mapping[str, Float64Array]) -> Float64Array:
        """Return the outcome of each episode, signed so that higher is better."""
        return self.sign * evaluate_outcome(outcomes, self.outcome)
