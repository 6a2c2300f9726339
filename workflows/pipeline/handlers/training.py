"""The handlers that train policies and select the baseline."""

from functools import partial
from typing import TYPE_CHECKING

from ...config.study import slugify
from ...result_paths import POLICY_SOURCE_TEXT
from ...tables import to_csv
from .. import paths
from ..job_cache import read_job_result
from ..job_context import JobContext, get_failure_counts
from ..jobs import Job

if TYPE_CHECKING:
    from ....learner.policies import Policy
    from ...execution.double_oracle import DoubleOracleResult

_SIDE_NAMES = ("ours", "theirs")


def train_policy(context: JobContext) -> None:
    """Train the job's learner, by default the `fixed` baseline, and write the policy, history and logged tables."""
    job = context.job._replace(policy=context.job.learner_name)
    with context.open_episode_runner(include_opponent=True) as runner:
        from ....learner.loading.rule_text import format_policy
        from ....learner.policies.serialization import serialize_policy
        from ....learner.trajectories.sample import save_turns
        from ...execution.learner_training import train_learner
        from ..job_progress import track_training_job

        with track_training_job(context, runner) as progress:
            (policy, history, turns), double_oracle_result = train_learner(
                context.study,
                job.policy,
                job.repeat,
                runner,
                context.load_stage_cases(),
                context.load_teachers(),
                progress=progress,
            )
    if double_oracle_result:
        _write_double_oracle_policies(context, job, double_oracle_result)
        history["arms_race"]["opponent"] = serialize_policy(double_oracle_result.opponent_policy)
    context.write_policy(context.get_file_name("policy"), policy)
    _write_source_text(context, job.format_path(POLICY_SOURCE_TEXT), policy)
    context.write_result("history", history | get_failure_counts(runner))
    if turns.row_count:
        context.write_arrays("history", partial(save_turns, turns))
    for series, rows in history["notes"].items():
        column_names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in column_names}
        context.write_file(job._replace(series=slugify(series)).format_path(paths.NOTES), to_csv(columns))
    if len(policy.lines()) > 1:
        context.write_file(job.format_path(paths.POLICY_TEXT), format_policy(policy))


def _write_double_oracle_policies(context: JobContext, job: Job, result: DoubleOracleResult) -> None:
    """Write the opponent's final policy and the populations of both sides."""
    context.write_policy(job.format_path(paths.FINAL_OPPONENT), result.opponent_policy)
    for side_name, population in zip(_SIDE_NAMES, result.populations, strict=True):
        for index, policy in enumerate(population):
            name = job._replace(series=side_name, number=index).format_path(paths.POPULATION_MEMBER)
            context.write_policy(name, policy)
            _write_source_text(context, name.removesuffix(".json") + ".txt", policy)


def _write_source_text(context: JobContext, name: str, policy: Policy) -> None:
    """If `policy` consists of tuned rules, write the user's text with the tuned numbers."""
    from ....learner.loading.rule_text import get_source_text

    if text := get_source_text(policy):
        context.write_file(name, text)


def select_fixed_policy(context: JobContext) -> None:
    """Select the best constant policy of a repeat's training runs as the `fixed` baseline."""
    with context.open_episode_runner() as runner:
        from ....learner.policies.serialization import deserialize_policy
        from ...execution.baselines import select_fixed_baseline

        constants = [context.load_input_policy("constant")]
        for name in context.files_by_role["histories"]:
            constants += map(deserialize_policy, read_job_result(context.output_directory / name)["constants"])
        cases = context.load_stage_cases()[-1]
        selection = select_fixed_baseline(context.study, context.job.repeat, runner, cases, constants)
    context.write_policy(context.get_file_name("policy"), selection.fixed_policy)
    result = {"episodes": selection.episode_count}
    context.write_result("choice", result | get_failure_counts(runner))
