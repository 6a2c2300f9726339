"""The record of the files that a simulator writes, which separates its outputs from a user's edits.

A simulator's *sources* are its files with its own writes undone: a file that still has the content that the simulator
left counts with the content that it had before. An edit to a file that is both read and written is therefore a change,
and a growing log is not. The record is stored in the simulator's working directory, so all commands and studies share
it, and it moves with the project.
"""

import contextlib
import json
import os
import re
import secrets
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import psutil

from ...common.file_locks import acquire_file_lock
from ...common.storage import get_user_cache_directory, retry_on_permission_error, write_text
from ..config.study import INTERNAL_DIRECTORY, Study
from .fingerprints import MISSING, hash_bytes, hash_json
from .simulator_files import STUDY_FILE_DIGEST, SimulatorFiles

_RECORD_FILE_NAME = f"{INTERNAL_DIRECTORY}-outputs.json"
_EMPTY_DIGEST = hash_bytes(b"")
_NUMBERED_WORD_PATTERN = re.compile(r"[0-9a-f]{8,}(-[0-9a-f]+)*|[0-9]+")

# The number of launches during which a file has to change to count as an output. A user may well save a file twice.
_NEW_FILE_LAUNCH_COUNT = 2
_EXISTING_FILE_LAUNCH_COUNT = 3


def to_name_pattern(name: str) -> str:
    """Replace the numbers in `name`, which may be seeds, process ids or times, by a wildcard."""
    return _NUMBERED_WORD_PATTERN.sub("#", name)


def acquire_directory_lock(directory: Path, purpose: str) -> contextlib.ExitStack:
    """Acquire this user's lock on `directory` for `purpose`, without creating a file in that directory."""
    with contextlib.suppress(OSError):  # the user has no writable cache directory
        lock_directory = get_user_cache_directory() / "locks"
        lock_directory.mkdir(parents=True, exist_ok=True)
        return acquire_file_lock(lock_directory / f"{purpose}-{hash_json(str(directory))}.lock", is_reentrant=True)
    return contextlib.ExitStack()


@dataclass
class _OutputRecord:
    """The stored record.

    Attributes:
        patterns: The patterns of the names of outputs.
        files: For each file that the simulator has changed, its digests before and after.
        sessions: The sessions that are open or were killed, each as its host, process id and a random token.
        sources: The digests of the sources when the latest of `sessions` started.
    """

    patterns: set[str] = field(default_factory=set)
    files: dict[str, list[str]] = field(default_factory=dict)
    sessions: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)


def _get_record_path(study: Study) -> Path:
    assert study.simulator
    directory = study.simulator.cwd
    if os.access(directory, os.W_OK):
        return directory / _RECORD_FILE_NAME
    return get_user_cache_directory() / f"outputs-{hash_json(str(directory))}.json"


def _read_record(study: Study) -> _OutputRecord:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # without a record, outputs count as sources
        stored = json.loads(retry_on_permission_error(_get_record_path(study).read_bytes))
        return _OutputRecord(set(stored["patterns"]), stored["files"], stored["sessions"], stored["sources"])
    return _OutputRecord()


@contextlib.contextmanager
def _update_record(study: Study) -> Iterator[_OutputRecord]:
    path = _get_record_path(study)
    with acquire_directory_lock(path.parent, "outputs"):
        yield (record := _read_record(study))
        if record.patterns:
            stored = {"patterns": sorted(record.patterns), "files": record.files, "sessions": record.sessions}
            write_text(path, json.dumps(stored | {"sources": record.sources if record.sessions else {}}))


class _OutputMatcher:
    """The test of whether a file is an output, given the `sources` that existed before the simulator started."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources
        self._source_directories: set[str] = set()
        for name in sources:
            while (name := name.rpartition("/")[0]) and name not in self._source_directories:
                self._source_directories.add(name)

    def list_patterns(self, name: str) -> list[str]:
        """Return the patterns that match `name`, the most specific first.

        A new file may have a random name, so it also matches by its suffix and the nearest directory with a source.
        """
        if name in self._sources:
            return [to_name_pattern(name)]
        directory = parent = name.rpartition("/")[0]
        while directory and directory not in self._source_directories:
            directory = directory.rpartition("/")[0]
        wildcard = "*" if directory == parent else "*/*"
        return [to_name_pattern(name), f"{directory}/{wildcard}{to_name_pattern(PurePosixPath(name).suffix)}"]

    def is_output(self, name: str, patterns: set[str]) -> bool:
        return not patterns.isdisjoint(self.list_patterns(name))


class SimulatorSources:
    """A snapshot of a simulator's sources.

    Attributes:
        files: The simulator's files as they are.
        digests: The digest of each source, by name.
    """

    def __init__(self, study: Study) -> None:
        record = _read_record(study)
        self.files = SimulatorFiles(study, record.files).load_digests()
        digests = dict(self.files.digests)
        for name, (original_digest, written_digest) in record.files.items():
            if digests.get(name, MISSING) == written_digest:
                digests[name] = original_digest
        if record.sessions:
            matcher = _OutputMatcher(record.sources)
            for name in digests.keys() | record.sources.keys():
                if digests.get(name) != record.sources.get(name) and matcher.is_output(name, record.patterns):
                    digests[name] = record.sources.get(name, MISSING)
        self._output_patterns = record.patterns
        self.digests = self._drop_absent_files(digests)

    def _drop_absent_files(self, digests: Mapping[str, str]) -> dict[str, str]:
        """Return `digests` without the missing files. An output that a user has truncated counts as missing."""
        return {
            name: digest
            for name, digest in sorted(digests.items())
            if digest != MISSING and (digest != _EMPTY_DIGEST or to_name_pattern(name) not in self._output_patterns)
        }

    def find_changed_names(self, previous_digests: Mapping[str, str], is_seeded: bool) -> list[str]:
        """Return the sources that differ from `previous_digests`.

        If `is_seeded`, probe episodes reveal a change too, so a new file counts only if it is reachable.
        """
        previous_digests = self._drop_absent_files(previous_digests)
        return sorted(
            name
            for name in previous_digests.keys() | self.digests.keys()
            if previous_digests.get(name) != self.digests.get(name)
            and STUDY_FILE_DIGEST not in (previous_digests.get(name), self.digests.get(name))
            and (name in previous_digests or not is_seeded or self.files.is_reachable(name))
        )


class OutputSession:
    """A period in which the simulator runs. The changes to its outputs are recorded on `close`. Sessions may overlap.

    Attributes:
        files: The simulator's files at the start, or at the last call of `poll_changes`.
        sources: The digests of the sources at the start.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._token = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(4)}"
        self._change_counts = Counter[str]()
        with _update_record(study) as record:
            snapshot = SimulatorSources(study)
            self.files, self.sources = snapshot.files, snapshot.digests
            self._matcher = _OutputMatcher(self.sources)
            record.sessions = [*filter(_is_session_alive, record.sessions), self._token]
            record.sources = self.sources

    def scan_files(self) -> SimulatorFiles:
        return SimulatorFiles(self._study, _read_record(self._study).files)

    def poll_changes(self) -> list[str]:
        """Return the files other than known outputs that were written since the last call, even if restored since."""
        previous_statuses, self.files = self.files.statuses, self.scan_files()
        names = {name for name, _ in previous_statuses.items() ^ self.files.statuses.items()}
        self._add_patterns({to_name_pattern(name) for name in names if self._is_evident_output(name)})
        patterns = _read_record(self._study).patterns
        return sorted(name for name in names if not self._matcher.is_output(name, patterns))

    def _is_evident_output(self, name: str) -> bool:
        """Return whether `name`, which has just changed, is a log or a new file that the simulator names elsewhere."""
        is_outside = name.startswith("../") or Path(name).is_absolute()
        return name.endswith(".log") or (is_outside and name not in self.sources and self.files.is_named(name))

    def list_patterns(self, name: str) -> list[str]:
        return self._matcher.list_patterns(name)

    def find_recurring_patterns(self, names: list[str]) -> set[str]:
        """Count a launch during which `names` changed, and return the patterns that now count as outputs."""
        patterns_by_name = {name: self._matcher.list_patterns(name) for name in names}
        self._change_counts.update({pattern for patterns in patterns_by_name.values() for pattern in patterns})
        recurring_patterns = set()
        for name, (name_pattern, *broad_patterns) in patterns_by_name.items():
            min_count = _EXISTING_FILE_LAUNCH_COUNT if name in self.sources else _NEW_FILE_LAUNCH_COUNT
            if self._change_counts[name_pattern] >= min_count:
                recurring_patterns.add(name_pattern)
            else:
                recurring_patterns.update(
                    pattern for pattern in broad_patterns if self._change_counts[pattern] >= _EXISTING_FILE_LAUNCH_COUNT
                )
        return recurring_patterns

    def accept_outputs(self, names: list[str], patterns: set[str]) -> list[str]:
        """Record `patterns` as outputs, and return those of `names` that are still not outputs."""
        self._add_patterns(patterns)
        known_patterns = _read_record(self._study).patterns
        return [name for name in names if not self._matcher.is_output(name, known_patterns)]

    def _add_patterns(self, patterns: set[str]) -> None:
        if patterns - _read_record(self._study).patterns:
            with _update_record(self._study) as record:
                record.patterns |= patterns
                record.sessions = [*{*record.sessions, self._token}]
                record.sources = self.sources

    def close(self) -> None:
        self.poll_changes()
        with _update_record(self._study) as record:
            record.sessions = [token for token in record.sessions if token != self._token]
            digests = self.files.load_digests().digests if record.patterns else self.sources
            for name in digests.keys() | self.sources.keys():
                digest_pair = [self.sources.get(name, MISSING), digests.get(name, MISSING)]
                if digest_pair[0] == digest_pair[1]:
                    record.files.pop(name, None)
                elif self._matcher.is_output(name, record.patterns):
                    record.files[name] = digest_pair


def _is_session_alive(token: str) -> bool:
    host, pid, _ = token.rsplit(" ", 2)
    return host == socket.gethostname() and psutil.pid_exists(int(pid))
