"""The process that runs a study's pool of simulators: a relay, with the copies that it launches.

Usage: python -m turnlink.workflows.pipeline.relay_process OUTPUT_DIRECTORY < SETTINGS_JSON
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.process import initialize_process

if TYPE_CHECKING:
    from ..config.study import Study
    from .run_request import RunRequest

log = logging.getLogger(__name__)

# The relay must survive Ctrl-C, so that it can still tell the simulators to exit. On POSIX it ignores the signal but
# stays in the process group, through which it receives Ctrl-Z.
_POPEN_OPTIONS: dict[str, Any] = {}
if sys.platform == "win32":
    _POPEN_OPTIONS = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
_EXIT_TIMEOUT_SECONDS = 30.0  # the relay may be blocked on another command's lock when the run ends

_relay_processes: list[subprocess.Popen[str]] = []


def start_relay(request: RunRequest, study: Study) -> str:
    """Start the relay process, and return the address to which jobs connect."""
    from ...bridge.errors import TurnlinkError

    simulator = study.simulator
    assert simulator
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, request.output_directory],
        env=os.environ | request.to_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        **_POPEN_OPTIONS,
    )
    _relay_processes.append(process)
    assert process.stdin
    assert process.stdout
    with process.stdout:
        with process.stdin:  # the settings include `env`, which must not appear on a command line
            json.dump(study.dump_settings(), process.stdin)
        startup_message = json.loads(
            process.stdout.readline() or '{"error": "the relay process exited during startup"}'
        )
    if "error" in startup_message:
        raise TurnlinkError(startup_message["error"])
    if simulator.endpoint:
        log.info("waiting for a simulator at %s", startup_message["endpoint"])
    return str(startup_message["address"])


def wait_for_relays() -> None:
    """Wait until the relays that this process started have disconnected their simulators and exited."""
    while _relay_processes:
        _relay_processes.pop().wait()


def main(output_directory: str) -> None:
    """Print the relay's addresses or its error as one line of JSON, then forward messages until the run ends."""
    signal.signal(signal.SIGINT, lambda *_: None)  # simulators would inherit SIG_IGN
    initialize_process()  # simulators inherit the same environment as from a job
    from ...bridge.errors import TurnlinkError
    from ...bridge.server.relay import Relay
    from ..config.study import Study
    from ..execution.launcher import PoolLauncher
    from .run_request import RunRequest

    study = Study.model_validate(json.load(sys.stdin))
    request = RunRequest.from_environment(Path(output_directory))
    if request is None or study.simulator is None:
        return
    try:
        if study.simulator.endpoint:
            relay = Relay(study.simulator.endpoint, study.simulator.keys, deadline=study.deadline)
        else:
            relay = Relay(launcher=PoolLauncher(study), deadline=study.deadline)
    except TurnlinkError as error:
        print(json.dumps({"error": str(error)}))
        return
    run_ended = threading.Event()

    def stop_relay() -> None:
        run_ended.set()
        time.sleep(_EXIT_TIMEOUT_SECONDS)
        os._exit(1)

    request.register_exit_callback(stop_relay)
    with closing(relay), suppress(BrokenPipeError):  # the run may have been interrupted already
        os.write(1, json.dumps({"address": relay.address, "endpoint": relay.endpoint}).encode() + b"\n")
        while not run_ended.is_set():
            relay.forward_messages()


if __name__ == "__main__":
    main(*sys.argv[1:])
