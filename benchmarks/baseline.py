"""Test success rate of the `fixed` baseline: the mean over repeats, with the minimum in parentheses."""

import argparse

import numpy as np
from quality import ENEMY_WEIGHT_STUDIES, GRID_STUDIES, evaluate_success_rate, load_grid_study, train_learner

from common import print_table
from turnlink.workflows.execution.connection import open_episode_runner


def measure_success_rate(study_name, budget, repeat):
    study = load_grid_study(study_name, budget=budget, test_episodes=2000)
    with open_episode_runner(study, "fixed", 0) as runner:
        policy = train_learner(study, runner, "fixed", repeat).policy
    return evaluate_success_rate(study, policy, repeat)


def summarize_repeats(study_name, budget, repeats):
    success_rates = [measure_success_rate(study_name, budget, repeat) for repeat in repeats]
    return f"{np.mean(success_rates):.3f} ({min(success_rates):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--studies",
        nargs="+",
        default=[*GRID_STUDIES, *ENEMY_WEIGHT_STUDIES],
        help="built-in studies; a name ending in + adapts enemy_weight too",
    )
    parser.add_argument("--budgets", nargs="+", type=int, default=[200, 600, 2000, 60_000])
    parser.add_argument("--repeats", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    options = parser.parse_args()
    rows = (
        (budget, *(summarize_repeats(study_name, budget, options.repeats) for study_name in options.studies))
        for budget in options.budgets
    )
    print_table(("budget", *options.studies), rows)


if __name__ == "__main__":
    main()
