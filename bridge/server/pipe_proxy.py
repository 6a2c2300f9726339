"""A proxy between the server and a simulator that exchanges JSON lines on its standard input and output."""

import codecs
import contextlib
import json
import re
import subprocess
from collections.abc import Callable
from typing import Any

from ..client.connection import ClientConnection
from ..compatibility import get_locale_encoding
from ..errors import PeerError, ProtocolError
from ..protocol.serialization import MAX_MESSAGE_BYTES, check_message_size, pack_message, unpack_message

# Matches a JSON string, or NaN or infinity as C, awk, R, Fortran and Julia print them.
_NONFINITE_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"|([+-]?nan(?:\(\w*\))?|na)|(\+?inf(?:inity)?)', re.IGNORECASE)


def run_pipe_proxy(
    process: subprocess.Popen[bytes], connection: ClientConnection, token: str, record_output: Callable[[bytes], None]
) -> None:
    """Forward messages between `process` and `connection` until either one closes.

    `token` is added to the hello message. Output lines that are not messages are passed to `record_output`.
    """
    assert process.stdout
    assert process.stdin
    failure = None
    try:
        while line := process.stdout.readline(MAX_MESSAGE_BYTES + 1):
            line = line.removeprefix(codecs.BOM_UTF8)  # .NET and PowerShell write a byte order mark
            if not line.lstrip().startswith(b"{"):
                record_output(line)
                continue
            connection.send_message(_json_line_to_msgpack(line, token))
            while (reply := connection.poll_reply()) is None:
                if process.poll() is not None:
                    return
            process.stdin.write(json.dumps(unpack_message(reply), separators=(",", ":")).encode() + b"\n")
            process.stdin.flush()
    except ProtocolError as error:
        failure = error
        record_output(str(error).encode())
    except (PeerError, OSError):  # Windows reports a broken pipe as EINVAL, not as BrokenPipeError
        pass  # the server detects and reports the exit of the process
    finally:
        connection.close(failure)
        process.stdout.close()
        with contextlib.suppress(OSError):
            process.stdin.close()


def decode_output_line(line: bytes) -> str:
    """Decode `line` as UTF-8, falling back to the locale's encoding."""
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(line)  # tolerates a truncated last character
    except UnicodeDecodeError:
        return line.decode(get_locale_encoding(), errors="replace")


def _parse_json(text: str) -> Any:
    """Parse `text` as JSON in which NaN and infinity may have any common spelling."""
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(
            _NONFINITE_PATTERN.sub(lambda match: "NaN" if match[1] else "Infinity" if match[2] else match[0], text)
        )


def _json_line_to_msgpack(line: bytes, token: str) -> bytes:
    check_message_size(len(line))
    try:
        message: Any = _parse_json(decode_output_line(line))
        return pack_message(message | {"token": token, "binary": False} if message.get("type") == "hello" else message)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"a line that starts with '{{' must be one JSON message ({error}): {line[:80]!r}") from None
