"""The memory layout of a batch of episodes.

Each running episode occupies a slot, and each slot has two sides: blue, then red. A side has `side_capacity` agent
records. Its living agents are contiguous at the start, in order of id, so that sensing can scan them with SIMD. Each
slot has its own squad records and each agent its own parameters, so any of them can change during an episode. An
occupancy bitmap has one bit per cell, set for an agent or a wall, and a border of walls surrounds the map.

The base model is the model without the optional features of docs/grid-world.md. Data that only those features need is
in `ExtraArrays`. A kernel that is called with `extras=None` is compiled without them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from .positions import BLOCK_SIZE
from .settings import BASE_PARAMETER_RANGES, CAPABILITIES, EXTRA_PARAMETER_RANGES, TRIGGER_EVENTS

# The indices of the choices of the settings `team`, `move_rule`, `success` and `goal`.
BLUE, RED = 0, 1
BOLTZMANN, ACCEPTANCE, MANA = range(3)
ANY_AT_FLAG, ALL_AT_FLAG, EXCHANGE_RATIO, DESTROY_ENEMY = range(4)
TO_FLAG, TO_START = range(2)

TILING_THRESHOLD = 2 * BLOCK_SIZE
"""An episode that starts with more agents than this on either side is tiled: it uses the spatial index in `tiles`."""
REGIONS_PER_AXIS = 8
"""The number of regions along each axis of an awareness map."""


def make_record_dtype(**names_by_type: str) -> np.dtype[Any]:
    """Build an aligned structured dtype. Each keyword is a type code, and its value a space-separated list of names."""
    fields = [(name, type_code) for type_code, names in names_by_type.items() for name in names.split()]
    return np.dtype(fields, align=True)


# The field of a scenario setting is named after the setting's path, with underscores for dots.
EPISODE_DTYPE = make_record_dtype(
    u8="rng_key turn_rng_key agent_steps",
    f8="flag_radius min_survivors min_exchange",
    u4="id turn turns pause_turn map_width map_height flag_x flag_y success initial_blue_count initial_red_count"
    " has_ended has_succeeded is_tiled awareness_turns",
)
"""One episode. `success` is the success criterion, and `pause_turn` is the turn at which `run_turns` returns."""

SQUAD_DTYPE = make_record_dtype(
    u8="turn_rng_key origin_cell_index hit_threshold",
    f4="table_exponent tie_margin",
    i4="sensor_radius squared_sensor_radius squared_fire_radius goal_position goal_key power_table_offset",
    u4="side move_rule row_stride is_range_tabulated is_map_tabulated trigger_mask trigger_state alive_count"
    " team controlled count goal start_x start_y start_spread hits_to_kill waypoint_count message_turns",
    f8=" ".join([*CAPABILITIES, "precision", "threshold", *BASE_PARAMETER_RANGES, *EXTRA_PARAMETER_RANGES]),
)
"""One squad of one episode.

- `origin_cell_index`, `row_stride`: the index of cell (0, 0) in the occupancy bitmap, and the bits per map row.
- `hit_threshold`: `kill_probability` as a threshold for `sample_bernoulli`.
- `table_exponent`, `power_table_offset`: the squad's `r`, or NaN if it has no power table, and that table's offset.
- `tie_margin`: the largest difference between two penalties that counts as a tie.
- `is_range_tabulated`, `is_map_tabulated`: whether the tables of `penalty_terms` cover every offset within the sensor
  range, and within the map.
- `trigger_mask`: one bit for each event for which the squad has a trigger.
"""

SIDE_DTYPE = make_record_dtype(
    i8="sighting_mask",
    u4="alive_count is_tiled tile_shift column_count row_count",
    i4="left bottom max_displacement",
)
"""One team of one episode.

`sighting_mask` has one bit for each region of the awareness map that holds a sighting. The tile grid starts at cell
(`left`, `bottom`), and has `column_count` by `row_count` tiles, each `1 << tile_shift` cells wide. An agent moves at
most `max_displacement` cells after being sorted into a tile.
"""

AGENT_DTYPE = make_record_dtype(f4=" ".join(BASE_PARAMETER_RANGES), u4="squad", u2="id", u1="may_hit is_killed")
"""One agent. `may_hit` is whether its first shot of this turn passes the `kill_probability` draw."""

EXTRA_PARAMETERS = (*EXTRA_PARAMETER_RANGES, *(f"{event}_turns" for event in TRIGGER_EVENTS))
"""The parameters that are the leading fields of `AGENT_EXTRA_DTYPE`, in order."""

AGENT_EXTRA_DTYPE = make_record_dtype(
    f4=" ".join([*EXTRA_PARAMETERS, "sighting_freshness"]),
    i4="sighting_position goal_position squared_arrival_radius",
    u4="last_sensed_turn",
    u2="health waypoint_index",
    u1="is_concealed remaining_steps",
)
"""The optional state of one agent.

The agent reaches its waypoint, `goal_position`, within `squared_arrival_radius`, which is -1 after the last waypoint.
`last_sensed_turn` is the last turn, counted from 1, in which an enemy sensed the agent.
"""

# A squad is in its default state or in the state of an active trigger. A state is a row of `TRIGGER_STATE_COLUMNS`,
# with NaN for each setting that it does not override.
DEFAULT_STATE, WAYPOINT, CONTACT, SHOT_AT, INJURED = range(1 + len(TRIGGER_EVENTS))
TRIGGER_STATE_COLUMNS = (*BASE_PARAMETER_RANGES, *EXTRA_PARAMETER_RANGES, *CAPABILITIES, "turns", "expiry_turn")
R, ALPHA, TAU, ENEMY_WEIGHT, FRIEND_WEIGHT, FLAG_WEIGHT = range(6)
AWARENESS_WEIGHT, ADVANCE, CLUSTER, COMBAT, MESSAGE_WEIGHT = range(6, 11)
SENSOR_RANGE, FIRE_RANGE, KILL_PROBABILITY, MOVE_RANGE, SHOTS_PER_TURN, TURNS, EXPIRY_TURN = range(11, 18)

WAYPOINT_COLUMNS = ("x", "y", "radius")
X, Y, RADIUS = range(3)

TERRAIN_COLUMNS = ("going", "cover", "concealment")
SPEED_FACTOR, COVER, CONCEALMENT = range(3)

SIGHTING_DTYPE = make_record_dtype(i4="position", f4="freshness", u4="turn")

LINK_COLUMNS = ("sender_squad", "receiver_squad", "range", "delay", "loss")
SENDER_SQUAD, RECEIVER_SQUAD, RANGE, DELAY, LOSS = range(5)

MESSAGE_DTYPE = make_record_dtype(i4="position", f4="freshness", u4="enemy_count sent_turn delivery_turn")
"""An enemy's position after `sent_turn`, and the number of enemies sensed. `delivery_turn` is 0 in an empty entry."""


class WorldArrays(NamedTuple):
    """The arrays of the base model, for all episode slots. The comment on each array field gives its indexing.

    Attributes:
        episodes: The records of `EPISODE_DTYPE`.
        squads: The records of `SQUAD_DTYPE`.
        sides: The records of `SIDE_DTYPE`, one per team of each episode.
        agents: The records of `AGENT_DTYPE`.
        positions: The packed coordinates of each agent.
        table_keys: Each agent's key into the lookup tables `change_table` and `power_tables`.
        occupancy: The bitmap of the cells that contain an agent or a wall.
        squad_count: The number of squads per episode.
        side_capacity: The maximum number of agents per side.
        map_bytes: The size of one episode's occupancy bitmap.
    """

    episodes: NDArray[Any]  # [slot]
    squads: NDArray[Any]  # [slot * squad_count + squad]
    sides: NDArray[Any]  # [side], where side = 2 * slot + team
    agents: NDArray[Any]  # [side * side_capacity + offset]
    positions: IntArray  # packed; indexed like agents, and followed by a copy sorted by tile if tiles are in use
    table_keys: IntArray  # indexed like positions; see penalty_terms.compute_table_key
    tile_permutation: NDArray[np.uint32]  # maps an agent's index to that of its sorted copy and back; or empty
    tile_offsets: NDArray[np.uint32]  # [side * 2 * side_capacity + tile]: the index of the tile's first sorted copy
    occupancy: NDArray[np.uint8]  # [slot * map_bytes + byte]
    change_table: FloatArray  # see penalty_terms.tabulate_changes
    power_tables: FloatArray  # see penalty_terms.tabulate_powers
    table_exponents: FloatArray  # the r of each power table
    squad_count: np.uint32
    side_capacity: np.uint32
    map_bytes: np.uint32


class ExtraArrays(NamedTuple):
    """The arrays of the optional features, for all slots. Message and terrain arrays are empty when unused."""

    agent_extras: NDArray[Any]  # indexed like WorldArrays.agents
    trigger_states: Float64Array  # [squad, trigger state, column]
    waypoints: Float64Array  # [squad, waypoint, column]
    terrain_properties: Float64Array  # [slot, terrain type, column]
    sightings: NDArray[Any]  # [side, region]: the latest sighting in each region
    sighting_weights: FloatArray  # [agent offset]: scratch space for update_awareness
    best_regions: IntArray  # [agent offset]: scratch space for update_awareness
    links: Float64Array  # [slot, link, column]
    messages: NDArray[Any]  # [slot * 2 * side_capacity + agent id]: the message that each agent retains
    inboxes: NDArray[Any]  # [index in messages, delivery turn % inbox length]: messages in transit
    broadcasts: IntArray  # scratch space for send_messages
    cell_types: NDArray[np.uint8]  # see Terrain.cell_types
    wall_prefix_sums: NDArray[np.int32]  # see Terrain.wall_prefix_sums
    wall_distances: NDArray[np.uint8]  # see Terrain.wall_distances
