"""Validation of a study before any episode runs."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ...bridge.process.commands import find_executable, merge_environments
from ...bridge.protocol.description import Description
from ...bridge.security import validate_endpoint
from ...common import plugins
from ...common.process import build_path_environment
from ...common.usage_hints import describe_misuse
from ...learner.trajectories.schedule import CaseTable, Schedule
from ...simulator.scenarios import ScenarioSet
from .adapted_parameters import get_adapted_parameters, validate_adapted_parameters, validate_no_factor_conflict
from .cases import draw_cases, draw_training_cases, get_factor_domains, match_name
from .distributions import compute_factor_range
from .factor_domains import FactorDomain
from .factories import (
    build_failure_handler,
    create_training_method,
    load_referenced_policy,
    select_learner_inputs,
    select_view,
)
from .sections import ExternalSimulatorConfig
from .sides import build_policy_assignment, build_role_study, build_roles, build_sides
from .study import Study, get_tuned_reference

if TYPE_CHECKING:
    from ...learner.policies import Policy
    from ...learner.rollout.policy_assignment import PolicyAssignment


def validate_study(study: Study) -> None:
    """Run every check of `study` that does not require starting an external simulator."""
    with prefix_errors(study.source):
        _validate_study(study)


def _validate_learners(study: Study) -> None:
    for name, learner in study.learners.items():
        with prefix_errors(f"learners.{name}"):
            method = create_training_method(learner)
            _validate_files_exist(learner.files)
            if learner.view:
                plugins.load_plugin("view", learner.view)
            if reference := get_tuned_reference(learner):
                from ...learner.loading.controllers import Controller

                Controller(reference)
            if learner.teacher:
                _validate_teacher(study, name, method.accepts_teacher)
            if learner.data and not method.accepts_data:
                raise TurnlinkError(f"data: the method {learner.method} cannot use it; expected auto or actor-critic")
            if learner.data and not learner.data.is_file():
                raise TurnlinkError(f"data: the file {learner.data} does not exist")


def _validate_study(study: Study) -> None:
    _validate_learners(study)
    for name in study.rules:
        with prefix_errors("rules"):
            plugins.get_entry_point("extractor", name)
    for name, reference in study.baselines.items():
        from ...learner.loading.controllers import Controller

        with prefix_errors(f"baselines.{name}"):
            Controller(reference)
    for name in study.tuned_baselines.keys() & {*study.baselines, *study.learners}:
        raise TurnlinkError(f"the name {name!r} is reserved for a tuned baseline; rename it, or set `tune_baselines`")
    if study.simulator:
        _validate_external_simulator(study.simulator)
    else:
        validate_against_simulator(study, ScenarioSet(study.scenario or {}).build_description())


def _validate_files_exist(paths: list[Path]) -> None:
    for path in paths:
        if not path.exists():
            raise TurnlinkError(f"files: the file {path} does not exist")


def _validate_teacher(study: Study, learner_name: str, accepts_teacher: bool) -> None:
    from ...learner.loading.controllers import Controller

    if not accepts_teacher:
        raise TurnlinkError(f"teacher: the method {study.learners[learner_name].method} does not accept a teacher")
    teacher_chain = [learner_name]
    while (teacher := study.trained_learners[teacher_chain[-1]].teacher) in study.trained_learners:
        if teacher in teacher_chain:
            raise TurnlinkError(f"teacher: circular dependency: {' learns from '.join([*teacher_chain, teacher])}")
        teacher_chain.append(teacher)
    if teacher:
        Controller(teacher)


def _validate_external_simulator(simulator_config: ExternalSimulatorConfig) -> None:
    if simulator_config.endpoint:
        with prefix_errors("simulator.endpoint"):
            validate_endpoint(simulator_config.endpoint, simulator_config.keys)
    if not simulator_config.cwd.is_dir():
        raise TurnlinkError(f"simulator.cwd: the directory {simulator_config.cwd} does not exist")
    with prefix_errors("simulator"):
        _validate_files_exist(simulator_config.files)
    if simulator_config.command:
        program = simulator_config.command[0]
        path = merge_environments(build_path_environment(), simulator_config.env)["PATH"]
        if not find_executable(program, simulator_config.cwd, path):
            location = f"in {simulator_config.cwd}" if Path(program).name != program else "on the PATH"
            message = describe_misuse("command", program) or f"the executable {program!r} was not found {location}"
            raise TurnlinkError(f"simulator.command: {message}")


def validate_against_simulator(study: Study, description: Description) -> None:
    """Check `study` against the `description` of its simulator."""
    from ...learner.trajectories.reward_function import parse_reward_expression

    adapted_parameters = get_adapted_parameters(study, description)
    build_failure_handler(study, description)
    if study.reward is not None:
        with prefix_errors("reward"):
            parse_reward_expression(study.reward, description)
    _validate_baselines(study, description)
    _validate_roles(study, description)
    _validate_learner_signatures(study, description, adapted_parameters)
    for squad, path in study.playing.items():
        with prefix_errors(f"playing.{squad}"):
            policy = load_referenced_policy(str(path), study, description)
            _validate_policy_compatibility(policy, study, description)
        validate_no_factor_conflict(study, [squad], tuple(policy.signature.outputs), f"the policy of playing.{squad}")
    _validate_policy_assignment(build_policy_assignment(study, description), description)
    if study.opponent:
        _validate_opponent(study, description)
    _validate_cases(study, description)


def _validate_baselines(study: Study, description: Description) -> None:
    for name, reference in study.baselines.items():
        with prefix_errors(f"baselines.{name}"):
            policy = load_referenced_policy(reference, study, description)
            _validate_policy_compatibility(policy, study, description)
            if (decision_interval := policy.signature.decide_every) not in (None, study.decide_every):
                raise TurnlinkError(
                    f"the policy has decide_every: {decision_interval}, but the study has {study.decide_every}; "
                    "use the same value in the study, or remove decide_every from the policy's file"
                )


def _validate_learner_signatures(study: Study, description: Description, adapted_parameters: tuple[str, ...]) -> None:
    """Check that each learner's policy signature is compatible with its method and with its teacher."""
    from ...learner.imitation.dataset import validate_teacher_signature
    from ...learner.training.arena import build_signature

    signatures = {}
    for name, learner in (study.tuned_baselines | study.learners).items():
        with prefix_errors(f"learners.{name}" if name in study.learners else f"the tuned baseline {name}"):
            method = create_training_method(learner)
            signature = build_signature(description, adapted_parameters, select_view(learner, method, description))
            signatures[name] = select_learner_inputs(learner, signature)
            method.validate_signature(signatures[name], description)
            if learner.data:
                from .logged_data import load_training_data

                load_training_data(learner.data, study, description)
    for name, learner in study.learners.items():
        if learner.teacher and learner.teacher != "fixed":
            with prefix_errors(f"learners.{name}: teacher"):
                teacher_signature = (
                    signatures.get(learner.teacher)
                    or load_referenced_policy(learner.teacher, study, description, signatures[name].view).signature
                )
                validate_teacher_signature(teacher_signature, signatures[name])


def _validate_cases(study: Study, description: Description) -> None:
    """Check that the cases can be sampled, and that built-in scenarios accept them and the factor bounds."""
    test_cases = draw_cases(study, description, "test", 1)
    for name in study.landscape or ():
        if match_name(name, test_cases.factors) not in test_cases.factors:
            suggestion = format_suggestion(name, test_cases.factors)
            raise TurnlinkError(f"landscape: the study has no factor {name!r}; {suggestion}")
    case_tables = [*itertools.chain(*draw_training_cases(study, description, 1)), test_cases]
    if not study.scenario:
        return
    if isinstance(study.design, str):
        stage_indices = (None, *range(len(study.stages)))
        domain_sets = [get_factor_domains(study, description, stage_index=stage_index) for stage_index in stage_indices]
        domain_sets.append(get_factor_domains(study, description, "test"))
        case_tables += [_sample_corner_cases(domains, description) for domains in domain_sets]
    scenarios = ScenarioSet(study.scenario)
    for cases in case_tables:
        with prefix_errors("at some of the factors' values"):
            scenarios.validate_cases(cases.factors, cases.size)


def _validate_roles(study: Study, description: Description) -> None:
    if not study.roles:
        validate_adapted_parameters(study, description)
    for name in study.roles:
        with prefix_errors(f"roles.{name}"):
            role_study = build_role_study(study, name)
            validate_adapted_parameters(role_study, description)
            role_squads = set(role_study.learning or ()).intersection(description.squad_names)
            for squad in role_squads.difference(study.learning or ()):
                raise TurnlinkError(f"the squad {squad} is not listed in `learning`")
    labels = [label for role in build_roles(study, description, None).values() for label in role.group.labels]
    if len(set(labels)) < len(labels):
        raise TurnlinkError(f"roles: {max(labels, key=labels.count).replace('_is_', ' ', 1)} is assigned to two roles")


def _validate_policy_assignment(assignment: PolicyAssignment, description: Description) -> None:
    """Check the agent groups of `assignment` by constructing an executor, which validates them."""
    from ...learner.policies import Constant
    from ...learner.rollout.policy_assignment import create_executor

    constant_assignment = tuple(entry._replace(policy=Constant()) for entry in assignment)
    empty_schedule = Schedule(np.zeros(0, np.int32))
    create_executor(Constant(), description, empty_schedule, 1, None, 1, constant_assignment)


def _validate_opponent(study: Study, description: Description) -> None:
    opponent_study = build_sides(study, description)[1].study
    if opponent_study.scenario:
        description = ScenarioSet(opponent_study.scenario).build_description()
    with prefix_errors("opponent"):
        _validate_learners(opponent_study)
        validate_against_simulator(opponent_study, description)


def _validate_policy_compatibility(policy: Policy, study: Study, description: Description) -> None:
    """Check the inputs and outputs of `policy` by constructing an executor, which validates them."""
    from ...learner.rollout.policy_executor import PolicyExecutor

    factors = draw_cases(study, description, "train", 1).factors
    PolicyExecutor(policy, description, Schedule(np.zeros(0, np.int32), factors))


def _sample_corner_cases(domains: dict[str, FactorDomain], description: Description) -> CaseTable:
    """Sample cases at the bounds of the numeric factors' `domains`, which a sampled design may not include."""
    rng = np.random.default_rng(0)
    case_count = 4096
    extreme_values = {
        name: domain.choices or compute_factor_range(name, domain, description.factors[name])
        for name, domain in domains.items()
    }
    columns = {
        name: rng.choice(values, case_count)
        for name, values in extreme_values.items()
        if not description.factors[name].choices
    }
    return CaseTable(case_count, columns)
