"""Infinite outcomes and rewards in training."""

import json
import math

import numpy as np
import pytest

from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.bridge import InProcess
from turnlink.common.storage import to_json
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.infinite_values import InfinityReplacer
from turnlink.learner.trajectories.schedule import CaseTable
from turnlink.workflows.config.study import Study
from turnlink.workflows.execution.training import run_training

INF = math.inf
MINIMIZE_COST = {"objective": {"outcome": "cost", "direction": "minimise"}}


def make_cliff(edge=0.6, has_reward=True, reward_table="agents"):
    """Return a simulator whose cost falls with `speed`, but is infinite if `speed` exceeds `edge`."""

    def run_episode(rng):
        cost = speed = step_cost = 0
        for _ in range(4):
            (speed,) = (yield {"noise": [rng.random()], "reward": [-step_cost]})["speed"]
            cost += (step_cost := INF if speed > edge else 101 - speed)
            if step_cost == INF:
                break
        return (cost, speed), {"noise": [0], "reward": [-step_cost]}

    tables = {"agents": ["noise", "reward"]} if reward_table == "agents" else {"agents": ["noise"], "world": ["reward"]}
    parameters = {"speed": {"default": 0.9, "low": 0, "high": 1}}
    reward = "reward" if has_reward else None
    return ScriptedSimulator(run_episode, **tables, reward=reward, parameters=parameters, outcomes=["cost", "score"])


def train_on_cliff(simulator, method, settings):
    """Return the mean test cost of the trained policy, and its constraint checks."""
    study = Study.model_validate(
        {"simulator": {"command": ["unused"]}, "budget": 400, "learners": {"adaptive": method}} | settings
    )
    runner = EpisodeRunner(InProcess(simulator))
    checks = []
    result = run_training(study, "adaptive", 1, runner, [(CaseTable(),) * 2], on_constraints_checked=checks.extend)
    to_json("results", result.history)
    return runner.run_episodes(result.policy, make_schedule(20)).outcomes["cost"].mean(), checks


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "fixed", "pareto-de", "q-learning", "strategy"])
def test_method_avoids_an_infinite_cost(method):
    assert train_on_cliff(make_cliff(), method, MINIMIZE_COST)[0] < INF


@pytest.mark.slow
def test_infinite_cost_violates_a_bound_far_above_the_finite_costs():
    cost, (check,) = train_on_cliff(make_cliff(has_reward=False), "fixed", {"constraints": ["cost <= 1e9"]})
    assert cost < 403
    assert check.is_satisfied


@pytest.mark.slow
def test_constraint_check_shows_an_unavoidable_infinite_cost():
    _, (check,) = train_on_cliff(make_cliff(edge=-1), "fixed", {"constraints": ["cost <= 5"]})
    assert check.mean == INF


@pytest.mark.parametrize("reward_table", ["agents", "world"])
def test_infinite_reward_is_worse_than_a_whole_episode_of_finite_ones(reward_table):
    arena = make_simulator_arena(make_cliff(reward_table=reward_table), 2)
    turns = arena.play(Constant(arena.signature, np.array([[0], [1]])), 2, [0, 1], record=True).turns
    safe_return, crash_return = np.bincount(turns.episode, turns.reward)
    assert -INF < crash_return < safe_return


def test_surrogates_are_beyond_the_finite_values_of_earlier_batches():
    replacer = InfinityReplacer()
    replacer.replace_in_outcomes({"cost": np.array([-5e6, 7e6])}, (), is_validation=False)
    costs = replacer.replace_in_outcomes({"cost": np.array([-INF, 1, math.nan, INF])}, (), is_validation=False)["cost"]
    assert -INF < costs[0] < -5e6
    np.testing.assert_array_equal(costs[1:3], [1, math.nan])
    assert 7e6 < costs[3] < INF


@pytest.mark.parametrize("is_validation", [False, True])
def test_one_infinite_episode_outweighs_all_finite_differences(is_validation):
    costs = np.array([[INF] + [0] * 9999, [1] * 10_000])
    outcomes = InfinityReplacer().replace_in_outcomes({"cost": costs}, (), is_validation)
    risky_mean, safe_mean = outcomes["cost"].mean(axis=1)
    assert risky_mean > safe_mean


def test_infinity_is_stored_as_standard_json():
    content = {'an "Infinity" or NaN': [INF, -INF]}
    assert json.loads(to_json("results", content), parse_constant=pytest.fail).items() >= content.items()
    with pytest.raises(ValueError, match="cannot contain NaN"):
        to_json("results", {"mean": math.nan})
