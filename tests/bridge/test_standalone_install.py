"""Tests of the turnlink-bridge distribution, installed by itself and together with turnlink."""

import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import turnlink.bridge.client.episode
from tests.support.paths import EXAMPLES, ROOT
from tests.support.processes import start_process
from tests.support.scenarios import are_columns_equal, make_schedule
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.bridge.conformance.checker import check_simulator
from turnlink.bridge.security import make_keys
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.workflows import evaluate, load_study

pytestmark = pytest.mark.slow

PRINT_MODULE_PATH_PROGRAM = "import turnlink.bridge.client.episode as module; print(module.__file__)"
ALL_COLUMN_TYPES_PROGRAM = """
import numpy as np
from turnlink.bridge import episodes

for episode in episodes(
    agents={"id": "number", "now": float, "small": np.float32, "controlled": bool}, world=["paid"], reward="paid",
    categories={"state": ["a", "b"]}, vectors={"lidar": 2}, masks={"gear": "fit"}, meanings={"now": "the time"},
    parameters={"gear": {"choices": [1, 2]}, "stock": {"default": 3, "low": 0, "high": 2e9, "whole": True}},
    factors={"grass": {"choices": [True, False]}}, outcomes=["score", "never"],
):
    state = dict(id=["ann", "bo"], now=1e9 + 0.25, small=np.ones(2, np.float32), controlled=[False, True], paid=1)
    state.update(state=np.array(["b", "a"]), lidar=np.eye(2), fit=[[False, True]] * 2)
    parameters = episode.decide(**state)
    episode.finish(state, score=parameters["gear"][0] + parameters["stock"][0], never=None)
"""


def run_pip(python, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", "--python", python, *arguments], check=True)


def run_python(python, program):
    return subprocess.check_output([python, "-I", "-c", program], text=True).strip()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory, ROOT / "bridge"]
    subprocess.run(command, check=True, capture_output=True)
    return next(directory.glob("turnlink_bridge-*.whl"))


def create_environment(directory, wheel):
    """Create a virtual environment with only `wheel` and its dependencies. Return its Python and site-packages."""
    venv.create(directory, symlinks=True)
    site_packages = next(directory.glob("lib/*/site-packages"))
    for name in ("numpy", "zmq", "msgpack"):
        package_directory = Path(__import__(name).__file__).parent
        for path in (package_directory, *package_directory.parent.glob(f"*{name}.libs")):
            (site_packages / path.name).symlink_to(path)
    run_pip(directory / "bin/python", "install", "--no-deps", "--no-index", wheel)
    return directory / "bin/python", site_packages


@pytest.fixture(scope="module")
def python(request, tmp_path_factory):
    """Return a Python with only the standalone bridge. CI sets TURNLINK_TEST_PYTHON to test other versions."""
    executable = os.environ.get("TURNLINK_TEST_PYTHON")
    if not executable:
        executable, _ = create_environment(tmp_path_factory.mktemp("model"), request.getfixturevalue("wheel"))
    assert "turnlink_bridge" in run_python(executable, PRINT_MODULE_PATH_PROGRAM)
    return Path(executable)


def test_standalone_client_plays_same_episodes_as_full_install(python, tmp_path):
    assert run_python(python, "from importlib.util import find_spec; print(find_spec('numba'))") == "None"
    directory = shutil.copytree(EXAMPLES / "python", tmp_path / "work")
    (directory / "model env").symlink_to(python.parents[1])
    tables = [
        evaluate(
            load_study(directory / "skirmish.study.yaml", {"simulator.command": [executable, "coupled.py"]}),
            {"a": Constant()},
            12,
        )
        for executable in ("model env/bin/python", "python")
    ]
    assert are_columns_equal(*({name: table[name] for name in ("score", "seed")} for table in tables))
    assert tables[0]["score"].any()


def test_standalone_client_plays_conformance_episodes(python):
    results = check_simulator(LaunchConfig([str(python), "coupled.py"], cwd=EXAMPLES / "python"))
    assert all(result.passed for result in results), results


def test_standalone_client_plays_with_all_column_types_over_curve(python, tmp_path):
    make_keys(tmp_path, ["lab"])
    with SimulatorServer(keys_directory=tmp_path / "learner") as server:
        environment = {"TURNLINK_ENDPOINT": server.endpoint, "TURNLINK_KEYS": str(tmp_path / "lab")}
        with start_process(python, "-W", "error", "-c", ALL_COLUMN_TYPES_PROGRAM, env=environment, cwd=tmp_path):
            outcomes = EpisodeRunner(server).run_episodes(Constant(), make_schedule(2, grass=[True, False])).outcomes
    assert outcomes["score"].tolist() == [5, 5]
    assert np.isnan(outcomes["never"]).all()


@pytest.mark.extended
def test_full_install_takes_precedence_and_shares_no_files(wheel, tmp_path):
    """Uninstalling either distribution must leave the other intact."""
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if name.startswith("turnlink/")] == ["turnlink/bridge.py"]
    python, site_packages = create_environment(tmp_path, wheel)
    editable_program = f"import site; site.addsitedir({site.getsitepackages()[0]!r}); {PRINT_MODULE_PATH_PROGRAM}"
    assert Path(run_python(python, editable_program)) == Path(turnlink.bridge.client.episode.__file__)
    full_package = shutil.copytree(ROOT / "bridge", site_packages / "turnlink/bridge")
    assert Path(run_python(python, PRINT_MODULE_PATH_PROGRAM)) == full_package / "client/episode.py"
    shutil.rmtree(full_package)
    (full_package / "__pycache__").mkdir(parents=True)  # an uninstaller may leave this behind
    assert Path(run_python(python, PRINT_MODULE_PATH_PROGRAM)) == site_packages / "turnlink_bridge/client/episode.py"


def test_both_distributions_have_same_version():
    turnlink_project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bridge_project = tomllib.loads((ROOT / "bridge/pyproject.toml").read_text())["project"]
    assert bridge_project["version"] == turnlink_project["version"]
