"""Tests of the text encodings that a pipe simulator may use."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import windows_only
from turnlink.bridge import LaunchConfig, SimulatorServer

SIMULATOR_NAME = "modèle"

# Only `locale.getencoding` is replaced, as `locale.getpreferredencoding` ignores the locale in UTF-8 mode.
CP1252_LEARNER_PROGRAM = """
import locale, sys
locale.getencoding = lambda: "cp1252"
from turnlink.bridge import LaunchConfig, SimulatorServer
with SimulatorServer(launch_config=LaunchConfig(sys.argv[1:], use_pipe=True), deadline=60) as server:
    print(ascii(server.description.name))
"""


def build_simulator_command(encoding):
    """Return a command that writes a hello message in `encoding`, terminated by CR LF as in .NET."""
    parameters = {"p": {"default": 0, "low": 0, "high": 1}}
    description = {"name": SIMULATOR_NAME, "agents": ["x"], "parameters": parameters, "outcomes": ["score"]}
    hello = json.dumps({"type": "hello", "version": 1, "description": description}, ensure_ascii=False) + "\r\n"
    program = f"import sys; sys.stdout.buffer.write({hello.encode(encoding)}); sys.stdout.flush(); input()"
    return [sys.executable, "-c", program]


@pytest.mark.parametrize("encoding", ["utf-8-sig", pytest.param("cp1252", marks=windows_only("ANSI code page"))])
def test_hello_with_byte_order_mark_or_code_page_is_decoded(encoding):
    launch_config = LaunchConfig(build_simulator_command(encoding), use_pipe=True)
    with SimulatorServer(launch_config=launch_config, deadline=60) as server:
        assert server.description.name == SIMULATOR_NAME


def test_locale_encoding_is_fallback_even_in_utf8_mode():
    command = [sys.executable, "-X", "utf8", "-c", CP1252_LEARNER_PROGRAM, *build_simulator_command("cp1252")]
    assert subprocess.check_output(command, text=True).strip() == ascii(SIMULATOR_NAME)
