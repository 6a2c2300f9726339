"""Proven statements about a network policy, in the simulator's names and units."""

import math
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import numpy as np
from scipy.special import expit, logit

from ..bridge.errors import TurnlinkError, format_suggestion
from ..bridge.protocol.description import Parameter
from ..learner.policies import Network, Rule
from ..learner.policies.base import format_number
from ..learner.policies.network import Scaling
from ..learner.policies.precision import needs_float64
from ..learner.training.input_encodings import impute_inputs
from .interval_analysis import LayerWeights, propagate_intervals
from .networks import split_units_by_output

type ValueRange = tuple[float, float]

# The unit roundoffs. A network's units are evaluated in float32.
_FLOAT32_EPSILON = 2.0**-24
_FLOAT64_EPSILON = 2.0**-53
# A bound on the error of an output's sigmoid and scaling at run time, as a fraction of the output's range.
_SIGMOID_ERROR = 1e-5


def round_range_outward(value_range: Any, digit_count: int = 3, scale: float | None = None) -> ValueRange:
    """Return a range with rounded endpoints that contains `value_range`.

    Each endpoint keeps `digit_count` significant digits, and more if it is much larger than `scale`, which defaults to
    the width of the range.
    """
    scale = float(value_range[1] - value_range[0] if scale is None else scale)
    resolution = scale * 10.0**-digit_count

    def round_endpoint(endpoint: float, rounding_mode: str) -> float:
        if scale < math.inf and 0 < abs(endpoint) < resolution:
            # Digits below the resolution carry no information.
            rounds_away_from_zero = (endpoint > 0) == (rounding_mode == ROUND_CEILING)
            if not rounds_away_from_zero:
                return 0.0
            return math.copysign(float(f"1e{math.ceil(math.log10(resolution))}"), endpoint)
        if 0 < scale < abs(endpoint) < math.inf:
            extra_digits = math.floor(math.log10(abs(endpoint))) - math.floor(math.log10(scale))
        else:
            extra_digits = 0 if scale else 17
        return float(Context(digit_count + extra_digits, rounding_mode).create_decimal(repr(endpoint)))

    return round_endpoint(float(value_range[0]), ROUND_FLOOR), round_endpoint(float(value_range[1]), ROUND_CEILING)


def format_range(name: str, value_range: ValueRange) -> str:
    low, high = value_range
    if low == high:
        return f"{name} = {format_number(low)}"
    return f"{format_number(low)} <= {name} <= {format_number(high)}"


class NetworkVerifier:
    """A verifier of bounds on the inputs and outputs of `network`, by validity interval analysis.

    Every result assumes that each input lies in `input_domain`: its range in `sample_inputs`, which is indexed [input,
    row], or by default its range in training.
    """

    def __init__(self, network: Network, sample_inputs: Any = None) -> None:
        self.network = network
        self.input_names = network.signature.inputs
        scaling = network.scaling if sample_inputs is None else Scaling.of(impute_inputs(sample_inputs))
        self.input_domain = scaling.input_ranges
        self._rounding_error = 2 * _FLOAT32_EPSILON * (network.output_weights.shape[2] + 8)
        center, std, _ = network.scaling
        self._center = center[:, None]
        self._scale = 1 / std[:, None]
        # A range that float32 cannot represent proves that the simulator uses float64. Otherwise it may use either.
        observed_ranges = np.hstack([network.scaling.input_ranges, self.input_domain])
        requires_float64 = (observed_ranges != observed_ranges.astype(np.float32)).any()
        float64_mask = needs_float64(center, std) & requires_float64
        self._epsilon = np.where(float64_mask, _FLOAT64_EPSILON, _FLOAT32_EPSILON)[:, None]
        weight_blocks = split_units_by_output(network, network.output_weights[0].astype(np.float64))
        self._output_weights = dict(zip(network.signature.outputs, weight_blocks, strict=True))

    def _build_input_box(self, input_ranges: Mapping[str, ValueRange]) -> Any:
        """Return the standardized input ranges, indexed [input, low or high]. Bounds default to `input_domain`."""
        box = self.input_domain.copy()
        for name, (low, high) in input_ranges.items():
            if name not in self.input_names:
                raise TurnlinkError(f"the policy has no input {name!r}; {format_suggestion(name, self.input_names)}")
            if low > high:
                raise TurnlinkError(
                    f"the range of {name} is empty: its lower bound {format_number(low)} exceeds its upper bound "
                    f"{format_number(high)}"
                )
            input_index = self.input_names.index(name)
            if not math.isfinite(low):
                low = min(box[input_index, 0], high)
            if not math.isfinite(high):
                high = max(box[input_index, 1], low)
            box[input_index] = low, high
        return (box - self._center + self._compute_input_error(box)) * self._scale

    def _compute_input_error(self, box: Any) -> Any:
        """Return signed bounds on the rounding error of reading and standardizing the endpoints in `box`."""
        magnitude = np.abs(box) + np.abs(self._center)
        return (2 * self._epsilon * magnitude + 4 * _FLOAT32_EPSILON * np.abs(box - self._center)) * [-1, 1]

    def _build_layers(self, output_weights: Any) -> LayerWeights:
        return LayerWeights(self.network.hidden_weights[0].astype(np.float64), output_weights, self._rounding_error)

    def compute_output_bounds(self, input_ranges: Mapping[str, ValueRange]) -> dict[str, Any]:
        """Return the range, or list of choices, that each output is proven to stay in for inputs in `input_ranges`."""
        box = self._build_input_box(input_ranges)
        output_bounds = dict[str, Any]()
        for name, output in self.network.signature.outputs.items():
            if output.choices:
                output_bounds[name] = [
                    choice for index, choice in enumerate(output.choices) if self._can_select_choice(name, index, box)
                ]
            else:
                intervals = propagate_intervals(self._build_layers(self._output_weights[name]), box)
                assert intervals
                output_bounds[name] = _compute_output_range(output, intervals.preactivation_bounds[0])
        return output_bounds

    def _build_margin_constraints(self, output_name: str, choice_index: int, box: Any) -> tuple[Any, Any]:
        """Return the weights and bounds of the logit margins for which `output_name` selects `choice_index`."""
        choice_weights = self._output_weights[output_name]
        magnitudes = np.concatenate([np.abs(box).max(axis=1), np.ones(self.network.hidden_unit_count + 1)])
        errors = self._rounding_error * np.abs(choice_weights) @ magnitudes
        margin_bounds = np.column_stack([-errors - errors[choice_index], np.full(len(choice_weights), math.inf)])
        return choice_weights[choice_index] - choice_weights, margin_bounds

    def _can_select_choice(self, output_name: str, choice_index: int, box: Any) -> bool:
        """Return False if it is proven that `output_name` never selects choice `choice_index` within `box`."""
        margin_weights, margin_bounds = self._build_margin_constraints(output_name, choice_index, box)
        intervals = propagate_intervals(self._build_layers(margin_weights), box)
        return bool(intervals and (intervals.preactivation_bounds[:, 1] >= margin_bounds[:, 0]).all())

    def compute_necessary_ranges(
        self, input_ranges: Mapping[str, ValueRange], output_ranges: Mapping[str, ValueRange]
    ) -> dict[str, ValueRange] | None:
        """Return the input ranges that are necessary, though not sufficient, for outputs in `output_ranges`.

        Returns:
            The ranges that are tighter than `input_ranges` and `input_domain`, or None if no input gives such outputs.

        Raises:
            TurnlinkError: If the range of a discrete output does not contain exactly one of its choices.
        """
        box = self._build_input_box(input_ranges)
        weight_blocks = []
        bound_blocks = []
        for name, value_range in output_ranges.items():
            output = self.network.signature.outputs[name]
            if output.choices:
                choice_indices = [
                    index for index, choice in enumerate(output.choices) if value_range[0] <= choice <= value_range[1]
                ]
                if len(choice_indices) != 1:
                    raise TurnlinkError(
                        f"the range of {name} must contain exactly one of the choices {list(output.choices)}, "
                        f"but contains {len(choice_indices)}"
                    )
                weights, bounds = self._build_margin_constraints(name, choice_indices[0], box)
            elif value_range[0] > output.high or value_range[1] < output.low:
                return None
            else:
                widened_range = np.array(value_range) + (np.array([-0.5, 0.5]) if output.whole else 0)
                tolerance = _compute_output_tolerance(output)
                fractions = output.normalize_values(widened_range) + np.array([-1, 1]) * tolerance
                weights = self._output_weights[name]
                bounds = logit(fractions.clip(0, 1))[None]
            weight_blocks.append(weights)
            bound_blocks.append(bounds)
        intervals = propagate_intervals(self._build_layers(np.vstack(weight_blocks)), box, np.vstack(bound_blocks))
        if intervals is None:
            return None
        unscaled_ranges = intervals.input_bounds / self._scale + self._center
        tightened_mask = (np.abs(intervals.input_bounds - box) > 1e-3 * np.ptp(box, axis=1, keepdims=True) + 1e-6).any(
            axis=1
        )
        unscaled_ranges = unscaled_ranges + self._compute_input_error(unscaled_ranges)
        std = self.network.scaling.scale
        return {
            self.input_names[input_index]: round_range_outward(unscaled_ranges[input_index], scale=std[input_index])
            for input_index in np.flatnonzero(tightened_mask)
        }

    def format_guarantee(self, input_ranges: Mapping[str, ValueRange], max_range_fraction: float = 1) -> str:
        """Format the output bounds, omitting those wider than `max_range_fraction` of an output's range or choices."""
        statements = []
        for name, bounds in self.compute_output_bounds(input_ranges).items():
            output = self.network.signature.outputs[name]
            if output.choices and len(bounds) <= max(max_range_fraction * len(output.choices), 1):
                statements.append(f"{name} is {' or '.join(map(format_number, bounds))}")
            elif not output.choices and np.ptp(output.normalize_values(np.array(bounds))) <= max_range_fraction + 1e-9:
                statements.append(format_range(name, bounds))
        return ", ".join(statements)

    def format_rule_guarantee(self, rule: Rule) -> str | None:
        """Format the output bounds implied by the single-input conditions of `rule`, if it has consistent ones."""
        input_ranges: dict[str, ValueRange] = {}
        for terms, operator, threshold in rule.linear_conditions:
            if [weight for _, weight in terms] == [1] and operator != "!=":
                low, high = input_ranges.get(name := terms[0][0], (-math.inf, math.inf))
                input_ranges[name] = (
                    low if "<" in operator else max(low, threshold),
                    high if ">" in operator else min(high, threshold),
                )
        if not input_ranges or any(low > high for low, high in input_ranges.values()):
            return None
        return self.format_guarantee(input_ranges, 0.8)


def _compute_output_tolerance(output: Parameter) -> float:
    """Return a bound on the run-time rounding error of `output`, as a fraction of its range."""
    epsilon = _FLOAT32_EPSILON if output.fits_float32 else _FLOAT64_EPSILON
    endpoints = np.log2([output.low, output.high]) if output.scale == "log" else np.array([output.low, output.high])
    return float(_SIGMOID_ERROR + 8 * epsilon * (np.abs(endpoints).max() + (output.scale == "log")) / np.ptp(endpoints))


def _compute_output_range(output: Parameter, preactivation_range: Any) -> ValueRange:
    """Return a rounded range that contains every value of `output` for a preactivation in `preactivation_range`."""
    tolerance = _compute_output_tolerance(output)
    endpoints = output.denormalize_values(expit(preactivation_range) + np.array([-1, 1]) * tolerance)
    scale = min(output.high - output.low, output.low if output.scale == "log" else math.inf)
    low, high = endpoints.tolist() if output.whole else round_range_outward(endpoints, scale=scale)
    return max(low, output.low), min(high, output.high)


def answer(network: Network, query_ranges: Mapping[str, ValueRange]) -> list[str]:
    """Evaluate a `turnlink ask` query on `network`.

    Args:
        network: The policy to verify.
        query_ranges: Value ranges by input or output name. With only inputs, the result bounds the outputs. With
            outputs too, the result gives the input ranges that are necessary for them.

    Returns:
        The result as one line, followed by a line for each assumption.
    """
    verifier = NetworkVerifier(network)
    outputs = network.signature.outputs
    input_ranges = {name: value_range for name, value_range in query_ranges.items() if name not in outputs}
    output_ranges = {name: value_range for name, value_range in query_ranges.items() if name in outputs}
    assumption_text = ", ".join(
        format_range(name, round_range_outward(value_range, scale=std))
        for name, value_range, std in zip(
            verifier.input_names, verifier.input_domain, network.scaling.scale, strict=True
        )
        if name not in input_ranges
    )
    caveats = []
    if assumption_text:
        caveats.append(
            "This assumes the other inputs stay in the ranges that they took while the trained policy played: "
            f"{assumption_text}."
        )
    if any(output.choices for output in outputs.values()):
        caveats.append("Choices are those that it makes when none is masked.")
    if not output_ranges:
        return [f"Proven: such inputs are sufficient for {verifier.format_guarantee(input_ranges)}.", *caveats]
    if (necessary_ranges := verifier.compute_necessary_ranges(input_ranges, output_ranges)) is None:
        return ["Proven: no such inputs give those outputs.", *caveats]
    if not necessary_ranges:
        return ["No range of a single input could be ruled out.", *caveats]
    range_text = ", ".join(format_range(name, value_range) for name, value_range in necessary_ranges.items())
    return [f"Proven necessary, though not sufficient: {range_text}.", *caveats]
