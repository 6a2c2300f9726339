"""Rule extraction from networks trained on the built-in scenarios."""

from typing import NamedTuple

import pytest

from tests.support.scenarios import are_columns_equal, make_scenario_arena, make_schedule, play_scenario
from turnlink import workflows
from turnlink.learner import Constant, Network, Rule, RuleList, load_policy, save_policy
from turnlink.learner.methods.evolution_strategy import EvolutionStrategyMethod
from turnlink.rules import UnsupportedPolicyError, extract_rules, fit_rules, measure_rules
from turnlink.rules.measurement import compute_teacher_agreement
from turnlink.simulator import load_scenario

METHODS = ["distil", "boolean", "via", "rulex", "c-net"]
EXTRACTION_BUDGET = 6000


class TrainedTeacher(NamedTuple):
    scenario: str
    parameter_names: tuple[str, ...]
    network: Network
    success_rate: float
    baseline_success_rate: float


@pytest.fixture(
    scope="module",
    params=[("assault", ("r", "alpha", "tau")), ("evasion", ("turn", "speed"))],
    ids=lambda parameters: parameters[0],
)
def teacher(request):
    scenario, parameter_names = request.param
    network = EvolutionStrategyMethod(hidden_units=2).train(make_scenario_arena(scenario, 10_000, parameter_names))
    success_rate = play_scenario(scenario, 1000, network).outcomes["success"].mean()
    baseline_success_rate = play_scenario(scenario, 1000).outcomes["success"].mean()
    return TrainedTeacher(scenario, parameter_names, network, success_rate, baseline_success_rate)


def record_started_seeds(monkeypatch, scenario):
    """Return a list that receives the seed of every episode that a simulator of `scenario` starts."""
    simulator_class = type(load_scenario(scenario).create_simulator(None))
    original_step = simulator_class.step
    seeds = []

    def record_step(simulator, request):
        if request.start:
            seeds.extend(request.start.seed)
        return original_step(simulator, request)

    monkeypatch.setattr(simulator_class, "step", record_step)
    return seeds


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["distil", *(pytest.param(method, marks=pytest.mark.extended) for method in METHODS[1:])]
)
def test_extracted_rules_approximate_the_teacher_within_the_budget(teacher, method, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        started_seeds = record_started_seeds(patch, teacher.scenario)
        arena = make_scenario_arena(teacher.scenario, EXTRACTION_BUDGET, teacher.parameter_names, seed=1)
        policy, notes, _ = fit_rules(teacher.network, arena, method)
    assert 0 < len(started_seeds) <= EXTRACTION_BUDGET
    assert len(started_seeds) == arena.history.consumed_episode_count

    result = measure_rules(policy, notes, teacher.network, arena.runner, make_schedule(200))
    save_policy(policy, tmp_path / "rules.json")
    outcomes = play_scenario(teacher.scenario, 1000, policy).outcomes
    reloaded_outcomes = play_scenario(teacher.scenario, 1000, load_policy(tmp_path / "rules.json")).outcomes
    assert are_columns_equal(outcomes, reloaded_outcomes)

    teacher_turns = play_scenario(teacher.scenario, 300, teacher.network, "decisions").turns
    agreement_mask = compute_teacher_agreement(policy, teacher.network, teacher_turns)
    assert agreement_mask.mean() > 0.4
    assert result.fidelity == pytest.approx(agreement_mask.all(axis=0).mean(), abs=0.05)
    # `boolean` binarizes every input, which limits its fidelity.
    if method != "boolean":
        assert result.fidelity > 0.4

    gain = outcomes["success"].mean() - teacher.baseline_success_rate
    teacher_gain = teacher.success_rate - teacher.baseline_success_rate
    assert gain > (0.75 if method == "distil" else 0.2) * teacher_gain

    line_parts = [line.partition("   (") for line in result.text.splitlines()[: len(policy.rules)]]
    expected_lines = [f"{number}. {line}" for number, line in enumerate(policy.lines(), 1)]
    assert [rule_text.lstrip() for rule_text, _, _ in line_parts] == expected_lines
    percentages = [int(suffix.partition("%")[0]) for _, _, suffix in line_parts if suffix[0].isdigit()]
    assert sum(percentages) == pytest.approx(100, abs=8)
    if method == "distil":
        assert len(policy.rules) <= 8
        assert max(len(rule.conditions) for rule in policy.rules) <= 4


@pytest.mark.slow
def test_extraction_preserves_a_gain_that_depends_on_values_near_zero():
    study = workflows.load_study("crossing", {"budget": 6000, "rule_episodes": 5000, "coupling": "in-process"})
    network = workflows.train(study)
    rules = workflows.extract(study, network).policy
    successes = workflows.evaluate(study, {"a": network, "b": rules}, 1000)["success"]
    network_success_rate, rule_success_rate = successes.reshape(2, -1).mean(axis=1)
    assert network_success_rate > 0.7
    assert rule_success_rate > network_success_rate - 0.05
    assert any(0 < rule.values[0] < 0.005 for rule in rules.rules)


def test_network_extractor_rejects_a_rule_list():
    arena = make_scenario_arena("assault", 300)
    rules = RuleList(arena.signature, [[Rule((), (1, 1, 1))]])
    with pytest.raises(UnsupportedPolicyError, match="via reads a network's weights, and this is a rules policy"):
        extract_rules(rules, arena, "via")


def test_extraction_rejects_a_policy_without_inputs():
    with pytest.raises(UnsupportedPolicyError, match="reads no inputs"):
        extract_rules(Constant(), make_scenario_arena("assault", 300))
