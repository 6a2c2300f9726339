"""Wall time of the command line: `python commands.py [growth | steps | faults | studies]...`.

If the environment variable RELEASED is the path of another version's `turnlink`, `studies` also times that version's
default study with in-process coupling.
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time

from common import (
    EXAMPLES_DIRECTORY,
    REPOSITORY_ROOT,
    TURNLINK_EXECUTABLE,
    format_set_options,
    print_table,
    select_benchmarks,
    time_command,
)

DISCONNECT_MESSAGE = "disconnected"


def time_turnlink(*arguments, env=None):
    """Return the wall seconds of `turnlink` with `arguments`."""
    return time_command(TURNLINK_EXECUTABLE, *arguments, env=env).wall_seconds


def benchmark_steps():
    """Time each single-step command, as the faster of two runs. Later commands read the outputs of earlier ones."""
    pipe_simulator = f"simulator={{command: [python, {EXAMPLES_DIRECTORY}/python/bare.py, --pipe], pipe: true}}"
    skirmish_study = EXAMPLES_DIRECTORY / "python/skirmish.study.yaml"
    train_skirmish = ["train", skirmish_study, "--out", "s.json", "--set", "budget=200"]
    commands = {
        "--help": ["--help"],
        "simulate, 10 episodes": ["simulate", "assault", "--episodes", 10],
        "simulate, 50,000 episodes": ["simulate", "crossing", "--episodes", 50_000, "--out", "big.csv"],
        "simulate valley, 10 episodes": ["simulate", "valley", "--episodes", 10],
        "train, 2,000 episodes": ["train", "standoff", "--set", "budget=2000", "--out", "p.json"],
        "evaluate, 2,000 episodes": ["evaluate", "standoff", "p.json"],
        "record 200 episodes": ["simulate", "standoff", "--episodes", 200, "--policy", "p.json", "--record", "r.npz"],
        "playback of 200 episodes": ["playback", "r.npz", "p.json", "--out", "d.csv"],
        "export": ["export", "p.json"],
        "ask": ["ask", "p.json", "targets=1:"],
        "study --dry-run": ["study", "assault", "--dry-run"],
        "train a Python simulator, 200 episodes": train_skirmish,
        "train a Python simulator through the pipe, 200 episodes": [*train_skirmish, "--set", pipe_simulator],
    }
    return {label: min(time_turnlink(*arguments) for _ in range(2)) for label, arguments in commands.items()}


def benchmark_studies():
    """Time complete studies, with an empty and a populated compilation cache."""
    cold_cache_env = os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=".")}
    snakemake = [sys.executable, "-m", "snakemake", "-s", REPOSITORY_ROOT / "Snakefile"]
    timings = {}
    if released_executable := os.environ.get("RELEASED"):
        command = [released_executable, "study", "assault", "--set=coupling=in-process", "--out", "released"]
        timings["study assault, released version, in process"] = time_command(*command).wall_seconds
    return timings | {
        "planning 304 jobs": time_command(*snakemake, "-n", "--config", "repeats=25").wall_seconds,
        "study assault, cold cache": time_turnlink("study", "assault", "--out", "cold", env=cold_cache_env),
        "study assault": time_turnlink("study", "assault", "--out", "warm"),
        "study assault, already up to date": time_turnlink("study", "assault", "--out", "warm"),
        "replay": time_turnlink("replay", "warm", 20_000),
        "study evasion": time_turnlink("study", "evasion", "--out", "evasion"),
    }


def benchmark_growth():
    """Time a small study, then one with 10 times the cases and the repeats, and so 100 times the test episodes."""
    timings = {}
    for scale in (1, 10):
        case_count = 2000 * scale
        repeat_count = 3 * scale
        overrides = {
            "budget": 200,
            "rules": "[]",
            "learners": "{adaptive: }",
            "coupling": "in-process",
            "repeats": repeat_count,
            "test_episodes": case_count,
            "cases": f"{{train: {case_count}, validation: {case_count}}}",
        }
        wall_seconds = time_turnlink("study", "evasion", "--out", scale, *format_set_options(overrides))
        peak_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        label = f"{repeat_count} repeats of {case_count:,} cases, peak {peak_megabytes:.0f} MB per process"
        timings[label] = wall_seconds
    return timings


@contextlib.contextmanager
def start_turnlink(*arguments):
    """Yield a `turnlink` process with piped standard error, and kill it at the end of the block."""
    with subprocess.Popen([TURNLINK_EXECUTABLE, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def measure_detection_latency(killed_role):
    """Kill the "simulator" or the "learner" during training, and return the seconds until the other one reports it."""
    train_arguments = ["train", "assault", "--set=budget=1000000", "--out", f"{killed_role}.json"]
    with start_turnlink(*train_arguments, "--bind", "tcp://127.0.0.1:*") as learner:
        endpoint = learner.stderr.readline().split()[-1]
        with start_turnlink("simulator", "assault", "--connect", endpoint) as simulator:
            learner.stderr.readline()  # the first progress line shows that training has started
            killed, survivor = (simulator, learner) if killed_role == "simulator" else (learner, simulator)
            killed.kill()
            start_time = time.perf_counter()
            for line in survivor.stderr:
                if DISCONNECT_MESSAGE in line:
                    return time.perf_counter() - start_time
    sys.exit(f"the killed {killed_role} was not reported; expected {DISCONNECT_MESSAGE!r} on standard error")


def benchmark_faults():
    return {f"detecting a killed {role}": measure_detection_latency(role) for role in ("simulator", "learner")}


def main():
    # `growth` is first because its peak memory is the maximum over all child processes so far.
    benchmarks = {
        "growth": benchmark_growth,
        "steps": benchmark_steps,
        "faults": benchmark_faults,
        "studies": benchmark_studies,
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for benchmark in select_benchmarks(benchmarks):
            print_table(("command", "wall s"), [(label, f"{seconds:.2f}") for label, seconds in benchmark().items()])


if __name__ == "__main__":
    main()
