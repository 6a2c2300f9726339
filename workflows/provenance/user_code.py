"""The files and libraries that users' controllers and training methods use. That code runs in turnlink's process."""

import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, Self

from ...common import plugins
from ...common.storage import get_user_cache_directory, to_relative_path
from ..config.study import Study
from .file_digests import FileStatus, hash_files_cached
from .fingerprints import MISSING, get_plugin_version, hash_json
from .libraries import LIBRARY_PREFIX, PythonEnvironment, is_installed_path
from .path_references import PathReferences
from .simulator_files import is_tool_file, list_user_code_files
from .source_code import PACKAGES

_AUDIT_EVENTS = frozenset(("open", "exec", "os.listdir", "os.scandir"))
_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND


def hash_source(name: str, study_directory: Path) -> str:
    """Return the current digest of a file, of the entry names of a directory, or the version of a library."""
    if name.startswith(LIBRARY_PREFIX):
        return PythonEnvironment().get_version(name.removeprefix(LIBRARY_PREFIX)) or MISSING
    path = study_directory / name
    with contextlib.suppress(OSError):
        if path.is_dir():
            return hash_json(sorted(entry.name for entry in path.iterdir() if not is_tool_file(entry)))
        if path.is_file():
            return hash_files_cached(path, {"": FileStatus.from_stat(path.stat())})[""]
    return MISSING


def find_changed_sources(source_digests: Mapping[str, str], study_directory: Path) -> list[str]:
    """Return the names in `source_digests`, which are relative to `study_directory`, whose content has changed."""
    return [name for name, digest in source_digests.items() if hash_source(name, study_directory) != digest]


class UserCodeTracker:
    """A context manager that records the sources of user code, each with its digest before the first read.

    Python's audit events show the files that it opens and the directories that it lists. The files that its source
    code names count too, because a native library opens a file without an event.
    """

    def __init__(self, study: Study) -> None:
        self._study_directory = study.folder
        self._study_files = list_user_code_files(study)
        self._has_user_code = any(path.suffix == ".py" for path in self._study_files) or any(
            learner.method in plugins.list_plugin_names("method") and get_plugin_version("method", learner.method)
            for learner in study.all_learners
        )
        self._digests: dict[str, str] = {}
        self._read_names: set[str] = set()
        self._writable_names: set[str] = set()
        self._recording_thread_ids: set[int] = set()

    def __enter__(self) -> Self:
        if self._has_user_code:  # an audit hook slows the process down, and cannot be removed
            imported_files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
            for path in self._study_files:
                if str(path) in imported_files:  # validating the study has imported it
                    self._record_module(path)
            _get_active_trackers().append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._has_user_code:
            _get_active_trackers().remove(self)

    def handle_audit_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if (thread_id := threading.get_ident()) in self._recording_thread_ids:
            return
        self._recording_thread_ids.add(thread_id)
        try:
            if event == "exec":
                self._record_module(Path(getattr(arguments[0], "co_filename", "")))
            elif isinstance(arguments[0], str | bytes | os.PathLike | None) and _is_called_by_user(frame):
                is_import = bool(frame and frame.f_code.co_filename.startswith("<frozen importlib"))
                if not is_import:
                    path = Path(os.path.abspath(os.fsdecode(arguments[0] or ".")))  # noqa: PTH100, removes ".."
                    self._record_access(path, arguments[2] if event == "open" else os.O_RDONLY)
        finally:
            self._recording_thread_ids.remove(thread_id)

    def _record_module(self, path: Path) -> None:
        if not (path.is_absolute() and path.is_file() and _is_user_file(str(path))):
            return
        references = PathReferences(path.parent)
        references.search_arguments([path.name])
        self._digests |= PythonEnvironment().find_versions(references.module_names)
        for name in references.names | references.missing_names:
            if not (named_path := Path(os.path.normpath(path.parent / name))).is_dir():
                self._record_source(named_path)

    def _record_access(self, path: Path, flags: int) -> None:
        if not _is_user_file(str(path)) or any(map(is_tool_file, (path, *path.parents))):
            return
        name = self._to_name(path)
        if flags & (_WRITE_FLAGS | os.O_RDWR):
            self._writable_names.add(name)
        if not flags & _WRITE_FLAGS:
            self._read_names.add(name)
            self._record_source(path)

    def _record_source(self, path: Path) -> None:
        if path not in self._study_files and (name := self._to_name(path)) not in self._digests:
            self._digests[name] = hash_source(name, self._study_directory)

    def _to_name(self, path: Path) -> str:
        is_nearby = path.is_relative_to(self._study_directory.parent)
        return to_relative_path(path, self._study_directory) if is_nearby else path.as_posix()

    def get_digests(self) -> dict[str, str]:
        """Return the digest of each source recorded so far, by name. A file that the code has changed is an output."""
        written_directories = {os.path.dirname(name) or "." for name in self._writable_names.copy()}  # noqa: PTH120
        return {
            name: digest
            for name, digest in sorted(self._digests.items())
            if name in self._read_names or name not in self._writable_names
            if (name not in self._writable_names and name not in written_directories)
            or digest == hash_source(name, self._study_directory)
        }

    def list_written_paths(self) -> list[Path]:
        return [self._study_directory / name for name in self._writable_names.copy()]

    def add_written_paths(self, paths: Iterable[Path]) -> None:
        """Record the files that user code has opened for writing in another process."""
        self._writable_names.update(self._to_name(Path(os.path.normpath(path))) for path in paths)

    def get_edited_names(self) -> list[str]:
        """Return the sources that have changed since the code read them, and forget native libraries' outputs."""
        changed_names = find_changed_sources(self.get_digests(), self._study_directory)
        for name in changed_names:
            if name not in self._read_names and not name.endswith(".py"):
                self._writable_names.add(name)
        return [name for name in changed_names if name not in self._writable_names]

    def merge_digests(self, digests: Mapping[str, str]) -> bool:
        """Add the `digests` of an earlier run if all their files are unchanged, and return whether they are."""
        if is_unchanged := not find_changed_sources(digests, self._study_directory):
            self._digests |= digests
            self._read_names.update(digests)
        return is_unchanged


@cache
def _get_turnlink_directories() -> tuple[str, ...]:
    specs = (importlib.util.find_spec(f"turnlink.{package}") for package in PACKAGES)
    directories = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return tuple(f"{directory}{os.sep}" for directory in (*directories, get_user_cache_directory()))


def _is_user_file(path: str) -> bool:
    return not (path.startswith(("<", *_get_turnlink_directories())) or is_installed_path(path))


def _is_called_by_user(frame: FrameType | None) -> bool:
    """Return whether the innermost caller that is not an installed library is user code rather than turnlink."""
    while frame and not frame.f_code.co_filename.startswith(_get_turnlink_directories()):
        if _is_user_file(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


@cache
def _get_active_trackers() -> list[UserCodeTracker]:
    """Return the list of active trackers, which share one audit hook."""
    trackers: list[UserCodeTracker] = []
    _get_turnlink_directories()  # imports must not happen inside the hook

    def dispatch_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _AUDIT_EVENTS:
            for tracker in trackers:
                tracker.handle_audit_event(event, arguments, sys._getframe().f_back)

    sys.addaudithook(dispatch_audit_event)
    return trackers
