"""Running a policy outside a study's test episodes, with one table row for each episode."""

from pathlib import Path
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import IntArray
from ...learner.policies import Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.rollout.recording import Recording
from ...learner.trajectories.schedule import Schedule
from ..tables import merge_episode_columns

ColumnTable = dict[str, Any]
"""Columns by name, ready for `pandas.DataFrame`."""


def generate_seed_sequence(rng: np.random.Generator, seed_count: int) -> IntArray:
    """Return `seed_count` distinct seeds. For the same state of `rng`, a shorter sequence is a prefix of a longer."""
    start = rng.integers(2**31)
    stride = 2 * rng.integers(2**30) + 1  # an odd stride visits every seed exactly once
    return ((start + stride * np.arange(seed_count)) % 2**31).astype(np.int32)


def run_episodes_to_table(
    runner: EpisodeRunner, policy: Policy, schedule: Schedule, recording_path: Path | None
) -> ColumnTable:
    """Run `schedule` and return one row for each episode. With `recording_path`, also save all turns to that file."""
    if recording_path:
        recording = Recording.from_rollout(runner, policy, schedule)
        recording.save(recording_path)
        outcomes = recording.outcomes
    else:
        outcomes = runner.run_episodes(policy, schedule).outcomes
    index_columns = {"episode": np.arange(len(schedule.seeds)) + 1, "seed": schedule.seeds}
    return merge_episode_columns(index_columns, schedule.factors, outcomes)
