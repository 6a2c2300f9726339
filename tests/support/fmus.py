"""Builds the FMUs that the tests run."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.paths import ROOT
from turnlink.workflows import init


def build_tank_fmu(directory):
    """Build an FMI 3 FMU with PythonFMU3, and return its path."""
    source = ROOT / "tests/support/simulators/tank_fmu.py"
    subprocess.run([sys.executable, "-m", "pythonfmu3", "build", "-f", source, "-d", directory], check=True)
    return directory / "Tank.fmu"


def build_room_fmu(directory):
    """Write the example to `directory`, build its FMI 2 FMU with OpenModelica, and return the FMU's path.

    Without OpenModelica, the test is skipped, except in CI on Linux.
    """
    if not shutil.which("omc") and not (os.environ.get("CI") and sys.platform == "linux"):
        pytest.skip("the example FMU needs OpenModelica's omc")
    init(directory, "fmu")
    compiler = directory / "unoptimized-cc"  # optimization would double the build time
    compiler.write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    (directory / "test.mos").write_text(f'setCompiler("{compiler.name}"); runScript("build.mos");')
    environment = os.environ | {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["omc", "test.mos"], cwd=directory, env=environment, text=True)
    assert (directory / "Room.fmu").exists(), output
    return directory / "Room.fmu"


def copy_fmu(source, target, replacements):
    """Copy the FMU `source` to `target` with `replacements` in its model description, and return `target`."""
    with zipfile.ZipFile(source) as source_archive, zipfile.ZipFile(target, "w") as target_archive:
        for name in source_archive.namelist():
            content = source_archive.read(name)
            for old_text, new_text in replacements.items() if name == "modelDescription.xml" else ():
                assert old_text.encode() in content
                content = content.replace(old_text.encode(), new_text.encode())
            target_archive.writestr(name, content)
    return target
