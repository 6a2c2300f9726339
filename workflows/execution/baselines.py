"""Loading and selection of the baseline policies, which do not learn."""

from typing import NamedTuple

from ...bridge.errors import prefix_errors
from ...bridge.protocol.description import Description
from ...learner.imitation.dataset import is_compatible_teacher
from ...learner.multi_objective.selection import select_best_feasible_index
from ...learner.optimization.selection import select_by_successive_elimination
from ...learner.policies import Constant, Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.arena import Arena, build_signature
from ...learner.training.policy_equality import find_equal_policy
from ...learner.trajectories.schedule import CaseTable
from ..config.adapted_parameters import get_adapted_parameters
from ..config.cases import create_rng
from ..config.factories import build_objective, load_referenced_policy
from ..config.study import Study

_INITIAL_POLICY_BUDGET_DIVISOR = 8  # selecting the initial policy may use 1/8 of a learner's budget


class BaselineSelection(NamedTuple):
    """The best constant policy, and the number of episodes used to select it."""

    fixed_policy: Policy
    episode_count: int


def load_untrained_baselines(study: Study, description: Description) -> dict[str, Policy]:
    """Return the `untuned` policy and the user's controllers in `study.baselines`, by name."""
    policies: dict[str, Policy] = {"untuned": Constant()}
    for name, reference in study.baselines.items():
        with prefix_errors(f"baselines.{name}"):
            policies[name] = load_referenced_policy(reference, study, description)
    return policies


def select_initial_policy(study: Study, arena: Arena) -> Policy | None:
    """Return the best of the user's controllers in `study.baselines` that fit `arena.signature`, or None.

    A controller on another view, or with other outputs, can be neither imitated nor mixed with the learner's policies.
    """
    baselines = load_untrained_baselines(study, arena.description)
    user_baselines = [
        baselines[name] for name in study.baselines if is_compatible_teacher(baselines[name].signature, arena.signature)
    ]
    if not user_baselines:
        return None
    selection_budget = arena.remaining // _INITIAL_POLICY_BUDGET_DIVISOR
    return user_baselines[select_by_successive_elimination(arena, user_baselines, selection_budget)]


def find_kept_baseline(study: Study, description: Description, policy: Policy) -> str | None:
    """Return the name of the user's controller in `study.baselines` that equals the trained `policy`, or None."""
    baselines = load_untrained_baselines(study, description)
    index = find_equal_policy([baselines[name] for name in study.baselines], policy, ignore_inputs=True)
    return None if index is None else list(study.baselines)[index]


def select_fixed_baseline(
    study: Study,
    repeat_number: int,
    runner: EpisodeRunner,
    cases: tuple[CaseTable, CaseTable],
    constant_policies: list[Policy],
) -> BaselineSelection:
    """Select the best of `constant_policies` as the `fixed` baseline.

    Args:
        study: Supplies the objective and the selection budget.
        repeat_number: The repeat number, which determines the random stream.
        runner: Runs the episodes.
        cases: The training and validation cases.
        constant_policies: The candidates for `fixed`. The first is selected in a tie and supplies training metadata.
    """
    description = runner.coupling.description
    signature = build_signature(description, get_adapted_parameters(study, description), None)
    rng = create_rng(study, repeat_number, "baselines")
    objective = build_objective(study, description)
    arena = Arena(runner, signature, study.selection_budget, rng, *cases, objective)
    training_metadata = (
        constant_policies[0].signature.decide_every,
        constant_policies[0].signature.squads,
        constant_policies[0].signature.team,
    )
    unique_constants = list(
        {constant.compute_fingerprint(): constant for constant in reversed(constant_policies)}.values()
    )
    unique_constants.sort(key=constant_policies.index)
    fixed_index = select_best_feasible_index(arena, unique_constants, arena.remaining, verified_index=0)
    fixed_policy = unique_constants[fixed_index].copy_with_training_metadata(*training_metadata)
    return BaselineSelection(fixed_policy, arena.history.consumed_episode_count)
