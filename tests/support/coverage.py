"""Simulation of the coverage and false-positive rate of each statistic, for the tests and benchmarks/intervals.py.

A missing confidence limit claims nothing, so it counts as covering.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from turnlink.learner.trajectories.schedule import sample_latin_hypercube
from turnlink.workflows.analysis.baseline_selection import estimate_gain_over_baselines
from turnlink.workflows.report.sobol_summary import has_significant_effect
from turnlink.workflows.sensitivity.analyzer import SobolAnalyzer
from turnlink.workflows.sensitivity.scenario_discovery import ScenarioDiscovery
from turnlink.workflows.statistics import assign_block_clusters, compute_margins, estimate_gain, estimate_mean

FACTOR_COUNT = 5
REPLICATION_COUNT = 5


class Distribution(NamedTuple):
    """A distribution of outcomes. `sample` maps a generator and a shape to values."""

    sample: Callable
    mean: float
    is_binary: bool = False


def create_rate(probability):
    return Distribution(lambda rng, shape: 1.0 * (rng.random(shape) < probability), probability, True)


def create_lognormal(sigma):
    return Distribution(lambda rng, shape: rng.lognormal(0, sigma, shape), math.exp(sigma**2 / 2))


def create_zero_inflated(probability, size):
    return Distribution(
        lambda rng, shape: (rng.random(shape) < probability) * size.sample(rng, shape), probability * size.mean
    )


def create_rare_loss(probability, size):
    return Distribution(
        lambda rng, shape: rng.normal(size=shape) - size * (rng.random(shape) < probability), -probability * size
    )


EXPONENTIAL = Distribution(lambda rng, shape: rng.exponential(size=shape), 1)
CALIBRATION_DISTRIBUTIONS = {
    "normal": Distribution(lambda rng, shape: rng.normal(size=shape), 0),
    "exponential": EXPONENTIAL,
    "lognormal 1": create_lognormal(1),
    "lognormal 1.5": create_lognormal(1.5),
    "lognormal 2": create_lognormal(2),
    "90% zeros, else lognormal 1": create_zero_inflated(0.1, create_lognormal(1)),
    "normal, 5% lose 50": create_rare_loss(0.05, 50),
}
"""The distributions on which the constants of `turnlink.workflows.statistics` were chosen."""
DISTRIBUTIONS = CALIBRATION_DISTRIBUTIONS | {
    "uniform": Distribution(lambda rng, shape: rng.random(shape), 0.5),
    "Student's t, 3": Distribution(lambda rng, shape: rng.standard_t(3, shape), 0),
    "Poisson 0.2": Distribution(lambda rng, shape: 1.0 * rng.poisson(0.2, shape), 0.2),
    "gamma 0.2": Distribution(lambda rng, shape: rng.gamma(0.2, size=shape), 0.2),
    "Weibull 0.5": Distribution(lambda rng, shape: rng.weibull(0.5, shape), 2),
    "Pareto 1.5": Distribution(lambda rng, shape: rng.pareto(1.5, shape), 2),
    "99% zeros, else exponential": create_zero_inflated(0.01, EXPONENTIAL),
    "normal, 1% lose 100": create_rare_loss(0.01, 100),
    "rate 50%": create_rate(0.5),
    "rate 2%": create_rate(0.02),
}


def compute_coverage(estimates, true_value):
    """Return the fraction of `estimates`, each of which starts (value, low, high), that do not exclude `true_value`."""
    _, ci_low, ci_high = np.array([estimate[:3] for estimate in estimates]).T
    return np.mean(~((ci_low > true_value) | (ci_high < true_value)))


def simulate_means(distribution, episode_count, trial_count, rng):
    """Return the coverage of a mean's interval, and the median ratio of its width to that of Student's t interval."""
    values = distribution.sample(rng, (trial_count, episode_count))
    varies = np.ptp(values, axis=1) > 0
    values = values if distribution.is_binary else values[varies]
    means = values.mean(axis=1)
    deviation_range = (-means, 1 - means) if distribution.is_binary else None
    margins = compute_margins(values - means[:, None], deviation_range)
    miss_count = np.count_nonzero((means - margins[0] > distribution.mean) | (means + margins[1] < distribution.mean))
    student_margins = stdtrit(episode_count - 1, 0.975) * values.std(axis=1, ddof=1) / math.sqrt(episode_count)
    width_ratios = margins.mean(axis=0)[student_margins > 0] / student_margins[student_margins > 0]
    return 1 - miss_count / trial_count, np.median(width_ratios)


def simulate_clustered_means(distribution, episode_count, trial_count, rng):
    """Return the coverage of a mean's interval, where a replication has its case's value with probability 0.8."""
    case_values = distribution.sample(rng, (trial_count, 1, episode_count // REPLICATION_COUNT))
    noise = distribution.sample(rng, (trial_count, 1, episode_count))
    trials = np.where(rng.random(noise.shape) < 0.8, case_values.repeat(REPLICATION_COUNT, axis=2), noise)
    cluster_ids = assign_block_clusters(trials.shape[1:], REPLICATION_COUNT)
    estimates = (estimate_mean(values, is_binary=distribution.is_binary, cluster_ids=cluster_ids) for values in trials)
    return compute_coverage(estimates, distribution.mean)


def simulate_curves(distribution, episode_count, trial_count, rng):
    """Return the coverage of the interval of one of the eight bins of a main-effect curve."""
    mask = np.arange(episode_count) % 8 == 0
    trials = distribution.sample(rng, (trial_count, 1, episode_count))
    estimates = (estimate_mean(values, mask, is_binary=distribution.is_binary) for values in trials)
    return compute_coverage(estimates, distribution.mean)


def simulate_gains(distribution, episode_count, trial_count, rng, is_paired=True):
    """Return the coverage of a gain's interval, where the baseline's outcome is 0 in half of the episodes."""
    trials, baseline_trials = distribution.sample(rng, (2, trial_count, 1, episode_count))
    baseline_trials = (trials if is_paired else baseline_trials) * (rng.random(trials.shape) < 0.5)
    estimates = (
        estimate_gain(values, baseline_values, is_paired, is_binary=distribution.is_binary)
        for values, baseline_values in zip(trials, baseline_trials, strict=True)
    )
    return compute_coverage(estimates, distribution.mean / 2)


def simulate_false_gains(distribution, episode_count, trial_count, rng):
    """Return how often a policy is called better or worse than the best of three baselines that all equal it."""
    estimates = []
    for outcomes in distribution.sample(rng, (trial_count, 4, 1, episode_count)):

        def estimate_difference(policy, baseline, tail_probability, outcomes=outcomes):
            return estimate_gain(
                outcomes[policy],
                outcomes[baseline],
                is_binary=distribution.is_binary,
                tail_probability=tail_probability,
            )

        baselines = sorted((1, 2, 3), key=lambda index, outcomes=outcomes: -outcomes[index].mean())
        estimates.append(estimate_gain_over_baselines(0, baselines, estimate_difference))
    return 1 - compute_coverage(estimates, 0)


def sample_design(episode_count, rng):
    """Return the factor values of a Latin hypercube, and its analyzer."""
    factors = dict(enumerate(sample_latin_hypercube(rng, episode_count, FACTOR_COUNT).T))
    return factors, SobolAnalyzer(factors)


def simulate_false_effects(distribution, episode_count, trial_count, rng):
    """Return how often a factor is said to matter to pure noise."""
    _, analyzer = sample_design(episode_count, rng)
    trials = distribution.sample(rng, (trial_count, episode_count))
    return np.mean([has_significant_effect(analyzer.analyze_outcome(values)) for values in trials])


def simulate_false_boxes(distribution, episode_count, trial_count, rng):
    """Return how often scenario discovery finds a box in pure noise, searching for low and high values in turn."""
    factors, analyzer = sample_design(episode_count, rng)
    discovery = ScenarioDiscovery({name: column[None] for name, column in factors.items()}, analyzer.case_ids[None])
    trials = distribution.sample(rng, (trial_count, 1, episode_count))
    trials[::2] *= -1
    return np.mean([bool(discovery.find_lowest_boxes(values, lambda mask: None)) for values in trials])


def simulate_sobol_indices(distribution, episode_count, trial_count, rng):
    """Return the coverage of the total indices of two factors that scale a positive outcome's mean."""
    factors, analyzer = sample_design(episode_count, rng)
    trials = (2 * factors[0] + factors[1]) * distribution.sample(rng, (trial_count, episode_count))
    estimates = []
    for values in trials:
        bounds = {indices.factor: indices[4:] for indices in analyzer.analyze_outcome(values).sobol_indices}
        estimates += [np.subtract(bounds.get(factor, (0, 0, 1)), index) for factor, index in enumerate((0.8, 0.2))]
    return compute_coverage(estimates, 0)
