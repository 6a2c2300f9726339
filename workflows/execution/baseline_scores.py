"""The baselines' scores for the progress display of `turnlink train`, which has no test results to read."""

from dataclasses import replace

from ...bridge.errors import prefix_errors
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.arena import Arena
from ...learner.training.criterion import evaluate_outcome
from ...learner.trajectories.schedule import CaseTable, Schedule
from ..config.cases import create_rng
from ..config.factories import build_failure_handler, build_objective
from ..config.study import Study
from .baselines import load_untrained_baselines
from .progress import ProgressLogger

_BUDGET_DIVISOR = 20
_MIN_EPISODE_COUNT = 5
_MAX_EPISODE_COUNT = 200


def measure_baseline_scores(
    study: Study, repeat_number: int, runner: EpisodeRunner, cases: CaseTable, episode_count: int | None
) -> dict[str, float]:
    """Return the mean objective of each of the user's baselines, or else of `untuned`, on the same episodes.

    Args:
        study: The study, with its episode counts resolved.
        repeat_number: The repeat number, which determines the random stream.
        runner: Supplies the connection. Its state is not changed, so training is unaffected.
        cases: The training cases.
        episode_count: The number of episodes for each baseline, or None to derive it from the budget.
    """
    if episode_count is None:
        episode_count = min(max(study.budget // _BUDGET_DIVISOR, _MIN_EPISODE_COUNT), _MAX_EPISODE_COUNT)
    if not episode_count or study.opponent:  # a score against one opponent is not comparable with the run's
        return {}
    description = runner.coupling.description
    policies = load_untrained_baselines(study, description)
    names = list(study.baselines or policies)
    runner = replace(
        runner,
        on_progress=ProgressLogger("baselines", episode_count * len(names)),
        checkpoint=None,
        failure_handler=build_failure_handler(study, description),
        observed_control_flags=set(),
        nonfinite_columns=set(),
    )
    rng = create_rng(study, repeat_number, "baselines", "progress")
    arena = Arena(runner, policies["untuned"].signature, episode_count, rng, cases)
    episodes = arena.draw(episode_count)
    schedule = Schedule(episodes.seed, arena.consume_budget(episodes))
    outcome_name = build_objective(study, description).outcome
    scores = {}
    for name in names:
        with prefix_errors(f"the baseline {name}, which `--baseline-episodes 0` skips"):
            outcomes = runner.run_episodes(policies[name], schedule).outcomes
        scores[name] = float(evaluate_outcome(outcomes, outcome_name).mean())
    return scores
