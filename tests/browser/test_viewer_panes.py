"""What a pane of the replay viewer displays, against the recorded data."""

import json
import sys

import pytest

from tests.support.studies import HOSTILE_NAME
from tests.support.viewer import MAP_SIZE, Viewer, make_rules_controller
from turnlink import workflows as api
from turnlink.learner.rollout.recording import Recording
from turnlink.workflows.analysis.result_store import PolicyRef
from turnlink.workflows.pipeline.result_loading import load_finished_study

pytestmark = pytest.mark.slow

RULES_TEXT = "IF enemies_seen > 0 THEN r = 0.125\nOTHERWISE r = 0.75\n"
SENSOR_NAMES = [f"sensor{index}" for index in range(18)]
SENSOR_SIMULATOR_SOURCE = f"""
from turnlink.bridge import episodes

names = {SENSOR_NAMES}
parameters = dict(pump=dict(choices=[0, 5], labels=["off", "<b>on</b>"]))
for episode in episodes(agents=names, parameters=parameters, outcomes=["score"]):
    for _ in range(3):
        episode.decide(**dict.fromkeys(names, 1))
    episode.finish(dict.fromkeys(names, 0), score=1)
"""


def test_policy_names_are_escaped(study_directory, visit):
    viewer = Viewer(visit(study_directory("grid") / "report.html"))
    viewer.locate_in_pane("select").select_option(label=HOSTILE_NAME)
    assert viewer.get_text("h3") == HOSTILE_NAME
    assert viewer.root.locator("h3 b, option b").count() == 0


def test_waypoints_fired_rules_and_agent_counts_match_the_simulated_episode(open_viewer, tmp_path):
    controller = make_rules_controller(tmp_path, RULES_TEXT)
    overrides = {"squads.patrol.waypoints.0.x": 20}
    viewer = open_viewer(api.preview("ambush", 1, 5, {"rules": controller}, overrides))
    outcomes = api.simulate("ambush", 1, 5, controller, overrides, record=tmp_path / "turns.npz")
    end_turn, blue_alive, red_alive = (int(outcomes[name][0]) for name in ("turns", "blue_alive", "red_alive"))
    waypoints = viewer.locate_in_pane(".map .waypoint")
    waypoint_x_values = waypoints.evaluate_all("circles => circles.map(circle => circle.cx.baseVal.value)")
    assert waypoint_x_values == pytest.approx([20.5 * MAP_SIZE / 64, 40.5 * MAP_SIZE / 64], abs=0.1)
    assert {"killed", "flag", "waypoint"} <= set(viewer.root.locator(".legend li").all_inner_texts())

    viewer.get_control("agent").select_option("4")
    decisions = Recording.load(tmp_path / "turns.npz").turns
    agent_decisions = decisions.select_rows(decisions.agent == 4)
    for rule_index, rule_text in enumerate(RULES_TEXT.splitlines()):
        turn = agent_decisions.turn[agent_decisions.rule == rule_index][0]
        viewer.seek_to_turn(turn)
        assert viewer.get_text(".fired-rule") == f"Rule {rule_index + 1}: {rule_text}"
        assert viewer.get_trace_value("r") == float(rule_text.split()[-1])
        assert viewer.get_trace_value("enemies_seen") == agent_decisions.inputs[0, agent_decisions.turn == turn]

    viewer.seek_to_turn(end_turn - 1)
    assert viewer.get_text(".end-status").startswith(f"Ends at turn {end_turn}:")
    viewer.seek_to_turn(end_turn)
    assert viewer.get_text(".end-status").startswith(f"Ended at turn {end_turn}:")
    assert blue_alive + red_alive < 21
    expected_counts = [f"patrol (blue) {blue_alive} of 12", f"ambushers (red) {red_alive} of 9"]
    assert viewer.locate_in_pane(".agent-counts li").all_inner_texts() == expected_counts
    assert [len(points) for points in viewer.get_marker_points("agents")] == [blue_alive, red_alive]
    assert [len(points) for points in viewer.get_marker_points("removed-agents")] == [12 - blue_alive, 9 - red_alive]


def test_simulator_without_positions_shows_its_recorded_inputs_and_decisions(study_directory, visit):
    viewer = Viewer(visit(study_directory("shop") / "report.html"))
    recording = load_finished_study(study_directory("shop")).store.load_recording(PolicyRef("adaptive", 1))
    decisions = recording.turns.select_rows(recording.turns.episode == 0)
    assert not viewer.locate_in_pane(".map").is_visible()
    assert viewer.locate_in_pane(".trace[data-name=stock]").is_visible()
    for turn in (0, 3, 11):
        viewer.seek_to_turn(turn)
        assert viewer.get_trace_value("order", 1) == decisions.outputs[0, turn]
        assert viewer.get_trace_value("day", 0) == turn
        expected_forecast = decisions.inputs[recording.signature.inputs.index("forecast"), turn]
        assert viewer.get_trace_value("forecast", 1) == pytest.approx(expected_forecast, abs=0.01)


def test_pane_shows_labels_and_every_rule_input_and_no_rule_in_the_final_state(open_viewer, tmp_path):
    (tmp_path / "sensors.py").write_text(SENSOR_SIMULATOR_SOURCE)
    study = {"simulator": {"command": [sys.executable, "sensors.py"]}, "objective": {"outcome": "score"}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    rule = f'IF {" + ".join(SENSOR_NAMES)} > 0 AND previous_pump == "off" THEN pump = "<b>on</b>"'
    controller = make_rules_controller(tmp_path, f'{rule}\nOTHERWISE pump = "off"')
    viewer = open_viewer(api.preview(tmp_path / "study.yaml", 1, policies={"rules": controller}))

    assert viewer.get_text(".fired-rule") == f"Rule 1: {rule}"
    assert viewer.get_text("[data-name=pump] .trace-value") == "5 (<b>on</b>)"
    assert viewer.get_text("[data-name=pump] .trace-range") == "0 (off), 5 (<b>on</b>)"
    assert viewer.get_text("[data-name=previous_pump] .trace-value") == "0 (off)"
    assert viewer.locate_in_pane(".input-traces .trace-name").all_text_contents() == [*SENSOR_NAMES, "previous_pump"]
    assert viewer.get_trace_value(SENSOR_NAMES[-1]) == 1

    viewer.page.keyboard.press("End")
    assert viewer.get_trace_value(SENSOR_NAMES[0]) == 0
    assert viewer.get_text(".fired-rule") == "No rule fires: the episode has ended."
    assert viewer.get_text("[data-name=rule] .trace-value") == ""
    assert viewer.get_text(".fired-rule", 0) == ""
