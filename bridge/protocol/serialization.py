"""Serialization of messages as msgpack maps, with limits that bound the memory needed to unpack one."""

import reprlib
import threading
from typing import Any, NoReturn

import msgpack
import numpy as np

from ..errors import ProtocolError

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 16 << 20
MAX_ROWS = 1 << 20
MAX_CONTAINERS = 10_000

Message = dict[str, Any]

STOP_MESSAGE: bytes = msgpack.packb({"type": "stop"})


def pack_message(message: Message) -> bytes:
    data: bytes = _thread_local.packer.pack(message)
    if len(data) > MAX_MESSAGE_BYTES:
        check_message_size(len(data))
    return data


def pack_error_message(text: str) -> bytes:
    return pack_message({"type": "error", "message": text})


def _convert_numpy_value(value: object) -> Any:
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise ProtocolError(f"{reprlib.repr(value)} is not serializable: use numbers, strings, lists and maps", "types")


class _ThreadLocalPacker(threading.local):
    """Holds one `msgpack.Packer` per thread, because a packer reuses its buffer."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer(default=_convert_numpy_value)


_thread_local = _ThreadLocalPacker()


def check_message_size(byte_count: int) -> None:
    if byte_count > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {byte_count:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}", "size")


def _reject_extension_type(code: int, data: bytes) -> NoReturn:
    raise ValueError(f"extension type {code} is not supported; send typed columns as plain bytes")


def _unpack_with_limits(data: bytes | memoryview) -> Any:
    check_message_size(len(data))
    container_count = 0

    def count_container(container: Any) -> Any:
        nonlocal container_count
        container_count += 1
        if container_count > MAX_CONTAINERS:
            raise ValueError(f"the number of maps and lists exceeds the limit of {MAX_CONTAINERS:,}")
        return container

    limits: dict[str, Any] = {"max_array_len": min(MAX_ROWS, len(data)), "max_map_len": MAX_CONTAINERS}
    return msgpack.unpackb(
        data, object_hook=count_container, list_hook=count_container, ext_hook=_reject_extension_type, **limits
    )


def unpack_message(data: bytes | memoryview) -> Message:
    """Unpack `data`, raising `ProtocolError` unless it is a map within the limits that has a string `type`."""
    try:
        if len(data) > MAX_CONTAINERS:
            message = _unpack_with_limits(data)
        else:  # a short message cannot exceed a limit, because each entry takes at least one byte
            message = msgpack.unpackb(data, ext_hook=_reject_extension_type)
    except (ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"expected one msgpack map per message: {str(error) or type(error).__name__}") from None
    if type(message) is not dict or type(message.get("type")) is not str:
        raise ProtocolError(f"a message must be a map whose 'type' is a string, not {reprlib.repr(message)}")
    return message
