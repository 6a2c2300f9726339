"""Descriptions of the built-in training methods and rule extractors, and of the policies that they produce."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

ALGORITHM_NAMES = {
    "actor-critic": "soft actor-critic",
    "strategy": "evolution strategy",
    "perturbation": "parameter perturbation",
    "fixed": "Bayesian optimization of a constant",
    "selection": "selection on validation cases",
    "pareto-de": "Pareto differential evolution",
    "q-learning": "tabular Q(λ)",
    **dict.fromkeys(("tree", "mlp", "hmm"), "imitation learning (DAgger)"),
    "specialists": "evolution strategy per cluster of cases",
    "emas": "evolutionary multi-agent system",
    "tune": "Bayesian optimization",
    "random": "random choices",
    "cycle": "an open-loop sequence",
}
"""The standard name of the algorithm of each method, and of each phase of `auto`."""

_POLICY_KIND_NAMES = {
    "constant": "a constant",
    "table": "a lookup table",
    "markov": "a hidden Markov model",
    "classifiers": "a classifier system",
    "function": "the study's own function",
    "cycle": "a repeated sequence",
    "random": "random choices",
}
_COMPOSITE_KIND_NAMES = {"mixture": "a mixture of", "roles": "one policy a role:", "specialists": "specialists:"}

METHOD_DESCRIPTIONS = {
    "auto": "A neural network, trained by the default method, which picks between learning from single "
    "decisions and searching by whole episodes. It ends with a constant setting if that does better.",
    "actor-critic": "A neural network that learns from the reward of each decision, guided by a second network "
    "that estimates the value of decisions.",
    "strategy": "A small neural network, trained by an evolution strategy: it tries random changes to its weights "
    "and moves towards those that score better.",
    "pareto-de": "A neural network, found by evolving a population for both a high score and few hidden units, "
    "after Abbass and Barlow.",
    "q-learning": "A table of the value of each choice in each bin of a few inputs, learnt by Q-learning.",
    "tree": "A decision tree, fitted to the decisions of a teacher or of the better episodes of a search.",
    "mlp": "A neural network, fitted to the decisions of a teacher or of the better episodes of a search.",
    "hmm": "A hidden Markov model that says whether each parameter should fall, stay or rise, fitted to the decisions "
    "of a teacher or of the better episodes of a search.",
    "specialists": "Several neural networks, each trained for one kind of case.",
    "emas": "The rules of the best of a population of agents that each gather rules by trial and error, "
    "after Froelich, Kisiel-Dorohinicki and Nawarecki.",
    "sb3": "A neural network, trained by a reinforcement learning algorithm of the library Stable-Baselines3.",
    "tune": "The study's own controller, with its numbers tuned by Bayesian optimization.",
    "fixed": "One constant setting, found by a search.",
    "random": "Random choices, made without looking. It shows what chance alone achieves.",
    "cycle": "A sequence of choices, repeated without looking. It shows whether sensing is needed at all.",
}

EXTRACTOR_DESCRIPTIONS = {
    "distil": "fitted to the policy's decisions, and then tuned by playing them",
    "edit": "your own rules, with the edits that improved them on validation episodes",
    "c-net": "read from a decision tree over the network's hidden units",
    "rulex": "read from a network of local units that was fitted to the policy",
    "via": "found by bounding the network's outputs over boxes of inputs",
    "boolean": "found by treating the network's inputs and units as true or false",
}


def describe_policy_structure(policy: Mapping[str, Any]) -> str:
    """Describe the kind and size of a serialized `policy`, such as a network's layers and weights."""
    kind = policy["kind"]
    if kind in ("network", "deep-network"):
        hidden_layers = [layer for layer in policy.get("layers") or [policy["hidden"]] if layer]
        layers = [*hidden_layers, policy["output"]]
        sizes = "\N{EN DASH}".join(map(str, [len(policy["inputs"]), *map(len, layers)]))
        weight_count = sum(len(row) for layer in layers for row in layer)
        return f"a {sizes} network with {weight_count:,} weights"
    if kind == "rules":
        return f"{len(policy['rules']):,} rules" if len(policy["rules"]) > 1 else "one rule"
    if kind in _COMPOSITE_KIND_NAMES:
        parts = Counter(map(describe_policy_structure, policy["policies"]))
        texts = (text if count == 1 else f"{text} ({count} of them)" for text, count in parts.items())
        return f"{_COMPOSITE_KIND_NAMES[kind]} {' and '.join(texts)}"
    return _POLICY_KIND_NAMES.get(kind, f"a policy of the kind {kind}")
