"""Selection of the best policy from noisy scores."""

import numpy as np
import pytest

from tests.support.counting_simulator import CountingSimulator
from tests.support.formula_runner import UNIT_PARAMETER, make_formula_arena
from tests.support.success_rates import EVASION_PARAMETERS, compute_success_rate
from turnlink.bridge import InProcess
from turnlink.learner import Arena, Constant, best_of
from turnlink.learner.optimization.selection import (
    rank_by_successive_halving,
    select_by_successive_elimination,
    select_first_near_best,
)
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature
from turnlink.learner.trajectories.schedule import SPLITS
from turnlink.simulator import load_scenario


def make_constants(arena, values):
    return [Constant(arena.signature, np.array([value])) for value in values]


def make_population(arena, values):
    return Constant(arena.signature, np.array(values)[:, None])


def test_successive_halving_finds_best_constant_within_budget():
    simulator = CountingSimulator(load_scenario("evasion-hard").create_simulator(None))
    signature = build_signature(simulator.description, EVASION_PARAMETERS, None)
    # The arena's budget is larger, so that only the function's own budget limits the episode count.
    arena = Arena(EpisodeRunner(InProcess(simulator)), signature, 10_000, np.random.default_rng(0))
    values = [[turn, speed] for turn in (-90, -45, 0, 45, 90) for speed in (0.75, 1)]
    population = Constant(signature, np.array(values))
    rates = [compute_success_rate("evasion-hard", population.select([index])) for index in range(len(population))]
    best_index = rank_by_successive_halving(arena, population, 3000)[0]
    assert rates[best_index] > max(rates) - 0.03
    assert 2900 < simulator.episode_count <= 3000
    assert simulator.episode_count == arena.history.consumed_episode_count


@pytest.mark.parametrize(
    ("budget", "score_gap", "max_episodes"), [(4, 2, 4), (30, 2, 20), (3000, 2, 100), (3000, 0.06, 3000)]
)
def test_successive_elimination_selects_on_validation_cases_and_stops_early(budget, score_gap, max_episodes):
    arena = make_formula_arena(lambda values, noise, _: score_gap * values[0] + noise, 10_000, UNIT_PARAMETER)
    assert select_by_successive_elimination(arena, make_constants(arena, [0.0, 1.0, 0.1, 0.0]), budget) == 1
    assert sum(arena.runner.batch_sizes) <= max_episodes
    assert arena.runner.split_indices == {SPLITS.index("validation")}
    if budget >= 200:
        assert min(arena.runner.batch_sizes) >= 16


@pytest.mark.parametrize("make_candidates", [make_constants, make_population])
@pytest.mark.parametrize("select_index", [select_by_successive_elimination, select_first_near_best])
def test_selection_returns_first_of_equal_best_candidates(select_index, make_candidates):
    arena = make_formula_arena(lambda values, _, case_effect: values[0] + case_effect, 1000, UNIT_PARAMETER)
    assert select_index(arena, make_candidates(arena, [0.0, 1.0, 1.0, 0.5]), 400) == 1


def test_best_of_returns_best_policy():
    arena = make_formula_arena(lambda values, noise, _: values[0] + noise, 1000, UNIT_PARAMETER)
    policies = make_constants(arena, [0.0, 1.0, 0.5])
    assert best_of(arena, policies, 60) is policies[1]


@pytest.mark.parametrize("episode_count", [3, 4, 10, 59])
@pytest.mark.parametrize("best_index", [0, 1, 2])
def test_best_of_compares_policies_within_a_small_budget(episode_count, best_index):
    arena = make_formula_arena(lambda values, _, case_effect: values[0] + case_effect, 1000, UNIT_PARAMETER)
    policies = make_constants(arena, [float(index == best_index) for index in range(3)])
    assert best_of(arena, policies, episode_count) is policies[best_index]
    assert 3 <= arena.history.consumed_episode_count <= episode_count


def test_near_best_selection_compares_candidates_within_a_small_budget():
    arena = make_formula_arena(lambda values, noise, _: values[0] + noise, 1000, UNIT_PARAMETER)
    policies = make_constants(arena, [0.0, 1.0, 0.5])
    assert select_first_near_best(arena, policies, 59) == 1
    assert sum(arena.runner.batch_sizes) <= 59
