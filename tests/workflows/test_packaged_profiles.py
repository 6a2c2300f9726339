"""Tests of the Snakemake profiles that ship with the package."""

import sys

import pytest

from tests.support.paths import ROOT
from tests.support.processes import posix_only
from turnlink.bridge import TurnlinkError
from turnlink.workflows import run_study
from turnlink.workflows.pipeline.slurm import detect_slurm_arguments


def read_profiles(directory):
    return {path.parent.name: path.read_bytes() for path in directory.glob("*/*")}


def test_repository_profiles_equal_packaged_profiles():
    """They are copies, because a clone on Windows has no symbolic links."""
    repository_profiles = read_profiles(ROOT / "profiles")
    assert "default" in repository_profiles
    assert repository_profiles == read_profiles(ROOT / "workflows/pipeline/profiles")


@posix_only("a shell script")
@pytest.mark.parametrize("exit_code", [0, 1])
def test_squeue_replaces_sacct_on_a_cluster_without_accounting(tmp_path, monkeypatch, exit_code):
    (tmp_path / "sacct").write_text(f"#!/bin/sh\nexit {exit_code}")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ("squeue" in detect_slurm_arguments()) == bool(exit_code)


def test_slurm_without_its_executor_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "snakemake_executor_plugin_slurm", None)
    with pytest.raises(TurnlinkError, match="extra `slurm`"):
        run_study("evasion", tmp_path, slurm=True)
