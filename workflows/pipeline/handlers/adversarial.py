"""The handlers that measure the exploitability of the policies of a study with an `opponent`."""

from typing import TYPE_CHECKING

from ...config.sides import CONSTANT_OPPONENT, DEFAULT_OPPONENT, FINAL_OPPONENT
from ...tables import convert_columns_to_lists
from ..job_context import JobContext, get_failure_counts

if TYPE_CHECKING:
    from ....learner.policies import Policy
    from ....learner.rollout.episode_runner import EpisodeRunner
    from ...execution.double_oracle import DoubleOracle


def create_double_oracle(context: JobContext, runner: EpisodeRunner) -> DoubleOracle:
    from ...execution.double_oracle import DoubleOracle

    return DoubleOracle(context.study, context.job.repeat, runner, context.load_stage_cases())


def load_final_opponent(context: JobContext) -> Policy:
    """Load the opponent's equilibrium policy from the input `history`."""
    from ....learner.policies.serialization import deserialize_policy

    return deserialize_policy(context.read_result("history")["arms_race"]["opponent"])


def train_exploiter(context: JobContext) -> None:
    """Train a best response to the job's policy from scratch."""
    job = context.job
    with context.open_episode_runner(include_opponent=True) as runner:
        from ....learner.multi_agent.payoff_matrix import OPPONENT_SIDE

        double_oracle = create_double_oracle(context, runner)
        policy = context.load_evaluated_policy(runner)
        exploiter = double_oracle.train_best_response(OPPONENT_SIDE, job.policy, policy, f"fresh {job.number}").policy
    context.write_policy(context.get_file_name("reply"), exploiter)


def evaluate_worst_case(context: JobContext) -> None:
    """Rank the opponents of the job's policy on validation cases, and run the test episodes against each."""
    job = context.job
    with context.open_episode_runner(include_opponent=True) as runner:
        from ....learner.multi_agent.payoff_matrix import LEARNER_SIDE, OPPONENT_SIDE
        from ....learner.policies import Constant
        from ...execution.evaluation import record_first_episodes

        double_oracle = create_double_oracle(context, runner)
        policy = context.load_evaluated_policy(runner)
        opponents = _collect_opponents(context, double_oracle, policy)
        test_schedule = context.load_test_schedule()
        validation_episode_count = context.study.get_worst_case_budget(len(test_schedule.seeds))
        validation_schedule = double_oracle.sample_validation_schedule(validation_episode_count, "worst case")
        mean_payoffs = {
            name: double_oracle.compute_payoffs(policy, opponent, validation_schedule).mean(axis=1)
            for name, opponent in (opponents | {DEFAULT_OPPONENT: Constant()}).items()
        }
        outcomes_by_opponent = {
            name: double_oracle.create_runner(LEARNER_SIDE, opponent).run_episodes(policy, test_schedule).outcomes
            for name, opponent in opponents.items()
        }
        ranked_names = sorted(mean_payoffs, key=lambda name: -mean_payoffs[name][OPPONENT_SIDE])
        best_opponent = opponents.get(ranked_names[0], Constant())
        context.write_policy(context.get_file_name("response"), best_opponent)
        if job.repeat == 1 and job.policy in (context.study.main_learner, *context.study.baselines):
            matchup_runner = double_oracle.create_runner(LEARNER_SIDE, best_opponent)
            context.write_arrays("worst", record_first_episodes(matchup_runner, policy, test_schedule).save)
    result = {
        "best": ranked_names[0],
        "best_fresh": next(name for name in ranked_names if name not in (DEFAULT_OPPONENT, FINAL_OPPONENT)),
        "held": float(mean_payoffs[ranked_names[0]][LEARNER_SIDE]),
        "outcomes": {name: convert_columns_to_lists(outcomes) for name, outcomes in outcomes_by_opponent.items()},
    }
    context.write_result("worst", result | get_failure_counts(runner))


def _collect_opponents(context: JobContext, double_oracle: DoubleOracle, policy: Policy) -> dict[str, Policy]:
    """Return the exploiters of `policy`, a new constant best response, and any equilibrium opponent policy."""
    from ....learner.loading.policy_files import load_policy

    opponents = {
        f"reply {number}": load_policy(context.output_directory / name)
        for number, name in enumerate(context.files_by_role["replies"], 1)
    }
    opponents[CONSTANT_OPPONENT] = double_oracle.train_constant_response(context.job.policy, policy)
    if context.files_by_role["history"]:
        opponents[FINAL_OPPONENT] = load_final_opponent(context)
    return opponents


def evaluate_equilibrium_opponent(context: JobContext) -> None:
    """Train and test a best response to the opponent's equilibrium policy.

    The first repeat also records test episodes between the equilibrium policies of both sides.
    """
    with context.open_episode_runner(include_opponent=True) as runner:
        from ....learner.multi_agent.payoff_matrix import LEARNER_SIDE
        from ...execution.evaluation import record_first_episodes

        double_oracle = create_double_oracle(context, runner)
        opponent = load_final_opponent(context)
        test_schedule = context.load_test_schedule()
        best_response = double_oracle.train_best_response(
            LEARNER_SIDE, context.job.policy, opponent, "fresh", teacher=next(reversed(context.load_teachers()), None)
        ).policy
        matchup_runner = double_oracle.create_runner(LEARNER_SIDE, opponent)
        outcomes = matchup_runner.run_episodes(best_response, test_schedule).outcomes
        if context.job.repeat == 1:
            recording = record_first_episodes(matchup_runner, context.load_input_policy("policy"), test_schedule)
            context.write_arrays("pair", recording.save)
    context.write_result("pair", {"fresh": convert_columns_to_lists(outcomes)} | get_failure_counts(runner))
