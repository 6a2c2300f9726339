"""Fitting of a small regression tree to labeled turns, and its conversion to rules."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...bridge.expressions import Expression
from ...bridge.protocol.step_data import Float64Array
from ..policies import Condition, Rule, Signature
from .rounding import to_integer_condition
from .targets import decode_targets


class LeafNode(NamedTuple):
    """A decision tree leaf, whose `values` hold the predicted value of each output."""

    values: tuple[float | Expression, ...]


class SplitNode(NamedTuple):
    """An internal tree node. A row goes to `left` if feature `feature_index` <= `threshold`, else to `right`."""

    feature_index: int
    threshold: float
    left: TreeNode
    right: TreeNode


type TreeNode = LeafNode | SplitNode
type FeatureBounds = dict[int, tuple[float, float]]
"""For each bounded feature's index, its exclusive lower bound and inclusive upper bound."""


def fit_tree(
    signature: Signature, features: Any, targets: Float64Array, max_leaves: int, max_depth: int | None = None
) -> TreeNode:
    """Fit a regression tree.

    Args:
        signature: The signature that `targets` were encoded with.
        features: The feature values, indexed [row, feature].
        targets: The result of `encode_targets`, indexed [row, unit].
        max_leaves: The maximum number of leaves.
        max_depth: The maximum depth, or None for no limit.
    """
    from sklearn.tree import DecisionTreeRegressor

    if max_leaves < 2 or not features.shape[1]:
        return LeafNode(decode_targets(signature, np.mean(targets, axis=0)))
    regressor = DecisionTreeRegressor(
        max_leaf_nodes=max_leaves, max_depth=max_depth, min_samples_leaf=0.01 / max_leaves, random_state=0
    )
    # scikit-learn converts to float32 and treats values within 1e-7 as equal. Ranks preserve every possible split.
    ranks = np.column_stack([np.unique(column, return_inverse=True)[1] for column in features.T])
    fitted_tree = regressor.fit(ranks, targets).tree_

    def convert_node(node_index: int, row_indices: Any) -> TreeNode:
        if fitted_tree.children_left[node_index] < 0:
            return LeafNode(decode_targets(signature, fitted_tree.value[node_index, :, 0]))
        feature_index = int(fitted_tree.feature[node_index])
        goes_left = ranks[row_indices, feature_index] <= fitted_tree.threshold[node_index]
        left_max = float(features[row_indices[goes_left], feature_index].max())
        right_min = float(features[row_indices[~goes_left], feature_index].min())
        midpoint = (left_max + right_min) / 2
        left = convert_node(fitted_tree.children_left[node_index], row_indices[goes_left])
        right = convert_node(fitted_tree.children_right[node_index], row_indices[~goes_left])
        return create_split_node(
            feature_index, midpoint if features.dtype.type(midpoint) < right_min else left_max, left, right
        )

    return convert_node(0, np.arange(len(features)))


def create_split_node(
    feature_index: int, threshold: float, left_subtree: TreeNode, right_subtree: TreeNode
) -> TreeNode:
    """Return a `SplitNode`, or `left_subtree` if the two subtrees are equal."""
    return (
        left_subtree
        if left_subtree == right_subtree
        else SplitNode(feature_index, threshold, left_subtree, right_subtree)
    )


def iter_leaf_regions(tree: TreeNode, bounds: FeatureBounds = {}) -> Iterator[tuple[FeatureBounds, LeafNode]]:  # noqa: B006
    """Yield each reachable leaf of `tree` with the feature bounds of its path, intersected with `bounds`."""
    if isinstance(tree, LeafNode):
        yield bounds, tree
        return
    lower_bound, upper_bound = bounds.get(tree.feature_index, (-math.inf, math.inf))
    for child, child_bounds in (
        (tree.left, (lower_bound, min(upper_bound, tree.threshold))),
        (tree.right, (max(lower_bound, tree.threshold), upper_bound)),
    ):
        if child_bounds[0] < child_bounds[1]:
            yield from iter_leaf_regions(child, bounds | {tree.feature_index: child_bounds})


def convert_tree_to_rules(
    tree: TreeNode, features: Sequence[tuple[tuple[str, float], ...]], integer_mask: Any = None
) -> list[Rule]:
    """Return one rule for each leaf. The rules are disjoint, so the longest becomes the unconditional last rule.

    Args:
        tree: The tree to convert.
        features: For each feature, the (input name, weight) terms of its weighted sum.
        integer_mask: For each feature, whether it is an integer, so that `> 2` is written as `>= 3`.
    """
    rules = []
    for bounds, leaf in iter_leaf_regions(tree):
        conditions = []
        for feature, (lower_bound, upper_bound) in bounds.items():
            is_integer = integer_mask is not None and integer_mask[feature]
            for operator, bound in ((">", lower_bound), ("<=", upper_bound)):
                if math.isfinite(bound):
                    condition = Condition(features[feature], operator, bound)
                    conditions.append(to_integer_condition(condition) if is_integer else condition)
        rules.append(Rule(tuple(conditions), leaf.values))
    *shorter_rules, longest_rule = sorted(rules, key=lambda rule: len(rule.conditions))
    return [*shorter_rules, Rule((), longest_rule.values)]


def build_identity_features(signature: Signature) -> list[tuple[tuple[str, float], ...]]:
    """Return one feature for each input of `signature`, consisting of that input with weight 1."""
    return [((name, 1.0),) for name in signature.inputs]
