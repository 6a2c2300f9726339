"""Copies of a simulator run at once only if they cannot corrupt one another."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.file_trees import write_files
from tests.support.relay import open_relay
from turnlink.learner import Constant
from turnlink.learner.trajectories.schedule import Schedule
from turnlink.workflows import evaluate, load_study
from turnlink.workflows.execution import concurrency_probe, stable_sources
from turnlink.workflows.execution.connection import SimulatorConnectionOptions, open_episode_runner
from turnlink.workflows.execution.launcher import (
    PoolAccess,
    PoolLauncher,
    copy_with_single_worker,
    launch_simulator,
    read_concurrency_result,
    resolve_concurrency,
    run_first_copy,
)
from turnlink.workflows.pipeline.simulator_probe import probe_simulator
from turnlink.workflows.provenance.simulator_outputs import SimulatorSources

pytestmark = pytest.mark.slow

# A client that starts quickly, because it imports neither NumPy nor turnlink.
MODEL = """
import json, os, sys, time
from pathlib import Path

def exchange(message):
    print(json.dumps(message), flush=True)
    return json.loads(sys.stdin.readline())

def round_trip(path, value):
    Path(path).write_text(repr(value))
    time.sleep(0.005)
    return float(Path(path).read_text() or -1)

{setup}
description = {{"name": "model", "factors": {{"x": {{}}}}, "outcomes": ["y"], "seeded": {is_seeded}}}
reply = exchange({{"type": "hello", "version": 1, "description": description}})
while reply["type"] == "orders":
    start = reply["start"]
    x = y = start["factors"]["x"][0]
    {episode}
    reply = exchange({{"type": "turn", "ended": {{"episode": start["episode"], "outcomes": {{"y": [y]}}}}}})
"""
LICENCE = "import atexit; os.mkdir(licence := os.environ['HOME'] + '/' + 'x' * 9); atexit.register(os.rmdir, licence)"


@pytest.fixture(autouse=True)
def shorten_probes(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(stable_sources, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(concurrency_probe, "_CONCURRENT_SECONDS", 0.1)


def create_study(tmp_path, episode="pass", setup="", is_seeded=False):
    simulator = {"command": ["python", "-S", "model.py"], "pipe": True, "workers": 2}
    factors = "{x: {low: 0, high: 1, test: {low: 2, high: 3}}}"
    files = {
        "study.yaml": f"simulator: {json.dumps(simulator)}\nadapt: []\nfactors: {factors}",
        "model.py": MODEL.format(episode=episode, setup=setup, is_seeded=is_seeded).replace("TMP", tmp_path.as_posix()),
        "input.txt": "0.5",
    }
    write_files(tmp_path / "project", files)
    return load_study(tmp_path / "project/study.yaml")


@pytest.mark.parametrize(
    ("episode", "setup"),
    [
        ("y = round_trip('input.txt', x)", ""),
        ("y = round_trip('TMP/fixed.txt', x)", ""),
        ("y = round_trip('temporary', x); os.remove('temporary')", ""),
        ("y = round_trip('late.txt', x) if x > 1 else x", ""),
        ("pass", LICENCE),
    ],
    ids=["existing file", "absolute path", "deleted file", "only in test cases", "licence"],
)
def test_conflicting_copies_give_right_outcomes(tmp_path, episode, setup, caplog):
    table = evaluate(create_study(tmp_path, episode, setup), {"untuned": Constant()}, episodes=20)
    assert table["y"] == pytest.approx(table["x"])
    assert "Running one copy of the simulator at a time" in caplog.text


@pytest.mark.parametrize(
    ("episode", "setup"),
    [
        ("print(x, file=history, flush=True)", "history = open('history.txt', 'w')"),
        ("y = round_trip(f'in{start[\"seed\"][0]}.txt', x)", ""),
        ("y = round_trip('in' + os.environ['TURNLINK_WORKER_INDEX'], x)", ""),
        ("y = round_trip(os.environ['TURNLINK_SCRATCH_DIRECTORY'] + '/input', x)", ""),
    ],
    ids=["log", "file per seed", "file per index", "scratch directory"],
)
def test_independent_copies_run_at_once(tmp_path, episode, setup):
    study = create_study(tmp_path, episode, setup, is_seeded=True)
    with launch_simulator(study, tmp_path / "result.json"):
        assert read_concurrency_result(study, tmp_path / "result.json").conflict == ""
    assert read_concurrency_result(study, tmp_path / "result.json").has_episode_files == ("seed" in episode)


@contextmanager
def open_pool(study):
    with open_relay(launcher=PoolLauncher(study)) as relay:
        yield PoolAccess(relay.address, is_shared=True)


def run_pooled_job(study, pool, result_path):
    """Run 20 episodes with x above 1 as a job of a study does, and return the error of their outcomes."""
    x = np.linspace(2, 3, 20)
    options = SimulatorConnectionOptions(pool, concurrency_path=result_path)

    def run_episodes():
        with open_episode_runner(study, "", 0, None, options) as runner:
            return runner.run_episodes(Constant(), Schedule(np.arange(20, dtype=np.int32), {"x": x})).outcomes["y"]

    return np.abs(stable_sources.run_with_stable_sources(study, run_episodes, pool=pool) - x).max()


@pytest.mark.parametrize(
    ("episode", "setup"),
    [("y = round_trip('late.txt', x) if x > 1 else x", ""), ("pass", LICENCE)],
    ids=["only in test cases", "licence"],
)
def test_pool_falls_back_to_one_copy(tmp_path, episode, setup):
    study = create_study(tmp_path, episode, setup)
    with open_pool(study) as pool, ThreadPoolExecutor() as executor:
        jobs = [executor.submit(run_pooled_job, study, pool, tmp_path / "result.json") for _ in range(2)]
        assert [job.result() for job in jobs] == [0, 0]
    assert read_concurrency_result(study, tmp_path / "result.json").conflict


def test_pool_keeps_the_copies_that_describe_tested(tmp_path):
    study = create_study(tmp_path, setup="print(file=open('TMP/starts.log', 'a'), flush=True)", is_seeded=True)
    result_path = tmp_path / "result.json"
    with open_pool(study) as pool:
        options = SimulatorConnectionOptions(pool._replace(is_shared=False), concurrency_path=result_path)
        probe_simulator(study, tmp_path / "out", options)
        assert run_pooled_job(study, pool, result_path) == 0
        assert run_pooled_job(study, pool, result_path) == 0
    assert len((tmp_path / "starts.log").read_text()) == 2 + study.simulator.workers


def test_simulator_that_only_appends_runs_alone_once_and_its_probed_copies_are_kept(tmp_path):
    study = create_study(tmp_path, "print(os.getpid(), file=open('TMP/episodes.log', 'a'), flush=True)")
    evaluate(study, {"untuned": Constant()}, episodes=20)
    assert len(set((tmp_path / "episodes.log").read_text().split())) == 1 + study.simulator.workers


@pytest.mark.parametrize(("is_edited", "expected_start_count"), [(False, 3), (True, 4)])
def test_earlier_serial_run_is_repeated_only_after_an_edit(tmp_path, is_edited, expected_start_count):
    study = create_study(tmp_path, "print(os.getpid(), file=open('TMP/episodes.log', 'a'), flush=True)")
    first_run = run_first_copy(study)
    if is_edited:
        (tmp_path / "project/input.txt").write_text("0.75")
    with launch_simulator(study, serial_runs=[first_run]):
        assert len(set((tmp_path / "episodes.log").read_text().split())) == expected_start_count


def test_one_copy_that_computes_other_episodes_is_a_conflict(tmp_path):
    episode = "y = x + int(os.environ['TURNLINK_WORKER_INDEX'] == '1')"
    study = create_study(tmp_path, episode, is_seeded=True)
    resolve_concurrency(study, tmp_path / "result.json")
    assert "together than alone" in read_concurrency_result(study, tmp_path / "result.json").conflict


def test_cache_with_a_file_per_case_is_an_output(tmp_path):
    study = create_study(tmp_path, "os.path.exists(f'{x}.csv') or Path(f'{x}.csv').write_text('1')")
    digests = SimulatorSources(study).digests
    evaluate(study, {"untuned": Constant()}, episodes=5)
    assert SimulatorSources(study).find_changed_names(digests, is_seeded=False) == []


def test_nested_launch_does_not_deadlock(tmp_path):
    study = copy_with_single_worker(create_study(tmp_path))
    with launch_simulator(study), launch_simulator(study) as server:
        assert server.description.name == "model"
