"""A bounded sample of the decisions recorded during training, for later rule extraction."""

from pathlib import Path

import numpy as np

from ...common.storage import open_atomic_writer
from ..policies import Signature
from .turns import Turns

_MAX_ROWS = 12_000  # more rows barely change a fit of eight rules
_MAX_INPUT_VALUES = 1_000_000  # limits a view with many inputs to 8 MB


class TurnSample:
    """A random sample of decisions, biased toward recent ones because they best represent the trained policy."""

    def __init__(self) -> None:
        self._signature = Signature()
        self._turns = Turns.create_empty(self._signature)
        self._rng = np.random.default_rng(0)  # a separate generator, so that sampling does not affect training

    def add_turns(self, signature: Signature, turns: Turns) -> None:
        """Merge a random subset of `turns` into the sample. A change of `signature` first clears the sample."""
        if not turns.row_count or not signature.inputs:
            return
        if signature != self._signature:
            self._signature = signature
            self._turns = Turns.create_empty(signature)
        max_rows = min(_MAX_ROWS, _MAX_INPUT_VALUES // len(signature.inputs))
        new_turns = turns.sample_rows(max_rows // 2, self._rng)
        self._turns = Turns.concatenate_rows([self._turns, new_turns]).sample_rows(max_rows, self._rng)

    def get_turns(self, signature: Signature) -> Turns:
        """Return the sample with the inputs of `signature`, or no rows if its view, outputs or inputs do not match."""
        stored_signature = self._signature
        if (stored_signature.view, list(stored_signature.outputs)) != (signature.view, list(signature.outputs)):
            return Turns.create_empty(signature)
        if not set(signature.inputs) <= set(stored_signature.inputs):
            return Turns.create_empty(signature)
        input_indices = [stored_signature.inputs.index(name) for name in signature.inputs]
        return self._turns._replace(inputs=self._turns.inputs[input_indices])


def save_turns(turns: Turns, path: Path) -> None:
    with open_atomic_writer(path) as file:
        np.savez_compressed(file, allow_pickle=False, **turns.to_arrays())


def load_turns(path: Path) -> Turns:
    with np.load(path, allow_pickle=False) as arrays:
        return Turns.from_arrays(arrays)
