"""The replay viewer's reconstruction and display of the evasion game."""

import numpy as np
import pytest

from tests.support.policies import make_random_network
from tests.support.scenarios import make_runner, make_schedule
from tests.support.viewer import decode_payload, make_rules_controller
from turnlink import workflows as api
from turnlink.learner.rollout.recording import Recording
from turnlink.learner.training.arena import build_signature
from turnlink.simulator.evasion import simulator as evasion
from turnlink.simulator.evasion.settings import DISTANCE_UNIT
from turnlink.workflows.report.viewer import payload

pytestmark = pytest.mark.slow


def test_reconstructed_evasion_trajectories_match_the_recorded_speeds_and_outcomes():
    runner = make_runner("evasion-hard")
    policy = make_random_network(build_signature(runner.coupling.description, ("turn", "speed"), "features"))
    recording = Recording.from_rollout(runner, policy, make_schedule(8))
    study = api.load_study("evasion-hard")
    encoded_payload = payload.build_replay_payload(study, {"network": (policy, recording)}, "success", "abcdefgh")
    header, *episodes = decode_payload(encoded_payload)
    trace_names = [trace["name"] for trace in header["policies"][0]["traces"]]
    assert set(recording.outcomes["success"]) == {0, 1}
    for episode, has_escaped in zip(episodes, recording.outcomes["success"], strict=True):
        (replay,) = episode["replays"]
        # Rows alternate between the plane and the rocket, and only the plane's rows have trace values.
        positions = np.array(replay["map"]["x"]) + 1j * np.array(replay["map"]["y"])
        plane_positions, rocket_positions = positions.reshape(-1, 2).T
        plane_speeds, rocket_speeds, distances = (
            np.array(replay["traceValues"][trace_names.index(name)][::2], float)
            for name in ("speed", "pursuer_speed", "distance")
        )
        full_steps = slice(None if has_escaped else -1)  # On a catch, the last step ends at the closest approach.
        expected_step_lengths = evasion.SPEED_UNIT * rocket_speeds[1:][full_steps]
        np.testing.assert_allclose(abs(np.diff(plane_positions))[full_steps], plane_speeds[:-1][full_steps], atol=0.02)
        np.testing.assert_allclose(abs(np.diff(rocket_positions))[full_steps], expected_step_lengths, atol=0.02)
        np.testing.assert_allclose(abs(rocket_positions - plane_positions), DISTANCE_UNIT * distances, atol=0.03)
        assert (DISTANCE_UNIT * distances[-1] < evasion.BLAST_RADIUS) != has_escaped
        assert bool(replay["map"]["agentIdsRemovedAtEnd"]) != has_escaped


def test_panes_name_the_result_and_draw_the_rocket_at_the_displayed_distance(open_viewer, tmp_path):
    rules_text = "IF distance < 0.5 THEN turn = 90\nOTHERWISE turn = 0\nWITH decide_every: 2"
    viewer = open_viewer(api.preview("evasion", 1, policies={"rules": make_rules_controller(tmp_path, rules_text)}))

    def compute_map_scale():
        (plane_point,), (rocket_point,) = viewer.get_marker_points("agents", 0)
        return np.linalg.norm(rocket_point - plane_point) / viewer.get_trace_value("distance", 0)

    initial_scale = compute_map_scale()
    viewer.seek_to_turn(3)
    assert viewer.get_text(".fired-rule") == "Rule 2, fired at turn 2: OTHERWISE turn = 0"
    viewer.seek_to_turn(viewer.last_turn)
    assert compute_map_scale() == pytest.approx(initial_scale, rel=0.1)
    assert viewer.get_text(".end-status", 0).endswith(", caught: success = 0")


def test_pane_says_that_the_plane_escapes(open_viewer):
    viewer = open_viewer(api.preview("evasion", 1, overrides={"turns": 2}))
    assert viewer.get_text(".end-status") == "Ends at turn 2, escaped: success = 1"
