"""The `View` base class and its result type."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import BoolArray, FloatArray, IntArray, State
from .agent_columns import allocate_padded_array


class ObservationBatch(NamedTuple):
    """The inputs that a view computes from one state, with one row per decision, grouped by episode.

    A row applies to one controlled agent or to several consecutive ones. The rows must cover all controlled agents,
    in the order of the state.

    Attributes:
        inputs: The input values, indexed [input, row], in the dtype of the state. The row axis must be padded for SIMD
            loads, as by `agent_columns.allocate_padded_array`.
        episode_offsets: The first row of each episode of the state, followed by the row count, as int32.
        agent_ids: For each row, the agent's value in the state's `id` column or, without one, its index in the episode.
        agent_counts: The number of controlled agents that each row applies to, or None if it is always one.
    """

    inputs: FloatArray
    episode_offsets: IntArray
    agent_ids: FloatArray
    agent_counts: IntArray | None = None

    def select_rows(self, row_mask: BoolArray) -> Self:
        """Return the rows where `row_mask` is true. Every episode is kept, even if it becomes empty."""
        row_indices = np.flatnonzero(row_mask)
        inputs = allocate_padded_array(len(self.inputs), len(row_indices), self.inputs.dtype)
        inputs[:, : len(row_indices)] = self.inputs[:, row_indices]
        episode_offsets = np.searchsorted(row_indices, self.episode_offsets).astype(np.int32)
        agent_counts = None if self.agent_counts is None else self.agent_counts[row_indices]
        return type(self)(inputs, episode_offsets, self.agent_ids[row_indices], agent_counts)


class View(ABC):
    """Base class of views, which compute a policy's named inputs from the simulator's state.

    To add a view, set `inputs`, implement the abstract methods, and register the class in the entry point group
    `turnlink.views`. A view does not compute `previous_` or `factor.` inputs; those are appended afterwards.

    Attributes:
        inputs: The input names, in the order of `ObservationBatch.inputs`.
        includes_previous_outputs: Whether policies trained on this view also get the current value of each adapted
            parameter, as a `previous_` input.
    """

    inputs: tuple[str, ...]
    includes_previous_outputs: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, description: Description) -> None:
        """Create the view for one simulator.

        Args:
            description: The simulator's description, which declares its columns.

        Raises:
            TurnlinkError: If the view cannot be used with this simulator. See `require_columns`.
        """

    @abstractmethod
    def compute_observations(self, state: State) -> ObservationBatch:
        """Compute the inputs of all controlled agents for one turn.

        For results to be reproducible, an episode's inputs must not depend on the other episodes in the batch.

        Args:
            state: The current state of a batch of episodes, which must not be modified. A missing reading is NaN,
                and a reading may be infinite. An input that is unknown as a result should be NaN.

        Returns:
            The inputs, with the episodes in the same order as in `state`.
        """


def require_columns(description: Description, view_name: str, column_names: Iterable[str]) -> None:
    """Raise TurnlinkError if `description` lacks any of `column_names`, which the view `view_name` requires."""
    if missing_columns := [name for name in column_names if name not in description.columns]:
        raise TurnlinkError(
            f"the {view_name} view requires the columns {', '.join(missing_columns)}, which {description.name} does "
            "not send; the features view accepts any columns"
        )
