"""Training against a learning opponent: Nash equilibria, best responses and the double oracle algorithm."""

import json
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

from tests.support.paths import ROOT
from tests.support.policies import make_random_network
from tests.support.processes import (
    TURNLINK_COMMAND,
    filter_live_processes,
    read_published_files,
    run_turnlink,
    start_process,
    wait_until,
)
from tests.support.scenarios import are_columns_equal, make_runner, make_scenario_arena, make_schedule
from tests.support.simulators.matrix_games import GAMES
from turnlink.bridge import TurnlinkError
from turnlink.learner import Constant, load_policy, save_policy
from turnlink.learner.multi_agent.equilibrium import solve_nash_equilibrium
from turnlink.learner.rollout.agent_groups import AgentGroup
from turnlink.learner.rollout.policy_assignment import GroupPolicy
from turnlink.simulator import load_scenario
from turnlink.workflows import load_study, train


def write_game_study(directory, game_name, settings_yaml):
    """Write a study of the matrix game `game_name` with the extra settings `settings_yaml`, and return its path."""
    command = [sys.executable, str(ROOT / "tests/support/simulators/matrix_games.py"), game_name]
    study_path = directory / "game.yaml"
    study_path.write_text(f"simulator: {{command: {json.dumps(command)}}}\nobjective: success\n{settings_yaml}")
    return study_path


@pytest.mark.parametrize("game_name", GAMES)
def test_zero_sum_equilibrium_is_exact(game_name):
    payoffs, _, expected_row_strategy, expected_column_strategy = GAMES[game_name]
    row_strategy, column_strategy = solve_nash_equilibrium(np.array(payoffs), -np.array(payoffs))
    assert np.allclose(row_strategy, expected_row_strategy)
    assert np.allclose(column_strategy, expected_column_strategy)


def test_general_sum_equilibrium_has_no_profitable_deviation():
    rng = np.random.default_rng(0)
    for row_count, column_count in rng.integers(1, 8, (20, 2)):
        row_payoffs, column_payoffs = rng.random((2, row_count, column_count))
        x, y = solve_nash_equilibrium(row_payoffs, column_payoffs)
        assert (row_payoffs @ y).max() - x @ row_payoffs @ y < 0.01
        assert (x @ column_payoffs).max() - x @ column_payoffs @ y < 0.01


def test_empty_opponent_policy_matches_default_enemy_when_its_parameters_are_factors():
    network = make_random_network(make_scenario_arena("assault", 1).signature, seed=0)
    schedule = make_schedule(30, **{"squads.guards.r": np.linspace(0, 1, 30)})
    scenario = load_scenario("assault", {"squads.guards.controlled": True})
    runner = make_runner(scenario, assignment=(GroupPolicy(AgentGroup(("squad_is_guards",)), Constant()),))
    expected = make_runner("assault").run_episodes(network, schedule).outcomes
    assert are_columns_equal(runner.run_episodes(network, schedule).outcomes, expected)


@pytest.mark.parametrize(
    ("settings", "error_pattern"),
    [
        ({"opponent": {"learning": ["gards"]}}, "unknown squad 'gards'"),
        ({"opponent": {"learning": ["movers"]}, "learning": ["movers"]}, "must be of one team"),
        ({"opponent": {"adapt": ["speed"]}}, "opponent: adapt: .* no parameter 'speed'"),
        ({"opponent": {"objective": "glory"}}, "glory"),
        ({"opponent": {"learner": "magic"}}, "opponent.*magic"),
        ({"opponent": {}, "factors": {"squads.guards.r": {"low": 0, "high": 1}}, "opponent.adapt": ["r"]}, "sets r on"),
        ({"opponent": {}, "constraints": ["success > 0.5"]}, "one objective"),
    ],
)
def test_load_study_rejects_invalid_opponent(settings, error_pattern):
    with pytest.raises(TurnlinkError, match=error_pattern):
        load_study("assault", settings)


@pytest.mark.parametrize(
    ("opponent_settings", "our_squad", "opponent_squad"),
    [({}, "movers", "guards"), ({"team": "blue"}, "guards", "movers")],
)
def test_opponent_team_determines_learning_squads(opponent_settings, our_squad, opponent_squad):
    study = load_study("assault", {"opponent": opponent_settings})
    assert study.learning == [our_squad]
    assert study.opponent.learning == [opponent_squad]
    assert list(study.learners) == ["adaptive"]


@pytest.mark.slow
def test_double_oracle_finds_mixed_equilibrium_with_sides_identified_by_team(tmp_path):
    settings_yaml = "opponent: {learning: [keeper], learner: fixed, budget: 200, rounds: 4}\nbudget: 6000\n"
    mixture = train(load_study(write_game_study(tmp_path, "penalty", settings_yaml)), "fixed")
    probabilities = {
        policy.values[0, 0]: weight for policy, weight in zip(mixture.policies, mixture.weights, strict=True)
    }
    assert np.allclose([probabilities[0], probabilities[1]], GAMES["penalty"][2], atol=0.05)


@pytest.mark.slow
@pytest.mark.extended
def test_baseline_gets_saved_best_response_without_double_oracle(tmp_path):
    (tmp_path / "left.txt").write_text("ALWAYS move = 1")
    settings_yaml = (
        "adapt: []\nbaselines: {left: left.txt}\nopponent: {learning: [keeper], learner: random, replies: 1}\n"
        "budget: 100\ntest_episodes: 400\n"
    )
    stderr = run_turnlink("study", write_game_study(tmp_path, "penalty", settings_yaml), cwd=tmp_path).stderr
    worst_cases = pd.read_csv(tmp_path / "results/comparison.csv", index_col="policy").worst_case
    assert worst_cases.to_dict() == pytest.approx({"untuned": 0.3, "left": 0.4}, abs=0.06)
    assert f"“left” succeeded in {worst_cases['left']:.1%}" in stderr
    assert not (tmp_path / "results/pools").exists()
    assert load_policy(tmp_path / "results/opponents/left-1-best.json").values.tolist() == [[1]]


@pytest.mark.slow
@pytest.mark.extended
def test_double_oracle_study_is_reported_and_resumes_to_identical_files(tmp_path):
    settings_yaml = (
        "opponent: {learning: [1], learner: fixed, replies: 1}\nlearners: {adaptive: fixed}\nrules: []\n"
        "budget: 300\nrepeats: 1\ntest_episodes: 300\n"
    )
    study_path = write_game_study(tmp_path, "rock", settings_yaml)
    output_directory = tmp_path / "uninterrupted"
    assert "Against the opponent's best response" in run_turnlink("study", study_path, "--out", output_directory).stderr

    comparison = pd.read_csv(output_directory / "comparison.csv", index_col="policy")
    assert comparison.worst_case["untuned"] < 0.33
    assert comparison.worst_case["adaptive"] > 0.38
    crossplay = pd.read_csv(output_directory / "crossplay.csv")
    assert list(crossplay)[:4] == ["policy", "opponent", "repeat", "mean"]
    means_by_opponent = crossplay[crossplay.policy == "adaptive"].set_index("opponent")["mean"]
    assert means_by_opponent["usual"] == comparison["mean"]["adaptive"]
    assert comparison.worst_case["adaptive"] in set(means_by_opponent)
    report_html = (output_directory / "report.html").read_text("utf-8")
    assert '"payoff-matrix"' in report_html
    assert "episode.draw" in report_html

    expected_files = read_published_files(output_directory)
    assert {"opponents/adaptive-1.json", "pools/adaptive-1-theirs-1.json"} <= set(map(str, expected_files))
    save_policy(train(load_study(study_path)), tmp_path / "standalone.json")
    assert (tmp_path / "standalone.json").read_bytes() == expected_files["policies/adaptive-1.json"]

    resumed_directory = tmp_path / "resumed"
    with start_process(*TURNLINK_COMMAND, "study", study_path, "--out", resumed_directory) as process:
        wait_until(lambda: list(resumed_directory.glob(".turnlink/checkpoints/*")))
        child_processes = psutil.Process(process.pid).children(recursive=True)
    wait_until(lambda: not filter_live_processes(child_processes), 30)
    run_turnlink("study", study_path, "--out", resumed_directory)
    assert read_published_files(resumed_directory) == expected_files
