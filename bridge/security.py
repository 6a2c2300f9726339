"""Endpoint validation, and CURVE authentication for endpoints that other machines can reach."""

import contextlib
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import zmq

from .errors import TurnlinkError
from .protocol.sockets import POLL_INTERVAL_MS, is_loopback_host

_LEARNER_DIRECTORY_NAME = "learner"


def validate_endpoint(endpoint: str, keys_directory: Path | None) -> str:
    """Return `endpoint` with `localhost` replaced by 127.0.0.1.

    Raises:
        TurnlinkError: If `endpoint` is malformed, or is not a loopback address and `keys_directory` is None.
    """
    if endpoint.startswith("ipc://") and len(endpoint) > len("ipc://"):
        if sys.platform == "win32":
            raise TurnlinkError(f"{endpoint}: ipc endpoints are not supported on Windows; use tcp://127.0.0.1:PORT")
        if len(endpoint.removeprefix("ipc://").encode()) > zmq.IPC_PATH_MAX_LEN:
            raise TurnlinkError(f"{endpoint}: the ipc path exceeds the limit of {zmq.IPC_PATH_MAX_LEN} bytes")
        return endpoint
    match = re.fullmatch(r"tcp://(\[[0-9a-fA-F:]+\]|[\w.*-]+):(\*|\d{1,5})", endpoint)
    if not match or (match[2] != "*" and int(match[2]) > 65535):
        raise TurnlinkError(f"invalid endpoint {endpoint!r}: expected tcp://127.0.0.1:PORT or ipc://PATH")
    host = "127.0.0.1" if match[1].lower() == "localhost" else match[1]
    if keys_directory is None and not is_loopback_host(host):
        raise TurnlinkError(
            f"{endpoint} is not a loopback address, so it requires CURVE keys. Create them with `turnlink keys DIR` "
            "and pass --keys, or use tcp://127.0.0.1:PORT through an SSH tunnel."
        )
    return f"tcp://{host}:{match[2]}"


def check_ipc_path_available(endpoint: str) -> None:
    """Raise if `endpoint` is an ipc path that holds anything other than a stale socket.

    ZeroMQ deletes the file at an ipc path when it binds.
    """
    path = Path(endpoint.removeprefix("ipc://"))
    if not endpoint.startswith("ipc://") or not os.path.lexists(path):
        return
    if not path.is_socket():
        raise TurnlinkError(f"{endpoint}: the path exists and is not a socket; expected an unused path")
    with socket.socket(socket.AF_UNIX) as probe_socket:
        if probe_socket.connect_ex(str(path)) == 0:
            raise TurnlinkError(f"{endpoint}: the address is already in use by another process")


def make_keys(output_directory: Path, simulator_names: Iterable[str]) -> None:
    """Generate CURVE key pairs for a learner and its simulators. Existing key pairs are kept.

    Args:
        output_directory: Receives the subdirectory `learner`, and one subdirectory per simulator.
        simulator_names: The simulators whose public keys are added to `learner/allowed`.

    Raises:
        TurnlinkError: If a name is `learner` or is not a valid directory name.
    """
    learner_directory = output_directory / _LEARNER_DIRECTORY_NAME
    for name in simulator_names:
        if name == _LEARNER_DIRECTORY_NAME or not re.fullmatch(r"\w[\w-]*", name):
            raise TurnlinkError(
                f"invalid simulator name {name!r}: expected letters, digits and hyphens, "
                f"and a name other than {_LEARNER_DIRECTORY_NAME!r}"
            )
        simulator_directory = output_directory / name
        for keys_directory, peer_subdirectory in (
            (learner_directory, "allowed"),
            (simulator_directory, _LEARNER_DIRECTORY_NAME),
        ):
            # Windows ignores chmod, but applies the mode of mkdir from Python 3.11.10.
            keys_directory.mkdir(0o700, parents=True, exist_ok=True)
            (keys_directory / peer_subdirectory).mkdir(exist_ok=True)
        simulator_public_key = _ensure_key_pair(simulator_directory).read_bytes()
        (learner_directory / "allowed" / f"{name}.key").write_bytes(simulator_public_key)
        learner_public_key = _ensure_key_pair(learner_directory).read_bytes()
        (simulator_directory / _LEARNER_DIRECTORY_NAME / "own.key").write_bytes(learner_public_key)


def _ensure_key_pair(keys_directory: Path) -> Path:
    """Create a key pair in `keys_directory` unless one exists, and return the path of the public key."""
    from zmq.auth import create_certificates

    keys_directory.chmod(0o700)
    if not (keys_directory / "own.key_secret").exists():
        Path(create_certificates(keys_directory, "own")[1]).chmod(0o600)
    return keys_directory / "own.key"


def _load_certificate(path: Path) -> tuple[bytes, bytes | None]:
    from zmq.auth import load_certificate

    try:
        return load_certificate(path)
    except (OSError, ValueError):
        raise TurnlinkError(
            f"cannot load the key {path}; pass the directory that `turnlink keys` created for this process"
        ) from None


def _set_key_pair(zmq_socket: zmq.Socket[bytes], keys_directory: Path) -> None:
    public_key, secret_key = _load_certificate(keys_directory / "own.key_secret")
    zmq_socket.set(zmq.CURVE_PUBLICKEY, public_key)
    zmq_socket.set(zmq.CURVE_SECRETKEY, secret_key or b"")


def configure_curve_client(client_socket: zmq.Socket[bytes], keys_directory: Path) -> None:
    """Set the client's key pair and the learner's public key, from `keys_directory`, on `client_socket`."""
    _set_key_pair(client_socket, keys_directory)
    client_socket.set(zmq.CURVE_SERVERKEY, _load_certificate(keys_directory / _LEARNER_DIRECTORY_NAME / "own.key")[0])


def _is_key_allowed(public_key: bytes, allowed_directory: Path) -> bool:
    """Return whether `allowed_directory` holds `public_key`. It is not cached, so changes apply immediately."""
    for path in allowed_directory.glob("*.key"):
        with contextlib.suppress(TurnlinkError):  # the file may be partly written, or just deleted
            if _load_certificate(path)[0] == public_key:
                return True
    return False


def _run_zap_handler(zap_socket: zmq.Socket[bytes], allowed_directory: Path, stop_event: threading.Event) -> None:
    """Answer ZeroMQ Authentication Protocol (ZAP) requests on `zap_socket` until `stop_event` is set.

    pyzmq's authenticator thread needs an event loop that is not the default on Windows.
    """
    from zmq.utils import z85

    while not stop_event.is_set():
        if zap_socket.poll(POLL_INTERVAL_MS):
            version, request_id, _, _, _, mechanism, *credentials = zap_socket.recv_multipart()
            is_allowed = mechanism == b"CURVE" and _is_key_allowed(z85.encode(credentials[0]), allowed_directory)
            zap_socket.send_multipart([version, request_id, b"200" if is_allowed else b"400", b"", b"", b""])


def configure_curve_server(server_socket: zmq.Socket[bytes], keys_directory: Path) -> Callable[[], None]:
    """Enable CURVE on `server_socket`, accepting only the public keys in `keys_directory / "allowed"`.

    Returns:
        A function that stops the authentication thread.
    """
    _set_key_pair(server_socket, keys_directory)
    allowed_directory = keys_directory / "allowed"
    allowed_certificates = [_load_certificate(path) for path in allowed_directory.glob("*.key")]
    if not allowed_certificates:
        raise TurnlinkError(
            f"{allowed_directory} contains no keys; pass the learner directory that `turnlink keys` created"
        )
    zap_socket = server_socket.context.socket(zmq.REP)
    stop_event = threading.Event()
    zap_socket.set(zmq.LINGER, 0)
    zap_socket.bind("inproc://zeromq.zap.01")
    thread = threading.Thread(target=_run_zap_handler, args=(zap_socket, allowed_directory, stop_event), daemon=True)
    thread.start()
    server_socket.set(zmq.CURVE_SERVER, 1)

    def stop_authenticator() -> None:
        stop_event.set()
        thread.join()
        zap_socket.close()

    return stop_authenticator
