"""Buffers for a batch of movers: agents whose moves are independent, being in different episodes or far apart.

A move is one long dependency chain, and the next move of the same episode depends on its result. Each stage is
therefore run for the whole batch before the next stage, which exposes instruction-level parallelism.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import FloatArray, IntArray
from ...compiled.simd import LANE_COUNT, allocate_aligned_array
from .layout import make_record_dtype
from .positions import BLOCK_SIZE, SHORT_BLOCK_SIZE

MAX_BATCH_SIZE = 32
"""The maximum number of movers in a batch."""

NEIGHBOR_BLOCK_DTYPE = np.dtype(
    {
        "names": ["length", "mask", "start_index", "mover_index"],
        "formats": ["i8", "i8", "u4", "u4"],
        "offsets": [0, 0, 8, 12],
    }
)
"""A range of `WorldArrays.positions`, from `start_index`, in which the mover at `mover_index` searches for neighbors.

`length` and `mask` are a union. Scanning replaces the range's `length` with a `mask` of the agents that are sensed.
"""

MOVER_DTYPE = make_record_dtype(
    u8="cell_index target_cell_index",
    u4="agent_index sorted_index squad side window_index",
    i4="position squared_radius radius start_tile end_tile tile_column_count tile_row_stride tile_row_count"
    " reported_position",
    f4="r reported_weight",
)
"""One agent of a batch.

`sorted_index` is the index of its position's copy in tile order, and `window_index` identifies its active episode.
`radius` and `squared_radius` are its search radius, and the tile fields give the rectangle of tiles that it searches.
`reported_position` and `reported_weight` describe an enemy that is known from the awareness map or from a message.
"""

ALL_MOVERS = np.arange(MAX_BATCH_SIZE, dtype=np.uint32)

# The offsets of the rows of `MoveBatch.mover_values`. A row has one value per mover. NEIGHBOR_COUNTS and
# NEIGHBOR_WEIGHTS have two rows each, selected by adding a relation: ENEMIES or FRIENDS.
NEIGHBOR_COUNTS, NEIGHBOR_WEIGHTS = 0, 2 * MAX_BATCH_SIZE
GOAL_WEIGHTS, MOVE_RULES, ALPHAS, TAUS, TIE_MARGINS, UNIFORM_SAMPLES, SELECTED_MOVES = range(
    4 * MAX_BATCH_SIZE, 11 * MAX_BATCH_SIZE, MAX_BATCH_SIZE
)
ADVANCE_THRESHOLDS, CLUSTER_THRESHOLDS, COMBAT_THRESHOLDS, _SCALARS_SIZE = range(
    11 * MAX_BATCH_SIZE, 15 * MAX_BATCH_SIZE, MAX_BATCH_SIZE
)
ENEMIES, FRIENDS = 0, MAX_BATCH_SIZE


class MoveBatch(NamedTuple):
    """The scratch buffers for moving up to `MAX_BATCH_SIZE` agents.

    `movers` has one record of `MOVER_DTYPE` per moving agent. `mover_values` holds their parameters and
    neighbor counts.
    """

    movers: NDArray[Any]
    neighbor_blocks: NDArray[Any]  # the agents that the movers sense
    candidate_ranges: NDArray[Any]  # the ranges to search, before they are split into blocks
    selected_mover_indices: NDArray[np.uint32]  # the indices of the movers that must sense friends
    next_positions: IntArray  # the positions of the next agents to move in tiled episodes
    mover_values: FloatArray  # [row offset + mover]
    term_sums: FloatArray  # [relation + mover, move]: the sum of the sensed agents' penalty terms
    penalties: FloatArray  # [mover, move], later transposed in groups of eight movers

    @classmethod
    def allocate_buffers(cls, side_capacity: int) -> Self:
        """Allocate a batch for episodes with up to `side_capacity` agents on a side."""
        max_tile_rows = min(side_capacity + 8, 256)  # each row of tiles can end in a partial block
        max_blocks_per_mover = side_capacity // BLOCK_SIZE + max_tile_rows
        return cls(
            movers=np.zeros(MAX_BATCH_SIZE, MOVER_DTYPE),
            neighbor_blocks=np.zeros(MAX_BATCH_SIZE * max_blocks_per_mover, NEIGHBOR_BLOCK_DTYPE),
            candidate_ranges=np.zeros(MAX_BATCH_SIZE * max_tile_rows, NEIGHBOR_BLOCK_DTYPE),
            selected_mover_indices=np.zeros(MAX_BATCH_SIZE, np.uint32),
            next_positions=np.zeros(MAX_BATCH_SIZE + SHORT_BLOCK_SIZE, np.int32),
            mover_values=allocate_aligned_array(_SCALARS_SIZE),
            term_sums=allocate_aligned_array(2 * MAX_BATCH_SIZE * LANE_COUNT),
            penalties=allocate_aligned_array(MAX_BATCH_SIZE * LANE_COUNT),
        )
