"""The linear map from a policy's inputs to the features that its networks are trained on."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array, FloatArray
from ..policies.base import PREVIOUS_PREFIX
from ..policies.network import Scaling

_SAMPLE_SIZE = 8000  # rows from which a scaling is estimated
_WINSORIZING_FRACTION = 0.05  # clipped from each tail, so that outliers do not dominate the standard deviation
_MAX_STD_RATIO = 30  # of an input's full standard deviation to its winsorized one


def fit_robust_scaling(inputs: FloatArray) -> Scaling:
    """Return the winsorized mean and standard deviation of `inputs`, indexed [input, row]."""
    sample = np.array(inputs[:, :: inputs.shape[1] // _SAMPLE_SIZE + 1], np.float64, order="C")
    full_scale = Scaling.of(sample.astype(inputs.dtype)).scale
    low, high = np.quantile(sample, [_WINSORIZING_FRACTION, 1 - _WINSORIZING_FRACTION], axis=1)
    winsorized = sample.clip(low[:, None], high[:, None])
    is_dense = high - low > full_scale / _MAX_STD_RATIO**2
    scale = np.where(is_dense, winsorized.std(axis=1).clip(full_scale / _MAX_STD_RATIO), full_scale)
    bounds = np.column_stack([inputs.min(axis=1), inputs.max(axis=1)]).astype(np.float64)
    value_ranges = bounds[:, 1] - bounds[:, 0]
    # Use the full range of an input that varies only in rows that the sample missed.
    scale = np.where((np.ptp(sample, axis=1) == 0) & (value_ranges > 0), value_ranges, scale)
    return Scaling(winsorized.mean(axis=1), scale, bounds)


class FeatureMap(NamedTuple):
    """Standardizes each input, and replaces each lagged input by its standardized difference from the next value.

    A lagged input nearly equals the current one, so gradient descent would be slow to find their difference.
    """

    input_scaling: Scaling
    matrix: Float64Array  # [input, feature], applied to the standardized inputs
    offsets: Float64Array

    @classmethod
    def fit_inputs(cls, input_names: Sequence[str], inputs: FloatArray) -> Self:
        """Fit a map to `inputs`, indexed [input, row]."""
        scaling = fit_robust_scaling(inputs)
        matrix = np.eye(len(input_names))
        offsets = np.zeros(len(input_names))
        for lagged_index, name in enumerate(input_names):
            if name.startswith(PREVIOUS_PREFIX) and name.removeprefix(PREVIOUS_PREFIX) in input_names:
                index = input_names.index(name.removeprefix(PREVIOUS_PREFIX))
                (center,), (scale,), _ = fit_robust_scaling(inputs[[index]] - inputs[[lagged_index]])
                matrix[[index, lagged_index], lagged_index] = scaling.scale[[index, lagged_index]] * [1, -1] / scale
                offsets[lagged_index] = (scaling.center[index] - scaling.center[lagged_index] - center) / scale
        return cls(scaling, matrix, offsets)

    def compute_features(self, inputs: FloatArray) -> FloatArray:
        """Convert `inputs`, indexed [input, row], to features indexed [row, feature]."""
        return (self.input_scaling.standardize_inputs(inputs) @ self.matrix + self.offsets).astype(np.float32)

    def convert_layer(self, layer: Float64Array) -> Float64Array:
        """Return a layer that has the same effect on the standardized inputs as `layer` has on the features.

        The rows of both hold the weights of the features or inputs, those of any other units, and the biases.
        """
        feature_weights = layer[: len(self.matrix)]
        return np.vstack(
            [self.matrix @ feature_weights, layer[len(self.matrix) : -1], layer[-1] + self.offsets @ feature_weights]
        )
