"""The paths that a program refers to, found by searching its command line and, recursively, the files that it names.

The search works on text, so it covers any language and executes nothing.
"""

import ast
import contextlib
import os
import re
import tempfile
from collections.abc import Container, Iterable, Iterator
from functools import cache
from pathlib import Path

from ...common.storage import to_relative_path
from ..config.study import INTERNAL_DIRECTORY
from .libraries import is_installed_path

_PROGRAM_SUFFIX_PATTERN = re.compile(r"\.(py|sh|bat|cmd|ps1|r|jl|m|js|mjs|lua|pl|rb|java|class|exe|nlogo)", re.I)
_MAX_PROGRAM_BYTES = 2**22
_MAX_DATA_BYTES = 2**16  # a larger file is unlikely to be a configuration file
_MAX_PATH_LENGTH = 1000

_WORD_PATTERN = re.compile(r"(?:\b[A-Za-z]:(?=[\\/]))?[\w./\\~+-]+")
_QUOTED_PATTERN = re.compile(r"""["']([^"'\n]+)["']""")
_COMMENT_LINE_PATTERN = re.compile(r"(?im)^[ \t]*(#(?!include)|//|/?\*|rem ).*")
_PATH_JOIN_PATTERN = re.compile(r"""["']\)?\s*[/,]\s*["']""")  # as in join("a", "b") and Path("a") / "b"
_MODULE_NAME_PATTERN = re.compile(r"\w+(\.\w+)*")
_DYNAMIC_IMPORT_PATTERN = re.compile(r"import_module|__import__|run_module|iter_modules")
_LISTING_PATTERN = re.compile(r"listdir|iterdir|scandir|readdir|\bwalk\(|list\.files|listFiles|glob\b")
_SHARED_DIRECTORIES = ("/tmp", "/var", "/var/tmp", "/var/lib", "/usr", "/usr/local", "/opt", "/home", "/Users", "/mnt")
_SHARED_HOME_SUBDIRECTORIES = (".cache", ".config", ".local", ".local/share", "AppData", "AppData/Local", "Library")
_KERNEL_DIRECTORIES = ("/proc", "/sys")  # their files change constantly, and reading one can block forever
_SHELL_STATE_VARIABLES = ("PATH", "PWD", "OLDPWD", "_")


def is_shared_directory(directory: Path, working_directory: Path) -> bool:
    """Return whether `directory`, or its link target, holds several projects, whose subdirectories are unrelated."""
    home_directory, temporary_directory = _get_user_directories()
    shared_directories = {
        *working_directory.parents,
        home_directory,
        temporary_directory,
        *(home_directory / name for name in _SHARED_HOME_SUBDIRECTORIES),
        *map(Path, (directory.anchor, *_SHARED_DIRECTORIES)),
    }
    return directory in shared_directories or Path(os.path.realpath(directory)) in shared_directories


def is_kernel_path(path: Path) -> bool:
    """Return whether `path`, or its link target, is in one of the kernel's virtual file systems."""
    return any(map(Path(os.path.realpath(path)).is_relative_to, _KERNEL_DIRECTORIES))


def _get_user_directories() -> list[Path]:
    return [Path(os.path.expanduser("~")), Path(tempfile.gettempdir())]  # noqa: PTH111, never raises


def is_python_environment(directory: Path) -> bool:
    return any(map(os.path.exists, (directory / "pyvenv.cfg", directory / "conda-meta")))


def is_results_directory(directory: Path) -> bool:
    return os.path.exists(directory / INTERNAL_DIRECTORY)  # noqa: PTH110, ignores permission errors


def is_program_file(path: Path) -> bool:
    return bool(_PROGRAM_SUFFIX_PATTERN.fullmatch(path.suffix)) or (not path.suffix and os.access(path, os.X_OK))


class PathReferences:
    """The files, directories and modules that a program may use.

    A name is a path relative to `directory`, or an absolute path if the program gives it so and it lies elsewhere.

    Args:
        directory: The program's working directory.
        module_directories: More directories from which Python modules are imported.
        unsearched_names: The files whose text is not searched, because the program writes them.

    Attributes:
        names: The existing files and directories that the program names.
        missing_names: The files that it names by a path, and that do not exist although their directory does.
        words: All words of the searched text.
        module_names: The top-level Python modules that it imports.
        lists_directories: Whether it calls a function that lists a directory.
    """

    def __init__(
        self, directory: Path, module_directories: Iterable[Path] = (), unsearched_names: Container[str] = ()
    ) -> None:
        self._directory = directory
        self._module_directories = [path.as_posix() for path in module_directories]
        self._unsearched_names = unsearched_names
        self._list_entries = cache(self._read_entries)
        self._pending_files: list[str] = []
        self.names: set[str] = set()
        self.missing_names: set[str] = set()
        self.words: set[str] = set()
        self.module_names: set[str] = set()
        self.lists_directories = False

    def search_arguments(self, arguments: list[str]) -> None:
        """Search command-line arguments or environment values, and all files that they lead to."""
        literals = {part for argument in arguments for part in (argument, *re.split(r'[=;"]', argument))}
        words = literals.union(*map(_WORD_PATTERN.findall, arguments))
        self._add_words(words, ".")
        self._add_modules(words, ".")
        while self._pending_files:
            self._search_file(self._pending_files.pop())

    def _search_file(self, name: str) -> None:
        path = self._directory / name
        try:
            max_bytes = _MAX_PROGRAM_BYTES if is_program_file(path) else _MAX_DATA_BYTES
            if name in self._unsearched_names or path.stat().st_size > max_bytes:
                return
            content = path.read_bytes()
        except OSError:
            return
        text = _COMMENT_LINE_PATTERN.sub("", content.decode(errors="replace"))
        literals = set(_QUOTED_PATTERN.findall(text))
        words = modules = set(_WORD_PATTERN.findall(text)) if path.suffix != ".py" else set()
        if path.suffix == ".py":
            literals, modules = _parse_python_source(content)
            words = set().union(*map(_WORD_PATTERN.findall, literals))
            words |= {".py"} if _DYNAMIC_IMPORT_PATTERN.search(text) else set()
        literals.update(_QUOTED_PATTERN.findall(_PATH_JOIN_PATTERN.sub("/", text)))
        self.lists_directories |= bool(_LISTING_PATTERN.search(text)) or "*" in literals
        parent = Path(name).parent.as_posix()
        self._add_words(words | literals, parent)
        if path.suffix == ".py" or "python" in text:
            self._add_modules(modules, parent)
        # A path may be built from a literal and a directory that the text does not spell out.
        near_bases = {"..", f"{parent}/.."}
        near_bases -= {base for base in near_bases if (self._directory / base).resolve() in _get_user_directories()}
        ancestors = ("../" * depth for depth in range(1, len(self._directory.parents)))
        far_bases = {*near_bases, *ancestors, *map(Path.as_posix, _get_user_directories())}
        for literal in filter(_is_plausible_path, literals):
            for base in far_bases if "." in literal.strip("./\\") and not literal.startswith("..") else near_bases:
                self._add_path(base, literal.lstrip("/\\"))

    def _add_words(self, words: set[str], parent: str) -> None:
        self.words |= words
        variable_values = {
            os.environ.get(word, "") for word in words.difference(_SHELL_STATE_VARIABLES) if word.isupper()
        }
        for word in filter(_is_plausible_path, words | variable_values):
            for base in {".", parent}:
                self._add_path(base, os.path.expanduser(word))  # noqa: PTH111, never raises
                self._add_path(base, word.lstrip("/\\"))  # as in "$(dirname $0)/data"
            if "/" in word or "\\" in word:
                self._add_missing_file(os.path.expanduser(word))  # noqa: PTH111

    def _add_modules(self, words: set[str], parent: str) -> None:
        for module in filter(_MODULE_NAME_PATTERN.fullmatch, words):
            top_level_name = module.partition(".")[0]
            self.module_names.add(top_level_name)
            for base in {".", parent, *self._module_directories} if top_level_name != "turnlink" else ():
                for relative_path in (f"{top_level_name}.py", top_level_name):
                    self._add_path(base, relative_path)

    def _add_path(self, base: str, relative_path: str) -> None:
        """Add the file or directory `relative_path` in the directory `base`, if it exists."""
        first_part = re.split(r"[/\\]", relative_path)[0].lower()
        is_anchored = first_part in (".", "..") or Path(relative_path).anchor
        if not is_anchored and first_part not in self._list_entries(base):
            return
        name = self._to_name(os.path.join(base, relative_path))  # noqa: PTH118
        path = Path(os.path.normpath(self._directory / name))
        if name in self.names or name == "." or not self._is_user_path(path):
            return
        if os.path.isfile(path):  # noqa: PTH113, accepts any string
            self.names.add(name)
            self._pending_files.append(name)
        elif os.path.isdir(path) and not is_shared_directory(path, self._directory):  # noqa: PTH112
            self.names.add(name)
            is_package = any(entry.endswith(".py") for entry in self._list_entries(name))
            for file in path.rglob("*.py") if is_package else ():
                self._add_path(name, file.relative_to(path).as_posix())

    def _add_missing_file(self, path_text: str) -> None:
        path = Path(os.path.normpath(self._directory / path_text))
        is_missing = not os.path.lexists(path) and os.path.isdir(path.parent)  # noqa: PTH112
        if is_missing and path.parent != Path(path.anchor) and self._is_user_path(path):
            self.missing_names.add(self._to_name(path_text))

    def _to_name(self, path_text: str) -> str:
        path = Path(os.path.normpath(self._directory / path_text))
        is_relative = not Path(path_text).is_absolute() or path.is_relative_to(self._directory)
        return to_relative_path(path, self._directory) if is_relative else path.as_posix()

    def _is_user_path(self, path: Path) -> bool:
        """Return whether `path` belongs neither to installed software nor to the kernel."""
        if is_kernel_path(path) or (is_installed_path(str(path)) and not path.is_relative_to(self._directory)):
            return False
        directories = (path, *path.parents[:3])
        return not any(is_python_environment(item) and not self._directory.is_relative_to(item) for item in directories)

    def _read_entries(self, directory_name: str) -> set[str]:
        with contextlib.suppress(OSError):
            return {path.name.lower() for path in (self._directory / directory_name).iterdir()}
        return set()


def _is_plausible_path(text: str) -> bool:
    return (
        bool(text.strip("/\\ ")) and len(text) < _MAX_PATH_LENGTH and text.isprintable() and not text.startswith("//")
    )


def _parse_python_source(source: bytes) -> tuple[set[str], set[str]]:
    """Return the string literals of `source`, except its docstrings, and the names that it imports."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:  # it may be written for another version of Python
        text = source.decode(errors="replace")
        return set(_QUOTED_PATTERN.findall(text)), set(_WORD_PATTERN.findall(text))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    # The "/data" of f"{base}/data" is not an absolute path.
    continuations = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values[1:]}
    literals = {
        node.value.lstrip("/\\") if node in continuations else node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    }
    return literals, set(_iter_imported_names(nodes))


def _iter_imported_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name for alias in node.names)
