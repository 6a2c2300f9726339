"""Tests of SVG chart rendering and label wrapping."""

import pytest

from turnlink.workflows.report.charts import Chart, wrap_label
from turnlink.workflows.report.palette import COLORS


def test_chart_escapes_user_text_and_replaces_colors_only_in_tags():
    text_color = COLORS["ink"].light
    with Chart('"><script>') as chart:
        chart.axes.set_title(f"fill: {text_color} <g>")
    html = chart.__html__()
    assert f">fill: {text_color} &lt;g&gt;<" in html
    assert f"fill: var(--ink, {text_color})" in html
    assert "<script>" not in html


def test_light_palette_colors_are_unique():
    assert len({color.light for color in COLORS.values()}) == len(COLORS)


def test_wrap_label_breaks_a_dotted_path_after_a_dot():
    assert wrap_label("squads.guards.start.x", 18) == "squads.guards.\nstart.x"


@pytest.mark.parametrize(
    "label", ["squads.northern_guards.triggers.contact.enemy_weight", "x" * 99 + "y", "a b " * 20 + "c"]
)
def test_wrap_label_fits_a_long_label_and_keeps_its_end(label):
    lines = wrap_label(label, 18).split("\n")
    assert len(lines) == 2
    assert max(map(len, lines)) <= 18
    assert label.endswith(lines[1][1:])
