"""The colors of the light and dark themes. Each is also a CSS variable, which the page and its charts use."""

from typing import NamedTuple


class ThemeColor(NamedTuple):
    """A color, as one hex string for the `light` theme and one for the `dark` theme."""

    light: str
    dark: str


COLORS = {
    # The background is off-white so that pure white, the text color of dark heat map cells, is the same in both themes.
    "paper": ThemeColor("#fffffe", "#16181c"),
    "ink": ThemeColor("#1c1c1c", "#e6e6e3"),
    "faint": ThemeColor("#595959", "#a9acb2"),
    "border": ThemeColor("#dddddc", "#373a41"),
    "panel": ThemeColor("#f5f5f2", "#202329"),
    "link": ThemeColor("#175d99", "#82baf0"),
    "bad": ThemeColor("#a82b26", "#f5928c"),
    "fixed": ThemeColor("#444445", "#cfd0d3"),
    "untuned": ThemeColor("#a3a3a4", "#74777e"),
    "baseline": ThemeColor("#777778", "#9c9fa6"),
    "series-1": ThemeColor("#1f6fb2", "#5fa8e8"),
    "series-2": ThemeColor("#d9730d", "#f29d49"),
    "series-3": ThemeColor("#2a9060", "#55c48e"),
    "series-4": ThemeColor("#a8438f", "#dd85c7"),
    "series-5": ThemeColor("#b8322d", "#ef7770"),
    "series-6": ThemeColor("#7a5bc7", "#ab93ee"),
    "series-7": ThemeColor("#8a6d1d", "#ceae52"),
    "series-8": ThemeColor("#149aa6", "#4fcbd6"),
    "series-9": ThemeColor("#556b2f", "#a0bb6e"),
    "series-10": ThemeColor("#e05c8a", "#f59bbb"),
}
"""The light values must be unique, because `charts` uses them to look up the CSS variable of each color in an SVG."""

SERIES_COLORS = [color.light for name, color in COLORS.items() if name.startswith("series-")]


def get_color(name: str) -> str:
    """Return the value with which to draw the color `name` in a chart."""
    return COLORS[name].light


def get_series_color(index: int) -> str:
    """Return the color of the data series `index`, cycling through `SERIES_COLORS`."""
    return SERIES_COLORS[index % len(SERIES_COLORS)]
