"""The double oracle algorithm: keep all policies, solve their payoff matrix, and add best responses to the equilibrium.

Responding only to the other side's latest policy can cycle indefinitely.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..policies import Constant, Policy
from ..policies.mixture import build_mixture
from .payoff_matrix import LEARNER_SIDE, OPPONENT_SIDE, PayoffMatrix, orient_matrix

BestResponseOracle = Callable[[int, Policy, Policy | None, bool], Policy]
"""Trains a best response, given the side, the opposing policy, an initial policy and whether only to refine it."""

# For each side, the fraction of a best response's episodes against a uniformly sampled policy, not the equilibrium.
_UNIFORM_MIXING_FRACTIONS = (0.4, 0.1)
_MIN_RELATIVE_IMPROVEMENT = 0.05  # in standard deviations of the payoff: about 2.5 percentage points of success rate
_MAX_STALLED_ITERATIONS = 5  # consecutive best responses below the minimum improvement, three of them the opponent's
_REFINEMENT_ROUND_COUNT = 4  # the equilibrium's support can change as the payoff estimates improve


class OracleIteration(NamedTuple):
    """The result of one best response.

    Attributes:
        round_number: The round number, from 1.
        side_index: The responding side, `LEARNER_SIDE` or `OPPONENT_SIDE`.
        response_payoff: The learner's expected payoff for the best response against the other side's equilibrium.
        game_value: The learner's equilibrium payoff after adding the best response.
    """

    round_number: int
    side_index: int
    response_payoff: float
    game_value: float


def run_double_oracle(
    train_best_response: BestResponseOracle,
    payoff_matrix: PayoffMatrix,
    max_round_count: int,
    completed_round_count: int = 0,
) -> list[OracleIteration]:
    """Add best responses to `payoff_matrix` until neither side improves or `max_round_count` rounds are complete.

    Each round adds the learner's best response and then the opponent's. The opponent trains without an initial policy.
    The learner continues from its best policy, with a full search if the last best response improved significantly, and
    otherwise with refinement only. `payoff_matrix` holds the policies of `completed_round_count` earlier rounds.
    """
    iterations = []
    if not completed_round_count:
        payoff_matrix.add_policy(OPPONENT_SIDE, Constant())
        payoff_matrix.add_policy(LEARNER_SIDE, train_best_response(LEARNER_SIDE, Constant(), None, False))
        game_value = _compute_game_value(payoff_matrix)
        iterations.append(OracleIteration(1, LEARNER_SIDE, game_value, game_value))
    stalled_count = 0
    for iteration in range(max(2 * completed_round_count, 1), 2 * (completed_round_count + max_round_count)):
        side = iteration % 2
        strategies = payoff_matrix.solve_equilibrium()
        opponent_strategy = strategies[1 - side]
        uniform_fraction = _UNIFORM_MIXING_FRACTIONS[side]
        weights = (1 - uniform_fraction) * opponent_strategy + uniform_fraction / len(opponent_strategy)
        initial_policy = None
        if side == LEARNER_SIDE:
            best_index = (payoff_matrix.mean_payoffs[LEARNER_SIDE] @ weights).argmax()
            initial_policy = payoff_matrix.populations[LEARNER_SIDE][best_index]
        opponent_mixture = build_mixture(payoff_matrix.populations[1 - side], weights)
        refine_only = side == LEARNER_SIDE and stalled_count > 0
        best_response = train_best_response(side, opponent_mixture, initial_policy, refine_only)
        policy_index = payoff_matrix.add_policy(side, best_response)
        expected_payoffs = [orient_matrix(side, payoffs) @ opponent_strategy for payoffs in payoff_matrix.mean_payoffs]
        response_payoff = float(expected_payoffs[LEARNER_SIDE][policy_index])
        game_value = _compute_game_value(payoff_matrix)
        iterations.append(OracleIteration(1 + iteration // 2, side, response_payoff, game_value))
        equilibrium_payoff = strategies[side] @ expected_payoffs[side][: len(strategies[side])]
        improvement = expected_payoffs[side][policy_index] - equilibrium_payoff
        is_stalled = improvement <= _MIN_RELATIVE_IMPROVEMENT * payoff_matrix.compute_payoff_std(side)
        stalled_count = stalled_count + 1 if is_stalled else 0
        if stalled_count >= _MAX_STALLED_ITERATIONS and side == OPPONENT_SIDE:
            break
    return iterations


def refine_equilibrium(payoff_matrix: PayoffMatrix, episode_count: int) -> None:
    """Run approximately `episode_count` more episodes to refine the payoffs that determine the equilibrium."""
    for _ in range(_REFINEMENT_ROUND_COUNT):
        payoff_matrix.refine_estimates(episode_count // _REFINEMENT_ROUND_COUNT)


def _compute_game_value(payoff_matrix: PayoffMatrix) -> float:
    learner_strategy, opponent_strategy = payoff_matrix.solve_equilibrium()
    return float(learner_strategy @ payoff_matrix.mean_payoffs[LEARNER_SIDE] @ opponent_strategy)
