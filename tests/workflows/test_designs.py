"""Sampling of cases: every point, row and level of a design reaches the simulator unchanged."""

from collections import Counter

import numpy as np
import pytest

from turnlink.bridge import TurnlinkError
from turnlink.bridge.protocol.description import Description
from turnlink.workflows.config.cases import build_test_schedule, count_test_episodes, draw_cases
from turnlink.workflows.config.study import Study


def build_study_and_description(declared_factors, **settings):
    description = {"agents": ["x"], "parameters": {"p": {"choices": [0, 1]}}, "outcomes": ["score"]}
    study = Study.model_validate({"simulator": {"endpoint": "unused"}} | settings)
    return study, Description.from_dict(description | {"factors": declared_factors})


def draw_test_factors(declared_factors, **settings):
    schedule = build_test_schedule(*build_study_and_description(declared_factors, **settings), 1)
    return {name: column.tolist() for name, column in schedule.factors.items()}


def build_unit_ranges(factor_count):
    return {f"x{index}": {"low": 0, "high": 1} for index in range(factor_count)}


FIVE_LEVELS = {"low": 0, "high": 1, "levels": 5}


@pytest.mark.parametrize(
    ("settings", "point_count", "episode_count"),
    [
        ({"design": "factorial", "factors": dict.fromkeys("abc", FIVE_LEVELS), "test_episodes": 50}, 125, 125),
        ({"design": "factorial", "factors": dict.fromkeys("ab", FIVE_LEVELS), "test_episodes": 51}, 25, 75),
        ({"design": {"a": list(range(7))}, "test_episodes": 14}, 7, 14),
        ({"design": {"a": list(range(7))}, "factors": {"c": {"low": 1, "high": 1}}, "test_episodes": 8}, 7, 14),
        ({"factors": {"a": FIVE_LEVELS}, "test_episodes": 2}, 5, 5),
    ],
)
def test_design_points_are_tested_equally_often(settings, point_count, episode_count):
    arguments = build_study_and_description({name: {} for name in "abc"}, **settings)
    schedule = build_test_schedule(*arguments, 1)
    point_frequencies = Counter(zip(*schedule.factors.values(), strict=True))
    assert list(point_frequencies.values()) == [episode_count // point_count] * point_count
    assert len(set(schedule.seeds)) == episode_count
    assert count_test_episodes(*arguments) == episode_count


def test_latin_hypercube_includes_every_level():
    arguments = build_study_and_description({"a": {}}, factors={"a": FIVE_LEVELS}, test_episodes=6)
    assert all(len(set(draw_cases(*arguments, "test", repeat).factors["a"])) == 5 for repeat in range(40))


@pytest.mark.parametrize(
    "levels", [[1e-15, 5.05e-14, 1e-13], [0.1, 0.3, 0.5], [1800000000.1, 1800000000.2, 1800000000.3], [-1e30, 0, 1e30]]
)
def test_levels_are_exact_decimals_at_any_scale(levels):
    factors = {"a": {"low": levels[0], "high": levels[-1]}}
    assert sorted(set(draw_test_factors({"a": {}}, design="factorial", factors=factors)["a"])) == levels


@pytest.mark.parametrize(
    ("choices", "user_values"),
    [
        (["1234567", "1234568", "007", "1e-15"], [1234567.0, 1234568, 7, 1e-15]),
        (["1.1", "1.10", "true"], ["1.1", "1.10", True]),
        ([True, False], ["TRUE", "no"]),
        ([1, 2, 4], [4.0, "2", 1]),
        ([1e-15, 2e-15, 3], ["1E-15", 2e-15, 3]),
        (["none", 2, True], ["None", 2.0, True]),
    ],
)
def test_choices_are_converted_to_declared_values(choices, user_values):
    study, description = build_study_and_description(
        {"a": {"choices": choices}}, design={"a": user_values}, test_episodes=2
    )
    sampled_values = description.factors["a"].to_builtin_values(build_test_schedule(study, description, 1).factors["a"])
    assert sorted(map(repr, sampled_values)) == sorted(map(repr, choices))


@pytest.mark.parametrize(
    ("declared_factors", "settings", "message"),
    [
        ({"choices": ["1.1", "1.10"]}, {"design": {"a": [1.1]}}, "1.1 is ambiguous; it could be '1.1' or '1.10'"),
        ({"choices": ["1", "2"]}, {"factors": {"a": {"low": 1, "high": 2}}}, "categorical factor"),
        ({}, {"design": {"a": [1, True]}}, "True is not a number"),
        ({"whole": True}, {"design": {"a": [1e19]}}, "too large"),
        ({}, {"design": {"a": [1], "b": [1, 2]}}, "the same number of rows"),
    ],
)
def test_invalid_factor_value_is_rejected(declared_factors, settings, message):
    with pytest.raises(TurnlinkError, match=message):
        draw_test_factors({"a": declared_factors, "b": {}}, **settings)


@pytest.mark.parametrize(
    ("factor_count", "requested_count", "episode_count"), [(7, 2, 17), (11, 33, 33), (22, 20, 47), (30, 1000, 1000)]
)
def test_orthogonal_design_is_latin_hypercube_with_low_correlation(factor_count, requested_count, episode_count):
    domains = build_unit_ranges(factor_count)
    factors = draw_test_factors(domains, design="orthogonal", factors=domains, test_episodes=requested_count)
    samples = np.array(list(factors.values()))
    assert (np.sort((samples * episode_count).astype(int)) == np.arange(episode_count)).all()
    assert np.abs(np.corrcoef(samples) - np.eye(factor_count)).max() < 0.05


@pytest.mark.parametrize("design", ["orthogonal", "sobol"])
def test_sampled_designs_have_balanced_levels(design):
    declared_factors = {
        "flag": {"choices": [False, True]},
        "n": {"whole": True},
        "category": {"choices": list("abc")},
        "one": {},
    }
    domains = {
        "flag": declared_factors["flag"],
        "n": {"low": 1, "high": 4},
        "category": declared_factors["category"],
        "one": 2,
    } | build_unit_ranges(4)
    sampled_values = draw_test_factors(
        declared_factors | build_unit_ranges(4), design=design, factors=domains, test_episodes=48
    )
    assert [set(Counter(sampled_values[name]).values()) for name in declared_factors] == [{24}, {12}, {16}, {48}]
    level_codes = [
        np.unique(column, return_inverse=True)[1] for name, column in sampled_values.items() if name != "one"
    ]
    if design == "orthogonal":
        assert np.abs(np.corrcoef(level_codes) - np.eye(7)).max() < 0.05


def test_sobol_design_is_stratified_and_resampled_per_repeat():
    arguments = build_study_and_description(
        build_unit_ranges(2), design="sobol", factors=build_unit_ranges(2), test_episodes=64
    )
    first, second = (np.array(list(build_test_schedule(*arguments, repeat).factors.values())) for repeat in (1, 2))
    assert len(set(map(tuple, (first.T * 8).astype(int)))) == 64
    assert not np.isin(first, second).any()


@pytest.mark.parametrize(
    ("settings", "point_count"),
    [
        ({"design": "factorial", "factors": build_unit_ranges(2)}, 9),
        ({"design": {"x0": [0.1, 0.2]}}, 2),
        ({"design": "sobol", "factors": build_unit_ranges(2), "test_episodes": 30}, 8),
        ({"design": {"x0": [0.1, 0.2, 0.3]}, "factors": {"x1": {"low": 0, "high": 1}}, "test_episodes": 16}, 6),
    ],
)
def test_replications_have_distinct_seeds(settings, point_count):
    arguments = build_study_and_description(build_unit_ranges(2), replications=4, **settings)
    schedule = build_test_schedule(*arguments, 1)
    assert list(Counter(zip(*schedule.factors.values(), strict=True)).values()) == [4] * point_count
    assert len(set(schedule.seeds)) == 4 * point_count
    assert count_test_episodes(*arguments) == 4 * point_count


def test_replications_over_episode_limit_are_rejected():
    with pytest.raises(TurnlinkError, match="gives 9,000,000 test episodes"):
        draw_test_factors(
            build_unit_ranges(2), design="factorial", factors=build_unit_ranges(2), replications=1_000_000
        )
