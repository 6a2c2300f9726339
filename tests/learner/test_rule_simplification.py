"""Conversion of trees to rules, and simplification of fitted rules."""

import numpy as np
import pytest

from tests.support.policies import MIXED_SIGNATURE, load_rule_text
from turnlink.bridge import Parameter
from turnlink.learner import RuleList, Signature
from turnlink.learner.imitation.decision_tree import LeafNode, SplitNode, build_identity_features, convert_tree_to_rules
from turnlink.learner.imitation.simplification import simplify_rules
from turnlink.learner.trajectories.turns import Turns


def simplify_rule_text(tmp_path, text, y_scale=1.0, action_mask=None):
    """Simplify the semicolon-separated rules in `text`, and return them in the same format.

    In the turns, `n` is an integer, `x` is often 0, `y` is uniform in [0, `y_scale`), and `c` is constant.
    """
    rng = np.random.default_rng(0)
    zeros = np.zeros(2000, np.int32)
    n = rng.integers(6, size=2000)
    x = rng.choice([0, 0.25, 0.5, 1], 2000)
    y = y_scale * rng.random(2000)
    signature = Signature({"gear": Parameter(0, 0, 2, choices=(0, 1, 2))}, "features", ("n", "x", "y", "c"))
    turns = Turns(zeros, zeros, zeros, np.array([n, x, y, zeros + 7]), np.zeros((1, 2000)), zeros)
    if action_mask is not None:
        turns = turns._replace(allowed=action_mask)
    rules = simplify_rules(load_rule_text(tmp_path, text.replace("; ", "\n"), signature).rules, signature, turns)
    return "; ".join(RuleList(signature, [rules]).lines()).removesuffix("; OTHERWISE gear = 0")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("IF n >= 3 AND n <= 3 THEN gear = 1", "IF n == 3 THEN gear = 1"),
        ("IF n > 2.5 AND n >= 1 AND n < 9 AND c > 0 THEN gear = 1", "IF n >= 3 THEN gear = 1"),
        ("IF 1e-16 * y - n + 2 * c < 11.5 THEN gear = 1", "IF n >= 3 THEN gear = 1"),
        ("IF x > 1e-16 THEN gear = 1", "IF x > 0.1 THEN gear = 1"),
        ("IF 3 * y <= 1.5000000001 THEN gear = 1", "IF y <= 0.5 THEN gear = 1"),
        ("IF n > 4 AND n < 2 THEN gear = 2; IF n < 2 THEN gear = 1", "IF n <= 1 THEN gear = 1"),
        ("IF n >= 2 THEN gear = 1; IF n >= 4 THEN gear = 2; IF x > 0.3 THEN gear = 0", "IF n >= 2 THEN gear = 1"),
        ("IF n >= 2 THEN gear = 1; IF n <= 1 THEN gear = 2", "IF n >= 2 THEN gear = 1; OTHERWISE gear = 2"),
        ("IF n <= 9 THEN gear = 1", "ALWAYS gear = 1"),
    ],
)
def test_simplification_removes_redundant_terms_conditions_and_rules(tmp_path, text, expected):
    assert simplify_rule_text(tmp_path, text) == expected


def test_simplification_keeps_a_small_weight_on_a_large_input(tmp_path):
    assert "1e-16 * y" in simplify_rule_text(tmp_path, "IF x + 1e-16 * y > 0.9 THEN gear = 1", y_scale=1e16)


def test_simplification_keeps_a_rule_that_is_reachable_only_under_a_mask(tmp_path):
    text = "IF n >= 2 THEN gear = 1; IF n >= 4 THEN gear = 2"
    action_mask = np.ones((3, 2000), bool)
    action_mask[1, ::2] = False
    assert simplify_rule_text(tmp_path, text, action_mask=action_mask) == text


def test_tree_conversion_merges_conditions_and_uses_integer_thresholds():
    low, middle, high = (LeafNode((gain, 1, 1)) for gain in (0, 1, 2))
    tree = SplitNode(0, 5.5, SplitNode(0, 2.5, low, SplitNode(0, 9, middle, low)), high)
    rules = convert_tree_to_rules(tree, build_identity_features(MIXED_SIGNATURE), integer_mask=[True])
    assert [line.partition(",")[0] for line in RuleList(MIXED_SIGNATURE, [rules]).lines()] == [
        "IF speed <= 2 THEN gain = 0",
        "IF speed >= 6 THEN gain = 2",
        "OTHERWISE gain = 1",
    ]
