"""The base class of training methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from ...bridge.protocol.description import Description
from ..optimization.trainer import Trainer
from ..policies import Policy, Signature
from ..training.arena import Arena


class Method(ABC):
    """A training algorithm. Only `train` must be implemented.

    If a subclass is a dataclass, its fields are the options that a study may set.
    """

    preferred_view: ClassVar[str | None] = None
    """The view to use if the study names none and the simulator supports this one."""
    accepts_teacher: ClassVar[bool] = False
    """Whether a study may set `teacher`, which `train` receives as `arena.teacher`."""
    accepts_data: ClassVar[bool] = False
    """Whether a study may set `data`, which `train` receives as `arena.data`."""
    uses_inputs: ClassVar[bool] = True
    """False for open-loop policies, from which no rules are extracted."""
    trains_roles: ClassVar[bool] = True
    """False if one policy controls the whole side even in a study with `roles`."""

    @abstractmethod
    def train(self, arena: Arena) -> Policy:
        """Play at most `arena.remaining` episodes, and return a policy with one member."""

    def validate_signature(self, signature: Signature, description: Description) -> None:  # noqa: B027
        """Raise `TurnlinkError` if the method's options are invalid for `signature`. Called before training."""

    def build_initial_policy(self, arena: Arena) -> Policy | None:
        """Return the policy for `arena.start`, or None to start from the best of the study's baselines."""
        return None

    def create_trainer(self, arena: Arena) -> Trainer | None:
        """Return a `Trainer` for multiple runs within the budget of `arena`, or None to call `train` for each run."""
        return None


class PlainMethodAdapter(Method):
    """Adapts the `train` method of a user's class that does not inherit from `Method`."""

    accepts_teacher = True

    def __init__(self, train_policy: Callable[[Arena], Policy]) -> None:
        self._train_policy = train_policy

    def train(self, arena: Arena) -> Policy:
        return self._train_policy(arena)
