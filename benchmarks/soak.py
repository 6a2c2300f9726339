"""Soak test that counts lost simulator connections, with twice as many jobs as cores.

A hung simulator times out at the study's `deadline`, and so counts as lost.
"""

import argparse
import io
import logging
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from common import TURNLINK_EXECUTABLE, print_table
from tests.support.paths import SIMULATORS
from turnlink.bridge import TurnlinkError
from turnlink.common.process import initialize_process
from turnlink.workflows import load_study, train

CONNECTION_LOSS_PATTERN = re.compile("will be retried|was dropped|has disconnected|past the deadline|was refused")
JOB_COUNT = 2 * (os.cpu_count() or 1)
TIMEOUT_SECONDS = 120
TOY_SIMULATOR = {"command": [sys.executable, str(SIMULATORS / "toy.py")]}
SHORT_WORKLOADS = [  # each sends about 1,000 small messages at full speed
    ("evasion", {"budget": 100, "batch": 1}),
    ("assault", {"budget": 40, "batch": 4}),
    ("evasion", {"budget": 200, "scenario": None, "simulator": TOY_SIMULATOR}),
]


class SoakResult(NamedTuple):
    """`output` is the policy's fingerprint or the study's episodes.csv, or None if the run failed."""

    log_text: str
    output: bytes | None


def run_short_training(run_index):
    study_name, overrides = SHORT_WORKLOADS[run_index % len(SHORT_WORKLOADS)]
    log_stream = io.StringIO()
    logging.getLogger("turnlink").handlers = [logging.StreamHandler(log_stream)]
    try:
        study = load_study(study_name, overrides | {"deadline": TIMEOUT_SECONDS, "learners": {"adaptive": "strategy"}})
        policy = train(study)
        return SoakResult(log_stream.getvalue(), policy.compute_fingerprint())
    except TurnlinkError as error:
        return SoakResult(str(error), None)
    finally:
        print(log_stream.getvalue(), end="", file=sys.stderr)


def run_default_study():
    with tempfile.TemporaryDirectory() as output_directory:
        options = [f"--cores={JOB_COUNT}", f"--set=deadline={TIMEOUT_SECONDS}", "--out", output_directory]
        process = subprocess.run([TURNLINK_EXECUTABLE, "study", "assault", *options], capture_output=True, text=True)
        print(process.stderr.splitlines()[-1], file=sys.stderr, flush=True)
        output = None if process.returncode else Path(output_directory, "episodes.csv").read_bytes()
    return SoakResult(process.stderr, output)


def summarize_results(label, results):
    loss_count = sum(bool(CONNECTION_LOSS_PATTERN.search(result.log_text)) for result in results)
    outputs = [result.output for result in results]
    return label, len(results), loss_count, outputs.count(None), len(set(outputs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training_count", type=int, help="the number of short training runs")
    parser.add_argument("study_count", type=int, help="the number of complete default studies")
    options = parser.parse_args()
    with ProcessPoolExecutor(JOB_COUNT, initializer=initialize_process) as pool:
        results_by_label = {"short runs": list(pool.map(run_short_training, range(options.training_count)))}
    results_by_label["default studies"] = [run_default_study() for _ in range(options.study_count)]
    rows = [summarize_results(label, results) for label, results in results_by_label.items() if results]
    print_table(("workload", "runs", "lost a simulator", "failed", "distinct results"), rows)


if __name__ == "__main__":
    main()
