"""The process that a study launches for a built-in simulator. Its only argument holds the settings as JSON."""

import json
import sys

from ...common.process import initialize_process


def run_built_in_simulator(settings_json: str) -> None:
    """Run a simulator client. `settings_json` has the keys `scenarios`, `batch` (size) and `connections` (count)."""
    from ...bridge import TurnlinkError, run_batch_client
    from ...simulator import ScenarioSet

    settings = json.loads(settings_json)
    try:
        scenarios = ScenarioSet(settings["scenarios"])
        run_batch_client([scenarios.create_simulator(settings["batch"]) for _ in range(settings["connections"])])
    except TurnlinkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    initialize_process()
    run_built_in_simulator(*sys.argv[1:])
