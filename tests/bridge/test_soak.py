"""A stress test that runs every kind of simulator concurrently on two cores."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.examples import build_example
from tests.support.paths import EXAMPLES
from tests.support.processes import SIMULATOR_LOSS_PATTERN, TOY_COMMAND, TURNLINK_COMMAND, start_process

REPEAT_COUNT = 2


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
@pytest.mark.extended
def test_oversubscribed_cores_cause_no_simulator_loss(tmp_path_factory, tmp_path):
    (tmp_path / "toy.yaml").write_text(f"simulator: {{command: {TOY_COMMAND}}}\nbudget: 2000")
    pipe_setting = "simulator={command: [python, bare.py, --pipe], pipe: true}"
    arguments_by_name = {
        "built-in": ["evasion", "--set=budget=600", "--set=batch=1"],
        "batched": ["assault", "--set=budget=600", "--set=batch=8"],
        "bare": [tmp_path / "toy.yaml"],
        "python": [EXAMPLES / "python/skirmish.study.yaml", "--set=budget=60", "--set=simulator.workers=2"],
        "pipe": [EXAMPLES / "python/skirmish.study.yaml", "--set=budget=60", "--set", pipe_setting],
        "c": [build_example("c", tmp_path_factory) / "skirmish.study.yaml", "--set=budget=200"],
        "java": [build_example("java", tmp_path_factory) / "skirmish.study.yaml", "--set=budget=100"],
    }
    cores = sorted(os.sched_getaffinity(0))[:2]
    pinned_command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *TURNLINK_COMMAND]
    command = [*pinned_command, "train", "--deadline=60", "--set=learners={adaptive: strategy}"]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                start_process(
                    *command, *arguments, "--out", tmp_path / f"{name}-{repeat}.json", stdin=subprocess.DEVNULL
                )
            )
            for name, arguments in arguments_by_name.items()
            for repeat in range(REPEAT_COUNT)
        ]
        for process in processes:
            output = process.stdout.read()
            assert process.wait() == 0, output
            assert not SIMULATOR_LOSS_PATTERN.search(output), output
    for name in arguments_by_name:
        assert len({(tmp_path / f"{name}-{repeat}.json").read_bytes() for repeat in range(REPEAT_COUNT)}) == 1
