"""Overlapping evaluation of generations, so that a generation does not wait for its longest episodes.

A few episodes often last several times as long as the rest. Waiting for these stragglers would leave the simulator
almost idle on most turns, and each turn costs a message. They therefore run concurrently with the next generation and
are reported with a later one. Stragglers are identified by length in turns, never by time, so results are
deterministic.

Only stragglers are deferred: starting every generation before the previous one is scored learns measurably less.
"""

import numpy as np

from ...bridge.protocol.step_data import Float64Array, IntArray
from ..policies import Network
from ..training.arena import Arena
from ..training.episodes import Episodes
from ..trajectories.schedule import Schedule

_TURN_LIMIT_QUANTILE = 0.9  # the turn limit is this quantile of the previous generation's episode lengths
_MAX_CONCURRENT_GENERATIONS = 4  # an older perturbation is too far from the current mean to be informative
_MIN_OVERLAP_POPULATION_SIZE = 200  # a smaller population implies expensive episodes, so none is deferred
_NO_TURN_LIMIT = 2**31 - 1


class GenerationEvaluator:
    """Runs `episodes` in order, in overlapping generations of one episode per member of `template_population`."""

    def __init__(self, arena: Arena, episodes: Episodes, template_population: Network) -> None:
        self._arena = arena
        self._episodes = episodes
        self._population_size = len(template_population)
        self._population_buffer = template_population.select(
            np.tile(np.arange(self._population_size), _MAX_CONCURRENT_GENERATIONS)
        )
        member_indices = (np.arange(episodes.size) % len(self._population_buffer)).astype(np.int32)
        self._queue = arena.runner.create_queue(
            self._population_buffer, Schedule(episodes.seed, arena.consume_budget(episodes), member_indices)
        )
        self._turn_limits = self._queue.turn_limits = np.zeros(episodes.size, np.int64)
        self._pending_indices: IntArray = np.empty(0, np.int32)
        self._started_count = 0
        self._turns_per_generation = _NO_TURN_LIMIT  # added to each running episode's turn limit in every generation

    def evaluate_generation(self, population: Network) -> tuple[IntArray, Float64Array]:
        """Start one episode for each member of `population`, and return the completed episodes' indices and scores.

        After the last generation, every episode has been returned exactly once.
        """
        start_index = self._started_count
        self._started_count += self._population_size
        buffer_offset = start_index % len(self._population_buffer)
        self._population_buffer.assign_members(slice(buffer_offset, buffer_offset + self._population_size), population)
        episode_indices = np.concatenate(
            [self._pending_indices, np.arange(start_index, self._started_count, dtype=np.int32)]
        )
        self._turn_limits[episode_indices] += self._turns_per_generation
        is_last_generation = self._started_count == len(self._turn_limits)
        # The next generation overwrites the oldest members in the buffer, so their episodes must finish now.
        first_retained_index = self._started_count + self._population_size - len(self._population_buffer)
        must_finish = is_last_generation | (episode_indices < first_retained_index)
        self._turn_limits[episode_indices[must_finish]] = _NO_TURN_LIMIT
        runner = self._arena.runner
        queue = self._queue
        runner.run_next_episodes(queue, self._population_size, population)
        is_within_limit = queue.turn_counts[episode_indices] <= self._turn_limits[episode_indices]
        is_complete = queue.finished_mask[episode_indices] & is_within_limit
        completed_indices = episode_indices[is_complete]
        self._pending_indices = episode_indices[~is_complete]
        if self._population_size >= _MIN_OVERLAP_POPULATION_SIZE:
            # If most episodes exceeded the limit, their lengths are unknown and no quantile can be estimated.
            is_majority_complete = len(completed_indices) > self._population_size // 2
            self._turns_per_generation = (
                int(np.quantile(queue.turn_counts[completed_indices], _TURN_LIMIT_QUANTILE, method="higher"))
                if is_majority_complete
                else _NO_TURN_LIMIT
            )
        scores = self._arena.record_outcomes(runner.collect_outcomes(queue, completed_indices))
        self._arena.record_scores(self._episodes.take(completed_indices), scores)
        return completed_indices, scores
