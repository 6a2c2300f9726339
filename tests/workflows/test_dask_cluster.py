"""Tests of running episodes on a real Dask cluster, whose worker is a thread pool in the test process."""

import json
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from distributed import LocalCluster

from tests.support.dask_clusters import DaskCluster, read_events, write_gated_study
from tests.support.processes import TOY_COMMAND, find_free_endpoint, wait_until
from turnlink.bridge import TurnlinkError
from turnlink.learner.policies.open_loop import RandomPolicy
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.learner.training.arena import build_signature
from turnlink.learner.trajectories import recorder
from turnlink.workflows import load_study, train
from turnlink.workflows.config.factories import load_referenced_policy
from turnlink.workflows.execution.connection import SimulatorConnectionOptions, open_episode_runner
from turnlink.workflows.execution.dask_cluster import runner as cluster_runner
from turnlink.workflows.execution.dask_cluster.connection import ClusterOptions
from turnlink.workflows.execution.sizing import build_probe_schedule
from turnlink.workflows.provenance.user_code import UserCodeTracker

THREAD_COUNT = 3

CONTROLLER_SOURCE = """
from pathlib import Path

def control(signal, factor=0.2):
    return factor * signal + float(Path(__file__).with_name("off" + "set").read_text())
"""

METHOD_SOURCE = """
from turnlink.learner import Constant, SteppedEpisode

class HalvedConstant(Constant):
    def compute_decisions(self, policy_input):
        decision = super().compute_decisions(policy_input)
        return decision._replace(outputs=decision.outputs / 2)

class HalvingMethod:
    def train(self, arena):
        values = arena.rng.random((8, 1))
        scores = arena.play(HalvedConstant(arena.signature, values), arena.draw(8), range(8)).score
        return Constant(arena.signature, values[scores.argmax()] * abs(scores.mean()) / 4)

class SteppingMethod:
    def train(self, arena):
        with SteppedEpisode(arena) as episode:
            signal = episode.observations.mean()
            while not episode.is_ended:
                episode.step([[0.5]])
        score = arena.play(Constant(arena.signature), 4).score.mean()
        return Constant(arena.signature, arena.rng.random((1, 1)) * abs(signal * score) / 4)
"""


@pytest.fixture(scope="module")
def scheduler_address(tmp_path_factory):
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    directory = tmp_path_factory.mktemp("dask")
    with LocalCluster(
        n_workers=1, threads_per_worker=THREAD_COUNT, processes=False, local_directory=directory, **options
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(autouse=True)
def use_smallest_chunks(monkeypatch):
    monkeypatch.setattr(cluster_runner, "_MIN_TASK_SECONDS", 0)


@contextmanager
def open_runner(study, scheduler_address):
    options = SimulatorConnectionOptions(
        cluster=scheduler_address and ClusterOptions(scheduler_address, str(id(study)))
    )
    with open_episode_runner(study, "", 0, None, options) as runner:
        description = runner.description
        yield runner, RandomPolicy(build_signature(description, tuple(description.parameters), "features"))


def assert_same_policy_as_local_run(study, scheduler_address):
    policies = (train(study, scheduler=address) for address in (scheduler_address, None))
    cluster_json, local_json = (json.dumps(serialize_policy(policy)) for policy in policies)
    assert cluster_json == local_json


def load_toy_study(directory, *faults, **settings):
    path = directory / "project/toy.yaml"
    path.parent.mkdir()
    path.write_text(json.dumps({"simulator": {"command": [*TOY_COMMAND, *faults]}, **settings}))
    return load_study(path)


@pytest.mark.slow
def test_training_matches_local_run_and_starts_one_copy_per_thread(tmp_path, scheduler_address):
    study = load_study(
        write_gated_study(tmp_path, "budget: 60\nlearners: {adaptive: strategy}", HISTORY_FILE="history.log")
    )
    cluster_policy = train(study, scheduler=scheduler_address)
    starts = read_events(tmp_path, "starts")
    assert sorted(start.worker_index for start in starts) == list(range(2 + THREAD_COUNT))  # two are local probes
    assert sum(episode.worker_index < 2 for episode in read_events(tmp_path, "episodes")) == 2
    assert serialize_policy(cluster_policy) == serialize_policy(train(study))
    wait_until(lambda: not any(psutil.pid_exists(start.pid) for start in starts))


@pytest.mark.slow
def test_subsampled_recording_matches_local_run(scheduler_address, monkeypatch):
    study = load_study("assault", {"coupling": "in-process"})
    row_counts, results = [], []
    for address, max_bytes in ((None, 1 << 30), (None, 1), (scheduler_address, 1)):
        monkeypatch.setattr(recorder, "MAX_DECISION_BYTES", max_bytes)
        with open_runner(study, address) as (runner, policy):
            result = runner.run_episodes(policy, build_probe_schedule(study, runner.description, 7), "decisions")
        row_counts.append(result.turns.row_count)
        results.append({name: array.tobytes() for name, array in (result.outcomes | result.turns.to_arrays()).items()})
    assert row_counts[1] < row_counts[0]
    assert results[2] == results[1]


@pytest.mark.parametrize(
    ("address", "expected_message"),
    [
        ("tcp://0.0.0.0:8786", "listens beyond loopback without authentication"),
        ("inproc://127.0.0.1/1/1", "invalid Dask scheduler address"),
        ("", "invalid Dask scheduler address"),
        ("tls://127.0.0.1:1", "distributed.comm.tls.ca-file"),
    ],
)
def test_unusable_address_is_rejected_before_connecting(address, expected_message):
    with pytest.raises(TurnlinkError, match=expected_message):
        train(load_study("assault"), scheduler=address)


def test_manually_started_simulator_is_rejected(tmp_path, scheduler_address):
    (tmp_path / "study.yaml").write_text(f"simulator: {{endpoint: '{find_free_endpoint()}'}}")
    with pytest.raises(TurnlinkError, match="cannot use a manually started simulator"):
        train(load_study(tmp_path / "study.yaml"), scheduler=scheduler_address)
    with pytest.raises(TurnlinkError, match="`scheduler` and `bind` cannot be combined"):
        train(load_study("assault"), scheduler=scheduler_address, bind=find_free_endpoint())


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(TurnlinkError, match="install turnlink's extra `dask`"):
        train(load_study("assault"), scheduler="tcp://127.0.0.1:1")


@pytest.mark.slow
@pytest.mark.extended
def test_submissions_run_at_once(tmp_path, scheduler_address):
    gate_path = tmp_path / "project-events/gate"
    study = load_study(write_gated_study(tmp_path, "", UNGATED_EPISODE_COUNT="1"))
    with open_runner(study, scheduler_address) as (runner, policy):
        gate_path.touch()
        schedule = build_probe_schedule(study, runner.description, THREAD_COUNT)
        rollouts = [runner.submit_episodes(policy, schedule.select_rows([row])) for row in range(THREAD_COUNT)]
        wait_until(lambda: len(read_events(tmp_path, "blocked")) == THREAD_COUNT)
        gate_path.unlink()
        scores = [rollout.wait_for_result().outcomes["score"][0] for rollout in reversed(rollouts)]
        assert scores[::-1] == runner.run_episodes(policy, schedule).outcomes["score"].tolist()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    "overrides",
    [
        {"learners": {"adaptive": method}, "budget": 150}
        for method in ("cycle", "emas", "hmm", "mlp", "pareto-de", "q-learning", "specialists", "tree")
    ]
    + [{"learners": {"adaptive": "strategy"}, "budget": 9000, "decide_every": 3}]
    + [{"learners": {"adaptive": "random"}, "budget": 60, "opponent": {"learning": ["guards"], "learner": "strategy"}}],
    ids=lambda overrides: overrides["learners"]["adaptive"],
)
def test_method_matches_local_run_on_built_in_simulator(overrides, scheduler_address):
    assert_same_policy_as_local_run(load_study("assault", overrides | {"coupling": "in-process"}), scheduler_address)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    "learner",
    [
        "{method: tune, policy: 'control.py:control', bounds: {factor: [0, 1]}}",
        "method.py:HalvingMethod",
        "method.py:SteppingMethod",
    ],
)
def test_user_code_matches_local_run(learner, tmp_path, scheduler_address):
    path = write_gated_study(tmp_path, f"budget: 30\nlearners:\n  adaptive: {learner}")
    for name, text in {"control.py": CONTROLLER_SOURCE, "method.py": METHOD_SOURCE, "offset": "0.1"}.items():
        (path.parent / name).write_text(text)
    assert_same_policy_as_local_run(load_study(path), scheduler_address)


@pytest.mark.slow
@pytest.mark.extended
def test_overlapped_actor_critic_matches_local_run(tmp_path, scheduler_address):
    path = write_gated_study(tmp_path, "budget: 40\nparallel_episodes: 8\nlearners: {adaptive: actor-critic}")
    assert_same_policy_as_local_run(load_study(path), scheduler_address)


@pytest.mark.slow
@pytest.mark.extended
def test_file_that_a_controller_reads_on_a_worker_is_tracked(tmp_path):
    path = write_gated_study(tmp_path, "baselines: {mine: 'control.py:control'}")
    (path.parent / "control.py").write_text(CONTROLLER_SOURCE)
    (path.parent / "offset").write_text("0.1")
    study = load_study(path)
    with DaskCluster(tmp_path) as cluster, UserCodeTracker(study) as tracker:
        cluster.start_worker(1)
        options = SimulatorConnectionOptions(cluster=ClusterOptions(cluster.address, "run"))
        with open_episode_runner(study, "", 0, None, options, tracker) as runner:
            policy = load_referenced_policy(study.baselines["mine"], study, runner.description)
            assert "offset" not in tracker.get_digests()
            runner.run_episodes(policy, build_probe_schedule(study, runner.description, 1))
    assert "offset" in tracker.get_digests()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.faulty
def test_crashed_episodes_are_retried_and_reported(tmp_path, scheduler_address, caplog):
    study = load_toy_study(tmp_path, "fails-at-max-level", on_failure={"score": -9, "success": 0})
    with open_runner(study, scheduler_address) as (runner, policy):
        schedule = build_probe_schedule(study, runner.description, 3)._replace(factors={"level": np.array([0, 1, 0.5])})
        scores = runner.run_episodes(policy, schedule).outcomes["score"]
        assert (scores == -9).tolist() == [False, True, False]
        assert runner.failure_handler.failed_count == 1
        assert "on the Dask worker" in caplog.text
        runner.failure_handler.fallback_outcomes = None
        with pytest.raises(TurnlinkError, match=r"(?s)on the Dask worker.*injected failure at level 1"):
            runner.run_episodes(policy, schedule)


@pytest.mark.slow
@pytest.mark.extended
def test_copies_that_overwrite_one_file_are_rejected(tmp_path, scheduler_address):
    study = load_study(write_gated_study(tmp_path, "budget: 30", STATE_FILE="state.txt"))
    with pytest.raises(TurnlinkError, match=r"cannot run at once on a cluster, because they overwrite state\.txt"):
        train(study, scheduler=scheduler_address)
