"""The previous values of columns, for rewards that read `previous_` names."""

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, IntArray


class LaggedColumns:
    """Stores the latest values of `column_count` columns for each agent of each running episode."""

    def __init__(self, column_count: int) -> None:
        self._keys: NDArray[np.int64] = np.empty(0, np.int64)  # sorted; the episode is in the high 32 bits
        self._values = np.empty((column_count, 0))

    def clear_episodes(self, episode_indices: IntArray) -> None:
        is_retained = ~np.isin(self._keys >> 32, episode_indices)
        self._keys, self._values = self._keys[is_retained], self._values[:, is_retained]

    def exchange_values(self, episode_indices: IntArray, agent_ids: Float64Array, values: Float64Array) -> Float64Array:
        """Store `values` ([column, row]), and return each row's previous values, or its own for a new agent.

        An agent may have several rows, in the order of its states.
        """
        keys = episode_indices.astype(np.int64) << 32 | agent_ids.astype(np.uint32)
        keys = np.concatenate([self._keys, keys])
        order = np.argsort(keys, kind="stable")
        is_last = np.ones(len(keys), bool)
        is_last[:-1] = keys[order[1:]] != keys[order[:-1]]
        previous_rows = np.arange(len(keys))
        previous_rows[order[1:][~is_last[:-1]]] = order[~is_last]
        values = np.hstack([self._values, values])
        previous_values = values[:, previous_rows[len(self._keys) :]]
        self._keys, self._values = keys[order[is_last]], values[:, order[is_last]]
        return previous_values
