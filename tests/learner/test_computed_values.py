"""A proportional controller as one typed rule with a computed value."""

import numpy as np
import pytest

from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.bridge.errors import TurnlinkError
from turnlink.learner.loading.controllers import Controller, resolve_policy
from turnlink.learner.loading.policy_files import load_policy, save_policy

PARAMETERS = {
    "flow": {"default": 1, "low": 0, "high": 10},
    "gear": {"default": 0, "choices": [0, 2, 5]},
    "count": {"default": 0, "low": 0, "high": 4, "whole": True},
}
LEVELS = [1, 3.25, 4.5, 20, np.nan, np.inf]


def run_episode(rng):
    for level in LEVELS:
        yield {"level": [level]}
    return (0,), None


@pytest.mark.parametrize("suffix", [".json", ".txt"])
@pytest.mark.parametrize(
    ("assignment", "expected_values"),
    [
        ("flow = tune(2, 0, 9) * (level - tune(3, -5, 5))", [0, 0.5, 3, 10, 1, 10]),
        ("flow = 4 - tune(-2, -5, 0) * level.or_2", [6, 10, 10, 10, 8, 8]),
        ("gear = level - 0.5", [0, 2, 5, 5, 0, 5]),
        ("count = level / 2 + 0.1", [1, 2, 2, 4, 0, 4]),
        ("flow = previous_flow + 2", [3, 5, 7, 9, 10, 10]),
    ],
)
def test_computed_value_is_projected_and_survives_saving(tmp_path, assignment, expected_values, suffix):
    simulator = ScriptedSimulator(run_episode, 1, agents=["level"], parameters=PARAMETERS, outcomes=["score"])
    arena = make_simulator_arena(simulator, 2)
    (tmp_path / "typed.txt").write_text(f"ALWAYS {assignment}\n", encoding="utf-8")
    policy = Controller(tmp_path / "typed.txt").build_policy_for_simulator(arena.description)
    save_policy(policy, tmp_path / f"saved{suffix}")
    saved_policy = load_policy(tmp_path / f"saved{suffix}")
    assert arena.play(policy, 1, record=True).turns.outputs[0].tolist() == expected_values
    assert arena.play(saved_policy, 1, record=True).turns.outputs[0].tolist() == expected_values
    assert saved_policy.lines() == policy.lines()


def test_rules_that_were_loaded_without_a_simulator_take_its_ranges(tmp_path):
    simulator = ScriptedSimulator(run_episode, 1, agents=["level"], parameters=PARAMETERS, outcomes=["score"])
    arena = make_simulator_arena(simulator, 1)
    (tmp_path / "valid.txt").write_text("ALWAYS flow = 2 * (level - 3)\n", encoding="utf-8")
    (tmp_path / "invalid.txt").write_text("ALWAYS gear = 3\n", encoding="utf-8")
    policy = resolve_policy(load_policy(tmp_path / "valid.txt"), arena.description)
    assert arena.play(policy, 1, record=True).turns.outputs[0].tolist() == [0, 0.5, 3, 10, 1, 10]
    with pytest.raises(TurnlinkError, match=r"gear must be one of \[0, 2, 5\], not 3"):
        resolve_policy(load_policy(tmp_path / "invalid.txt"), arena.description)
