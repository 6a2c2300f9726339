"""Studies whose gains, intervals and effects have known values."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support.processes import run_turnlink
from turnlink.workflows import compare, load_results

pytestmark = pytest.mark.slow

COMMAND = "simulator: {command: [python, simulator.py]}\n"
PARAMETER_SIMULATOR = """
import math, random
from turnlink.bridge import episodes

parameters = {"p": {"default": 0.5, "low": 0, "high": 1}}
for episode in episodes(agents=["x"], parameters=parameters, factors=["a", "b"], outcomes=["score"]):
    x = random.Random(episode.seed).random()
    p = float(episode.decide(x=[x])["p"][0])
    episode.finish(score=%s)
"""
TABLE_SIMULATOR = """
import random
from turnlink.bridge import episodes

for episode in episodes(factors=["x"], outcomes=["y"]):
    episode.finish(y=episode.factors["x"] + %s)
"""
ROWS = np.linspace(0, 1, 20)


def run_study(directory, simulator_source, study_text):
    """Run a study in `directory`, and return what it printed and its results."""
    (directory / "simulator.py").write_text(simulator_source)
    (directory / "mine.txt").write_text("ALWAYS p = x\n")
    (directory / "study.yaml").write_text(COMMAND + study_text)
    process = run_turnlink("study", "study.yaml", "--out", "results", "--cores", 1, cwd=directory)
    assert "Warning" not in process.stderr
    return process.stdout + process.stderr, load_results(directory / "results")


@pytest.mark.extended
def test_gain_is_measured_against_a_controller_that_few_episodes_cannot_identify(tmp_path):
    source = PARAMETER_SIMULATOR % '-abs(p - x) + random.Random(f"{episode.seed} {p}").gauss(0, 1)'
    study_text = "baselines: {mine: mine.txt}\nbudget: 100\ntest_episodes: 1000\nseed: 8\nrules: []\n"
    output, results = run_study(tmp_path, source, study_text)
    comparison = pd.read_csv(tmp_path / "results/comparison.csv")
    assert set(comparison["against"]) == set(results.comparison["against"]) == {"mine"}
    assert (comparison["gain_low"] <= 0).all()
    assert "a gain of" not in output


def test_deterministic_rows_count_once(tmp_path):
    study_text = f"adapt: []\ntest_episodes: 400\ndesign: {{x: {ROWS.tolist()}}}\n"
    output, results = run_study(tmp_path, TABLE_SIMULATOR % 0, study_text)
    expected_interval = tuple(stats.ttest_1samp(ROWS, 0).confidence_interval())
    assert "Over 20 episodes" in output
    assert sorted(results.episodes["x"]) == pytest.approx(ROWS)
    assert results.outcomes.loc[0, ["low", "high"]].tolist() == pytest.approx(expected_interval)


def test_rows_with_rare_noise_keep_every_episode(tmp_path):
    study_text = f"adapt: []\ntest_episodes: 2000\ndesign: {{x: {ROWS.tolist()}}}\n"
    _, results = run_study(tmp_path, TABLE_SIMULATOR % "(random.Random(episode.seed).random() < 0.005)", study_text)
    assert results.outcomes.loc[0, "episodes"] == 2000
    assert results.outcomes.loc[0, "high"] - results.outcomes.loc[0, "low"] < 0.05


def test_infinite_outcomes_appear_in_every_table_and_the_report(tmp_path):
    source = PARAMETER_SIMULATOR % '-math.inf if episode.factors["a"] > 0.7 and p == 0.5 else -abs(p - x)'
    factors = "factors: {a: {low: 0, high: 1}, b: {low: 0, high: 1}}\n"
    output, results = run_study(
        tmp_path, source, f"adapt: []\nbaselines: {{mine: mine.txt}}\ntest_episodes: 200\n{factors}"
    )
    assert "score was infinite in 60 for “untuned”" in output
    outcomes = pd.read_csv(tmp_path / "results/outcomes.csv").set_index("policy")
    assert outcomes.loc["untuned", ["mean", "episodes"]].tolist() == [-np.inf, 200]
    assert results.comparison.set_index("policy").loc["mine", "gain_low"] == np.inf
    assert set(results.effects.query("policy == 'untuned'")["fit"]) == {"infinite"}
    assert results.curves().groupby("factor")["episodes"].sum().tolist() == [200, 200]
    assert compare(tmp_path / "results")["mean"][0] == -np.inf
    assert "It does worst where a is at least 0.7" in results.report.read_text(encoding="utf-8")
