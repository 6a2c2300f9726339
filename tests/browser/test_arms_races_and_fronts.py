"""Browser tests of the report's sections on an adaptive opponent and on Pareto fronts."""

import re

import numpy as np
import pandas as pd
import pytest

from tests.browser.test_report import parse_numbers, read_table_rows
from tests.learner.test_double_oracle import write_game_study
from tests.support.processes import run_turnlink
from turnlink.learner import load_policy
from turnlink.workflows.analysis.study_analysis import StudyAnalysis
from turnlink.workflows.pipeline.result_loading import load_finished_study
from turnlink.workflows.report.arms_race_chart import plot_arms_race
from turnlink.workflows.report.sections.multi_objective import MultiObjectiveSection

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("reports")]


def test_report_names_the_best_response_and_shows_its_rules_and_replay(visit, study_directory):
    directory = study_directory("opponent")
    results = load_finished_study(directory)
    worst_case = results.store.get_worst_case_result("adaptive", 1)
    page = visit(directory / "report.html")
    response_label = page.inner_text("#best-response b")
    expected_labels = {
        "reply 1": "independent response 1",
        "constant reply": "the best constant setting",
        "final": "the final opponent",
        "usual": "the default opponent",
    }
    assert response_label == expected_labels[worst_case["best"]]
    assert response_label in next(row for row in read_table_rows(page, "#worst-cases") if row[0] == "adaptive")
    expected_mean = pd.read_csv(directory / "comparison.csv", index_col="policy").worst_case["adaptive"]
    assert parse_numbers(page.inner_text("#best-response"))[0] == pytest.approx(100 * expected_mean, abs=0.05)

    response = load_policy(directory / "opponents/adaptive-1-best.json")
    rules_text = page.inner_text("#best-response-rules")
    if response.signature.inputs:
        expected_lines = load_policy(directory / "opponents/adaptive-1-rules-distil.json").lines()
        assert page.locator("#best-response-rules li").count() == len(expected_lines)
    else:
        assert parse_numbers(rules_text) == pytest.approx(response.values[0].tolist(), rel=0.005)
    assert not re.search(r"\.\d{8}", rules_text)

    first_pane_policy = page.locator("#section-adversarial .pane select[name=policy] option:checked").first
    assert first_pane_policy.text_content() == "adaptive against its best response"
    replayed_values = results.store.load_worst_case_recording("adaptive").outcomes["agent_steps"]
    test_values = StudyAnalysis(results).adversarial.get_worst_case_values("adaptive", "agent_steps")[0]
    assert replayed_values.tolist() == test_values[: len(replayed_values)].tolist()


@pytest.mark.extended
def test_each_repeat_of_a_minimized_study_has_its_best_response(visit, tmp_path):
    settings_yaml = (
        "opponent: {learning: [keeper], learner: fixed, replies: 1, rounds: 3}\nlearners: {adaptive: fixed}\n"
        "budget: 100\nrepeats: 2\ntest_episodes: 100\n"
    )
    study_path = write_game_study(tmp_path, "penalty", settings_yaml)
    run_turnlink("study", study_path, "--set", "objective={outcome: success, direction: minimise}", cwd=tmp_path)
    directory = tmp_path / "results"
    page = visit(directory / "report.html")
    means = [parse_numbers(row[2])[0] / 100 for row in read_table_rows(page, "#best-responses")]
    assert len(means) == 2
    expected_mean = pd.read_csv(directory / "comparison.csv", index_col="policy").worst_case["adaptive"]
    assert np.mean(means) == pytest.approx(expected_mean)
    assert "Ours gained only if it lies below the line" in page.inner_text("#arms-race-key")
    expected_lines = load_policy(directory / "opponents/adaptive-1-best.json").lines()
    assert load_policy(directory / "opponents/adaptive-1-rules-distil.txt").lines() == expected_lines
    assert expected_lines[0] in page.inner_text("#best-response-rules")


def test_arms_race_chart_agrees_with_the_tables(visit, study_directory):
    directory = study_directory("opponent")
    analysis = StudyAnalysis(load_finished_study(directory))
    history = analysis.adversarial.get_double_oracle_history("adaptive", 1)
    history["steps"][-1]["value"] = -1  # the estimate before refinement, which no table shows
    history["means"][0][0] += 0.125
    history["chances"][:] = [np.eye(len(side))[0].tolist() for side in history["chances"]]
    lines = plot_arms_race(analysis.results, analysis.adversarial, "adaptive").axes.lines
    assert lines[0].get_ydata()[-1] == pytest.approx(history["means"][0][0])

    crossplay = pd.read_csv(directory / "crossplay.csv").set_index(["policy", "opponent"])
    (final_pair_marker,) = (line for line in lines if line.get_marker() == "o")
    assert final_pair_marker.get_ydata()[0] == pytest.approx(crossplay["mean"]["adaptive", "adaptive opponent"])
    matrix = crossplay[crossplay.index.get_level_values("policy").str.startswith("adaptive ours")]
    expected_value = (matrix["mean"] * matrix.policy_chance * matrix.opponent_chance).sum()
    page = visit(directory / "report.html")
    (displayed_value,) = parse_numbers(page.locator(".equilibrium-value").first.inner_text())
    assert displayed_value == pytest.approx(100 * expected_value, abs=0.1)
    assert "judged on the test alone" in page.inner_text("#arms-race-key")


def test_front_points_are_numbered_and_constants_are_rounded(visit, study_directory):
    directory = study_directory("front")
    page = visit(directory / "report.html")
    labels = page.locator("#section-multi_objective figure text").evaluate_all(
        "texts => texts.filter(text => /series-1|--fixed/.test(text.style.fill)).map(text => text.textContent)"
    )
    front = pd.read_csv(directory / "front.csv")
    assert sorted(map(int, ",".join(labels).split(","))) == sorted(front.member)
    description = read_table_rows(page, ".pareto-front:has(summary:text('of fixed'))")[0][-1]
    values = parse_numbers(description.partition("front/")[0])
    assert values == pytest.approx(load_policy(directory / "front/fixed-1-1.json").values[0].tolist(), rel=0.005)
    assert not re.search(r"\.\d{8}", description)


def test_learner_policy_has_one_rule_list(study_directory):
    directory = study_directory("front")
    fingerprint = load_policy(directory / "policies/adaptive-1.json").compute_fingerprint()
    front = pd.read_csv(directory / "front.csv").query("policy == 'adaptive'")
    (member,) = (
        row for _, row in front.iterrows() if load_policy(directory / row.file).compute_fingerprint() == fingerprint
    )
    expected_lines = load_policy(directory / "rules/adaptive-1-distil.txt").lines()
    assert load_policy(directory / member.rules_file).lines() == expected_lines
    assert member["rules: success"] == pytest.approx(pd.read_csv(directory / "rules.csv")["mean"].item())


def test_mixture_description_includes_each_component(study_directory):
    analysis = StudyAnalysis(load_finished_study(study_directory("front")))
    fronts = analysis.multi_objective.pareto_fronts
    network, constant = fronts["adaptive", 1][0], fronts["fixed", 1][0]
    fronts["adaptive", 1] = [network, constant, network | {"kind": "mixture", "mixes": [[1, 0.75], [2, 0.25]]}]
    _, rows = MultiObjectiveSection(analysis).build_context()["member_tables"]["adaptive"]
    first, second, mixture = (row[-1][0] for row in rows)
    assert second.startswith("ALWAYS r = ")
    assert mixture == f"mixture: policy 1 ({first}) in 75% of episodes; policy 2 ({second}) in 25% of episodes"
