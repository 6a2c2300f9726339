"""`turnlink evaluate`: comparing policies on new test episodes, outside a study."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from ...bridge.errors import TurnlinkError
from ...learner.loading.controllers import Controller
from ...learner.multi_objective.constraint_check import ConstraintCheck
from ...learner.policies import Policy
from ..config.cases import build_test_schedule
from ..config.factories import build_objective
from ..config.study import Study
from ..execution.clusters import EpisodeClusters
from ..execution.constraint_checks import check_constraints
from ..execution.constraint_messages import log_constraint_checks
from ..execution.episode_table import ColumnTable, run_episodes_to_table
from ..execution.progress import ProgressLogger
from ..execution.saved_policies import iter_policy_runners
from ..execution.sizing import resolve_episode_counts
from ..execution.stable_sources import run_with_stable_sources
from ..statistics import GainEstimate, MeanEstimate, estimate_gain, estimate_mean, is_binary_outcome
from ..tables import merge_episode_columns

_EVALUATION_REPEAT_OFFSET = 1 << 20  # exceeds any repeat number, so the cases differ from the study's


class EvaluationResult(NamedTuple):
    """The result of `evaluate_with_statistics`.

    Attributes:
        episode_table: One row for each policy and episode.
        means: The mean estimates, by outcome and then by policy.
        measure: The name of the outcome that the study optimizes.
        differences: For each policy after the first, its difference from the first in `measure`.
        constraint_checks: For each policy, the result of each of the study's constraints.
    """

    episode_table: ColumnTable
    means: dict[str, dict[str, MeanEstimate]]
    measure: str
    differences: dict[str, GainEstimate]
    constraint_checks: dict[str, list[ConstraintCheck]]


def evaluate(
    study: Study, policies: Mapping[str, Policy | Controller], episodes: int | None = None, seed: int = 1
) -> ColumnTable:
    """Run policies on the same new cases from the study's test ranges, and return one row for each episode.

    Logs whether each policy satisfied each of the study's constraints. A violation is a warning.

    Args:
        study: The study, from `load_study`.
        policies: The policies, by the names to use in the table.
        episodes: The number of episodes for each policy. The default is the study's number of test episodes.
        seed: The seed that selects the cases.
    """
    result = evaluate_with_statistics(study, policies, episodes, seed)
    for policy_name, checks in result.constraint_checks.items():
        log_constraint_checks(policy_name, checks, "test")
    return result.episode_table


def evaluate_with_statistics(
    study: Study, policies: Mapping[str, Policy | Controller], episode_count: int | None = None, seed: int = 1
) -> EvaluationResult:
    """Run the episodes of `evaluate`, and also estimate means and differences with confidence intervals."""
    return run_with_stable_sources(study, lambda: _evaluate_policies(study, policies, episode_count, seed))


def _evaluate_policies(
    study: Study, policies: Mapping[str, Policy | Controller], episode_count: int | None, seed: int
) -> EvaluationResult:
    if not policies:
        raise TurnlinkError("`policies` is empty; expected at least one policy to evaluate")
    if episode_count:  # `replications` would take precedence over it
        study = study.model_copy(update={"replications": None})
    tables = []
    schedule = None
    with ExitStack() as stack:
        for policy, _, runner in iter_policy_runners(study, policies.values(), stack):
            if schedule is None:
                if episode_count:
                    sized_study = study.model_copy(update={"test_episodes": episode_count})
                else:
                    sized_study = resolve_episode_counts(study, runner.coupling, "test_episodes")
                description = runner.coupling.description
                schedule = build_test_schedule(sized_study, description, _EVALUATION_REPEAT_OFFSET + seed)
                progress = ProgressLogger("evaluate", len(schedule.seeds) * len(policies))
            runner.on_progress = progress
            tables.append(run_episodes_to_table(runner, policy, schedule, None))
    assert schedule
    policy_names = np.repeat(list(policies), len(schedule.seeds))
    columns = {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
    objective = build_objective(study, description)
    constrained_outcomes = (constraint.criterion.outcome for constraint in objective.constraints)
    column_names = {
        name: f"outcome.{name}" if f"outcome.{name}" in columns else name
        for name in (objective.measure, *description.outcomes, *constrained_outcomes)
    }
    outcomes_by_policy = {
        policy_name: {name: table[column_name][None] for name, column_name in column_names.items()}
        for policy_name, table in zip(policies, tables, strict=True)
    }
    is_binary = {
        name: is_binary_outcome(columns[column_name], name == objective.success)
        for name, column_name in column_names.items()
    }
    clusters = EpisodeClusters(study, [schedule])
    means = {
        name: {
            policy_name: estimate_mean(
                outcomes[name], is_binary=is_binary[name], cluster_ids=clusters.find_ids(name, outcomes)
            )
            for policy_name, outcomes in outcomes_by_policy.items()
        }
        for name in column_names
    }
    measure = objective.measure
    (_, reference_outcomes), *compared_policies = outcomes_by_policy.items()
    differences = {
        policy_name: estimate_gain(
            outcomes[measure],
            reference_outcomes[measure],
            is_binary=is_binary[measure] or objective.is_success_measure,
            cluster_ids=clusters.find_ids(measure, outcomes, reference_outcomes),
        )
        for policy_name, outcomes in compared_policies
    }
    constraint_checks = {
        policy_name: check_constraints(objective.constraints, outcomes, clusters)
        for policy_name, outcomes in outcomes_by_policy.items()
    }
    table = merge_episode_columns({"policy": policy_names}, {}, columns)
    return EvaluationResult(table, means, measure, differences, constraint_checks)
