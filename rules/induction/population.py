"""A population of rule lists that differ only in their numbers, stored as arrays instead of rule objects."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.policies import Rule, RuleList, Signature


class RuleListPopulation(RuleList):
    """Variants of `rules`, with `thresholds` indexed [member, condition] and `values` indexed [member, rule, output].

    Every condition of `rules` must be linear, and every member must make the same discrete choices as `rules`.
    """

    def __init__(
        self, signature: Signature, rules: Sequence[Rule], thresholds: Float64Array, values: Float64Array
    ) -> None:
        self._template = RuleList(signature, [rules])
        self._parameters = (thresholds, values)
        super().__init__(signature, [self._build_member_rules(0)])
        self._rule_offsets = np.arange(len(values) + 1, dtype=np.int32) * np.int32(len(rules))

    def _build_member_rules(self, member_index: int) -> list[Rule]:
        thresholds, values = (array[member_index].tolist() for array in self._parameters)
        threshold_iterator = iter(thresholds)
        rules = []
        for rule, rule_values in zip(self._template.rules, values, strict=True):
            conditions = [
                condition._replace(threshold=next(threshold_iterator)) for condition in rule.linear_conditions
            ]
            rules.append(Rule(tuple(conditions), tuple(rule_values)))
        return rules

    def __len__(self) -> int:
        return len(self._rule_offsets) - 1

    def select(self, member_indices: Any) -> Self:
        return type(self)(self.signature, self._template.rules, *(array[member_indices] for array in self._parameters))

    def _build_kernel_arrays(self, dtype: np.dtype[Any], has_mask: bool) -> tuple[Any, ...]:
        """Tile the template's kernel arrays for every member, and substitute each member's thresholds and values."""
        test_offsets, tests, terms, _ = self._template._build_kernel_arrays(dtype, has_mask)
        thresholds, values = self._parameters
        rules = self._template.rules
        threshold_indices = [
            offset + condition_index
            for offset, rule in zip(test_offsets[:-1], rules, strict=True)
            for condition_index in range(len(rule.linear_conditions))
        ]
        tiled_tests = np.tile(tests, (len(self), 1))
        tiled_tests["limit"][:, threshold_indices] = self._compute_limits(
            [condition.operator for rule in rules for condition in rule.linear_conditions], thresholds, dtype
        )
        rule_offsets = np.arange(len(self))[:, None] * len(tests) + test_offsets[:-1]
        values_by_output = np.ascontiguousarray(values.reshape(-1, values.shape[2]).T, dtype)
        return np.append(rule_offsets, tiled_tests.size).astype(np.int32), tiled_tests.ravel(), terms, values_by_output
