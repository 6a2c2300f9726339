"""The outputs and validation of policies."""

import numpy as np
import pytest

from tests.support.policies import MIXED_RULES, MIXED_SIGNATURE, make_random_network, query_policy
from tests.support.scenarios import make_scenario_arena, play_scenario
from turnlink.bridge import TurnlinkError


def test_network_matches_a_numpy_forward_pass():
    network = make_random_network(MIXED_SIGNATURE, 3)
    inputs = np.random.default_rng(1).normal(0, 9, (3, 101))
    standardized_inputs = network.scaling.standardize_inputs(inputs).T
    bias_inputs = np.ones(101)
    hidden_activations = 1 / (1 + np.exp(-network.hidden_weights[0] @ np.vstack([standardized_inputs, bias_inputs])))
    logits = network.output_weights[0] @ np.vstack([standardized_inputs, hidden_activations, bias_inputs])
    fractions = 1 / (1 + np.exp(-logits))
    expected = [-2 + 5 * fractions[0], 0.001 * 1000 ** fractions[1], np.array([1, 9, 4])[logits[2:].argmax(axis=0)]]
    assert query_policy(network, inputs).outputs == pytest.approx(np.array(expected), rel=1e-4, abs=1e-5)


def test_network_outputs_stay_in_range_for_extreme_inputs():
    inputs = [[3e38, -3e38], [-3e38, 3e38], [3e38, 3e38]]
    linear_output, log_output, _ = query_policy(make_random_network(MIXED_SIGNATURE), inputs).outputs
    assert linear_output.min() >= -2
    assert linear_output.max() <= 3
    assert log_output.min() >= np.float32(0.001)
    assert log_output.max() <= 1


def test_rule_list_uses_the_first_matching_rule_with_exact_thresholds():
    decision = query_policy(MIXED_RULES, [[1, 1, 0, 0, 1], [9, 0, 0.5, 0.6, 9], [0, 0.1, 0, 0, 0.1]])
    assert decision.rule_indices.tolist() == [0, 2, 2, 1, 1]
    assert decision.outputs[2].tolist() == [9, 1, 1, 4, 4]


def test_rule_list_formats_conjunctions_and_weighted_sums():
    assert MIXED_RULES.lines()[:2] == [
        "IF speed >= 1 AND Speed < 0.1 THEN gain = 3, heat = 0.5, gear = 9",
        "IF - 2 * speed + 0.5 * fuel */ level > 0.25 THEN gain = -2, heat = 0.001, gear = 4",
    ]


def test_policy_with_an_unknown_parameter_is_rejected():
    with pytest.raises(TurnlinkError, match="evasion game has no parameter 'r'"):
        play_scenario("evasion", 1, make_random_network(make_scenario_arena("assault", 1).signature))
