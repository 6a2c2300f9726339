"""The one-sentence summary of a rule list, and the description of a policy's structure."""

from types import SimpleNamespace

import pytest

from turnlink.bridge.protocol.description import Parameter
from turnlink.learner.policies import Condition, Rule, RuleList, Signature
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.workflows.report.descriptions.methods import describe_policy_structure
from turnlink.workflows.report.rule_sets import format_rule_set
from turnlink.workflows.report.tactic import describe_tactic

SIGNATURE = Signature({name: Parameter(low=0, high=9, default=0) for name in ("valve", "pump")}, "features", ("depth",))


def summarize_rules(ablation_lower_limits):
    """Summarize a list with a rule for each of `ablation_lower_limits`, whose last rule fires on most turns."""
    count = len(ablation_lower_limits)
    rules = [Rule((Condition.on("depth", ">", 5 - index),), (5 - index, 1)) for index in range(count - 1)]
    extraction = {
        "policy": serialize_policy(RuleList(SIGNATURE, [[*rules, Rule((), (0, 1))]])),
        "shares": [0.1] * (count - 1) + [1.1 - 0.1 * count],
        "worth": [{"loss": low + 1, "low": low, "high": low + 2, "episodes": 9} for low in ablation_lower_limits],
    }
    return describe_tactic(format_rule_set(SimpleNamespace(is_success_measure=False), extraction))


@pytest.mark.parametrize(
    ("ablation_lower_limits", "expected"),
    [
        ([0], "always set valve = 0, pump = 1"),
        ([1, 0], "if depth > 5, set valve = 5, pump = 1; otherwise set valve = 0, pump = 1"),
        (
            [1, 3, -1, 9],
            "on 70% of turns (rule 4), set valve = 0, pump = 1; "
            "but if depth > 4 and no earlier rule holds (rule 2), set valve = 4",
        ),
        ([-1, -1, -1, 1], "set valve, pump from depth; on 70% of turns (rule 4), set valve = 0, pump = 1"),
    ],
)
def test_tactic_quotes_a_short_list_or_the_rules_that_matter(ablation_lower_limits, expected):
    assert summarize_rules(ablation_lower_limits) == expected


def test_network_size_counts_its_layers_and_weights():
    linear = {"kind": "network", "inputs": ["a", "b"], "hidden": [], "output": [[0] * 3]}
    deep = {"kind": "deep-network", "inputs": ["a", "b"], "layers": [[[0] * 3] * 4, [[0] * 5] * 4], "output": [[0] * 5]}
    assert describe_policy_structure(linear) == "a 2\N{EN DASH}1 network with 3 weights"
    assert describe_policy_structure(deep).endswith("4\N{EN DASH}4\N{EN DASH}1 network with 37 weights")
    assert describe_policy_structure({"kind": "mixture", "policies": [linear] * 2}).endswith("weights (2 of them)")
