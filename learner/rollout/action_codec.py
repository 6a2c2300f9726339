"""The Gymnasium action space of a signature, and the conversion of its actions to parameter values."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import Float64Array
from ...compiled.jit import compile_kernel
from ..policies import Signature

if TYPE_CHECKING:
    from gymnasium import Space


class ActionCodec:
    """Converts actions to the values of `signature.outputs`.

    If every output has choices, an action holds the index of each choice. Otherwise it holds a number from -1 to 1 for
    each output, which spans its range on its scale, or its choices in intervals of equal width.

    Args:
        signature: The parameters that an action sets.
        uses_fractions: Whether every action holds numbers from 0 to 1 instead, even for choices.

    Attributes:
        is_discrete: Whether actions are choice indices.
        shape: The shape of one agent's action.
    """

    def __init__(self, signature: Signature, uses_fractions: bool = False) -> None:
        outputs = list(signature.outputs.values())
        self._signature = signature
        self._choice_counts = np.array([len(output.choices) for output in outputs])
        self.is_discrete = bool(self._choice_counts.all()) and not uses_fractions
        self.shape = () if self.is_discrete and len(outputs) == 1 else (len(outputs),)
        self._min_action = 0 if uses_fractions else -1
        self._choice_offsets = np.cumsum([0, *self._choice_counts])
        self._choice_values = np.array([choice for _, choice in signature.choices], np.float64)
        self._is_linear = all(output.scale == "linear" and not output.choices for output in outputs)
        self._low = np.array([output.low for output in outputs], np.float64)
        self._high = np.array([output.high for output in outputs], np.float64)
        self._slope = (self._high - self._low) / (1 - self._min_action)
        self._intercept = self._low - self._min_action * self._slope

    def build_space(self) -> Space[Any]:
        """Return a new action space for one agent."""
        from gymnasium import spaces

        if not self.is_discrete:
            return spaces.Box(self._min_action, 1, self.shape)
        return spaces.MultiDiscrete(self._choice_counts) if self.shape else spaces.Discrete(self._choice_counts[0])

    def decode_actions(self, actions: Any, batch_shape: tuple[int, ...]) -> Float64Array:
        """Return the values for `actions`, with the shape `batch_shape` followed by the number of outputs.

        A number outside its interval is clipped. Raise TurnlinkError for any other invalid action.
        """
        try:
            numbers = np.asarray(actions, np.float64).reshape(*batch_shape, len(self._low))
        except ValueError, TypeError:
            raise TurnlinkError(
                f"expected {np.prod(batch_shape, dtype=int)} action(s) of shape {self.shape}, which set "
                f"{', '.join(self._signature.outputs)}; got {actions!r}"
            ) from None
        if self.is_discrete:
            values = np.empty(numbers.shape)
            if not _look_up_choices(numbers.ravel(), self._choice_offsets, self._choice_values, values.ravel()):
                max_indices = (self._choice_counts - 1).tolist()
                raise TurnlinkError(f"expected choice indices from 0 to {max_indices} as actions; got {actions!r}")
            return values
        if np.count_nonzero(np.isfinite(numbers)) < numbers.size:
            raise TurnlinkError(f"`actions` contains NaN or infinity; expected numbers from {self._min_action} to 1")
        if self._is_linear:  # several times faster than `Signature.at`; the executor rounds integers
            return np.minimum(np.maximum(numbers * self._slope + self._intercept, self._low), self._high)
        return self._signature.at((numbers - self._min_action) / (1 - self._min_action))


@compile_kernel
def _look_up_choices(
    indices: Float64Array, choice_offsets: NDArray[np.intp], choice_values: Float64Array, values: Float64Array
) -> bool:
    """Fill `values` with the choices at `indices`, which cycle through the outputs. Return False at an invalid one."""
    for position, index in enumerate(indices):
        output = position % (len(choice_offsets) - 1)
        if not 0 <= index < choice_offsets[output + 1] - choice_offsets[output] or index != np.floor(index):
            return False
        values[position] = choice_values[choice_offsets[output] + int(index)]
    return True
