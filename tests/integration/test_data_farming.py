"""End-to-end tests of sweeps, and of loading and comparing finished studies."""

import html
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support.paths import EXAMPLES, ROOT
from tests.support.processes import run_turnlink
from tests.support.sobol_functions import ISHIGAMI, write_sweep_study
from turnlink.bridge import TurnlinkError
from turnlink.workflows import compare, dry_run, load_results, load_study, run_study
from turnlink.workflows.analysis.study_analysis import StudyAnalysis
from turnlink.workflows.pipeline.result_loading import load_finished_study

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def depot_directory(tmp_path_factory):
    """The output directory of a sweep of the depot simulator, with 300 cases and 3 replications."""
    directory = tmp_path_factory.mktemp("depot")
    study = write_sweep_study(directory, "depot", design="orthogonal", test_episodes=900, replications=3)
    return run_study(study, directory / "out", 1).parent


@pytest.fixture(scope="module")
def legacy_directory(tmp_path_factory):
    """An output directory of format version 1, with one varying factor and 3 test episodes."""
    directory = tmp_path_factory.mktemp("legacy")
    with zipfile.ZipFile(ROOT / "tests/data/version_1/study-1.zip") as archive:
        archive.extractall(directory)
    return directory / "results"


def load_sensitivity(output_directory):
    return StudyAnalysis(load_finished_study(output_directory)).sensitivity


@pytest.mark.extended
def test_ishigami_example_recovers_the_analytic_sobol_indices(tmp_path):
    run_turnlink("study", EXAMPLES / "sweep/ishigami.study.yaml", "--out", tmp_path, "--cores", 1)
    effects = pd.read_csv(tmp_path / "effects.csv").sort_values("factor")
    assert np.abs(effects[["first_order", "total"]].to_numpy().T - ISHIGAMI).max() < 0.02
    assert set(effects["fit"]) == {"good"}
    assert not effects["noise"].any()
    assert pd.read_csv(tmp_path / "episodes.csv")["policy"].tolist() == ["untuned"] * 500
    assert not (tmp_path / "policies").exists()
    assert "x3" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert set(load_sensitivity(tmp_path).heatmap_factors) == {"x1", "x3"}


def test_sweep_replicates_cases_and_handles_missing_and_constant_outcomes(depot_directory):
    results = load_results(depot_directory)
    assert set(results.episodes.groupby(["load", "crew", "shift", "covered"])["seed"].nunique()) == {3}
    effects = results.effects.set_index(["outcome", "factor"])
    expected_indices = {"load": 0.6, "shift": 0.4, "crew": 0, "covered": 0}
    assert effects.loc["wait", "total"].to_dict() == pytest.approx(expected_indices, abs=0.03)
    assert effects.loc["wait", "noise"].iloc[0] == pytest.approx(0.09 / (16 / 12 + 8 / 9 + 0.09), rel=0.2)
    assert set(effects.loc["outcome.gain", "fit"]) == {"constant"}
    wait_estimate = results.outcomes.set_index("outcome").loc["wait"]
    assert wait_estimate["episodes"] == 720
    case_means = results.episodes.groupby("load")["wait"].mean().dropna()
    expected_interval = stats.ttest_1samp(case_means, 0).confidence_interval()
    assert [wait_estimate["low"], wait_estimate["high"]] == pytest.approx(expected_interval)


def test_heatmap_uses_the_dominant_factors_and_matches_the_episodes(depot_directory):
    episodes = load_results(depot_directory).episodes
    sensitivity = load_sensitivity(depot_directory)
    assert sensitivity.heatmap_factors == ("load", "shift")
    heatmap = sensitivity.compute_heatmap("untuned", "wait")
    load_bin = heatmap.x_bins[3]
    shift = heatmap.y_bins[2].low
    cell_waits = episodes["wait"][episodes["load"].between(load_bin.low, load_bin.high) & (episodes["shift"] == shift)]
    assert heatmap.means[2, 3] == pytest.approx(cell_waits.mean())
    assert heatmap.episode_counts[2, 3] == cell_waits.count()
    # The simulator reports no `wait` in the lowest bin of `load`.
    assert np.isnan(heatmap.means[:, 0]).all()
    assert not heatmap.episode_counts[:, 0].any()


def test_marginal_means_match_the_episodes(depot_directory):
    results = load_results(depot_directory)
    curve = results.curves(outcome="late").query("factor == 'crew'")
    assert curve["mean"].tolist() == pytest.approx(results.episodes.groupby("crew")["late"].mean().tolist())


def test_scenario_discovery_finds_the_simulated_regions(depot_directory):
    sensitivity = load_sensitivity(depot_directory)
    failure_box = sensitivity.failure_boxes[0]
    assert failure_box.inside_mean.ci_high < failure_box.outside_mean.ci_low
    (late_box,) = sensitivity.find_boxes("untuned", "late", find_highest=True)
    bounds = {restriction.factor: (restriction.low, restriction.high) for restriction in late_box.restrictions}
    assert bounds == {"load": (pytest.approx(3, abs=0.15), None), "crew": (None, 2)}


@pytest.mark.parametrize("table_name", ["episodes", "comparison", "outcomes", "effects"])
def test_dataframe_equals_its_csv_file(depot_directory, table_name):
    expected = pd.read_csv(depot_directory / f"{table_name}.csv")
    pd.testing.assert_frame_equal(getattr(load_results(depot_directory), table_name), expected, check_dtype=False)


def test_notebook_representation_embeds_the_report_in_an_iframe(depot_directory):
    report_path = depot_directory / "report.html"
    iframe = load_results(report_path)._repr_html_()
    assert iframe.count("<") == 2
    assert html.unescape(re.search('srcdoc="([^"]*)"', iframe)[1]) == report_path.read_text("utf-8")


def test_load_results_rejects_a_directory_without_a_finished_study(depot_directory):
    with pytest.raises(TurnlinkError, match="contains no finished study"):
        load_results(depot_directory.parent)


def test_error_for_a_simulator_without_parameters_suggests_a_sweep(tmp_path):
    with pytest.raises(TurnlinkError, match=r"no parameters to adapt; set `adapt: \[\]`"):
        dry_run(load_study(write_sweep_study(tmp_path, "depot", adapt=None, objective="wait")), tmp_path / "out")


def test_legacy_results_give_the_stored_gains_and_outcome_means(legacy_directory):
    results = load_results(legacy_directory)
    expected_gains = pd.read_csv(legacy_directory / "comparison.csv")["gain"]
    assert results.comparison["gain"].tolist() == pytest.approx(expected_gains.tolist())
    means = results.outcomes.query("outcome == 'mean_distance'").set_index("policy")["mean"]
    expected_means = pd.read_csv(legacy_directory / "episodes.csv").groupby("policy")["mean_distance"].mean()
    assert means.to_dict() == pytest.approx(expected_means.to_dict())


def test_legacy_results_give_a_sensitivity_analysis(legacy_directory):
    factor = "squads.guards.start.x"
    results = load_results(legacy_directory)
    gain_effects = results.effects.query("outcome == 'gain'")
    assert gain_effects["policy"].tolist() == ["untuned", "adaptive"]
    assert gain_effects["factor"].tolist() == [factor, factor]
    episodes = pd.read_csv(legacy_directory / "episodes.csv").query("policy == 'adaptive'")
    expected_means = episodes.groupby(factor)["mean_distance"].mean()
    assert results.curves("adaptive", "mean_distance")["mean"].tolist() == pytest.approx(expected_means.tolist())


def test_compare_command_accepts_legacy_and_current_results(legacy_directory, depot_directory, tmp_path):
    directories = legacy_directory, depot_directory
    stdout = run_turnlink("compare", *directories, "--out", tmp_path / "both.csv").stdout
    table = pd.read_csv(tmp_path / "both.csv")
    expected_means = pd.concat([pd.read_csv(directory / "comparison.csv") for directory in directories])["mean"]
    assert table["mean"].tolist() == pytest.approx(expected_means.tolist())
    assert table["difference"].isna().all()
    assert re.search(r"^replications +- +3$", stdout, re.M)


def test_study_compared_with_itself_is_paired_and_has_no_differences(legacy_directory):
    paired_rows = compare(legacy_directory, legacy_directory / "../results").query("paired")
    assert paired_rows["policy"].tolist() == ["untuned", "fixed", "adaptive"]
    assert not paired_rows["difference"].any()


def test_compare_rejects_a_repeated_directory(legacy_directory):
    with pytest.raises(TurnlinkError, match="duplicate output directory"):
        compare(legacy_directory, legacy_directory)
