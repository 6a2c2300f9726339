"""Parsing of `objective`, `constraints` and `tradeoff`."""

import numpy as np
import pytest

from turnlink.bridge import Description, TurnlinkError
from turnlink.learner.training.criterion import Criterion
from turnlink.workflows.config.factories import build_failure_handler, build_objective
from turnlink.workflows.config.study import Study

OUTCOMES = ["score", "success", "blue_alive", "red_alive", "mean wait", "co2-kg"]
DESCRIPTION = Description.from_dict({"name": "toy", "agents": ["x"], "outcomes": OUTCOMES})


def create_study(**settings):
    return Study.model_validate({"simulator": {"command": "toy"}} | settings)


def parse_objective(**settings):
    return build_objective(create_study(**settings), DESCRIPTION)


@pytest.mark.parametrize(
    ("setting", "expected_criterion"),
    [
        ("Blue_Alive - 0.5 * red_alive", Criterion("blue_alive - 0.5 * red_alive")),
        ({"outcome": "`Mean Wait` * 2", "direction": "min"}, Criterion("`mean wait` * 2", False)),
        ("co2-kg", Criterion("co2-kg")),
        ("(`co2-kg`)", Criterion("co2-kg")),
    ],
)
def test_objective_accepts_outcome_or_expression(setting, expected_criterion):
    objective = parse_objective(objective=setting)
    assert objective.criterion == expected_criterion
    assert objective.measure == expected_criterion.outcome


def test_minimized_expression_has_negated_score():
    objective = parse_objective(objective={"outcome": "red_alive - blue_alive", "direction": "minimise"})
    outcomes = {"success": np.zeros(2), "red_alive": np.array([1.0, 5]), "blue_alive": np.array([3.0, 0])}
    assert objective.compute_scores(outcomes).tolist() == [2, -5]


def test_objective_defaults_to_first_tradeoff_criterion():
    tradeoff = [{"outcome": "red_alive", "direction": "minimise"}, "success"]
    assert parse_objective(tradeoff=tradeoff).criterion == Criterion("red_alive", False)
    assert parse_objective(tradeoff=tradeoff, objective="score").criterion == Criterion("score")


@pytest.mark.parametrize(
    ("text", "bounds"),
    [
        ("Success ≥ 0.7", [("success", True, 0.7)]),
        ("-1 / 2 > `co2-kg`", [("co2-kg", False, -0.5)]),
        ("2 <= red_alive <= 4", [("red_alive", True, 2), ("red_alive", False, 4)]),
        ("success >= .5 and `mean wait` < 1e2", [("success", True, 0.5), ("mean wait", False, 100)]),
        ("blue_alive >= 2 * red_alive", [("blue_alive - 2 * red_alive", True, 0)]),
        ("(blue_alive > 0) >= 0.9", [("blue_alive > 0", True, 0.9)]),
    ],
)
def test_constraints_are_parsed_into_bounds(text, bounds):
    constraints = parse_objective(constraints=text).constraints
    assert [(*constraint.criterion, constraint.bound) for constraint in constraints] == bounds


def test_mean_equal_to_bound_satisfies_only_inclusive_constraint():
    inclusive, strict = parse_objective(constraints=["success >= 0.3", "success > 0.3"]).constraints
    assert inclusive.is_satisfied(0.7 - 0.4)
    assert not strict.is_satisfied(0.1 + 0.2)
    assert not inclusive.is_satisfied(0.2999)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "blue_alve - red_alive"}, "objective: toy has no outcome 'blue_alve'; did you mean"),
        ({"objective": "3"}, "references no outcome"),
        ({"objective": "__import__('os')"}, "not a valid expression"),
        ({"constraints": "success"}, "constraints: 'success' is not a bound"),
        ({"constraints": "success = 1"}, "is not a bound"),
        ({"constraints": "success > 0.5 or score > 1"}, "is not a bound"),
        ({"constraints": "success > 1 / 0"}, "must compare an outcome"),
        ({"constraints": ["success >= 0.8", "success <= 0.5"]}, "conflict; the lower bound must be less"),
        ({"tradeoff": ["success", "Success"]}, "tradeoff: 'success' is listed twice"),
        ({"tradeoff": OUTCOMES}, "expected at most 4 objectives"),
        ({"tradeoff": ["success", {"direction": "min"}]}, "`outcome` is required"),
        ({"constraints": "red_alive < 3", "on_failure": {"score": 0}}, "missing a value for red_alive"),
        (
            {"objective": "score / red_alive", "on_failure": {"score": 0, "red_alive": 0}},
            "on_failure: .* is undefined",
        ),
    ],
)
def test_invalid_objective_settings_are_rejected(settings, message):
    with pytest.raises(TurnlinkError, match=message):
        build_failure_handler(create_study(**settings), DESCRIPTION)


def test_undefined_expression_error_identifies_episode():
    failure_handler = build_failure_handler(create_study(objective="blue_alive / red_alive"), DESCRIPTION)
    assert failure_handler.required_outcomes == ("success", "blue_alive", "red_alive")
    with pytest.raises(TurnlinkError, match="is undefined in 1, which ended with blue_alive = 0 and red_alive = 0"):
        failure_handler.compute_derived_outcomes(
            {"blue_alive": np.array([2.0, 0]), "red_alive": np.array([0.0, 0])}, str
        )
