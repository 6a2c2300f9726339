"""Sobol indices, scenario discovery and binning, on functions with known results."""

import itertools

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from tests.support import coverage
from tests.support.sobol_functions import (
    FUNCTIONS,
    ISHIGAMI,
    compute_exact_indices,
    compute_ishigami,
    compute_saltelli_indices,
)
from turnlink.learner.trajectories.schedule import sample_latin_hypercube
from turnlink.workflows.sensitivity.analyzer import SobolAnalyzer
from turnlink.workflows.sensitivity.binning import Binning
from turnlink.workflows.sensitivity.scenario_discovery import FactorRestriction, ScenarioDiscovery
from turnlink.workflows.sensitivity.sobol import SobolResult
from turnlink.workflows.statistics import estimate_mean

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sample_points(point_count, factor_count, seed=0):
    """Return a Latin hypercube indexed [factor, point], and its generator for further sampling."""
    rng = np.random.default_rng(seed)
    return sample_latin_hypercube(rng, point_count, factor_count).T, rng


def analyze_outcome(factors, values, is_deterministic=False):
    return SobolAnalyzer(dict(enumerate(factors))).analyze_outcome(np.asarray(values, float), is_deterministic)


def get_index_arrays(result):
    """Return the estimates, lower bounds and upper bounds, each indexed [first-order or total, factor]."""
    return np.array(sorted(result.sobol_indices))[:, 1:].T.reshape(2, 3, -1).transpose(1, 0, 2)


def test_ishigami_indices_are_accurate_from_500_episodes():
    for seed in range(20):
        points, _ = sample_points(500, 3, seed)
        estimates, low, high = get_index_arrays(analyze_outcome(points, compute_ishigami(points)))
        assert estimates == pytest.approx(ISHIGAMI, abs=0.02)
        assert (low <= ISHIGAMI).all()
        assert (high >= ISHIGAMI).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "episode_count", "tolerance"),
    [("g-function", 500, 0.02), ("borehole", 500, 0.02), ("steps", 500, 0.02), ("only together", 500, 0.02),
     ("peak", 500, 0.02), ("morris", 1000, 0.03), ("slanted step", 2000, 0.05), ("coin", 4000, 0.05),
     ("ishigami, noisy, 7 idle", 4000, 0.03), ("friedman, noisy, 5 idle", 1000, 0.03)],
)  # fmt: skip
def test_indices_match_reference_on_benchmark_functions(name, episode_count, tolerance):
    function = FUNCTIONS[name]
    points, rng = sample_points(episode_count, function.factors)
    result = analyze_outcome(points, function.play(points, rng), not function.noise)
    assert get_index_arrays(result)[0] == pytest.approx(compute_exact_indices(name), abs=tolerance)


def test_noise_estimate_and_interval_coverage():
    def compute_mean(u):
        return 2 * u[0] + u[1] + 3 * u[0] * u[2]

    exact_indices = compute_saltelli_indices(compute_mean, 4)[:, :3]
    covered = []
    for seed in range(40):
        points, rng = sample_points(600, 4, seed)
        result = analyze_outcome(points, rng.normal(compute_mean(points), compute_mean(points).std()))
        _, low, high = get_index_arrays(result)[:, :, :3]
        covered.append((low <= exact_indices) & (exact_indices <= high))
        assert result.noise_fraction == pytest.approx(0.5, abs=0.1)
        assert (high - low).max() < 0.3
        assert result.explained_fraction + result.noise_fraction + result.unexplained_fraction == pytest.approx(1)
    assert np.mean(covered) > 0.92


def test_replications_separate_lack_of_fit_from_noise():
    points, rng = sample_points(100, 4)
    points = points.repeat(5, axis=1)
    mean = 2 * points[0] + np.sin(40 * points[1] * points[2] * points[3])
    result = analyze_outcome(points, rng.normal(mean, 0.1))
    assert result.fit_quality == "rough"
    assert result.noise_fraction < 0.02
    assert result.unexplained_fraction > 0.2
    assert get_index_arrays(result)[2, 1, 1:].min() > 0.3


def test_high_frequency_effect_is_attributed_to_its_factor():
    points, _ = sample_points(2000, 3)
    result = analyze_outcome(points, np.sin(150 * points[0]) + 6**0.5 * points[1])
    assert get_index_arrays(result)[0] == pytest.approx(np.array([[0.5, 0.5, 0]] * 2), abs=0.05)


def test_indices_of_categorical_integer_and_boolean_factors():
    def compute_mean(u):
        return 2 * u[3] * ((u[0] * 4).astype(int) == 2) + (u[2] > 0.5) * (u[1] >= 0.5)

    u, rng = sample_points(1200, 5)
    factors = [np.array(list("abcd"))[(u[0] * 4).astype(int)], (u[1] * 6).astype(int), u[2] > 0.5, u[3], u[4]]
    result = analyze_outcome(factors, rng.normal(compute_mean(u), 0.1))
    assert get_index_arrays(result)[0] == pytest.approx(compute_saltelli_indices(compute_mean, 5), abs=0.02)
    assert {pair[:2] for pair in result.interactions} == {(0, 3), (1, 2)}


@pytest.mark.parametrize(("scale", "offset"), [(1e200, 0), (1e-200, 0), (1, 1e12)])
def test_indices_are_scale_invariant(scale, offset):
    u, _ = sample_points(300, 4)
    factors = [1e-15 * u[0], 1e9 + u[1], 10 ** (12 * u[2]), 1e308 * (2 * u[3] - 1)]
    result = analyze_outcome(factors, offset + scale * (u[0] + 2 * u[1] + 3 * u[2]))
    assert get_index_arrays(result)[0] == pytest.approx(np.array([[1, 4, 9, 0]] * 2) / 14, abs=0.005)


def test_replicated_factorial_gives_exact_anova_indices():
    grid = np.array(list(itertools.product(range(3), range(2), range(2)))).T.repeat(2, axis=1)
    result = analyze_outcome(grid, grid[0] * grid[1])
    assert get_index_arrays(result)[0] == pytest.approx(np.array([[2, 3, 0], [4, 5, 0]]) / 7, abs=1e-4)
    assert result.noise_fraction == 0
    assert result.explained_fraction == 1


def test_correlated_factors_are_reported_and_analyzed_as_independent():
    u, rng = sample_points(500, 3)
    analyzer = SobolAnalyzer({"a": u[0], "b": (u[0] + u[1]) / 2, "c": u[2]})
    assert analyzer.correlated_pairs == [("a", "b", pytest.approx(0.7, abs=0.05))]
    result = analyzer.analyze_outcome(rng.normal(u[0] + u[2], 0.05))
    totals = {entry.factor: entry.total for entry in result.sobol_indices}
    assert totals == pytest.approx({"a": 0.5, "b": 0, "c": 0.5}, abs=0.03)


def test_collinear_factors_get_intervals_from_zero_to_joint_total():
    u, _ = sample_points(500, 3)
    _, low, high = get_index_arrays(analyze_outcome([u[0], 3 * u[0], u[2]], u[0] + u[2]))
    assert not low[:, :2].any()
    assert high[:, :2].min() > 0.49
    assert low[:, 2].min() > 0.48


def test_independent_factors_are_not_reported_as_correlated():
    u, _ = sample_points(500, 3)
    assert not SobolAnalyzer(dict(enumerate(u))).correlated_pairs


def test_fit_quality_of_missing_constant_and_noise_outcomes():
    u, rng = sample_points(400, 3)
    result = analyze_outcome(u, np.where(u[2] > 0.5, u[0], np.nan))
    assert result.episode_count == 200
    assert result.sobol_indices[0].factor == 0
    assert result.sobol_indices[0].first_order == 1
    assert SobolResult.from_list(result.to_list()) == result
    assert analyze_outcome(u, u[0] + 0.1 - u[0] + 5).fit_quality == "constant"
    assert analyze_outcome(u, np.full(400, np.nan)).fit_quality == "few"
    assert analyze_outcome(u[:, :6], u[0, :6]).fit_quality == "few"
    assert analyze_outcome(u, np.arange(400) == 7).fit_quality == "none"
    assert sum(analyze_outcome(u, rng.normal(size=400)).fit_quality == "none" for _ in range(40)) >= 37


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lognormal 2", "normal, 5% lose 50", "Poisson 0.2"])
def test_skewed_noise_rarely_has_an_effect_or_a_box(name):
    rng = np.random.default_rng(0)
    assert coverage.simulate_false_effects(coverage.DISTRIBUTIONS[name], 30, 100, rng) <= 0.03
    assert coverage.simulate_false_boxes(coverage.DISTRIBUTIONS[name], 100, 100, rng) <= 0.03


def test_exact_effects_are_found_in_few_cases():
    u, _ = sample_points(12, 5)
    assert analyze_outcome(u, u.sum(axis=0)).fit_quality == "good"


def test_skewed_effect_is_found_in_few_cases():
    u, rng = sample_points(30, 5)
    assert analyze_outcome(u, np.exp(rng.normal(3 * u[1], 0.1))).sobol_indices[0].factor == 1


def test_infinite_values_give_no_indices_and_a_box_that_contains_them():
    u, _ = sample_points(400, 2)
    values = np.where(u[1] > 0.7, -np.inf, u[0])
    result = analyze_outcome(u, values)
    assert (result.fit_quality, result.episode_count) == ("infinite", 400)
    (box,) = find_boxes({"x": u[0], "y": u[1]}, values)
    assert box.restrictions == [FactorRestriction("y", pytest.approx(0.7, abs=0.03))]
    assert box.inside_mean.mean == -np.inf


def test_replications_of_one_sampled_factor_give_no_boxes_in_noise():
    false_positive_count = 0
    cluster_ids = np.arange(30).repeat(20)[None]
    for seed in range(20):
        u, rng = sample_points(30, 1, seed)
        discovery = ScenarioDiscovery({"x": u[0][cluster_ids]}, cluster_ids, cluster_ids)
        false_positive_count += bool(discovery.find_lowest_boxes(rng.normal(size=30)[cluster_ids], lambda mask: None))
    assert false_positive_count <= 1


def test_outliers_do_not_make_inactive_factor_significant():
    lower_bounds = []
    for seed in range(30):
        u, rng = sample_points(1000, 3, seed)
        lower_bounds += [get_index_arrays(analyze_outcome(u, np.exp(3 * u[0] + rng.normal(size=1000))))[1, 1, 1:].max()]
    assert max(lower_bounds) < 0.05


def test_result_is_independent_of_thread_count():
    points, rng = sample_points(3000, 8)
    values = FUNCTIONS["g-function, noisy"].play(points, rng)
    results = []
    for thread_count in (1, 4):
        with threadpool_limits(thread_count):
            results.append(analyze_outcome(points, values))
    assert results[0] == results[1]


def find_boxes(factors, values, threshold_fraction=None):
    values = np.asarray(values, float)[None]
    case_ids = SobolAnalyzer(factors).case_ids[None]
    discovery = ScenarioDiscovery({name: column[None] for name, column in factors.items()}, case_ids)
    return discovery.find_lowest_boxes(values, lambda mask: estimate_mean(values, mask), threshold_fraction)


def test_discovery_finds_two_boxes_with_round_bounds_and_holdout_statistics():
    u, rng = sample_points(6000, 5)
    factors = {"x": u[0], "n": (u[1] * 200).astype(int), "kind": np.array(list("abc"))[(u[2] * 3).astype(int)]}
    factors |= {"idle": u[3], "flag": u[4] > 0.5}
    first = (u[0] > 0.6) & (factors["n"] < 80)
    second = (factors["kind"] == "b") & (u[0] < 0.3)
    result = find_boxes(factors, rng.random(6000) < np.where(first | second, 0.05, 0.9))
    assert [{restriction.factor: restriction[1:] for restriction in box.restrictions} for box in result] == [
        {"x": (pytest.approx(0.6, abs=0.02), None, ()), "n": (None, pytest.approx(79, abs=3), ())},
        {"x": (None, pytest.approx(0.3, abs=0.02), ()), "kind": (None, None, ("b",))},
    ]
    assert all(
        len(repr(restriction.low or restriction.high)) <= 5 for box in result for restriction in box.restrictions
    )
    assert result[0].inside_mean.episode_count + result[0].outside_mean.episode_count == pytest.approx(3000, abs=30)
    assert result[0].support == pytest.approx(0.16, abs=0.02)
    assert result[0].inside_mean.ci_high < 0.15


def test_large_box_is_followed_by_its_refinement():
    u, rng = sample_points(20_000, 2)
    outer_box, inner_box = find_boxes(
        {"x": u[0], "y": u[1]}, rng.random(20_000) < np.select([u[0] < 0.25, u[0] < 0.6], [0.9, 0.25], 0)
    )
    assert outer_box.restrictions[0].low == pytest.approx(0.25, abs=0.02)
    assert inner_box.restrictions[0].low == pytest.approx(0.6, abs=0.02)
    assert inner_box.inside_mean.mean < 0.01


def test_threshold_box_excludes_region_above_threshold():
    u, rng = sample_points(4000, 2)
    gains = rng.normal(np.select([u[0] < 0.2, u[0] < 0.6], [0, 0.6], 2), 0.3)
    assert [box.restrictions for box in find_boxes({"x": u[0], "y": u[1]}, gains, 0.25)] == [
        [FactorRestriction("x", None, pytest.approx(0.2, abs=0.02))]
    ]


def test_discovery_finds_no_boxes_in_noise_with_or_without_replications():
    false_positive_count = 0
    for seed in range(20):
        u, rng = sample_points(600, 5, seed)
        false_positive_count += bool(find_boxes(dict(enumerate(u)), rng.normal(size=600)))
        replicated_factors = dict(enumerate(u[:, :30].repeat(20, axis=1)))
        false_positive_count += bool(find_boxes(replicated_factors, rng.normal(size=30).repeat(20)))
    assert false_positive_count <= 1


def test_bins_have_equal_counts():
    bins, bin_indices = Binning.from_column(np.arange(100.0) ** 3, 5, 8)
    assert np.bincount(bin_indices).tolist() == [20] * 5
    assert bins[1][:2] == (20**3, 39**3)


def test_factor_with_few_levels_gets_one_bin_per_level():
    bins = Binning.from_column(np.arange(70) % 7, 5, 8).bins
    assert [level_bin[:2] for level_bin in bins] == [(level, level) for level in range(7)]
