"""Compilation and execution of exported policies."""

import platform
import re
import subprocess
import sys

STRICT_C_COMMAND = ["cc", "-std=c89", "-pedantic", "-Wall", "-Wextra", "-Werror"]
C_BUILD_OPTIONS = [["-O0"], ["-O2", "-std=gnu99", "-march=native"]]
if platform.machine() == "x86_64":
    C_BUILD_OPTIONS += [["-mfpmath=387"], ["-mfpmath=387", "-O2", "-std=gnu99"]]
SELF_TEST_SUCCESS = "64 vectors, 0 mismatches\n"
SELF_TEST_FAILURE_PATTERN = re.compile(r"output 0: expected \S+, got .*64 vectors, [1-9]\d* mismatches", re.DOTALL)


def run_command(directory, *command, expected_status=0):
    """Run `command` in `directory`, check its exit status and that stderr is empty, and return its stdout."""
    process = subprocess.run(command, cwd=directory, text=True, capture_output=True)
    assert not process.stderr, process.stderr
    assert process.returncode == expected_status, process.stdout
    return process.stdout


def run_c_source(directory, source, *compiler_options):
    (directory / "policy.c").write_text(source)
    run_command(directory, *STRICT_C_COMMAND, *compiler_options, "policy.c", "-o", "policy")
    return run_command(directory, directory / "policy")


def run_self_tests(directory, suffix):
    """Return the self-test summary of each export with `suffix`. Java and node start slowly, so each runs once."""
    names = sorted(path.stem for path in directory.glob(f"*_policy.{suffix}"))
    if suffix == "py":
        lines = [run_command(directory, sys.executable, "-IS", f"{name}.py") for name in names]
    elif suffix == "java":
        calls = "".join(f"{name}.main(args);" for name in names)
        (directory / "All.java").write_text(f"class All {{ public static void main(String[] args) {{ {calls} }} }}")
        run_command(directory, "javac", "-Xlint:all", "-Werror", "All.java")
        lines = run_command(directory, "java", "All").splitlines()
    else:
        script = "for (const path of process.argv.slice(1)) console.log(require(path).selfTest() + ' mismatches')"
        lines = run_command(directory, "node", "-e", script, *(f"./{name}.{suffix}" for name in names)).splitlines()
    return dict(zip(names, (line.removeprefix("64 vectors, ").strip() for line in lines), strict=True))
