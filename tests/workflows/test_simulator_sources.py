"""Which files count as the sources of an external simulator, and how its outputs are told from edits."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.file_trees import write_files
from tests.support.processes import posix_only
from turnlink.workflows import load_study
from turnlink.workflows.execution import stable_sources
from turnlink.workflows.execution.stable_sources import run_with_stable_sources
from turnlink.workflows.provenance import file_digests
from turnlink.workflows.provenance.simulator_files import SimulatorFiles
from turnlink.workflows.provenance.simulator_outputs import OutputSession, SimulatorSources

STUDY = "simulator: {command: [python, model.py]}\n"


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(stable_sources, "_IDLE_SECONDS", 0)


def create_study(tmp_path, files, study_text=STUDY):
    write_files(tmp_path / "project", {"study.yaml": study_text, "model.py": "pass"} | files)
    return load_study(tmp_path / "project/study.yaml")


def find_changes(study, edits, is_seeded=False):
    digests = SimulatorSources(study).digests
    write_files(study.folder, edits)
    return SimulatorSources(study).find_changed_names(digests, is_seeded)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("pass", "level.bin"),
        ("pass", ".hidden/level"),
        ("pass", "package/module.py"),
        ("import helper", "helper.py"),
        ("import importlib; importlib.import_module(name)", "helper.py"),
        ("open('notes.md')", "notes.md"),
        ("open(f'{city}.log')", "paris.log"),
        ("open('../level.txt')", "../level.txt"),
        ("os.path.join('..', 'data', name)", "../data/a"),
        ("Path(__file__).parent.parent / 'level.txt'", "../level.txt"),
        ("open(f'{root}/level.txt')", "../level.txt"),
        ("sys.path.append('../library')", "../library/module.py"),
    ],
)
def test_edit_is_a_change(tmp_path, model, name):
    study = create_study(tmp_path, {"model.py": model, name: "1"})
    assert find_changes(study, {name: "2"}, is_seeded=True) == [name]


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("model", ["pass", "open('link')", "open('/proc/meminfo')", "open('~/.cache')"])
@pytest.mark.parametrize("link_target", ["/", "/proc/self", "~"])
def test_system_and_home_directories_are_not_sources(tmp_path, monkeypatch, model, link_target):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_files(tmp_path / "home", {"notes": "1", ".cache/application/data": "1"})
    study = create_study(tmp_path, {"model.py": model})
    (study.folder / "link").symlink_to(Path(link_target).expanduser())
    assert list(SimulatorFiles(study).statuses) == ["model.py"]


@posix_only("an absolute path without a drive")
def test_end_of_a_formatted_string_is_not_an_absolute_path(tmp_path):
    unrelated_path = tmp_path / "a/b/unrelated"
    study = create_study(tmp_path, {"model.py": f"open(f'{{root}}{unrelated_path}')", str(unrelated_path): "1"})
    assert list(SimulatorFiles(study).statuses) == ["model.py"]


def test_path_in_a_configuration_file_or_an_inherited_variable_is_followed(tmp_path, monkeypatch):
    first_path, second_path = (tmp_path / "a/first").as_posix(), (tmp_path / "b/second").as_posix()
    monkeypatch.setenv("LEVEL_FILE", second_path)
    model = "open('model.ini'), os.environ['LEVEL_FILE']"
    study = create_study(tmp_path, {"model.py": model, "model.ini": f"x={first_path}", first_path: "", second_path: ""})
    assert find_changes(study, {first_path: "1", second_path: "1"}) == [first_path, second_path]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.md", "text"),
        ("analysis.py", "text"),
        ("study.yaml", STUDY + "seed: 2"),
        ("other.yaml", STUDY),
        ("console.txt", "All results are up to date."),
        (".git/index", "text"),
        ("results/.turnlink/work", "text"),
    ],
)
def test_edit_is_no_change(tmp_path, name, content):
    study = create_study(tmp_path, {"model.py": '"""See notes.md and study.yaml."""'})
    assert find_changes(study, {name: content}) == []


@pytest.mark.parametrize(
    ("model", "is_seeded", "expected"),
    [("pass", False, ["new.csv"]), ("pass", True, []), ("glob('*.csv')", True, ["new.csv"])],
)
def test_new_file_is_a_change_unless_source_code_and_probe_episodes_rule_it_out(tmp_path, model, is_seeded, expected):
    assert find_changes(create_study(tmp_path, {"model.py": model}), {"new.csv": "1"}, is_seeded) == expected


def test_existing_file_that_becomes_a_baseline_is_no_change(tmp_path):
    digests = SimulatorSources(create_study(tmp_path, {"mine.txt": "ALWAYS p = 0"})).digests
    study = create_study(tmp_path, {}, STUDY + "baselines: {mine: mine.txt}")
    assert SimulatorSources(study).find_changed_names(digests, False) == []


@posix_only("symbolic links")
def test_symbolic_links_are_followed_without_looping(tmp_path):
    study = create_study(tmp_path, {"../a/level": "1", "../b/level": "1"})
    (study.folder / "file").symlink_to(tmp_path / "a/level")
    (study.folder / "directory").symlink_to(tmp_path / "b")
    (study.folder / "loop").symlink_to(study.folder)
    assert find_changes(study, {"../a/level": "2", "../b/level": "2"}) == ["directory/level", "file"]


@pytest.mark.slow
@posix_only("ctime")
def test_large_tree_is_read_once_and_an_edit_that_keeps_size_and_mtime_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "_MIN_CACHED_AGE_NS", 0)
    study = create_study(tmp_path, {f"data/{index}/level": "1" for index in range(2100)})
    digests = SimulatorSources(study).digests
    path = study.folder / "data/999/level"
    status = path.stat()
    path.write_text("2")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    hashed_paths = []
    hash_file = file_digests.hash_file
    monkeypatch.setattr(file_digests, "hash_file", lambda path: hashed_paths.append(path) or hash_file(path))
    assert SimulatorSources(study).find_changed_names(digests, False) == ["data/999/level"]
    assert hashed_paths == [path]


def test_upgrade_of_an_indirect_requirement_is_a_change(tmp_path):
    files = {
        "model.py": "import solver",
        "../site/py_solver-1.dist-info/RECORD": "solver/__init__.py,,",
        "../site/py_solver-1.dist-info/METADATA": "Requires-Dist: core>=1",
        "../site/core-1.dist-info/METADATA": "",
    }
    study = create_study(tmp_path, files, "simulator: {command: [python, model.py], env: {PYTHONPATH: ../site}}")
    digests = SimulatorSources(study).digests
    (tmp_path / "site/core-1.dist-info").rename(tmp_path / "site/core-2.dist-info")
    assert "the library core" in SimulatorSources(study).find_changed_names(digests, True)


class TestOutputs:
    @pytest.fixture
    def study(self, tmp_path, monkeypatch):
        monkeypatch.setattr(stable_sources, "run_probe_episode", lambda study, episode_index: None)
        return create_study(tmp_path, {"state.db": "0", "level.txt": "1"})

    @staticmethod
    def write_outputs(study):
        token = os.urandom(5).hex()
        write_files(study.folder, {"state.db": token, f"runs/x{token}/out.csv": token, "trace.log": token})

    def test_outputs_are_no_change_even_in_a_copy(self, study, tmp_path):
        digests = SimulatorSources(study).digests
        run_with_stable_sources(study, lambda: self.write_outputs(study))
        copy = shutil.copytree(study.folder, tmp_path / "copy")
        assert SimulatorSources(load_study(copy / "study.yaml")).digests == digests

    def test_known_outputs_cause_no_second_attempt(self, study):
        run_with_stable_sources(study, lambda: self.write_outputs(study))
        attempts = []
        run_with_stable_sources(study, lambda: attempts.append(self.write_outputs(study)))
        assert len(attempts) == 1

    def test_edit_of_a_file_that_the_simulator_also_writes_is_a_change(self, study):
        run_with_stable_sources(study, lambda: self.write_outputs(study))
        assert find_changes(study, {"state.db": "edited"}) == ["state.db"]

    def test_truncating_a_log_is_no_change(self, study):
        run_with_stable_sources(study, lambda: write_files(study.folder, {"history.txt": os.urandom(5).hex()}))
        write_files(study.folder, {"model.py": "open('history.txt')"})
        assert find_changes(study, {"history.txt": ""}) == []

    def test_outputs_of_a_killed_run_are_no_change(self, study):
        digests = SimulatorSources(study).digests
        run_with_stable_sources(study, lambda: self.write_outputs(study))
        OutputSession(study)
        self.write_outputs(study)
        write_files(study.folder, {"level.txt": "2"})
        with closing(OutputSession(study)):
            assert SimulatorSources(study).find_changed_names(digests, False) == ["level.txt"]

    @pytest.mark.parametrize("edits", [["2"], ["2", "3"], ["1"]], ids=["once", "twice", "reverted"])
    def test_episodes_run_again_after_an_edit(self, study, edits):
        pending_edits = list(edits)

        def run_episodes():
            if pending_edits:
                (study.folder / "level.txt").unlink()
                (study.folder / "level.txt").write_text(pending_edits.pop(0))
                os.utime(study.folder / "level.txt", (len(pending_edits), len(pending_edits)))
                return "mixed"
            return (study.folder / "level.txt").read_text()

        assert run_with_stable_sources(study, run_episodes) == edits[-1]
        assert find_changes(study, {"level.txt": "9"}) == ["level.txt"]
