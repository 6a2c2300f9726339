"""Factors with a distribution: validation, sampling in every design, stored settings and Sobol indices."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from jsonschema import Draft7Validator
from scipy import stats

from tests.workflows.test_designs import build_study_and_description, draw_test_factors
from tests.workflows.test_sensitivity import get_index_arrays
from turnlink.bridge import TurnlinkError
from turnlink.bridge.protocol.description import Factor
from turnlink.common.settings import validate_settings
from turnlink.workflows import load_study, schema
from turnlink.workflows.config.cases import draw_cases
from turnlink.workflows.config.factor_domains import FactorDomain
from turnlink.workflows.config.loader import read_study
from turnlink.workflows.config.serialization import serialize_study
from turnlink.workflows.config.study import Study
from turnlink.workflows.report.extrapolation import is_outside_training_range
from turnlink.workflows.report.factor_descriptions import format_factor_domain
from turnlink.workflows.sensitivity.analyzer import SobolAnalyzer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NORMAL = {"distribution": "normal", "mean": 5, "sd": 1}
LOGNORMAL = {"distribution": "lognormal", "mean": 4, "sd": 3}
TRIANGULAR = {"distribution": "triangular", "low": 1, "mode": 2, "high": 6}
LOG_UNIFORM = {"low": 0.01, "high": 10, "scale": "log"}
LOGNORMAL_REFERENCE = stats.lognorm(math.sqrt(math.log(25 / 16)), scale=16 / 5)
DOMAINS_AND_CDFS = {
    "normal": (NORMAL, stats.norm(5, 1).cdf),
    "truncated": (NORMAL | {"low": 4.5, "high": 7}, stats.truncnorm(-0.5, 2, 5, 1).cdf),
    "lognormal": (LOGNORMAL, LOGNORMAL_REFERENCE.cdf),
    "capped": (LOGNORMAL | {"high": 5}, lambda values: LOGNORMAL_REFERENCE.cdf(values) / LOGNORMAL_REFERENCE.cdf(5)),
    "triangular": (TRIANGULAR, stats.triang(0.2, 1, 5).cdf),
    "log": (LOG_UNIFORM, lambda values: (np.log10(values) + 2) / 3),
}
DOMAINS = {name: domain for name, (domain, _) in DOMAINS_AND_CDFS.items()}


def draw_factor(domain, declaration=None, **settings):
    return np.array(draw_test_factors({"x": declaration or {}}, factors={"x": domain}, **settings)["x"])


@pytest.mark.parametrize("split", ["train", "validation", "test"])
@pytest.mark.parametrize("design", ["latin-hypercube", "sobol", "orthogonal", {"row": [1, 2]}], ids=str)
def test_every_stratum_of_a_distribution_has_one_case(design, split):
    study, description = build_study_and_description(
        {name: {} for name in (*DOMAINS, "row")},
        factors=DOMAINS,
        design=design,
        test_episodes=64,
        cases={"train": 64, "validation": 64},
    )
    columns = draw_cases(study, description, split, 1).factors
    for name, (_, cdf) in DOMAINS_AND_CDFS.items():
        assert sorted(np.floor(64 * cdf(columns[name]))) == list(range(64)), name


def test_lognormal_mean_and_sd_are_those_of_the_factor():
    values = draw_factor(LOGNORMAL, test_episodes=20_000)
    assert (values.mean(), values.std()) == pytest.approx((4, 3), rel=0.01)


def test_orthogonal_design_decorrelates_the_values_of_skewed_factors():
    domains = {name: domain for name, domain in DOMAINS.items() if name != "log"}
    columns = draw_test_factors({name: {} for name in domains}, factors=domains, design="orthogonal", test_episodes=33)
    assert np.abs(np.corrcoef(list(columns.values())) - np.eye(len(domains))).max() < 0.05


@pytest.mark.parametrize("design", ["factorial", "latin-hypercube", "orthogonal"])
def test_levels_of_a_distribution_are_equally_probable(design):
    values = draw_factor(NORMAL | {"levels": 4}, design=design, test_episodes=20)
    assert np.sort(stats.norm(5, 1).cdf(values)) == pytest.approx(np.repeat([1 / 8, 3 / 8, 5 / 8, 7 / 8], 5))


def test_equal_integer_levels_keep_their_probability():
    values = draw_factor(NORMAL | {"levels": 5}, {"whole": True}, design="factorial", replications=1)
    assert sorted(values) == [4, 4, 5, 6, 6]


def test_levels_on_a_log_scale_are_exact():
    values = draw_factor(LOG_UNIFORM | {"levels": 4}, design="factorial", replications=1)
    assert sorted(values) == [0.01, 0.1, 1, 10]


def test_integer_at_a_truncation_bound_has_its_whole_probability():
    values = draw_factor(NORMAL | {"low": 5, "high": 7}, {"whole": True}, test_episodes=1000)
    probabilities = np.diff(stats.norm(5, 1).cdf([4.5, 5.5, 6.5, 7.5]))
    assert values.dtype == np.int64
    assert np.bincount(values)[5:] == pytest.approx(1000 * probabilities / probabilities.sum(), abs=2)


def test_simulator_range_truncates_a_negligible_tail():
    values = draw_factor(NORMAL, {"low": 2.5}, test_episodes=2000)
    assert 2.5 < values.min() < 2.55


def test_training_stage_and_test_cases_have_their_own_distributions():
    study, description = build_study_and_description(
        {"x": {}, "y": {}},
        factors={"x": NORMAL | {"test": NORMAL | {"mean": 8}}, "y": NORMAL},
        stages=[{"budget": 10, "factors": {"x": TRIANGULAR}}],
    )
    assert draw_cases(study, description, "train", 1).factors["x"].mean() == pytest.approx(5, abs=0.02)
    assert draw_cases(study, description, "train", 1, 0).factors["x"].mean() == pytest.approx(3, abs=0.02)
    assert draw_cases(study, description, "test", 1).factors["x"].mean() == pytest.approx(8, abs=0.02)
    results = SimpleNamespace(study=study, description=description)
    assert is_outside_training_range(results, "x", np.array([1.8, 2, 8, 8.2])).tolist() == [True, False, False, True]
    assert not is_outside_training_range(results, "y", np.array([1.8, 8.2])).any()


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ({"distribution": "normal", "mean": 5}, "takes `mean`, `sd`; `sd` is missing"),
        ({"mean": 5, "sd": 1}, "require `distribution: normal`"),
        ({"distribution": "gamma"}, "'lognormal' or 'triangular', not 'gamma'"),
        (NORMAL | {"sd": 0}, "sd: should be greater than 0"),
        (NORMAL | {"scale": "log"}, "`scale` is not allowed"),
        (NORMAL | {"choices": [1]}, "`choices` is not allowed"),
        (LOGNORMAL | {"mean": -1}, "not of its logarithm"),
        (TRIANGULAR | {"mode": 7}, "`mode` (7) must be from `low` (1) to `high` (6)"),
        (LOG_UNIFORM | {"low": 0}, "`low` (0) must be above 0"),
    ],
)
def test_invalid_distribution_is_rejected(domain, message):
    with pytest.raises(TurnlinkError, match=re.escape(message)):
        validate_settings(FactorDomain, domain, "study.yaml")


@pytest.mark.parametrize(
    ("domain", "declaration", "message"),
    [
        (NORMAL, {"low": 4}, "15.9% of the normal distribution with mean 5 and sd 1 lies outside"),
        (NORMAL | {"low": 30}, {"high": 20}, "30.0 is not a number from -inf to 20"),
        (NORMAL | {"low": 30}, {}, "almost no probability from 30 to inf"),
        (LOGNORMAL | {"high": -1}, {}, "almost no probability"),
        (NORMAL | {"sd": 1e19}, {"whole": True}, "too large for a 64-bit number"),
        (NORMAL, {"choices": [1, 5]}, "`distribution` is not allowed for a categorical factor"),
    ],
)
def test_distribution_that_conflicts_with_the_simulator_is_rejected(domain, declaration, message):
    with pytest.raises(TurnlinkError, match=f"factors.x: .*{re.escape(message)}"):
        draw_factor(domain, declaration)


def test_scenario_is_validated_at_the_extremes_of_a_distribution():
    name = "factors.squads.guards.start.x"
    load_study("assault", {name: NORMAL | {"mean": 30}})
    with pytest.raises(TurnlinkError, match="at some of the factors' values"):
        load_study("assault", {name: NORMAL | {"mean": 30, "sd": 8}})


def test_settings_are_stored_overridden_and_accepted_by_the_schema(tmp_path):
    settings = {"simulator": {"endpoint": "unused"}, "factors": DOMAINS | {"uniform": {"low": 0, "high": 1}}}
    Draft7Validator(schema("study")).validate(settings)
    (path := tmp_path / "study.yaml").write_text(json.dumps(settings))
    study = read_study(path)
    assert serialize_study(study, tmp_path)["factors"] == settings["factors"]
    assert Study.model_validate(study.dump_settings()).factors == study.factors
    factors = read_study(path, {"factors.normal.sd": 2, "factors.arrivals.mean": 3}).factors
    assert factors["normal"].sd == 2
    assert factors["arrivals.mean"].choices == [3]


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (NORMAL, "normal with mean 5 and sd 1, truncated (0 or more)"),
        (LOGNORMAL, "lognormal with mean 4 and sd 3"),
        (LOGNORMAL | {"high": 9, "levels": 5}, "lognormal with mean 4 and sd 3, truncated (up to 9), at 5 levels"),
        (TRIANGULAR, "1 to 6, triangular with mode 2"),
        (LOG_UNIFORM, "0.01 to 10, on a log scale"),
    ],
)
def test_report_describes_a_distribution(domain, expected):
    assert format_factor_domain("x", FactorDomain.model_validate(domain), Factor(low=0)) == expected


def compute_product_indices(first_ratio, second_ratio):
    """Return the indices of a product of two factors, from the squared coefficient of variation of each."""
    first, second = np.array([first_ratio, second_ratio]) / ((1 + first_ratio) * (1 + second_ratio) - 1)
    return [[first, second, 0], [1 - second, 1 - first, 0]]


ANALYTIC_CASES = {
    "sum": ([NORMAL, LOGNORMAL, TRIANGULAR], lambda a, b, c: 3 * a + b + 3 * c, [np.array([9, 9, 10.5]) / 28.5] * 2),
    "square": ([NORMAL] * 3, lambda a, b, c: (a - 5) ** 2 + b + (b - 5) * (c - 5), [[0.5, 0.25, 0], [0.5, 0.5, 0.25]]),
    "product": ([LOGNORMAL, TRIANGULAR, NORMAL], lambda a, b, **_: a * b, compute_product_indices(9 / 16, 7 / 54)),
    "bounded": (
        [NORMAL, LOGNORMAL, LOG_UNIFORM],
        lambda a, b, c: math.sqrt(2) * np.sin(2 * (a - 5)) + 2 * (b > 3.2) + np.log10(c),
        [np.array([1 - math.exp(-8), 1, 0.75]) / (2.75 - math.exp(-8))] * 2,
    ),
}


def analyze_function(domains, function, seed, case_count=500):
    factors = dict(zip("abc", domains, strict=True))
    samples = draw_test_factors({name: {} for name in factors}, factors=factors, test_episodes=case_count, seed=seed)
    columns = {name: np.array(values) for name, values in samples.items()}
    result = SobolAnalyzer(columns, nonuniform_factors=factors).analyze_outcome(function(**columns))
    return result._replace(sobol_indices=[i._replace(factor="abc".index(i.factor)) for i in result.sobol_indices])


@pytest.mark.parametrize("name", ANALYTIC_CASES)
def test_sobol_indices_match_analytic_values(name):
    domains, function, expected = ANALYTIC_CASES[name]
    estimates, low, high = np.swapaxes(
        [get_index_arrays(analyze_function(domains, function, seed)) for seed in range(5)], 0, 1
    )
    assert np.abs(estimates - expected).mean() < 0.015
    assert ((low <= expected) & (expected <= high)).all()


@pytest.mark.slow
def test_skewed_noise_is_not_attributed_to_skewed_factors():
    rng = np.random.default_rng(0)
    for seed in range(20):
        result = analyze_function([LOGNORMAL] * 3, lambda a, **_: rng.lognormal(0, 1.5, len(a)), seed, 200)
        assert result.fit_quality == "none"


@pytest.mark.slow
def test_effect_that_rests_on_extreme_cases_is_detected():
    skewed = LOGNORMAL | {"sd": 5}
    for seed in range(10):
        assert analyze_function([skewed] * 3, lambda a, b, **_: a * b, seed).fit_quality in ("good", "rough")
