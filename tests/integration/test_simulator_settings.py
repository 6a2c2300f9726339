"""A simulator receives its arguments and environment as typed, and the environment stays private."""

import stat
import subprocess

import pandas as pd
import pytest

from tests.support.file_trees import write_files
from tests.support.paths import ROOT
from tests.support.processes import SNAKEMAKE_COMMAND, posix_only
from turnlink.workflows.config.loader import read_study

pytestmark = pytest.mark.slow

SECRET = "0098765432100"
MODEL = """
import os, sys
from turnlink.bridge import episodes

factors = {"valve": {"choices": ["on", "off"]}, "soil": {"choices": ["sand", "clay"]}, "x": {}, "y": {}}
for episode in episodes(factors=factors, outcomes=["success"]):
    is_verbatim = sys.argv[1:] == ["3.10", "true"] and os.environ["KEY"] == os.environ["EXPECTED_KEY"]
    episode.finish(success=is_verbatim)
"""
STUDY = f"""
simulator: {{command: [python, model.py, 3.10, true], env: {{KEY: {SECRET}}}}}
adapt: []
design: design.txt
factors: {{x: 010}}
test_episodes: 2
"""


def list_public_files(directory):
    """Return the files under `directory` that other users can reach."""
    paths = [path for path in directory.iterdir() if path.stat().st_mode & stat.S_IROTH]
    return [file for path in paths for file in (list_public_files(path) if path.is_dir() else [path])]


@posix_only("the test reads permission bits")
def test_settings_arrive_verbatim_and_environment_stays_private(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPECTED_KEY", SECRET)
    write_files(tmp_path, {"model.py": MODEL, "study.yaml": STUDY, "design.txt": "valve soil\non sand\noff clay\n"})
    config = ["out=2027", "factors={y: 1}", "simulator={workers: 1}"]
    command = [*SNAKEMAKE_COMMAND, "-s", ROOT / "Snakefile", "-c2", "--configfile", "study.yaml", "--config", *config]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    episodes = pd.read_csv(tmp_path / "2027/episodes.csv")
    assert episodes["success"].all()
    assert set(episodes["valve"] + " " + episodes["soil"]) == {"on sand", "off clay"}
    assert set(episodes["x"]) == {10}

    # Snakemake backs up the outputs that a job updates. Only a killed run leaves the copies, so keep them.
    hook = "from snakemake.persistence import FileBackupMixin\nFileBackupMixin.cleanup_backup = lambda *_: None\n"
    (tmp_path / "Snakefile").write_text(f'{hook}include: "{ROOT / "Snakefile"}"\n')
    command[command.index(ROOT / "Snakefile")] = "Snakefile"
    subprocess.run(
        [*command, "seed=2", "--until", "test_cases", "--", "all"], cwd=tmp_path, capture_output=True, check=True
    )
    public_files = list_public_files(tmp_path)
    assert list((tmp_path / ".snakemake/backups").rglob("*.json"))
    assert {path.name for path in public_files if SECRET.encode() in path.read_bytes()} <= {"study.yaml"}

    saved_simulator = read_study(tmp_path / "2027/study.json").simulator
    assert saved_simulator.command[2:] == ["3.10", "true"]
    assert saved_simulator.env == {"KEY": SECRET}
