"""The `Policy` base class, its input and output types, and helpers for formatting and validating policies."""

import copy
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ...bridge.protocol.description import Parameter
from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray

PREVIOUS_PREFIX = "previous_"
"""Prefix of a lagged input: `previous_x` is the value of input or output `x` at the agent's previous decision."""

# Up to this ratio of value to range width, rounding to three digits errs by at most 5% of the range width.
_MAX_THREE_DIGIT_RATIO = 10
# Below this ratio of value to range width, a value is rounded to 0.
_ZERO_THRESHOLD_RATIO = 1e-4


def round_to_significant_digits(value: float, digit_count: int) -> float:
    return float(f"{value:.{digit_count}g}")


def round_value_for_range(value: float, range_width: float) -> float:
    """Round `value` to three significant digits, or to more if it is large relative to `range_width`."""
    ratio = abs(value) / range_width if range_width else 0
    if 0 < ratio < _ZERO_THRESHOLD_RATIO:
        return 0.0
    digit_count = 3 if ratio <= _MAX_THREE_DIGIT_RATIO else min(3 + math.ceil(math.log10(ratio)), 17)
    return round_to_significant_digits(value, digit_count)


def build_arrays_by_itemsize(array: Any) -> dict[int, FloatArray]:
    """Return `array` as float32 and as float64, keyed by item size, for simulators of either precision."""
    return {4: np.ascontiguousarray(array, np.float32), 8: np.ascontiguousarray(array, np.float64)}


def format_number(number: float) -> str:
    """Return the shortest string that parses back to `number`."""
    if 0 < abs(number) < 1e-6 or abs(number) >= 1e16:
        return np.format_float_scientific(float(number), trim="-")
    return np.format_float_positional(float(number) + 0.0, trim="-")


def format_output_value(output: Parameter, value: float) -> str:
    """Return the label of `value` as a JSON string, or the number if `output` has no label for it."""
    label = output.get_label(value)
    return json.dumps(label, ensure_ascii=False) if label else format_number(value)


def find_lagged_output(input_name: str, outputs: Mapping[str, Parameter]) -> Parameter | None:
    """Return the one of `outputs` whose earlier value is the input `input_name`, or None."""
    while input_name.startswith(PREVIOUS_PREFIX):
        if (input_name := input_name.removeprefix(PREVIOUS_PREFIX)) in outputs:
            return outputs[input_name]
    return None


@dataclass(frozen=True)
class Signature:
    """The interface of a policy: the inputs that it reads and the parameters that it sets.

    `decide_every`, `squads` and `team` are training metadata, which is None if unknown. Equality ignores them and
    `inferred_outputs`.

    Attributes:
        outputs: The definition (bounds or choices) of each parameter that the policy sets, by name.
        view: The name of the view that computes the inputs. It may be None if there are no inputs.
        inputs: The input names, in the order of `PolicyInput.inputs`.
        decide_every: The number of turns between decisions during training.
        squads: The names or indices of the squads that the policy was trained for.
        team: The team number of those squads, in a built-in scenario.
        inferred_outputs: The outputs whose definition was inferred from typed rules, without a simulator.
    """

    outputs: dict[str, Parameter] = field(default_factory=dict)
    view: str | None = None
    inputs: tuple[str, ...] = ()
    decide_every: int | None = field(default=None, compare=False)
    squads: tuple[str | int, ...] | None = field(default=None, compare=False)
    team: int | None = field(default=None, compare=False)
    inferred_outputs: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def at(self, shares: Float64Array) -> Float64Array:
        """Convert `shares`, fractions of each output's range, to parameter values. Both are indexed [..., output]."""
        values = np.empty(shares.shape)
        for index, parameter in enumerate(self.outputs.values()):
            values[..., index] = parameter.denormalize_values(shares[..., index])
        return values

    def to_fractions(self, values: Any) -> Float64Array:
        """Convert parameter `values` ([..., output]) to fractions of each output's range. This inverts `at`."""
        fractions = np.empty(values.shape)
        for index, parameter in enumerate(self.outputs.values()):
            fractions[..., index] = parameter.normalize_values(values[..., index])
        return fractions

    def add_history(self, decision_count: int) -> Self:
        """Return a signature whose inputs also include the inputs and outputs of `decision_count` earlier decisions."""
        names = [name for name in (*self.inputs, *self.outputs) if not name.startswith(PREVIOUS_PREFIX)]
        lagged_names = [PREVIOUS_PREFIX * lag + name for lag in range(1, decision_count + 1) for name in names]
        return replace(self, inputs=tuple(dict.fromkeys([*self.inputs, *lagged_names])))

    def format_values(self, values: Any) -> str:
        """Format one value per output as `name = value, ...`."""
        pairs = zip(self.outputs.items(), values, strict=True)
        return ", ".join(f"{name} = {format_output_value(output, value)}" for (name, output), value in pairs)

    @property
    def choices(self) -> list[tuple[str, float]]:
        """The (output name, choice) pairs of all discrete outputs, in the order of an action mask's first axis."""
        return [(name, choice) for name, output in self.outputs.items() for choice in output.choices]

    @property
    def defaults(self) -> Float64Array:
        """The default value of each output."""
        return np.array([parameter.default for parameter in self.outputs.values()], np.float64)


class PolicyInput(NamedTuple):
    """The argument of `Policy.compute_decisions`: a batch with one row per decision, grouped by episode.

    Attributes:
        inputs: The input values, indexed [input, row]. The row axis is padded for SIMD loads, so only the first
            `row_count` rows are valid. A value is NaN if the reading is missing, and may be infinite, unless the
            input is encoded (see `input_encoding`).
        episode_offsets: The first row of each episode, followed by the row count. An episode may have no rows.
        member_indices: For each episode, the index of the population member to evaluate.
        seeds: For each episode, its seed.
        turn_indices: For each episode, the index of its current turn.
        agent_ids: For each row, the id of its agent, assigned in order of first appearance in the episode.
        memory: The agents' persistent state, of shape (`row_count`, `Policy.memory_size`). It is 0 at an agent's
            first decision, and the policy updates it in place.
        action_mask: Whether each of `Signature.choices` is allowed, indexed [choice, row], or None if all are.
    """

    inputs: FloatArray
    episode_offsets: IntArray
    member_indices: IntArray
    seeds: IntArray
    turn_indices: IntArray
    agent_ids: FloatArray
    memory: FloatArray
    action_mask: BoolArray | None = None

    @property
    def row_count(self) -> int:
        return len(self.agent_ids)

    def to_output_array(self, values: Float64Array) -> FloatArray:
        """Convert `values` ([row, output]) to the layout and dtype of `Decision.outputs`."""
        return values.T.astype(self.inputs.dtype, order="C")

    def broadcast_to_rows(self, episode_values: Any) -> Any:
        """Repeat `episode_values` ([..., episode]) for each row of the episode, giving [..., row]."""
        return np.repeat(episode_values, self.episode_offsets[1:] - self.episode_offsets[:-1], axis=-1)


class Decision(NamedTuple):
    """The result of `Policy.compute_decisions`.

    Attributes:
        outputs: The parameter values, indexed [output, row], in the dtype of the inputs and without padding.
        rule_indices: For each row, the index of the rule that fired, or -1. None if the policy has no rules.
    """

    outputs: FloatArray
    rule_indices: IntArray | None = None


class Policy(ABC):
    """Base class of policies, which map named inputs to simulator parameters.

    An instance is a population of one or more members with the same signature and structure, so that one call of
    `compute_decisions` evaluates a whole generation. Serialization and formatting use the first member only.

    To add a policy kind, set `kind` and `signature`, implement the abstract methods, and register the class under
    its `kind` in the entry point group `turnlink.policies`.

    Attributes:
        kind: The name of the policy kind, as stored in policy files.
        signature: The inputs that the policy reads and the parameters that it sets.
        memory_size: The number of values in `PolicyInput.memory` that persist between the decisions of each agent.
        shared_memory_size: The number of leading memory values that are shared by all agents of an episode, including
            agents that appear later. After each decision, they are read from the first row of each episode.
    """

    kind: ClassVar[str]
    signature: Signature
    memory_size: int = 0
    shared_memory_size: int = 0

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of members."""

    @abstractmethod
    def select(self, member_indices: Any) -> Self:
        """Return the population of the members at `member_indices`, a sequence or array of integers."""

    @abstractmethod
    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        """Compute the parameter values for every row of a batch.

        For results to be reproducible, an episode's outputs must not depend on the other episodes in the batch, and
        random numbers must come from `sampling.sample_row_uniforms`. The caller replaces a masked choice by the
        nearest allowed choice, so an implementation may ignore the action mask.

        Args:
            policy_input: The batch. Only its `memory` may be modified.

        Returns:
            Values that are valid for `signature.outputs`, and optionally the rule that fired in each row.
        """

    def copy_with_training_metadata(
        self, decide_every: int | None, squads: tuple[str | int, ...] | None, team: int | None = None
    ) -> Self:
        """Return a shallow copy whose signature has the given `decide_every`, `squads` and `team`."""
        policy = copy.copy(self)
        policy.signature = replace(self.signature, decide_every=decide_every, squads=squads, team=team)
        return policy

    def compute_fingerprint(self) -> bytes:
        """Return bytes that identify the behavior of all members, for use in checkpoint keys.

        Two populations with the same kind and signature must have different fingerprints if they can decide
        differently. The default serializes each member, so override it where that is slow or impossible.
        """
        members = [self] if len(self) == 1 else [self.select([index]) for index in range(len(self))]
        return repr([member.to_dict() for member in members]).encode()

    def lines(self) -> list[str]:
        """Return a human-readable description of the first member, as lines of text."""
        input_names = ", ".join(self.signature.inputs) or "nothing"
        output_names = ", ".join(self.signature.outputs)
        return [f"A policy of the kind {self.kind}, which sets {output_names} from {input_names}."]

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the kind-specific entries of the policy file for the first member, as JSON-serializable values."""

    @classmethod
    @abstractmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        """Create a one-member policy from the contents of a policy file. This inverts `to_dict`.

        Args:
            signature: The signature stored in the file.
            data: All entries of the file.

        Raises:
            KeyError: If an entry is missing.
            TypeError: If an entry has the wrong type.
            ValueError: If an entry has an invalid value.
        """


def read_finite_array(data: Any, key: str, *shape: int) -> Float64Array:
    """Return `data[key]` as a float64 array of the given `shape`, in which -1 matches any length.

    Raises:
        ValueError: If the shape differs, or a value is NaN or outside the float32 range.
    """
    array = np.array(data[key], np.float64)
    if array.size == 0 and (0 in shape or -1 in shape):
        array = array.reshape([max(length, 0) for length in shape])
    if array.ndim != len(shape) or any(
        expected not in (-1, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{key} has the shape {array.shape}; expected {shape}")
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{key} must contain only finite float32 values, got magnitude {np.abs(array).max():g}")
    return array


def validate_output_values(signature: Signature, values: Any) -> None:
    """Raise ValueError if any of `values` ([..., output]) is neither valid for its output nor the default."""
    for (name, output), column in zip(signature.outputs.items(), np.moveaxis(values, -1, 0), strict=True):
        is_valid = (
            np.isin(column, output.choices) if output.choices else (column >= output.low) & (column <= output.high)
        )
        if output.whole:
            is_valid &= column % 1 == 0
        if not np.all(is_valid | (column == output.default)):
            range_text = f"{'an integer ' * output.whole}from {output.low:.15g} to {output.high:.15g}"
            expected = f"one of {list(output.choices)}" if output.choices else range_text
            raise ValueError(f"{name} must be {expected}, not {np.extract(~is_valid, column)[0]:.15g}")
