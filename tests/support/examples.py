"""Builds the example clients."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import EXAMPLES

JARS = [Path("/usr/share/java", name) for name in ("jeromq.jar", "msgpack-core.jar")]


BUILD_COMMANDS = {
    "c": shlex.split("cc -O2 -std=c99 -Wall -Wextra -Werror skirmish.c -o skirmish -lzmq -lmsgpackc -lm"),
    "java": ["javac", "-cp", ":".join(map(str, JARS)), "-d", "classes", "Skirmish.java", "Turnlink.java"],
    "javascript": ["node", "--check", "skirmish.mjs"],
}


REQUIRED_FILES = {
    "c": [Path("/usr/include/zmq.h"), Path("/usr/include/msgpack.h")],
    "java": JARS,
    "javascript": [EXAMPLES / "javascript/node_modules"],
}


def build_example(language, tmp_path_factory):
    """Copy the example for `language` to a temporary directory, build it, and return the directory.

    If a build dependency is missing, the test is skipped, except in CI on Linux.
    """
    directory = shutil.copytree(EXAMPLES / language, tmp_path_factory.mktemp("examples") / language)
    if language in BUILD_COMMANDS:
        compiler = BUILD_COMMANDS[language][0]
        missing = [str(path) for path in REQUIRED_FILES[language] if not path.exists()]
        missing += [] if shutil.which(compiler) else [compiler]
        if missing and not (os.environ.get("CI") and sys.platform == "linux"):
            pytest.skip(f"the {language} client needs {', '.join(missing)}")
        subprocess.run(BUILD_COMMANDS[language], cwd=directory, check=True)
    return directory
