"""The handler that runs the test episodes."""

from typing import TYPE_CHECKING, Any

from ...result_paths import WORST_EPISODES
from ...tables import convert_columns_to_lists
from ..job_context import JobContext, get_failure_counts
from ..steps import count_worst_replays

if TYPE_CHECKING:
    from ....learner.policies import Policy
    from ....learner.rollout.episode_runner import EpisodeRunner
    from ....learner.rollout.recording import Recording


def evaluate_policy(context: JobContext) -> None:
    """Run the test episodes with the job's policy. The first repeat also records the first and the worst ones."""
    with context.open_episode_runner() as runner:
        policy = context.load_evaluated_policy(runner)
        result = evaluate_and_record_policy(context, runner, policy, "outcomes", should_record=context.job.repeat == 1)
        context.write_result("outcomes", result)


def evaluate_and_record_policy(
    context: JobContext, runner: EpisodeRunner, policy: Policy, file_role: str, should_record: bool
) -> dict[str, Any]:
    """Run the test episodes with `policy`, and return their outcomes and failure counts.

    If `should_record` is true, a recording of the first episodes is written as a sidecar of the output `file_role`.
    """
    from ...execution.evaluation import run_test_episodes

    outcomes, recording = run_test_episodes(runner, policy, context.load_test_schedule(), should_record)
    result = {"outcomes": convert_columns_to_lists(outcomes), **get_failure_counts(runner)}
    if recording:
        context.write_arrays(file_role, recording.save)
        if context.job.step == "evaluate":
            result |= _record_worst_episodes(context, runner, policy, outcomes, recording)
    return result


def _record_worst_episodes(
    context: JobContext, runner: EpisodeRunner, policy: Policy, outcomes: dict[str, Any], first_recording: Recording
) -> dict[str, Any]:
    """Write a recording of the worst test episodes, and return the result's entry `worst_episodes`, if there is one."""
    from ...config.factories import build_objective, has_objective
    from ...execution.worst_episodes import rank_worst_episodes, record_episodes

    recorded_count = len(first_recording.schedule.seeds)  # It is smaller for large episodes.
    replay_count = min(count_worst_replays(context.job), recorded_count)
    has_agents = first_recording.frames.states.agent_count.any()
    if not (replay_count and has_agents and has_objective(context.study, context.description)):
        return {}
    schedule = context.load_test_schedule()
    # A rerun would give another episode without a seed, and would count a failed episode against the limit again.
    can_rerun = context.simulator_info["follows_seed"] and not runner.failure_handler.failed_count
    candidate_count = len(schedule.seeds) if can_rerun else recorded_count
    candidate_outcomes = {name: column[:candidate_count] for name, column in outcomes.items()}
    objective = build_objective(context.study, context.description)
    indices = rank_worst_episodes(objective, candidate_outcomes)[:replay_count].tolist()
    recording = record_episodes(runner, policy, schedule, first_recording, indices)
    if recording.outcomes[objective.measure].tolist() != outcomes[objective.measure][indices].tolist():
        return {}
    context.write_named_arrays(context.job.format_path(WORST_EPISODES), recording.save)
    return {"worst_episodes": {"indices": indices, "candidates": candidate_count}}
