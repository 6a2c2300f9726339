"""Ranking of a policy's test episodes, and recording of the worst ones for the report."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array
from ...learner.policies import Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.rollout.recording import Recording
from ...learner.training.criterion import Criterion
from ...learner.training.objective import Objective
from ...learner.trajectories.schedule import Schedule
from ...learner.trajectories.turns import StateFrames


def rank_worst_episodes(objective: Objective, outcomes: Mapping[str, Float64Array]) -> NDArray[np.intp]:
    """Return the indices of the episodes in `outcomes`, worst measure first. The training objective breaks ties."""
    measure = Criterion(objective.measure, objective.is_maximized)
    return np.lexsort([objective.criterion.compute_scores(outcomes), measure.compute_scores(outcomes)])


def record_episodes(
    runner: EpisodeRunner, policy: Policy, schedule: Schedule, first_recording: Recording, indices: list[int]
) -> Recording:
    """Record the episodes of `schedule` at `indices`, and run only those that `first_recording` does not contain."""
    recordings = (
        _select_episode(first_recording, index)
        if index < len(first_recording.schedule.seeds)
        else Recording.from_rollout(runner, policy, schedule.select_rows([index]), "sample")
        for index in indices
    )
    return reduce(Recording.concatenate_episodes, recordings)


def _select_episode(recording: Recording, index: int) -> Recording:
    """Return a recording of only the episode at `index`."""
    states, final_mask, outputs = recording.frames
    state_mask = states.episode == index
    selected_states = states.filter_episodes(state_mask)
    turns = recording.turns.select_rows(recording.turns.episode == index)
    return recording._replace(
        schedule=recording.schedule.select_rows([index]),
        outcomes={name: column[[index]] for name, column in recording.outcomes.items()},
        turns=turns._replace(episode=turns.episode - index),
        frames=StateFrames(
            selected_states._replace(episode=selected_states.episode - index),
            final_mask[state_mask],
            outputs[:, states.broadcast_to_agents(state_mask)],
        ),
    )
