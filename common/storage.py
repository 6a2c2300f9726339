"""Atomic file writes, and JSON files with a header that gives their format and version."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..bridge.errors import TurnlinkError

FORMAT_VERSIONS = {"policy": 2, "recording": 2, "checkpoint": 2, "results": 2}
"""The version of each stored format that this release writes. All earlier versions can be read."""

_STRING_OR_NONFINITE_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity|NaN')
_RETRY_TIMEOUT_SECONDS = 3.0  # another job, a virus scanner or an indexer may briefly keep a file open


def get_user_cache_directory() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111, never raises
    return Path(user_cache, "turnlink")


def retry_on_permission_error[ResultT](operation: Callable[[], ResultT]) -> ResultT:
    """Call `operation`, retrying on Windows while another process has its file open or is replacing it."""
    end_time = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except PermissionError as error:
            if sys.platform != "win32":
                raise
            if time.monotonic() > end_time:
                message = "the file is locked by another process or is read-only"
                raise PermissionError(error.errno, message, error.filename) from None
        time.sleep(0.02)


def to_relative_path(path: Path | str, base_directory: Path | str = ".") -> str:
    """Return `path` relative to `base_directory`, with forward slashes. A path on another drive stays absolute."""
    try:
        return Path(os.path.relpath(path, base_directory)).as_posix()
    except ValueError:
        return Path(path).absolute().as_posix()


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary binary file that replaces `path` once it is complete and flushed to disk.

    A character device or named pipe is written directly.
    """
    if path.is_char_device() or path.is_fifo():
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        retry_on_permission_error(lambda: temporary_path.replace(path))
    except OSError as error:
        raise TurnlinkError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic_writer(path) as file:
        file.write(text.encode())


def build_format_header(format_name: str) -> dict[str, Any]:
    return {"format": f"turnlink {format_name}", "version": FORMAT_VERSIONS[format_name]}


def validate_format_header(content: Any, format_name: str, path: Path) -> int:
    """Check that `content`, read from `path`, is a supported version of `format_name`. Return the version."""
    if not isinstance(content, dict) or content.get("format") != build_format_header(format_name)["format"]:
        raise TurnlinkError(f"{path} is not a turnlink {format_name} file")
    if (version := content.get("version")) not in range(1, FORMAT_VERSIONS[format_name] + 1):
        raise TurnlinkError(
            f"{path} has version {version!r}, but this release of turnlink reads versions 1 to "
            f"{FORMAT_VERSIONS[format_name]}; upgrade turnlink if a newer release wrote the file"
        )
    return int(content["version"])


def to_json(format_name: str, content: dict[str, Any], indent: int | None = None) -> str:
    """Serialize `content` as JSON, preceded by the header of `format_name`. Raise ValueError if it contains NaN.

    JSON has no literal for infinity, so it is written as 1e999, which parsers read as infinity.
    """

    def replace_token(match: re.Match[str]) -> str:
        if match[0] == "NaN":
            raise ValueError(f"a {format_name} file cannot contain NaN")
        return "1e999" if match[0] == "Infinity" else match[0]

    text = json.dumps(build_format_header(format_name) | content, indent=indent, ensure_ascii=False) + "\n"
    return _STRING_OR_NONFINITE_PATTERN.sub(replace_token, text) if "Infinity" in text or "NaN" in text else text


def write_json(path: Path, format_name: str, content: dict[str, Any], indent: int | None = None) -> None:
    write_text(path, to_json(format_name, content, indent))


def read_json(path: Path, format_name: str) -> dict[str, Any]:
    """Read the JSON file at `path`, and validate its header against `format_name`."""
    try:
        content: dict[str, Any] = json.loads(retry_on_permission_error(path.read_bytes))
    except OSError as error:
        raise TurnlinkError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TurnlinkError(f"{path} is not a turnlink {format_name} file: {error}") from None
    validate_format_header(content, format_name, path)
    return content
