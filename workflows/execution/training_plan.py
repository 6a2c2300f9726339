"""What a learner's training requires, computed without importing the training code."""

import math
from itertools import pairwise
from typing import NamedTuple

from ...bridge.errors import TurnlinkError, format_suggestion
from ...learner.training.batch_sizes import compute_batch_size, compute_window_size
from ..config.sections import LearnerConfig
from ..config.study import Study

_ACTOR_CRITIC_BUDGET_FRACTION = 0.8  # the rest checks the reward, and selects and calibrates the policy


def get_learner(study: Study, name: str) -> LearnerConfig:
    """Return the settings of the learner `name`, which may be `fixed`."""
    learners = study.trained_learners
    if name not in learners:
        raise TurnlinkError(f"the study has no learner {name!r}; {format_suggestion(name, learners)}")
    return learners[name]


def get_trained_teacher(study: Study, learner_name: str) -> str | None:
    """Return the name of the learner's teacher, or None if it has no teacher or the teacher is a file reference."""
    teacher = get_learner(study, learner_name).teacher
    return teacher if teacher and teacher in study.trained_learners else None


def get_teacher_chain(study: Study, learner_name: str) -> list[str]:
    """Return the learners to train, each the teacher of the next, ending with `learner_name`."""
    teacher = get_trained_teacher(study, learner_name)
    return [*(get_teacher_chain(study, teacher) if teacher else []), learner_name]


class DoubleOraclePhase(NamedTuple):
    """The part of a double oracle run that one number of a study's `budget` adds.

    Attributes:
        study: The study with that number as its only budget, which sizes the best responses.
        added_budget: The difference from the previous number.
        round_count: The maximum number of rounds, in proportion to `added_budget`.
    """

    study: Study
    added_budget: int
    round_count: int

    @property
    def equilibrium_budget(self) -> int:
        """The episode budget for refining the payoffs in the support of the phase's final equilibrium."""
        return self.added_budget // 2


def list_double_oracle_phases(study: Study) -> list[DoubleOraclePhase]:
    assert study.opponent
    return [
        DoubleOraclePhase(
            study.copy_with_budget(end), end - start, max(round(study.opponent.rounds * (end - start) / end), 1)
        )
        for start, end in pairwise([0, *study.budgets])
    ]


def estimate_running_episode_count(study: Study, learner_name: str, has_reward: bool) -> int:
    """Return about how many episodes a run of `learner_name` has in flight for most of its budget.

    It never exceeds `study.parallel_episodes`. Without that setting, short phases such as a warm-up may have more.
    """
    method = get_learner(study, learner_name).method
    budget = max(end - start for start, end in pairwise([0, *study.budgets]))
    parallel_count = study.parallel_episodes or 0
    if method == "sb3":
        return 1
    if method == "actor-critic" or (method == "auto" and has_reward):
        budget = int(_ACTOR_CRITIC_BUDGET_FRACTION * budget)
        episode_count = compute_window_size(budget, study.parallel_episodes) or compute_batch_size(budget)
    elif method == "fixed":
        episode_count = max(min(budget // 4, 16), budget // 12, min(parallel_count, budget // 2))
    else:  # the size of a generation of the evolution strategy
        episode_count = max(min(2 * math.isqrt(budget), budget // 4), min(parallel_count, budget // 10))
    return min(episode_count, parallel_count or episode_count)


def count_training_episodes(study: Study) -> int:
    """Return the maximum number of episodes for training one learner, including those of any opponent."""
    if not study.opponent:
        return study.budget
    phases = list_double_oracle_phases(study)
    first_study = phases[0].study
    episode_count = sum(
        phase.round_count * sum(phase.study.best_response_budgets) + phase.equilibrium_budget for phase in phases
    )
    if study.stages:  # the first best response runs through all stages with the full budget
        episode_count += first_study.budget - first_study.best_response_budgets[0]
    round_count = sum(phase.round_count for phase in phases)
    return episode_count + round_count * (round_count + 1) * first_study.matchup_budget
