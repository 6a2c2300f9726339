"""Saving, loading and playback of recordings."""

import numpy as np
import pytest

from tests.support.policies import make_random_network
from tests.support.processes import run_turnlink
from tests.support.scenarios import are_columns_equal, make_runner, make_scenario_arena, make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.learner import Recording, save_policy
from turnlink.learner.policies import Constant, Decision


@pytest.mark.parametrize(("view", "decide_every"), [("agent", 1), ("team", 3)])
def test_playback_reproduces_the_recorded_decisions(tmp_path, view, decide_every):
    policy = make_random_network(make_scenario_arena("assault", 1, view=view).signature)
    runner = make_runner("assault", 4, decide_every=decide_every)
    Recording.from_rollout(runner, policy, make_schedule(9)).save(tmp_path / "run.npz")
    recording = Recording.load(tmp_path / "run.npz")
    assert are_columns_equal(recording.outcomes, runner.run_episodes(policy, make_schedule(9)).outcomes)
    np.testing.assert_equal(recording.replay_states_to_policy(policy).turns, recording.turns)
    assert np.unique(recording.turns.turn % decide_every).tolist() == [0]
    other_policy_turns = recording.replay_states_to_policy(make_random_network(policy.signature, seed=1)).turns
    assert other_policy_turns.row_count == recording.turns.row_count
    assert not np.allclose(other_policy_turns.outputs, recording.turns.outputs)


@pytest.mark.slow
def test_playback_command_replays_a_recording_and_rejects_a_truncated_one(tmp_path):
    policy_path = tmp_path / "policy.json"
    recording_path = tmp_path / "run.npz"
    save_policy(make_random_network(make_scenario_arena("evasion", 1, ("turn",)).signature), policy_path)
    simulation = run_turnlink(
        "simulate", "evasion", "--episodes", 3, "--policy", policy_path, "--record", recording_path
    )
    header, *rows = run_turnlink("playback", recording_path, policy_path).stdout.splitlines()
    assert header == "episode,decision_turn,agent,rule,input.bearing,input.distance,input.pursuer_speed,turn"
    assert len(rows) == sum(int(line.split(",")[-1]) for line in simulation.stdout.splitlines()[1:])
    recording_path.write_bytes(recording_path.read_bytes()[:900])
    result = run_turnlink("playback", recording_path, policy_path, expect_failure=True)
    assert "not a complete turnlink recording" in result.stderr


class BufferReusingPolicy(Constant):
    """Returns the turn index, always in the same array."""

    outputs = np.zeros((1, 1))

    def compute_decisions(self, policy_input):
        self.outputs[:] = policy_input.turn_indices
        return Decision(self.outputs)


def test_long_episode_is_recorded_whole_from_a_policy_that_reuses_its_array():
    turn_count = 2500  # the recorder processes them in three groups

    def run_episode(rng):
        for turn in range(turn_count):
            yield {"total": [turn**2]}
        return 0, {"total": [turn_count**2]}

    parameters = {"value": {"default": 0, "low": 0, "high": turn_count}}
    simulator = ScriptedSimulator(run_episode, agents=["total"], parameters=parameters)
    arena = make_simulator_arena(simulator, 1, reward="total - previous_total")
    turns = arena.play(BufferReusingPolicy(arena.signature), 1, record=True).turns
    np.testing.assert_array_equal(turns.outputs[0], np.arange(turn_count))
    np.testing.assert_array_equal(turns.reward, 2 * np.arange(turn_count) + 1)
