"""Test results of the default learner at several values of `parallel_episodes`. Needs the `peers` extra."""

import argparse
from pathlib import Path

import numpy as np
from few_episodes import measure_learner, open_problems

from common import print_table
from turnlink.workflows import load_study

PROBLEMS = ("pendulum-hidden", "lunar-lander", "assault-600")


def generate_rows(options, problems):
    for problem_name in options.problems:
        study_reference, overrides, outcome = problems[problem_name]
        overrides = overrides | {"learners": {"adaptive": {"method": "auto"}}}
        overrides |= {"budget": options.budget} if options.budget else {}
        for value in options.values:
            study = load_study(study_reference, overrides | ({"parallel_episodes": value} if value else {}))
            means = [measure_learner(study, outcome, "adaptive", repeat)[0] for repeat in options.repeats]
            means_text = " ".join(f"{mean:.4g}" for mean in means)
            yield problem_name, str(study.budget), str(value or "unset"), f"{np.mean(means):.4g}", means_text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS, help="problems of few_episodes.py")
    parser.add_argument("--models", type=Path, default=Path(), help="the directory of the third-party models")
    parser.add_argument("--budget", type=int, help="replaces each problem's own budget")
    parser.add_argument(
        "--values", type=int, nargs="+", default=[0, 8, 32, 128], help="0 leaves the setting unset, and 1 gives no lag"
    )
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    with open_problems(options.models) as problems:
        print_table(("problem", "budget", "parallel_episodes", "mean", "by repeat"), generate_rows(options, problems))


if __name__ == "__main__":
    main()
