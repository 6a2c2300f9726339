"""Sampling and applying the moves of a batch. During sampling, each SIMD lane holds one mover."""

import math
from typing import Any

import numpy as np

from ...compiled.jit import compile_inline, to_int64
from ...compiled.random import draw_bits, sample_bernoulli, to_uniform_float32
from ...compiled.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    compute_exp2,
    compute_maximum,
    compute_minimum,
    load_vector,
    select_lanes,
    store_vector,
    transpose_matrix,
)
from .cells import MOVE_X, MOVE_Y, STAY, copy_position, get_cell_index, get_free_move_mask, toggle_occupancy
from .layout import ACCEPTANCE, MANA, ExtraArrays, WorldArrays
from .move_batch import (
    ENEMIES,
    FRIENDS,
    GOAL_WEIGHTS,
    MOVE_RULES,
    NEIGHBOR_WEIGHTS,
    SELECTED_MOVES,
    TAUS,
    TIE_MARGINS,
    UNIFORM_SAMPLES,
    MoveBatch,
)
from .penalties import add_neighbor_penalty, compute_penalties
from .penalty_terms import KEY_ROW_STRIDE
from .positions import unpack_x, unpack_y
from .waypoints import update_waypoint

STEP_X, STEP_Y = MOVE_X.astype(np.int64), MOVE_Y.astype(np.int64)
STEP_KEY = (STEP_Y * KEY_ROW_STRIDE + STEP_X) * LANE_COUNT
STEP_POSITION = STEP_Y * 2**16 + STEP_X

# [free move mask, move]: 0 for a free move, and infinity for a blocked one.
_BLOCKED_MOVE_PENALTIES = np.where(np.arange(256)[:, None] >> np.arange(LANE_COUNT) & 1, 0, np.inf).astype(np.float32)
_LOG2_E = math.log2(math.e)
_MIN_TEMPERATURE = 1e-20
_GREEDY_TEMPERATURE = np.float32(1e-5)
_STEP_RNG_OFFSET = 2**32  # the counters of a turn's extra steps descend from here, to avoid the agent's other draws
_RELATIVE_TOLERANCE = np.float32(1e-6)


@compile_inline
def prepare_move_selection(world: WorldArrays, extras: ExtraArrays | None, batch: MoveBatch, batch_size: int) -> None:
    """Compute each mover's penalties, with infinity for blocked moves, and store its tie margin and uniform sample."""
    compute_penalties(world, extras, batch, batch_size)
    for mover_index in range(batch_size):
        mover = batch.movers[mover_index]
        mover_values = batch.mover_values
        agent = world.agents[mover.agent_index]
        squad = world.squads[mover.squad]
        mover.cell_index = cell_index = get_cell_index(squad, unpack_x(mover.position), unpack_y(mover.position))
        free_mask = get_free_move_mask(world, squad, cell_index)
        random_bits = draw_bits(squad.turn_rng_key, 2 * agent.id)
        agent.may_hit = sample_bernoulli(random_bits, squad.hit_threshold)
        if extras is not None:
            remaining_steps = extras.agent_extras[mover.agent_index].remaining_steps
            free_mask = free_mask if remaining_steps else 0
            random_bits = (
                random_bits
                if remaining_steps < 2
                else draw_bits(random_bits, _STEP_RNG_OFFSET - to_int64(remaining_steps))
            )
        penalties = add_neighbor_penalty(batch, mover_index, ENEMIES)
        penalties += load_vector(_BLOCKED_MOVE_PENALTIES, free_mask * LANE_COUNT)
        store_vector(batch.penalties, mover_index * LANE_COUNT, penalties)
        mover_values[TIE_MARGINS + mover_index] = squad.tie_margin
        mover_values[UNIFORM_SAMPLES + mover_index] = to_uniform_float32(random_bits)


@compile_inline
def compute_boltzmann_weight(
    excess_penalty: SimdVector, tie_margin: SimdVector, exponent_scale: SimdVector
) -> SimdVector:
    """Compute `2 ** (excess_penalty * exponent_scale)`, at least 2**-100. An excess up to `tie_margin` is set to 0."""
    return compute_exp2(
        compute_maximum(select_lanes(excess_penalty > tie_margin, excess_penalty, 0) * exponent_scale, -100)
    )


@compile_inline
def compute_rounding_tolerance(batch: MoveBatch, mover_offset: int) -> SimdVector:
    """Bound the rounding error between mathematically equal penalties, for the eight movers from `mover_offset`."""
    enemy_weight = load_vector(batch.mover_values, NEIGHBOR_WEIGHTS + ENEMIES + mover_offset)
    friend_weight = load_vector(batch.mover_values, NEIGHBOR_WEIGHTS + FRIENDS + mover_offset)
    goal_weight = load_vector(batch.mover_values, GOAL_WEIGHTS + mover_offset)
    return _RELATIVE_TOLERANCE * (abs(enemy_weight) + abs(friend_weight) + abs(goal_weight))


@compile_inline
def accumulate_weights(batch: MoveBatch, mover_offset: int) -> SimdVector:
    """Replace the penalties of the eight movers from `mover_offset` with cumulative move weights.

    Under every move rule, a move's weight is `exp(-excess / tau)`. The excess is the move's penalty minus a baseline,
    and counts as 0 up to the tie margin. It is therefore never negative, and the exponential cannot overflow.

    Returns:
        Each mover's total weight, including the weight of staying.
    """
    penalty_offset = mover_offset * LANE_COUNT
    baseline_penalty = broadcast_scalar(0)
    cumulative_weight = broadcast_scalar(0)
    transpose_matrix(batch.penalties, penalty_offset)
    for move in range(STAY):
        baseline_penalty = compute_minimum(
            baseline_penalty, load_vector(batch.penalties, penalty_offset + move * LANE_COUNT)
        )
    move_rule = load_vector(batch.mover_values, MOVE_RULES + mover_offset)
    baseline_penalty = select_lanes(move_rule == ACCEPTANCE, 0, baseline_penalty)
    tau = select_lanes(move_rule == MANA, 0, load_vector(batch.mover_values, TAUS + mover_offset))
    rounding_tolerance = select_lanes(tau < _GREEDY_TEMPERATURE, compute_rounding_tolerance(batch, mover_offset), 0)
    margin = load_vector(batch.mover_values, TIE_MARGINS + mover_offset) + rounding_tolerance
    exponent_scale = -_LOG2_E / compute_maximum(tau, _MIN_TEMPERATURE)
    for move in range(STAY):
        excess_penalty = load_vector(batch.penalties, penalty_offset + move * LANE_COUNT) - baseline_penalty
        cumulative_weight += compute_boltzmann_weight(excess_penalty, margin, exponent_scale)
        store_vector(batch.penalties, penalty_offset + move * LANE_COUNT, cumulative_weight)
    return cumulative_weight + compute_boltzmann_weight(-baseline_penalty, margin, exponent_scale)


@compile_inline
def sample_moves(batch: MoveBatch, batch_size: int) -> None:
    """Sample each mover's move by inverse transform sampling, and store it in the `SELECTED_MOVES` row.

    A blocked move has weight 2**-100 in a total of at least 1, so it is never sampled.
    """
    for mover_offset in range(0, batch_size, LANE_COUNT):
        sampled_weight = accumulate_weights(batch, mover_offset) * load_vector(
            batch.mover_values, UNIFORM_SAMPLES + mover_offset
        )
        move_indices = broadcast_scalar(0)
        for move in range(STAY):
            move_indices += select_lanes(
                load_vector(batch.penalties, (mover_offset + move) * LANE_COUNT) <= sampled_weight, 1, 0
            )
        store_vector(batch.mover_values, SELECTED_MOVES + mover_offset, move_indices)


@compile_inline
def move_batch_one_step(world: WorldArrays, extras: ExtraArrays | None, batch: MoveBatch, batch_size: int) -> Any:
    """Move each mover by one step. Keep in `batch` the movers that have steps remaining, and return their count."""
    prepare_move_selection(world, extras, batch, batch_size)
    sample_moves(batch, batch_size)
    for mover_index in range(batch_size):
        mover = batch.movers[mover_index]
        move_index = np.uint32(batch.mover_values[SELECTED_MOVES + mover_index])
        agent_index = mover.agent_index
        cell_offset = STEP_Y[move_index] * to_int64(world.squads[mover.squad].row_stride) + STEP_X[move_index]
        world.positions[agent_index] += STEP_POSITION[move_index]
        world.table_keys[agent_index] += STEP_KEY[move_index]
        mover.target_cell_index = to_int64(mover.cell_index) + cell_offset
        if len(world.tile_permutation):
            mover.sorted_index = (
                world.tile_permutation[agent_index] if world.sides[mover.side].is_tiled else agent_index
            )
    remaining_count = 0
    # A separate loop, because the CPU would otherwise stall on the addresses of these stores.
    for mover_index in range(batch_size):
        mover = batch.movers[mover_index]
        agent_index = batch.movers[mover_index].agent_index
        toggle_occupancy(world, to_int64(mover.cell_index))
        toggle_occupancy(world, to_int64(mover.target_cell_index))
        if len(world.tile_permutation):
            copy_position(world, agent_index, mover.sorted_index)
        if extras is not None:
            update_waypoint(world, extras, agent_index)
            agent_extra = extras.agent_extras[agent_index]
            batch.movers[remaining_count].agent_index = agent_index
            batch.movers[remaining_count].window_index = mover.window_index
            remaining_count += agent_extra.remaining_steps > 1
            agent_extra.remaining_steps -= agent_extra.remaining_steps > 0
    return remaining_count
