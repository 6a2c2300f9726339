"""The search space of constant policies, as a warped unit cube."""

import itertools
import math

import numpy as np

from ...bridge.protocol.description import Parameter
from ...bridge.protocol.step_data import Float64Array
from ..policies import Signature
from ..trajectories.schedule import sample_latin_hypercube

_LOG_SCALE_DECADES = 2.5  # the log scale resolves values down to this many decades below the range's width
_WARP_KNOT_COUNT = 32  # knots of the piecewise linear warp, on each side of zero
_LOG_SCALE_WEIGHT = 0.5  # of the log scale in the warp; the remainder is linear
_BOUNDARY_MARGIN = 0.1  # optima often lie on a bound, so samples extend past the bounds and are clipped
_MAX_STEP_SIZE = 0.4
_MEAN_PERTURBED_DIMENSIONS = 3  # per neighbor
_MEAN_RESAMPLED_DIMENSIONS = 0.3


def _is_warped(parameter: Parameter) -> bool:
    return not parameter.choices and parameter.scale == "linear"


def _compute_warp_knots(parameter: Parameter) -> tuple[Float64Array, Float64Array]:
    """Return the knots of the warp of `parameter`: fractions of its range, and their unit cube coordinates.

    The warp expands the region near zero, or near the bound closest to zero, because a weight of 0.001 can behave very
    differently from both 0 and 0.1.
    """
    if not _is_warped(parameter):
        return np.array([0.0, 1.0]), np.array([0.0, 1.0])
    zero_fraction = float(parameter.normalize_values(np.zeros(1))[0])
    min_offset = max(10.0**-_LOG_SCALE_DECADES, 1 / (parameter.high - parameter.low) if parameter.whole else 0)
    offsets = np.geomspace(min(min_offset, 1), 1, _WARP_KNOT_COUNT)
    fractions = np.unique(np.clip([*(zero_fraction - offsets), zero_fraction, *(zero_fraction + offsets)], 0, 1))
    log_positions = np.arcsinh((fractions - zero_fraction) / min_offset)
    log_terms = _LOG_SCALE_WEIGHT * (log_positions - log_positions[0]) / np.ptp(log_positions)
    return fractions, (1 - _LOG_SCALE_WEIGHT) * fractions + log_terms


def _enumerate_values(parameter: Parameter) -> range | tuple[float, ...] | None:
    """Return all values of a discrete `parameter`, or None if it is continuous."""
    if parameter.whole and not parameter.choices:
        return range(math.ceil(parameter.low), math.floor(parameter.high) + 1)
    return parameter.choices or None


class ConstantSearchSpace:
    """Maps output values to and from the unit cube, and samples them. Arrays are indexed [policy, output]."""

    def __init__(self, signature: Signature, rng: np.random.Generator) -> None:
        self._signature = signature
        self._rng = rng
        self._outputs = list(signature.outputs.values())
        self._warp_knots = list(map(_compute_warp_knots, self._outputs))
        self.categorical_mask = np.array([bool(output.choices) for output in self._outputs])
        self._warped_mask = np.array([_is_warped(output) for output in self._outputs])
        self.categorical_feature_mask = np.append(self.categorical_mask, self.categorical_mask[self._warped_mask])
        """Whether each column returned by `compute_features` is categorical."""

    def compute_features(self, values: Float64Array) -> Float64Array:
        """Return the linear and then the log coordinates of `values`, so that a surrogate can weight each scale."""
        fractions = self._signature.to_fractions(values)
        log_positions = (self.to_unit_cube(values) - (1 - _LOG_SCALE_WEIGHT) * fractions) / _LOG_SCALE_WEIGHT
        return np.hstack([fractions, log_positions[:, self._warped_mask]])

    def to_unit_cube(self, values: Float64Array) -> Float64Array:
        fractions = self._signature.to_fractions(values).T
        return np.column_stack(
            [np.interp(column, *knots) for column, knots in zip(fractions, self._warp_knots, strict=True)]
        )

    def from_unit_cube(self, points: Float64Array) -> Float64Array:
        fractions = [np.interp(column, *knots[::-1]) for column, knots in zip(points.T, self._warp_knots, strict=True)]
        return self._signature.at(np.column_stack(fractions))

    def enumerate_constants(self, max_count: int) -> Float64Array | None:
        """Return the values of all possible constant policies, or None if there are more than `max_count`."""
        domains = [_enumerate_values(output) for output in self._outputs]
        # Test the size by slicing, because len() overflows on a very large range.
        small_domains = [domain for domain in domains if domain is not None and not domain[max_count : max_count + 1]]
        if len(small_domains) < len(domains) or math.prod(map(len, small_domains)) > max_count:
            return None
        return np.array(list(itertools.product(*small_domains)), np.float64)

    def sample_corners(self, max_count: int) -> Float64Array:
        """Return the point nearest zero, then up to `max_count` corners, starting with the lower and upper bounds."""
        dimension_count = len(self._outputs)
        if 2**dimension_count <= max_count:
            high_mask = np.array(list(itertools.product((False, True), repeat=dimension_count)))[1:-1]
        else:
            high_mask = self._rng.random((max(max_count - 2, 0), dimension_count)) < 0.5
        low, high = np.array([(output.low, output.high) for output in self._outputs], np.float64).T
        zeros = np.where(self.categorical_mask, self._signature.defaults, np.clip(0, low, high))
        return np.vstack([zeros, low, high, np.where(high_mask, high, low)])[: max_count + 1]

    def sample_latin_hypercube(self, sample_count: int) -> Float64Array:
        """Return the values of `sample_count` constant policies from a Latin hypercube design."""
        margins = np.where(self.categorical_mask, 0, _BOUNDARY_MARGIN)
        return self.from_unit_cube(
            sample_latin_hypercube(self._rng, sample_count, len(self._outputs)) * (1 + 2 * margins) - margins
        )

    def sample_neighbors(self, values: Float64Array, neighbor_count: int, min_step_size: float) -> Float64Array:
        """Return `neighbor_count` copies of rows of `values`, perturbed in random dimensions by log-uniform steps."""
        parents = np.resize(values, (neighbor_count, values.shape[1]))
        step_sizes = min_step_size * (_MAX_STEP_SIZE / min_step_size) ** self._rng.random((neighbor_count, 1))
        perturbed = self.from_unit_cube(
            self.to_unit_cube(parents) + step_sizes * self._rng.standard_normal(parents.shape)
        )
        uniform_draws = self._rng.random(parents.shape) * values.shape[1]
        neighbors = np.where(uniform_draws < _MEAN_PERTURBED_DIMENSIONS, perturbed, parents)
        return np.where(
            uniform_draws < _MEAN_RESAMPLED_DIMENSIONS, self.sample_latin_hypercube(neighbor_count), neighbors
        )
