"""The performance of each training method on the built-in scenarios."""

import numpy as np
import pytest

from tests.support.paths import ROOT
from tests.support.scenarios import make_scenario_arena, play_scenario
from tests.support.success_rates import EVASION_PARAMETERS, compute_success_rate
from turnlink.common import plugins
from turnlink.learner import Constant
from turnlink.learner.methods.evolution_strategy import EvolutionStrategyMethod
from turnlink.learner.methods.open_loop import CycleMethod, RandomMethod
from turnlink.learner.methods.pareto_de import ParetoDEMethod, select_parents
from turnlink.learner.methods.specialists import SpecialistsMethod
from turnlink.learner.trajectories.schedule import CaseTable
from turnlink.workflows import evaluate, load_study, train

ADAPTIVE_ASSAULT_SUCCESS_RATE = 0.62  # the best known constant has 0.45


@pytest.fixture(scope="module")
def strategy_policy():
    return EvolutionStrategyMethod().train(make_scenario_arena("assault", 12_000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study_name", "overrides", "best_known_rate"),
    [("assault", {}, 0.45), ("crossing", {"adapt": ["r", "alpha", "tau", "enemy_weight"]}, 0.96)],
)
def test_fixed_approaches_best_known_constant(study_name, overrides, best_known_rate):
    study = load_study(study_name, overrides | {"coupling": "in-process"})
    assert evaluate(study, {"fixed": train(study, "fixed")}, 8000)["success"].mean() > best_known_rate - 0.03


@pytest.mark.slow
def test_evolution_strategy_beats_best_constant(strategy_policy):
    assert compute_success_rate("assault", strategy_policy) > ADAPTIVE_ASSAULT_SUCCESS_RATE


@pytest.mark.slow
def test_default_method_beats_best_constant():
    method_name = load_study("assault", {"learners": {"default": {}}}).learners["default"].method
    assert method_name == "auto"
    policy = plugins.load_plugin("method", method_name)().train(make_scenario_arena("assault", 12_000))
    assert compute_success_rate("assault", policy) > ADAPTIVE_ASSAULT_SUCCESS_RATE


@pytest.mark.slow
def test_default_method_beats_best_constant_when_few_constants_win():
    study = load_study(ROOT / "tests/data/ford/study.yaml")
    assert study.learners["adaptive"].method == "auto"
    policies = {name: train(study, name) for name in ("fixed", "adaptive")}
    fixed_rate, adaptive_rate = evaluate(study, policies, 500)["success"].reshape(2, -1).mean(axis=1)
    assert fixed_rate > 0.7
    assert adaptive_rate > fixed_rate


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["tree", "mlp", "hmm", "q-learning", "pareto-de", "emas"])
def test_method_beats_untuned_policy_on_grid(method_name, strategy_policy):
    arena = make_scenario_arena("assault", 4000 if method_name == "emas" else 8000, teacher=strategy_policy)
    policy = plugins.load_plugin("method", method_name)().train(arena)
    min_gain = 0.2 if method_name in ("tree", "mlp") else 0.04
    assert compute_success_rate("assault", policy) > compute_success_rate("assault", Constant()) + min_gain


def test_evasion_baselines_match_documented_success_rates():
    arena = make_scenario_arena("evasion", 10, EVASION_PARAMETERS)
    assert compute_success_rate("evasion", RandomMethod().train(arena), 20_000) == pytest.approx(0.374, abs=0.012)
    assert compute_success_rate("evasion", CycleMethod([{"turn": 45}, {"turn": -45}]).train(arena)) == 1
    constants = [
        Constant(arena.signature, np.array([turn, speed])) for turn in (-90, -45, 0, 45, 90) for speed in (0.75, 1)
    ]
    best_constant_rate = max(compute_success_rate("evasion", constant, 5000) for constant in constants)
    assert best_constant_rate == pytest.approx(0.24, abs=0.02)


@pytest.mark.parametrize("method", [EvolutionStrategyMethod(), ParetoDEMethod()], ids=["strategy", "pareto-de"])
def test_network_method_solves_evasion(method):
    policy = method.train(make_scenario_arena("evasion", 20_000, EVASION_PARAMETERS))
    assert compute_success_rate("evasion", policy) > 0.85


def test_select_parents_takes_whole_fronts_until_there_are_three():
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.1])
    unit_counts = np.array([0, 2, 1, 3, 4])
    assert sorted(select_parents(scores, unit_counts, 10)) == [0, 1, 2]


def test_select_parents_truncates_large_front():
    assert len(select_parents(np.ones(30), np.zeros(30, int), 8)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("cluster_by", ["opening", "factors"])
def test_specialist_is_selected_by_case(cluster_by):
    factor_name = "squads.movers.fire_range"
    cases = CaseTable(40, {factor_name: np.resize([3.0, 9.0], 40)})
    arena = make_scenario_arena("assault", 3000, train=cases, validation=cases)
    policy = SpecialistsMethod(clusters=2, by=cluster_by).train(arena)
    turns = play_scenario("assault", 6, policy, "decisions", **{factor_name: [3, 9] * 3}).turns
    specialist_indices = [np.unique(turns.rule[turns.episode == episode]).tolist() for episode in range(6)]
    assert specialist_indices in ([[0], [1]] * 3, [[1], [0]] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["strategy", "pareto-de", "emas", "q-learning", "tree"])
def test_short_stage_retains_performance_of_initial_policy(method_name):
    method_class = plugins.load_plugin("method", method_name)
    initial_policy = method_class().train(make_scenario_arena("evasion", 15_000, EVASION_PARAMETERS))
    policy = method_class().train(make_scenario_arena("evasion", 600, EVASION_PARAMETERS, start=initial_policy, seed=3))
    initial_rate = compute_success_rate("evasion", initial_policy)
    assert initial_rate > 0.6
    assert compute_success_rate("evasion", policy) > initial_rate - 0.1
