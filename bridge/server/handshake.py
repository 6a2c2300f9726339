"""Reading a new peer's hello message, and authentication by its token."""

import os
import reprlib
import secrets

from ..errors import ProtocolError
from ..protocol.codec import HelloMessage
from ..protocol.serialization import Message, unpack_message
from .worker import Worker
from .worker_pool import WorkerPool


def authenticate_hello(message: Message, worker_pool: WorkerPool | None) -> Worker | None:
    """Check that a peer's first `message` is a hello with a valid token.

    With a `worker_pool`, the token must belong to one of its workers. Without one, the token must equal this process's
    TURNLINK_TOKEN, if that is set.

    Returns:
        The worker that sent `message`, or None for a manually started simulator.

    Raises:
        ProtocolError: If the type or the token of `message` is wrong.
    """
    if message["type"] != "hello":
        raise ProtocolError(f"the first message's type must be 'hello', not {reprlib.repr(message['type'])}")
    token = message.get("token")
    is_token_required = worker_pool is not None or bool(os.environ.get("TURNLINK_TOKEN"))
    if is_token_required and not _is_valid_token(token, worker_pool):
        raise ProtocolError("invalid token; expected the value of the environment variable TURNLINK_TOKEN", "token")
    return worker_pool.find_worker_by_token(token) if worker_pool else None


def has_valid_token(data: bytes | memoryview, worker_pool: WorkerPool | None = None) -> bool:
    """Return whether the request `data` has the token of a worker of `worker_pool`, or without one, TURNLINK_TOKEN."""
    try:
        return _is_valid_token(unpack_message(data).get("token"), worker_pool)
    except ProtocolError:
        return False


def parse_hello_deadline(data: bytes | memoryview) -> float | None:
    """Return the deadline that the request `data` declares, or None if it has none or is not a valid hello."""
    try:
        hello: HelloMessage = HelloMessage.from_message(unpack_message(data))
    except ProtocolError:
        return None
    return hello.deadline


def _is_valid_token(token: object, worker_pool: WorkerPool | None) -> bool:
    if worker_pool:
        return worker_pool.find_worker_by_token(token) is not None
    expected_token = os.fsencode(os.environ.get("TURNLINK_TOKEN", ""))
    return bool(expected_token) and secrets.compare_digest(expected_token, str(token).encode(errors="replace"))
