"""Tests of `check_simulator` and `turnlink check`."""

import sys

import pytest

from tests.support.processes import TOY_COMMAND, TURNLINK_COMMAND, run_turnlink
from turnlink.bridge import LaunchConfig
from turnlink.bridge.conformance import check_simulator

# Uses action masks, new agent ids in each episode, and missing outcomes, all of which conform to the protocol.
MASKED_SIMULATOR_PROGRAM = """
import itertools, os, random, sys
from turnlink.bridge import episodes
seed_offset = os.getpid() if "pid-in-seed" in sys.argv else 0
ids = itertools.count(-5)
for episode in episodes(
    agents=["id", "x"], masks={"gear": "fit"}, parameters={"gear": {"choices": [1, 2, 3, 4]}},
    factors={"grass": {"choices": [True, False]}}, outcomes=["score", "success"],
):
    assert type(episode.factors.get("grass", True)) is bool
    x = random.Random(episode.seed + seed_offset).random()
    gear = episode.decide(id=[next(ids)], x=x, fit=[0, 1, 1, 1])["gear"][0]
    assert gear != 1
    episode.finish(score=gear, success=None if episode.seed % 2 else True)
"""

RULES_BY_FAULT = {
    "short": "shapes",
    "text": "types",
    "float64": "types",
    "big-endian": "byte order",
    "nan": "finite",
    "ignores-seed": "seed",
    "one-seed": "seed",
    "ignores-parameters": "parameters",
    "endless": "ends",
    "no-outcomes": "outcomes",
    "version=7": "version",
    "no-token": "token",
    "invalid-msgpack": "messages",
    "huge": "size",
    "unknown-episode": "episodes",
    "same-ids": "ids",
    "crash": "runs",
    "ignores-stop": "stops",
    "fails-at-max-level": "factors",
}


def find_failed_checks(toy_argument):
    results = check_simulator(LaunchConfig([*TOY_COMMAND, toy_argument]), max_turns=200)
    return [result for result in results if result.passed is False]


@pytest.mark.slow
@pytest.mark.faulty
@pytest.mark.parametrize(("fault", "expected_rule"), RULES_BY_FAULT.items())
def test_check_reports_violated_rule_with_fix_hint(fault, expected_rule):
    failed_checks = find_failed_checks(fault)
    assert [result.rule_name for result in failed_checks] == [expected_rule]
    assert "To fix it:" in str(failed_checks[0])


@pytest.mark.slow
@pytest.mark.parametrize("toy_argument", ["unseeded", "once", "no-fault"])
def test_check_accepts_conforming_simulator(toy_argument):
    assert find_failed_checks(toy_argument) == []


@pytest.mark.parametrize(("argument", "expected_rules"), [("no-fault", []), ("pid-in-seed", ["seed"])])
def test_check_accepts_masked_simulator_unless_seed_depends_on_process(argument, expected_rules):
    results = check_simulator(LaunchConfig([sys.executable, "-c", MASKED_SIMULATOR_PROGRAM, argument]))
    assert [result.rule_name for result in results if not result.passed] == expected_rules


def test_check_command_warns_about_unknown_keys():
    output = run_turnlink("check", "--", *TOY_COMMAND, "misspelled-key").stdout
    assert "description.parameters.push.scal is ignored; did you mean 'scale'?" in output


def test_check_command_fails_for_violated_rule():
    output = run_turnlink("check", "--", *TOY_COMMAND, "ignores-parameters", expect_failure=True).stdout
    assert "BROKEN   parameters" in output


@pytest.mark.slow
@pytest.mark.extended
def test_check_command_succeeds_for_built_in_simulator():
    assert "BROKEN" not in run_turnlink("check", "--", *TURNLINK_COMMAND, "simulator", "assault").stdout
