"""What the report says about collinear factors, and about a sweep's objective."""

import json

import numpy as np
import pytest

from tests.workflows.test_sensitivity import sample_points
from turnlink.bridge.protocol.description import Description
from turnlink.workflows.config.factories import has_objective
from turnlink.workflows.config.study import Study
from turnlink.workflows.report.sobol_summary import is_ranking_known, summarize_effects
from turnlink.workflows.sensitivity.analyzer import SobolAnalyzer
from turnlink.workflows.sensitivity.sobol import SobolResult

U, RNG = sample_points(200, 3)
NOISE = RNG.normal(0, 0.6, 200)
COLLINEAR_PAIR = {"a": U[0], "b": 2 * U[0], "c": U[2]}


@pytest.mark.parametrize(
    ("factors", "values", "names"),
    [
        (COLLINEAR_PAIR, U[0], "a and b"),
        (COLLINEAR_PAIR, 3 * U[0] + U[2], "a and b"),
        (COLLINEAR_PAIR | {"b": U[0] + 0.26 * U[1]}, 2 * U[0] + 0.26 * U[1] + NOISE, "a and b"),
        (dict(zip("abc", U / U.sum(axis=0), strict=True)), U[0] / U.sum(axis=0), "a, b and c"),
    ],
    ids=["only-effect", "largest-effect", "nearly-collinear", "mixture"],
)
def test_collinearity_is_named_as_the_cause(factors, values, names):
    result = SobolAnalyzer(factors).analyze_outcome(values)
    summary = summarize_effects("y", result)
    assert summary.startswith(f"For y, the effects of {names} cannot be separated, because they are collinear")
    assert "most is a" not in summary
    assert not is_ranking_known(result)
    assert SobolResult.from_list(json.loads(json.dumps(result.to_list()))) == result


@pytest.mark.parametrize("values", [U[2] + NOISE / 10, NOISE], ids=["other-factor", "noise"])
def test_collinear_factors_without_an_effect_are_not_named(values):
    assert "collinear" not in summarize_effects("y", SobolAnalyzer(COLLINEAR_PAIR).analyze_outcome(values))


def test_stored_result_without_confounded_factors_is_read():
    result = SobolAnalyzer(COLLINEAR_PAIR).analyze_outcome(np.sin(U[2]))
    assert SobolResult.from_list(result.to_list()[:7]) == result


@pytest.mark.parametrize(
    ("outcomes", "settings", "expected"),
    [
        (["cost"], {}, False),
        (["cost", "delay"], {}, False),
        (["cost"], {"objective": {"direction": "minimise"}}, True),
        (["cost", "delay"], {"objective": "delay"}, True),
        (["cost", "score"], {}, True),
        (["cost", "success"], {}, True),
        (["cost"], {"adapt": None}, True),
    ],
)
def test_sweep_has_an_objective_only_if_it_is_configured_or_implied(outcomes, settings, expected):
    study = Study.model_validate({"simulator": {"endpoint": "unused"}, "adapt": []} | settings)
    assert has_objective(study, Description.from_dict({"outcomes": outcomes})) is expected
