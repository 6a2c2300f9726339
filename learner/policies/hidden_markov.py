"""A policy with one hidden Markov model per output, whose states are changes to it (Abbass and Barlow, 5.1)."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array, FloatArray
from ...compiled.jit import compile_kernel
from .base import PREVIOUS_PREFIX, Decision, Policy, PolicyInput, Signature, read_finite_array

STATE_NAMES = ("fall a lot", "fall a little", "stay", "rise a little", "rise a lot")


class HmmParameters(NamedTuple):
    """The parameters of one hidden Markov model per output.

    Attributes:
        output_deltas: The increment that each state adds to the normalized output value, indexed [output, state].
        initial_probabilities: The initial state probabilities, indexed [output, state].
        transition_probabilities: The transition probabilities, indexed [output, previous state, next state].
        emission_weights: The coefficients of the log-likelihood, which is linear in the features up to a constant,
            indexed [output, state, feature]. The last element of the feature axis is the intercept.
    """

    output_deltas: Float64Array
    initial_probabilities: Float64Array
    transition_probabilities: Float64Array
    emission_weights: Float64Array


def compute_features(signature: Signature, inputs: FloatArray) -> Float64Array:
    """Convert `inputs` ([input, row]) to features ([row, feature]), with previous outputs normalized to [0, 1].

    A missing or infinite input becomes 0, so that it adds nothing to any state's likelihood.
    """
    features = np.array(inputs.T, np.float64, order="C")
    features[~np.isfinite(features)] = 0
    for name, output in signature.outputs.items():
        column = signature.inputs.index(PREVIOUS_PREFIX + name)
        features[:, column] = output.normalize_values(features[:, column])
    return features


class HiddenMarkovPolicy(Policy):
    """A policy that adds the delta of the most probable hidden state, found by forward filtering, to each output."""

    kind = "markov"

    def __init__(self, signature: Signature, parameters: HmmParameters) -> None:
        self.signature = signature
        self.parameters = HmmParameters(*map(np.ascontiguousarray, parameters))
        self.memory_size = parameters.initial_probabilities.size
        self._previous_output_indices = [signature.inputs.index(PREVIOUS_PREFIX + name) for name in signature.outputs]

    def __len__(self) -> int:
        return 1

    def select(self, member_indices: Any) -> Self:
        return self

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        features = compute_features(self.signature, policy_input.inputs[:, : policy_input.row_count])
        beliefs = policy_input.memory.copy()
        fractions = np.ascontiguousarray(features[:, self._previous_output_indices])
        _run_forward_filter(features, *self.parameters, beliefs, np.empty(len(STATE_NAMES)), fractions)
        policy_input.memory[:] = beliefs
        return Decision(policy_input.to_output_array(self.signature.at(fractions)))

    def to_dict(self) -> dict[str, Any]:
        return {
            "changes": self.parameters.output_deltas.tolist(),
            "start": self.parameters.initial_probabilities.tolist(),
            "transitions": self.parameters.transition_probabilities.tolist(),
            "emissions": self.parameters.emission_weights.tolist(),
        }

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        shape = len(signature.outputs), len(STATE_NAMES)
        parameters = HmmParameters(
            output_deltas=read_finite_array(data, "changes", *shape),
            initial_probabilities=read_finite_array(data, "start", *shape),
            transition_probabilities=read_finite_array(data, "transitions", *shape, len(STATE_NAMES)),
            emission_weights=read_finite_array(data, "emissions", *shape, len(signature.inputs) + 1),
        )
        if (
            min_probability := min(parameters.initial_probabilities.min(), parameters.transition_probabilities.min())
        ) <= 0:
            raise ValueError(f"start and transitions must be positive, but contain {min_probability:g}")
        return cls(signature, parameters)


@compile_kernel
def _run_forward_filter(
    features: Float64Array,
    output_deltas: Float64Array,
    initial_probabilities: Float64Array,
    transition_probabilities: Float64Array,
    emission_weights: Float64Array,
    beliefs: FloatArray,
    log_posteriors: Float64Array,
    normalized_outputs: Float64Array,
) -> None:
    """Update `beliefs` by one step of the forward algorithm, and apply the most probable state's delta.

    The delta is added to `normalized_outputs`, indexed [row, output]. `beliefs` is indexed
    [row, output * state_count + state]. `log_posteriors` is a scratch buffer with one element per state.
    """
    state_count = len(log_posteriors)
    feature_count = features.shape[1]
    for row in range(len(features)):
        for output in range(len(output_deltas)):
            offset = output * state_count
            best_state = 0
            for state in range(state_count):
                prior = 0.0
                log_likelihood = emission_weights[output, state, feature_count]
                for previous_state in range(state_count):
                    prior += (
                        beliefs[row, offset + previous_state] * transition_probabilities[output, previous_state, state]
                    )
                for index in range(feature_count):
                    log_likelihood += emission_weights[output, state, index] * features[row, index]
                # At an agent's first decision, its beliefs and therefore its prior are 0.
                log_posteriors[state] = log_likelihood + math.log(prior or initial_probabilities[output, state])
                best_state = state if log_posteriors[state] > log_posteriors[best_state] else best_state
            normalizer = 0.0
            for state in range(state_count):
                normalizer += math.exp(log_posteriors[state] - log_posteriors[best_state])
            for state in range(state_count):
                beliefs[row, offset + state] = math.exp(log_posteriors[state] - log_posteriors[best_state]) / normalizer
            normalized_outputs[row, output] += output_deltas[output, best_state]
