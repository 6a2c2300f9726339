"""The routines that a method provides for multi-objective and double oracle training."""

from collections.abc import Callable
from typing import NamedTuple

from ..policies import Policy
from ..training.arena import Arena


class Trainer(NamedTuple):
    """The training routines for all runs that share one arena's budget, as returned by `Method.create_trainer`."""

    train_policy: Callable[[Arena], Policy]
    refine_policy: Callable[[Arena], Policy] | None = None
    """Continues training from `arena.start` with no initialization cost, so that runs can be short."""
    train_pareto_front: Callable[[Arena], list[Policy]] | None = None
    """Approximates the whole Pareto front of `arena.objective.tradeoff` in one run."""
    train_constrained: Callable[[Arena], list[Policy]] | None = None
    """Handles `arena.objective.constraints` in one run, and returns candidates whose feasibility is then verified."""
