"""The ablation loss of each rule in a list."""

import numpy as np
import pytest

from tests.support.contextual_bandit import ContextualBandit
from tests.support.policies import load_rule_text
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import make_simulator_arena
from turnlink.workflows import load_study
from turnlink.workflows.execution.rule_ablation import compute_ablation_losses

RULES = "IF a > 0.75 THEN gear = 2\nIF a > 0.5 THEN gear = 0\nOTHERWISE gear = 1"


def run_ablation(tmp_path, test_episode_count, objective="score"):
    """Return the ablation result for each of `RULES`, and the number of episodes that the ablation ran."""
    (tmp_path / "study.yaml").write_text(f"simulator: {{command: [python]}}\nobjective: {objective}")
    arena = make_simulator_arena(ContextualBandit(lambda a, b, push, gear: gear + 100 * b), 0)
    rules = load_rule_text(tmp_path, RULES, arena.signature)
    schedule = make_schedule(test_episode_count)
    outcomes = arena.runner.run_episodes(rules, schedule).outcomes
    episode_counts = []
    arena.runner.on_progress = lambda episode_count, _: episode_counts.append(episode_count)
    results = compute_ablation_losses(load_study(tmp_path / "study.yaml"), arena.runner, rules, schedule, outcomes)
    return results, sum(episode_counts)


def test_ablation_loss_is_estimated_on_paired_episodes(tmp_path):
    results, episode_count = run_ablation(tmp_path, 600)
    assert episode_count == 600
    assert [result["episodes"] for result in results] == [200] * 3
    for result, expected_loss in zip(results, (0.5, -0.25, 0.5), strict=True):
        assert result["low"] < expected_loss < result["high"]
        # Without pairing, the noise of `b` would make the interval about 3 wide.
        assert result["high"] - result["low"] < 0.08


def test_ablation_loss_changes_sign_for_a_minimized_objective(tmp_path):
    results, _ = run_ablation(tmp_path, 600, "{outcome: score, direction: minimise}")
    assert [result["loss"] for result in results] == pytest.approx([-0.5, 0.25, -0.5], abs=0.04)


def test_ablation_is_skipped_with_too_few_episodes(tmp_path):
    results, episode_count = run_ablation(tmp_path, 5)
    assert episode_count == 0
    assert [result["loss"] for result in results] == [None] * 3


def test_ablation_interval_counts_the_replications_of_a_case_as_one_sample(tmp_path):
    settings = "simulator: {command: [python]}\nfactors: {level: {low: 0, high: 1}}\nreplications: 40"
    (tmp_path / "study.yaml").write_text(settings)
    arena = make_simulator_arena(ContextualBandit(lambda a, b, push, gear: gear * b, agent_count=1), 0)
    rules = load_rule_text(tmp_path, "ALWAYS gear = 1", arena.signature)
    # The seed determines `b`, so equal seeds make the replications of each of 25 cases identical.
    schedule = make_schedule(25).select_rows(np.arange(25).repeat(40))
    outcomes = arena.runner.run_episodes(rules, schedule).outcomes
    (result,) = compute_ablation_losses(load_study(tmp_path / "study.yaml"), arena.runner, rules, schedule, outcomes)
    standard_error = outcomes["score"][::40].std(ddof=1) / 25**0.5
    assert result["high"] - result["low"] > 4 * standard_error
