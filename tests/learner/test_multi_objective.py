"""Constrained and multi-objective training, on a simulator with a known Pareto front."""

import itertools

import numpy as np
import pytest

from tests.support.counting_simulator import CountingSimulator
from tests.support.policies import make_random_network
from tests.support.scripted_simulator import ScriptedSimulator
from tests.support.simulators.dial import PRICES, DialSimulator
from turnlink.bridge import InProcess
from turnlink.learner import Arena, Constant, Signature
from turnlink.learner.methods.auto import AutoMethod
from turnlink.learner.methods.base import Method, PlainMethodAdapter
from turnlink.learner.methods.evolution_strategy import EvolutionStrategyMethod
from turnlink.learner.methods.fixed import FixedMethod
from turnlink.learner.methods.pareto_de import ParetoDEMethod
from turnlink.learner.multi_objective.candidate_pool import CandidatePool
from turnlink.learner.multi_objective.constrained import select_final_candidate
from turnlink.learner.multi_objective.interpolation import interpolate_policies
from turnlink.learner.multi_objective.selection import select_best_feasible_index
from turnlink.learner.multi_objective.training import train_multi_objective_policy
from turnlink.learner.policies.mixture import MixturePolicy
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint, Objective
from turnlink.rules import extract_rules

SUCCESS = Criterion("success")
COST = Criterion("cost", is_maximized=False)
TRADEOFF = Objective("success", tradeoff=(SUCCESS, COST))


def make_min_cost_objective(bound):
    return Objective("cost", False, constraints=(Constraint(SUCCESS, bound, text=f"success >= {bound}"),))


def make_arena(objective, budget, seed=0, power=0.5, simulator=None):
    simulator = simulator or DialSimulator(power)
    signature = build_signature(simulator.description, ("effort",), None)
    runner = EpisodeRunner(InProcess(simulator))
    return Arena(runner, signature, budget, np.random.default_rng(seed), objective=objective)


def measure_efforts(policy):
    """Return the effort that `policy` sets at each of `PRICES`."""
    turns = make_arena(TRADEOFF, 40).play(policy, 40, record=True).turns
    if not policy.signature.inputs:
        return np.full(2, turns.outputs[0, 0])
    prices = turns.inputs[policy.signature.inputs.index("price")]
    return np.array([turns.outputs[0, np.isclose(prices, price).argmax()] for price in PRICES])


def compute_exact_means(policy, power=0.5):
    """Return the success probability and the expected cost of `policy`."""
    if isinstance(policy, MixturePolicy):
        return policy.weights @ np.array([compute_exact_means(component, power) for component in policy.policies])
    efforts = measure_efforts(policy)
    return np.array([np.mean(efforts**power), np.mean(efforts * PRICES)])


def compute_min_cost(success_rate):
    """Return the minimum cost of `success_rate` for a policy that reads the price.

    The optimal success probability is proportional to 1 / price, until it reaches 1 at the low price.
    """
    low_price_rate = min(1.6 * success_rate, 1)
    return (PRICES[0] * low_price_rate**2 + PRICES[1] * (2 * success_rate - low_price_rate) ** 2) / 2


class RandomSearchMethod:
    """A user-defined method with no support for constraints."""

    def train(self, arena):
        population = Constant(Signature(arena.signature.outputs), arena.rng.random((8, 1)))
        episode_count = arena.remaining // len(population)
        best_index = arena.compare(population, episode_count).mean(axis=1).argmax() if episode_count else 0
        return population.select([best_index])


def train_policy(method, arena):
    """Train as a study does, which adapts a plain class and allows no mixtures for `fixed`."""
    method = method if isinstance(method, Method) else PlainMethodAdapter(method.train)
    return train_multi_objective_policy(arena, method.train, method, allow_mixtures=not isinstance(method, FixedMethod))


@pytest.mark.parametrize("power", [0.5, 2])
def test_custom_method_satisfies_constraint_in_90_percent_of_runs_with_little_slack(power):
    arenas = [make_arena(make_min_cost_objective(0.7), 8000, seed, power) for seed in range(20)]
    policies = [train_policy(RandomSearchMethod(), arena) for arena in arenas]
    success_rates = np.array([compute_exact_means(policy, power)[0] for policy in policies])
    assert (success_rates >= 0.7).sum() >= 18
    assert np.median(success_rates) < 0.8


def test_fixed_finds_lowest_cost_feasible_constant():
    arena = make_arena(make_min_cost_objective(0.7), 12_000)
    policy = train_policy(FixedMethod(), arena)
    assert isinstance(policy, Constant)
    assert arena.history.meets_constraints
    assert 0.7 <= compute_exact_means(policy)[0] < 0.8


def test_auto_and_its_rules_are_feasible_at_lower_cost_than_any_constant():
    policy = train_policy(AutoMethod(), make_arena(make_min_cost_objective(0.7), 20_000))
    success_rate, cost = compute_exact_means(policy)
    assert success_rate >= 0.7
    assert cost < compute_min_cost(success_rate) + 0.04
    assert cost < 0.49
    success_rate, cost = compute_exact_means(
        extract_rules(policy, make_arena(make_min_cost_objective(0.7), 8000)).policy
    )
    assert success_rate >= 0.7
    assert cost < 0.49


def test_rules_from_infeasible_teacher_are_tuned_to_feasibility():
    teacher = train_policy(EvolutionStrategyMethod(), make_arena(make_min_cost_objective(0.55), 6000))
    assert compute_exact_means(teacher)[0] < 0.7
    assert (
        compute_exact_means(extract_rules(teacher, make_arena(make_min_cost_objective(0.7), 10_000)).policy)[0] >= 0.7
    )


def test_inactive_constraint_preserves_unconstrained_optimum():
    objective = Objective("success", constraints=(Constraint(COST, 5),))
    assert compute_exact_means(train_policy(EvolutionStrategyMethod(), make_arena(objective, 4000)))[0] > 0.95


def test_infeasible_constraint_is_reported_and_violation_is_minimized():
    arena = make_arena(Objective("cost", False, constraints=(Constraint(Criterion("success + cost"), 3),)), 3000)
    assert compute_exact_means(train_policy(FixedMethod(), arena))[0] > 0.98
    assert not arena.history.meets_constraints


def test_select_best_feasible_prefers_feasibility_then_objective():
    arena = make_arena(make_min_cost_objective(0.7), 6000)
    policies = [Constant(Signature(arena.signature.outputs), np.array([effort])) for effort in (1, 0.1, 0.65, 0.3)]
    assert select_best_feasible_index(arena, policies, 2000) == 2
    assert select_best_feasible_index(arena, policies[1::2], 2000) == 1
    assert select_best_feasible_index(arena, policies[1:3], 2000, verified_index=0) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "compute_front_cost", "max_excess_cost"),
    [
        (FixedMethod(), np.square, 1e-6),
        (EvolutionStrategyMethod(), compute_min_cost, 0.04),
        (ParetoDEMethod(hidden_units=1), compute_min_cost, 0.06),
    ],
    ids=["fixed", "strategy", "pareto-de"],
)
def test_pareto_front_approximates_exact_front(method, compute_front_cost, max_excess_cost):
    arena = make_arena(TRADEOFF, 20_000)
    best_policy = train_policy(method, arena)
    points = np.array([compute_exact_means(member.policy) for member in arena.history.pareto_front])
    assert best_policy is arena.history.pareto_front[0].policy
    assert 8 <= len(points) <= 12
    assert points[0, 0] > 0.95
    assert points[-1, 0] < 0.15
    assert np.abs(np.diff(points[:, 0])).max() < 0.25
    assert np.median([cost - compute_front_cost(success_rate) for success_rate, cost in points]) < max_excess_cost


@pytest.mark.slow
def test_constants_cover_non_convex_front_and_mixtures_dominate_it():
    fronts = {}
    for method in (FixedMethod(), RandomSearchMethod()):
        train_policy(method, arena := make_arena(TRADEOFF, 10_000, power=3))
        fronts[type(method)] = np.array(
            [compute_exact_means(member.policy, 3) for member in arena.history.pareto_front]
        )
    assert np.abs(np.diff(fronts[FixedMethod][:, 1])).max() < 0.3
    success_rate, cost = fronts[RandomSearchMethod][np.abs(fronts[RandomSearchMethod][:, 0] - 0.5).argmin()]
    assert cost < success_rate ** (1 / 3) - 0.1


@pytest.mark.parametrize("budget", [0, 1, 7, 20, 150])
@pytest.mark.parametrize(
    "method",
    [FixedMethod(), EvolutionStrategyMethod(), ParetoDEMethod(), RandomSearchMethod()],
    ids=lambda method: type(method).__name__,
)
def test_training_returns_policy_within_small_budget(method, budget):
    three_criteria = (SUCCESS, COST, Criterion("success - 2 * cost"))
    constrained_tradeoff = make_min_cost_objective(0.99)._replace(tradeoff=three_criteria)
    for objective in (make_min_cost_objective(0.7), TRADEOFF, constrained_tradeoff):
        simulator = CountingSimulator(DialSimulator())
        arena = make_arena(objective, budget, simulator=simulator)
        assert len(train_policy(method, arena)) == 1
        assert simulator.episode_count <= budget
        assert simulator.episode_count == arena.history.consumed_episode_count


@pytest.mark.parametrize("fraction", [0, 1])
def test_interpolation_matches_endpoint_networks_with_different_scalings(fraction):
    signature = make_arena(TRADEOFF, 0).signature
    endpoints = [make_random_network(signature, seed=seed) for seed in (1, 2)]
    expected = measure_efforts(endpoints[fraction])
    assert measure_efforts(interpolate_policies(*endpoints, fraction)) == pytest.approx(expected, abs=1e-5)


def test_remaining_episodes_verify_a_far_better_candidate_that_narrowly_missed_its_margin():
    outage_hours = itertools.cycle([0, 0, 0, 0, 2])  # a mean of 0.4, whose margin over ten episodes is 0.6

    def run_episode(rng):
        (is_cautious,) = (yield {"x": [0]})["is_cautious"]
        return (1000 + rng.random(), 0) if is_cautious else (500, next(outage_hours)), None

    parameters = {"is_cautious": {"choices": [0, 1]}}
    simulator = ScriptedSimulator(run_episode, agents=["x"], parameters=parameters, outcomes=["cost", "outage"])
    constraint = Constraint(Criterion("outage", is_maximized=False), 0.9, text="outage <= 0.9")
    signature = Signature(simulator.description.parameters)
    objective = Objective("cost", False, success=None, constraints=(constraint,))
    pool = CandidatePool(
        Arena(EpisodeRunner(InProcess(simulator)), signature, 40, np.random.default_rng(0), objective=objective)
    )
    for is_cautious in (0, 1):
        pool.add_candidate(Constant(signature, np.array([is_cautious])), 10)
    assert pool.find_best_index() == 1
    assert pool.policies[select_final_candidate(pool, 2, 10)].values.tolist() == [[0]]
