"""The `features` view, which passes the simulator's columns through as inputs."""

from collections.abc import Sequence

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import FloatArray, IntArray, State
from ...compiled.jit import compile_kernel, to_uint64
from .agent_columns import CONTROLLED, ID, ColumnGatherer
from .base import ObservationBatch, View


class FeaturesView(View):
    """A view whose inputs are the columns in `input_names`, or by default all observable columns."""

    def __init__(self, description: Description, input_names: Sequence[str] | None = None) -> None:
        self.inputs = tuple(sorted(description.observable_columns) if input_names is None else input_names)
        self._gatherer = ColumnGatherer(description, self.inputs)
        self._has_controlled_column = "controlled" in description.columns

    def compute_observations(self, state: State) -> ObservationBatch:
        columns, episode_offsets = self._gatherer(state)
        row_count = state.agents.shape[1]
        if self._has_controlled_column:
            row_count = _filter_controlled_rows(columns, episode_offsets)
        return ObservationBatch(columns[ID + 1 :], episode_offsets, columns[ID, :row_count])


@compile_kernel
def _filter_controlled_rows(columns: FloatArray, episode_offsets: IntArray) -> int:
    """Compact `columns` and `episode_offsets` in place to the rows of controlled agents, and return their count."""
    output_row = row = 0
    for episode in range(1, len(episode_offsets)):
        while row < episode_offsets[episode]:
            if columns[CONTROLLED, to_uint64(row)] != 0:
                for column in range(ID, len(columns) if output_row < row else 0):
                    columns[column, to_uint64(output_row)] = columns[column, to_uint64(row)]
                output_row += 1
            row += 1
        episode_offsets[episode] = output_row
    return output_row
