"""An append-only log of a job's finished episodes, from which the job can resume.

A training method is a deterministic function of its random numbers and its episode results. A job therefore resumes by
restarting and reading its episodes from the log: methods save no state, and the result is byte-identical. The key of
an entry identifies the simulator, the policy, and the episodes' seeds and factors.
"""

import contextlib
import hashlib
import logging
import os
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import msgpack
import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...common.file_locks import acquire_file_lock
from ...common.storage import build_format_header, validate_format_header
from .schedule import Schedule

log = logging.getLogger(__name__)

NamedArrays = dict[str, NDArray[Any]]

_TOMBSTONE = msgpack.packb({})

WRITE_INTERVAL_SECONDS = 2.0
"""The time after a write at which the next flush is due."""


class SourceFileTracker(Protocol):
    """A record of the files that episodes are known to depend on."""

    def get_digests(self) -> dict[str, str]:
        """Return the content digest of each file, by path."""

    def merge_digests(self, digests: Mapping[str, str]) -> bool:
        """Add the `digests` of an earlier run, and return whether those files are unchanged."""


class StaleCheckpointError(TurnlinkError):
    """A logged episode had different outcomes when it was run again."""


class Checkpoint:
    """An open checkpoint file, which is locked until `close` is called.

    The file is append-only, so a run with different settings does not destroy entries. Each sequence of entries follows
    a header with the source file digests known at that time, and is ignored if any of those files has changed.

    Args:
        path: The checkpoint file, which is created if necessary.
        identity: An identifier of the simulator and of all other dependencies that `create_key` does not receive.
        source_tracker: The record of the files that the simulator depends on.
        verify_first_entry: Whether to rerun the episodes of the first entry found, and compare their outcomes.

    Raises:
        TurnlinkError: If another process has locked the file.
    """

    def __init__(
        self,
        path: Path,
        identity: str,
        source_tracker: SourceFileTracker | None = None,
        verify_first_entry: bool = False,
    ) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._identity = identity
        self._lock_path = path.with_name(path.name + ".lock")
        try:
            self._lock = acquire_file_lock(self._lock_path, blocking=False)
        except TimeoutError:
            raise TurnlinkError(f"the checkpoint {path} is locked by another process that runs the same job") from None
        self._file = path.open("a+b", buffering=0)
        self._entries: dict[bytes, list[bytes]] = {}
        self._key_counts = Counter[bytes]()
        self._write_buffer: list[bytes] = []
        self._source_tracker = source_tracker
        self._header: dict[str, Any] = {}
        self._verify_first_entry = verify_first_entry
        self._expected_outcomes: dict[tuple[bytes, int], bytes] = {}
        self._last_write_time = time.monotonic()
        self._load_entries()

    def _load_entries(self) -> None:
        """Read the valid entries, and truncate the file at the first incomplete or corrupt record."""
        self._file.seek(0)
        unpacker = msgpack.Unpacker(self._file, max_buffer_size=0)
        valid_size = version = legacy_episode_count = 0
        are_sources_current = True
        with contextlib.suppress(ValueError, TypeError):  # raised by a partially written record
            for record in unpacker:
                if isinstance(record, dict):
                    version = validate_format_header(record, "checkpoint", self._path)
                    are_sources_current = self._source_tracker is None or self._source_tracker.merge_digests(
                        record.get("sources", {})
                    )
                else:
                    key, body, checksum = record
                    if zlib.crc32(key + body) != checksum:
                        break
                    if body == _TOMBSTONE:
                        del self._entries.get(key, [])[:1]
                    elif are_sources_current:
                        self._entries.setdefault(key, []).append(body)
                    legacy_episode_count += len(_unpack_arrays(body)["episodes"]) if version == 1 else 0
                valid_size = unpacker.tell()
        self._file.truncate(valid_size)
        if legacy_episode_count:
            reason = "without a policy fingerprint; they will be run again"
            log.warning("%s contains %d episodes from turnlink 0.1 %s", self._path, legacy_episode_count, reason)

    def create_key(self, *parts: bytes) -> bytes:
        """Return the key of the episodes that `parts` determine. Each call with equal `parts` returns a new key."""
        digest = hashlib.sha256(msgpack.packb([self._identity, *parts])).digest()[:16]
        self._key_counts[digest] += 1
        return b"%s%d" % (digest, self._key_counts[digest])

    def create_schedule_key(self, schedule: Schedule, settings: tuple[object, ...], *fingerprints: bytes) -> bytes:
        """Return a key, as `create_key` does, from `schedule`, the `repr` of `settings`, and policy `fingerprints`."""
        metadata = repr((*settings, list(schedule.factors))).encode()
        return self.create_key(metadata, *fingerprints, *schedule.to_bytes())

    def pop_entries(self, key: bytes) -> list[NamedArrays]:
        """Return the entries that earlier runs stored under `key`, and remove them from memory."""
        entries = [_unpack_arrays(body) for body in self._entries.pop(key, [])]
        if entries and self._verify_first_entry:
            self._expected_outcomes = _index_outcomes_by_episode(key, entries.pop(0))
            self._verify_first_entry = False
            self.add_entry(key, {})
        return entries

    def add_entry(self, key: bytes, arrays: NamedArrays) -> None:
        """Buffer `arrays` as an entry under `key`.

        An empty `arrays` is a tombstone that deletes the key's first entry, whose episodes will be logged again.

        Raises:
            StaleCheckpointError: If the outcomes differ from those of the entry that is being verified.
        """
        if self._expected_outcomes and arrays:
            actual_outcomes = _index_outcomes_by_episode(key, arrays)
            if any(
                self._expected_outcomes.get(episode, actual) != actual for episode, actual in actual_outcomes.items()
            ):
                raise StaleCheckpointError(f"stale checkpoint {self._path}: rerun episodes have different outcomes")
        body = msgpack.packb({name: (array.dtype.str, array.shape, array.tobytes()) for name, array in arrays.items()})
        self._write_buffer.append(msgpack.packb((key, body, zlib.crc32(key + body))))

    @property
    def is_flush_due(self) -> bool:
        return time.monotonic() - self._last_write_time > WRITE_INTERVAL_SECONDS

    def flush(self) -> None:
        """Append the buffered entries, after a new header if it has changed, and sync the file to disk."""
        source_digests = self._source_tracker.get_digests() if self._source_tracker else {}
        header = build_format_header("checkpoint") | {"sources": source_digests}
        if header != self._header:
            self._header = header
            self._write_buffer.insert(0, msgpack.packb(header))
        data = memoryview(b"".join(self._write_buffer))
        self._write_buffer = []
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise TurnlinkError(f"{self._path} cannot be written: {error.strerror}") from None
        self._last_write_time = time.monotonic()

    def close(self) -> None:
        """Flush and close the file, and release the lock."""
        with self._lock, self._file:
            with contextlib.suppress(PermissionError):  # on Windows, releasing the lock deletes the file
                self._lock_path.unlink(missing_ok=True)
            self.flush()


def _unpack_arrays(body: bytes) -> NamedArrays:
    return {
        name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in msgpack.unpackb(body).items()
    }


def _index_outcomes_by_episode(key: bytes, entry: NamedArrays) -> dict[tuple[bytes, int], bytes]:
    """Map (`key`, episode) to the bytes of that episode's outcomes in `entry`."""
    outcomes = np.nan_to_num(entry["outcomes"]).T
    return {
        (key, episode): episode_outcomes.tobytes()
        for episode, episode_outcomes in zip(entry["episodes"].tolist(), outcomes, strict=True)
    }
