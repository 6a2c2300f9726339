"""Training methods that a study loads from this file. Each reports what it received in the constant that it returns."""

import numpy as np

from turnlink.bridge import TurnlinkError
from turnlink.learner import Constant, Method
from turnlink.learner.optimization.trainer import Trainer


def make_constant(arena, fraction):
    """Return a policy that sets every output to `fraction` of its range."""
    return Constant(arena.signature, arena.signature.at(np.full(len(arena.signature.outputs), fraction)))


class PlainMethod:
    """Does not inherit from `Method`. Returns its teacher, if it has one."""

    def train(self, arena):
        return arena.teacher or make_constant(arena, 0.25)


class BudgetReportingMethod(Method):
    """Overrides no hook. Reports its budget as a percentage of each range."""

    def train(self, arena):
        return make_constant(arena, arena.remaining / 100)


class OpenLoopMethod(BudgetReportingMethod):
    uses_inputs = False


class TeamViewMethod(BudgetReportingMethod):
    preferred_view = "team"


class TeacherCopyingMethod(Method):
    accepts_teacher = True

    def train(self, arena):
        return arena.teacher


class SignatureRejectingMethod(BudgetReportingMethod):
    def validate_signature(self, signature, description):
        raise TurnlinkError(f"rejected the outputs {list(signature.outputs)} of {description.name}")


class CustomTrainerMethod(Method):
    def train(self, arena):
        return make_constant(arena, 0.25)

    def create_trainer(self, arena):
        return Trainer(lambda run_arena: make_constant(run_arena, 0.75))
