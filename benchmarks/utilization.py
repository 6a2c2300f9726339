"""How busy turnlink keeps the workers of a slow simulator, which sleeps instead of computing.

    python benchmarks/utilization.py study                            a whole study, and its forecast
    python benchmarks/utilization.py run --workers 32 --budget 1000   one training run
    python benchmarks/utilization.py stress --runs 1000               short runs that share a pool, with no sleeping

The busy share is the episodes' total duration, divided by `workers` times the span from the first to the last episode.
"""

import argparse
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from common import TURNLINK_EXECUTABLE

STRESS_EPISODES = 12
STRESS_TIMEOUT_SECONDS = 120


def write_study(directory, options):
    """Write the study and its simulator to a subdirectory of `directory`, and return the study's path."""
    project = directory / "project"
    project.mkdir()
    shutil.copy(Path(__file__).with_name("sleeping_simulator.py"), project)
    environment = {
        "EVENT_LOG": directory / "events.log",
        "START_SECONDS": options.start_seconds,
        "EPISODE_SECONDS": options.episode_seconds,
        "UNEQUAL": int(options.unequal),
    }
    simulator = {"command": ["python", "-S", "sleeping_simulator.py"], "pipe": True, "workers": options.workers}
    simulator["env"] = {name: str(value) for name, value in environment.items()}
    settings = {"simulator": simulator, "budget": options.budget, "learners": {"adaptive": {}}}
    (project / "study.yaml").write_text(json.dumps(settings))
    return project / "study.yaml"


def read_events(directory):
    """Return the number of simulator starts, and the process id, start time and end time of each episode."""
    rows = [line.split() for line in (directory / "events.log").read_text().splitlines()]
    episodes = [(pid, float(start), float(end)) for kind, pid, start, end in rows if kind == "episode"]
    return len(rows) - len(episodes), episodes


def measure_command(directory, options):
    command_name, output_name = ("study", "results") if options.mode == "study" else ("train", "policy.json")
    command = [TURNLINK_EXECUTABLE, command_name, write_study(directory, options), "--out", directory / output_name]
    command += [f"--set={assignment}" for assignment in options.set]
    command += ["--scheduler", options.scheduler] if options.scheduler else []
    start_time = time.monotonic()
    process = subprocess.run(command, capture_output=True, text=True)
    wall_seconds = time.monotonic() - start_time
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    start_count, episodes = read_events(directory)
    pids, start_times, end_times = zip(*episodes, strict=True)
    busy_share = (sum(end_times) - sum(start_times)) / (max(end_times) - min(start_times)) / options.workers
    print(f"busy share  {busy_share:.0%} of {options.workers} workers, in {len(episodes)} episodes")
    print(f"starts      {start_count}, of which {len(set(pids))} ran an episode")
    if forecast := re.search(r"up to ([\d,]+) episodes.*expect about ([\d.]+ \w+)", process.stderr):
        print(f"forecast    {forecast[2]}, for up to {forecast[1]} episodes")
    print(f"wall time   {wall_seconds:.0f} s")


class RaisingHandler(logging.Handler):
    def emit(self, record):
        raise RuntimeError(f"unexpected warning: {record.getMessage()}")


def run_short_job(relay_address, worker_count, priority):
    """Join the pool, run a few episodes and leave, as a job does. Return their traces. A dropped simulator raises."""
    import numpy as np

    from turnlink.bridge.conformance.tracing import trace_episodes
    from turnlink.bridge.server.relayed_server import RelayedServer

    logging.getLogger("turnlink").handlers = [RaisingHandler(logging.WARNING)]
    with RelayedServer(relay_address, worker_count, priority) as server:
        return tuple(trace_episodes(server, np.arange(STRESS_EPISODES, dtype=np.int32), {}, max_turns=10))


def run_stress_test(directory, options):
    from turnlink.bridge.server.relay import Relay
    from turnlink.workflows import load_study
    from turnlink.workflows.execution.launcher import PoolLauncher

    options.start_seconds = options.episode_seconds = 0
    relay = Relay(launcher=PoolLauncher(load_study(write_study(directory, options))))
    stop_event = threading.Event()

    def run_relay():
        while not stop_event.is_set():
            relay.forward_messages()
        relay.close()

    relay_thread = threading.Thread(target=run_relay, daemon=True)
    relay_thread.start()
    job_count = 3 * os.process_cpu_count()
    executor = ProcessPoolExecutor(job_count, get_context("spawn"))
    try:
        futures = [
            executor.submit(run_short_job, relay.address, options.workers, run % 3) for run in range(options.runs)
        ]
        results = {future.result(STRESS_TIMEOUT_SECONDS) for future in futures}
    finally:
        executor.kill_workers()
        stop_event.set()
        relay_thread.join(STRESS_TIMEOUT_SECONDS)
    start_count, episodes = read_events(directory)
    print(f"{options.runs} runs, {job_count} at once: {len(episodes)} episodes, {start_count} starts")
    if len(results) > 1 or len(episodes) != options.runs * STRESS_EPISODES or start_count > options.workers:
        sys.exit("the runs differ, or an episode or a worker was lost")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", nargs="?", default="study", choices=["study", "run", "stress"])
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--budget", type=int, default=30)
    parser.add_argument("--episode-seconds", type=float, default=1.0)
    parser.add_argument("--start-seconds", type=float, default=2.0)
    parser.add_argument("--unequal", action="store_true", help="make a tenth of the episodes ten times as long")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to turnlink")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="passed to turnlink; --workers is the cluster's total")
    parser.add_argument("--runs", type=int, default=1000, help="the number of runs of the stress test")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="a new directory for the event log and results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.keep or Path(temporary_directory)).resolve()
        directory.mkdir(exist_ok=True)
        (run_stress_test if options.mode == "stress" else measure_command)(directory, options)


if __name__ == "__main__":
    main()
