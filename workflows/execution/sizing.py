"""Probe episodes, and the automatic episode counts that are derived from them."""

import numpy as np

from ...bridge import Coupling, Description
from ...bridge.conformance.tracing import trace_episodes
from ...learner.trajectories.schedule import Schedule, sample_seeds
from ..config.cases import draw_cases
from ..config.factories import build_failure_handler
from ..config.study import Study

_DECISION_PROBE_EPISODES = 2


def build_probe_schedule(study: Study, description: Description, episode_count: int) -> Schedule:
    """Return a schedule of probe episodes on training cases. A shorter schedule is a prefix of a longer one."""
    cases = draw_cases(study, description, "train", 1)
    seeds = sample_seeds(np.random.default_rng(0), 1024, "train")[:episode_count]
    return Schedule(seeds, cases.select_rows(np.arange(episode_count, dtype=np.int32) % cases.size).factors)


def trace_schedule(study: Study, coupling: Coupling, schedule: Schedule) -> list[str]:
    """Run the episodes of `schedule` with constant parameters, and return the digest of each."""
    return trace_episodes(
        coupling, schedule.seeds, schedule.factors, study.max_turns, tolerate_failures=study.on_failure is not None
    )


def measure_decisions_per_episode(study: Study, coupling: Coupling) -> float:
    """Return the mean number of decisions in the first probe episodes, with default parameter values."""
    from ...learner.policies import Constant
    from ...learner.rollout.episode_runner import EpisodeRunner
    from ...learner.training.arena import build_signature

    description = coupling.description
    policy = Constant(build_signature(description, tuple(description.parameters), "features"))
    runner = EpisodeRunner(
        coupling, study.decide_every, study.max_turns, failure_handler=build_failure_handler(study, description)
    )
    schedule = build_probe_schedule(study, description, _DECISION_PROBE_EPISODES)
    turns = runner.run_episodes(policy, schedule, "decisions").turns
    assert turns is not None
    return turns.row_count / _DECISION_PROBE_EPISODES


def resolve_episode_counts(study: Study, coupling: Coupling, setting_name: str) -> Study:
    """Return `study` with its automatic episode counts resolved if `setting_name` is one of them, else unchanged."""
    if setting_name not in study.unsized:
        return study
    return study.resolve_episode_counts(measure_decisions_per_episode(study, coupling))
