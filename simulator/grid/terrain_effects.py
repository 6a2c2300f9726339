"""The effects of terrain on the agents that stand on it."""

from typing import Any

import numpy as np

from ...compiled.jit import compile_inline, to_int64, to_uint64
from ...compiled.random import draw_bits, to_bounded_int, to_uniform
from .cells import get_agent_indices
from .layout import CONCEALMENT, SPEED_FACTOR, ExtraArrays, WorldArrays
from .positions import unpack_x, unpack_y

_TERRAIN_RNG_OFFSET = 1 << 20  # above the counters of the base model


@compile_inline
def get_terrain_property(extras: ExtraArrays, slot_index: Any, position: Any, column_index: int) -> Any:
    """Return the `SPEED_FACTOR`, `COVER` or `CONCEALMENT` (`column_index`) of the cell at the packed `position`."""
    if not len(extras.cell_types):
        return np.float64(column_index == SPEED_FACTOR)
    terrain_type = extras.cell_types[to_uint64(unpack_y(position)), to_uint64(unpack_x(position))]
    return extras.terrain_properties[np.uint32(slot_index), terrain_type, column_index]


@compile_inline
def apply_terrain_effects(world: WorldArrays, extras: ExtraArrays, side_index: Any) -> None:
    """Sample this turn's step count and concealment for each agent of side `side_index`."""
    for agent_index in get_agent_indices(world, side_index):
        agent = world.agents[agent_index]
        agent_extra = extras.agent_extras[agent_index]
        position = world.positions[agent_index]
        squad = world.squads[agent.squad]
        speed_factor = get_terrain_property(extras, side_index >> 1, position, SPEED_FACTOR)
        concealment = get_terrain_property(extras, side_index >> 1, position, CONCEALMENT)
        random_bits = draw_bits(squad.turn_rng_key, _TERRAIN_RNG_OFFSET + agent.id)
        agent_extra.remaining_steps = to_int64(squad.move_range * speed_factor + to_uniform(random_bits))
        agent_extra.is_concealed = to_bounded_int(random_bits, 1 << 24) < concealment * (1 << 24)
