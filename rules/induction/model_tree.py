"""A model tree, whose leaves are sparse linear regressions, fitted as a rule list with computed values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...bridge.expressions import Expression, quote_identifier
from ...bridge.protocol.description import Parameter
from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.decision_tree import (
    LeafNode,
    TreeNode,
    build_identity_features,
    convert_tree_to_rules,
    create_split_node,
)
from ...learner.imitation.discrete_inputs import find_input_levels
from ...learner.imitation.rounding import compute_weighted_sum, round_output_value, round_to_scale
from ...learner.imitation.targets import decode_targets, encode_targets
from ...learner.policies import Rule, RuleList, Signature
from ...learner.policies.base import format_number, round_to_significant_digits
from ...learner.policies.rule_list import LinearTerms, format_linear_terms

_MAX_DEPTH = 3  # at most 8 rules
_MAX_TERMS = 4
_MAX_ROWS = 1000
_MAX_SPLIT_REGRESSORS = 6  # the inputs on which both sides of a candidate split are regressed
_THRESHOLD_COUNT = 12  # per feature, in the coarse search
_MIN_ERROR_REDUCTION = 0.15  # the fraction of the remaining squared error that a term or a split must remove
_NEGLIGIBLE_ERROR = 1e-5  # the mean squared error, in fractions of the outputs' ranges, at which fitting stops
_RIDGE = 1e-9
_WEIGHT_DIGITS = 3


def fit_model_tree(dataset: ImitationDataset, reference_rules: Sequence[Rule]) -> RuleList:
    """Fit rules in which each continuous output is a linear function of a few inputs.

    The tree splits on single inputs, and on the weighted sums in the conditions of `reference_rules`.
    """
    signature = dataset.signature
    sums = (condition.terms for rule in reference_rules for condition in rule.linear_conditions)
    features = list(dict.fromkeys([*build_identity_features(signature), *sums]))
    fitter = _ModelTreeFitter(dataset, features)
    return RuleList(signature, [convert_tree_to_rules(fitter.fit_node(np.arange(fitter.row_count), 0), features)])


class _Regression(NamedTuple):
    """A least-squares fit: the indices of its inputs, their weights, and its sum of squared errors."""

    input_indices: list[int]
    weights: Float64Array
    error: float


class _Split(NamedTuple):
    """A split of a node's rows, and the sum of squared errors of the regressions on its two sides."""

    error: float
    feature_index: int
    threshold: float


def _is_improvement(new_error: float, error: float, row_count: int, parameter_count: int) -> bool:
    """Return whether `parameter_count` more parameters reduce `error` substantially, and by twice the BIC penalty."""
    bic_ratio = math.exp(-2 * parameter_count * math.log(row_count) / row_count)
    return new_error < error * min(1 - _MIN_ERROR_REDUCTION, bic_ratio)


def _solve_normal_equations(gram: Float64Array, moments: Float64Array) -> Float64Array:
    """Return ridge regression weights for the stacked Gram matrices `gram` and input-target products `moments`."""
    return np.asarray(np.linalg.solve(gram + _RIDGE * np.eye(gram.shape[-1]), moments), np.float64)


def _select_terms(inputs: Float64Array, target: Float64Array) -> _Regression:
    """Regress `target` on `inputs`, indexed [row, input], by forward selection."""
    inputs = inputs - inputs.mean(axis=0)
    target = target - target.mean()
    row_count = len(target)
    gram, moments = inputs.T @ inputs, inputs.T @ target
    total_error = float(target @ target)
    best = _Regression([], np.empty(0), total_error)
    while len(best.input_indices) < min(_MAX_TERMS, len(gram), row_count - 3):
        if best.error <= _NEGLIGIBLE_ERROR * row_count:
            break
        subsets = np.array([[*best.input_indices, i] for i in range(len(gram)) if i not in best.input_indices])
        weights = _solve_normal_equations(gram[subsets[:, :, None], subsets[:, None]], moments[subsets, None])[..., 0]
        errors = total_error - (weights * moments[subsets]).sum(axis=1)
        index = int(errors.argmin())
        if errors[index] >= (1 - _MIN_ERROR_REDUCTION) * best.error:
            break
        best = _Regression(subsets[index].tolist(), weights[index], max(float(errors[index]), 0))
    return best


class _ModelTreeFitter:
    """A greedy fitter of a model tree to a sample of the distinct turns of `dataset`, with splits on `features`."""

    def __init__(self, dataset: ImitationDataset, features: Sequence[LinearTerms]) -> None:
        signature = dataset.signature
        turns = dataset.turns.sample_rows(_MAX_ROWS, dataset.arena.rng)
        turns = turns.select_rows(np.unique(turns.inputs, axis=1, return_index=True)[1])
        levels = find_input_levels(signature, dataset.turns.inputs)
        inputs = dataset.standardize_inputs(turns)
        is_regressor = np.isfinite(inputs).all(axis=1) & np.array([name not in levels for name in signature.inputs])
        self.row_count = turns.row_count
        self._signature = signature
        self._turns = turns
        self._regressor_names = [signature.inputs[index] for index in np.flatnonzero(is_regressor)]
        self._regressor_scales = dataset.input_scales[is_regressor]
        self._regressors = inputs[is_regressor].T
        self._features = np.array([compute_weighted_sum(terms, signature.inputs, turns.inputs) for terms in features])
        # A continuous target is a linear fraction of its range even on a logarithmic scale, as the rule computes it.
        self._continuous_targets = {
            name: (values.astype(np.float64) - output.low) / (output.high - output.low or 1)
            for (name, output), values in zip(signature.outputs.items(), turns.outputs, strict=True)
            if not output.choices
        }
        self._choice_targets = {
            name: encode_targets(Signature({name: output}), values[None])
            for (name, output), values in zip(signature.outputs.items(), turns.outputs, strict=True)
            if output.choices
        }

    def fit_node(self, rows: Any, depth: int) -> TreeNode:
        """Return the subtree for the turns at the indices `rows`, whose root is at `depth`."""
        regressions, error = self._fit_leaf(rows)
        is_splittable = depth < _MAX_DEPTH and error > _NEGLIGIBLE_ERROR * self.row_count
        if is_splittable and (split := self._find_split(rows, regressions)):
            is_left = self._features[split.feature_index, rows] <= split.threshold
            sides = rows[is_left], rows[~is_left]
            split_error = sum(self._fit_leaf(side)[1] for side in sides)
            if _is_improvement(split_error, error, len(rows), parameter_count=3):
                subtrees = (self.fit_node(side, depth + 1) for side in sides)
                return create_split_node(split.feature_index, split.threshold, *subtrees)
        values = (
            decode_targets(Signature({name: output}), self._choice_targets[name][rows].mean(axis=0))[0]
            if output.choices
            else self._build_value(output, self._continuous_targets[name], regressions[name], rows)
            for name, output in self._signature.outputs.items()
        )
        return LeafNode(tuple(values))

    def _fit_leaf(self, rows: Any) -> tuple[dict[str, _Regression], float]:
        """Return the regression of each continuous output on `rows`, and the squared error of all outputs."""
        regressions = {
            name: _select_terms(self._regressors[rows], target[rows])
            for name, target in self._continuous_targets.items()
        }
        choice_error = sum(len(rows) * target[rows].var(axis=0).sum() for target in self._choice_targets.values())
        return regressions, sum(regression.error for regression in regressions.values()) + float(choice_error)

    def _find_split(self, rows: Any, regressions: dict[str, _Regression]) -> _Split | None:
        """Return the split of `rows` with the lowest error, by a coarse search and a refinement of the best feature."""
        selected_indices = [index for regression in regressions.values() for index in regression.input_indices]
        targets = np.column_stack([target[rows] for target in self._continuous_targets.values()])
        # An input whose slope changes sign has no correlation with a target, but its square does.
        squares = (self._regressors[rows] - self._regressors[rows].mean(axis=0)) ** 2
        curvatures = np.abs((squares - squares.mean(axis=0)).T @ targets).sum(axis=1)
        regressor_indices = list(dict.fromkeys([*selected_indices, *np.argsort(-curvatures, kind="stable").tolist()]))
        design = np.column_stack(
            [np.ones(len(rows)), self._regressors[rows][:, regressor_indices[:_MAX_SPLIT_REGRESSORS]]]
        )
        choices = np.hstack([np.empty((len(rows), 0)), *(target[rows] for target in self._choice_targets.values())])
        search = _SplitSearch(design, targets, choices)
        splits = [
            split
            for index, values in enumerate(self._features[:, rows])
            if (split := search.find_threshold(index, values, is_refined=False))
        ]
        if not splits:
            return None
        feature_index = min(splits).feature_index
        return search.find_threshold(feature_index, self._features[feature_index, rows], is_refined=True)

    def _build_value(
        self, output: Parameter, target: Float64Array, regression: _Regression, rows: Any
    ) -> float | Expression:
        """Return `regression` as a rounded expression in the simulator's units, or as a number if it has no terms."""
        range_width = output.high - output.low
        values = output.low + range_width * target[rows]
        if not regression.input_indices:
            return round_output_value(output, float(values.mean()))
        weights = regression.weights * range_width / self._regressor_scales[regression.input_indices]
        terms = tuple(
            (self._regressor_names[index], round_to_significant_digits(weight, _WEIGHT_DIGITS))
            for index, weight in sorted(zip(regression.input_indices, weights, strict=True))
        )
        sums = compute_weighted_sum(terms, self._signature.inputs, self._turns.inputs[:, rows])
        intercept = round_to_scale((values - sums).mean(), values.std() / 10)
        text = format_linear_terms(tuple((quote_identifier(name), weight) for name, weight in terms))
        return Expression(
            f"{text} {'-' if intercept < 0 else '+'} {format_number(abs(intercept))}".removesuffix(" + 0")
        )


class _SplitSearch:
    """A search for thresholds, with a regression of `targets` on `design` and a mean of `choices` on each side.

    All three arrays are indexed [row, column], and the first column of `design` is 1.
    """

    def __init__(self, design: Float64Array, targets: Float64Array, choices: Float64Array) -> None:
        self._columns = np.hstack([design, targets, choices])
        self._design_width = design.shape[1]
        self._choice_offset = design.shape[1] + targets.shape[1]
        self._total_products = self._columns[:, : self._design_width].T @ self._columns
        self._total_squares = float((self._columns[:, self._design_width :] ** 2).sum())

    def find_threshold(self, feature_index: int, values: Float64Array, is_refined: bool) -> _Split | None:
        """Return the best split on the feature with `values`: among a few quantiles or, if `is_refined`, all."""
        order = np.argsort(values, kind="stable")
        sorted_values = values[order]
        left_counts = np.flatnonzero(np.diff(sorted_values) > 0) + 1
        min_count = self._design_width + 2
        left_counts = left_counts[(left_counts >= min_count) & (left_counts <= len(values) - min_count)]
        if not len(left_counts):
            return None
        if not is_refined:
            left_counts = left_counts[:: math.ceil(len(left_counts) / _THRESHOLD_COUNT)]
        segments = np.split(self._columns[order], left_counts)[:-1]
        left_products = np.cumsum([segment[:, : self._design_width].T @ segment for segment in segments], axis=0)
        explained = self._compute_explained_squares(left_products)
        explained += self._compute_explained_squares(self._total_products - left_products)
        left_count = left_counts[explained.argmax()]
        threshold = float(sorted_values[left_count - 1 : left_count + 1].mean())
        if threshold == sorted_values[left_count]:  # the two values are adjacent floats
            threshold = float(sorted_values[left_count - 1])
        return _Split(self._total_squares - float(explained.max()), feature_index, threshold)

    def _compute_explained_squares(self, products: Float64Array) -> Float64Array:
        """Return the explained sum of squares of each side, from `products` indexed [side, design column, column]."""
        moments = products[:, :, self._design_width : self._choice_offset]
        weights = _solve_normal_equations(products[:, :, : self._design_width], moments)
        choice_squares = (products[:, 0, self._choice_offset :] ** 2).sum(axis=1) / products[:, 0, 0]
        return np.asarray((weights * moments).sum(axis=(1, 2)) + choice_squares)
