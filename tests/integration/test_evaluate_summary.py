"""Tests of the summary that `turnlink evaluate` prints."""

import io
import re

import pandas as pd
import pytest
from scipy import stats

from tests.support.processes import run_turnlink


def test_evaluate_writes_episodes_to_stdout_and_means_with_intervals_to_stderr(tmp_path):
    for file_name, value in (("high.txt", 1), ("low.txt", 0.3)):
        (tmp_path / file_name).write_text(f"ALWAYS r = {value}\n", encoding="utf-8")
    process = run_turnlink("evaluate", "assault", "high.txt", "low.txt", "--episodes", 50, cwd=tmp_path)
    high_episodes, low_episodes = (rows for _, rows in pd.read_csv(io.StringIO(process.stdout)).groupby("policy"))
    printed_estimate = re.search(r"^turns +low.txt +(\S+) +(\S+) to (\S+) +50$", process.stderr, re.M).groups()
    turns = low_episodes["turns"]
    expected_estimate = turns.mean(), *stats.ttest_1samp(turns, 0).confidence_interval()
    assert list(map(float, printed_estimate)) == pytest.approx(expected_estimate, abs=0.06)
    printed_difference = float(process.stderr.splitlines()[-1].split()[1])
    expected_difference = low_episodes["success"].mean() - high_episodes["success"].mean()
    assert printed_difference == pytest.approx(expected_difference, abs=0.001)
