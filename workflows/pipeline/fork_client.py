"""The client of the fork server: the process that Snakemake starts for a job, and that represents the forked job.

The protocol, on a Unix socket:

1. The client sends its three standard descriptors and the read end of a pipe, whose write end it keeps open.
2. The client sends one line of JSON: its arguments, its working directory and its environment.
3. The forked job sends one byte to acknowledge the request. If the server declines, it closes the connection instead.
4. The forked job sends one byte with its exit status.
"""

import contextlib
import json
import os
import signal
import socket
from pathlib import Path

ADDRESS_VARIABLE = "TURNLINK_FORK_SERVER"
"""The environment variable that holds the server's process group and socket path, separated by a space."""
STANDARD_DESCRIPTORS = (0, 1, 2)

_KILLED_EXIT_STATUS = 128 + signal.SIGTERM


def delegate_job(arguments: list[str]) -> int | None:
    """Run a job in a child of the fork server and return its exit status, or None if the caller has to run the job.

    The client does not forward Ctrl-C, because the terminal sends it to the forked job too.
    """
    process_group, _, address = os.environ.pop(ADDRESS_VARIABLE, "").partition(" ")
    if not address or int(process_group) != os.getpgrp():  # a cluster job must stay within its allocation
        return None
    read_descriptor, write_descriptor = os.pipe()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            if not _submit_job(connection, address, arguments, read_descriptor):
                return None
            with contextlib.suppress(OSError):
                if exit_status := connection.recv(1):
                    return exit_status[0]
            return _KILLED_EXIT_STATUS
    finally:
        os.close(read_descriptor)
        os.close(write_descriptor)


def _submit_job(connection: socket.socket, address: str, arguments: list[str], pipe_descriptor: int) -> bool:
    """Send the request, and return whether a forked job acknowledged it."""
    try:
        connection.connect(address)
        socket.send_fds(connection, [b"\n"], [*STANDARD_DESCRIPTORS, pipe_descriptor])
        connection.sendall(json.dumps([arguments, str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        return bool(connection.recv(1))
    except OSError:
        return False
