"""Training time of the default method: over ZeroMQ and in process, and split between simulator and learner."""

import sys
import tempfile
from pathlib import Path

from common import TURNLINK_EXECUTABLE, print_table, profile_simulator, time_command
from turnlink.workflows import load_study, train

WARM_UP_BUDGET = 200


def compare_couplings(output_directory):
    """Time `turnlink train` with each coupling, and check that both produce the same policy file."""
    timings = {}
    policy_contents = set()
    for coupling, core_count in (("in-process", 1), ("zeromq", 2)):
        policy_path = Path(output_directory, f"{coupling}.json")
        command = [TURNLINK_EXECUTABLE, "train", "assault", "--set", f"coupling={coupling}", "--out", policy_path]
        time_command(*command, "--set", f"budget={WARM_UP_BUDGET}")
        timings[coupling, core_count] = time_command(*command, core_count=core_count)
        policy_contents.add(policy_path.read_bytes())
    if len(policy_contents) > 1:
        sys.exit("coupling=in-process and coupling=zeromq produced different policy files; expected identical bytes")
    in_process_seconds = timings["in-process", 1].cpu_seconds
    rows = [
        (coupling, core_count, f"{wall_seconds:.1f}", f"{cpu_seconds:.1f}", f"{cpu_seconds / in_process_seconds:.2f}")
        for (coupling, core_count), (wall_seconds, cpu_seconds) in timings.items()
    ]
    print_table(("coupling", "cores", "wall s", "CPU s", "CPU relative to in-process"), rows)


def profile_training(view_name):
    """Return a table row with the wall seconds of in-process training inside the simulator and outside it."""
    study = load_study("assault", {"coupling": "in-process", "learners": {"adaptive": {"view": view_name}}})
    train(study.model_copy(update={"budget": WARM_UP_BUDGET}))
    with profile_simulator() as profile:
        train(study)
    return view_name, f"{profile.simulator_seconds:.1f}", f"{profile.total_seconds - profile.simulator_seconds:.1f}"


def main():
    with tempfile.TemporaryDirectory() as output_directory:
        compare_couplings(output_directory)
    print_table(("view", "simulator s", "learner s"), [profile_training(view_name) for view_name in ("agent", "team")])


if __name__ == "__main__":
    main()
