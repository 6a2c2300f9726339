"""The encoding of a signature's outputs as continuous and discrete actions."""

import itertools
from typing import NamedTuple

import numpy as np

from ...bridge.protocol.step_data import BoolArray, FloatArray
from ..imitation.targets import encode_targets
from ..policies import Signature

_MAX_SQUASHED_ACTION = 0.9999  # keeps the logit of a value at a bound finite


class ActionLayout(NamedTuple):
    """The number of continuous actions, and the number of choices of each discrete action."""

    continuous_count: int
    choice_counts: tuple[int, ...]

    @property
    def choice_slices(self) -> list[slice]:
        """For each discrete action, its slice of the one-hot columns."""
        return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(self.choice_counts, initial=0))))


class HybridActionSpace:
    """Encodes each continuous output as a logit, and each categorical output as one-hot columns.

    Attributes:
        unit_order: The indices of a network's output units, continuous units first.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        choice_counts = [len(output.choices) for output in signature.outputs.values()]
        self.layout = ActionLayout(choice_counts.count(0), tuple(filter(None, choice_counts)))
        self.unit_order = np.argsort(
            np.repeat(np.array(choice_counts) > 0, np.maximum(choice_counts, 1)), kind="stable"
        )

    def encode_outputs(self, outputs: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Convert `outputs`, indexed [output, row], to continuous and one-hot actions, indexed [row, column]."""
        encoded = encode_targets(self.signature, outputs)[:, self.unit_order]
        fractions, one_hot_actions = np.hsplit(encoded, [self.layout.continuous_count])
        logits = np.arctanh((2 * fractions - 1).clip(-_MAX_SQUASHED_ACTION, _MAX_SQUASHED_ACTION))
        return logits.astype(np.float32), one_hot_actions > 0
