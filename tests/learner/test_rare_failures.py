"""Policies whose typical score is slightly better, but which fail badly in a few episodes."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.formula_runner import UNIT_PARAMETER, make_formula_arena
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.learner import Constant
from turnlink.learner.methods.auto import AutoMethod
from turnlink.learner.methods.evolution_strategy import EvolutionStrategyMethod
from turnlink.learner.methods.fixed import find_best_constant
from turnlink.learner.optimization.failures import FailureHistory
from turnlink.learner.optimization.selection import select_by_successive_elimination, select_first_near_best

FAILURE_RATE = 0.03
MAX_SAFE_VALUE = 0.6


def make_risky_arena(loss, budget, seed=0, is_failure_reproducible=True):
    """Return an arena whose typical score rises by 1 with the value, and that risks `loss` above `MAX_SAFE_VALUE`."""

    def compute_score(values, noise, case_effect):
        is_hazardous = (case_effect if is_failure_reproducible else noise) < FAILURE_RATE
        return values[0] - 10 + 0.1 * noise - np.where(is_hazardous & (values[0] > MAX_SAFE_VALUE), loss, 0)

    return make_formula_arena(compute_score, budget, UNIT_PARAMETER, seed=seed)


def find_failures(scores):
    arena = make_formula_arena(lambda *_: scores, len(scores), UNIT_PARAMETER)
    arena.play(Constant(arena.signature), len(scores))
    return FailureHistory.from_arena(arena)


def test_failures_have_their_frequency_and_mean_loss():
    failures = find_failures([*np.linspace(1, 2, 98), -99, -299])
    assert len(failures.episodes) == 2
    assert failures.frequency == 0.02
    assert failures.mean_loss == 200


@pytest.mark.parametrize(
    "scores",
    [
        [1] * 99 + [0],
        [0] * 99 + [1],
        [7] * 100,
        -np.geomspace(1, 1e6, 100),
        [*np.linspace(1, 1.1, 70), *[0] * 30],
        [*np.linspace(1, 1.0001, 70), *[0] * 30],
    ],
    ids=["rare loss", "rare win", "equal", "heavy tail", "frequent loss", "frequent loss with similar wins"],
)
def test_ordinary_scores_have_no_failures(scores):
    assert find_failures(scores).episodes == []


def test_large_sample_overrides_the_loss_estimated_by_replay():
    failures = FailureHistory([], frequency=0.5, mean_loss=1, min_typical_score=1, typical_range=0.001)
    assert failures.apply_min_losses(np.ones((1, 100)), np.array([0.5])).mean() == pytest.approx(0.97)


def test_failures_of_another_runner_are_ignored():
    arena = make_risky_arena(math.inf, 300)
    arena.play(Constant(arena.signature, np.array([1.0])), 300)
    assert FailureHistory.from_arena(arena).episodes
    assert not FailureHistory.from_arena(replace(arena, runner=make_risky_arena(0, 0).runner)).episodes


@pytest.mark.parametrize("select_index", [select_by_successive_elimination, select_first_near_best])
@pytest.mark.parametrize(("loss", "expected_index"), [(math.inf, 1), (1e4, 1), (5, 0)])
def test_selection_weighs_failures_from_training(select_index, loss, expected_index):
    for seed in range(10):
        arena = make_risky_arena(loss, 1000, seed)
        candidates = Constant(arena.signature, np.array([[1], [0.5]]))
        arena.compare(candidates, 400)
        assert select_index(arena, candidates, 60) == expected_index


def test_margin_does_not_protect_an_incumbent_with_one_infinite_cost():
    def compute_score(values, noise, case_effect):
        return np.where(np.arange(len(noise)) == 0, -math.inf, values[0] + noise)

    arena = make_formula_arena(compute_score, 6, UNIT_PARAMETER)
    assert select_by_successive_elimination(arena, Constant(arena.signature, np.array([[1], [0.5]])), 6, 1.5) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_failure_reproducible", [True, False])
@pytest.mark.parametrize(("loss", "is_risk_optimal"), [(math.inf, False), (6, True)])
def test_constant_search_optimizes_the_mean(loss, is_risk_optimal, is_failure_reproducible):
    for seed in range(3):
        constant = find_best_constant(make_risky_arena(loss, 600, seed, is_failure_reproducible))
        assert (constant.values.item() > MAX_SAFE_VALUE) == is_risk_optimal


@pytest.mark.slow
@pytest.mark.parametrize(("method", "budget"), [(AutoMethod(), 400), (EvolutionStrategyMethod(), 1500)])
def test_adaptive_method_avoids_the_infinite_costs_that_it_has_seen(method, budget):
    def run_episode(rng):
        is_hazardous = rng.random() < FAILURE_RATE
        (speed,) = (yield {"noise": [rng.random()]})["speed"]
        score = -math.inf if is_hazardous and speed > MAX_SAFE_VALUE else speed - 10 + 0.3 * rng.random()
        return (score, speed), None

    parameters = {"speed": {"default": 0.5, "low": 0, "high": 1}}
    for seed in range(3):
        simulator = ScriptedSimulator(run_episode, agents=["noise"], parameters=parameters, outcomes=["score", "speed"])
        arena = make_simulator_arena(simulator, budget, seed)
        policy = method.train(arena)
        replay_arena = replace(arena, budget=2 * budget)
        failed_episodes = FailureHistory.from_arena(arena).episodes
        speeds = [replay_arena.play(policy, episode).outcomes["speed"].item() for episode in failed_episodes]
        assert max(speeds) <= MAX_SAFE_VALUE
