"""Browser tests of a sweep with distributions, collinear factors, an interaction and no objective."""

import re
import sys

import numpy as np
import pandas as pd
import pytest

from tests.browser.test_report import (
    CLIPPED_CHART_TEXTS_SCRIPT,
    OVERFLOWING_ELEMENTS_SCRIPT,
    parse_numbers,
    read_table_rows,
)
from tests.support.browser import PHONE_WIDTH
from tests.support.paths import SIMULATORS

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.xdist_group("reports")]

LENGTHS = np.linspace(0, 1, 20)
STUDY = f"""
simulator: {{command: ['{sys.executable}', '{SIMULATORS / "skewed_factors.py"}']}}
adapt: []
test_episodes: 1000
design: {{length: {LENGTHS.tolist()}, width: {(2 * LENGTHS).tolist()}}}
factors:
  demand: {{distribution: normal, mean: 5, sd: 1}}
  rate: {{low: 0.01, high: 100, scale: log}}
  size: {{distribution: lognormal, mean: 4, sd: 3}}
"""


@pytest.fixture
def output_directory(study_directory):
    return study_directory("distributions", STUDY)


@pytest.fixture
def page(output_directory, visit):
    return visit(output_directory / "report.html", PHONE_WIDTH)


def test_opening_names_the_extreme_regions_without_inventing_an_objective(page):
    assert not re.findall("better|worse|worst", page.inner_text("main"))
    for selector, direction, select_extreme in (
        ("#failure-regions", "lowest", min),
        ("#highest-regions", "highest", max),
    ):
        rows = read_table_rows(page, selector)
        region, _, inside_cell, _ = select_extreme(rows, key=lambda row: parse_numbers(row[2])[0])
        assert f"the {direction} is where {region}: y averages {inside_cell.split()[0]} " in page.inner_text("header")


def test_collinear_factors_are_named_and_the_interacting_pair_is_drawn(page):
    assert "the effects of length and width cannot be separated" in page.inner_text("header")
    assert "because they are collinear" in page.inner_text("#effects")
    assert "demand and rate, the pair that interacts most." in page.inner_text("#section-sensitivity")
    assert {"demand", "rate"} <= set(page.locator("#heatmaps text").all_text_contents())


def test_distributions_are_described_and_a_log_scale_factor_has_a_log_axis(page):
    assert ["size", "lognormal with mean 4 and sd 3"] in read_table_rows(page, "#factors")
    chart = page.locator("figure", has_text="Mean y by rate")
    positions = [chart.get_by_text(label, exact=True).first.bounding_box() for label in ("0.1", "1", "10")]
    centers = [box["x"] + box["width"] / 2 for box in positions]
    assert centers[1] == pytest.approx((centers[0] + centers[2]) / 2, abs=1)
    assert not page.evaluate(OVERFLOWING_ELEMENTS_SCRIPT)
    assert not page.evaluate(CLIPPED_CHART_TEXTS_SCRIPT)


def test_effects_table_has_the_analytic_indices(output_directory):
    effects = pd.read_csv(output_directory / "effects.csv").set_index("factor")
    total_variance = 4 * LENGTHS.var() + 4 / 3 + 9 / 4
    for factor, variance in {"demand": 4 / 3, "rate": 4 / 3, "size": 9 / 4}.items():
        assert effects.loc[factor, "total_low"] < variance / total_variance < effects.loc[factor, "total_high"]
