"""Translation of each policy class to an IR function that sets the outputs and returns a rule index, or -1."""

import math
from functools import singledispatch
from typing import Any

import numpy as np

from ....bridge.errors import TurnlinkError
from ....bridge.protocol.description import Parameter
from ...policies import Constant, DeepNetwork, Network, Policy, Rule, RuleList
from ...policies.base import PREVIOUS_PREFIX
from ...policies.classifier_system import MATCH_THRESHOLD, ClassifierSystemPolicy
from ...policies.composite import DEFAULT_VALUE_PREFIX, EPISODE_DRAW_INPUT, CompositePolicy, convert_to_rule_list
from ...policies.decision_table import DecisionTablePolicy
from ...policies.hidden_markov import STATE_NAMES, HiddenMarkovPolicy
from ...policies.open_loop import CyclicPolicy, RandomPolicy
from ...policies.sampling import sample_row_uniforms
from ...policies.specialists import SpecialistEnsemblePolicy
from .builder import (
    TEST_VECTOR_COUNT,
    ExtraInput,
    ProgramBuilder,
    add_gaussian_samples,
    emit_array,
    format_comment,
    format_denormalization,
    format_number,
    indent_lines,
)
from .networks import translate_deep_network, translate_network
from .rule_lists import emit_conditional, sample_value_near_threshold, translate_condition, translate_rule_list


@singledispatch
def translate_policy(policy: Policy, builder: ProgramBuilder) -> str:
    """Add the IR function for `policy` to `builder`, and return the expression that calls it."""
    raise TurnlinkError(f"a {policy.kind} policy cannot be exported; run `turnlink extract` and export the rules")


translate_policy.register(RuleList, translate_rule_list)
translate_policy.register(Network, translate_network)
translate_policy.register(DeepNetwork, translate_deep_network)


@translate_policy.register
def _translate_constant_policy(policy: Constant, builder: ProgramBuilder) -> str:
    return translate_rule_list(RuleList(policy.signature, [[Rule((), tuple(policy.values[0]))]]), builder)


@translate_policy.register
def _translate_decision_table(policy: DecisionTablePolicy, builder: ProgramBuilder) -> str:
    bin_edges = {
        name: edges for name, edges in zip(policy.signature.inputs, policy.bin_edges, strict=True) if len(edges)
    }
    builder.check_threshold_precision(edge for edges in bin_edges.values() for edge in edges)
    samples = {}
    for name, edges in bin_edges.items():
        sampled_edges = builder.rng.choice(edges, TEST_VECTOR_COUNT)
        samples[name] = np.array([sample_value_near_threshold(edge, builder) for edge in sampled_edges])
    builder.test_samples.append(samples)
    body = ["cell_index: int = 0"]
    stride = math.prod(len(edges) + 1 for edges in bin_edges.values())
    for name, edges in bin_edges.items():
        stride //= len(edges) + 1
        for edge in edges:
            condition = f"{builder.format_input(name)} > to_real({format_number(edge)})"
            body += emit_conditional([condition], [f"cell_index += {stride}"])
    values_table = _add_output_table(builder, policy, "CELL_VALUES", policy.actions[policy.action_indices[0]])
    body += _emit_table_lookup(builder, policy, values_table, "cell_index")
    description = "Discretize each input into bins, look up the cell for that combination, and return its index."
    return builder.add_function("evaluate_table", description, [*body, "return cell_index"])


@translate_policy.register
def _translate_classifier_system(policy: ClassifierSystemPolicy, builder: ProgramBuilder) -> str:
    rule_base, signature = policy.rule_bases[0], policy.signature
    rule_count = len(rule_base.selection_weights)
    normalized_importance = rule_base.input_importances / rule_base.input_importances.sum()
    builder.check_input_precision(rule_base.patterns, rule_base.half_widths)
    if rule_count:
        sampled_patterns = rule_base.patterns[builder.rng.integers(rule_count, size=TEST_VECTOR_COUNT)]
        add_gaussian_samples(builder, signature.inputs, sampled_patterns.T, rule_base.half_widths / 3)
    match_arguments = [
        builder.add_table("PATTERNS", "For each rule, the input values that match exactly.", rule_base.patterns)
        + "[i]",
        builder.add_table("PERIODS", "For each input, its period, or 0 if it is not periodic.", policy.periods),
        builder.add_table(
            "MATCH_RADII", "For each input, the distance at which its match is 0.", rule_base.half_widths
        ),
        builder.add_table("INPUT_WEIGHTS", "For each input, its weight in a match score.", normalized_importance),
    ]
    weights_table = builder.add_table(
        "RULE_WEIGHTS", "For each rule, its sampling weight.", rule_base.selection_weights
    )
    values_table = _add_output_table(builder, policy, "RULE_VALUES", rule_base.output_values)
    loop_body = [f"scores[i] = compute_match_score(values, {', '.join(match_arguments)}, {len(signature.inputs)})"]
    for index, (name, output) in enumerate(signature.outputs.items()):
        if output.choices:
            choice_range = builder.format_choice_range(name, output)
            choice_index = f"find_nearest_choice(CHOICES, None, {choice_range}, {values_table}[i][{index}])"
            loop_body += emit_conditional([f"not choice_mask[{choice_index}]"], ["scores[i] = -1.0"])
    threshold = format_number(MATCH_THRESHOLD)
    random_input = _add_random_input(builder, 0)
    default_assignments = [
        builder.format_output_assignment(name, format_number(output.default))
        for name, output in signature.outputs.items()
    ]
    body = [
        *emit_array("values", map(builder.format_input, signature.inputs)),
        f"scores: DoubleArray = zeros({max(rule_count, 1)})",
        f"for i in range({rule_count}):",
        *indent_lines(loop_body),
        f"rule_index: int = sample_rule(scores, {weights_table}, {rule_count}, {threshold}, {random_input})",
        *emit_conditional(["rule_index < 0"], [*default_assignments, "return -1"]),
        *_emit_table_lookup(builder, policy, values_table, "rule_index"),
        "return rule_index",
    ]
    description = "Sample one of the rules whose patterns match the inputs, apply it, and return its index."
    return builder.add_function("evaluate_classifiers", description, body)


@translate_policy.register
def _translate_hidden_markov_policy(policy: HiddenMarkovPolicy, builder: ProgramBuilder) -> str:
    signature = policy.signature
    chains = policy.parameters
    state_count = len(STATE_NAMES)
    builder.is_approximate = True
    emission_weight_ranges = np.ptp(chains.emission_weights[:, :, :-1], axis=1).max(axis=0)
    input_scales = 1 / np.where(emission_weight_ranges > 0, emission_weight_ranges, 1)
    add_gaussian_samples(builder, signature.inputs, 0, input_scales)
    features = {name: f"finite_or_default({builder.format_input(name)}, 0.0)" for name in signature.inputs}
    for name, output in signature.outputs.items():
        features[PREVIOUS_PREFIX + name] = _format_normalization(
            builder, name, output, features[PREVIOUS_PREFIX + name]
        )
    description = "For each parameter and state: the feature weights of the log likelihood, then the bias."
    emissions_table = builder.add_table("EMISSIONS", description, np.vstack(chains.emission_weights))  # type: ignore[call-overload]
    description = "For each parameter, the initial probability of each state."
    start_table = builder.add_table("START_PROBABILITIES", description, chains.initial_probabilities)
    description = "For each parameter, the state transition matrix, in row-major order."
    transitions_table = builder.add_table(
        "TRANSITIONS", description, chains.transition_probabilities.reshape(len(chains.initial_probabilities), -1)
    )
    description = "For each parameter and state, the change of the parameter as a fraction of its range."
    deltas_table = builder.add_table("STATE_DELTAS", description, chains.output_deltas)
    body = [
        *emit_array("features", features.values()),
        f"log_scores: DoubleArray = zeros({state_count})",
        "state: int = 0",
    ]
    for index, (name, output) in enumerate(signature.outputs.items()):
        previous_fraction = f"features[{signature.inputs.index(PREVIOUS_PREFIX + name)}]"
        fraction = f"clip(to_float64({previous_fraction} + {deltas_table}[{index}][state]), 0.0, 1.0)"
        emission_weights = f"{emissions_table}[{index * state_count} + i]"
        chain_arguments = f"{start_table}[{index}], {transitions_table}[{index}], {state_count}"
        body += [
            f"for i in range({state_count}):",
            f"    log_scores[i] = compute_weighted_sum({emission_weights}, features, {len(features)})",
            f"state = update_belief(log_scores, {chain_arguments}, memory, {builder.allocate_memory(state_count)})",
            builder.format_output_assignment(name, format_denormalization(builder, name, output, fraction)),
        ]
    description = f"Change each parameter according to its most probable hidden state: {', '.join(STATE_NAMES)}."
    return builder.add_function("evaluate_hmm", description, [*body, "return -1"])


@translate_policy.register
def _translate_cyclic_policy(policy: CyclicPolicy, builder: ProgramBuilder) -> str:
    step_counter = f"memory[{builder.allocate_memory(1)}]"
    steps = policy.step_values[0]
    body = [
        f"step_index: int = int({step_counter})",
        f"{step_counter} = {step_counter} + 1.0 if step_index + 1 < {len(steps)} else 0.0",
        *_emit_table_lookup(builder, policy, _add_output_table(builder, policy, "CYCLE_STEPS", steps), "step_index"),
        "return step_index",
    ]
    return builder.add_function("advance_cycle", "Apply the next step of the cycle, and return its index.", body)


@translate_policy.register
def _translate_random_policy(policy: RandomPolicy, builder: ProgramBuilder) -> str:
    builder.is_approximate = True
    body = []
    for index, (name, output) in enumerate(policy.signature.outputs.items()):
        random_input = _add_random_input(builder, index)
        if output.choices:
            value = f"CHOICES[sample_choice(choice_mask, {builder.format_choice_range(name, output)}, {random_input})]"
        elif output.whole and output.scale == "linear":
            value_count = format_number(output.high - output.low + 1)
            value = f"{format_number(output.low)} + rint({value_count} * {random_input} - 0.5)"
            value = f"minimum({value}, {format_number(output.high)})"
        else:
            value = format_denormalization(builder, name, output, random_input)
        body.append(builder.format_output_assignment(name, value))
    return builder.add_function("sample_outputs", "Sample every parameter independently.", [*body, "return -1"])


@translate_policy.register
def _translate_specialist_ensemble(policy: SpecialistEnsemblePolicy, builder: ProgramBuilder) -> str:
    used_indices = np.flatnonzero(policy.input_scales)
    input_names = [policy.signature.inputs[index] for index in used_indices]
    centroids = policy.centroids[:, used_indices]
    scale = policy.input_scales[used_indices]
    builder.check_input_precision(centroids, 1 / np.abs(scale))
    calls = [translate_policy(specialist, builder) for specialist in policy.policies]
    sampled_centroids = centroids[builder.rng.integers(len(centroids), size=TEST_VECTOR_COUNT)]
    add_gaussian_samples(builder, input_names, sampled_centroids.T, 0.1 / scale)
    tables = (
        builder.add_table(
            "CENTROIDS", "The specialists' centroids of initial states, concatenated.", centroids.ravel()
        ),
        builder.add_table("DISTANCE_SCALES", "For each input of the initial state, its scale in a distance.", scale),
    )
    body = [
        *emit_array("values", (_add_initial_state_input(builder, name) for name in input_names)),
        f"specialist_index: int = find_nearest_centroid(values, {', '.join(tables)}, {len(input_names)}, {len(calls)})",
    ]
    for index, call in enumerate(calls):
        body += emit_conditional([f"specialist_index == {index}"], [call])
    description = "Evaluate the specialist nearest to the episode's initial state, and return its index."
    return builder.add_function("evaluate_specialists", description, [*body, "return specialist_index"])


@translate_policy.register
def _translate_composite_policy(policy: CompositePolicy, builder: ProgramBuilder) -> str:
    signature = policy.signature
    passthrough_outputs = {
        name: output for name, output in signature.outputs.items() if DEFAULT_VALUE_PREFIX + name in signature.inputs
    }
    conditions = [policy.get_selection_conditions(index) for index in range(len(policy.policies))]
    # If every sub-policy is a rule list, the rule indices are those of the flattened list.
    is_rule_list = policy.flatten_to_rule_list() is not None
    initial_offset = builder.rule_offset
    body = [
        builder.format_output_assignment(name, builder.format_input(DEFAULT_VALUE_PREFIX + name))
        for name in passthrough_outputs
    ]
    for index, (policy_conditions, sub_policy) in enumerate(zip(conditions, policy.policies, strict=True)):
        policy_offset = builder.rule_offset
        call = translate_policy(sub_policy, builder)
        branch_body = [f"return {call}"] if is_rule_list else [call, "return -1"]
        body.append(format_comment(f"Policy {index + 1}: {' AND '.join(map(str, policy_conditions)) or 'otherwise'}"))
        condition_codes = [translate_condition(builder, condition) for condition in policy_conditions]
        body += emit_conditional(condition_codes, branch_body) if condition_codes else branch_body
        builder.rule_offset = policy_offset
        if is_rule_list and (rules := convert_to_rule_list(sub_policy)):
            builder.rule_offset += len(rules.rules)
    if all(conditions):
        body.append(f"return {builder.rule_offset if is_rule_list else -1}")
    builder.rule_offset = initial_offset
    sample_uniform = builder.rng.random
    label_samples = {
        name: sample_uniform(TEST_VECTOR_COUNT) < 0.5
        for policy_conditions in conditions
        for condition in policy_conditions
        for name in condition.names
    }
    builder.fixed_test_samples |= {
        name: sample_uniform(TEST_VECTOR_COUNT) if name == EPISODE_DRAW_INPUT else values
        for name, values in label_samples.items()
    }
    builder.fixed_test_samples |= {
        DEFAULT_VALUE_PREFIX + name: output.denormalize_values(sample_uniform(TEST_VECTOR_COUNT))
        for name, output in passthrough_outputs.items()
    }
    return builder.add_function(
        f"evaluate_{policy.kind}", "Delegate the decision to one of several sub-policies.", body
    )


def _emit_table_lookup(builder: ProgramBuilder, policy: Policy, table_name: str, row_index_code: str) -> list[str]:
    """Return IR statements that copy row `row_index_code` of the table `table_name` to the outputs."""
    return [
        builder.format_output_assignment(name, f"{table_name}[{row_index_code}][{index}]")
        for index, name in enumerate(policy.signature.outputs)
    ]


def _add_output_table(builder: ProgramBuilder, policy: Policy, table_name: str, values: Any) -> str:
    return builder.add_table(table_name, f"Each row holds the values of {', '.join(policy.signature.outputs)}.", values)


def _format_normalization(builder: ProgramBuilder, output_name: str, output: Parameter, value_code: str) -> str:
    """Return the IR equivalent of `output.normalize_values` for the expression `value_code`."""
    low, high = format_number(output.low), format_number(output.high)
    if output.choices:
        choice_offset, choice_count = builder.get_choice_range(output_name, output)
        choice_index = f"find_nearest_choice(CHOICES, None, {choice_offset}, {choice_count}, {value_code})"
        return f"({choice_index} - {choice_offset} + 0.5) / {choice_count}.0"
    if output.scale == "log":
        return f"log(clip({value_code}, {low}, {high}) / {low}) / {format_number(math.log(output.high / output.low))}"
    return f"(clip({value_code}, {low}, {high}) - {low}) / {format_number(output.high - output.low)}"


def _add_random_input(builder: ProgramBuilder, sample_index: int) -> str:
    """Register the extra input for a decision's random number at `sample_index`, and return its expression."""
    description = "a uniform random number in [0, 1), sampled at each decision"
    return builder.add_extra_input(
        f"chance.{sample_index + 1}",
        ExtraInput(
            description, lambda _, policy_input: sample_row_uniforms(policy_input, sample_index + 1)[:, sample_index]
        ),
    )


def _add_initial_state_input(builder: ProgramBuilder, input_name: str) -> str:
    """Register the extra input for the initial mean of the input `input_name`, and return its expression."""
    input_index = builder.signature.inputs.index(input_name)
    description = f"the agents' mean {input_name} at the episode's first decision"
    return builder.add_extra_input(
        f"opening.{input_name}",
        ExtraInput(description, lambda initial_input, _: initial_input.inputs[input_index, : initial_input.row_count]),
    )
