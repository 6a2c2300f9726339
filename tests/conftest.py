"""Process-wide test configuration, and the fixtures that all tests share."""

import ctypes
import logging
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from turnlink.common.process import limit_blas_threads

pytest_plugins = ["tests.support.browser", "tests.support.studies"]

limit_blas_threads()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
if sys.platform == "win32":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a Windows process may also inherit ignoring Ctrl-C
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fail_on_simulator_loss(request):
    """Fail if the server logs a warning, unless the test is marked `faulty`.

    The server recovers from a lost simulator with identical results, so the warning is the only evidence of the loss.
    """
    warnings = []
    handler = logging.Handler(logging.WARNING)
    logger = logging.getLogger("turnlink.bridge.server.simulator_server")
    handler.emit = lambda record: warnings.append(record.getMessage())
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    if not request.node.get_closest_marker("faulty"):
        assert not warnings


@pytest.fixture(scope="session", params=["c", "java", "javascript", "python"])
def client(request, tmp_path_factory):
    """Build the example client in each language, and return its study."""
    from tests.support.examples import build_example
    from turnlink.workflows import load_study

    return load_study(build_example(request.param, tmp_path_factory) / "skirmish.study.yaml", {"budget": 300})
