"""A simulator that repeats recorded states."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import EndedEpisodes, Float64Array, State, StepRequest, StepResponse


class PlaybackSimulator:
    """A simulator that returns recorded states in order, and ignores the parameters that it receives.

    Args:
        description: The description of the states.
        states: The states on which decisions were made, sorted by episode and then by turn.
        episode_count: The number of episodes.
        outcomes: The value of each outcome per episode, by name. An omitted outcome is NaN.
        final_states: The final states of the episodes that have one.
    """

    def __init__(
        self,
        description: Description,
        states: State,
        episode_count: int,
        outcomes: Mapping[str, Float64Array],
        final_states: State | None = None,
    ) -> None:
        # Recorded ids have been remapped, so each denotes a single agent.
        self.description = replace(description, reuses_ids=False)
        self.capacity = episode_count
        self._states = states
        self._final_states = final_states or State.create_empty(description)
        self._outcomes = np.array([outcomes.get(name, np.full(episode_count, np.nan)) for name in description.outcomes])
        self._episode_lengths = np.bincount(states.episode, minlength=episode_count)
        self._turn = -1

    def step(self, request: StepRequest) -> StepResponse:
        # The capacity covers all episodes, so they start together and share one turn counter.
        self._turn += 1
        first_rows = np.cumsum(self._episode_lengths) - self._episode_lengths
        rows = (first_rows + self._turn)[self._episode_lengths > self._turn]
        running_states = self._states.take_episodes(rows) if len(rows) else None
        ended_episodes = np.flatnonzero(self._episode_lengths == self._turn).astype(np.int32)
        if not len(ended_episodes):
            return StepResponse(running_states)
        has_ended = np.isin(self._final_states.episode, ended_episodes)
        final_states = self._final_states.filter_episodes(has_ended) if has_ended.any() else None
        return StepResponse(
            running_states, EndedEpisodes(ended_episodes, self._outcomes[:, ended_episodes], final_states)
        )
