"""The `c-net` extractor (Abbass and Barlow, section 6.4), which builds a multivariate tree from a network."""

import math
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.decision_tree import LeafNode, TreeNode, convert_tree_to_rules, create_split_node, fit_tree
from ...learner.imitation.rounding import round_output_values, round_threshold
from ...learner.optimization.selection import select_first_near_best
from ...learner.policies import RuleList
from ...learner.policies.base import round_to_significant_digits
from ..base import ExtractorOutput
from ..networks import compute_hidden_activations, compute_unscaled_weights, obtain_network

MAX_LEAVES = 8
# The fractions of rows on which a sparse split must agree with the dense one. Each gives one candidate rule list.
_AGREEMENT_THRESHOLDS = (0.8, 0.88, 0.95)
# A residual below this fraction of the dense sum's standard deviation is treated as rounding error.
_RESIDUAL_TOLERANCE = 1e-6


def compute_linear_threshold(activation: float, bias: float) -> float:
    """Return the weighted sum of inputs at which a sigmoid unit with `bias` outputs `activation`."""
    return math.log(activation / (1 - activation)) - bias


def sparsify_split(
    weights: Float64Array, threshold: float, inputs: Any, min_agreement: float
) -> tuple[Float64Array, float]:
    """Approximate the split `weights @ inputs <= threshold` with few terms, by orthogonal matching pursuit.

    Args:
        weights: The dense weights, one for each input.
        threshold: The threshold of the dense split.
        inputs: The rows to split, indexed [input, row].
        min_agreement: The fraction of rows on which the two splits must agree.

    Returns:
        The sparse weights and their threshold, or the dense ones if no approximation reaches `min_agreement`.
    """
    dense_sums = weights @ inputs
    centered_inputs = inputs - inputs.mean(axis=1, keepdims=True)
    below_mask = dense_sums <= threshold
    selected_indices = list[int]()
    centered_sums = dense_sums - dense_sums.mean()
    residual = centered_sums
    norms = np.linalg.norm(centered_inputs, axis=1) * (np.ptp(inputs, axis=1) > 0)
    sparse_weights = np.zeros(len(weights))
    for _ in range(np.count_nonzero(norms)):
        correlations = np.abs(centered_inputs @ residual) / np.where(norms > 0, norms, np.inf)
        correlations[selected_indices] = correlations[norms == 0] = -1
        selected_indices.append(int(correlations.argmax()))
        normalized_inputs = centered_inputs[selected_indices].T / norms[selected_indices]
        coefficients = np.linalg.lstsq(normalized_inputs, centered_sums)[0] / norms[selected_indices]
        residual = centered_sums - coefficients @ centered_inputs[selected_indices]
        sparse_weights[selected_indices] = [
            round_to_significant_digits(coefficient, 2) for coefficient in coefficients / (np.abs(coefficients[0]) or 1)
        ]
        sparse_sums = sparse_weights @ inputs
        sorted_sums = np.sort(sparse_sums)
        below_count = int(below_mask.sum())
        midpoint = sorted_sums[max(below_count - 1, 0) : below_count + 1].mean()
        sparse_threshold = round_threshold(midpoint, sorted_sums, int(sorted_sums.searchsorted(midpoint, "right")))
        agreement = ((sparse_sums <= sparse_threshold) == below_mask).mean()
        if agreement >= min_agreement or residual.std() <= _RESIDUAL_TOLERANCE * dense_sums.std():
            return sparse_weights, sparse_threshold
    return weights, threshold


class CNetExtractor:
    """An extractor that fits a tree on a network's units, and rewrites each split as a sparse sum of inputs."""

    def extract(self, dataset: ImitationDataset) -> ExtractorOutput:
        dataset.select_target_signature()
        network, network_notes = obtain_network(dataset, "c-net")
        arena = dataset.arena
        self._dataset = dataset
        input_count = len(dataset.signature.inputs)
        hidden_weights = compute_unscaled_weights(network, network.hidden_weights[0])
        # The inputs also connect directly to the outputs, so the tree may split on those sums and on single inputs.
        direct_weights = compute_unscaled_weights(network, network.output_weights[0])[:, :input_count]
        # A categorical input is fixed at its mean in every sum, so that the tree splits on it separately.
        is_categorical = dataset.categorical_input_mask
        categorical_means = dataset.turns.inputs[is_categorical].mean(axis=1, dtype=np.float64)
        hidden_weights[:, -1] += hidden_weights[:, :-1][:, is_categorical] @ categorical_means
        hidden_weights[:, :-1][:, is_categorical] = direct_weights[:, is_categorical] = 0
        self._feature_weights = np.vstack([hidden_weights[:, :-1], direct_weights, np.eye(input_count)])
        self._biases = hidden_weights[:, -1]
        rule_lists = []
        for _ in range(3):
            self._inputs = dataset.turns.inputs.astype(np.float64)
            features = self._feature_weights @ self._inputs
            features[: len(hidden_weights)] = compute_hidden_activations(hidden_weights, self._inputs)
            tree = fit_tree(dataset.target_signature, features.T, dataset.targets, MAX_LEAVES, 4)
            for min_agreement in _AGREEMENT_THRESHOLDS:
                self._split_terms: list[tuple[tuple[str, float], ...]] = []
                rewritten_tree = self._rewrite_splits(tree, np.ones(features.shape[1], bool), min_agreement)
                rule_lists.append(convert_tree_to_rules(rewritten_tree, self._split_terms))
            dataset.collect_turns(RuleList(dataset.signature, rule_lists[-1:]))
        rule_lists.sort(
            key=lambda rules: sum(len(condition.terms) for rule in rules for condition in rule.linear_conditions)
        )
        population = RuleList(dataset.signature, rule_lists)
        best_index = select_first_near_best(arena, population, arena.remaining // 2)
        return ExtractorOutput(population.select([best_index]), network_notes)

    def _rewrite_splits(self, tree: TreeNode, row_mask: Any, min_agreement: float) -> TreeNode:
        """Return `tree` with each split as a sparse sum in `_split_terms`, fitted on the rows in `row_mask`."""
        if isinstance(tree, LeafNode):
            return LeafNode(round_output_values(self._dataset.signature, tree.values))
        threshold = tree.threshold
        if tree.feature_index < len(self._biases):
            threshold = compute_linear_threshold(
                min(max(threshold, 1e-12), 1 - 1e-12), self._biases[tree.feature_index]
            )
        inputs = self._inputs[:, row_mask] if row_mask.sum() > 1 else self._inputs
        weights = self._feature_weights[tree.feature_index]
        is_categorical = self._dataset.categorical_input_mask
        if not weights[is_categorical].any():
            # Zeroed inputs cannot be selected as terms.
            weights, threshold = sparsify_split(weights, threshold, inputs * ~is_categorical[:, None], min_agreement)
        terms = tuple(
            (name, float(weight))
            for name, weight in zip(self._dataset.signature.inputs, weights, strict=True)
            if weight
        )
        if terms not in self._split_terms:
            self._split_terms.append(terms)
        below_mask = weights @ self._inputs <= threshold
        left_subtree = self._rewrite_splits(tree.left, row_mask & below_mask, min_agreement)
        right_subtree = self._rewrite_splits(tree.right, row_mask & ~below_mask, min_agreement)
        return create_split_node(self._split_terms.index(terms), threshold, left_subtree, right_subtree)
