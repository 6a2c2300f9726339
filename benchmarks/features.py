"""Wall seconds of features through the command line and the Python API, at two sizes that none was tuned for.

Usage: python features.py [FEATURE ...]. `sb3` needs that extra, and `fmu` needs examples/fmu/Room.fmu to be built.
Each `prepare_*` function returns the command-line arguments for one size, and the equivalent API call.
"""

import contextlib
import logging
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from common import (
    EXAMPLES_DIRECTORY,
    TURNLINK_EXECUTABLE,
    format_set_options,
    print_table,
    select_benchmarks,
    time_command,
)
from turnlink.learner import load_policy, save_policy, to_onnx, to_source
from turnlink.learner.loading.controllers import Controller
from turnlink.workflows import dry_run, evaluate, extract, load_study, playback, prune, run_study, train

CARTPOLE_STUDY = EXAMPLES_DIRECTORY / "gymnasium/cartpole.study.yaml"
WORKSHOP_STUDY = EXAMPLES_DIRECTORY / "simpy/workshop.study.yaml"
ROOM_STUDY = EXAMPLES_DIRECTORY / "fmu/room.study.yaml"
LOGGED_EPISODE_LENGTH = 50
POLICY_FILES = {
    "typed.txt": "IF enemies_seen > 2 THEN r = 0.1, tau = 0.001 * enemies_seen\nOTHERWISE r = 1",
    "custom.py": "def decide(enemies_seen):\n    return {'r': 0.1 if enemies_seen > 2 else 1}",
    "pole.txt": "IF observation_2 > 0 THEN action = 1\nOTHERWISE action = 0",
    "room.txt": "IF temperature < 21 THEN heating = 21 - temperature\nOTHERWISE heating = 0",
    "marked.txt": "IF enemies_seen > tune(2, 0, 8) THEN r = tune(0.1, 0, 1)\nOTHERWISE r = tune(0.9, 0, 1)",
}


def prepare_evaluation(study, policy_reference, episode_count):
    arguments = ["evaluate", study, policy_reference, "--episodes", episode_count, "--out", "episodes.csv"]
    return arguments, lambda: evaluate(load_study(study), {"mine": Controller(policy_reference)}, episode_count)


def prepare_training(study, budget, **overrides):
    overrides["budget"] = budget
    arguments = ["train", study, "--out", "policy.json", *format_set_options(overrides)]
    return arguments, lambda: train(load_study(study, overrides))


def prepare_learner(study, budget, **learner):
    return prepare_training(study, budget, learners={"adaptive": learner})


def prepare_extension(budget):
    """Time the second run only. Each interface extends its own checkpoint."""
    time_command(
        TURNLINK_EXECUTABLE, "train", "spotters", "--keep-episodes", f"--set=budget={budget}", "--out", f"{budget}.json"
    )
    train(load_study("spotters", {"budget": budget}), checkpoint=(checkpoint := Path(f"api-{budget}.checkpoint")))
    budgets = [budget, budget + budget // 4]
    arguments = ["train", "spotters", f"--set=budget={budgets}", "--out", f"{budget}.json"]
    return arguments, lambda: train(load_study("spotters", {"budget": budgets}), checkpoint=checkpoint)


def write_cartpole_log(row_count):
    """Write a table of random states and a linear rule's decisions, and return its path."""
    states = np.random.default_rng(0).normal(0, 0.1, (row_count, 4))
    table = pd.DataFrame(states, columns=[f"observation_{index}" for index in range(4)])
    episode_indices = np.arange(row_count) // LOGGED_EPISODE_LENGTH
    table = table.assign(episode=episode_indices, reward=1, action=(states[:, 2] + states[:, 3] > 0).astype(int))
    table.to_csv(path := Path(f"log-{row_count}.csv").resolve(), index=False)
    return path


def prepare_logged_training(row_count):
    return prepare_learner(CARTPOLE_STUDY, 20, data=str(write_cartpole_log(row_count)))


def prepare_logged_playback(row_count):
    path = write_cartpole_log(row_count)
    return ["playback", path, "pole.txt", "--out", "decisions.csv"], lambda: playback(path, Controller("pole.txt"))


def prepare_logged_extraction(row_count):
    path = write_cartpole_log(row_count)
    return ["extract", CARTPOLE_STUDY, path], lambda: extract(load_study(CARTPOLE_STUDY), path)


def prepare_rule_edits(episode_count):
    overrides = {"rule_episodes": episode_count, "test_episodes": episode_count}
    arguments = ["extract", "spotters", "teacher.json", "--start", "typed.txt", *format_set_options(overrides)]
    return arguments, lambda: extract(load_study("spotters", overrides), load_policy("teacher.json"), start="typed.txt")


def prepare_export(suffix, rule_count):
    rules = [
        f"IF x > {index} AND y + 2 * z < {index} THEN action = {index} * x\n" for index in range(rule_count, 0, -1)
    ]
    Path("long.txt").write_text("".join(rules) + "OTHERWISE action = 0", encoding="utf-8")
    export_policy = to_onnx if suffix == ".onnx" else partial(to_source, file=f"exported{suffix}")
    return ["export", "long.txt", "--out", f"exported{suffix}"], lambda: export_policy(load_policy("long.txt"))


def prepare_pruning(episode_count):
    for test_count in (episode_count, episode_count + 1):
        overrides = {"adapt": [], "test_episodes": test_count, "design": "orthogonal"}
        run_study("evasion", f"pruned-{episode_count}", overrides=overrides)
    shutil.copytree(f"pruned-{episode_count}", f"copy-{episode_count}")
    return ["prune", f"pruned-{episode_count}"], lambda: prune(f"copy-{episode_count}")


def prepare_sweep(episode_count):
    overrides = {"adapt": [], "test_episodes": episode_count, "design": "orthogonal"}
    arguments = ["study", "spotters", "--out", f"cli-{episode_count}", *format_set_options(overrides)]
    return arguments, lambda: run_study("spotters", f"api-{episode_count}", overrides=overrides)


def prepare_workbook_dry_run(row_count):
    guard_counts = np.random.default_rng(0).integers(5, 20, row_count)
    pd.DataFrame({"squads.guards.count": guard_counts}).to_excel("design.xlsx", index=False)
    overrides = {"design": "design.xlsx"}
    arguments = ["study", "assault", "--dry-run", *format_set_options(overrides)]
    return arguments, lambda: dry_run(load_study("assault", overrides), "results")


FEATURES = {
    "rules": ("typed rules on `spotters`, episodes", partial(prepare_evaluation, "spotters", "typed.txt"), 1000),
    "function": ("a function on `ambush`, episodes", partial(prepare_evaluation, "ambush", "custom.py:decide"), 100),
    "gymnasium": ("typed rules on CartPole, episodes", partial(prepare_evaluation, CARTPOLE_STUDY, "pole.txt"), 50),
    "fmu": ("typed rules on the FMU example, episodes", partial(prepare_evaluation, ROOM_STUDY, "room.txt"), 20),
    "reward": ("learning from a reward on SimPy's workshop, episodes", partial(prepare_training, WORKSHOP_STUDY), 20),
    "sb3": ("PPO on CartPole, episodes", partial(prepare_learner, CARTPOLE_STUDY, method="sb3"), 20),
    "constraint": (
        "learning within a constraint, episodes",
        partial(prepare_training, "breakthrough", constraints=["blue_alive >= 3"]),
        2000,
    ),
    "tune": (
        "tuning three numbers on `spotters`, episodes",
        partial(prepare_learner, "spotters", method="tune", policy="marked.txt"),
        100,
    ),
    "extension": ("extending a run on `spotters` by a quarter, episodes", prepare_extension, 1500),
    "edit": ("edits to typed rules on `spotters`, episodes", prepare_rule_edits, 200),
    "data": ("20 episodes of CartPole with a log, rows", prepare_logged_training, 5000),
    "playback": ("playback of a log, rows", prepare_logged_playback, 20_000),
    "logged-rules": ("rules from a log, rows", prepare_logged_extraction, 20_000),
    "export": ("exporting typed rules to C, rules", partial(prepare_export, ".c"), 20),
    "onnx": ("exporting typed rules to ONNX, rules", partial(prepare_export, ".onnx"), 20),
    "sweep": ("a sweep of `spotters` to its report, episodes", prepare_sweep, 1000),
    "prune": ("pruning a sweep, episodes", prepare_pruning, 1000),
    "workbook": ("planning a study from an xlsx design, rows", prepare_workbook_dry_run, 3000),
}


def time_command_and_api(arguments, api_call):
    command_seconds = time_command(TURNLINK_EXECUTABLE, *arguments).wall_seconds
    start_time = time.perf_counter()
    api_call()
    return f"{command_seconds:.1f}", f"{time.perf_counter() - start_time:.1f}"


def main():
    logging.disable()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for file_name, text in POLICY_FILES.items():
            Path(file_name).write_text(text, encoding="utf-8")
        # This also loads the libraries and the compiled kernels.
        save_policy(train(load_study("spotters", {"budget": 1500})), "teacher.json")
        rows = (
            (label, f"{size:,}", *time_command_and_api(*prepare(size)), *time_command_and_api(*prepare(10 * size)))
            for label, prepare, size in select_benchmarks(FEATURES)
        )
        print_table(("feature", "size", "command", "API", "command, 10x size", "API, 10x size"), rows)


if __name__ == "__main__":
    main()
