"""A study reuses a result only if it can show that the result is current."""

import json
import os
import stat
import subprocess
import sys

import pandas as pd
import pytest

from tests.support.file_trees import write_files
from tests.support.processes import SNAKEMAKE_COMMAND, find_free_endpoint
from turnlink.bridge.errors import TurnlinkError
from turnlink.common.storage import write_json
from turnlink.workflows import load_study
from turnlink.workflows.execution.connection import SimulatorConnectionOptions
from turnlink.workflows.pipeline.jobs import Job
from turnlink.workflows.pipeline.plan import ExecutionPlan
from turnlink.workflows.pipeline.run_request import RunRequest
from turnlink.workflows.pipeline.simulator_probe import is_simulator_unchanged
from turnlink.workflows.provenance.libraries import get_numerical_library_versions

# No analysis of the source finds the file `level`, so only probe episodes show its edits.
MODEL = """
import os
from turnlink.bridge import episodes

os.mkdir("licence")
level = float(open(os.path.dirname(os.getcwd()) + "/LEVEL".lower()).read())
for episode in episodes(factors=["x"], outcomes=["y"]):
    with open("played.txt", "a") as log:
        print(episode.seed, file=log)
    episode.finish(y=level)
os.rmdir("licence")
"""
SNAKEFILE = """
from turnlink.workflows import SNAKEFILE

module turnlink:
    snakefile: SNAKEFILE
    config: {"study": "study.yaml", "out": "results"}

use rule * from turnlink as my_*
"""
STUDY = (
    "simulator: {command: [python, model.py]}\nadapt: []\nfactors: {x: {low: 0, high: 1}}\ntest_episodes: 3\nrepeats: 2"
)
TARGETS = [f"results/.turnlink/work/tests/untuned-{repeat}.json" for repeat in (1, 2)]


@pytest.mark.slow
def test_snakemake_runs_one_copy_and_reruns_stale_and_forced_jobs(tmp_path):
    project = tmp_path / "project"
    write_files(project, {"model.py": MODEL, "Snakefile": SNAKEFILE, "study.yaml": STUDY, "../level": "1"})

    def run_snakemake(*arguments):
        command = [*SNAKEMAKE_COMMAND, "-c2", "--retries=3", *arguments]
        result = subprocess.run(command, cwd=project, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "Error" not in result.stderr
        return result.stderr

    run_snakemake(*TARGETS)
    assert ": done" not in run_snakemake(*TARGETS)
    assert ": done" in run_snakemake(TARGETS[0], "--forcerun", "my_evaluate")
    write_files(tmp_path, {"level": "100"})
    run_snakemake(TARGETS[0])
    outcomes = pd.DataFrame(json.loads((project / TARGETS[0]).read_text())["result"]["outcomes"])
    assert set(outcomes["y"]) == {100}
    if sys.platform != "win32":
        assert {stat.S_IMODE(path.stat().st_mode) for path in project.glob(".snakemake/log/*")} == {0o600}


def test_library_upgrade_changes_the_dependencies_of_a_job(tmp_path, monkeypatch):
    study = load_study("evasion")
    job = Job("evaluate", "untuned", 1)
    digest = ExecutionPlan(study, tmp_path).hash_dependencies(job)
    monkeypatch.setitem(get_numerical_library_versions(), "numpy", "99")
    assert ExecutionPlan(study, tmp_path).hash_dependencies(job) != digest


def test_run_on_another_host_keeps_its_lock_until_its_heartbeat_stops(tmp_path):
    RunRequest.for_current_process("evasion", {}, tmp_path)._replace(host="another-host").acquire_lock()
    request = RunRequest.for_current_process("evasion", {}, tmp_path)
    with pytest.raises(TurnlinkError, match="on another-host"):
        request.acquire_lock()
    os.utime(tmp_path / ".turnlink/claim.json", (0, 0))
    request.acquire_lock()
    assert request.has_lock()


@pytest.mark.slow
def test_absent_manually_started_simulator_is_not_assumed_to_be_unchanged(tmp_path):
    write_files(tmp_path, {"study.yaml": f"simulator: {{endpoint: '{find_free_endpoint()}'}}\ndeadline: 1.5"})
    record = {"identity": "a", "by_identity": {"a": {}}}
    write_json(tmp_path / ".turnlink/work/trials.json", "results", {"result": record})
    with pytest.raises(TurnlinkError, match="no simulator connected"):
        is_simulator_unchanged(load_study(tmp_path / "study.yaml"), tmp_path, SimulatorConnectionOptions())
