"""The time and memory that jobs request from a cluster, and the forecast of a study."""

import pytest

from turnlink.common.storage import write_json
from turnlink.workflows import load_study
from turnlink.workflows.execution.launcher import count_usable_workers, limit_workers
from turnlink.workflows.pipeline.forecast import estimate_seconds
from turnlink.workflows.pipeline.jobs import Job
from turnlink.workflows.pipeline.plan import COST_FILE, ExecutionPlan
from turnlink.workflows.pipeline.resources import estimate_memory_mb, estimate_runtime_minutes
from turnlink.workflows.pipeline.scheduling import should_share_pool

TRAIN_JOB = Job("train", "adaptive", 1)


@pytest.fixture
def plan(tmp_path):
    """A plan whose training takes 7 hours on 16 workers of 400 MB."""
    (tmp_path / "s.yaml").write_text("simulator: {command: [python], workers: 16}\nbudget: 6720\ntest_episodes: 16")
    write_json(tmp_path / COST_FILE, "results", {"result": {"seconds": 60, "megabytes": 400}})
    return ExecutionPlan(load_study(tmp_path / "s.yaml"), tmp_path)


def test_limits_follow_the_measured_cost(plan):
    assert 7 * 60 < estimate_runtime_minutes(plan, TRAIN_JOB, 1) < 24 * 60
    assert estimate_runtime_minutes(plan, TRAIN_JOB._replace(step="evaluate"), 1) < 20
    assert estimate_memory_mb(plan, TRAIN_JOB, 1) > 16 * 400


@pytest.mark.parametrize(
    ("seconds", "start_seconds", "is_shared"),
    [(1, 0.1, True), (0.02, 0.1, False), (0.02, 60, True)],
    ids=["slow episodes", "fast episodes", "slow start"],
)
def test_pool_is_shared_unless_relaying_costs_more_than_it_saves(plan, seconds, start_seconds, is_shared):
    cost = {"seconds": seconds, "start_seconds": start_seconds, "server_seconds": 0.01}
    assert should_share_pool(plan, None, cost) == is_shared


def test_forecast_includes_start_up_and_the_limit_on_parallel_episodes(plan, tmp_path):
    cost = {"seconds": 60, "start_seconds": 1000}
    info = {"decisions": 1, "description": {"outcomes": ["score"]}}
    jobs = [TRAIN_JOB, TRAIN_JOB._replace(repeat=2)]
    limited_plan = ExecutionPlan(load_study(tmp_path / "s.yaml", {"parallel_episodes": 4}), tmp_path)
    assert estimate_seconds(plan, jobs, info, cost, is_shared=False) == pytest.approx(2 * (420 * 60 + 1000), abs=10)
    assert estimate_seconds(plan, jobs, info, cost, is_shared=True) == pytest.approx(2 * 420 * 60, abs=10)
    assert estimate_seconds(limited_plan, jobs, info, cost, is_shared=True) == pytest.approx(1680 * 60, abs=10)


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ({}, 16),
        ({"budget": 30}, 7),
        ({"parallel_episodes": 3}, 3),
        ({"budget": 30, "learners": {"adaptive": "emas"}}, 16),
    ],
)
def test_training_launches_only_usable_copies(plan, tmp_path, overrides, expected_count):
    study = load_study(tmp_path / "s.yaml", overrides)
    assert limit_workers(study, count_usable_workers(study, ["adaptive"])).simulator.workers == expected_count


def test_limits_double_with_each_attempt(plan):
    assert estimate_runtime_minutes(plan, TRAIN_JOB, 3) == 4 * estimate_runtime_minutes(plan, TRAIN_JOB, 1)
    assert estimate_memory_mb(plan, TRAIN_JOB, 2) == 2 * estimate_memory_mb(plan, TRAIN_JOB, 1)
