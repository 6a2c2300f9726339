"""Timing, command-line and output helpers for all benchmarks."""

import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from turnlink.common.process import limit_blas_threads

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
TURNLINK_EXECUTABLE = str(Path(sys.executable).with_name("turnlink"))

limit_blas_threads()
# Makes tests.support importable. benchmarks/ stays first, because the root also has `common` and `simulator`.
sys.path.insert(1, str(REPOSITORY_ROOT))


class Timing(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


def measure_throughput(workload, repeat_count=3):
    """Return the highest throughput per CPU second of `repeat_count` calls of `workload`, after one warm-up call.

    `workload` returns the number of items that it processed.
    """
    workload()
    throughputs = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        item_count = workload()
        throughputs.append(item_count / (time.process_time() - start_time))
    return max(throughputs)


def get_child_cpu_seconds():
    """Return the total user and system CPU seconds of the child processes that have exited."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(*command, core_count=None, env=None):
    """Run `command` and return its `Timing`, including child processes. If it fails, exit with its output.

    With `core_count`, the command is pinned to the first `core_count` available cores.
    """

    def set_cpu_affinity():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])

    start_time = time.perf_counter()
    start_cpu_seconds = get_child_cpu_seconds()
    process = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=env,
        preexec_fn=set_cpu_affinity if core_count else None,
    )
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return Timing(time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu_seconds)


@contextmanager
def profile_simulator():
    """Yield the `total_seconds` of a block, and the `simulator_seconds` spent in this process's grid simulator."""
    from turnlink.simulator.grid.simulator import GridSimulator

    original_step = GridSimulator.step
    profile = SimpleNamespace(simulator_seconds=0.0)
    start_time = time.perf_counter()

    def time_step(simulator, request):
        step_start_time = time.perf_counter()
        response = original_step(simulator, request)
        profile.simulator_seconds += time.perf_counter() - step_start_time
        return response

    with patch.object(GridSimulator, "step", time_step):
        yield profile
    profile.total_seconds = time.perf_counter() - start_time


def select_benchmarks(benchmarks):
    """Return the values of `benchmarks` whose keys are named on the command line, or all of them if none is named."""
    names = sys.argv[1:] or list(benchmarks)
    for name in names:
        if name not in benchmarks:
            sys.exit(f"unknown benchmark {name!r}; expected one of: {', '.join(benchmarks)}")
    return [benchmarks[name] for name in names]


def format_set_options(overrides):
    """Return the `--set` options for `overrides`, which maps study keys to values."""
    return [f"--set={key}={value}" for key, value in overrides.items()]


def print_table(header, rows):
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print("", "| " + " | ".join(header) + " |", "|" + "---|" * len(header), sep="\n")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
