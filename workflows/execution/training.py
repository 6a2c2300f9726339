"""A single training run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ...bridge.errors import TurnlinkError, prefix_errors
from ...common import plugins
from ...learner.methods.fixed import FixedMethod
from ...learner.multi_agent.role_training import optimize_role_constants, train_roles
from ...learner.multi_objective.constraint_check import ConstraintCheck
from ...learner.multi_objective.training import train_multi_objective_policy
from ...learner.optimization.extension import extend_training
from ...learner.policies import Constant, Policy, Signature
from ...learner.policies.serialization import deserialize_policy, serialize_policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.rollout.policy_executor import validate_outputs
from ...learner.training.arena import Arena, build_signature
from ...learner.training.encoded_run import run_with_encoded_inputs
from ...learner.training.history import TrainingHistory
from ...learner.training.input_ranges import calibrate_input_ranges, compute_calibration_budget
from ...learner.training.progress import TrainingProgress
from ...learner.trajectories.schedule import CaseTable
from ...learner.trajectories.turns import Turns
from ..config.adapted_parameters import get_adapted_parameters
from ..config.cases import create_rng
from ..config.factories import (
    build_objective,
    create_training_method,
    load_referenced_policy,
    select_learner_inputs,
    select_view,
)
from ..config.logged_data import load_training_data
from ..config.sections import LearnerConfig
from ..config.sides import build_roles
from ..config.study import Study
from .baselines import find_kept_baseline, select_initial_policy
from .learning_curve import compute_learning_curve
from .multi_objective import serialize_multi_objective_history
from .squad_assignment import attach_training_metadata, check_agents_controlled
from .training_plan import get_learner

_MAX_CONSTANT_POLICIES = 4  # the last ones of a run, which are based on the most episodes

type StageCases = list[tuple[CaseTable, CaseTable]]
"""The training and validation cases of each stage."""


class TrainingResult(NamedTuple):
    """A trained policy, its JSON-serializable history, and a sample of the turns recorded during training."""

    policy: Policy
    history: dict[str, Any]
    turns: Turns


def run_training(
    study: Study,
    learner_name: str,
    repeat_number: int,
    runner: EpisodeRunner,
    stage_cases: StageCases,
    teachers: Sequence[Policy] = (),
    initial_policy: Policy | None = None,
    rng: np.random.Generator | None = None,
    use_refinement: bool = False,
    on_constraints_checked: Callable[[list[ConstraintCheck]], None] | None = None,
    progress: TrainingProgress | None = None,
) -> TrainingResult:
    """Train a learner through the study's stages, and continue it in each later phase of `study.budgets`.

    A phase does not depend on later ones, so its episodes are those of a run that ends with it.

    Args:
        study: The study.
        learner_name: The name of one of the study's learners, or `fixed`.
        repeat_number: The 1-based number of the repeat.
        runner: The runner for all episodes.
        stage_cases: The training and validation cases of each stage.
        teachers: The policy to imitate in each phase. By default it is loaded from the learner's `teacher`, if any.
        initial_policy: The policy to start from. The default is the best of the user's baselines.
        rng: The random stream. The default is the study's stream for this learner and repeat.
        use_refinement: Whether to run a local search from `initial_policy`, if the method supports it.
        on_constraints_checked: Receives the validation result of each constraint after each stage.
        progress: Tracks the score and the best policy so far.
    """
    learner = get_learner(study, learner_name)
    description = runner.coupling.description
    method = create_training_method(learner)
    view = select_view(learner, method, description)
    signature = build_signature(description, get_adapted_parameters(study, description), view)
    signature = select_learner_inputs(learner, signature)
    roles = {
        name: role._replace(signature=select_learner_inputs(learner, role.signature))
        for name, role in build_roles(study, description, view).items()
        if method.trains_roles
    }
    is_fixed_method = isinstance(method, FixedMethod)
    train_policy: Callable[[Arena], Policy] = partial(_run_training_method, learner, use_refinement)
    if roles and is_fixed_method:
        train_policy = partial(optimize_role_constants, roles=roles)
    elif roles:
        train_policy = partial(train_roles, roles=roles, train_policy=train_policy)
    # The Pareto front of `fixed` contains only constant policies, so it excludes mixtures.
    train_stage: Callable[[Arena], Policy] = partial(
        train_multi_objective_policy,
        train_policy=train_policy,
        method=None if roles else method,
        allow_mixtures=not is_fixed_method,
        on_constraints_checked=on_constraints_checked,
    )
    if not teachers and learner.teacher:
        teachers = [load_referenced_policy(learner.teacher, study, description, signature.view)] * len(study.budgets)
    rng = rng or create_rng(study, repeat_number, "training", learner_name)
    objective = build_objective(study, description)
    root_arena = Arena(
        runner,
        signature,
        study.budgets[0],
        rng,
        *stage_cases[-1],
        objective,
        history=TrainingHistory(progress=progress or TrainingProgress()),
        may_add_history=learner.history is None,
        data=load_training_data(learner.data, study, description) if learner.data else None,
        parallel_episodes=study.parallel_episodes,
    )
    root_arena.history.progress.begin_stage(runner, root_arena.train)
    stages = [
        *zip((stage.budget for stage in study.stages), stage_cases, strict=False),
        (study.budget, stage_cases[-1]),
    ]
    is_baseline = learner_name == "fixed"
    initial_baseline = None
    if is_baseline:  # it spends its whole budget on the last stage, which is the one tested
        stages = stages[-1:]
    elif not initial_policy:
        initial_policy = method.build_initial_policy(root_arena) or select_initial_policy(study, root_arena)
        initial_baseline = find_kept_baseline(study, description, initial_policy) if initial_policy else None
    uses_inputs = method.uses_inputs and not is_baseline
    if uses_inputs:
        train_stage = partial(run_with_encoded_inputs, train_stage)
    phase_policies = []
    with runner.coupling.limit_running_episodes(study.parallel_episodes):
        for phase_index, (start_count, end_count) in enumerate(pairwise([0, *study.budgets])):
            root_arena = replace(root_arena, budget=end_count, teacher=teachers[phase_index] if teachers else None)
            root_arena.history.start_phase()
            reserved_episode_count = compute_calibration_budget(end_count - start_count) if uses_inputs else 0
            for budget, (training_cases, validation_cases) in stages:
                budget = min(budget, max(root_arena.remaining - reserved_episode_count, 0))
                arena = root_arena.limit_budget(
                    budget, train=training_cases, validation=validation_cases, start=initial_policy
                )
                arena.history.progress.begin_stage(runner, training_cases)
                initial_policy = extend_training(train_stage, arena) if phase_index else train_stage(arena)
                arena.history.finish_pending_batches()
            assert initial_policy
            policy = calibrate_input_ranges(initial_policy, root_arena)
            phase_policies.append(attach_training_metadata(policy, study, runner))
            stages = stages[-1:]
    if root_arena.history.consumed_episode_count:
        check_agents_controlled(runner)
    history = root_arena.history
    history_record = {
        "episodes": history.consumed_episode_count,
        "curve": compute_learning_curve(history),
        "notes": history.notes,
        "initial_baseline": initial_baseline,
        "constants": _serialize_constant_policies(history, policy, signature),
    }
    history_record |= serialize_multi_objective_history(study, history, runner)
    history_record |= serialize_earlier_policies(phase_policies)
    turns = history.turn_sample.get_turns(policy.signature)
    return TrainingResult(phase_policies[-1], history_record, turns)


def serialize_earlier_policies(phase_policies: list[Policy]) -> dict[str, Any]:
    """Return the history's entry for all but the last of `phase_policies`, which a student imitates in those phases."""
    return {"earlier_policies": list(map(serialize_policy, phase_policies[:-1]))} if phase_policies[:-1] else {}


def read_phase_policies(history: dict[str, Any], final_policy: Policy) -> list[Policy]:
    """Return the policy at the end of each phase of the run that has `history`."""
    return [*map(deserialize_policy, history.get("earlier_policies", [])), final_policy]


def concatenate_histories(histories: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the histories of consecutive runs. Their constant policies, found against other opponents, are dropped."""
    episode_offsets = np.cumsum([0, *(history["episodes"] for history in histories)]).tolist()
    curve: dict[str, list[float]] = {"episodes": [], "measure": []}
    for offset, history in zip(episode_offsets, histories, strict=False):
        curve["episodes"] += [offset + episode for episode in history["curve"]["episodes"]]
        curve["measure"] += history["curve"]["measure"]
    return {
        "episodes": episode_offsets[-1],
        "curve": curve,
        "notes": histories[-1]["notes"],
        "initial_baseline": histories[0]["initial_baseline"],
        "constants": [],
    }


def _serialize_constant_policies(
    history: TrainingHistory, policy: Policy, expected_signature: Signature
) -> list[dict[str, Any]]:
    """Serialize the last constant policies that a run found, latest first."""
    constant_policies = [*history.constants, *([policy] if isinstance(policy, Constant) else [])]
    constant_signature = Signature(expected_signature.outputs)
    return [
        serialize_policy(Constant(constant_signature, constant.values[0]))
        for constant in constant_policies[::-1][:_MAX_CONSTANT_POLICIES]
        if constant.signature.outputs == expected_signature.outputs
    ]


def _run_training_method(learner: LearnerConfig, use_refinement: bool, arena: Arena) -> Policy:
    """Run the learner's method, and verify that its policy can be saved, loaded and executed."""
    try:
        with threadpool_limits(1):  # threads would change the summation order and compete with other jobs
            method = create_training_method(learner)
            trainer = method.create_trainer(arena) if use_refinement else None
            policy = ((trainer and trainer.refine_policy) or method.train)(arena)
    except TurnlinkError, OSError:
        raise
    except Exception as error:
        raise TurnlinkError(f"the method {learner.method} failed:{plugins.format_user_traceback(error)}") from error
    if not isinstance(policy, Policy) or len(policy) != 1:
        raise TurnlinkError(f"the method {learner.method} must return a policy with one member, not {policy!r}")
    with prefix_errors(f"the policy that {learner.method} returned"):
        deserialize_policy(serialize_policy(policy))
        validate_outputs(policy.signature, arena.description)
    return policy
