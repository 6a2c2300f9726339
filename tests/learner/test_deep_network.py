"""The decisions and the file format of `DeepNetwork`."""

import numpy as np
import pytest
from scipy.special import expit

from tests.support.policies import MIXED_SIGNATURE, make_random_deep_network, query_policy
from turnlink.bridge import TurnlinkError
from turnlink.learner.multi_objective.interpolation import interpolate_policies
from turnlink.learner.policies import DeepNetwork
from turnlink.learner.policies.serialization import deserialize_policy, serialize_policy

INPUTS = np.random.default_rng(1).normal(0, 5, (3, 37))


@pytest.mark.parametrize(("width", "layer_count"), [(2, 1), (5, 2), (64, 3)])
def test_decisions_equal_a_reference_forward_pass(width, layer_count):
    network = make_random_deep_network(MIXED_SIGNATURE, width, layer_count)
    activations = network.scaling.standardize_inputs(INPUTS).T
    for weights in network.hidden_layers:
        sums = weights[:, :-1] @ activations + weights[:, -1:]
        activations = np.maximum(sums / np.sqrt(np.square(sums).mean(axis=0) + 1e-6), 0)
    (output_weights,) = network.output_layer.output_weights
    logits = output_weights[:, :-1] @ activations + output_weights[:, -1:]
    gain, temperature, gear = query_policy(network, INPUTS).outputs
    assert gain == pytest.approx(-2 + 5 * expit(logits[0]), abs=1e-4)
    assert temperature == pytest.approx(0.001 * 1000 ** expit(logits[1]), rel=1e-4)
    assert gear.tolist() == np.take([1, 9, 4], logits[2:].argmax(axis=0)).tolist()


def test_decision_does_not_depend_on_the_other_rows():
    network = make_random_deep_network(MIXED_SIGNATURE, 64)
    separate_outputs = np.hstack([query_policy(network, column[:, None]).outputs for column in INPUTS.T])
    assert np.array_equal(query_policy(network, INPUTS).outputs, separate_outputs)


@pytest.mark.parametrize("reading", [np.nan, np.inf])
def test_missing_or_infinite_input_counts_as_its_center(reading):
    network = make_random_deep_network(MIXED_SIGNATURE)
    outputs = query_policy(network, [[reading, network.scaling.center[0]], [1, 1], [2, 2]]).outputs
    assert outputs[:, 0] == pytest.approx(outputs[:, 1], rel=1e-5)


def test_saved_policy_decides_identically():
    network = make_random_deep_network(MIXED_SIGNATURE)
    loaded_network = deserialize_policy(serialize_policy(network))
    assert np.array_equal(query_policy(loaded_network, INPUTS).outputs, query_policy(network, INPUTS).outputs)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"layers": []}, "at least one layer"),
        ({"layers": [[[0] * 4] * 5, [[0] * 6] * 4]}, r"layers\[1\] has the shape \(4, 6\); expected \(5, 6\)"),
        ({"output": [[0] * 6]}, "output has the shape"),
    ],
)
def test_file_with_inconsistent_layers_is_rejected(entries, message):
    with pytest.raises(TurnlinkError, match=message):
        deserialize_policy(serialize_policy(make_random_deep_network(MIXED_SIGNATURE)) | entries)


def test_interpolation_lies_between_its_endpoints():
    first = make_random_deep_network(MIXED_SIGNATURE)
    second = DeepNetwork(first.signature, first.scaling, first.hidden_layers, first.output_layer.output_weights + 0.2)
    first_gain, middle_gain, second_gain = (
        query_policy(policy, INPUTS).outputs[0] for policy in (first, interpolate_policies(first, second, 0.5), second)
    )
    assert (first_gain < middle_gain).all()
    assert (middle_gain < second_gain).all()
