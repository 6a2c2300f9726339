"""Packaging: the wheel's contents, and running turnlink outside its checkout."""

import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv

import pandas as pd
import pytest

from tests.support.paths import ROOT

SHIPPED_DIRECTORIES = (
    "bridge",
    "common",
    "compiled",
    "examples/fmu",
    "examples/python",
    "examples/javascript",
    "learner",
    "rules",
    "simulator",
    "workflows",
)
NOT_SHIPPED = {"alone", ".ruff_cache", "pyproject.toml", "node_modules", "package-lock.json", ".gitignore"}


def test_pyproject_lists_every_package():
    setuptools_config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    for name, directory in setuptools_config["package-dir"].items():
        for file in (ROOT / directory).rglob("__init__.py"):
            assert ".".join([name, *file.parent.relative_to(ROOT / directory).parts]) in setuptools_config["packages"]


@pytest.mark.slow
def test_installed_wheel_runs_study_without_importing_user_modules(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "results", "*.egg-info", "node_modules")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    venv.create(tmp_path / "env")
    pip_command = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    wheels = source.glob("dist/*.whl")
    subprocess.run([*pip_command, "install", "--no-deps", "--no-index", *wheels], check=True, capture_output=True)
    # This exposes the dependencies but not the editable checkout, because .pth files are not processed recursively.
    site_packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    shutil.rmtree(source)
    (tmp_path / "simulator.py").write_text("raise SystemExit('the wrong module')")
    overrides = ["budget=60", "repeats=1", "test_episodes=10", "rules=[]", "learners={adaptive: }"]
    command = [tmp_path / "env/bin/turnlink", "study", "evasion", "--out", "out"]
    command += [f"--set={override}" for override in overrides]
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(pd.read_csv(tmp_path / "out/episodes.csv")) == 30
    assert list(site_packages.glob("turnlink/**/*.nbi"))
    for package in SHIPPED_DIRECTORIES:
        files = (path for path in (ROOT / package).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        names = (path.relative_to(ROOT) for path in files if not NOT_SHIPPED & {*path.relative_to(ROOT).parts})
        assert not [name for name in names if not (site_packages / "turnlink" / name).exists()]
