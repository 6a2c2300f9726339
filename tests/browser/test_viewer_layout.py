"""The replay viewer's layout: stability during playback, truncated text, dark mode and printing."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP_WIDTH, PHONE_WIDTH, VIEWPORT_HEIGHT
from tests.support.viewer import Viewer, decode_payload, extract_payload, make_rules_controller
from turnlink import workflows as api
from turnlink.workflows.report.templates import render_template
from turnlink.workflows.report.viewer import payload

pytestmark = pytest.mark.slow

DISTINCT_LAYOUTS_SCRIPT = """root => {
    const slider = root.querySelector('[name=turn]');
    const layouts = [0, 1, 2, 0.3 * slider.max, 0.6 * slider.max, slider.max - 1, slider.max].map(turn => {
        slider.value = turn;
        slider.dispatchEvent(new Event('input'));
        const rootTop = root.getBoundingClientRect().top;
        return [...root.querySelectorAll('.map, .agent-details, .trace svg')]
            .map(element => Math.round(element.getBoundingClientRect().top - rootTop)).join();
    });
    return [...new Set(layouts)];
}"""
TRUNCATED_TEXTS_SCRIPT = """elements => elements
    .filter(element => element.scrollWidth > element.clientWidth).map(element => element.textContent)"""


def test_nothing_moves_during_playback_of_a_downsampled_episode(monkeypatch, open_viewer, tmp_path):
    monkeypatch.setattr(payload, "_MAX_VALUES_PER_EPISODE", 40_000)
    controller = make_rules_controller(tmp_path, "IF enemies_seen > 0 THEN r = 0.125\nOTHERWISE r = 0.75")
    viewer = open_viewer(api.preview("valley", 1, policies={"a": controller, "a, as rules": controller}))
    viewer.seek_to_turn(1)
    assert viewer.get_text(".end-status").endswith("(showing turn 0)")
    for width in (PHONE_WIDTH, 800, DESKTOP_WIDTH):
        viewer.page.set_viewport_size({"width": width, "height": VIEWPORT_HEIGHT})
        assert len(viewer.root.evaluate(DISTINCT_LAYOUTS_SCRIPT)) == 1


def test_names_and_units_of_traces_are_not_truncated(study_directory, visit):
    viewer = Viewer(visit(study_directory("evasion") / "report.html"))
    assert viewer.get_text("[data-name=pursuer_speed] .trace-range").endswith(
        "\N{MULTIPLICATION SIGN} 2.2 lengths a turn"
    )
    for width in (PHONE_WIDTH, 800, DESKTOP_WIDTH):
        viewer.page.set_viewport_size({"width": width, "height": VIEWPORT_HEIGHT})
        assert viewer.root.locator(".trace p, .trace p > *").evaluate_all(TRUNCATED_TEXTS_SCRIPT) == []
        assert len(viewer.root.evaluate(DISTINCT_LAYOUTS_SCRIPT)) == 1


def test_two_viewers_on_a_page_are_independent_and_support_dark_mode_and_printing(open_viewer):
    previews = [api.preview(scenario, 1) for scenario in ("valley", "evasion")]
    fragments = [render_template("viewer/viewer.html.jinja", replays=extract_payload(html)) for html in previews]
    sections = "".join(f"<section>{fragment}</section>" for fragment in fragments)
    first_viewer = open_viewer(previews[0].replace(fragments[0], sections), color_scheme="dark")
    page = first_viewer.page
    second_viewer = Viewer(page, 1)
    page.keyboard.press("ArrowRight")
    second_viewer.get_control("step-forward").click()
    page.keyboard.press("ArrowRight")
    assert first_viewer.turn == 0
    assert second_viewer.turn == 2
    assert "ridge" in first_viewer.root.locator(".legend").inner_text()

    background = first_viewer.locate_in_pane(".map-background")
    expect(background).to_have_css("fill", "rgb(32, 35, 41)")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(background).to_have_css("fill", "rgb(245, 245, 242)")
    assert first_viewer.get_text(".end-status").startswith("Ended")
    assert second_viewer.turn == 2
    assert first_viewer.locate_in_pane("h3").is_visible()
    assert not first_viewer.get_control("play").is_visible()
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert first_viewer.turn == 0


def test_large_episode_is_downsampled_and_keeps_its_last_frame(monkeypatch, open_viewer):
    monkeypatch.setattr(payload, "_MAX_VALUES_PER_EPISODE", 2000)
    html = api.preview("assault", 1)
    outcomes = api.simulate("assault", 1)
    _, episode = decode_payload(extract_payload(html))
    frame_turns = episode["replays"][0]["frameTurns"]
    assert frame_turns[1] > 1
    assert frame_turns[-1] == outcomes["turns"][0]
    viewer = open_viewer(html)
    viewer.seek_to_turn(1)
    assert viewer.get_text(".end-status").endswith("(showing turn 0)")
