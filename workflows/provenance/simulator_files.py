"""The files that an external simulator may read or write.

They are all files in its working directory, in the directories of its programs, and at the paths that its command,
`env`, `files` and source code name. No file access is observed, so the result is the same on every operating system.
"""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Container, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from ...bridge.process.commands import find_executable, merge_environments
from ...common.process import build_path_environment
from ...common.storage import get_user_cache_directory, to_relative_path
from ..config.study import INTERNAL_DIRECTORY, PUBLISHED_NAMES, Study
from .file_digests import FileStatus, hash_files_cached
from .fingerprints import resolve_reference_files
from .libraries import PythonEnvironment
from .path_references import (
    PathReferences,
    is_kernel_path,
    is_program_file,
    is_python_environment,
    is_results_directory,
    is_shared_directory,
)

STUDY_FILE_DIGEST = "study file"
"""The digest of a file that turnlink itself reads. It matches any digest, so a study may start using the file."""

_TOOL_FILE_PATTERN = re.compile(
    rf"{re.escape(INTERNAL_DIRECTORY)}.*|\.(git|hg|svn|snakemake|idea|vscode|ipynb_checkpoints|\w+_cache|DS_Store|nfs\w+)"
    r"|.*\.(progress\.csv|best-so-far\.json)"
    r"|__pycache__|\..*\.(checkpoint(\.lock)?|partial|sw.)|(~\$|\.#|\.~lock\.).*|.*~|(?i:thumbs\.db|desktop\.ini)"
)
"""The files and directories of turnlink, version control systems, editors and operating systems."""
_DOCUMENT_PATTERN = re.compile(
    r"(?i)snakefile|\.gitignore|nohup\.out|slurm-.*\.out|.*\.(study\.yaml|smk|md|rst|tex|pdf|docx?|pptx?|html|ipynb|log)"
)
_TURNLINK_TEXT_PATTERN = re.compile(
    rb"(?m)\A\Z|^simulator:|jobs will run|results are up to date|^Building DAG of|episodes(, about|;) |report\.html\r?$"
)
"""The content of an empty file, of a study file, or of a file to which turnlink's console output is redirected."""
_MAX_INSPECTED_FILES = 1000
_INSPECTED_BYTES = 2**13


def is_tool_file(path: Path) -> bool:
    return bool(_TOOL_FILE_PATTERN.fullmatch(path.name))


def list_user_code_files(study: Study) -> set[Path]:
    """Return the files that turnlink itself reads for `study`. The jobs that use one have its digest in their keys."""
    references = [reference for learner in study.all_learners for reference in (learner.method, learner.teacher or "")]
    references += [*study.controller_references, study.source, *map(str, study.playing.values())]
    references += [str(learner.data) for learner in study.all_learners if learner.data]
    return {file for reference in references for file in resolve_reference_files(reference)}


class SimulatorFiles:
    """A snapshot of the files of a study's external simulator.

    Args:
        study: The study.
        output_names: The files that the simulator is known to write.

    Attributes:
        directory: The simulator's working directory, to which names are relative.
        statuses: The status of each file, by name.
        directory_times: The modification time of each directory in which the simulator may create files, by name.
        digests: After `load_digests`, the content digest of each file and the version of each imported library.
    """

    def __init__(self, study: Study, output_names: Container[str] = ()) -> None:
        assert study.simulator
        self._simulator = study.simulator
        self.directory = study.simulator.cwd
        self.statuses: dict[str, FileStatus] = {}
        self.directory_times: dict[str, int] = {}
        self.digests: dict[str, str] = {}
        self._visited_directories: set[str] = set()
        self._environment = merge_environments(os.environ, build_path_environment(), self._simulator.env)
        self._python = self._find_python_environment()
        module_directories = [*self._list_python_path(), *self._python.list_editable_directories()]
        self._references = PathReferences(self.directory, module_directories, output_names)
        self._user_code_names = {to_relative_path(path, self.directory) for path in list_user_code_files(study)}
        self._declared_names = {to_relative_path(path, self.directory) for path in self._simulator.files}
        root_names = set(self._declared_names)
        if command := self._simulator.command:
            self._references.search_arguments([*command, *self._simulator.env.values()])
            root_names |= {".", *self._references.names, *self._iter_program_paths(command[0])}
        for name in sorted(root_names, key=lambda name: (name != ".", name)):
            self._add_tree(name)
        for name in self._references.missing_names:
            parent = PurePosixPath(name).parent.as_posix()
            with contextlib.suppress(OSError):
                self.directory_times.setdefault(parent, (self.directory / parent).stat().st_mtime_ns)
        for name in list(self._iter_ignored_names()):
            del self.statuses[name]

    def _list_python_path(self) -> list[Path]:
        return [Path(entry) for entry in self._environment.get("PYTHONPATH", "").split(os.pathsep) if entry]

    def _find_python_environment(self) -> PythonEnvironment:
        executable = self.directory / (self._simulator.command or [""])[0]
        prefixes = filter(is_python_environment, executable.parents[:2])
        return PythonEnvironment(prefixes, (self.directory / entry for entry in self._list_python_path()))

    def _iter_program_paths(self, program: str) -> Iterator[str]:
        """Yield the executable that `program` resolves to, unless it is Python's, and the directories of scripts."""
        executable = find_executable(program, self.directory, self._environment["PATH"])
        if executable and Path(program).name == program and executable.parent != Path(sys.executable).parent:
            yield from [] if executable.is_relative_to(self.directory) else [executable.as_posix()]
        for name in self._references.names:
            path = Path(os.path.normpath(self.directory / name))
            if path.is_file() and is_program_file(path) and not is_shared_directory(path.parent, self.directory):
                yield PurePosixPath(name).parent.as_posix()

    def _add_tree(self, root_name: str) -> None:
        """Add the file `root_name`, or the files under that directory. Symbolic links are followed."""
        for name in (pending_names := [root_name]):
            try:
                stat_result = os.stat(os.path.join(self.directory, name))  # noqa: PTH116, PTH118, much faster
                if stat.S_ISREG(stat_result.st_mode):
                    self.statuses[name] = FileStatus.from_stat(stat_result)
                elif stat.S_ISDIR(stat_result.st_mode) and (name == root_name or self._is_data_directory(name)):
                    pending_names += self._list_directory(name, stat_result)
            except OSError:  # a broken link, or a file that is inaccessible or was just deleted
                continue

    def _is_data_directory(self, name: str) -> bool:
        path = self.directory / name
        is_excluded = is_results_directory(path) or is_python_environment(path) or path == get_user_cache_directory()
        directories = (Path(os.path.normpath(directory)) for directory in (path, path.parent))
        is_shared = any(is_shared_directory(directory, self.directory) for directory in directories)
        return not (is_excluded or is_shared or is_kernel_path(path))

    def _list_directory(self, name: str, stat_result: os.stat_result) -> list[str]:
        path = self.directory / name
        if (real_path := os.path.realpath(path)) in self._visited_directories:
            return []
        self._visited_directories.add(real_path)
        self.directory_times[name] = stat_result.st_mtime_ns
        entries = set(os.listdir(path))  # noqa: PTH208, much faster
        entries -= set(PUBLISHED_NAMES if INTERNAL_DIRECTORY in entries else ())
        prefix = "" if name == "." else f"{name}/"
        return [prefix + entry for entry in sorted(entries) if not _TOOL_FILE_PATTERN.fullmatch(entry)]

    def _iter_ignored_names(self) -> Iterator[str]:
        """Yield the documents, study files and unrelated scripts that the simulator does not refer to."""
        has_python_entry_point = any("/" not in name and name.endswith(".py") for name in self._references.names)
        inspected_count = 0
        for name in self.statuses:
            if self.is_named(name):
                continue
            directory_name, _, file_name = name.rpartition("/")
            is_script = has_python_entry_point and not directory_name and name.endswith(".py")
            if is_script or _DOCUMENT_PATTERN.fullmatch(file_name):
                yield from [] if self._has_named_suffix(name) or self._is_in_named_directory(name) else [name]
            elif name in self._user_code_names:
                yield name
            elif not directory_name and (inspected_count := inspected_count + 1) <= _MAX_INSPECTED_FILES:
                with contextlib.suppress(OSError), (self.directory / name).open("rb") as file:
                    yield from [name] if _TURNLINK_TEXT_PATTERN.search(file.read(_INSPECTED_BYTES)) else []

    def is_named(self, name: str) -> bool:
        """Return whether the study or the simulator's source code names the file `name` itself."""
        return name in self._references.names or name in self._declared_names

    def _has_named_suffix(self, name: str) -> bool:
        """Return whether the suffix of `name` appears alone, as in the patterns `*.csv` and `{city}.csv`."""
        return bool(suffix := PurePosixPath(name).suffix) and suffix in self._references.words

    def _is_in_named_directory(self, name: str) -> bool:
        while name := name.rpartition("/")[0]:
            if self.is_named(name):
                return True
        return False

    def is_reachable(self, name: str) -> bool:
        """Return whether the simulator's source code shows any way in which it could find the file `name`."""
        path = PurePosixPath(name)
        return (
            self._references.lists_directories
            or not any(is_program_file(self.directory / source_name) for source_name in self._references.names)
            or self.is_named(name)
            or self._has_named_suffix(name)
            or self._is_in_named_directory(name)
            or any(part.startswith(prefix) for part in (path.parts[0], path.name) for prefix in self._name_prefixes)
        )

    @cached_property
    def _name_prefixes(self) -> set[str]:
        return {word for word in self._references.words if len(word) > 2}

    def load_digests(self) -> Self:
        """Set `digests`, and return this snapshot."""
        library_versions = self._python.find_versions(self._references.module_names)
        study_files = {name: STUDY_FILE_DIGEST for name in self._user_code_names if not name.startswith(("/", "../"))}
        self.digests = study_files | hash_files_cached(self.directory, self.statuses) | library_versions
        return self
