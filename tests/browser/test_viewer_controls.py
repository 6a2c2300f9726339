"""The replay viewer's controls, with the pointer and the keyboard, at both viewport widths."""

import re

import pytest

from tests.support.browser import DESKTOP_WIDTH, PHONE_WIDTH
from tests.support.studies import HOSTILE_NAME
from tests.support.viewer import MAP_SIZE, Viewer
from turnlink.workflows.pipeline.result_loading import load_finished_study

pytestmark = pytest.mark.slow


@pytest.fixture(params=[DESKTOP_WIDTH, PHONE_WIDTH])
def viewport_width(request):
    return request.param


@pytest.fixture(params=["grid", "evasion", "shop"])
def output_directory(request, study_directory):
    return study_directory(request.param)


@pytest.fixture
def report_viewer(output_directory, viewport_width, visit):
    """The viewer of a study's report, in a page whose clock advances only by `page.clock.run_for`."""
    page = visit(output_directory / "report.html", viewport_width)
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    return Viewer(page)


def test_playback_and_zoom_controls_work_with_the_pointer(report_viewer):
    viewer = report_viewer
    assert not viewer.has_overflow()

    for button, expected_turn in (("step-back", 0), ("step-forward", 1), ("step-forward", 2), ("step-back", 1)):
        viewer.click_button(button)
        assert viewer.turn == expected_turn

    viewer.seek_to_turn(0)
    for turns_per_second, duration_ms, expected_turn in ((1, 2500, 2), (10, 250, 4)):
        viewer.get_control("speed").select_option(str(turns_per_second))
        viewer.click_button("play")
        viewer.page.clock.run_for(duration_ms)
        assert viewer.get_control("play").inner_text() == "Pause"
        viewer.click_button("play")
        viewer.page.clock.run_for(2000)
        assert viewer.turn == expected_turn

    initial_view_box = viewer.get_view_box()
    viewer.click_button("zoom-in")
    assert viewer.get_view_box()[2] == pytest.approx(initial_view_box[2] / 2, rel=0.1)
    viewer.click_button("zoom-out")
    assert viewer.get_view_box() == initial_view_box

    chart = viewer.locate_in_pane(".trace svg").first
    chart.scroll_into_view_if_needed()
    chart.click(position={"x": chart.bounding_box()["width"] * 2.5 / viewer.last_turn + 1, "y": 9}, force=True)
    assert viewer.turn == 2


def test_playback_and_zoom_controls_work_with_the_keyboard(report_viewer):
    viewer = report_viewer
    keyboard = viewer.page.keyboard
    viewer.seek_to_turn(4)
    viewer.get_control("speed").select_option("10")
    viewer.panes.first.focus()

    for key, expected_turn in (("ArrowRight", 5), ("ArrowLeft", 4), ("End", viewer.last_turn), ("Home", 0)):
        keyboard.press(key)
        assert viewer.turn == expected_turn
    for key, expected_speed in (("s", "3"), ("f", "10"), ("f", "30"), ("f", "100")):
        keyboard.press(key)
        assert viewer.get_control("speed").input_value() == expected_speed

    initial_width = viewer.get_view_box()[2]
    keyboard.press("+")
    assert viewer.get_view_box()[2] < initial_width
    keyboard.press("-")
    assert viewer.get_view_box()[2] == initial_width

    assert viewer.root.locator(".has-ended").count() == 0
    keyboard.press("Space")
    viewer.page.clock.run_for(2000)
    assert viewer.turn == viewer.last_turn
    assert viewer.get_control("play").inner_text() == "Play"
    assert viewer.root.locator(".has-ended").count() == viewer.panes.count()
    for end_status in viewer.root.locator(".pane .end-status").all_inner_texts():
        assert end_status.startswith("Ended at turn")


def test_keys_work_while_any_control_has_the_focus(study_directory, visit):
    viewer = Viewer(visit(study_directory("evasion") / "report.html"))
    viewer.page.clock.install(time=0)
    viewer.page.clock.pause_at(1000)
    keyboard = viewer.page.keyboard
    for selector in ("[name=episode]", "[name=policy]", "[name=zoom-in]", "[name=turn]", "summary"):
        viewer.root.locator(selector).first.focus()
        for key in ("End", "Home", "ArrowRight", "Space"):
            keyboard.press(key)
        assert viewer.turn == 1
        assert viewer.get_control("play").inner_text() == "Pause"
    assert viewer.get_control("episode").evaluate("select => select.selectedIndex") == 0
    assert viewer.root.locator(".zoom-level").inner_text().startswith("1")

    viewer.get_control("zoom-in").press("Enter")
    assert viewer.root.locator(".zoom-level").inner_text().startswith("2")
    viewer.get_control("episode").press("ArrowDown")
    assert viewer.get_control("episode").evaluate("select => select.selectedIndex") == 1
    assert viewer.get_control("play").inner_text() == "Play"


def test_selecting_an_episode_and_policies_shows_their_results(report_viewer, output_directory):
    viewer = report_viewer
    results = load_finished_study(output_directory)
    assert re.match(r"Rule [1-9]\d*: (IF|OTHERWISE|ALWAYS)", viewer.get_text(".fired-rule"))
    viewer.seek_to_turn(2)
    viewer.locate_in_pane("details:has(.outcomes) > summary").click(force=True)
    assert viewer.locate_in_pane(".outcomes").is_visible()

    viewer.get_control("episode").select_option(label="case 3")
    assert f"seed {results.test_schedules[1].seeds[2]}" in viewer.root.locator(".case-description").inner_text()
    assert viewer.turn == 0
    viewer.seek_to_turn(2)
    for pane_index, policy_name in ((0, "adaptive"), (-1, "untuned")):
        viewer.locate_in_pane("select", pane_index).select_option(label=policy_name)
        _, displayed_value = viewer.get_outcome(pane_index)
        assert displayed_value == pytest.approx(results.get_outcome_values(policy_name)[0, 2], rel=1e-3)
    assert viewer.turn == 2
    assert viewer.get_text(".fired-rule") == ""
    assert not viewer.has_overflow()


def test_agent_selection_by_list_key_or_click_centers_the_zoom_and_persists(viewport_width, study_directory, visit):
    viewer = Viewer(visit(study_directory("grid") / "report.html", viewport_width))
    viewer.get_control("agent").select_option("7")
    viewer.panes.first.focus()
    for key, expected_id in (("n", 8), ("p", 7), ("p", 6)):
        viewer.page.keyboard.press(key)
        assert viewer.get_text(".agent-status") == f"Agent {expected_id} of movers (blue)"

    map_svg = viewer.locate_in_pane(".map")
    guard_x, guard_y = viewer.get_marker_points("agents")[1][3]
    pixels_per_unit = map_svg.bounding_box()["width"] / MAP_SIZE
    map_svg.click(position={"x": guard_x * pixels_per_unit, "y": guard_y * pixels_per_unit})
    assert viewer.get_text(".agent-status") == "Agent 15 of guards (red) does not play this policy."
    assert viewer.get_text(".fired-rule") == ""

    for _ in range(2):
        viewer.get_control("zoom-in").click()
    left, top, width, height = viewer.get_view_box()
    assert (left + width / 2, top + height / 2) == pytest.approx((guard_x, guard_y))
    center_pixels = MAP_SIZE / 2 * pixels_per_unit
    map_svg.hover()
    viewer.page.mouse.down()
    map_svg.hover(position={"x": center_pixels + 40, "y": center_pixels})
    viewer.page.mouse.up()
    assert viewer.get_view_box()[0] == pytest.approx(left - 40 / pixels_per_unit / 4, abs=1)
    assert viewer.get_view_box(0) == viewer.get_view_box()

    viewer.get_control("episode").select_option(index=1)
    viewer.locate_in_pane("select").select_option(label=HOSTILE_NAME)
    viewer.seek_to_turn(3)
    assert viewer.get_control("agent").input_value() == "15"
    assert viewer.get_text(".agent-status", 0).startswith("Agent 15 ")
