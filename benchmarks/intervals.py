"""Coverage and false-positive rates of the statistics: `python intervals.py [NAME]...`; see `main` for the names."""

from functools import partial

import numpy as np

from common import print_table, select_benchmarks
from tests.support import coverage

EPISODE_COUNTS = (10, 30, 100, 500, 2000)
POSITIVE_DISTRIBUTIONS = ("uniform", "lognormal 1", "lognormal 2", "Poisson 0.2")
NOISE_DISTRIBUTIONS = ("normal", "lognormal 2", "Pareto 1.5", "Poisson 0.2", "normal, 5% lose 50", "rate 50%")


def format_cell(result):
    return f"{result[0]:.1%} ({result[1]:.1f})" if isinstance(result, tuple) else f"{result:.1%}"


def print_simulation(title, simulate, trial_count, names=tuple(coverage.DISTRIBUTIONS)):
    """Print the result of `simulate` for each distribution in `names` and each episode count."""
    rng = np.random.default_rng(1)

    def build_row(name):
        results = (simulate(coverage.DISTRIBUTIONS[name], count, trial_count, rng) for count in EPISODE_COUNTS)
        return [name + ("*" if name in coverage.CALIBRATION_DISTRIBUTIONS else ""), *map(format_cell, results)]

    print(f"\n{title}, in {trial_count:,} trials")
    print_table(["outcome", *(f"{count:,}" for count in EPISODE_COUNTS)], map(build_row, names))


def main():
    simulations = {
        "means": ("Coverage of a mean, and width relative to Student's t", coverage.simulate_means, 4000),
        "clusters": ("Coverage of a mean, with replications", coverage.simulate_clustered_means, 500),
        "curves": ("Coverage of one bin of a curve", coverage.simulate_curves, 500),
        "gains": ("Coverage of a paired gain", coverage.simulate_gains, 500),
        "unpaired": ("Coverage of an unpaired gain", partial(coverage.simulate_gains, is_paired=False), 500),
        "baselines": ("False gains or losses", coverage.simulate_false_gains, 400, NOISE_DISTRIBUTIONS),
        "effects": ("False effects", coverage.simulate_false_effects, 200, NOISE_DISTRIBUTIONS),
        "boxes": ("False boxes", coverage.simulate_false_boxes, 200, NOISE_DISTRIBUTIONS),
        "sobol": ("Coverage of Sobol indices", coverage.simulate_sobol_indices, 50, POSITIVE_DISTRIBUTIONS),
    }
    for arguments in select_benchmarks(simulations):
        print_simulation(*arguments)


if __name__ == "__main__":
    main()
