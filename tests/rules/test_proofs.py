"""Soundness and tightness of proofs about networks, and `turnlink ask`."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.contextual_bandit import (
    EXTREME_TRANSFORMS,
    IDENTITY_TRANSFORM,
    ContextualBandit,
    compute_threshold_score,
    make_teacher_network,
)
from tests.support.policies import MIXED_SIGNATURE, make_random_network, query_policy
from tests.support.processes import run_turnlink
from turnlink.bridge import TurnlinkError
from turnlink.learner import Network, Scaling, Signature, save_policy
from turnlink.rules.proofs import NetworkVerifier, answer, round_range_outward


@settings(max_examples=40)
@given(st.integers(0, 10_000), st.integers(0, 3), st.sampled_from([0, 1e-4, 0.5, 6]), st.sampled_from([1, 30]))
def test_proven_ranges_contain_the_values_computed_at_run_time(seed, hidden_units, box_width, weight_scale):
    rng = np.random.default_rng(seed)
    network = make_random_network(MIXED_SIGNATURE, hidden_units, seed=seed)
    network = Network(
        MIXED_SIGNATURE, network.scaling, network.hidden_weights * weight_scale, network.output_weights * weight_scale
    )
    lower_bounds = rng.normal(0, 3, 3)
    box = dict(zip(MIXED_SIGNATURE.inputs, zip(lower_bounds, lower_bounds + box_width, strict=True), strict=True))
    interior_and_vertices = np.hstack([rng.random((3, 300)), rng.integers(2, size=(3, 40))])
    inputs = (lower_bounds[:, None] + box_width * interior_and_vertices).astype(np.float32)
    outputs = dict(zip(MIXED_SIGNATURE.outputs, query_policy(network, inputs).outputs, strict=True))
    verifier = NetworkVerifier(network)

    output_bounds = verifier.compute_output_bounds(box)
    assert set(outputs["gear"]) <= set(output_bounds["gear"])
    for name in ("gain", "heat"):
        assert np.float32(output_bounds[name][0]) <= outputs[name].min()
        assert outputs[name].max() <= np.float32(output_bounds[name][1])

    gain = float(outputs["gain"][0])
    gear = float(outputs["gear"][0])
    matching_mask = (outputs["gain"] >= gain) & (outputs["gear"] == gear)
    for name, (low, high) in verifier.compute_necessary_ranges(box, {"gain": (gain, 3), "gear": (gear, gear)}).items():
        values = inputs[MIXED_SIGNATURE.inputs.index(name), matching_mask]
        assert low <= values.min()
        assert values.max() <= high


@pytest.mark.parametrize(
    ("a_transform", "b_transform"), [(IDENTITY_TRANSFORM, IDENTITY_TRANSFORM), *EXTREME_TRANSFORMS]
)
def test_proven_ranges_are_tight_at_any_scale(a_transform, b_transform):
    network = make_teacher_network(ContextualBandit(compute_threshold_score, a_transform, b_transform))
    offset, scale = a_transform
    output_bounds = NetworkVerifier(network).compute_output_bounds({"a": (offset + 0.6 * scale, offset + 0.65 * scale)})
    low, high = (np.array(output_bounds["push"]) - offset) / scale
    assert 0.485 < low <= 0.5
    assert 0.73106 <= high < 0.745
    statement = answer(network, {"push": (offset + 0.5 * scale, np.inf)})[0]
    min_input = float(re.search(r"sufficient: (\S+) <= a", statement)[1])
    assert 0.59 < (min_input - offset) / scale <= 0.6


def test_round_outward_drops_digits_far_below_the_scale():
    assert round_range_outward((-1e-16, 0.5)) == (-0.001, 0.5)
    assert round_range_outward((1e-16, 0.5)) == (0, 0.5)
    assert round_range_outward((1e-16, 5e-16)) == (1e-16, 5e-16)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"speed": (2, 1)}, "the range of speed is empty: its lower bound 2 exceeds its upper bound 1"),
        ({"gear": (1, 4)}, "the range of gear must contain exactly one of the choices .* but contains 2"),
    ],
)
def test_invalid_ranges_are_rejected(question, message):
    with pytest.raises(TurnlinkError, match=message):
        answer(make_random_network(MIXED_SIGNATURE), question)


@pytest.mark.slow
def test_ask_command_answers_forward_and_backward_queries(tmp_path):
    signature = Signature({"gain": MIXED_SIGNATURE.outputs["gain"]}, "features", ("a", "b"))
    scaling = Scaling(np.zeros(2), np.ones(2), np.array([[0.0, 1], [0, 1]]))
    path = tmp_path / "policy.json"
    save_policy(Network.from_vectors(signature, scaling, 0, np.array([4, 4, -6])), path)
    assert "sufficient for -1.72 <= gain <= -0.842." in run_turnlink("ask", path, "a=:0.2", "b=0.8:").stdout
    assert "necessary, though not sufficient: 0.846 <= a <= 1.01" in run_turnlink("ask", path, "gain=2:").stdout
    assert "no such inputs" in run_turnlink("ask", path, "gain=2:", "a=0.5").stdout
    assert "did you mean 'a'" in run_turnlink("ask", path, "A=1", expect_failure=True).stderr
