"""A page object for the replay viewer, and helpers that build and decode its payload."""

import base64
import gzip
import json
import re

import numpy as np
from playwright.sync_api import expect

from turnlink.learner.loading.controllers import Controller

MAP_SIZE = 1000  # the longer side of the map, in SVG units


class Viewer:
    """A page object for the viewer at `viewer_index` in `page`. `pane_index` always defaults to the last pane."""

    def __init__(self, page, viewer_index=0):
        self.page = page
        self.root = page.locator(".viewer").nth(viewer_index)
        expect(self.root).not_to_have_attribute("aria-busy", "true", timeout=60_000)
        self.panes = self.root.locator(".pane")

    @property
    def turn(self):
        return int(self.root.locator(".turn-label").inner_text().removeprefix("turn "))

    @property
    def last_turn(self):
        return int(self.get_control("turn").get_attribute("max"))

    def get_control(self, name):
        return self.root.locator(f"[name={name}]")

    def click_button(self, name):
        # Without `force`, Playwright refuses to click a button that has `aria-disabled`.
        self.get_control(name).click(force=True)

    def seek_to_turn(self, turn):
        self.get_control("turn").fill(str(turn))

    def locate_in_pane(self, selector, pane_index=-1):
        return self.panes.nth(pane_index).locator(selector)

    def get_text(self, selector, pane_index=-1):
        return self.locate_in_pane(selector, pane_index).text_content()

    def get_trace_value(self, name, pane_index=-1):
        return parse_number(self.get_text(f".trace[data-name='{name}'] .trace-value", pane_index))

    def get_outcome(self, pane_index=-1):
        """Return the name and value of the outcome in a pane's end status."""
        name, value = self.get_text(".end-status", pane_index).split(": ")[1].split(" = ")
        return name, parse_number(value)

    def get_view_box(self, pane_index=-1):
        """Return [left, top, width, height] of the map or, if there is none, of the first trace."""
        svg = self.locate_in_pane(".map:not([hidden]), .trace svg", pane_index).first
        return [float(number) for number in svg.get_attribute("viewBox").split()]

    def get_marker_points(self, class_name, pane_index=-1):
        """Return, for each group, the start points of its subpaths of `class_name`, with shape (points, 2)."""
        elements = self.locate_in_pane(f".map .{class_name}", pane_index)
        paths = elements.evaluate_all("paths => paths.map(path => path.getAttribute('d'))")
        return [np.array(re.findall(r"M([-\d.e]+) ([-\d.e]+)", path), float).reshape(-1, 2) for path in paths]

    def has_overflow(self):
        return self.root.evaluate("root => root.scrollWidth > root.clientWidth || root.offsetWidth > innerWidth")


def parse_number(text):
    return float(text.replace(",", ""))


def extract_payload(html):
    return re.search('data-replays="([^"]*)"', html)[1]


def decode_payload(encoded_payload):
    return [json.loads(gzip.decompress(base64.b64decode(chunk))) for chunk in encoded_payload.split()]


def make_rules_controller(directory, rules_text):
    (directory / "rules.txt").write_text(rules_text, encoding="utf-8")
    return Controller(str(directory / "rules.txt"))
