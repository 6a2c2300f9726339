"""Training, evaluation and caching helpers for the benchmarks of policy quality.

Results are cached in results/benchmarks. The cache keys do not cover the code, so delete that directory after a change.
"""

import json
import time
from concurrent.futures import ProcessPoolExecutor
from functools import wraps
from typing import NamedTuple

from common import REPOSITORY_ROOT
from turnlink.common.process import count_available_cores
from turnlink.learner import Policy, load_policy, save_policy
from turnlink.workflows import load_study
from turnlink.workflows.config.cases import build_test_schedule, draw_training_cases
from turnlink.workflows.execution.connection import open_episode_runner
from turnlink.workflows.execution.training import run_training
from turnlink.workflows.provenance.fingerprints import hash_json

GRID_STUDIES = ("assault", "crossing", "standoff", "breakthrough")
ENEMY_WEIGHT_STUDIES = tuple(f"{name}+" for name in GRID_STUDIES)
REPEATS = (1, 2, 3)
CACHE_DIRECTORY = REPOSITORY_ROOT / "results/benchmarks"


class TrainingRun(NamedTuple):
    """A trained policy, its success rate on the test episodes, and the CPU seconds of its training."""

    policy: Policy
    success_rate: float
    cpu_seconds: float


def load_grid_study(name, learners=None, **overrides):
    """Load a built-in study with in-process coupling, the default learner `adaptive`, and any other `learners`.

    If `name` ends in "+", `enemy_weight` is adapted too.
    """
    if name.endswith("+"):
        overrides["adapt"] = ["r", "alpha", "tau", "enemy_weight"]
    overrides |= {"coupling": "in-process", "learners": {"adaptive": {}} | (learners or {})}
    return load_study(name.removesuffix("+"), overrides)


def run_test_episodes(study, runner, policy, repeat):
    """Return the outcomes of `policy` on the test episodes of `repeat`."""
    schedule = build_test_schedule(study, runner.coupling.description, repeat)
    return runner.run_episodes(policy, schedule).outcomes


def evaluate_success_rate(study, policy, repeat):
    """Return the mean `success` of `policy` on the test episodes of `repeat`."""
    with open_episode_runner(study, "test", 0) as runner:
        return float(run_test_episodes(study, runner, policy, repeat)["success"].mean())


def train_learner(study, runner, learner_name, repeat):
    """Train a learner without a teacher on the training cases of `repeat`, and return its `TrainingResult`."""
    cases = draw_training_cases(study, runner.coupling.description, repeat)
    return run_training(study, learner_name, repeat, runner, cases)


def load_or_train(study, learner_name, repeat):
    """Return a learner's `TrainingRun`, training it and its teacher first if they are not cached."""
    learner = study.trained_learners[learner_name]
    settings = study.dump_result_settings() | {"learners": None}
    cache_key = hash_json([settings, learner_name, repeat, learner.model_dump(mode="json")])
    policy_path = CACHE_DIRECTORY / f"{cache_key}.json"
    metrics_path = policy_path.with_suffix(".metrics")
    if not metrics_path.exists():
        teachers = [load_or_train(study, learner.teacher, repeat).policy] if learner.teacher else []
        with open_episode_runner(study, learner_name, 0) as runner:
            cases = draw_training_cases(study, runner.coupling.description, repeat)
            start_time = time.process_time()
            save_policy(run_training(study, learner_name, repeat, runner, cases, teachers).policy, policy_path)
        cpu_seconds = time.process_time() - start_time
        success_rate = evaluate_success_rate(study, load_policy(policy_path), repeat)
        metrics_path.write_text(json.dumps([success_rate, cpu_seconds]), encoding="utf-8")
    return TrainingRun(load_policy(policy_path), *json.loads(metrics_path.read_text(encoding="utf-8")))


def cache_on_disk(function):
    """Cache the JSON-serializable results of `function`, keyed by its name and positional arguments."""

    @wraps(function)
    def load_or_compute(*arguments):
        path = CACHE_DIRECTORY / f"{function.__name__}-{hash_json(arguments)}.json"
        if not path.exists():
            CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(function(*arguments)), encoding="utf-8")
        return json.loads(path.read_text(encoding="utf-8"))

    return load_or_compute


def run_in_parallel(function, tasks):
    """Call `function` with each argument tuple of `tasks`, on all cores, and return the results keyed by tuple."""
    tasks = list(tasks)
    with ProcessPoolExecutor(count_available_cores()) as pool:
        return dict(zip(tasks, pool.map(function, *zip(*tasks, strict=True)), strict=True))
