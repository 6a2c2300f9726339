"""The evolutionary multi-agent system: rule selection, credit assignment and reproduction."""

import numpy as np
import pytest

from tests.support.scenarios import make_scenario_arena
from tests.support.success_rates import EVASION_PARAMETERS, compute_success_rate
from turnlink.bridge import Parameter
from turnlink.learner import Signature
from turnlink.learner.methods.emas import EmasMethod
from turnlink.learner.methods.emas_agent import EmasAgent
from turnlink.learner.policies import PolicyInput
from turnlink.learner.policies.classifier_system import ClassifierSystemPolicy, RuleBase


@pytest.mark.slow
@pytest.mark.parametrize("memory", [0, 2])
def test_emas_solves_evasion_and_prunes_most_rules(memory):
    arena = make_scenario_arena("evasion", 40_000, EVASION_PARAMETERS)
    policy = EmasMethod(memory=memory).train(arena)
    rule_counts = [row["rules"] for row in arena.history.notes["life"]]
    assert compute_success_rate("evasion", policy) > 0.9
    assert len(policy.rule_bases[0].selection_weights) <= 20
    assert max(rule_counts) > 2 * rule_counts[-1]
    assert ("previous_previous_turn ~" in policy.lines()[0]) == bool(memory)


@pytest.mark.parametrize("input_count", [2, 20])
def test_matching_rules_are_sampled_in_proportion_to_weight(input_count):
    signature = Signature({"r": Parameter(1, 0, 1)}, "features", tuple(map(str, range(input_count))))
    patterns = np.array([[0], [9], [0], [0]]).repeat(input_count, axis=1)
    ones = np.ones(input_count)
    rule_base = RuleBase(ones, ones, patterns, np.zeros((4, 1)), np.array([1.0, 20, 2, 5]))
    policy = ClassifierSystemPolicy(signature, np.zeros(input_count), [rule_base, rule_base], np.zeros(2))
    policy_input = PolicyInput(
        inputs=np.zeros((input_count, 4008), np.float32),
        episode_offsets=np.arange(4001, dtype=np.int32),
        member_indices=np.ones(4000, np.int32),
        seeds=np.arange(4000, dtype=np.int32),
        turn_indices=np.zeros(4000, np.int32),
        agent_ids=np.zeros(4000, np.float32),
        memory=np.zeros((4000, 0)),
    )
    rule_frequencies = np.bincount(policy.compute_decisions(policy_input).rule_indices) / 4000
    assert rule_frequencies == pytest.approx([1 / 8, 0, 2 / 8, 5 / 8], abs=0.025)


def test_agent_credits_rule_once_per_episode_and_prunes_low_weight_rules():
    agent = EmasAgent(np.ones((2, 1)), 50, 1)
    explored_rows = np.array([[0.1, 1], [0.1, 1], [0.7, 2]])
    agent.update_rules(np.array([False]), np.zeros(3, int), np.full(3, -1), explored_rows)
    is_rewarded = np.array([True])
    for _ in range(98):
        agent.update_rules(is_rewarded, np.zeros(2, int), np.zeros(2, int), np.empty((0, 2)))
    assert agent.build_rule_base(np.ones(1)).selection_weights.tolist() == [99, 1]
    agent.update_rules(is_rewarded, np.zeros(1, int), np.ones(1, int), np.empty((0, 2)))
    assert agent.build_rule_base(np.ones(1)).patterns.tolist() == [[0.1]]


def test_energy_determines_removal_and_reproduction():
    arena = make_scenario_arena("evasion", 10, EVASION_PARAMETERS)
    agents = [EmasAgent(np.ones((2, 3)), energy, 2) for energy in (-1, 30, 78)]
    is_rewarded = np.array([[False], [True], [True]])
    survivor, parent, child = EmasMethod()._evolve_population(arena.rng, agents, is_rewarded, arena.signature)
    assert survivor is agents[1]
    assert survivor.energy == 32.5
    assert parent is agents[2]
    assert parent.energy == 40.5
    assert child.energy == 40
    assert not np.array_equal(child.genes, parent.genes)
