"""`turnlink simulator`: a built-in simulator as a client of a learner."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...bridge import run_batch_client
from ...simulator import load_scenario
from ..report.descriptions.scenarios import build_scenario_documentation


def run_simulator(
    scenario: str | Path,
    endpoint: str | None = None,
    overrides: Mapping[str, Any] = {},
    batch: int | None = None,
    deadline: float | None = None,
    keys: Path | None = None,
) -> None:
    """Run episodes of `scenario` for a learner, until the learner sends a stop request.

    Args:
        scenario: The file or built-in name of a scenario.
        endpoint: The learner's endpoint. The default is `$TURNLINK_ENDPOINT`.
        overrides: New values for the scenario's settings, by dotted path.
        batch: The batch size, which is the number of concurrent episodes.
        deadline: The response timeout in seconds.
        keys: The simulator's CURVE key directory.
    """
    scenario_settings = load_scenario(scenario, overrides)
    simulators = [scenario_settings.create_simulator(batch), scenario_settings.create_simulator(batch)]
    about, meanings = build_scenario_documentation(scenario_settings)
    for simulator in simulators:
        simulator.description = replace(simulator.description, about=about, meanings=meanings)
    run_batch_client(simulators, endpoint, deadline, keys)
