"""Tests of parsing and launching simulator commands on each platform."""

import json
import os
import shlex
from pathlib import Path

import pytest

from tests.support.processes import TOY_COMMAND, windows_only
from turnlink.bridge import LaunchConfig, PeerError, SimulatorServer, TurnlinkError
from turnlink.bridge.process.commands import split_command, to_mapped_drive_path
from turnlink.bridge.process.managed_process import describe_exit_status, is_external_kill
from turnlink.common.process import build_path_environment

ECHO_PROGRAM = "import json, sys; json.dump(sys.argv[1:], open('arguments.json', 'w')); print('Zoë 模型')"


def capture_launch_error(command, cwd, **options):
    """Launch `command`, which must exit without sending a hello message, and return the error message."""
    with (
        pytest.raises(PeerError) as error_info,
        SimulatorServer(
            launch_config=LaunchConfig(command, cwd=cwd, env=build_path_environment(), **options)
        ) as server,
    ):
        _ = server.description
    return str(error_info.value)


@pytest.mark.parametrize(
    ("command_line", "arguments"),
    [
        (r"C:\models\new\sim.exe --out C:\out\ -v", [r"C:\models\new\sim.exe", "--out", "C:\\out\\", "-v"]),
        (r'"C:\Program Files\R\Rscript.exe" .\model.R', [r"C:\Program Files\R\Rscript.exe", r".\model.R"]),
        (r'run.bat --data="D:\my data\"', ["run.bat", "--data=D:\\my data\\"]),
        (r"\\lab\share\sim C:\O'Neil\a C:\O'Neil\b", [r"\\lab\share\sim", r"C:\O'Neil\a", r"C:\O'Neil\b"]),
    ],
)
def test_backslash_is_literal_on_windows(command_line, arguments):
    assert split_command(command_line, is_windows=True) == arguments


@pytest.mark.parametrize(
    "command_line",
    ["python  model.py", "./sim 'a b' \"c d\" --x='e f' '' \"\"", """python -c 'print("a")'""", r'say "a \"b\" c" #'],
)
def test_posix_command_splits_identically_on_windows(command_line):
    assert split_command(command_line, is_windows=True) == shlex.split(command_line)
    assert split_command(command_line, is_windows=False) == shlex.split(command_line)


@pytest.mark.parametrize("is_windows", [False, True])
def test_unclosed_quote_is_rejected(is_windows):
    with pytest.raises(ValueError, match="No closing quotation"):
        split_command('sim "a b', is_windows)


@pytest.mark.parametrize("program", ["python", "python3"])
def test_arguments_and_output_are_passed_verbatim(tmp_path, program):
    (directory := tmp_path / "Zoë & 模型").mkdir()
    arguments = ["a b", 'c"d', "%PATH% $HOME", "e&f", "C:\\g h\\", "", "é模"]
    assert "| Zoë 模型" in capture_launch_error([program, "-c", ECHO_PROGRAM, *arguments], directory)
    assert json.loads((directory / "arguments.json").read_text()) == arguments


def test_error_names_missing_executable(tmp_path):
    with pytest.raises(TurnlinkError, match="cannot start the simulator `nothing-here`"):
        SimulatorServer(launch_config=LaunchConfig(["nothing-here"], cwd=tmp_path))


def test_windows_exit_status_is_described():
    assert describe_exit_status(3221225781) == "exited with status 0xC0000135 (a required DLL was not found)"


def test_external_kill_is_distinguished_from_crash():
    assert is_external_kill(0xC000013A)
    assert is_external_kill(137)
    assert not is_external_kill(0xC0000005)


@windows_only("batch files")
@pytest.mark.parametrize("program", ["my run.bat", "my run", "./my run.bat", r".\MY RUN.BAT", "echo.py"])
def test_script_in_working_directory_receives_literal_arguments(tmp_path, program):
    (directory := tmp_path / "Zoë & Co (1)").mkdir()
    (directory / "echo.py").write_text(ECHO_PROGRAM, encoding="utf-8")
    (directory / "my run.bat").write_text("@python echo.py %*\n")
    arguments = ["plain", "a b", "c&d", "e|f>g", "level=3", "C:\\h i\\", "", "é"]
    assert "| Zoë 模型" in capture_launch_error([program, *arguments], directory)
    assert json.loads((directory / "arguments.json").read_text()) == arguments


@windows_only("batch files")
def test_double_quote_in_batch_file_argument_is_rejected(tmp_path):
    (tmp_path / "run.bat").write_text("@exit /b 0\n")
    with pytest.raises(TurnlinkError, match="cannot contain double quotes"):
        SimulatorServer(launch_config=LaunchConfig(["run.bat", 'a"b'], cwd=tmp_path))


@windows_only("names that differ only in case")
def test_path_variable_name_is_case_insensitive(tmp_path):
    (tmp_path / "toy.cmd").write_text('@python "%TOY%"\n')
    environment = {"Path": f"{tmp_path};{os.environ['PATH']}", "TOY": TOY_COMMAND[1]}
    with SimulatorServer(launch_config=LaunchConfig(["toy"], env=environment), deadline=60) as server:
        assert server.description.name == "toy"


@windows_only("drive letters")
def test_unc_path_is_converted_to_mapped_drive(monkeypatch):
    share = Path(r"\\lab\models")
    monkeypatch.setattr(Path, "resolve", lambda path: share if path.drive == "C:" else path)
    assert to_mapped_drive_path(share / "sim") == Path(r"C:\sim")
    with pytest.raises(OSError, match="map the share to a drive letter"):
        to_mapped_drive_path(Path(r"\\lab\other\sim"))
