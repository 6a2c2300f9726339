"""Test results of the default learner at small budgets, over ZeroMQ. Needs the `peers`, `examples` and `sumo` extras.

DIRECTORY contains the third-party models, which are not in this repository: signals.study.yaml with signals_coupled.py
(whose argument is a city), depots.study.yaml, hidden_velocity.study.yaml, stormwater/theta.study.yaml with
equal_filling.py, and pumps/net3.study.yaml. The Gymnasium, PettingZoo and grid problems do not read it.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from quality import GRID_STUDIES

from common import REPOSITORY_ROOT, get_child_cpu_seconds, print_table
from turnlink.workflows import evaluate, load_study, train

WAITING_REWARD = "-(green_waiting + red_waiting)"


def build_problems(model_directory, empty_study):
    """Return each problem's study, its overrides and the outcome to report, keyed by the problem's name."""

    def build_adapter_problem(adapter, environment, budget, test_episodes):
        simulator = {"command": ["turnlink", adapter, environment], "env": {"PYTHONPATH": "."}}
        return empty_study, {"simulator": simulator, "budget": budget, "test_episodes": test_episodes}, "score"

    def build_signals_problem(city, budget, reward):
        command = [sys.executable, "signals_coupled.py", city]
        overrides = {"simulator.command": command, "budget": budget, "test_episodes": 5, "reward": reward}
        return model_directory / "signals.study.yaml", overrides, "delay"

    stormwater_study = model_directory / "stormwater/theta.study.yaml"
    spill_baselines = {"spill": f"{model_directory}/stormwater/equal_filling.py:compute_valves_with_spill"}
    return {
        "lunar-lander": build_adapter_problem("gymnasium", "LunarLander-v3", 200, 50),
        "mountain-car": build_adapter_problem("gymnasium", "MountainCar-v0", 300, 100),
        "cartpole-hidden": build_adapter_problem("gymnasium", "hidden_state:create_cartpole", 200, 20),
        "pendulum-hidden": build_adapter_problem("gymnasium", "hidden_state:create_pendulum", 100, 50),
        "hidden-velocity": (model_directory / "hidden_velocity.study.yaml", {"test_episodes": 300}, "score"),
        "half-cheetah": build_adapter_problem("gymnasium", "HalfCheetah-v5", 100, 10),
        "hopper": build_adapter_problem("gymnasium", "Hopper-v5", 400, 10),
        "spread": build_adapter_problem("pettingzoo", "mpe2.simple_spread_v4", 2000, 200),
        "stormwater": (stormwater_study, {}, "cost"),
        "stormwater-spill": (stormwater_study, {"baselines": spill_baselines}, "cost"),
        **{city: build_signals_problem(city, 30, WAITING_REWARD) for city in ("cologne1", "cologne3", "cologne8")},
        "cologne8-unrewarded": build_signals_problem("cologne8", 100, None),
        "depots": (model_directory / "depots.study.yaml", {"reward": "-last_cost"}, "cost"),
        "pumps": (model_directory / "pumps/net3.study.yaml", {}, "cost"),
        **{
            f"{study_name}-{budget}": (study_name, {"budget": budget, "test_episodes": 1000}, "success")
            for budget in (200, 600, 2000)
            for study_name in GRID_STUDIES
        },
    }


@contextmanager
def open_problems(model_directory):
    """Yield the result of `build_problems`, with a temporary directory for those that have no study file."""
    with tempfile.TemporaryDirectory() as directory:
        # On PYTHONPATH, this directory would make the whole repository a source, and any edit would restart a run.
        shutil.copy(REPOSITORY_ROOT / "benchmarks/hidden_state.py", directory)
        empty_study = Path(directory, "study.yaml")
        empty_study.write_text(json.dumps({"repeats": 1}), encoding="utf-8")
        yield build_problems(model_directory.resolve(), empty_study)


def get_cpu_seconds():
    """Return the CPU seconds so far of the learner (this process) and of the simulators (its children)."""
    return np.array([time.process_time(), get_child_cpu_seconds()])


def measure_learner(study, outcome, learner_name, repeat):
    """Return the test mean of `outcome`, then the learner's and the simulator's CPU seconds in training."""
    start_cpu_seconds = get_cpu_seconds()
    policy = train(study, learner_name, repeat)
    cpu_seconds = get_cpu_seconds() - start_cpu_seconds
    mean = evaluate(study, {learner_name: policy}, seed=repeat)[outcome].mean()
    print(f"repeat {repeat}: mean {mean:.4g}, {policy.kind} policy, CPU seconds {cpu_seconds.round()}", file=sys.stderr)
    return mean, *cpu_seconds


def generate_rows(options, problems):
    for problem_name in options.problems or problems:
        study_reference, overrides, outcome = problems[problem_name]
        study = load_study(study_reference, overrides | {"learners": {"adaptive": {"method": "auto"}}})
        metrics = np.array([measure_learner(study, outcome, options.learner, repeat) for repeat in options.repeats])
        mean, learner_seconds, simulator_seconds = metrics.mean(axis=0)
        yield (
            problem_name,
            str(study.budget),
            f"{mean:.4g}",
            " ".join(f"{repeat_mean:.4g}" for repeat_mean in metrics[:, 0]),
            f"{learner_seconds:.0f}",
            f"{simulator_seconds:.0f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model_directory", metavar="DIRECTORY", type=Path, help="the directory of the third-party models"
    )
    parser.add_argument("problems", nargs="*", help="the problems to run (default: all)")
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--learner", default="adaptive", choices=["adaptive", "fixed"])
    options = parser.parse_args()
    with open_problems(options.model_directory) as problems:
        header = ("problem", "budget", "mean", "by repeat", "learner CPU s", "simulator CPU s")
        print_table(header, generate_rows(options, problems))


if __name__ == "__main__":
    main()
