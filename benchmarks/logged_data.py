"""What logged episodes of a mediocre controller are worth to the default learner, over ZeroMQ.

DIRECTORY contains the third-party model depots.py with depots_coupled.py and depots.study.yaml, which are not in this
repository. The reservoir model is in this file. Each model also has a variant with 30% different dynamics.
"""

import argparse
import csv
import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from common import print_table
from turnlink.bridge import episodes

LOGGED_EPISODE_COUNT = 100
MISMATCH = 1.3
CONDITIONS = {  # the budget, and the scale of the logged system's dynamics
    "20": (20, None),
    "20+logs": (20, 1),
    "20+mismatched": (20, MISMATCH),
    "100": (100, None),
    "100+mismatched": (100, MISMATCH),
}
RESERVOIR_COLUMNS = ["level", "inflow", "price", "step_cost"]


def run_reservoir(seed, decide, scale=1):
    """Return the cost of pumping out a reservoir at a varying price, and the final state. `scale` scales the flows."""
    rng = np.random.default_rng(seed)
    state = {"level": rng.uniform(2, 8), "inflow": rng.uniform(0.5, 1.5), "price": rng.uniform(0.5, 2), "step_cost": 0}
    cost = 0
    for _ in range(48):
        pump = decide(state)
        level = state["level"] + scale * (state["inflow"] - 3 * pump)
        step_cost = state["price"] * (2 * pump + pump**2) + 10 * max(level - 10, 0) + 10 * max(-level, 0)
        cost += step_cost
        state = {
            "level": float(np.clip(level, 0, 10)),
            "inflow": float(np.clip(0.8 * state["inflow"] + 0.2 + rng.normal(0, 0.25), 0, 2.5)),
            "price": float(np.clip(0.7 * state["price"] + 0.4 + rng.normal(0, 0.5), 0.1, 3)),
            "step_cost": step_cost,
        }
    return cost, state


def serve_reservoir():
    parameters = {"pump": {"low": 0, "high": 1, "default": 0}}
    for episode in episodes(world=RESERVOIR_COLUMNS[1:], agents=["level"], parameters=parameters, outcomes=["cost"]):

        def decide(state, episode=episode):
            return episode.decide(**state | {"level": [state["level"]]})["pump"][0]

        cost, state = run_reservoir(episode.seed, decide)
        episode.finish(state | {"level": [state["level"]]}, cost=cost)


def log_reservoir_episode(rng, scale):
    """Return the rows and the cost of an episode whose operator follows the level and ignores the price."""
    rows = []

    def decide(state):
        rows.append(state | {"pump": float(np.clip(0.15 * (state["level"] - 3) + rng.normal(0, 0.1), 0, 1))})
        return rows[-1]["pump"]

    cost, final_state = run_reservoir(rng.integers(2**31), decide, scale)
    return [*rows, final_state], cost


def log_depots_episode(rng, scale):
    """Return the rows and the cost of an episode whose operator orders about 15 units whenever stock is low.

    Demand is `scale` times what a depot's `rate` says.
    """
    depots = importlib.import_module("depots")
    rows = []

    class ScaledDemandGenerator(np.random.Generator):
        def poisson(self, rate):
            return super().poisson(scale * rate)

    def decide(states):
        turn = rows[-1]["turn"] + 1 if rows else 0
        for values in states:
            state = dict(zip(depots.COLUMNS, values, strict=True))
            mode = 2 if state["stock"] < 1 and rng.random() < 0.3 else int(state["position"] < rng.uniform(8, 20))
            rows.append(state | {"turn": turn, "mode": mode, "quantity": rng.uniform(8, 22) if mode else 0})
        return ([row[name] for row in rows[-len(states) :]] for name in ("mode", "quantity"))

    with mock.patch("numpy.random.default_rng", lambda seed: ScaledDemandGenerator(np.random.PCG64(seed))):
        cost, _ = depots.play(rng.integers(2**31), decide, demand=rng.uniform(3, 8), penalty=rng.uniform(4, 14))
    return rows, cost


def write_log(path, log_episode, repeat, scale):
    """Write a logged table to `path`, and return its episodes' mean cost."""
    rng = np.random.default_rng(repeat)
    episode_rows, costs = zip(*(log_episode(rng, scale) for _ in range(LOGGED_EPISODE_COUNT)), strict=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["episode", *episode_rows[0][0]])
        writer.writeheader()
        writer.writerows({"episode": index} | row for index, rows in enumerate(episode_rows) for row in rows)
    return np.mean(costs)


def generate_rows(options, directory):
    from turnlink.workflows import evaluate, load_study, train

    reservoir_study = directory / "reservoir.study.yaml"
    reservoir_settings = {
        "simulator": {"command": [sys.executable, str(Path(__file__).resolve()), "--serve"]},
        "objective": {"outcome": "cost", "direction": "minimise"},
    }
    reservoir_study.write_text(json.dumps(reservoir_settings), encoding="utf-8")
    problems = {
        "depots": (options.model_directory / "depots.study.yaml", "-last_cost", log_depots_episode),
        "reservoir": (reservoir_study, "-step_cost", log_reservoir_episode),
    }
    log_path = directory / "log.csv"
    for problem_name in options.problems or problems:
        study_path, reward, log_episode = problems[problem_name]

        def format_row(label, costs, problem_name=problem_name):
            return problem_name, label, f"{np.mean(costs):.4g}", " ".join(f"{cost:.4g}" for cost in costs)

        yield format_row("logged controller", [write_log(log_path, log_episode, seed, 1) for seed in options.repeats])
        for condition in options.conditions:
            budget, scale = CONDITIONS[condition]
            costs = []
            for repeat in options.repeats:
                if scale:
                    write_log(log_path, log_episode, repeat, scale)
                learners = {"adaptive": {"data": str(log_path)} if scale else {}}
                overrides = {"reward": reward, "budget": budget, "test_episodes": 300, "learners": learners}
                study = load_study(study_path, overrides)
                policy = train(study, "adaptive", repeat)
                costs.append(evaluate(study, {"adaptive": policy}, seed=repeat)["cost"].mean())
                print(f"{problem_name}, {condition}, repeat {repeat}: {costs[-1]:.4g}", file=sys.stderr)
            yield format_row(condition, costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", metavar="DIRECTORY", type=Path, help="the directory of depots.py")
    parser.add_argument("problems", nargs="*", help="depots or reservoir (default: both)")
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    options = parser.parse_args()
    sys.path.append(str(options.model_directory))
    with tempfile.TemporaryDirectory() as directory:
        print_table(("problem", "episodes", "mean cost", "by repeat"), generate_rows(options, Path(directory)))


if __name__ == "__main__":
    serve_reservoir() if sys.argv[1:] == ["--serve"] else main()
