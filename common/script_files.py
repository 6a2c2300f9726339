"""The files that a user's Python script depends on: the modules that it imports and the data that it loads."""

import ast
import os
import runpy
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

_running_script: ContextVar[tuple[str, list[tuple[Path, int]]] | None] = ContextVar("running_script", default=None)
"""The file name of the script that `run_script` is executing, and the path and flags of each file that it opens."""
_module_sources: dict[Path, bytes] = {}
"""The content of each local module when a script that imports it last ran."""


def _iter_imported_names(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError, ValueError:  # running the file reports the error
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _find_module_files(directory: Path, module_name: str) -> list[Path]:
    """Return the source files of the module or package `module_name` in `directory`."""
    return [*directory.glob(f"{module_name}.py"), *sorted(directory.glob(f"{module_name}/**/*.py"))]


def collect_local_imports(script: Path) -> list[Path]:
    """Return `script` and, if it is Python, the modules in its directory that it imports, directly or indirectly."""
    files = [script]
    for file in files if script.suffix == ".py" else ():
        for module_name in _iter_imported_names(file):
            files += [path for path in _find_module_files(script.parent, module_name) if path not in files]
    return files


def run_script(script: Path) -> tuple[dict[str, Any], list[Path]]:
    """Execute `script`, and return its globals and the files under its directory that it opened only for reading."""
    _unload_edited_modules(script)
    _install_audit_hook()
    opened_files: list[tuple[Path, int]] = []
    with _running_script.set((str(script), opened_files)):
        namespace = runpy.run_path(str(script))
    written_paths = {path for path, flags in opened_files if flags & (os.O_WRONLY | os.O_RDWR)}
    directory = script.resolve().parent
    environment_directory = Path(sys.prefix).resolve()
    data_paths = [
        path
        for path in {path for path, _ in opened_files} - written_paths
        if path.is_file() and path.is_relative_to(directory)
        if directory.is_relative_to(environment_directory) or not path.is_relative_to(environment_directory)
    ]
    return namespace, sorted(data_paths, key=lambda path: path.parts)


def _unload_edited_modules(script: Path) -> None:
    """If a local module of `script` has changed since it last ran, remove all of them from `sys.modules`."""
    sources = {path.resolve(): path.read_bytes() for path in collect_local_imports(script)[1:]}
    if any(_module_sources.get(path, source) != source for path, source in sources.items()):
        for name, module in list(sys.modules.items()):
            file_name = getattr(module, "__dict__", {}).get("__file__")
            if file_name and name != "__main__" and Path(file_name).resolve() in sources:
                del sys.modules[name]
    _module_sources.update(sources)


def _is_called_by_script(frame: FrameType | None, script_name: str) -> bool:
    """Return whether the script called `frame`, other than through turnlink or an import, which runs only once."""
    while frame and not frame.f_globals.get("__name__", "").startswith(("turnlink.", "importlib._bootstrap")):
        if frame.f_code.co_filename == script_name:
            return True
        frame = frame.f_back
    return False


@cache
def _install_audit_hook() -> None:
    def record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (running_script := _running_script.get()) and not isinstance(arguments[0], int):
            script_name, opened_files = running_script
            if _is_called_by_script(sys._getframe().f_back, script_name):
                opened_files.append((Path(os.fsdecode(arguments[0])).resolve(), arguments[2]))

    sys.addaudithook(record_open_event)
