"""The empirical payoff matrix between the policy populations of two sides."""

from collections.abc import Callable

import numpy as np

from ...bridge.protocol.step_data import BoolArray, Float64Array
from ..policies import Policy
from ..training.policy_equality import find_equal_policy
from .equilibrium import solve_nash_equilibrium

LEARNER_SIDE = 0
OPPONENT_SIDE = 1

MatchupEvaluator = Callable[[Policy, Policy, slice], Float64Array]
"""Runs a learner policy against an opponent policy on a slice of the shared episodes. Returns [side, episode]."""

_CONFIDENCE_Z_SCORE = 2  # a policy within this many standard errors of the game value may be in the support


def orient_matrix(side_index: int, matrix: Float64Array) -> Float64Array:
    """Return `matrix`, indexed [learner policy, opponent policy], with the policies of `side_index` as its rows."""
    return matrix.T if side_index == OPPONENT_SIDE else matrix


class PayoffMatrix:
    """Each side's policy population, and the sampled payoffs of every matchup.

    All matchups run the same episode sequence (common random numbers). `evaluate_matchup` samples the payoffs, and
    `initial_episode_count` is the sample size of a new matchup.
    """

    def __init__(self, evaluate_matchup: MatchupEvaluator, initial_episode_count: int) -> None:
        self.populations: tuple[list[Policy], list[Policy]] = ([], [])
        self._evaluate_matchup = evaluate_matchup
        self._initial_episode_count = initial_episode_count
        self._payoff_samples: dict[tuple[int, int], Float64Array] = {}

    def add_policy(self, side_index: int, policy: Policy) -> int:
        """Add `policy` to side `side_index` unless it is a duplicate, evaluate its matchups, and return its index."""
        population = self.populations[side_index]
        if (existing_index := find_equal_policy(population, policy, ignore_inputs=True)) is not None:
            return existing_index
        population.append(policy)
        for matchup in self._get_matchups(side_index, len(population) - 1):
            self._sample_payoffs(matchup, self._initial_episode_count)
        return len(population) - 1

    def _get_matchups(self, side_index: int, policy_index: int) -> list[tuple[int, int]]:
        return [
            (opponent_index, policy_index) if side_index == OPPONENT_SIDE else (policy_index, opponent_index)
            for opponent_index in range(len(self.populations[1 - side_index]))
        ]

    def _sample_payoffs(self, matchup: tuple[int, int], episode_count: int) -> None:
        samples = self._payoff_samples.get(matchup, np.empty((2, 0)))
        episode_slice = slice(samples.shape[1], samples.shape[1] + episode_count)
        learner_policy = self.populations[LEARNER_SIDE][matchup[0]]
        opponent_policy = self.populations[OPPONENT_SIDE][matchup[1]]
        new_samples = self._evaluate_matchup(learner_policy, opponent_policy, episode_slice)
        self._payoff_samples[matchup] = np.hstack([samples, new_samples])

    def _aggregate_samples(self, aggregate: Callable[[Float64Array], object]) -> Float64Array:
        rows, columns = (range(len(population)) for population in self.populations)
        return np.array([[aggregate(self._payoff_samples[row, column]) for column in columns] for row in rows])

    @property
    def mean_payoffs(self) -> Float64Array:
        """The mean payoffs, indexed [side, learner policy, opponent policy]."""
        return np.moveaxis(self._aggregate_samples(lambda samples: samples.mean(axis=1)), 2, 0)

    @property
    def episode_counts(self) -> Float64Array:
        return self._aggregate_samples(lambda samples: samples.shape[1])

    def compute_payoff_std(self, side_index: int) -> float:
        """Return the standard deviation of the payoff of side `side_index` over all episodes played."""
        return float(np.concatenate([samples[side_index] for samples in self._payoff_samples.values()]).std())

    def _compute_unique_mask(self, side_index: int) -> BoolArray:
        """Return a mask of the policies of side `side_index` whose initial payoff samples are not duplicates."""
        first_indices: dict[bytes, int] = {}
        for policy_index in range(len(self.populations[side_index])):
            sample_bytes = (
                self._payoff_samples[matchup][:, : self._initial_episode_count].tobytes()
                for matchup in self._get_matchups(side_index, policy_index)
            )
            first_indices.setdefault(b"".join(sample_bytes), policy_index)
        return np.isin(np.arange(len(self.populations[side_index])), list(first_indices.values()))

    def solve_equilibrium(self) -> list[Float64Array]:
        """Return each side's equilibrium probabilities over its population."""
        unique_masks = [self._compute_unique_mask(side_index) for side_index in (LEARNER_SIDE, OPPONENT_SIDE)]
        strategies = [np.zeros(len(population)) for population in self.populations]
        equilibrium = solve_nash_equilibrium(*(payoffs[np.ix_(*unique_masks)] for payoffs in self.mean_payoffs))
        for strategy, unique_mask, probabilities in zip(strategies, unique_masks, equilibrium, strict=True):
            strategy[unique_mask] = probabilities
        return strategies

    def refine_estimates(self, episode_budget: int) -> None:
        """Run up to `episode_budget` episodes on the matchups that affect the equilibrium, least sampled first."""
        learner_strategy, opponent_strategy = strategies = self.solve_equilibrium()
        support_masks = [
            self._compute_plausible_support(side_index, strategies) for side_index in (LEARNER_SIDE, OPPONENT_SIDE)
        ]
        matchups = np.argwhere(
            np.outer(support_masks[LEARNER_SIDE], opponent_strategy > 0)
            | np.outer(learner_strategy > 0, support_masks[OPPONENT_SIDE])
        )
        episode_counts = self.episode_counts[tuple(matchups.T)]
        deficits = ((episode_counts.sum() + episode_budget) / len(matchups) - episode_counts).clip(0)
        for (row, column), fraction in zip(matchups, deficits / (deficits.sum() or 1), strict=True):
            if episode_count := int(fraction * episode_budget):
                self._sample_payoffs((int(row), int(column)), episode_count)

    def _compute_plausible_support(self, side_index: int, strategies: list[Float64Array]) -> BoolArray:
        """Return a mask of the policies of side `side_index` that are in its support or not significantly worse."""
        strategy = strategies[side_index]
        opponent_strategy = strategies[1 - side_index]
        expected_payoffs = orient_matrix(side_index, self.mean_payoffs[side_index]) @ opponent_strategy
        standard_errors = self.compute_payoff_std(side_index) * np.sqrt(
            (1 / orient_matrix(side_index, self.episode_counts)) @ opponent_strategy**2
        )
        is_near_best = expected_payoffs + _CONFIDENCE_Z_SCORE * standard_errors >= strategy @ expected_payoffs
        return np.asarray((strategy > 0) | (self._compute_unique_mask(side_index) & is_near_best))
