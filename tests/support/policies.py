"""Sample signatures and policies."""

import numpy as np

from turnlink.bridge import Parameter
from turnlink.learner import Network, RuleList, Scaling, Signature
from turnlink.learner.loading.controllers import load_controller
from turnlink.learner.policies import Condition, DeepNetwork, Rule
from turnlink.learner.policies.network import count_output_units
from turnlink.learner.trajectories.turns import Turns


def make_random_network(signature, hidden_units=2, member_count=1, seed=0):
    """Return a network with standard normal weights and a random input scaling."""
    rng = np.random.default_rng(seed)
    input_count = len(signature.inputs)
    vectors = rng.standard_normal((member_count, Network.weight_count(signature, hidden_units)))
    scaling = Scaling(rng.random(input_count), 4 + 4 * rng.random(input_count), np.tile([-9.0, 9], (input_count, 1)))
    return Network.from_vectors(signature, scaling, hidden_units, vectors)


def make_random_deep_network(signature, width=5, layer_count=2, **variant):
    """Return a deep network with standard normal weights and a random input scaling."""
    rng = np.random.default_rng(0)
    sizes = [len(signature.inputs), *[width] * (layer_count - 1)]
    hidden_layers = [rng.standard_normal((width, size + 1)) for size in sizes]
    output_weights = rng.standard_normal((1, count_output_units(signature), width + 1)) / width**0.5
    return DeepNetwork(signature, make_random_network(signature).scaling, hidden_layers, output_weights, **variant)


MIXED_SIGNATURE = Signature(
    {"gain": Parameter(0, -2, 3), "heat": Parameter(1, 0.001, 1, "log"), "gear": Parameter(1, 1, 9, choices=(1, 9, 4))},
    "features",
    ("speed", "fuel */ level", "Speed"),
)


MIXED_RULES = RuleList(
    MIXED_SIGNATURE,
    [[
        Rule((Condition.on("speed", ">=", 1), Condition.on("Speed", "<", 0.1)), (3, 0.5, 9)),
        Rule((Condition((("speed", -2), ("fuel */ level", 0.5)), ">", 0.25),), (-2, 0.001, 4)),
        Rule((), (0, 1, 1)),
    ]],
)  # fmt: skip


def query_policy(policy, inputs):
    """Return the decision of `policy` for `inputs` ([input, row]), with each row as a separate episode."""
    inputs = np.array(inputs, np.float32)
    row_indices = np.arange(inputs.shape[1], dtype=np.int32)
    return Turns(row_indices, row_indices, row_indices, inputs, inputs, row_indices).query_policy(policy)


DEPOT_SIGNATURE = Signature(
    {"mode": Parameter(0, 0, 2, choices=(0, 1, 2)), "quantity": Parameter(0, 0, 40)},
    "features",
    ("life", "position", "rate"),
)


REORDER_RULE = "IF position <= 3 * rate + 2 AND life > 4 THEN mode = 1, quantity = min(40, sqrt(20 * rate / 0.3))"


def load_rule_text(tmp_path, text, signature=DEPOT_SIGNATURE, encoding="utf-8"):
    """Write `text` to `mine.txt` in `tmp_path`, and load it as a policy for `signature`."""
    (tmp_path / "mine.txt").write_bytes(text.encode(encoding))
    return load_controller(tmp_path / "mine.txt", signature)
