"""Browser tests of the report's content and of all its controls except the replay viewer."""

import re
import xml.etree.ElementTree as ElementTree

import numpy as np
import pandas as pd
import pytest

from tests.support.browser import DESKTOP_WIDTH, PHONE_WIDTH
from tests.support.studies import HOSTILE_NAME
from turnlink.learner import load_policy
from turnlink.workflows import load_results

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("reports")]

STUDY_NAMES = ("grid", "evasion", "shop", "sweep", "front", "opponent")
PRINT_WIDTH = 720
EXPAND_DETAILS_SCRIPT = "document.querySelectorAll('details').forEach(details => details.open = true)"
# One script operates all controls, because Playwright would render several frames for each click.
BROKEN_CONTROLS_SCRIPT = """() => {
    const isClickable = element => {
        element.scrollIntoView({block: 'center'});
        const box = element.getClientRects()[0];
        return box && element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    };
    const checks = {
        'nav a': link => {
            link.click();
            const heading = document.querySelector(`${link.getAttribute('href')} > h2`);
            const {top} = heading.getBoundingClientRect();
            return heading.innerText === link.innerText && 0 <= top && top < innerHeight;
        },
        'details:not(.viewer *) > summary': summary => {
            const wasOpen = summary.parentElement.open;
            summary.focus();
            summary.click();
            const isToggled = summary.nextElementSibling.checkVisibility() !== wasOpen;
            summary.parentElement.open = true;
            return isToggled && document.activeElement === summary;
        },
        'figure .save-button': button => !button.disabled,
    };
    return Object.entries(checks).flatMap(([selector, check]) => [...document.querySelectorAll(selector)]
        .filter(element => !(isClickable(element) && check(element)))
        .map(element => element.outerHTML.slice(0, 80)));
}"""
OVERFLOWING_ELEMENTS_SCRIPT = """[...document.querySelectorAll('main *:not(svg *, select *)')]
    .filter(element => element.getBoundingClientRect().right > innerWidth + 1)
    .map(element => element.outerHTML.slice(0, 80))"""
CLIPPED_CHART_TEXTS_SCRIPT = """[...document.querySelectorAll('figure text')].filter(text => {
    const textBox = text.getBoundingClientRect();
    const chartBox = text.closest('svg').getBoundingClientRect();
    return textBox.left < chartBox.left - 2 || textBox.right > chartBox.right + 2
        || textBox.bottom > chartBox.bottom + 2;
}).map(text => text.textContent)"""
# Rounding residue, negative zero, Python and JSON literals, and a missing space between sentences.
FORMATTING_ARTIFACT_PATTERN = re.compile(
    r"\d[eE]-(1\d|0[7-9])|(?<![\w.])[-\N{MINUS SIGN}]0(\.0*)?(?![\w.])"
    r"|\bnan\b|\binf\b|\bNone\b|nothing found\.|\{\"|[a-z]\.[A-Z][a-z]"
)


@pytest.fixture
def open_report(study_directory, visit):
    return lambda name, width=DESKTOP_WIDTH, **options: visit(study_directory(name) / "report.html", width, **options)


def read_table_rows(page, selector):
    return page.eval_on_selector_all(
        f"{selector} tbody tr", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )


def parse_numbers(text):
    text = text.replace(",", "").replace("\N{MINUS SIGN}", "-")
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def compute_luminance(css_color):
    """Compute the WCAG relative luminance of an `rgb(...)` color."""
    levels = np.array(parse_numbers(css_color)[:3]) / 255
    return np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4) @ (0.2126, 0.7152, 0.0722)


def get_computed_style(page, selector, property_name):
    return page.eval_on_selector(selector, f"element => getComputedStyle(element).{property_name}")


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
@pytest.mark.parametrize("name", STUDY_NAMES)
def test_controls_work_and_nothing_overflows_the_viewport(open_report, name, width):
    page = open_report(name, width, has_touch=width == PHONE_WIDTH)
    assert page.locator("nav a").count() == page.locator("section").count()
    assert page.evaluate(BROKEN_CONTROLS_SCRIPT) == []
    details = page.locator("details:not(.viewer *)").first  # the script leaves it open
    summary = details.locator("> summary")
    for was_open, toggle_details in ((True, lambda: summary.press("Enter")), (False, summary.click)):
        toggle_details()
        assert details.locator("> :nth-child(2)").is_visible() != was_open
    with page.expect_download():
        page.locator("figure .save-button").last.press("Enter")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(OVERFLOWING_ELEMENTS_SCRIPT) == []
    assert page.evaluate(CLIPPED_CHART_TEXTS_SCRIPT) == []
    assert min(page.eval_on_selector_all("figure svg", "charts => charts.map(svg => svg.clientWidth)")) > 300


@pytest.mark.parametrize("name", STUDY_NAMES)
def test_report_has_no_formatting_artifacts_local_paths_or_duplicate_ids(open_report, study_directory, name):
    page = open_report(name)
    page.evaluate(EXPAND_DETAILS_SCRIPT)
    text = page.inner_text("main")
    artifacts = FORMATTING_ARTIFACT_PATTERN.finditer(text)
    assert [text[max(match.start() - 30, 0) : match.end() + 30] for match in artifacts] == []
    html = (study_directory(name) / "report.html").read_text(encoding="utf-8")
    assert study_directory(name).parent.name not in html
    assert "/bin/" not in text
    assert all(", " in cluster for cluster in page.locator("#policy-clusters li").all_inner_texts())
    element_ids = page.eval_on_selector_all("[id]:not(svg *)", "elements => elements.map(element => element.id)")
    assert len(element_ids) == len(set(element_ids))


@pytest.mark.parametrize("name", STUDY_NAMES)
def test_report_is_smaller_than_5_mb(study_directory, name):
    assert (study_directory(name) / "report.html").stat().st_size < 5e6


def test_dark_mode_has_a_dark_background_and_sufficient_contrast(open_report):
    page = open_report("shop", color_scheme="dark")
    background_luminance = compute_luminance(get_computed_style(page, "body", "backgroundColor"))
    assert background_luminance < 0.05
    text_styles = {"#headline": "color", ".aside": "color", "nav a": "color", "figure text": "fill"}
    for selector, property_name in text_styles.items():
        text_luminance = compute_luminance(get_computed_style(page, selector, property_name))
        assert (text_luminance + 0.05) / (background_luminance + 0.05) > 4.5


def test_chart_saved_in_dark_mode_is_a_standalone_svg_in_light_colors(open_report, visit, tmp_path):
    page = open_report("shop", color_scheme="dark")
    with page.expect_download() as download:
        page.locator("#heatmaps .save-button").first.click()
    assert download.value.suggested_filename == "mean-cost-of-fixed.svg"
    svg_path = tmp_path / "figure.svg"
    download.value.save_as(svg_path)
    svg = svg_path.read_text(encoding="utf-8")
    assert ElementTree.fromstring(svg).tag == "{http://www.w3.org/2000/svg}svg"
    assert "var(" not in svg
    referenced_ids = set(re.findall(r'(?:url\(|href=")#([\w-]+)', svg))
    assert referenced_ids <= set(re.findall(r' id="([\w-]+)"', svg))
    axis_label = visit(svg_path, color_scheme="dark").get_by_text("cost (pounds)")
    assert compute_luminance(axis_label.evaluate("text => getComputedStyle(text).fill")) < 0.05


def test_printing_uses_light_colors_and_expands_details_temporarily(open_report):
    page = open_report("grid", PRINT_WIDTH, color_scheme="dark")
    collapsed_details = page.locator("details:not([open])")
    collapsed_count = collapsed_details.count()
    assert collapsed_count > 3
    page.evaluate(
        "addEventListener('beforeprint', () => window.firstCollapsed = document.querySelector('details:not([open])'))"
    )
    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate("window.firstCollapsed === null")
    assert collapsed_details.count() == collapsed_count
    page.emulate_media(media="print")
    page.evaluate(EXPAND_DETAILS_SCRIPT)
    assert compute_luminance(get_computed_style(page, "#headline", "color")) < 0.05
    assert page.locator(".save-button").count() > 0
    assert not page.locator(".save-button").first.is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= PRINT_WIDTH


def test_grid_report_describes_the_study(open_report):
    page = open_report("grid")
    assert re.search(r"The opponent did not adapt.*opponent: \{learning: \[guards\]\}", page.inner_text("header"))
    assert "every red agent is killed while a blue one lives, within 80 turns" in page.inner_text("#objective")
    assert page.locator("#policies dt").all_inner_texts() == ["untuned", "fixed", "adaptive", HOSTILE_NAME]
    assert read_table_rows(page, "#factors")[0][2:] == ["cells", "26 to 42 in training, 26 to 36"]
    assert len(read_table_rows(page, "#convergence")) == 3
    assert "beyond the training ranges" in page.inner_text("#extrapolation")


def test_grid_report_agrees_with_comparison_csv(open_report, study_directory):
    page = open_report("grid")
    comparison = pd.read_csv(study_directory("grid") / "comparison.csv", index_col="policy")
    rates = comparison["success_rate"]
    baseline_rate = rates[comparison["against"].iloc[0]]
    expected_start = (
        f"Adaptive agents succeeded in {rates['adaptive']:.1%} of test episodes, against {baseline_rate:.1%}"
    )
    assert page.inner_text("#headline").startswith(expected_start)
    for cell, rate in zip(read_table_rows(page, "#outcomes")[0][1:], rates, strict=True):
        mean, ci_low, ci_high = parse_numbers(cell)
        assert ci_low < mean < ci_high
        assert mean == pytest.approx(100 * rate, abs=0.051)
    ((learner_pair, difference, *_),) = read_table_rows(page, "#pairwise-comparisons")
    assert HOSTILE_NAME in learner_pair
    assert parse_numbers(difference) == pytest.approx([100 * (rates["adaptive"] - rates.iloc[3])], abs=0.051)


def test_user_text_is_escaped(open_report):
    page = open_report("grid")
    assert HOSTILE_NAME in page.inner_text("#comparison")
    assert page.locator("svg text", has_text=HOSTILE_NAME).count() > 3
    assert page.locator("b", has_text=re.compile("^é$")).count() == 0
    assert "orders <i>stock</i> each day" in open_report("shop").inner_text("#simulator-summary")


@pytest.mark.parametrize("name", ["grid", "evasion", "shop"])
def test_rules_match_their_text_file_and_have_importances_and_a_glossary(open_report, study_directory, name):
    page = open_report(name)
    rules_text = (study_directory(name) / "rules/adaptive-1-distil.txt").read_text(encoding="utf-8")
    expected_rules = re.findall(r"^\d+\. (.*?)   \(", rules_text, re.M)
    assert expected_rules
    rule_items = page.locator(".rule-set").first.locator("ol > li")
    assert [" ".join(text.split()) for text in rule_items.locator("code").all_inner_texts()] == expected_rules
    assert rule_items.locator(".rule-importance").count() == len(expected_rules)
    assert (rule_items.locator(".rule-movement").count() > 0) == (name == "grid")
    glossary_rows = {row[0].split()[0]: row for row in read_table_rows(page, "#section-rules .glossary")}
    used_names = set(re.findall(r"[a-z_]+", " ".join(expected_rules)))
    assert used_names <= glossary_rows.keys()
    assert all(glossary_rows[used_name][-1] for used_name in used_names)
    undocumented_names = {used_name for used_name in used_names if "not described" in glossary_rows[used_name][1]}
    assert undocumented_names <= ({"day"} if name == "shop" else set())


def test_external_simulator_is_described_by_its_field_documentation(open_report):
    page = open_report("shop")
    objective_text = page.inner_text("#objective")
    assert re.search(r"cost \(pounds\): what holding stock and missing sales cost.\s+Less", objective_text)
    assert read_table_rows(page, "#parameters") == [["order", "what is ordered today", "crates", "0, 4 or 30"]]
    assert read_table_rows(page, "#factors")[0] == ["demand", "the mean of a day's demand", "crates a day", "2 to 16"]
    assert not re.search("enemy|opponent", page.inner_text("header"))


def test_choice_frequencies_sum_to_100_percent(open_report):
    values_cell = read_table_rows(open_report("shop"), "#variation")[0][1]
    percentages = re.findall(r"\b(?:0|4|30) on (\d+)%", values_cell)
    assert sum(map(int, percentages)) == pytest.approx(100, abs=2)


def test_heatmaps_share_one_color_scale_and_count_every_episode(open_report):
    heatmaps = open_report("shop").locator("#heatmaps svg").all()
    assert len(heatmaps) == 3
    texts_by_heatmap = [heatmap.locator("text").all_text_contents() for heatmap in heatmaps]
    assert all("demand (crates a day)" in texts for texts in texts_by_heatmap)
    assert all("sign" not in texts for texts in texts_by_heatmap)
    fixed_texts, adaptive_texts, _ = texts_by_heatmap
    # The texts of the color bar follow the chart's title.
    colorbar_texts = fixed_texts[fixed_texts.index("fixed") + 1 :]
    assert adaptive_texts[adaptive_texts.index("adaptive") + 1 :] == colorbar_texts
    assert colorbar_texts[-1] == "cost (pounds)"
    assert len(colorbar_texts) > 3
    for heatmap in heatmaps:
        episode_counts = heatmap.locator("text[style*='6.5px']").all_text_contents()
        assert sum(map(int, episode_counts)) == 200


def test_sweep_report_shows_factor_effects_and_does_not_mention_training(open_report, study_directory):
    page = open_report("sweep")
    episodes = pd.read_csv(study_directory("sweep") / "episodes.csv")
    episode_count, mean, *_ = parse_numbers(page.inner_text("#headline"))
    assert episode_count == len(episodes)
    assert mean == pytest.approx(episodes["cost"].mean(), rel=1e-3)
    assert "what matters most is demand" in page.inner_text("#effects")
    # Cost rises linearly with demand, so no threshold is the true one, but the region's cost can be checked.
    region, _, region_cost, *_ = read_table_rows(page, "#failure-regions")[0]
    threshold = float(re.match(r"demand is at least ([\d.]+)", region)[1])
    expected_cost = episodes["cost"][episodes["demand"] >= threshold].mean()
    assert parse_numbers(region_cost)[0] == pytest.approx(expected_cost, rel=0.1)
    assert expected_cost > 1.5 * episodes["cost"].mean()
    page.evaluate(EXPAND_DETAILS_SCRIPT)
    assert not re.findall(r"fixed|learner|training|\bgain|budget", page.inner_text("main"), re.I)


def test_pareto_front_members_are_evaluated_saved_and_extracted(open_report, study_directory):
    output_directory = study_directory("front")
    front = pd.read_csv(output_directory / "front.csv")
    assert list(front)[:3] == ["policy", "repeat", "file"]
    assert set(front["policy"]) == {"fixed", "adaptive"}
    assert all(load_policy(output_directory / path) for path in (*front["file"], *front["rules_file"]))
    assert load_results(output_directory).front["success"].tolist() == pytest.approx(front["success"].tolist())
    member_rows = read_table_rows(open_report("front"), "#front-members")
    displayed_rates = [parse_numbers(row[1])[0] / 100 for row in member_rows]
    assert displayed_rates == pytest.approx(front.query("policy == 'adaptive'")["success"].tolist(), abs=0.001)
    assert "held: turns <= 58" in pd.read_csv(output_directory / "comparison.csv")


def test_report_says_that_the_opponent_wins_if_every_worst_case_is_low(open_report, study_directory):
    output_directory = study_directory("opponent")
    assert (pd.read_csv(output_directory / "comparison.csv")["worst_case"] < 0.2).all()
    text = open_report("opponent").inner_text("body")
    assert "An adaptive opponent simply wins" in text
    assert "an objective of its own: red_alive" in text
    assert "did not adapt" not in text
    assert "did not adapt" in open_report("grid").inner_text("body")
    assert list(load_policy(output_directory / "policies/adaptive-1.json").signature.outputs) == ["r", "tau"]
