"""Running test episodes, and recording the first few for the report."""

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.policies import Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.rollout.recording import Recording
from ...learner.trajectories.schedule import Schedule

_MAX_RECORDED_EPISODES = 40
_MAX_RECORDING_BYTES = 24 << 20


def record_first_episodes(runner: EpisodeRunner, policy: Policy, schedule: Schedule) -> Recording:
    """Record the first episodes of `schedule`, up to `_MAX_RECORDED_EPISODES` and about `_MAX_RECORDING_BYTES`."""
    first_recording = Recording.from_rollout(runner, policy, schedule.select_rows(slice(1)), "sample")
    bytes_per_episode = first_recording.frames.states.agents.nbytes + first_recording.turns.inputs.nbytes + 1
    max_episode_count = min(_MAX_RECORDED_EPISODES, len(schedule.seeds))
    episode_count = int(np.clip(_MAX_RECORDING_BYTES // bytes_per_episode, 1, max_episode_count))
    remaining_schedule = schedule.select_rows(slice(1, episode_count))
    return first_recording.concatenate_episodes(Recording.from_rollout(runner, policy, remaining_schedule, "sample"))


def run_test_episodes(
    runner: EpisodeRunner, policy: Policy, schedule: Schedule, should_record: bool
) -> tuple[dict[str, Float64Array], Recording | None]:
    """Return the outcomes of all episodes of `schedule` and, if `should_record`, a recording of the first ones."""
    if not should_record:
        return runner.run_episodes(policy, schedule).outcomes, None
    recording = record_first_episodes(runner, policy, schedule)
    remaining_schedule = schedule.select_rows(slice(len(recording.schedule.seeds), None))
    remaining_outcomes = runner.run_episodes(policy, remaining_schedule).outcomes
    outcomes = {name: np.concatenate([recording.outcomes[name], column]) for name, column in remaining_outcomes.items()}
    return outcomes, recording
