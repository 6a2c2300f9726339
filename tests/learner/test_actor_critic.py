"""The actor-critic's returns, and its learning with teams, constraints and a single hidden layer."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.learner.loading.rule_text import RuleTextParser
from turnlink.learner.methods.actor_critic import ActorCriticMethod
from turnlink.learner.methods.auto import AutoMethod
from turnlink.learner.multi_objective.training import train_multi_objective_policy
from turnlink.learner.reinforcement.actor_critic_trainer import ActorCriticTrainer
from turnlink.learner.reinforcement.returns import (
    CONTINUING,
    SUCCESSOR_MISSING,
    TERMINATED,
    TRUNCATED,
    MultistepReturns,
    RewardSequence,
)
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint, Objective
from turnlink.rules import extract_rules

SWITCH = {"switch": {"choices": [0, 1]}}


def compute_test_means(arena, policy):
    outcomes = arena.runner.run_episodes(policy, make_schedule(200)).outcomes
    return {name: values.mean() for name, values in outcomes.items()}


@pytest.mark.parametrize(
    ("last_step_type", "last_reward", "expected_returns"),
    [
        (TERMINATED, 8, [(1 + 1 + 1, 1 / 8, 3), (2 + 2 + 2, 0, 3), (4 + 4, 0, 3), (8, 0, 3)]),
        (TERMINATED, np.nan, [(1 + 1 + 1, 1 / 8, 3), (2 + 2, 1 / 4, 3), (4, 1 / 2, 3), (2, 0, 3)]),
        (TRUNCATED, 8, [(1 + 1 + 1, 1 / 8, 3), (2 + 2, 1 / 4, 3), (4, 1 / 2, 3), (8, 1 / 2, 3)]),
        (SUCCESSOR_MISSING, 8, [(1 + 1 + 1, 1 / 8, 3), (2 + 2, 1 / 4, 3), (4, 1 / 2, 3), (np.nan, 1 / 2, 3)]),
    ],
)
def test_three_step_returns_stop_at_the_end_of_a_trajectory(last_step_type, last_reward, expected_returns):
    rewards = RewardSequence(np.array([1, 2, 4, last_reward]), np.array([*[CONTINUING] * 3, last_step_type]))
    returns = MultistepReturns.from_rewards(rewards, np.full(4, 0.5), 3)
    assert np.array_equal(np.column_stack(returns), expected_returns, equal_nan=True)


def make_team_simulator(agent_count):
    """Return a simulator in which each agent should switch if its `signal` is high, and all share the mean pay."""

    def run_episode(rng):
        pay = total_pay = 0
        for _ in range(5):
            signal = rng.uniform(-1, 1, agent_count)
            actions = yield {"signal": signal, "pay": pay}
            pay = np.mean(actions["switch"] * signal)
            total_pay += pay
        return total_pay / 5, {"signal": signal, "pay": pay}

    return ScriptedSimulator(run_episode, agents=["signal"], world=["pay"], parameters=SWITCH, reward="pay")


@pytest.mark.slow
def test_shared_reward_is_credited_to_individual_agents():
    arena = make_simulator_arena(make_team_simulator(12), 40)
    # The optimum is 0.25, and any constant scores 0.
    assert compute_test_means(arena, ActorCriticMethod().train(arena))["score"] > 0.23


@pytest.mark.slow
def test_hidden_units_gives_a_network_that_proofs_can_read():
    arena = make_simulator_arena(make_team_simulator(1), 100)
    policy = AutoMethod(hidden_units=3).train(arena)
    assert policy.kind == "network"
    assert policy.hidden_unit_count == 3
    assert compute_test_means(arena, policy)["score"] > 0.22
    recorded_counts = [row["episodes"] for row in arena.history.notes["algorithms"]]
    assert sum(recorded_counts) == arena.history.consumed_episode_count


@pytest.mark.slow
def test_every_extractor_reads_a_deep_network():
    arena = make_simulator_arena(make_team_simulator(1), 60)
    policy = ActorCriticMethod().train(arena)
    assert policy.kind == "deep-network"
    for method in ("distil", "rulex", "boolean", "via", "c-net"):
        extraction_arena = make_simulator_arena(make_team_simulator(1), 400)
        result = extract_rules(policy, extraction_arena, method)
        assert compute_test_means(arena, result.policy)["score"] > 0.2, method


@pytest.mark.slow
def test_imitation_of_the_guide_matches_its_score():
    arena = make_simulator_arena(make_team_simulator(1), 100)
    guide = RuleTextParser("IF signal > 0 THEN switch = 1\nOTHERWISE switch = 0").build_policy(arena.signature)
    arena = replace(arena, start=guide)
    imitation = ActorCriticTrainer(arena, arena.remaining).imitate_guide(arena, 3)
    assert compute_test_means(arena, imitation)["score"] > 0.98 * compute_test_means(arena, guide)["score"]


@pytest.mark.slow
def test_discounting_does_not_reward_filling_a_store():
    def run_episode(rng):
        level = pay = total_rent = 0
        for _ in range(60):
            new_level = (yield {"level": [level], "pay": [pay]})["switch"][0]
            pay = 5 * (new_level - level) - 0.2 * new_level
            level = new_level
            total_rent += 0.2 * level
        return -total_rent, None

    simulator = ScriptedSimulator(run_episode, agents=["level", "pay"], parameters=SWITCH, reward="pay")
    arena = make_simulator_arena(simulator, 30)
    # With a horizon below 25 decisions, keeping the store full has the higher discounted return, and scores -12.
    assert compute_test_means(arena, ActorCriticMethod().train(arena))["score"] > -1


@pytest.mark.slow
def test_constraint_reaches_the_reward():
    def run_episode(rng):
        pay = total_pay = fuel = total_fuel = 0
        for _ in range(20):
            price = rng.random()
            fuel = (yield {"price": [price], "pay": [pay], "fuel": [fuel]})["switch"][0]
            pay = price * fuel
            total_pay += pay
            total_fuel += fuel
        return (total_pay, total_fuel), {"price": [0], "pay": [pay], "fuel": [fuel]}

    simulator = ScriptedSimulator(
        run_episode, agents=["price", "pay", "fuel"], parameters=SWITCH, outcomes=["score", "fuel"], reward="pay"
    )
    objective = Objective(success=None, constraints=(Constraint(Criterion("fuel", False), 8),))
    arena = replace(make_simulator_arena(simulator, 300), objective=objective)
    means = compute_test_means(arena, train_multi_objective_policy(arena, AutoMethod().train, AutoMethod()))
    # The best feasible constant scores 0, random switching 4, and switching at the 8 best prices 6.4.
    assert means["fuel"] <= 8
    assert means["score"] > 4.8
    assert {row["algorithm"] for row in arena.history.notes["algorithms"]} == {"actor-critic"}
