"""The logged transitions of an actor-critic run.

They have a buffer of their own, because a log has no scores, and its episodes may have any length.
"""

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..policies import Policy
from ..rollout.logged_episodes import LoggedEpisodes
from ..training.arena import Arena
from ..training.episodes import EpisodeResults
from ..training.infinite_values import InfinityReplacer
from .action_space import HybridActionSpace
from .replay_buffer import ReplayBuffer, Transitions
from .returns import TERMINATED, TRUNCATED, RewardSequence, compute_typical_reward

MAX_WARMUP_BUDGET = 60
"""With logged data, the warm-up only has to select the history, so it is no longer than that of this budget."""

_MAX_EQUIVALENT_BUDGETS = 10  # more updates would overfit the played episodes


class LoggedReplay:
    """The transitions of `episodes`, with the rewards that `arena` defines.

    Args:
        episodes: The logged episodes.
        arena: Provides the reward, the agents that learn, and the random numbers that subsample a large log.
        action_space: Defines the inputs and the actions.
        guide: The policy that the actor imitates at first, if any. Its inputs begin with those of `action_space`.
    """

    def __init__(
        self, episodes: LoggedEpisodes, arena: Arena, action_space: HybridActionSpace, guide: Policy | None
    ) -> None:
        runner = arena.runner
        signature = guide.signature if guide else action_space.signature
        turns = episodes.record_decisions(signature, runner.reward_expression, runner.assignment)
        guide_outputs = turns.query_policy(guide).outputs if guide else turns.outputs
        turn_ratio = runner.decide_every // episodes.decide_every  # a table has no rows between decisions
        turns = turns._replace(turn=turn_ratio * turns.turn, wait=turn_ratio * turns.wait, left=turn_ratio * turns.left)
        turns = InfinityReplacer().replace_in_rewards(turns)
        self._buffer = ReplayBuffer(action_space, episodes.episode_count, arena.rng)
        results = EpisodeResults(np.zeros(episodes.episode_count), episodes.outcomes, turns)
        self._buffer.add_episodes(results, guide_outputs)
        self._step_types = RewardSequence.from_rewards(self._buffer, np.zeros(self._buffer.row_count)).step_types

    def append_to(self, played_buffer: ReplayBuffer) -> Transitions:
        """Return the transitions of `played_buffer`, followed by the logged ones as later episodes."""
        offset = len(played_buffer.scores)
        logged = self._buffer.transitions
        logged = logged._replace(
            episode_indices=logged.episode_indices + offset, turn_ids=logged.turn_ids + (offset << 32)
        )
        chunks = [played_buffer.transitions, logged]
        return Transitions(*map(np.concatenate, zip(*chunks, strict=True)))

    def build_rewards(
        self, logged_rewards: Float64Array, played_rewards: Float64Array, played_sequence: RewardSequence
    ) -> RewardSequence:
        """Return `logged_rewards` with step types, and with the offset of `played_sequence` from `played_rewards`.

        If no played trajectory has terminated, the end of a logged one is only where its log stops.
        """
        offset = compute_typical_reward(played_sequence.reward_values - played_rewards)
        step_types = self._step_types.copy()
        if not (played_sequence.step_types == TERMINATED).any():
            step_types[step_types == TERMINATED] = TRUNCATED
        return RewardSequence(logged_rewards + offset, step_types)

    def count_equivalent_episodes(self, played_buffer: ReplayBuffer, budget: int) -> int:
        """Return how many played episodes have as many transitions as the log, up to a multiple of `budget`."""
        episode_count = self._buffer.row_count * len(played_buffer.scores) // played_buffer.row_count
        return min(episode_count, _MAX_EQUIVALENT_BUDGETS * budget)
