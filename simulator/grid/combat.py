"""The firing phase of a turn, and the removal of killed agents."""

from typing import Any

from ...compiled.jit import compile_inline, to_uint64
from ...compiled.random import RandomBits, draw_bits, sample_bernoulli, to_bounded_int, to_uniform
from ...compiled.simd import count_bits, find_first_bit
from .cells import (
    copy_position,
    get_agent_indices,
    get_cell_index,
    get_side_offset,
    get_squad_indices,
    toggle_occupancy,
)
from .layout import COVER, INJURED, SHOT_AT, ExtraArrays, WorldArrays
from .move_batch import MoveBatch
from .positions import unpack_x, unpack_y
from .sensing import find_agent_enemies
from .terrain_effects import get_terrain_property
from .tiles import resolve_agent_index
from .triggers import activate_trigger, has_trigger


@compile_inline
def select_target(world: WorldArrays, neighbor_blocks: Any, target_rank: int) -> Any:
    """Return the index of the agent with zero-based rank `target_rank` in the masks of `neighbor_blocks`."""
    block_index = 0
    while target_rank >= count_bits(neighbor_blocks[block_index].mask):
        target_rank -= count_bits(neighbor_blocks[block_index].mask)
        block_index += 1
    neighbor_mask = neighbor_blocks[block_index].mask
    for _ in range(target_rank):
        neighbor_mask &= neighbor_mask - 1
    return resolve_agent_index(world, neighbor_blocks[block_index].start_index + find_first_bit(neighbor_mask))


@compile_inline
def resolve_shot(world: WorldArrays, extras: ExtraArrays | None, target_index: Any, hit_sample: Any) -> bool:
    """Apply one shot to the agent at `target_index`, and return whether the agent is killed.

    The shot hits if `hit_sample < 1 - cover`. Without `extras` it always kills, so the caller must pass only hits.
    """
    if extras is not None:
        agent_extra = extras.agent_extras[target_index]
        activate_trigger(world, extras, target_index, SHOT_AT)
        slot_index = world.squads[world.agents[target_index].squad].side >> 1
        if hit_sample >= 1 - get_terrain_property(extras, slot_index, world.positions[target_index], COVER):
            return False
        activate_trigger(world, extras, target_index, INJURED)
        if agent_extra.health > 1:
            agent_extra.health -= 1
            return False
    world.agents[target_index].is_killed = 1
    return True


@compile_inline
def _has_shot_at_trigger(world: WorldArrays, side_index: Any) -> bool:
    """Return whether any squad of side `side_index` has a `shot_at` trigger."""
    any_trigger = False
    for squad_index in get_squad_indices(world, side_index >> 1):
        any_trigger |= world.squads[squad_index].side == side_index and has_trigger(world.squads[squad_index], SHOT_AT)
    return any_trigger


@compile_inline
def fire_shots(
    world: WorldArrays, extras: ExtraArrays | None, side_index: Any, rng_key: RandomBits, batch: MoveBatch
) -> bool:
    """Fire the shots of all agents of side `side_index`, and return whether any enemy was killed.

    A miss affects only `shot_at` triggers, so if the enemy has none, only shots that may hit search for a target.
    `batch` is scratch space.
    """
    any_killed = False
    enemy_has_trigger = extras is not None and _has_shot_at_trigger(world, side_index ^ 1)
    for agent_index in get_agent_indices(world, side_index):
        agent = world.agents[agent_index]
        if not (
            agent.may_hit or enemy_has_trigger or (extras is not None and world.squads[agent.squad].shots_per_turn > 1)
        ):
            continue
        squad = world.squads[agent.squad]
        # The same draw as for the agent's move, which used only the high 32 bits.
        random_bits = draw_bits(rng_key, 2 * agent.id)
        target_count = -1  # until the first search for targets
        for _ in range(1 if extras is None else int(squad.shots_per_turn)):
            uniform_sample = to_uniform(random_bits)
            may_hit = sample_bernoulli(random_bits, squad.hit_threshold)
            random_bits = draw_bits(random_bits, 0)
            if may_hit or enemy_has_trigger:
                if target_count < 0:
                    target_count = find_agent_enemies(world, extras, batch, agent_index, squad.squared_fire_radius)[1]
                if target_count:
                    target_rank = to_bounded_int(random_bits, target_count)
                    target_index = select_target(world, batch.neighbor_blocks, target_rank)
                    any_killed |= resolve_shot(world, extras, target_index, uniform_sample / squad.kill_probability)
    return any_killed


@compile_inline
def remove_dead_agents(world: WorldArrays, extras: ExtraArrays | None, side_index: Any) -> None:
    """Remove the killed agents of side `side_index`, and compact the survivors in order."""
    write_index = get_side_offset(world, side_index)
    for agent_index in get_agent_indices(world, side_index):
        if world.agents[agent_index].is_killed:
            squad = world.squads[world.agents[agent_index].squad]
            squad.alive_count -= 1
            position = world.positions[agent_index]
            toggle_occupancy(world, get_cell_index(squad, unpack_x(position), unpack_y(position)))
        else:
            world.agents[to_uint64(write_index)] = world.agents[agent_index]
            copy_position(world, agent_index, to_uint64(write_index))
            if extras is not None:  # the base model reads no extra field that differs between agents
                extras.agent_extras[to_uint64(write_index)] = extras.agent_extras[agent_index]
            write_index += 1
    world.sides[side_index].alive_count = write_index - get_side_offset(world, side_index)
