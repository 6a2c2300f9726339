"""Browser tests of the parts of the report that support a decision: distributions, worst episodes and what ran."""

import json
import xml.etree.ElementTree as ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE_WIDTH
from tests.support.rare_losses import WIN_RATE, load_rare_loss_results
from turnlink.learner.policies import Condition, Rule, RuleList
from turnlink.workflows.analysis.result_store import PolicyRef
from turnlink.workflows.analysis.result_tables import build_pairwise_table
from turnlink.workflows.pipeline.result_loading import load_finished_study
from turnlink.workflows.report.page import render_report
from turnlink.workflows.report.rule_sets import build_glossary_rows

from .test_report import OVERFLOWING_ELEMENTS_SCRIPT, PRINT_WIDTH, parse_numbers, read_table_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("reports")]

# Columns are fragmented by the same layout code as pages, and unlike pages they can be measured.
PRINTED_OVERLAPS_SCRIPT = """height => {
    document.querySelector('main').style = `column-width: ${innerWidth}px; column-fill: auto; height: ${height}px`;
    const selector = '#section-replays :is(h3, p, summary, li, svg.map), #section-replays ~ section :is(h2, p, tr)';
    const boxes = [...document.querySelectorAll(selector)]
        .flatMap(element => [...element.getClientRects()].map(box => ({ element, box })));
    const isOverlapping = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    return boxes.flatMap((first, index) => boxes.slice(index + 1)
        .filter(second => first.element !== second.element && isOverlapping(first.box, second.box))
        .map(second => [first, second].map(({ element }) => element.textContent.slice(0, 30))));
}"""


def test_controller_with_rare_losses_is_not_simply_called_worse(study_directory, visit, tmp_path):
    results = load_rare_loss_results(study_directory("shop"), tmp_path / "mine.py")
    results.study = results.study.model_copy(update={"rules": ["distil", "copy"]})
    rules_ref = PolicyRef("adaptive", 1, "distil")
    copy_ref = rules_ref._replace(method="copy")
    extraction = results.store.get_test_result(rules_ref)
    results.extractions = {rules_ref: extraction, copy_ref: extraction}
    get_test_result = results.store.get_test_result
    results.store.get_test_result = lambda ref: get_test_result(rules_ref if ref == copy_ref else ref)
    load_recording = results.store.load_recording
    results.store.load_recording = lambda ref: load_recording(rules_ref if ref == copy_ref else ref)
    (tmp_path / "report.html").write_text(render_report(results, {"versions": {}}), encoding="utf-8")
    page = visit(tmp_path / "report.html", PHONE_WIDTH)

    pairs = build_pairwise_table(results).set_index(["first", "first_rules", "second", "second_rules"])
    assert len(pairs) == 15
    pair = pairs.loc["adaptive", "", "mine", ""]
    assert pair["gain_low"] > 0
    assert pair["loss_rate"] == WIN_RATE
    assert pair["second_median"] == pytest.approx(pair["first_median"] / 4)
    opening = page.locator(".comparison-summary").first.inner_text()
    assert opening.startswith("Compared with the study's own controller “mine”, “adaptive” averaged")
    assert "disagree: “adaptive” had the better mean, but “mine” had the better median" in opening
    expected_numbers = pair[["first_mean", "second_mean", "second_median", "first_median"]].tolist()
    numbers = parse_numbers(opening)
    assert [*numbers[:2], *numbers[-4:-2]] == pytest.approx(expected_numbers, rel=0.01)
    assert numbers[-2:] == [71, 29]
    verdicts = {row[0]: row[4] for row in read_table_rows(page, "#comparison")}
    assert verdicts["mine"].startswith("worse in the mean but better in")
    ((extractor_pair, gain, *_),) = read_table_rows(page, "#extractor-comparisons")
    assert (extractor_pair, parse_numbers(gain)) == ("distil against copy", [0])
    assert page.locator("#section-rules svg text", has_text="terms").count() == 1
    assert page.evaluate(OVERFLOWING_ELEMENTS_SCRIPT) == []


def test_distributions_and_worst_replay_agree_with_episodes_csv(study_directory, visit):
    directory = study_directory("shop")
    page = visit(directory / "report.html")
    episodes = pd.read_csv(directory / "episodes.csv")
    costs = episodes.pivot(index="case", columns="policy", values="cost")
    quantiles = {row[0]: parse_numbers(" ".join(row[2:])) for row in read_table_rows(page, "#quantiles")}
    assert quantiles["adaptive"] == pytest.approx(costs["adaptive"].quantile([0.5, 0.95, 0.99, 1]).tolist(), rel=0.001)
    outcomes = pd.read_csv(directory / "outcomes.csv", index_col=["policy", "outcome"])
    assert outcomes.loc[("adaptive", "cost"), "median"] == pytest.approx(costs["adaptive"].median())
    win_rate = (costs["adaptive"] < costs["fixed"]).mean()
    assert parse_numbers(read_table_rows(page, "#win-rates")[-1][1])[0] == pytest.approx(100 * win_rate, abs=0.51)
    pairs = pd.read_csv(directory / "pairwise.csv", keep_default_na=False)
    (stored_win_rate,) = pairs.query("first == 'adaptive' and first_rules == '' and second == 'fixed'")["win_rate"]
    assert stored_win_rate == pytest.approx(win_rate)

    worst_cases = costs["adaptive"].nlargest(3)
    worst_row = episodes.iloc[int(read_table_rows(page, ".worst-episodes")[0][-1]) - 1]
    assert (worst_row["policy"], worst_row["case"]) == ("adaptive", worst_cases.index[0])
    replays = page.locator(".worst-replays").first
    replays.locator("> summary").press("Enter")
    expect(replays.locator("[name=episode] option")).to_have_text([f"case {case}" for case in worst_cases.index])
    displayed_cost = parse_numbers(replays.locator(".outcomes li").first.text_content())
    assert displayed_cost == pytest.approx([worst_cases.iloc[0]], rel=0.01)


def test_report_states_what_ran_and_which_rules_matter(study_directory, visit):
    directory = study_directory("shop")
    page = visit(directory / "report.html")
    policy = json.loads((directory / "policies/adaptive-1.json").read_bytes())
    episode_count = pd.read_csv(directory / "comparison.csv", index_col="policy").loc["adaptive", "training_episodes"]
    *cells, structure = read_table_rows(page, "#algorithms")[0]
    assert cells == ["adaptive", f"evolution strategy: {episode_count}", "only each episode's cost", "scratch"]
    assert parse_numbers(structure)[-1] == np.size(policy["hidden"]) + np.size(policy["output"])
    assert "The tactic of “adaptive”" in page.inner_text("header")
    assert "cannot be judged" not in page.inner_text("#convergence")
    (gain_cell,) = (row[1] for row in read_table_rows(page, "#precision"))
    assert gain_cell == " ".join(read_table_rows(page, "#comparison")[-1][2:4])
    extraction = load_finished_study(directory).extractions[PolicyRef("adaptive", 1, "distil")]
    is_marked = [item.locator(".rule-badge").count() == 1 for item in page.locator(".rule-set li").all()]
    assert is_marked == [ablation["low"] > 0 for ablation in extraction["worth"]]
    assert any(is_marked)


def test_interval_of_a_nonnegative_outcome_stays_nonnegative(study_directory):
    outcomes = pd.read_csv(study_directory("grid") / "outcomes.csv")
    is_nonnegative = outcomes.groupby("outcome")["min"].transform("min") >= 0
    assert outcomes["low"][is_nonnegative].min() == 0


def test_glossary_range_includes_a_threshold_that_was_not_recorded(study_directory):
    results = load_finished_study(study_directory("shop"))
    recording = results.recordings["adaptive"]
    rules = RuleList(recording.signature, [[Rule((Condition.on("forecast", ">", 90),), (30,)), Rule((), (4,))]])
    range_text = build_glossary_rows(results, [rules], [recording])[0][-1]
    _, high, _, observed_high = parse_numbers(range_text)
    assert high == 90
    assert observed_high < 25


@pytest.mark.parametrize("name", ["grid", "shop"])
def test_printed_replay_does_not_overlap_any_text(study_directory, visit, name):
    page = visit(study_directory(name) / "report.html", PRINT_WIDTH)
    page.wait_for_selector(".pane")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    for page_height in (500, 1000):
        assert page.evaluate(PRINTED_OVERLAPS_SCRIPT, page_height) == []


def test_saved_figure_has_its_whole_caption(study_directory, visit, tmp_path):
    page = visit(study_directory("shop") / "report.html")
    figure = page.locator("#section-distributions figure")
    with page.expect_download() as download:
        figure.locator(".save-button").click()
    download.value.save_as(tmp_path / "figure.svg")
    caption = ElementTree.parse(tmp_path / "figure.svg").find("*[@id='caption']")
    assert "".join(caption.itertext()) == figure.locator("svg").get_attribute("aria-label")
    saved_page = visit(tmp_path / "figure.svg")
    caption_box, figure_box = (saved_page.locator(selector).bounding_box() for selector in ("#caption", "svg"))
    assert caption_box["x"] + caption_box["width"] <= figure_box["width"]
    assert caption_box["y"] + caption_box["height"] <= figure_box["height"]
