"""Policies of every kind, including the edge cases of code generation."""

import copy
import re
from dataclasses import replace

import numpy as np

from tests.support.paths import ROOT
from tests.support.policies import (
    DEPOT_SIGNATURE,
    MIXED_RULES,
    MIXED_SIGNATURE,
    REORDER_RULE,
    load_rule_text,
    make_random_deep_network,
    make_random_network,
)
from turnlink.bridge import Parameter
from turnlink.learner import (
    Condition,
    Constant,
    Network,
    Rule,
    RuleList,
    Scaling,
    Signature,
    load_policy,
)
from turnlink.learner.policies.classifier_system import ClassifierSystemPolicy, RuleBase
from turnlink.learner.policies.hidden_markov import HiddenMarkovPolicy, HmmParameters
from turnlink.learner.policies.mixture import MixturePolicy
from turnlink.learner.policies.open_loop import RandomPolicy
from turnlink.learner.policies.roles import RoleBasedPolicy
from turnlink.learner.policies.specialists import SpecialistEnsemblePolicy

STORED_KINDS = ["classifiers", "constant", "cycle", "markov", "network", "random", "rules", "specialists", "table"]
SPECIAL_NAMES = (
    "a b",
    "a-b",
    "A_B",
    "*/ x /*",
    "q\"'`",
    "\\u000a",
    "end\\",
    "??/",
    "</script>",
    "__proto__",
    "class",
    "é",
    "ü",
    "«a:b»",
    "$REAL",
    "x\ny",
    "coding: x",
    "min",
    "Math",
    "inputs",
    "a_1",
    "a1",
    "1",
)
LAGGED_RULES = """
IF life > previous_life AND rate <= 0.3 * position + 1 THEN mode = 2, quantity = previous_quantity + 5 * rate
IF previous_previous_mode == 2 OR life <= 0.7 THEN mode = 1, quantity = previous_previous_life * 5
OTHERWISE mode = previous_mode - 1, quantity = previous_quantity + 2.5
"""
EXPRESSION_RULES = """
IF life / rate <= 0.1 OR NOT -life < position < 9 THEN mode = position / 7, quantity = abs(rate) ** 1.3 - life ** -2
IF life == 0.3 THEN mode = 2
IF POSSIBLE THEN mode = 1, quantity = max(rate ** 0.5, life, 3)
OTHERWISE mode = 2
"""
PROPORTIONAL_RULES = """
IF level > 8.5 AND price < 40 THEN pump = 2, valve = 0.8
IF level > 6 THEN pump = 1, valve = 0.4 * (level - 6)
IF inflow - 0.3 * level > 1.2 THEN pump = 1, valve = 0.2
OTHERWISE pump = 0, valve = 0
"""
COMPUTED_RULES = """
IF level > 20 THEN flow = previous_flow + 2, gear = 5
OTHERWISE flow = tune(2, 0, 9) * (level.or_2 - tune(3, -5, 5)), gear = level - 0.5, count = level / 2 + 0.1
WITH outputs.flow: {"default": 1, "low": 0, "high": 10}
WITH outputs.gear: {"default": 0, "choices": [0, 2, 5]}
WITH outputs.count: {"default": 0, "low": 0, "high": 4, "whole": true}
"""
EXTREME_SIGNATURE = Signature(
    {
        "wake": Parameter(1e9, 1e9 - 1, 1e9 + 1),
        "dose": Parameter(1e-15, 1e-16, 1e-13, "log"),
        "count": Parameter(1, 0, 500, whole=True),
        "gear": MIXED_SIGNATURE.outputs["gear"],
    },
    "features",
    ("now", "leak"),
)


def make_extreme_network():
    scaling = Scaling(np.array([1.8e9, 0]), np.array([1, 1e-15]), np.zeros((2, 2)))
    network = make_random_network(EXTREME_SIGNATURE)
    return Network(EXTREME_SIGNATURE, scaling, network.hidden_weights, network.output_weights)


def make_extreme_rules():
    time_condition = Condition.on("now", ">", 1e9 + 0.3)
    sum_condition = Condition((("leak", 1), ("now", -1e-16)), "<=", -1e-7)
    rules = [Rule((time_condition,), (1e9 + 0.1, 2e-15, 3, 9)), Rule((sum_condition,), (1e9, 1e-13, 499, 4))]
    return RuleList(EXTREME_SIGNATURE, [[*rules, Rule((), (1e9 - 0.1, 1e-16, 0, 1))]])


def copy_with_grid_view(policy):
    """Return `policy` on a view of the grid world, which is exported with float32 in every language."""
    policy = copy.copy(policy)
    policy.signature = replace(policy.signature, view="agent")
    return policy


def make_hmm_policy():
    rng = np.random.default_rng(0)
    inputs = ("now", *(f"previous_{name}" for name in MIXED_SIGNATURE.outputs))
    shapes = (3, 5), (3, 5, 5), (3, 5, 5)
    start, transitions, emissions = (rng.random(shape) + 0.1 for shape in shapes)
    changes = np.tile([-0.4, -0.1, 0, 0.1, 0.4], (3, 1))
    parameters = HmmParameters(changes, start, transitions, 4 * emissions)
    return HiddenMarkovPolicy(replace(MIXED_SIGNATURE, inputs=inputs), parameters)


def make_classifier_system():
    rng = np.random.default_rng(0)
    rule_base = RuleBase(
        np.full(3, 4.0),
        np.arange(1.0, 4),
        rng.normal(size=(9, 3)),
        MIXED_SIGNATURE.at(rng.random((9, 3))),
        rng.random(9),
    )
    return ClassifierSystemPolicy(MIXED_SIGNATURE, np.array([0, 3.0, 0]), [rule_base])


def make_special_name_rules():
    signature = Signature(dict.fromkeys(SPECIAL_NAMES, MIXED_SIGNATURE.outputs["gear"]), "features", SPECIAL_NAMES)
    rules = [Rule((Condition.on(name, ">", 0),), (4,) * len(SPECIAL_NAMES)) for name in SPECIAL_NAMES]
    policy = RuleList(signature, [[*rules, Rule((), (9,) * len(SPECIAL_NAMES))]])
    return policy.copy_with_training_metadata(1, SPECIAL_NAMES)


def make_policies(directory):
    network = make_random_network(MIXED_SIGNATURE)
    constant = Constant(Signature(MIXED_SIGNATURE.outputs))
    expression_rules = load_rule_text(directory, EXPRESSION_RULES, DEPOT_SIGNATURE)
    lagged_rules = load_rule_text(directory, LAGGED_RULES, DEPOT_SIGNATURE)
    many_rules = [Rule((Condition.on("speed", "<", index / 7),), (index / 200, 1, 4)) for index in range(120)]
    specialists = [network, MIXED_RULES, make_classifier_system()]
    return {kind: load_policy(ROOT / f"tests/data/version_1/{kind}.json") for kind in STORED_KINDS} | {
        "linear_rules": MIXED_RULES,
        "deep_network": make_random_deep_network(MIXED_SIGNATURE.add_history(1), width=128),
        "narrow_deep_network": make_random_deep_network(MIXED_SIGNATURE, width=2, layer_count=3),
        "clipped_tanh_network": make_random_deep_network(MIXED_SIGNATURE, activation="tanh", is_clipped=True),
        "relu_network": make_random_deep_network(MIXED_SIGNATURE, activation="relu"),
        "float32_linear_rules": copy_with_grid_view(MIXED_RULES),
        "decision_interval": network.copy_with_training_metadata(3, ('a "b" */ é??/', 2), 0),
        "reorder_rule": load_rule_text(directory, REORDER_RULE, DEPOT_SIGNATURE),
        "expressions": expression_rules,
        "float32_expressions": copy_with_grid_view(expression_rules),
        "extreme_rules": make_extreme_rules(),
        "extreme_network": make_extreme_network(),
        "extreme_random": RandomPolicy(Signature(EXTREME_SIGNATURE.outputs)),
        "lagged_rules": lagged_rules,
        "lagged_rules_with_interval": copy_with_grid_view(lagged_rules).copy_with_training_metadata(3, None),
        "proportional_rules": load_rule_text(directory, PROPORTIONAL_RULES, None),
        "computed_values": load_rule_text(directory, COMPUTED_RULES, None),
        "many_rules": RuleList(MIXED_SIGNATURE, [[*many_rules, MIXED_RULES.rules[-1]]]),
        "hmm": make_hmm_policy(),
        "classifier_system": make_classifier_system(),
        "float32_classifier_system": copy_with_grid_view(make_classifier_system()),
        "mixed_specialists": SpecialistEnsemblePolicy(MIXED_SIGNATURE, np.eye(3), np.ones(3), specialists),
        "mixture": MixturePolicy([network, make_classifier_system(), constant], [0.5, 0.25, 0.25]),
        "roles": RoleBasedPolicy(
            [MIXED_RULES, make_hmm_policy()], {"a": ["squad_is_a", "squad_is_b"], "c": ["squad_is_c"]}
        ),
        "rule_list_roles": RoleBasedPolicy([MIXED_RULES, constant], {"a": ["squad_is_a"], "c": ["squad_is_c"]}),
        "special_names": make_special_name_rules(),
    }


def inject_output_error(path):
    """Change one output of the exported `make_extreme_rules` policy at `path` from 1e9 + 0.1 to 1e9 + 0.2."""
    source, replacement_count = re.subn(
        r"((?:OUT_WAKE\] = |return \{ ?'?wake'?: |toOutputs\()1000000000).1", r"\1.2", path.read_text()
    )
    assert replacement_count == 1
    path.write_text(source)
