"""Tests of Windows-specific behavior: drive letters, code pages, and files that are locked while open."""

import shutil
import threading
from contextlib import nullcontext

import psutil
import pytest

from tests.support.paths import EXAMPLES
from tests.support.processes import (
    TURNLINK_COMMAND,
    filter_live_processes,
    find_free_endpoint,
    read_published_files,
    run_turnlink,
    start_process,
    wait_until,
    windows_only,
    write_toy_study,
)
from turnlink.bridge import SimulatorServer, TurnlinkError
from turnlink.common.storage import to_relative_path, write_text

pytestmark = windows_only("other tests cover the equivalent behavior on POSIX")

STUDY_TEMPLATE = r"""
simulator:
  command: '"my model\run it.bat" --pipe'
  pipe: true
  workers: 2
budget: 100
repeats: 1
test_episodes: 10
learners:
  élève: {method: strategy}
  模型: {method: 'DIRECTORY\climber.py:Climber'}
"""


def test_write_retries_locked_file_and_names_it_on_timeout(tmp_path):
    write_text(path := tmp_path / "comparison.csv", "old")
    with path.open() as reader:
        with pytest.raises(TurnlinkError, match=r"comparison\.csv cannot be written: the file is locked"):
            write_text(path, "new")
        assert path.read_text() == "old"
        assert list(tmp_path.iterdir()) == [path]
        threading.Timer(0.3, reader.close).start()
        write_text(path, "new")
    assert path.read_text() == "new"


def test_path_on_another_drive_stays_absolute():
    assert to_relative_path(r"D:\a\b", r"C:\a") == "D:/a/b"
    assert to_relative_path(r"C:\a\b\c", r"C:\a") == "b/c"


def test_ipc_endpoint_is_rejected_with_tcp_hint():
    with pytest.raises(TurnlinkError, match="use tcp:"):
        SimulatorServer("ipc://socket")


def test_output_can_be_nul_device():
    run_turnlink("simulate", "evasion", "--episodes", 2, "--out", "NUL")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Run a study of a pipe simulator that a batch file starts, and return the project directory."""
    directory = tmp_path_factory.mktemp("project") / "Zoë's 模型 & co"
    shutil.copytree(EXAMPLES / "python", directory / "my model")
    (directory / "my model/run it.bat").write_text('@echo off\ncd /d "%~dp0"\npython bare.py %*\n')
    (directory / "my study.yaml").write_text(
        STUDY_TEMPLATE.replace("DIRECTORY", str(EXAMPLES / "learner")), encoding="utf-8"
    )
    assert "élève" in run_turnlink("study", "my study.yaml", "--out", r"mes résultats\1", cwd=directory).stderr
    return directory


@pytest.mark.xdist_group("windows")
class TestFinishedStudy:
    OUTPUT_DIRECTORY = r"mes résultats\1"
    POLICY_PATH = r"mes résultats\1\policies\fixed-1.json"

    def test_unrelated_document_does_not_invalidate_results(self, project):
        (project / "notes.docx").write_text("mine")
        assert (
            "All results are up to date"
            in run_turnlink("study", "my study.yaml", "--out", self.OUTPUT_DIRECTORY, cwd=project).stderr
        )

    def test_simulator_edit_invalidates_results(self, project):
        model = project / "my model/skirmish.py"
        original_content = model.read_bytes()
        model.write_bytes(original_content + b"# edited\n")
        output = run_turnlink("study", "my study.yaml", "--out", self.OUTPUT_DIRECTORY, "--dry-run", cwd=project).stdout
        model.write_bytes(original_content)
        assert "jobs will run up to" in output

    def test_results_use_lf_and_forward_slashes(self, project):
        files = read_published_files(project / self.OUTPUT_DIRECTORY)
        assert not [name for name, content in files.items() if b"\r\n" in content]
        assert b"climber.py:Climber" in files["study.json"]
        assert b"learner\\" not in files["study.json"]

    @pytest.mark.parametrize(
        ("arguments", "output_path"),
        [
            (["init", r"new\début"], r"new\début\study.yaml"),
            (["replay", OUTPUT_DIRECTORY, 1, "--out", r"new\1.html"], r"new\1.html"),
            (["export", POLICY_PATH, "--out", r"new\p.c"], r"new\p.c"),
            (["evaluate", "my study.yaml", POLICY_PATH, "--episodes", 3, "--out", r"new\e.csv"], r"new\e.csv"),
            (["train", "my study.yaml", "--learner", "élève", "--out", r"new\t.json"], r"new\t.json"),
            (["simulate", "evasion", "--episodes", 2, "--record", r"new\r.npz"], r"new\r.npz"),
            (["show", POLICY_PATH], None),
            (["check", "--pipe", "--", r"my model\run it.bat", "--pipe"], None),
            (["check-method", f"{EXAMPLES}\\learner\\climber.py:Climber"], None),
        ],
        ids=lambda value: value[0] if isinstance(value, list) else "",
    )
    def test_command_accepts_windows_paths(self, project, arguments, output_path):
        output = run_turnlink(*arguments, cwd=project).stdout
        if output_path:
            assert (project / output_path).stat().st_size > 0
        else:
            assert output


@pytest.mark.parametrize("is_manually_started", [False, True])
def test_killed_study_leaves_no_processes_and_resumes_identically(tmp_path, is_manually_started):
    settings = "budget: 150\nrepeats: 1\ntest_episodes: 9\nlearners: {}"
    endpoint = find_free_endpoint()
    study = write_toy_study(tmp_path, "slow=0.005", extra_settings=settings)
    if is_manually_started:
        run_turnlink("keys", tmp_path / "keys")
        study.write_text(f"simulator: {{endpoint: '{endpoint}', keys: keys/learner}}\n{settings}")

    def start_simulator():
        if not is_manually_started:
            return nullcontext()
        environment = {"TURNLINK_ENDPOINT": endpoint, "TURNLINK_KEYS": str(tmp_path / "keys/simulator")}
        return start_process(*TURNLINK_COMMAND, "simulator", "evasion", "--batch=1", env=environment)

    with (
        start_simulator(),
        start_process(*TURNLINK_COMMAND, "study", study, "--out", "resumed", cwd=tmp_path) as process,
    ):
        wait_until(lambda: list(tmp_path.glob("resumed/.turnlink/checkpoints/*")), 600)
        descendants = psutil.Process(process.pid).children(recursive=True)
    wait_until(lambda: not filter_live_processes(descendants), 60)
    assert len(descendants) >= 2
    assert not (tmp_path / "resumed/report.html").exists()
    for output_directory in ("resumed", "uninterrupted"):
        with start_simulator():
            run_turnlink("study", study, "--out", output_directory, cwd=tmp_path)
    assert read_published_files(tmp_path / "resumed") == read_published_files(tmp_path / "uninterrupted")
