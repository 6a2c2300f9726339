"""Parsing a simulator's command line and locating its executable.

No shell interprets the command. Linux and macOS resolve it as `execvp` does. Windows would search neither the
simulator's working directory nor its PATH, and cmd.exe would reinterpret the arguments of a batch file, so this module
handles both.
"""

import errno
import os
import re
import shlex
import shutil
import string
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_IS_WINDOWS = sys.platform == "win32"
_BATCH_SUFFIXES = (".bat", ".cmd")
_EXECUTABLE_SUFFIXES = (".com", ".exe", *_BATCH_SUFFIXES)

# A single quote opens a string only at the start of an argument or after "=", so C:\Users\O'Neil is left unchanged.
_QUOTED_PATTERN = r"""\"((?:\\"|[^"])*)"|(?<![^\s=])'([^']*)'"""
_ARGUMENT_PATTERN = re.compile(rf"""(?:{_QUOTED_PATTERN}|[^\s"])+|(")""")
_CMD_SAFE_PATTERN = re.compile(r"[\w#$*+./:?@\\-]+")


class PopenArguments(NamedTuple):
    """The arguments to pass to `subprocess.Popen`."""

    command: Sequence[str]
    cwd: Path | None
    env: Mapping[str, str]


def split_command(command_line: str, is_windows: bool = _IS_WINDOWS) -> list[str]:
    """Split `command_line` into arguments.

    If `is_windows`, a backslash is literal unless it escapes a double quote inside a double-quoted string.
    """
    if not is_windows:
        return shlex.split(command_line)
    matches = list(_ARGUMENT_PATTERN.finditer(command_line))
    if any(match[3] for match in matches):
        raise ValueError(f"No closing quotation in the command {command_line!r}")
    return [re.sub(_QUOTED_PATTERN, _remove_quotes, match[0]) for match in matches]


def _remove_quotes(match: re.Match[str]) -> str:
    double_quoted, single_quoted = match.groups()
    return single_quoted or (double_quoted or "").replace('\\"', '"')


def format_shell_command(command: Sequence[str]) -> str:
    """Quote `command` for the platform's shell. cmd.exe treats & and ( literally only inside double quotes."""
    return " ".join(map(_quote_cmd_argument, command)) if _IS_WINDOWS else shlex.join(command)


def merge_environments(*environments: Mapping[str, str]) -> dict[str, str]:
    """Merge `environments`, with later ones taking precedence. Names are case-insensitive on Windows."""
    return {
        name.upper() if _IS_WINDOWS else name: value
        for environment in environments
        for name, value in environment.items()
    }


def find_executable(program: str, cwd: Path, search_path: str) -> Path | None:
    """Return the file that `program` resolves to, given a working directory `cwd` and a PATH of `search_path`."""
    has_directory = Path(program).name != program
    if not _IS_WINDOWS:
        executable = shutil.which(cwd / program if has_directory else program, path=search_path)
        return Path(executable) if executable else None
    # A virtual environment on Windows has only python.exe, and the system's python3.exe is a stub.
    program = "python" if program == "python3" else program
    has_suffix = program.lower().endswith((*_EXECUTABLE_SUFFIXES, ".py"))
    file_names = [program] if has_suffix else [program + suffix for suffix in _EXECUTABLE_SUFFIXES]
    directories = [cwd]
    if not has_directory:
        directories += [cwd / path_entry.strip('"') for path_entry in search_path.split(os.pathsep)]
    candidates = (directory / name for directory in directories for name in file_names)
    # Unlike Path.is_file, os.path.isfile never raises for an invalid path.
    return next(filter(os.path.isfile, candidates), None)


def build_popen_arguments(command: Sequence[str], cwd: Path | None, env: Mapping[str, str]) -> PopenArguments:
    """Return the arguments that run `command`. On Windows, resolve the executable and wrap scripts."""
    if not _IS_WINDOWS:
        return PopenArguments(command, cwd, env)
    directory = Path(cwd or "").absolute()
    if (executable := find_executable(command[0], directory, env.get("PATH", ""))) is None:
        raise FileNotFoundError(errno.ENOENT, f"{command[0]!r} was not found in {directory} or on the PATH")
    arguments = [str(executable), *command[1:]]
    if executable.suffix.lower() == ".py":
        return build_popen_arguments(["python", *arguments], cwd, env)
    if executable.suffix.lower() in _BATCH_SUFFIXES:
        return _build_cmd_arguments(arguments, directory, env)
    return PopenArguments(arguments, cwd, env)


def _build_cmd_arguments(arguments: Sequence[str], working_directory: Path, env: Mapping[str, str]) -> PopenArguments:
    """Build the cmd.exe call for a batch file. `arguments` are passed in variables, to prevent their expansion."""
    if any(character in argument for argument in arguments for character in '"\r\n'):
        raise OSError(
            errno.EINVAL,
            f"a batch file's arguments cannot contain double quotes or line breaks, got {list(arguments[1:])}; "
            "pass such values in `env`",
        )
    variables = {f"TURNLINK_WORD_{index}": _quote_cmd_argument(argument) for index, argument in enumerate(arguments)}
    command_line = " ".join(f"%{name}%" for name in variables)
    shell = env.get("COMSPEC", "cmd.exe")
    return PopenArguments(
        f'"{shell}" /d /v:off /s /c "{command_line}"', to_mapped_drive_path(working_directory), {**env, **variables}
    )


def _quote_cmd_argument(argument: str) -> str:
    """Quote `argument` for cmd.exe, doubling trailing backslashes so that they do not escape the closing quote."""
    return argument if _CMD_SAFE_PATTERN.fullmatch(argument) else '"' + re.sub(r"(\\+)$", r"\1\1", argument) + '"'


def to_mapped_drive_path(directory: Path) -> Path:
    """Convert a UNC `directory` to a path on a mapped drive, and return any other path unchanged.

    cmd.exe does not support a UNC working directory, and `Path.resolve` turns a mapped drive into one.
    """
    if not directory.drive.startswith("\\\\"):
        return directory
    for drive in (Path(f"{letter}:/") for letter in string.ascii_uppercase):
        # Unlike Path.is_dir, os.path.isdir never raises for a disconnected drive.
        if os.path.isdir(drive) and directory.is_relative_to(drive.resolve()):  # noqa: PTH112
            return drive / directory.relative_to(drive.resolve())
    raise OSError(
        f"cmd.exe cannot use the working directory {directory}; map the share to a drive letter with `net use`"
    )
