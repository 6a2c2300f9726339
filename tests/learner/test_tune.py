"""Tunable numbers in rules and functions, and the method `tune`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.bridge import TurnlinkError
from turnlink.learner.loading.policy_files import load_policy, save_policy
from turnlink.learner.loading.rule_text import RuleTextParser, get_source_text
from turnlink.learner.loading.templates import load_template
from turnlink.learner.methods.tune import TuneMethod
from turnlink.learner.multi_objective.training import train_multi_objective_policy
from turnlink.learner.optimization.paired_surrogate import PairedSurrogate
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint, Objective

RULES = (
    "# tune(1, 2, 3) in a comment\r\n"
    "  1. IF level > -1 THEN flow = tune( 1.50 , 0, 10),  # litres\r\n"
    "       count = TUNE(1, 0, 9, integer)\r\n"
    "OTHERWISE flow = 0, count = 0\r\n"
    "\r\n"
    "Use tune(...) to mark a number.\r\n"
)
FUNCTION = """
def control(level, flow=1.5, count=1, label="x"):
    return {"flow": flow, "count": len(range(count))}

def control_by_dict(inputs, flow=1.5, count=1):
    return control(inputs["level"], flow, count)
"""
BOUNDS = {"flow": [0, 10], "count": [0, 9, "integer"]}


@pytest.fixture(autouse=True)
def limit_threads():
    with threadpool_limits(1):
        yield


def run_episode(rng):
    """The cost is lowest at flow 7 and count 4, and has a heavy-tailed scale. The wear grows with the flow."""
    parameters = yield {"level": [rng.random()]}
    flow, count = parameters["flow"][0], parameters["count"][0]
    cost = (1 + (flow - 7) ** 2 + (count - 4) ** 2) * rng.lognormal(0, 0.7) + rng.normal()
    return (-cost, flow + 0.3 * rng.normal()), None


def make_arena(budget, seed=0, capacity=64):
    parameters = {
        "flow": {"default": 0, "low": 0, "high": 10},
        "count": {"default": 0, "low": 0, "high": 9, "whole": True},
    }
    simulator = ScriptedSimulator(
        run_episode, capacity, agents=["level"], parameters=parameters, outcomes=["score", "wear"]
    )
    return make_simulator_arena(simulator, budget, seed)


def write_rules(directory, text=RULES):
    (directory / "rules.txt").write_bytes(text.encode())
    return str(directory / "rules.txt")


def write_function(directory, name="control"):
    (directory / "control.py").write_text(FUNCTION, encoding="utf-8")
    return f"{directory}/control.py:{name}"


def build_template(reference, bounds=None):
    arena = make_arena(0)
    return load_template(reference, bounds or {}, arena.signature, arena.description)


def train_with_objective(method, arena, **objective):
    arena = replace(arena, objective=Objective(success=None, **objective), start=method.build_initial_policy(arena))
    return train_multi_objective_policy(arena, method.train, method)


@pytest.mark.parametrize(
    ("marked", "plain"),
    [
        ("IF x < tune(17.1, 10, 25) THEN y = tune(2, 1, 3, integer)", "IF x < 17.1 THEN y = 2"),
        ("IF tune(2, 1, 3) * x > z - tune(-1, -2, 0) THEN y = 1", "IF 2 * x > z + 1 THEN y = 1"),
        ("IF x > 0 THEN y = tune(-2, -3, 0) ** 2", "IF x > 0 THEN y = 4"),
        ("IF x > 0 THEN y = max(x, tune(1e-3, 1e-4, 1, log, name=floor))", "IF x > 0 THEN y = max(x, 0.001)"),
    ],
)
def test_marker_plays_as_its_present_value(marked, plain):
    marked_policy, plain_policy = (
        RuleTextParser(f"{text}\nOTHERWISE y = 0").build_policy() for text in (marked, plain)
    )
    assert serialize_policy(marked_policy) == serialize_policy(plain_policy)


@pytest.mark.parametrize(
    ("value", "error_pattern"),
    [
        ("tune(1, 0)", r"line 2: expected tune\(VALUE, LOW, HIGH\)"),
        ("tune(level, 0, 1)", "three numbers"),
        ("tune(5, 0, 1)", "5 is outside the bounds 0 to 1"),
        ("tune(1, 1, 1)", "low < high"),
        ("tune(1, 0, 2, int)", "unknown option 'int'"),
        ("tune(1, 0, 2, log)", "lower bound above 0"),
        ("tune(1.5, 0, 2, integer)", "integer value and bounds"),
        ("tune(1, 0, 2, name=a) + tune(1, 0, 3, name=a)", "differs from an earlier marker"),
        ("tune(1, 0, 20)", "flow must be from 0 to 10.*narrow the bounds"),
        ("1, count = tune(1, 0, 9)", "count must be an integer.*add `integer`"),
        ("1", "no number to tune"),
    ],
)
def test_invalid_marker_is_rejected(tmp_path, value, error_pattern):
    with pytest.raises(TurnlinkError, match=error_pattern):
        build_template(write_rules(tmp_path, f"# rules\nALWAYS flow = {value}"))


@pytest.mark.parametrize(
    ("bounds", "error_pattern"),
    [
        ({}, "requires `bounds`"),
        ({"flw": [0, 2]}, "no keyword argument 'flw'.*flow"),
        ({"label": [0, 2]}, "a number as its default"),
        ({"flow": [0]}, r"bounds.flow: expected \[LOW, HIGH\]"),
        ({"flow": [2, 3]}, "1.5 is outside"),
    ],
)
def test_invalid_bounds_are_rejected(tmp_path, bounds, error_pattern):
    with pytest.raises(TurnlinkError, match=error_pattern):
        build_template(write_function(tmp_path), bounds)


def test_saved_text_differs_only_in_changed_numbers(tmp_path):
    save_policy(build_template(write_rules(tmp_path)).build_policy(np.array([[1.5, 4]])), tmp_path / "tuned.json")
    save_policy(load_policy(tmp_path / "tuned.json"), tmp_path / "tuned.txt")
    assert (tmp_path / "tuned.txt").read_bytes().decode() == RULES.replace("TUNE(1,", "TUNE(4,")


def test_text_is_ignored_after_policy_file_is_edited(tmp_path):
    path = tmp_path / "tuned.json"
    save_policy(build_template(write_rules(tmp_path)).build_policy(np.array([[1.5, 4]])), path)
    data = json.loads(path.read_bytes())
    data["rules"][0]["then"]["flow"] = 3
    path.write_text(json.dumps(data), encoding="utf-8")
    assert get_source_text(load_policy(path)) is None


def test_markers_with_one_name_share_a_value(tmp_path):
    text = "IF level > 0.5 THEN flow = tune(1, 0, 5, name=a)\nOTHERWISE flow = 2 * tune(1, 0, 5, name=a)"
    policy = build_template(write_rules(tmp_path, text)).build_policy(np.array([[3.0]]))
    assert [rule.values for rule in policy.rules] == [(3,), (6,)]


@pytest.mark.parametrize("function_name", ["control", "control_by_dict"])
def test_function_population_plays_like_rules(tmp_path, function_name):
    values = np.array([[1.0, 2], [7, 4], [3, 9]])
    functions = build_template(write_function(tmp_path, function_name), BOUNDS).build_policy(values)
    save_policy(functions.select([1]), tmp_path / "tuned.json")
    arena = make_arena(100)
    episodes = arena.draw(3)
    expected = arena.evaluate_population(build_template(write_rules(tmp_path)).build_policy(values), episodes)
    assert (arena.evaluate_population(functions, episodes) == expected).all()
    assert (arena.play(load_policy(tmp_path / "tuned.json"), episodes).score == expected[1]).all()


def test_surrogate_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    surrogate = PairedSurrogate(2)
    surrogate.fit_observations(rng.random((12, 2)), np.arange(12) % 3, rng.normal(size=12))
    point = rng.normal(-1, 0.3, 6)
    loss, gradient = surrogate._update_posterior(point)
    differences = [(surrogate._update_posterior(point + 1e-6 * step)[0] - loss) / 1e-6 for step in np.eye(6)]
    assert gradient == pytest.approx(differences, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_tune_finds_optimum_with_heavy_tailed_costs(tmp_path, seed):
    flow, count = TuneMethod(write_rules(tmp_path)).train(make_arena(60, seed)).rules[0].values
    assert (flow - 7) ** 2 + (count - 4) ** 2 <= 1.5  # the user's numbers are at 39


def test_result_is_independent_of_batch_size(tmp_path):
    method = TuneMethod(write_rules(tmp_path))
    assert method.train(make_arena(20, capacity=1)).source_text == method.train(make_arena(20)).source_text


def test_users_numbers_are_kept_if_nothing_else_works(tmp_path):
    def run_needle_episode(rng):
        parameters = yield {"level": [0]}
        return rng.normal() + 10 * (parameters["flow"][0] == 1.234375), None

    simulator = ScriptedSimulator(
        run_needle_episode, agents=["level"], parameters={"flow": {"default": 0, "low": 0, "high": 10}}
    )
    text = "ALWAYS flow = tune(1.234375, 0, 10)"
    assert TuneMethod(write_rules(tmp_path, text)).train(make_simulator_arena(simulator, 40)).source_text == text


@pytest.mark.parametrize("budget", [0, 1, 7, 8, 12])
def test_tiny_budget_gives_a_policy(tmp_path, budget):
    assert len(TuneMethod(write_rules(tmp_path)).train(make_arena(budget))) == 1


def test_importance_identifies_unused_number(tmp_path):
    arena = make_arena(60)
    TuneMethod(write_rules(tmp_path, RULES.replace("> -1", "> tune(-1, -5, -1)"))).train(arena)
    threshold, *others = (row["importance"] for row in arena.history.notes["numbers"])
    assert threshold < min(others)


def test_constraint_is_satisfied_near_its_bound(tmp_path):
    arena = make_arena(120)
    constraint = Constraint(Criterion("wear", is_maximized=False), 5)
    policy = train_with_objective(TuneMethod(write_rules(tmp_path)), arena, constraints=(constraint,))
    assert arena.history.meets_constraints
    assert 4 < policy.rules[0].values[0] <= 5


def test_tradeoff_gives_front_of_tuned_rules(tmp_path):
    arena = make_arena(120)
    tradeoff = (Criterion("score"), Criterion("wear", is_maximized=False))
    train_with_objective(TuneMethod(write_rules(tmp_path)), arena, tradeoff=tradeoff)
    flows = [
        member.policy.rules[0].values[0] for member in arena.history.pareto_front if get_source_text(member.policy)
    ]
    assert min(flows) < 1
    assert max(flows) > 5.5
    assert len(flows) >= 4
