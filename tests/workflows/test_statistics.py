"""Confidence intervals of means and gains, checked against SciPy and by simulation."""

import numpy as np
import pytest
from scipy import stats

from tests.support import coverage
from turnlink.workflows.statistics import assign_block_clusters, estimate_gain, estimate_mean, estimate_unpaired_gain

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CASE_IDS = assign_block_clusters((1, 330), 10)  # 33 cases with 10 replications each


def assert_slightly_wider(estimate, reference_interval):
    assert estimate.ci_low <= reference_interval.low
    assert estimate.ci_high >= reference_interval.high
    assert estimate.ci_high - estimate.ci_low < 1.05 * (reference_interval.high - reference_interval.low)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repeat_count", "repeat_std", "is_paired"),
    [(3, 0.05, True), (3, 0, True), (2, 0.1, True), (10, 0.05, False), (1, 0, True), (1, 0, False)],
)
def test_gain_interval_has_95_percent_coverage(repeat_count, repeat_std, is_paired):
    rng = np.random.default_rng(repeat_count)
    covered_count = 0
    for _ in range(3000):
        difficulty = rng.uniform(-0.3, 0.3, (1 if is_paired else 2, repeat_count, 200))
        first, second = rng.random((2, repeat_count, 200)) < 0.5 + difficulty + rng.normal(
            0, repeat_std, (2, repeat_count, 1)
        )
        gain = estimate_gain(1.0 * first, 1.0 * second, is_paired)
        covered_count += gain.ci_low <= 0 <= gain.ci_high
    # Where repeats vary little more than episodes do, the episode-level minimum width makes the interval conservative.
    max_coverage = 0.965 if repeat_count == 1 or (repeat_std >= 0.05 and repeat_count > 3) else 1
    assert 0.935 <= covered_count / 3000 <= max_coverage


def test_gain_intervals_match_t_tests():
    first, second = np.random.default_rng(0).normal(0, [[[1]], [[3]]], (2, 3, 30))
    assert estimate_gain(first, second)[1:] == pytest.approx(
        stats.ttest_rel(first.mean(axis=1), second.mean(axis=1)).confidence_interval()
    )
    assert estimate_gain(first[:1], second[:1])[1:] == pytest.approx(
        stats.ttest_rel(first[0], second[0]).confidence_interval()
    )
    welch_interval = stats.ttest_ind(first[0], second[0], equal_var=False).confidence_interval()
    assert_slightly_wider(estimate_gain(first[:1], second[:1], is_paired=False), welch_interval)


def test_equal_repeat_gains_fall_back_to_episode_interval():
    first = np.array([[1.0, 1, 0, 0], [0, 1, 0, 1]])
    second = np.zeros((2, 4))
    assert estimate_gain(first, second)[1:] == pytest.approx(stats.ttest_1samp(first.ravel(), 0).confidence_interval())


def test_equal_outcomes_bound_the_gain_by_an_unobserved_event_as_large_as_their_range():
    values = np.linspace(0, 7, 30)[None]
    margin = 7 * stats.binomtest(0, 30).proportion_ci().high
    assert estimate_gain(values, values) == pytest.approx((0, -margin, margin))


def test_outcome_that_never_varied_supports_no_limit():
    zeros = np.zeros((1, 30))
    assert np.isnan(estimate_mean(zeros)[1:3]).all()
    assert estimate_gain(zeros, zeros) == (0, -np.inf, np.inf)


def test_constant_gain_is_significant_despite_rounding_error():
    values = np.random.default_rng(0).normal(0, 100, (1, 30))
    assert estimate_gain(values + 0.1, values).ci_low == pytest.approx(
        0.1 * stats.binomtest(30, 30).proportion_ci().low
    )


def test_gain_interval_is_at_least_as_wide_as_episode_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 3, 20))
    first += 0.01 * np.arange(3)[:, None] - (first - second).mean(axis=1, keepdims=True)  # makes the gains nearly equal
    for scale in (1e-15, 1, 1e9):
        episode_interval = stats.ttest_rel(first.ravel(), second.ravel()).confidence_interval()
        assert np.divide(estimate_gain(scale * first, scale * second)[1:], scale) == pytest.approx(episode_interval)


def test_constant_binary_gain_has_clopper_pearson_bound():
    assert estimate_gain(np.ones((1, 10)), np.zeros((1, 10)), is_binary=True).ci_low == pytest.approx(
        2 * stats.binomtest(10, 10).proportion_ci().low - 1  # an unobserved episode may be a loss
    )


def test_mask_selects_episodes():
    first, second = np.random.default_rng(0).normal(size=(2, 3, 30))
    for repeat_count in (1, 3):
        masked_gain = estimate_gain(first[:repeat_count], second[:repeat_count], mask=np.arange(30) < 9)
        assert masked_gain == pytest.approx(estimate_gain(first[:repeat_count, :9], second[:repeat_count, :9]))


def test_mean_has_student_or_clopper_pearson_interval():
    values = np.random.default_rng(0).normal(size=(1, 30))
    for scale in (1e-200, 1, 1e200):
        estimate = estimate_mean(np.append(scale * values, [[np.nan]], axis=1))
        assert np.divide(estimate[1:3], scale) == pytest.approx(stats.ttest_1samp(values[0], 0).confidence_interval())
        assert estimate.episode_count == 30
    for success_count in (0, 3, 30):
        estimate = estimate_mean(1.0 * (np.arange(30) < success_count)[None], is_binary=True)
        assert estimate[1:3] == pytest.approx(stats.binomtest(success_count, 30).proportion_ci())
    assert np.isnan(estimate_mean(values[:, :1]).ci_low)
    assert estimate_mean(values, False).episode_count == 0


def test_trained_mean_interval_covers_repeat_variance():
    values = np.random.default_rng(0).normal([[0], [1], [3]], size=(3, 40))
    repeat_interval = stats.ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    assert estimate_mean(values, is_trained=True)[1:3] == pytest.approx(repeat_interval)


def test_replications_count_as_one_sample():
    values = np.random.default_rng(0).normal([[0], [1], [3]], size=(3, 40))
    cluster_ids = assign_block_clusters((3, 200), 5)
    assert estimate_mean(values.repeat(5, axis=1), cluster_ids=cluster_ids)[:3] == pytest.approx(
        estimate_mean(values)[:3]
    )


def test_unpaired_gain_covers_welch_interval():
    rng = np.random.default_rng(0)
    first = rng.normal(size=(1, 30))
    second = rng.normal(0, 3, (1, 12))
    welch_interval = stats.ttest_ind(first[0], second[0], equal_var=False).confidence_interval()
    assert_slightly_wider(estimate_unpaired_gain(first, second, True), welch_interval)


def test_replications_do_not_narrow_the_interval_of_an_unobserved_gain():
    outcomes = np.zeros((1, 330))
    expected_bound = stats.binomtest(0, 33).proportion_ci().high
    assert estimate_gain(outcomes, outcomes, is_binary=True, cluster_ids=CASE_IDS).ci_high == pytest.approx(
        expected_bound
    )


def test_replications_do_not_narrow_the_interval_of_an_unobserved_unpaired_gain():
    outcomes = np.ones((1, 330))
    expected_bound = stats.binomtest(0, 33).proportion_ci().high
    assert estimate_unpaired_gain(outcomes, outcomes, False, (CASE_IDS, None)).ci_low == pytest.approx(-expected_bound)


@pytest.mark.parametrize("gain", [0.005, 0.012, 0.03])
def test_interval_covers_a_rare_gain_with_replicated_cases(gain):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        outcomes = (rng.random((1, 33)) < gain).repeat(10, axis=1).astype(float)
        estimate = estimate_gain(outcomes, np.zeros_like(outcomes), is_binary=True, cluster_ids=CASE_IDS)
        is_covered.append(estimate.ci_low <= gain <= estimate.ci_high)
    assert np.mean(is_covered) >= 0.95


@pytest.mark.parametrize(
    ("name", "episode_count"),
    [("lognormal 1", 30), ("lognormal 2", 100), ("lognormal 2", 500), ("90% zeros, else lognormal 1", 30),
     ("normal, 5% lose 50", 200), ("gamma 0.2", 30), ("Weibull 0.5", 30), ("rate 2%", 100)],
)  # fmt: skip
@pytest.mark.parametrize("simulate", [coverage.simulate_gains, coverage.simulate_curves, coverage.simulate_means])
def test_intervals_cover_skewed_and_rare_outcomes(simulate, name, episode_count):
    result = simulate(coverage.DISTRIBUTIONS[name], episode_count, 300, np.random.default_rng(0))
    assert np.ravel(result)[0] >= 0.93


@pytest.mark.parametrize("name", ["normal", "uniform", "rate 50%"])
@pytest.mark.parametrize("episode_count", [10, 30, 500])
def test_ordinary_outcomes_have_about_the_student_interval(name, episode_count):
    rng = np.random.default_rng(0)
    covered_fraction, width_ratio = coverage.simulate_means(coverage.DISTRIBUTIONS[name], episode_count, 2000, rng)
    assert covered_fraction >= 0.935
    assert width_ratio < 1.1


@pytest.mark.parametrize("name", ["normal", "lognormal 1.5", "rate 2%"])
def test_interval_covers_correlated_replications(name):
    assert coverage.simulate_clustered_means(coverage.DISTRIBUTIONS[name], 300, 500, np.random.default_rng(0)) >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "lognormal 2"])
def test_selecting_the_best_of_equal_baselines_gives_few_false_claims(name):
    assert coverage.simulate_false_gains(coverage.DISTRIBUTIONS[name], 100, 1000, np.random.default_rng(0)) <= 0.05


def test_subset_allows_for_outliers_that_only_other_episodes_had():
    values = np.random.default_rng(0).normal(size=(1, 500))
    values[0, -5:] = -100
    assert estimate_mean(values, np.arange(500) < 60).ci_low < values.mean()


def test_cluster_ids_merge_episodes_that_are_not_consecutive():
    values = np.random.default_rng(0).lognormal(size=(1, 60))
    estimate = estimate_mean(np.tile(values, 34), cluster_ids=np.tile(np.arange(60), (1, 34)))
    assert estimate[:3] == pytest.approx(estimate_mean(values)[:3])


def test_infinite_value_gives_an_infinite_mean_of_all_episodes():
    assert estimate_mean(np.array([[1, 2, np.inf, np.nan]])) == (np.inf, np.inf, np.inf, 3)


@pytest.mark.parametrize(
    ("infinite_indices", "baseline_infinite_indices", "expected"),
    [
        ([], range(30), (np.inf, np.inf, np.inf)),
        (range(30), [40], (-np.inf, -np.inf, -np.inf)),
        ([], [3], (np.inf, -np.inf, np.inf)),
        ([2], [3], (0, -np.inf, np.inf)),
    ],
)
@pytest.mark.parametrize("is_paired", [True, False])
def test_infinite_gain_is_claimed_only_if_the_rates_of_infinite_values_differ(
    infinite_indices, baseline_infinite_indices, expected, is_paired
):
    values, baseline_values = np.random.default_rng(0).normal(size=(2, 1, 100))
    values[0, infinite_indices] = baseline_values[0, baseline_infinite_indices] = -np.inf
    assert estimate_gain(values, baseline_values, is_paired) == expected
    assert estimate_unpaired_gain(values, baseline_values, False) == expected


def test_equal_infinite_values_are_a_tie():
    values = np.array([[2.0] * 99 + [-np.inf]])
    assert estimate_gain(values, values - 1).gain == pytest.approx(0.99)
