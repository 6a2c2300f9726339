"""Construction of a study's objective, failure handler, methods and views for a given simulator."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ...bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ...bridge.expressions import Expression
from ...bridge.protocol.description import Description
from ...common import plugins
from ...common.settings import format_validation_error
from ...learner.rollout.failure_handler import FailureHandler
from ...learner.training.objective import Objective
from .adapted_parameters import get_adapted_parameters
from .cases import match_name
from .objectives import BLUE_TEAM_OUTCOMES, parse_constraints, parse_criterion, parse_tradeoff
from .sections import LearnerConfig
from .study import Study

if TYPE_CHECKING:
    from ...learner.methods.base import Method
    from ...learner.policies import Policy, Signature


def build_objective(study: Study, description: Description) -> Objective:
    """Parse the study's `objective`, `constraints` and `tradeoff` against the simulator's outcomes."""
    outcomes = description.outcomes
    objective_config = study.objective
    with prefix_errors("tradeoff"):
        tradeoff = parse_tradeoff(study.tradeoff or [], description, study.is_red_learning)
    with prefix_errors("constraints"):
        constraints = parse_constraints(study.constraints, description)
    with prefix_errors("objective"):
        success = "success" if "success" in outcomes else None
        if objective_config.success and (success := match_name(objective_config.success, outcomes)) not in outcomes:
            raise TurnlinkError(
                f"{description.name} has no outcome {success!r}; {format_suggestion(success, outcomes)}"
            )
        if objective_config.outcome is None and tradeoff:
            criterion = tradeoff[0]
        else:
            outcome = objective_config.outcome or _get_default_outcome(description, success)
            if outcome is None and not study.is_sweep:
                raise TurnlinkError(
                    f"`outcome` is required and has no default; {description.name} reports {', '.join(outcomes)}"
                )
            objective_config = objective_config.model_copy(update={"outcome": outcome or outcomes[0]})
            criterion = parse_criterion(objective_config, description, study.is_red_learning)
    is_opposed = study.is_red_learning and criterion.outcome in BLUE_TEAM_OUTCOMES
    return Objective(*criterion, success, is_opposed, constraints, tradeoff)


def _get_default_outcome(description: Description, success_outcome: str | None) -> str | None:
    """Return the outcome to optimize by default: the only outcome, else "score", else `success_outcome`."""
    outcomes = description.outcomes
    return outcomes[0] if len(outcomes) == 1 else "score" if "score" in outcomes else success_outcome


def has_objective(study: Study, description: Description) -> bool:
    """Return whether some values of the study's measure are better than others.

    In a sweep, that requires an `objective`, an `opponent`, or an outcome whose name implies a direction.
    """
    objective = build_objective(study, description)
    is_configured = study.objective.outcome or study.objective.direction or study.opponent
    return bool(not study.is_sweep or is_configured or objective.outcome in ("score", objective.success))


def _has_main_outcome(study: Study, description: Description) -> bool:
    """Return whether every episode must report the objective's outcome, which in a sweep may be a placeholder."""
    success = build_objective(study, description).success
    return bool(study.objective.outcome or study.tradeoff or _get_default_outcome(description, success))


def build_failure_handler(study: Study, description: Description) -> FailureHandler:
    """Build the handler of failed episodes from `study.on_failure` and the outcomes that the study needs."""
    objective = build_objective(study, description)
    criteria = [objective.criterion] if _has_main_outcome(study, description) else []
    criteria += [*objective.tradeoff, *(constraint.criterion for constraint in objective.constraints)]
    if study.opponent and study.opponent.objective and study.opponent.objective.outcome:
        with prefix_errors("opponent.objective"):
            criteria.append(parse_criterion(study.opponent.objective, description))
    evaluated_names = [*(criterion.outcome for criterion in criteria), *filter(None, [objective.success])]
    derived_expressions = tuple(
        Expression(name) for name in dict.fromkeys(evaluated_names) if name not in description.outcomes
    )
    referenced_names = [*evaluated_names, *(name for expression in derived_expressions for name in expression.names)]
    required_outcomes = tuple(name for name in dict.fromkeys(referenced_names) if name in description.outcomes)
    if study.on_failure is None:
        return FailureHandler(None, required_outcomes, derived_expressions=derived_expressions)
    fallback_outcomes = {match_name(name, description.outcomes): value for name, value in study.on_failure.items()}
    for name in fallback_outcomes.keys() - description.outcomes:
        suggestion = format_suggestion(name, description.outcomes)
        raise TurnlinkError(f"on_failure: {description.name} has no outcome {name!r}; {suggestion}")
    if objective.success and objective.success not in fallback_outcomes:
        fallback_outcomes[objective.success] = float(
            objective.is_opposing_side
        )  # a failed episode is a loss for the learner
    if missing_names := [name for name in required_outcomes if name not in fallback_outcomes]:
        raise TurnlinkError(
            f"on_failure: missing a value for {' and '.join(missing_names)}, which the study uses to score episodes"
        )
    failure_handler = FailureHandler(fallback_outcomes, required_outcomes, derived_expressions=derived_expressions)
    with prefix_errors("on_failure"):
        fallback_columns = {name: np.array([value]) for name, value in fallback_outcomes.items()}
        failure_handler.compute_derived_outcomes(fallback_columns, lambda _: "a failed episode")
    return failure_handler


def create_training_method(learner_config: LearnerConfig) -> Method:
    """Instantiate the training method of `learner_config`, and validate its options."""
    from ...learner.methods.base import Method, PlainMethodAdapter

    if plugins.is_file_reference(learner_config.method):
        method_class = plugins.load_class_from_file(learner_config.method)
    else:
        method_class = plugins.load_plugin("method", learner_config.method)
    if not callable(getattr(method_class, "train", None)):
        raise TurnlinkError(f"{learner_config.method} has no method train(self, arena)")
    fields = dataclasses.fields(method_class) if dataclasses.is_dataclass(method_class) else ()
    field_names = [field.name for field in fields]
    for name in learner_config.options.keys() - field_names:
        suggestion = format_suggestion(name, [*field_names, *LearnerConfig.model_fields])
        raise TurnlinkError(f"the method {learner_config.method} has no option {name!r}; {suggestion}")
    try:
        method = TypeAdapter(method_class).validate_python(learner_config.options) if field_names else method_class()
    except ValidationError as error:
        raise TurnlinkError("; ".join(map(format_validation_error, error.errors()))) from None
    return method if isinstance(method, Method) else PlainMethodAdapter(method.train)


def select_view(learner: LearnerConfig, method: Method, description: Description) -> str:
    """Return `learner.view`, else the method's preferred view if the simulator supports it, else the default."""
    from ...learner.views import create_view, get_default_view_name

    if learner.view is None and (preferred_view := method.preferred_view):
        try:
            create_view(preferred_view, description)
        except TurnlinkError:
            return get_default_view_name(description)
        return preferred_view
    return learner.view or get_default_view_name(description)


def select_learner_inputs(learner: LearnerConfig, signature: Signature) -> Signature:
    """Return `signature` without the learner's `exclude_inputs`, and with its `history`."""
    excluded_names = learner.exclude_inputs or ()
    for name in excluded_names:
        if name not in signature.inputs:
            suggestion = format_suggestion(name, signature.inputs)
            raise TurnlinkError(f"exclude_inputs: the {signature.view} view has no input {name!r}; {suggestion}")
    input_names = tuple(name for name in signature.inputs if name not in excluded_names)
    return dataclasses.replace(signature, inputs=input_names).add_history(learner.history or 0)


def trust_study_controllers(study: Study) -> None:
    """Let saved policies call the functions that `study` names. Validating `study` has the same effect."""
    for reference in study.controller_references:
        from ...learner.policies.user_function import trust_function

        trust_function(reference)


def load_referenced_policy(reference: str, study: Study, description: Description, view: str | None = None) -> Policy:
    """Load the policy named by `reference`: a policy file, a rule text file or `file.py:function`."""
    from ...learner.loading.controllers import Controller

    controller = Controller(reference)
    return controller.build_policy_for_simulator(description, get_adapted_parameters(study, description), view)
