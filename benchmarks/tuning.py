"""Test costs of `tune` and of Optuna's TPE and GP samplers on the same numbers. Needs the `peers` extra.

DIRECTORY contains the third-party models, which are not in this repository: stormwater/theta.study.yaml and
pumps/net3.study.yaml. The `reorder` problem is tuning_model.py in this directory. `tune` runs with the whole budget and
with half of it. Optuna gets the whole budget, starts from the same numbers, and plays the same episodes in each trial.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna

from common import print_table
from turnlink.learner import load_policy
from turnlink.learner.loading.templates import load_template
from turnlink.learner.training.arena import Arena, build_signature
from turnlink.workflows import evaluate, load_study, train
from turnlink.workflows.config.cases import draw_training_cases
from turnlink.workflows.config.factories import build_objective
from turnlink.workflows.execution.connection import open_episode_runner

SAMPLERS = {"tpe": optuna.samplers.TPESampler, "gp": optuna.samplers.GPSampler}
METHODS = ["untuned", "tune", *SAMPLERS]

SPILL_RULES = """
IF min(depth_1, depth_2) > tune(1.65, 1, 2) AND max(depth_1, depth_2) > tune(1.85, 1, 2)
  THEN valve_1 = max(inflow, 0.5) * tune(0.5, 0.2, 1, name=spill_share) / sqrt(19.62 * depth_1),
       valve_2 = max(inflow, 0.5) * tune(0.5, 0.2, 1, name=spill_share) / sqrt(19.62 * depth_2)
IF abs(depth_1 - depth_2) < 0.0004
  THEN valve_1 = tune(0.5, 0.3, 0.7, name=flow) / 2 / sqrt(19.62 * depth_1),
       valve_2 = tune(0.5, 0.3, 0.7, name=flow) / 2 / sqrt(19.62 * depth_2)
IF depth_1 > depth_2 THEN valve_1 = tune(0.5, 0.3, 0.7, name=flow) / sqrt(19.62 * depth_1), valve_2 = 0
OTHERWISE valve_1 = 0, valve_2 = tune(0.5, 0.3, 0.7, name=flow) / sqrt(19.62 * depth_2)
"""
PUMP_RULES = """
ALWAYS lake_pump = (tune(1, 0, 12, integer) <= hour < tune(15, 6, 24, integer)),
  river_pump = (level_1 < tune(17.1, 2, 25) or (river_on and level_1 <= tune(19.1, 2, 30)))
"""
# The same controls with the same initial behavior, but with separate numbers for each period of the tariff.
PUMP_TARIFF_RULES = """
IF price > 0.2 THEN lake_pump = (hour < tune(15, 12, 19, integer)),
  river_pump = (level_1 < tune(17.1, 0, 30) or (river_on and level_1 <= tune(19.1, 0, 30)))
IF price > 0.1 THEN lake_pump = (hour < tune(15, 7, 22, integer)),
  river_pump = (level_1 < tune(17.1, 0, 30) or (river_on and level_1 <= tune(19.1, 0, 30)))
OTHERWISE lake_pump = (tune(1, 0, 7, integer) <= hour < tune(22, 22, 24, integer)),
  river_pump = (level_1 < tune(17.1, 0, 30) or (river_on and level_1 <= tune(19.1, 0, 30)))
"""
REORDER_RULES = """
IF stock < tune(5, 0, 40) AND position < tune(20, 0, 80) THEN order = 0, express = tune(10, 0, 40)
IF position < tune(30, 0, 120) THEN order = tune(60, 20, 200) - position, express = 0
OTHERWISE order = 0, express = 0
"""
REORDER_STUDY = f"""
simulator: {{command: ['{sys.executable}', '{Path(__file__).resolve().with_name("tuning_model.py")}']}}
objective: {{outcome: cost, direction: minimise}}
budget: 200
test_episodes: 500
"""


class Problem(NamedTuple):
    study_path: Path
    rules: str


def tune_with_optuna(study, sampler_name, episodes_per_trial, seed):
    """Return the policy of the best feasible trial, or of the least infeasible one."""
    with open_episode_runner(study, "optuna", 0) as runner:
        description = runner.coupling.description
        signature = build_signature(description, tuple(description.parameters), None)
        template = load_template(study.learners["tuned"].options["policy"], {}, signature, description)
        domains = template.numbers.outputs
        objective = build_objective(study, description)
        cases = draw_training_cases(study, description, seed)[-1]
        arena = Arena(runner, signature, study.budget, np.random.default_rng(seed), *cases, objective)
        episodes = arena.draw(episodes_per_trial)

        def build_policy(values):
            return template.build_policy(np.array([[values[name] for name in domains]], float))

        def run_trial(trial):
            for name, domain in domains.items():
                if domain.whole:
                    trial.suggest_int(name, int(domain.low), int(domain.high))
                else:
                    trial.suggest_float(name, domain.low, domain.high)
            results = arena.play(build_policy(trial.params), episodes)
            for constraint in objective.constraints:
                trial.set_constraint(constraint.text, -constraint.compute_slack(results.outcomes).mean())
            return -results.score.mean()

        search = optuna.create_study(sampler=SAMPLERS[sampler_name](seed=seed))
        search.enqueue_trial(
            {name: int(domain.default) if domain.whole else domain.default for name, domain in domains.items()}
        )
        search.optimize(run_trial, study.budget // episodes_per_trial)
    best_trial = min(
        search.trials, key=lambda trial: (sum(max(value, 0) for value in trial.constraints.values()), trial.value)
    )
    return build_policy(best_trial.params)


def measure_policy(study, policy, seed):
    """Return the test mean of the cost, and that of `low_pressure_hours` if the study constrains it."""
    table = evaluate(study, {"tuned": policy}, seed=seed)
    return table["cost"].mean(), table["low_pressure_hours"].mean() if study.constraints else np.nan


def generate_rows(options, directory):
    (directory / "reorder.yaml").write_text(REORDER_STUDY, encoding="utf-8")
    problems = {
        "stormwater": Problem(options.model_directory / "stormwater/theta.study.yaml", SPILL_RULES),
        "pumps": Problem(options.model_directory / "pumps/net3.study.yaml", PUMP_RULES),
        "pumps-by-tariff": Problem(options.model_directory / "pumps/net3.study.yaml", PUMP_TARIFF_RULES),
        "reorder": Problem(directory / "reorder.yaml", REORDER_RULES),
    }
    for name in options.problems or problems:
        rules_path = directory / f"{name}.txt"
        rules_path.write_text(problems[name].rules, encoding="utf-8")
        overrides = {"baselines": {}, "learners": {"tuned": {"method": "tune", "policy": str(rules_path)}}}
        study = load_study(problems[name].study_path, overrides)
        runs = [("untuned", 0, None), ("tune", study.budget // 2, None), ("tune", study.budget, None)]
        runs += [(sampler, study.budget, count) for sampler in SAMPLERS for count in options.episodes_per_trial]
        for method, budget, episodes_per_trial in runs:
            if method not in options.methods:
                continue
            results = []
            for seed in options.seeds:
                if episodes_per_trial:
                    policy = tune_with_optuna(study, method, episodes_per_trial, seed)
                elif method == "untuned":
                    policy = load_policy(rules_path)
                else:
                    policy = train(study.model_copy(update={"budget": budget}), "tuned", seed)
                results.append(measure_policy(study, policy, seed))
            costs, constrained_means = np.array(results).T
            yield (
                name,
                f"{method}, {episodes_per_trial} episodes a trial" if episodes_per_trial else method,
                budget,
                f"{costs.mean():.4g}",
                " ".join(f"{cost:.4g}" for cost in costs),
                " ".join(f"{mean:.2f}" for mean in constrained_means) if study.constraints else "",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model_directory", metavar="DIRECTORY", type=Path, help="the directory of the third-party models"
    )
    parser.add_argument("problems", nargs="*", help="the problems to run (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--episodes-per-trial", type=int, nargs="+", default=[4], help="for Optuna; one row for each")
    options = parser.parse_args()
    optuna.logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        header = ("problem", "method", "budget", "mean cost", "by seed", "low_pressure_hours by seed")
        print_table(header, generate_rows(options, Path(directory)))


if __name__ == "__main__":
    main()
