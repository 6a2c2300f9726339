"""A training run that is extended, against one that had the whole budget from the start.

DIRECTORY and the problems are those of few_episodes.py.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from few_episodes import open_problems

from common import print_table
from turnlink.workflows import evaluate, load_study
from turnlink.workflows.config.cases import draw_training_cases
from turnlink.workflows.execution.connection import CheckpointOptions, open_episode_runner
from turnlink.workflows.execution.training import run_training


def measure_run(study, outcome, repeat, checkpoint_path):
    """Return the test mean of `outcome`, and the number of training episodes that were not in the checkpoint."""
    played_counts = []
    with open_episode_runner(study, "train", 0, CheckpointOptions(checkpoint_path, [])) as runner:
        runner.on_progress = lambda episode_count, is_restored: played_counts.append(
            0 if is_restored else episode_count
        )
        cases = draw_training_cases(study, runner.coupling.description, repeat)
        policy = run_training(study, "adaptive", repeat, runner, cases).policy
    return evaluate(study, {"adaptive": policy}, seed=repeat)[outcome].mean(), sum(played_counts)


def generate_rows(options, problems, directory):
    for problem_name in options.problems:
        study_reference, overrides, outcome = problems[problem_name]
        for name, budget in (
            ("extended", options.budgets[0]),
            ("extended", options.budgets),
            ("whole", options.budgets[-1]),
        ):
            study = load_study(study_reference, overrides | {"budget": budget, "learners": {"adaptive": {}}})
            means, episode_counts = np.transpose(
                [
                    measure_run(study, outcome, repeat, directory / f"{problem_name}-{name}-{repeat}")
                    for repeat in options.repeats
                ]
            )
            standard_error = means.std(ddof=1) / len(means) ** 0.5
            yield (
                problem_name,
                str(budget),
                f"{episode_counts.mean():.0f}",
                f"{means.mean():.4g}",
                f"{standard_error:.2g}",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", metavar="DIRECTORY", type=Path)
    parser.add_argument("problems", nargs="*", default=["depots"])
    parser.add_argument("--budgets", type=int, nargs="+", default=[100, 300])
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    options = parser.parse_args()
    with open_problems(options.model_directory) as problems, tempfile.TemporaryDirectory() as directory:
        header = ("problem", "budget", "episodes played", "mean", "standard error")
        print_table(header, generate_rows(options, problems, Path(directory)))


if __name__ == "__main__":
    main()
