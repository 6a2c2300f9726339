"""The kernels that find the first matching rule of a rule list, from the tables that `RuleList` builds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from ...compiled.jit import compile_kernel
from ...compiled.simd import LANE_COUNT, broadcast_scalar, load_vector, multiply_add, select_lanes, store_vector

LESS_EQUAL, EQUAL, NOT_EQUAL = range(3)
"""The comparisons of a test."""


@compile_kernel
def match_rules_float32(
    inputs: FloatArray,
    episode_offsets: IntArray,
    member_indices: IntArray,
    rule_offsets: IntArray,
    test_offsets: IntArray,
    tests: NDArray[Any],
    terms: NDArray[Any],
    matched_rule_indices: FloatArray,
) -> None:
    """Write the index of each row's first matching rule to `matched_rule_indices`, `LANE_COUNT` rows at a time.

    Rules are visited in reverse order, so that an earlier match overwrites a later one without branching per row.
    """
    for episode in range(len(member_indices)):
        first_rule = rule_offsets[member_indices[episode]]
        last_rule = rule_offsets[member_indices[episode] + 1] - 1
        for row in range(episode_offsets[episode], episode_offsets[episode + 1], LANE_COUNT):
            selected = broadcast_scalar(last_rule - first_rule)
            for rule in range(last_rule - 1, first_rule - 1, -1):
                candidate = broadcast_scalar(rule - first_rule)
                for test in range(np.uint32(test_offsets[rule]), np.uint32(test_offsets[rule + 1])):
                    total = broadcast_scalar(0)
                    for term in range(tests[test].term_start, tests[test].term_end):
                        values = load_vector(inputs, terms[term].input_index * inputs.shape[1] + row)
                        total = multiply_add(values, terms[term].weight, total)
                    if tests[test].comparison == LESS_EQUAL:
                        candidate = select_lanes(total <= tests[test].limit, candidate, selected)
                    elif tests[test].comparison == EQUAL:
                        candidate = select_lanes(total == tests[test].limit, candidate, selected)
                    else:
                        candidate = select_lanes(total == tests[test].limit, selected, candidate)
                selected = candidate
            store_vector(matched_rule_indices, row, selected)


@compile_kernel
def match_rules_float64(
    inputs: Float64Array,
    episode_offsets: IntArray,
    member_indices: IntArray,
    rule_offsets: IntArray,
    test_offsets: IntArray,
    tests: NDArray[Any],
    terms: NDArray[Any],
    matched_rule_indices: FloatArray,
) -> None:
    """Match rules like `match_rules_float32`, but one row at a time, for float64 inputs."""
    for episode in range(len(member_indices)):
        first_rule = rule_offsets[member_indices[episode]]
        for row in range(episode_offsets[episode], episode_offsets[episode + 1]):
            rule = first_rule
            test = test_offsets[first_rule]
            while test < test_offsets[rule + 1]:
                total = 0.0
                limit = tests[test].limit
                comparison = tests[test].comparison
                for term in range(tests[test].term_start, tests[test].term_end):
                    total += inputs[terms[term].input_index, row] * terms[term].weight
                if total <= limit if comparison == LESS_EQUAL else (total == limit) == (comparison == EQUAL):
                    test += 1
                else:
                    rule += 1
                    test = test_offsets[rule]
            matched_rule_indices[row] = rule - first_rule
