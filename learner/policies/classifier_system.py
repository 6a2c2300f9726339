"""The learning classifier system of Froelich and others: triangular fuzzy matching and roulette wheel selection."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray
from ...compiled.jit import compile_inline, compile_kernel, to_int64, to_uint64
from ...compiled.random import draw_bits, to_uniform
from .base import (
    Decision,
    Policy,
    PolicyInput,
    Signature,
    build_arrays_by_itemsize,
    format_number,
    read_finite_array,
    round_value_for_range,
    validate_output_values,
)
from .sampling import sample_output_values, sample_row_uniforms

MATCH_THRESHOLD = 0.7
"""The match score (weighted mean of the input memberships) from which a rule is a candidate for selection."""

_UNDECIDED = -2
# From this input count, matching every rule costs several times as much as a simulator turn.
_MIN_INPUTS_FOR_REJECTION_SAMPLING = 16
# After this many rejected samples, it is faster to match every rule.
_MAX_REJECTION_ATTEMPTS = 8


class RuleBase(NamedTuple):
    """The rules of one population member.

    Attributes:
        half_widths: The half-width of each input's triangular membership function, which is 1 at the pattern value.
        input_importances: The relative weight of each input in the match score.
        patterns: The input values that each rule matches best.
        output_values: The output values that each rule sets.
        selection_weights: The relative probability of selecting each rule among those that match.
    """

    half_widths: Float64Array  # [input]
    input_importances: Float64Array  # [input]
    patterns: Float64Array  # [rule, input]
    output_values: Float64Array  # [rule, output]
    selection_weights: Float64Array  # [rule]


class ClassifierSystemPolicy(Policy):
    """A policy that samples, in proportion to weight, one of the rules that match the inputs.

    A rule that sets a masked choice never matches.

    Args:
        signature: The inputs and outputs.
        periods: The period of each input, or 0 if it is not periodic.
        rule_bases: The rule base of each member.
        exploration_rates: Each member's probability of random outputs, whose rule index is -1. If given, the outputs
            are also random when no rule matches. If None, the rule with the highest match score is then used.
    """

    kind = "classifiers"

    def __init__(
        self,
        signature: Signature,
        periods: Float64Array,
        rule_bases: Sequence[RuleBase],
        exploration_rates: Float64Array | None = None,
    ) -> None:
        self.signature = signature
        self.periods = periods
        self.rule_bases = list(rule_bases)
        self.exploration_rates = exploration_rates
        half_widths, importance, *rule_arrays = zip(*rule_bases, strict=True)
        self._rule_offsets = np.cumsum([0, *(len(member.selection_weights) for member in rule_bases)], dtype=np.int32)
        patterns, values, self._weights = map(np.concatenate, rule_arrays)
        input_weights = np.array(importance) / np.sum(importance, axis=1, keepdims=True)
        # Patterns are stored as [input, rule], so that the innermost loop runs over rules.
        self._match_arrays = (periods, 1 / np.array(half_widths), input_weights, patterns.T)
        self._match_arrays_by_dtype: dict[Any, tuple[FloatArray, FloatArray, FloatArray, FloatArray]] = {}
        self._values_by_itemsize = build_arrays_by_itemsize(np.vstack([values, signature.defaults]).T)

    @cached_property
    def _choice_indices(self) -> IntArray:
        """The action mask index of each choice that a rule sets, indexed [rule, discrete output]."""
        mask_rows = []
        offset = 0
        for output, values in zip(self.signature.outputs.values(), self._values_by_itemsize[8][:, :-1], strict=True):
            if output.choices:
                mask_rows.append(offset + output.find_nearest_choice_indices(values))
                offset += len(output.choices)
        return np.array(mask_rows, np.int32).reshape(len(mask_rows), len(self._weights)).T.copy()

    @cached_property
    def _cumulative_weights(self) -> Float64Array:
        """The cumulative sum of the rule weights, over all members."""
        return np.cumsum(self._weights, dtype=np.float64)

    def __len__(self) -> int:
        return len(self.rule_bases)

    def select(self, member_indices: Any) -> Self:
        members = [self.rule_bases[index] for index in member_indices]
        exploration_rates = None if self.exploration_rates is None else self.exploration_rates[member_indices]
        return type(self)(self.signature, self.periods, members, exploration_rates)

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        is_exploring = self.exploration_rates is not None
        # Column 0 selects the rule, column 1 decides whether to explore, and the others give the random outputs.
        uniforms = sample_row_uniforms(policy_input, 2 + len(self.signature.outputs))
        dtype = policy_input.inputs.dtype
        if dtype not in self._match_arrays_by_dtype:
            periods, slopes, input_weights, patterns = (
                np.ascontiguousarray(array, dtype) for array in self._match_arrays
            )
            self._match_arrays_by_dtype[dtype] = periods, slopes, input_weights, patterns
        match_scores = np.empty(len(self._weights), np.float32)
        member_indices = policy_input.broadcast_to_rows(policy_input.member_indices)
        rule_indices = np.full(policy_input.row_count, _UNDECIDED, np.int32)
        if self.exploration_rates is not None:
            rule_indices[uniforms[:, 1] < self.exploration_rates[member_indices]] = -1
        if (
            is_exploring
            and policy_input.action_mask is None
            and len(self.periods) >= _MIN_INPUTS_FOR_REJECTION_SAMPLING
        ):
            _select_rules_by_rejection(
                policy_input.inputs,
                member_indices,
                self._rule_offsets,
                *self._match_arrays_by_dtype[dtype],
                self._cumulative_weights,
                uniforms,
                rule_indices,
            )
        _select_rules_by_roulette(
            policy_input.inputs,
            policy_input.episode_offsets,
            policy_input.member_indices,
            self._rule_offsets,
            *self._match_arrays_by_dtype[dtype],
            self._weights,
            self._choice_indices,
            policy_input.action_mask,
            uniforms,
            is_exploring,
            match_scores,
            rule_indices,
        )
        value_indices = np.where(rule_indices < 0, -1, self._rule_offsets[member_indices] + rule_indices)
        outputs = self._values_by_itemsize[dtype.itemsize].take(value_indices, axis=1)
        if is_exploring and len(random_rows := np.flatnonzero(rule_indices < 0)):
            action_mask = None if policy_input.action_mask is None else policy_input.action_mask[:, random_rows]
            outputs[:, random_rows] = sample_output_values(self.signature, uniforms[random_rows, 2:], action_mask).T
        return Decision(outputs, rule_indices)

    def lines(self) -> list[str]:
        def format_rounded(value: float, half_width: float = 0) -> str:
            return format_number(round_value_for_range(value, half_width))

        def format_pattern(pattern: Float64Array) -> str:
            terms = zip(input_names, pattern, rule_base.half_widths, strict=True)
            return " AND ".join(f"{name} ~ {format_rounded(value, half_width)}" for name, value, half_width in terms)

        rule_base = self.rule_bases[0]
        input_names = self.signature.inputs
        input_weights = rule_base.input_importances / rule_base.input_importances.sum()
        lines = [
            f"IF {format_pattern(pattern)} THEN {self.signature.format_values(values)}"
            f"   (weight {format_rounded(weight)})"
            for pattern, values, weight in zip(
                rule_base.patterns, rule_base.output_values, rule_base.selection_weights, strict=True
            )
        ]
        input_descriptions = (
            f"{name} within {format_rounded(half_width)} counts {input_weight:.0%}"
            for name, half_width, input_weight in zip(input_names, rule_base.half_widths, input_weights, strict=True)
        )
        return [
            *lines,
            "",
            f"A match falls from 1 at its value to 0: {'; '.join(input_descriptions)}.",
            f"A rule that matches by {MATCH_THRESHOLD} or more is drawn by weight. If none does, the closest decides.",
        ]

    def compute_fingerprint(self) -> bytes:
        arrays = [self._rule_offsets, self._weights, *self._match_arrays, self._values_by_itemsize[8]]
        if self.exploration_rates is not None:
            arrays.append(self.exploration_rates)
        return b"".join(array.tobytes() for array in arrays)

    def to_dict(self) -> dict[str, Any]:
        rule_base = self.rule_bases[0]
        return {
            "periods": self.periods.tolist(),
            "reach": rule_base.half_widths.tolist(),
            "importance": rule_base.input_importances.tolist(),
            "patterns": rule_base.patterns.tolist(),
            "values": rule_base.output_values.tolist(),
            "weights": rule_base.selection_weights.tolist(),
        }

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        input_count = len(signature.inputs)
        weights = read_finite_array(data, "weights", -1)
        periods, half_widths, importance = (
            read_finite_array(data, key, input_count) for key in ("periods", "reach", "importance")
        )
        patterns = read_finite_array(data, "patterns", len(weights), input_count)
        values = read_finite_array(data, "values", len(weights), len(signature.outputs))
        if (min_value := min(half_widths.min(), importance.min(), weights.min(initial=1))) <= 0:
            raise ValueError(f"reach, importance and weights must be positive, but contain {min_value:g}")
        validate_output_values(signature, values)
        return cls(signature, periods, [RuleBase(half_widths, importance, patterns, values, weights)])


@compile_inline
def _compute_triangular_membership(distance: Any, period: Any, slope: Any) -> Any:
    """Return max(1 - |`distance`| * `slope`, 0), after wrapping `distance` if `period` is not 0."""
    if period:
        distance -= period * np.rint(distance / period)
    membership = np.float32(1) - abs(distance) * slope
    return membership if membership > 0 else np.float32(0)  # a missing input matches no pattern


@compile_kernel
def _select_rules_by_rejection(
    inputs: FloatArray,
    member_indices: IntArray,
    rule_offsets: IntArray,
    periods: FloatArray,
    slopes: FloatArray,
    input_weights: FloatArray,
    patterns: FloatArray,
    cumulative_weights: Float64Array,
    uniforms: Float64Array,
    rule_indices: IntArray,
) -> None:
    """Select rules by rejection sampling: sample among all of a member's rules by weight until one matches.

    The result has the same distribution as roulette wheel selection. A row of `rule_indices` stays `_UNDECIDED` if
    every attempt is rejected.
    """
    for row in range(len(rule_indices)):
        member = member_indices[row]
        key = to_int64(uniforms[row, 0] * 2**53)
        start = rule_offsets[member]
        end = rule_offsets[member + 1]
        for attempt in range(_MAX_REJECTION_ATTEMPTS if rule_indices[row] == _UNDECIDED and end > start else 0):
            weight_offset = cumulative_weights[start - 1] if start else 0.0
            total_weight = cumulative_weights[end - 1] - weight_offset
            target_weight = weight_offset + to_uniform(draw_bits(key, attempt)) * total_weight
            # Branchless binary search for the first cumulative weight above `target_weight`.
            rule = to_uint64(start)
            remaining_count = to_uint64(end - start)
            while remaining_count > 1:
                half = remaining_count >> to_uint64(1)
                rule = rule + half * to_uint64(cumulative_weights[rule + half - to_uint64(1)] <= target_weight)
                remaining_count = remaining_count - half
            match_score = np.float32(0)
            for index in range(len(periods)):
                distance = inputs[index, row] - patterns[index, rule]
                match_score += input_weights[member, index] * _compute_triangular_membership(
                    distance, periods[index], slopes[member, index]
                )
            if match_score >= MATCH_THRESHOLD:
                rule_indices[row] = to_int64(rule) - start
                break


@compile_kernel
def _select_rules_by_roulette(
    inputs: FloatArray,
    episode_offsets: IntArray,
    member_indices: IntArray,
    rule_offsets: IntArray,
    periods: FloatArray,
    slopes: FloatArray,
    input_weights: FloatArray,
    patterns: FloatArray,
    selection_weights: Float64Array,
    choice_indices: IntArray,
    action_mask: BoolArray | None,
    uniforms: Float64Array,
    is_exploring: bool,
    match_scores: FloatArray,
    rule_indices: IntArray,
) -> None:
    """Fill each `_UNDECIDED` row of `rule_indices` by roulette wheel selection among the matching rules.

    If no rule matches, the result is -1 when `is_exploring`, and otherwise the rule with the highest match score.
    `match_scores` is a scratch buffer with one element per rule.
    """
    for episode in range(len(member_indices)):
        member = member_indices[episode]
        start = np.uint32(rule_offsets[member])
        end = np.uint32(rule_offsets[member + 1])
        for row in range(episode_offsets[episode], episode_offsets[episode + 1]):
            if rule_indices[row] != _UNDECIDED:
                continue
            for rule in range(start, end):
                match_scores[rule] = 0
            for index in range(len(periods)):
                value = inputs[index, row]
                period = periods[index]
                slope = slopes[member, index]
                input_weight = input_weights[member, index]
                for rule in range(start, end):
                    match_scores[rule] += input_weight * _compute_triangular_membership(
                        value - patterns[index, rule], period, slope
                    )
            if action_mask is not None:
                for rule in range(start, end):
                    for choice in choice_indices[rule]:
                        if not action_mask[choice, row]:
                            match_scores[rule] = -1
            total_weight = 0.0
            best_rule = -1
            best_score = np.float32(-1)
            for rule in range(start, end):
                total_weight += selection_weights[rule] * (match_scores[rule] >= MATCH_THRESHOLD)
                if match_scores[rule] > best_score:
                    best_rule = to_int64(rule - start)
                    best_score = match_scores[rule]
            rule_indices[row] = -1 if is_exploring else best_rule
            remaining_weight = total_weight * uniforms[row, 0]
            for rule in range(start, end if total_weight else start):
                if match_scores[rule] >= MATCH_THRESHOLD:
                    rule_indices[row] = rule - start
                    remaining_weight -= selection_weights[rule]
                    if remaining_weight < 0:
                        break
