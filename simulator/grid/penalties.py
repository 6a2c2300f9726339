"""The penalty Z of each move, for a batch of movers (see docs/grid-world.md).

In a vector of penalties, each SIMD lane holds one of the eight moves. Staying has a penalty of 0. Equation numbers
refer to Abbass and Barlow.
"""

from typing import Any

import numpy as np

from ...compiled.jit import Record, compile_inline, to_int64, to_uint64
from ...compiled.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    compute_exp2,
    compute_log2,
    compute_maximum,
    count_bits,
    find_first_bit,
    load_vector,
    multiply_add,
    select_lanes,
    store_vector,
    to_bitmask,
)
from .layout import (
    ADVANCE,
    ALPHA,
    AWARENESS_WEIGHT,
    CLUSTER,
    COMBAT,
    CONTACT,
    ENEMY_WEIGHT,
    FLAG_WEIGHT,
    FRIEND_WEIGHT,
    MANA,
    MESSAGE_WEIGHT,
    TAU,
    ExtraArrays,
    R,
    WorldArrays,
)
from .links import get_inbox_index
from .move_batch import (
    ADVANCE_THRESHOLDS,
    ALL_MOVERS,
    ALPHAS,
    CLUSTER_THRESHOLDS,
    COMBAT_THRESHOLDS,
    ENEMIES,
    FRIENDS,
    GOAL_WEIGHTS,
    MAX_BATCH_SIZE,
    MOVE_RULES,
    NEIGHBOR_COUNTS,
    NEIGHBOR_WEIGHTS,
    TAUS,
    MoveBatch,
)
from .penalty_terms import (
    TABLE_RADIUS,
    add_signed_power,
    compute_mana_change,
    compute_relative_change,
    compute_table_key,
    look_up_distance_change,
    look_up_signed_power,
)
from .positions import make_low_bitmask, unpack_x, unpack_y
from .sensing import compact_blocks, find_neighbors, init_mover
from .tiles import resolve_agent_index
from .triggers import activate_trigger, get_effective_value


@compile_inline
def load_mover_parameters(world: WorldArrays, extras: ExtraArrays | None, batch: MoveBatch, batch_size: int) -> bool:
    """Copy each mover's effective parameters into `batch`, and return whether every mover's `r` has a power table."""
    mover_values = batch.mover_values
    has_power_table = True
    for mover_index in range(batch_size):
        mover = batch.movers[mover_index]
        agent = world.agents[mover.agent_index]
        mover.squad = squad_index = agent.squad
        squad = world.squads[squad_index]
        trigger_state = squad.trigger_state
        init_mover(world, mover, squad.squared_sensor_radius, squad.sensor_radius)
        mover.r = r = get_effective_value(extras, squad_index, trigger_state, R, agent.r)
        has_power_table &= r == squad.table_exponent
        mover_values[MOVE_RULES + mover_index] = squad.move_rule
        mover_values[ALPHAS + mover_index] = get_effective_value(extras, squad_index, trigger_state, ALPHA, agent.alpha)
        mover_values[TAUS + mover_index] = get_effective_value(extras, squad_index, trigger_state, TAU, agent.tau)
        mover_values[GOAL_WEIGHTS + mover_index] = get_effective_value(
            extras, squad_index, trigger_state, FLAG_WEIGHT, agent.flag_weight
        )
        mover_values[NEIGHBOR_WEIGHTS + ENEMIES + mover_index] = get_effective_value(
            extras, squad_index, trigger_state, ENEMY_WEIGHT, agent.enemy_weight
        )
        mover_values[NEIGHBOR_WEIGHTS + FRIENDS + mover_index] = get_effective_value(
            extras, squad_index, trigger_state, FRIEND_WEIGHT, agent.friend_weight
        )
        if extras is not None:
            agent_extra = extras.agent_extras[mover.agent_index]
            mover_values[ADVANCE_THRESHOLDS + mover_index] = get_effective_value(
                extras, squad_index, trigger_state, ADVANCE, agent_extra.advance
            )
            mover_values[CLUSTER_THRESHOLDS + mover_index] = get_effective_value(
                extras, squad_index, trigger_state, CLUSTER, agent_extra.cluster
            )
            mover_values[COMBAT_THRESHOLDS + mover_index] = get_effective_value(
                extras, squad_index, trigger_state, COMBAT, agent_extra.combat
            )
    return has_power_table


@compile_inline
def sense_neighbors(
    world: WorldArrays,
    extras: ExtraArrays | None,
    batch: MoveBatch,
    mover_indices: Any,
    mover_count: int,
    relation_offset: int,
) -> Any:
    """Find and count the neighbors of the first `mover_count` movers in `mover_indices`, and zero their term sums.

    `relation_offset` is `ENEMIES` or `FRIENDS`. Returns the number of blocks in `batch.neighbor_blocks`.
    """
    for i in range(0, MAX_BATCH_SIZE, LANE_COUNT):
        store_vector(batch.mover_values, NEIGHBOR_COUNTS + relation_offset + i, 0)
    for i in range(mover_count):
        store_vector(batch.term_sums, (relation_offset + mover_indices[i]) * LANE_COUNT, 0)
    block_count = find_neighbors(world, extras, batch, mover_indices, mover_count, relation_offset)
    for i in range(block_count):
        block = batch.neighbor_blocks[i]
        count_index = to_uint64(NEIGHBOR_COUNTS + relation_offset + block.mover_index)
        batch.mover_values[count_index] += np.float32(count_bits(block.mask))
    return block_count


@compile_inline
def select_friend_dependent_movers(extras: ExtraArrays | None, batch: MoveBatch, batch_size: int) -> Any:
    """Fill `batch.selected_mover_indices` with the movers whose penalties can depend on friends; return the count."""
    mover_values = batch.mover_values
    selected_mask = 0
    selected_count = 0
    for offset in range(0, batch_size, LANE_COUNT):
        lane_mask = to_bitmask(abs(load_vector(mover_values, NEIGHBOR_WEIGHTS + FRIENDS + offset)) > 0)
        lane_mask |= to_bitmask(load_vector(mover_values, MOVE_RULES + offset) == MANA)
        if extras is not None:
            enemy_counts = load_vector(mover_values, NEIGHBOR_COUNTS + ENEMIES + offset)
            lane_mask |= to_bitmask(load_vector(mover_values, ADVANCE_THRESHOLDS + offset) > 0)
            is_outnumbered_alone = 1 - enemy_counts < load_vector(mover_values, COMBAT_THRESHOLDS + offset)
            lane_mask |= to_bitmask(enemy_counts > 0) & to_bitmask(is_outnumbered_alone)
        selected_mask |= lane_mask << offset
    selected_mask &= make_low_bitmask(batch_size)
    while selected_mask:
        batch.selected_mover_indices[to_uint64(selected_count)] = find_first_bit(selected_mask)
        selected_mask &= selected_mask - 1
        selected_count += 1
    return selected_count


@compile_inline
def apply_thresholds(batch: MoveBatch, batch_size: int) -> None:
    """Adjust the movers' weights by ISAAC's `advance`, `combat` and `cluster` rules.

    Movers that did not sense friends have a friend count of 0, which cannot change their penalties.
    """
    mover_values = batch.mover_values
    for offset in range(0, batch_size, LANE_COUNT):
        enemy_counts = load_vector(mover_values, NEIGHBOR_COUNTS + ENEMIES + offset)
        friend_counts = load_vector(mover_values, NEIGHBOR_COUNTS + FRIENDS + offset)
        weight = load_vector(mover_values, GOAL_WEIGHTS + offset)
        has_too_few_friends = friend_counts < load_vector(mover_values, ADVANCE_THRESHOLDS + offset)
        store_vector(mover_values, GOAL_WEIGHTS + offset, select_lanes(has_too_few_friends, -weight, weight))
        weight = load_vector(mover_values, NEIGHBOR_WEIGHTS + ENEMIES + offset)
        is_outnumbered = friend_counts + 1 - enemy_counts < load_vector(mover_values, COMBAT_THRESHOLDS + offset)
        store_vector(
            mover_values, NEIGHBOR_WEIGHTS + ENEMIES + offset, select_lanes(is_outnumbered, -abs(weight), weight)
        )
        weight = load_vector(mover_values, NEIGHBOR_WEIGHTS + FRIENDS + offset)
        is_below_cluster_size = friend_counts < load_vector(mover_values, CLUSTER_THRESHOLDS + offset)
        store_vector(mover_values, NEIGHBOR_WEIGHTS + FRIENDS + offset, select_lanes(is_below_cluster_size, weight, 0))


@compile_inline
def sense_friends(
    world: WorldArrays, extras: ExtraArrays | None, batch: MoveBatch, batch_size: int, selected_count: int
) -> Any:
    """Sense the friends of the selected movers, apply the thresholds, and return the number of neighbor blocks.

    The blocks of movers with a friend weight of 0 are dropped, because only their friend counts are needed.
    """
    block_count = sense_neighbors(world, extras, batch, batch.selected_mover_indices, selected_count, FRIENDS)
    if extras is not None:
        apply_thresholds(batch, batch_size)
    for block_index in range(block_count):
        block = batch.neighbor_blocks[block_index]
        block.mask *= batch.mover_values[to_uint64(NEIGHBOR_WEIGHTS + FRIENDS + block.mover_index)] != 0
    return compact_blocks(batch.neighbor_blocks, block_count)


@compile_inline
def add_penalty_term(
    world: WorldArrays, total: SimdVector, mover: Record, target_position: Any, has_power_table: bool
) -> SimdVector:
    """Return `total` plus the penalty term of a target at the packed `target_position`, at any distance from `mover`.

    `has_power_table` must be false unless the mover's `r` has a power table.
    """
    squad = world.squads[mover.squad]
    position = mover.position
    dx = unpack_x(target_position) - unpack_x(position)
    dy = unpack_y(target_position) - unpack_y(position)
    if squad.move_rule == MANA:
        return total + compute_mana_change(np.float32(dx), np.float32(dy), squad.threshold)
    if max(to_uint64(dx + TABLE_RADIUS), to_uint64(dy + TABLE_RADIUS)) > 2 * TABLE_RADIUS:
        return add_signed_power(total, compute_relative_change(np.float32(dx), np.float32(dy)), mover.r)
    if has_power_table:
        return total + look_up_signed_power(world, squad.power_table_offset + compute_table_key(dx, dy))
    return add_signed_power(total, look_up_distance_change(world, compute_table_key(dx, dy)), mover.r)


@compile_inline
def sum_penalty_terms(world: WorldArrays, batch: MoveBatch, block_count: int, relation_offset: int) -> None:
    """Add the penalty terms of the first `block_count` neighbor blocks to `batch.term_sums` at `relation_offset`."""
    for block_index in range(block_count):
        block = batch.neighbor_blocks[block_index]
        mover = batch.movers[block.mover_index]
        squad = world.squads[mover.squad]
        offset = (relation_offset + block.mover_index) * LANE_COUNT
        neighbor_mask = block.mask
        block_start = to_int64(block.start_index)
        total = load_vector(batch.term_sums, offset)
        key = to_int64(world.table_keys[mover.agent_index])
        r = mover.r
        if not squad.is_range_tabulated:
            while neighbor_mask:
                neighbor_index = to_uint64(block_start + find_first_bit(neighbor_mask))
                total = add_penalty_term(world, total, mover, world.positions[neighbor_index], False)
                neighbor_mask &= neighbor_mask - 1
        elif r == squad.table_exponent:
            key -= squad.power_table_offset
            while neighbor_mask:
                neighbor_index = to_uint64(block_start + find_first_bit(neighbor_mask))
                total += look_up_signed_power(world, world.table_keys[neighbor_index] - key)
                neighbor_mask &= neighbor_mask - 1
        else:
            while neighbor_mask:
                neighbor_index = to_uint64(block_start + find_first_bit(neighbor_mask))
                change = look_up_distance_change(world, world.table_keys[neighbor_index] - key)
                total = add_signed_power(total, change, r)
                neighbor_mask &= neighbor_mask - 1
        store_vector(batch.term_sums, offset, total)


@compile_inline
def record_contacts(world: WorldArrays, extras: ExtraArrays, batch: MoveBatch, block_count: int) -> None:
    """Set `last_sensed_turn` of each sensed enemy, and activate the `contact` trigger of each mover that sensed one."""
    for block_index in range(block_count):
        block = batch.neighbor_blocks[block_index]
        mover = batch.movers[block.mover_index]
        turn = world.episodes[mover.side >> 1].turn
        neighbor_mask = block.mask
        block_start = to_int64(block.start_index)
        activate_trigger(world, extras, mover.agent_index, CONTACT)
        while neighbor_mask:
            enemy_index = resolve_agent_index(world, block_start + find_first_bit(neighbor_mask))
            extras.agent_extras[enemy_index].last_sensed_turn = turn + 1
            neighbor_mask &= neighbor_mask - 1


@compile_inline
def normalize_weights(batch: MoveBatch, batch_size: int, relation_offset: int) -> None:
    """Divide the enemy or friend weights, as selected by `relation_offset`, by `neighbor_count**alpha` (eq. 1.2).

    Under the `mana` move rule, the divisor is the total neighbor count (eq. 1.1).
    """
    mover_values = batch.mover_values
    for offset in range(0, batch_size, LANE_COUNT):
        neighbor_counts = compute_maximum(load_vector(mover_values, NEIGHBOR_COUNTS + relation_offset + offset), 1)
        inverse_power = compute_exp2(compute_log2(neighbor_counts) * -load_vector(mover_values, ALPHAS + offset))
        enemy_counts = load_vector(mover_values, NEIGHBOR_COUNTS + ENEMIES + offset)
        friend_counts = load_vector(mover_values, NEIGHBOR_COUNTS + FRIENDS + offset)
        total_counts = compute_maximum(enemy_counts + friend_counts, 1)
        scale = select_lanes(load_vector(mover_values, MOVE_RULES + offset) == MANA, 1 / total_counts, inverse_power)
        weight_offset = NEIGHBOR_WEIGHTS + relation_offset + offset
        store_vector(mover_values, weight_offset, load_vector(mover_values, weight_offset) * scale)


@compile_inline
def write_goal_terms(
    world: WorldArrays, extras: ExtraArrays | None, batch: MoveBatch, batch_size: int, has_power_table: bool
) -> None:
    """Initialize each mover's penalties with the weighted term of its goal or current waypoint."""
    for mover_index in range(batch_size):
        mover = batch.movers[mover_index]
        squad = world.squads[mover.squad]
        if extras is None and squad.is_map_tabulated:
            key_offset = squad.goal_key - to_int64(world.table_keys[mover.agent_index])
            if has_power_table:
                goal_term = look_up_signed_power(world, squad.power_table_offset + key_offset)
            else:
                goal_term = add_signed_power(broadcast_scalar(0), look_up_distance_change(world, key_offset), mover.r)
        else:
            goal = squad.goal_position
            if extras is not None:
                waypoint = extras.agent_extras[mover.agent_index].goal_position
                goal = waypoint if squad.waypoint_count else goal
            goal_term = add_penalty_term(world, broadcast_scalar(0), mover, goal, has_power_table)
        store_vector(
            batch.penalties, mover_index * LANE_COUNT, goal_term * batch.mover_values[GOAL_WEIGHTS + mover_index]
        )


@compile_inline
def add_reported_enemy_terms(
    world: WorldArrays,
    extras: ExtraArrays,
    batch: MoveBatch,
    batch_size: int,
    weight_column_index: int,
    has_power_table: bool,
) -> None:
    """Add the term of a reported enemy to the penalties of each mover that senses no enemy.

    `weight_column_index` is `AWARENESS_WEIGHT` for the awareness map, or `MESSAGE_WEIGHT` for messages.
    """
    affected_mask = 0
    for mover_index in range(batch_size):
        mover = batch.movers[mover_index]
        agent_extra = extras.agent_extras[mover.agent_index]
        freshness = agent_extra.sighting_freshness
        weight = agent_extra.awareness_weight
        mover.reported_position = agent_extra.sighting_position
        if weight_column_index == MESSAGE_WEIGHT:
            message = extras.messages[get_inbox_index(world, mover.agent_index)]
            freshness = message.freshness
            weight = agent_extra.message_weight
            mover.reported_position = message.position
        trigger_state = world.squads[mover.squad].trigger_state
        weight = freshness * get_effective_value(extras, mover.squad, trigger_state, weight_column_index, weight)
        mover.reported_weight = weight
        senses_no_enemy = batch.mover_values[NEIGHBOR_COUNTS + ENEMIES + mover_index] == 0
        affected_mask |= to_int64((weight != 0) & senses_no_enemy) << mover_index
    while affected_mask:
        offset = find_first_bit(affected_mask) * LANE_COUNT
        mover = batch.movers[to_uint64(find_first_bit(affected_mask))]
        term = add_penalty_term(world, broadcast_scalar(0), mover, mover.reported_position, has_power_table)
        store_vector(batch.penalties, offset, load_vector(batch.penalties, offset) + mover.reported_weight * term)
        affected_mask &= affected_mask - 1


@compile_inline
def add_neighbor_penalty(batch: MoveBatch, mover_index: int, relation_offset: int) -> SimdVector:
    """Return the mover's penalties plus its weighted term sum at `relation_offset`, without modifying `batch`."""
    total = load_vector(batch.term_sums, (relation_offset + mover_index) * LANE_COUNT)
    weight = batch.mover_values[NEIGHBOR_WEIGHTS + relation_offset + mover_index]
    return multiply_add(total, weight, load_vector(batch.penalties, mover_index * LANE_COUNT))


@compile_inline
def compute_penalties(world: WorldArrays, extras: ExtraArrays | None, batch: MoveBatch, batch_size: int) -> None:
    """Write each move's penalty to `batch.penalties`. The caller adds the enemy term with `add_neighbor_penalty`."""
    has_power_table = load_mover_parameters(world, extras, batch, batch_size)
    block_count = sense_neighbors(world, extras, batch, ALL_MOVERS, batch_size, ENEMIES)
    sum_penalty_terms(world, batch, block_count, ENEMIES)
    if extras is not None:
        record_contacts(world, extras, batch, block_count)
    selected_count = select_friend_dependent_movers(extras, batch, batch_size)
    if selected_count:
        sum_penalty_terms(world, batch, sense_friends(world, extras, batch, batch_size, selected_count), FRIENDS)
    write_goal_terms(world, extras, batch, batch_size, has_power_table)
    if extras is not None:
        add_reported_enemy_terms(world, extras, batch, batch_size, AWARENESS_WEIGHT, has_power_table)
        if len(extras.messages):
            add_reported_enemy_terms(world, extras, batch, batch_size, MESSAGE_WEIGHT, has_power_table)
    normalize_weights(batch, batch_size, ENEMIES)
    if selected_count:
        normalize_weights(batch, batch_size, FRIENDS)
        for i in range(selected_count):
            mover_index = batch.selected_mover_indices[i]
            store_vector(batch.penalties, mover_index * LANE_COUNT, add_neighbor_penalty(batch, mover_index, FRIENDS))
