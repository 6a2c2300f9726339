"""Mixture policies, which sample one component policy per episode."""

import numpy as np

from tests.support.policies import make_random_network
from tests.support.scenarios import are_columns_equal, make_scenario_arena
from turnlink.learner import Constant, load_policy, save_policy
from turnlink.learner.policies.mixture import MixturePolicy
from turnlink.workflows import simulate

SIGNATURE = make_scenario_arena("assault", 1).signature
NETWORKS = [make_random_network(SIGNATURE, seed=seed) for seed in range(2)]


def test_mixture_plays_each_episode_with_one_component_sampled_by_weight(tmp_path):
    components = [*NETWORKS, Constant()]
    save_policy(MixturePolicy(components, [0.5, 0.3, 0.2]), tmp_path / "mixture.json")
    mixture_steps = simulate("assault", 600, policy=load_policy(tmp_path / "mixture.json"))["agent_steps"]
    component_steps = np.array([simulate("assault", 600, policy=policy)["agent_steps"] for policy in components])
    is_match = component_steps == mixture_steps
    assert is_match.any(axis=0).all()
    assert np.allclose(is_match.mean(axis=1), [0.5, 0.3, 0.2], atol=0.06)


def test_mixture_of_constants_converts_to_equivalent_rules(tmp_path):
    mixture = MixturePolicy([Constant(SIGNATURE, np.array([0.2, 0.1, 0.05])), Constant()], [0.25, 0.75])
    rules_path = tmp_path / "rules.txt"
    save_policy(mixture.flatten_to_rule_list(), rules_path)
    assert "IF episode.draw < 0.25 THEN r = 0.2" in rules_path.read_text()
    expected = simulate("assault", 40, policy=mixture)
    assert are_columns_equal(simulate("assault", 40, policy=load_policy(rules_path)), expected)
