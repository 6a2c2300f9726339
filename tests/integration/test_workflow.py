"""The Snakemake interface of the workflow, and its guarantees on caching, invalidation and error reporting."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.support.file_trees import write_files
from tests.support.paths import ROOT
from tests.support.processes import (
    IS_WINDOWS,
    NEW_PROCESS_GROUP,
    SNAKEMAKE_COMMAND,
    TURNLINK_COMMAND,
    posix_only,
    press_ctrl_c,
    read_published_files,
    run_turnlink,
    start_process,
    wait_until,
    write_toy_study,
)
from turnlink.learner import load_policy

pytestmark = pytest.mark.slow

MODEL = """
import json, os, random
from turnlink.bridge import episodes

target = json.load(open("target.json")) + json.load(open(open("where.txt").read()[::-1]))
push = {"default": 0, "low": 0, "high": 1}
for episode in episodes(agents=["x", "y"], parameters={"push": push}, outcomes=["score"]):
    with open("played.log", "a") as log:
        print(episode.seed, file=log)
    decision = episode.decide(x=[random.Random(episode.seed).random()], y=0)["push"][0]
    episode.finish(score=-abs(float(decision) - target))
"""
FORK_HOOK = """
import os

def log_thread_count():
    with open({log_path!r}, "a") as log:
        print(len(os.listdir("/proc/self/task")), file=log)

os.register_at_fork(before=log_thread_count)
"""
CONSTANT_METHOD = """
from turnlink.learner import Constant, Signature

class A:
    def train(self, arena):
        return Constant(Signature(arena.signature.outputs))
"""
SCRIPT = {"run.bat": "@python -m model"} if IS_WINDOWS else {"run.sh": "exec python -m model"}
COMMAND = "run.bat" if IS_WINDOWS else "sh run.sh"
STUDY = f"simulator: {{command: {COMMAND}}}\n" + "budget: 100\nrepeats: 1\ntest_episodes: 5\nlearners: {}\n"


def run_snakemake(project, *arguments, check=True):
    command = [*SNAKEMAKE_COMMAND, "-s", ROOT / "Snakefile", "-c2", "--configfile", "study.yaml", *arguments]
    result = subprocess.run(command, cwd=project, capture_output=True, encoding="utf-8", errors="replace")
    if check:
        assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def take_snapshot(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and ".snakemake" not in path.parts)
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def load_fixed_push(project):
    return load_policy(project / "results/policies/fixed-1.json").values[0, 0]


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    """A finished project whose simulator also reads an external file whose path appears in no file."""
    project = tmp_path_factory.mktemp("project")
    external_file = tmp_path_factory.mktemp("external") / "offset.json"
    external_file.write_text("0")
    files = {"study.yaml": STUDY, **SCRIPT, "model.py": MODEL, "target.json": "0.2"}
    for name, text in (files | {"where.txt": str(external_file)[::-1], "notes.md": ""}).items():
        (project / name).write_text(text)
    (project / "output.txt").write_text(run_snakemake(project))
    return project


@pytest.fixture
def project(finished_project, tmp_path):
    """A copy of the project as an archive or version control would make it: no timestamps or Snakemake metadata."""
    ignored = shutil.ignore_patterns(".snakemake")
    return shutil.copytree(finished_project, tmp_path / "copy", copy_function=shutil.copy, ignore=ignored)


@pytest.mark.xdist_group("project")
class TestFinishedProject:
    def test_output_is_short_and_ends_with_the_summary(self, finished_project):
        lines = (finished_project / "output.txt").read_text().splitlines()
        assert len(lines) < 50
        assert lines[-2].startswith("This study has no learner; the best fixed setting reached")
        assert lines[-1] == f"results{os.sep}report.html"
        assert load_fixed_push(finished_project) == pytest.approx(0.2, abs=0.03)

    def test_inspection_commands_write_nothing(self, finished_project):
        before = take_snapshot(finished_project)
        outputs = {
            option: run_snakemake(finished_project, "--config", "budget=99", option, check=option != "--lint")
            for option in ("--list-rules", "--dag", "--lint", "-n")
        }
        assert "search_constants (Search for the best constant policy" in outputs["--list-rules"]
        assert 'label = "choose_fixed' in outputs["--dag"]
        assert "rule search_constants:" in outputs["-n"]
        assert "wildcards: repeat=1" in outputs["-n"]
        assert "test_cases:" not in outputs["-n"]
        assert take_snapshot(finished_project) == before

    def test_resources_are_overridden_by_rule_name(self, finished_project):
        output = run_snakemake(
            finished_project, "--config", "budget=99", "-n", "--set-resources", "search_constants:mem_mb=77"
        )
        assert output.count("mem_mb=77,") == 1

    def test_copy_is_up_to_date_despite_an_unread_edit_and_can_be_replayed(self, project, finished_project):
        (project / "notes.md").write_text("edited")
        output = run_turnlink("study", "study.yaml", cwd=project).stderr
        assert output.startswith("All results are up to date.\nThis study has no learner")
        (project / "played.log").unlink()
        run_turnlink("replay", "results", 7, cwd=project)
        assert (project / "played.log").exists()
        assert (project / "results/replays/7.html").exists()

    def test_deleted_outputs_are_restored_from_the_cache(self, project, finished_project):
        for name in ("comparison.csv", "policies/fixed-1.json"):
            (project / "results" / name).unlink()
        assert ": done" not in run_snakemake(project, "--", "results/comparison.csv")
        assert read_published_files(project / "results") == read_published_files(finished_project / "results")

    def test_data_file_edit_is_detected_by_plain_snakemake(self, project):
        (project / "target.json").write_text("0.9")
        run_snakemake(project)
        assert load_fixed_push(project) == pytest.approx(0.9, abs=0.03)

    def test_untracked_file_edit_is_detected_by_probe_episodes(self, project, finished_project):
        external_file = Path((finished_project / "where.txt").read_text()[::-1])
        try:
            external_file.write_text("0.5")
            assert "no longer reproduces its probe episodes" in run_turnlink("study", "study.yaml", cwd=project).stderr
        finally:
            external_file.write_text("0")
        assert load_fixed_push(project) == pytest.approx(0.7, abs=0.03)

    def test_conflicting_study_is_rejected_without_changing_results(self, project):
        before = read_published_files(project / "results")
        (project / "second.yaml").write_text(STUDY + "seed: 2\nbaselines: {first: results/policies/fixed-1.json}")
        result = run_turnlink("study", "second.yaml", cwd=project, expect_failure=True)
        assert "results of another study, study" in result.stderr
        shutil.copy(project / "second.yaml", project / "study.yaml")
        result = run_turnlink("study", "study.yaml", cwd=project, expect_failure=True)
        assert "would be overwritten by the study's results" in result.stderr
        assert read_published_files(project / "results") == before

    def test_saved_settings_reproduce_the_results(self, project):
        run_turnlink("study", "results/study.json", "--out", "again", cwd=project)
        assert read_published_files(project / "again").keys() == read_published_files(project / "results").keys()
        for name in ("episodes.csv", "study.json", "policies/fixed-1.json"):
            assert (project / "again" / name).read_bytes() == (project / "results" / name).read_bytes()

    def test_killed_job_is_reported_and_previous_results_are_kept(self, project):
        before = read_published_files(project / "results")
        with start_process(
            *TURNLINK_COMMAND, "study", "study.yaml", "--set", "budget=1000000", "--set=seed=2", cwd=project
        ) as study:
            wait_until(lambda: find_job_processes(study.pid, "search_constants"))[0].kill()
            lines = study.stdout.read().splitlines()
        assert study.returncode == 1, lines
        assert len(lines) < 6, lines
        assert "Error: search constants, repeat 1 was killed without an error message" in lines[-2]
        assert "out-of-memory kill" in (project / "results/.turnlink/logs/search_constants-1.log").read_text()
        after = read_published_files(project / "results")
        assert all(after[name] == content for name, content in before.items() if not name.startswith("progress/"))


def find_job_processes(parent_pid, step):
    """Return the descendants of `parent_pid` that Snakemake started for `step`, or None if one has just exited."""
    with contextlib.suppress(psutil.Error):
        return [child for child in psutil.Process(parent_pid).children(recursive=True) if step in child.cmdline()[4:6]]


def test_ctrl_c_prints_only_how_to_resume_and_play(tmp_path):
    study = write_toy_study(
        tmp_path, "slow=0.01", f"log={tmp_path}/log", extra_settings="budget: 5000\nlearners: {}\ntest_episodes: 9"
    )
    with start_process(*TURNLINK_COMMAND, "study", study, cwd=tmp_path, **NEW_PROCESS_GROUP) as process:
        wait_until(lambda: list(tmp_path.glob("results/progress/fixed-*.csv")))
        press_ctrl_c(process)
        lines = process.stdout.read().splitlines()
    assert process.returncode == 130
    lines = [line for line in lines[1:] if not re.search(r": done$|episodes, about|best-so-far", line)]
    assert lines == ["Interrupted. Run the same command to resume the study."]


@posix_only("fcntl and /dev/null")
def test_failing_method_logs_its_traceback_without_home_directory_or_file_locks(tmp_path):
    (tmp_path / "method.py").write_text("class A:\n def train(self, arena): return 1 / 0")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import errno, fcntl\ndef flock(*_): raise OSError(errno.ENOLCK, 'No locks available')\nfcntl.flock = flock"
    )
    (tmp_path / "s.yaml").write_text("scenario: evasion\nbudget: 20\nrepeats: 1\nlearners: {a: 'method.py:A'}")
    environment = {"HOME": "/dev/null", "XDG_CACHE_HOME": "", "PYTHONPATH": str(tmp_path / "site")}
    output = run_turnlink(
        "study", "s.yaml", "--cores=1", cwd=tmp_path, env=os.environ | environment, expect_failure=True
    ).stderr
    assert "Error: train a, repeat 1: the method" in output
    assert "snakemake" not in output.lower()
    assert re.search(
        r"(?s)Traceback.*method.py.*ZeroDivision", (tmp_path / "results/.turnlink/logs/train-a-1.log").read_text()
    )


@pytest.mark.skipif(sys.platform != "linux", reason="processes are forked only on Linux")
def test_jobs_and_built_in_simulators_are_forked_from_single_threaded_processes(tmp_path):
    fork_log = tmp_path / "forks.log"
    hook = FORK_HOOK.format(log_path=str(fork_log))
    study_text = "scenario: evasion\nbudget: 20\nrepeats: 1\ntest_episodes: 5\nrules: []\nlearners: {a: 'method.py:A'}"
    write_files(
        tmp_path, {"site/sitecustomize.py": hook, "study/s.yaml": study_text, "study/method.py": CONSTANT_METHOD}
    )
    run_turnlink("study", "study/s.yaml", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    job_count = len(list(tmp_path.glob("results/.turnlink/logs/*.log")))
    simulator_count = 6  # train, search_constants, choose_fixed, and evaluate for three policies
    assert fork_log.read_text().split() == ["1"] * (job_count + simulator_count)


def test_version_1_output_directory_is_replayed_and_its_files_are_cached_on_rerun(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/data/version_1/study-1.zip") as archive:
        archive.extractall(tmp_path)
    out = tmp_path / "results"
    row = pd.read_csv(tmp_path / "results/episodes.csv").iloc[7]
    before = read_published_files(out)
    run_turnlink("replay", out, 8, "--out", tmp_path / "replay.html")
    assert (tmp_path / "replay.html").stat().st_size > 1000
    assert row["policy"] == "adaptive"
    assert "jobs will run" in run_turnlink("study", out / "study.json", "--out", tmp_path / "new", "--dry-run").stdout
    resumed = run_turnlink(
        "train", "old.yaml", "--learner=fixed", "--out=fixed.json", cwd=tmp_path, allow_simulator_loss=True
    )
    assert re.search(r"contains \d\d episodes from turnlink 0.1 without a policy", resumed.stderr)
    assert read_published_files(out) == before
    assert "so all jobs will run again" in run_turnlink("study", "old.yaml", cwd=tmp_path).stderr
    blobs = {path.read_bytes() for path in out.glob(".turnlink/kept/*")}
    assert blobs >= set(before.values())
    assert json.loads((out / "study.json").read_text())["settings"]["learning"] == ["movers"]


def test_user_rule_consumes_published_files_and_unrelated_target_runs_no_study(tmp_path):
    page = (ROOT / "docs/workflow.md").read_text()
    (tmp_path / "Snakefile").write_text(
        re.search(r"```snakemake\n(.*?)```", page, re.S)[1] + "\nrule other:\n    output: touch('other')\n"
    )
    study_text = (
        "scenario: evasion\nbudget: 100\nrepeats: 1\ntest_episodes: 9\nlearners: {adaptive: {method: pareto-de}}"
    )
    (tmp_path / "my.study.yaml").write_text(study_text)
    subprocess.run([*SNAKEMAKE_COMMAND, "-c2", "other"], cwd=tmp_path, check=True, capture_output=True)
    assert not (tmp_path / "results").exists()
    for _ in range(2):
        targets = ["exported/adaptive-1.c", "results/my/notes/adaptive-1-front.csv"]
        result = subprocess.run([*SNAKEMAKE_COMMAND, "-c2", *targets], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    assert "turnlink_policy" in (tmp_path / "exported/adaptive-1.c").read_text()
    assert not (tmp_path / "results/my/report.html").exists()
    assert ": done" not in result.stderr
