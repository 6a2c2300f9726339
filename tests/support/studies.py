"""Small finished studies that tests share.

Each study runs once per session, in whichever module or worker requests it first. To reuse the results between
sessions, set TURNLINK_TEST_STUDIES to a directory.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.processes import run_turnlink

from .paths import SIMULATORS

# A learner name with spreadsheet, HTML, mathtext, format string and shell syntax, all of which must stay plain text.
HOSTILE_NAME = "=1+1 <b>é</b> $x$ {y}; touch oops"
GRID_STUDY = f"""
scenario: assault
factors:
  squads.guards.start.x: {{low: 26, high: 36, test: {{low: 26, high: 42}}}}
  move_rule: {{choices: [boltzmann, acceptance]}}
set: {{turns: 80}}
budget: 400
repeats: 2
test_episodes: 60
learners:
  adaptive: {{method: pareto-de, view: agent}}
  "{HOSTILE_NAME}": {{method: pareto-de, view: team}}
"""
SHOP_STUDY = f"""
simulator: {{command: ['{sys.executable}', shop.py]}}
objective: {{outcome: cost, direction: minimise}}
factors:
  demand: {{low: 2, high: 16}}
  rent: {{low: 0.2, high: 1}}
  sign: {{choices: [red, green]}}
budget: 300
repeats: 1
test_episodes: 200
learners: {{adaptive: strategy}}
"""
EVASION_STUDY = """
scenario: evasion
budget: 1500
repeats: 1
test_episodes: 100
learners: {adaptive: strategy, emas: emas, random: random}
"""
SWEEP_STUDY = SHOP_STUDY.partition("budget")[0] + "adapt: []\ntest_episodes: 300\n"
FRONT_STUDY = """
scenario: assault
set: {turns: 60}
tradeoff: [success, blue_alive]
constraints: [turns <= 58]
budget: 2600
rule_episodes: 200
repeats: 1
test_episodes: 200
learners: {adaptive: strategy}
"""
OPPONENT_STUDY = """
scenario: assault
set: {turns: 25}
roles: {movers: [r, tau]}
opponent: {learner: strategy, objective: red_alive, rounds: 2, replies: 1, budget: 2000}
budget: 200
repeats: 1
test_episodes: 50
learners: {adaptive: strategy}
"""
STUDIES = {
    "front": FRONT_STUDY,
    "opponent": OPPONENT_STUDY,
    "grid": GRID_STUDY,
    "evasion": EVASION_STUDY,
    "shop": SHOP_STUDY,
    "sweep": SWEEP_STUDY,
}


def run_study_once(name, tmp_path_factory, study_yaml=None):
    """Run the study `name` unless this session already has, and return its output directory.

    `study_yaml` defaults to `STUDIES[name]`, and is written to small.yaml in the parent of the output directory.
    """
    session_directory = tmp_path_factory.getbasetemp()
    session_directory = session_directory.parent if os.environ.get("PYTEST_XDIST_WORKER") else session_directory
    directory = Path(os.environ.get("TURNLINK_TEST_STUDIES", session_directory), f"étude with {{spaces}} {name}")
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(session_directory / f"{name}.lock"):
        if not (done_marker := session_directory / f"{name}.done").exists():
            (directory / "small.yaml").write_text(study_yaml or STUDIES[name], encoding="utf-8")
            shutil.copy(SIMULATORS / "shop.py", directory)
            run_turnlink("study", directory / "small.yaml", "--out", directory / "out", "--cores", 2)
            done_marker.touch()
    return directory / "out"


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A function that returns the output directory of a finished study, such as `study_directory("grid")`."""
    return lambda name, study_yaml=None: run_study_once(name, tmp_path_factory, study_yaml)
