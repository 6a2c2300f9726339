"""Tests of the Gymnasium and PettingZoo adapters in a model's own environment. test_fmu.py tests the FMU adapter."""

import pytest

from tests.support.paths import ROOT
from tests.support.processes import ADAPTERS_COMMAND, TURNLINK_COMMAND
from tests.support.scenarios import make_schedule
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner


def run_adapter(command):
    """Return the description and the scores of the simulator that `command` starts."""
    launch_config = LaunchConfig(command, cwd=ROOT / "tests/support/simulators")
    with SimulatorServer(launch_config=launch_config) as server:
        outcomes = EpisodeRunner(server).run_episodes(Constant(), make_schedule(2)).outcomes
        return server.description, outcomes["score"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["gymnasium", "Pendulum-v1", "--max-episode-steps", "5", "--set", "g=9", "--factor", "g=[9, 10]"],
        ["pettingzoo", "environments", "--set", "use_aec=true"],
    ],
    ids=["gymnasium", "pettingzoo"],
)
def test_standalone_adapter_plays_same_episodes_as_turnlink_command(arguments):
    description, scores = run_adapter([*ADAPTERS_COMMAND, *arguments])
    expected_description, expected_scores = run_adapter([*TURNLINK_COMMAND, *arguments])
    assert description == expected_description
    assert scores == pytest.approx(expected_scores)
