"""Communication links, over which squads report enemy positions to each other.

The receivers of a message are determined when it is sent. The message is then stored in each receiver's inbox, a ring
buffer with one entry per future turn.
"""

from typing import Any

from ...compiled.jit import Record, compile_inline, to_int64, to_uint64
from ...compiled.random import draw_bits, to_uniform
from ...compiled.simd import find_first_bit
from .cells import get_agent_indices, get_side_offset
from .layout import DELAY, LOSS, RANGE, RECEIVER_SQUAD, SENDER_SQUAD, ExtraArrays, WorldArrays
from .move_batch import MoveBatch
from .positions import BLOCK_SIZE, compute_squared_distance, scan_block, to_squared_radius
from .sensing import find_agent_enemies
from .tiles import resolve_agent_index

SENDER, SENDER_POSITION, ENEMY_POSITION, ENEMY_COUNT = range(4)
"""The rows of `ExtraArrays.broadcasts`, which has a column for each agent of a squad that senses an enemy."""

_LOSS_RNG_OFFSET = 2 << 20  # above the counters of the base model and of the terrain effects
_MAX_SQUARED_DISTANCE = 1 << 24  # more than any squared distance on a map


@compile_inline
def get_inbox_index(world: WorldArrays, agent_index: Any) -> Any:
    """Return the agent's index in `messages` and `inboxes`. Unlike `agent_index`, it is constant during an episode."""
    agent = world.agents[agent_index]
    return to_uint64(get_side_offset(world, world.squads[agent.squad].side & ~1) + agent.id)


@compile_inline
def _find_nearest_neighbor(world: WorldArrays, agent_index: Any, blocks: Any, block_count: int) -> Any:
    """Return the index of the agent in `blocks` that is nearest to `agent_index`. Ties go to the lowest index."""
    nearest_index = to_uint64(0)
    min_squared_distance = _MAX_SQUARED_DISTANCE
    for block_index in range(block_count):
        neighbor_mask = blocks[block_index].mask
        while neighbor_mask:
            neighbor_index = resolve_agent_index(world, blocks[block_index].start_index + find_first_bit(neighbor_mask))
            squared_distance = compute_squared_distance(world.positions[agent_index], world.positions[neighbor_index])
            if squared_distance < min_squared_distance or (
                squared_distance == min_squared_distance and neighbor_index < nearest_index
            ):
                nearest_index = neighbor_index
                min_squared_distance = squared_distance
            neighbor_mask &= neighbor_mask - 1
    return nearest_index


@compile_inline
def _collect_broadcasts(world: WorldArrays, extras: ExtraArrays, squad_index: Any, batch: MoveBatch) -> Any:
    """Write a column of `extras.broadcasts` for each agent of the squad that senses an enemy, and return the count.

    `batch` is scratch space.
    """
    squad = world.squads[squad_index]
    broadcasts = extras.broadcasts
    broadcast_count = 0
    for agent_index in get_agent_indices(world, squad.side):
        if world.agents[agent_index].squad == squad_index:
            squared_radius = squad.squared_sensor_radius
            block_count, enemy_count = find_agent_enemies(world, extras, batch, agent_index, squared_radius)
            if enemy_count:
                enemy_index = _find_nearest_neighbor(world, agent_index, batch.neighbor_blocks, block_count)
                broadcasts[SENDER, broadcast_count] = agent_index
                broadcasts[SENDER_POSITION, broadcast_count] = world.positions[agent_index]
                broadcasts[ENEMY_POSITION, broadcast_count] = world.positions[enemy_index]
                broadcasts[ENEMY_COUNT, broadcast_count] = enemy_count
                broadcast_count += 1
    return broadcast_count


@compile_inline
def _select_broadcast(
    world: WorldArrays,
    broadcasts: Any,
    broadcast_count: int,
    agent_index: Any,
    squared_range: Any,
    min_squared_distance: Any,
) -> Any:
    """Return the index of the broadcast whose enemy is nearest to the agent, or -1 if no broadcast qualifies.

    The sender must be another agent within `squared_range`, and the enemy must be nearer than `min_squared_distance`.
    """
    best_index = -1
    position = world.positions[agent_index]
    for block_start in range(0, broadcast_count, BLOCK_SIZE):
        candidate_mask = scan_block(
            broadcasts[SENDER_POSITION], block_start, broadcast_count - block_start, position, squared_range
        )
        candidate_mask &= scan_block(
            broadcasts[ENEMY_POSITION], block_start, BLOCK_SIZE, position, min_squared_distance - 1
        )
        while candidate_mask:
            broadcast_index = block_start + find_first_bit(candidate_mask)
            squared_distance = compute_squared_distance(position, broadcasts[ENEMY_POSITION, broadcast_index])
            if squared_distance < min_squared_distance and broadcasts[SENDER, broadcast_index] != to_int64(agent_index):
                best_index = broadcast_index
                min_squared_distance = squared_distance
            candidate_mask &= candidate_mask - 1
    return best_index


@compile_inline
def _enqueue_messages(
    world: WorldArrays, extras: ExtraArrays, episode: Record, link: Any, receiver_squad_index: Any, broadcast_count: int
) -> None:
    """Enqueue a message for each agent of squad `receiver_squad_index` that receives a broadcast on `link`."""
    sent_turn = to_int64(episode.turn) + 1
    delivery_turn = sent_turn + to_int64(link[DELAY])
    squared_range = to_squared_radius(link[RANGE])
    broadcasts = extras.broadcasts
    for agent_index in get_agent_indices(world, world.squads[receiver_squad_index].side):
        agent = world.agents[agent_index]
        receiver_key = draw_bits(episode.turn_rng_key, _LOSS_RNG_OFFSET + agent.id)
        random_bits = draw_bits(receiver_key, to_int64(link[SENDER_SQUAD]))
        if agent.squad == receiver_squad_index and to_uniform(random_bits) >= link[LOSS]:
            message = extras.inboxes[get_inbox_index(world, agent_index), delivery_turn % extras.inboxes.shape[1]]
            # A message sent this turn over another link competes by distance. An older one is overwritten.
            min_squared_distance = _MAX_SQUARED_DISTANCE
            if message.delivery_turn == delivery_turn and message.sent_turn == sent_turn:
                min_squared_distance = compute_squared_distance(world.positions[agent_index], message.position)
            broadcast_index = _select_broadcast(
                world, broadcasts, broadcast_count, agent_index, squared_range, min_squared_distance
            )
            if broadcast_index >= 0:
                message.position = broadcasts[ENEMY_POSITION, broadcast_index]
                message.enemy_count = broadcasts[ENEMY_COUNT, broadcast_index]
                message.sent_turn = sent_turn
                message.delivery_turn = delivery_turn


@compile_inline
def send_messages(world: WorldArrays, extras: ExtraArrays, slot_index: Any, batch: MoveBatch) -> None:
    """Send messages over all links of episode slot `slot_index`, after movement. `batch` is scratch space.

    Links are grouped by sender, so each squad's broadcasts are collected once.
    """
    squad_offset = to_int64(slot_index) * to_int64(world.squad_count)
    sender_squad = -1
    broadcast_count = 0
    for link_index in range(extras.links.shape[1]):
        link = extras.links[slot_index, link_index]
        if to_int64(link[SENDER_SQUAD]) != sender_squad:
            sender_squad = to_int64(link[SENDER_SQUAD])
            broadcast_count = _collect_broadcasts(world, extras, squad_offset + sender_squad, batch)
        if broadcast_count:
            receiver_squad_index = squad_offset + to_int64(link[RECEIVER_SQUAD])
            _enqueue_messages(world, extras, world.episodes[slot_index], link, receiver_squad_index, broadcast_count)


@compile_inline
def receive_messages(world: WorldArrays, extras: ExtraArrays, side_index: Any) -> None:
    """Deliver this turn's messages to side `side_index`, and update the freshness of its retained messages.

    A delivered message is discarded if the agent retains an unexpired message that was sent later.
    """
    turn = to_int64(world.episodes[side_index >> 1].turn)
    entry_index = turn % extras.inboxes.shape[1]
    for agent_index in get_agent_indices(world, side_index):
        inbox_index = get_inbox_index(world, agent_index)
        retention_turns = to_int64(world.squads[world.agents[agent_index].squad].message_turns)
        current_message = extras.messages[inbox_index]
        message = extras.inboxes[inbox_index, entry_index]
        if message.delivery_turn == turn and (
            message.sent_turn >= current_message.sent_turn or current_message.delivery_turn + retention_turns <= turn
        ):
            extras.messages[inbox_index] = message
        message.delivery_turn = 0
        elapsed_turns = turn - current_message.delivery_turn
        current_message.freshness = max(1 - elapsed_turns / retention_turns, 0) if current_message.delivery_turn else 0


@compile_inline
def clear_messages(world: WorldArrays, extras: ExtraArrays, agent_index: Any) -> None:
    """Clear the retained message and the inbox of the agent at `agent_index`."""
    inbox_index = get_inbox_index(world, agent_index)
    current_message = extras.messages[inbox_index]
    current_message.freshness = current_message.sent_turn = current_message.delivery_turn = 0
    for entry_index in range(extras.inboxes.shape[1]):
        extras.inboxes[inbox_index, entry_index].delivery_turn = 0
