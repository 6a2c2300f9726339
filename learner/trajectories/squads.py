"""Squad membership of agents, and tracking and validation of the squads that a policy controls."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import BoolArray, FloatArray, State
from ..policies import Signature

# The bits of an episode's control flags. Only the first `_TRACKED_EPISODE_COUNT` episodes of a schedule use the bits
# above `CONTROLLED_FLAG`.
CONTROLLED_FLAG = 1  # some agent was controlled
_UNCONTROLLED_FLAG = 2  # some agent was not controlled
_UNENCODABLE_SQUAD_FLAG = 4  # a controlled squad has no bit for its index
_FIRST_SQUAD_BIT = 3  # bit `_FIRST_SQUAD_BIT + i` is set if squad i was controlled
_SQUAD_BIT_COUNT = 60
# A training run has many schedules, so this covers dozens of episodes at little cost.
_TRACKED_EPISODE_COUNT = 4


def has_squads(description: Description) -> bool:
    return "squad" in description.columns or bool(description.squads)


def get_agent_squad_indices(description: Description, state: State) -> FloatArray:
    """Return each agent's `squad` column or, without that column, the index of its squad in the episode."""
    if "squad" in description.columns:
        return state.get_column(description, "squad")
    squad_offsets = state.squad_count.cumsum() - state.squad_count
    squad_indices = np.arange(len(state.agent_count)) - squad_offsets.repeat(state.squad_count)
    return np.asarray(squad_indices, np.float32).repeat(state.agent_count)


def replace_controlled_mask(description: Description, state: State, controlled_mask: BoolArray) -> State:
    """Return `state` with the per-agent `controlled_mask`, which must be uniform within each squad."""
    table_index, column_index = description.columns["controlled"]
    if table_index == 1:  # `controlled` is a squad column, so take the value of each squad's first agent
        controlled_mask = np.append(controlled_mask, False)[np.cumsum(state.agent_count) - state.agent_count]
    columns = (state.squads if table_index == 1 else state.agents).copy()
    columns[column_index] = controlled_mask
    return state._replace(squads=columns) if table_index == 1 else state._replace(agents=columns)


def update_control_flags(control_flags: NDArray[np.int64], description: Description, state: State) -> None:
    """Set the bits in `control_flags` for the squads that are controlled in the tracked episodes of `state`."""
    if state.episode.min() >= _TRACKED_EPISODE_COUNT:
        return
    state = state.filter_episodes(state.episode < _TRACKED_EPISODE_COUNT)
    squads = get_agent_squad_indices(description, state)
    is_encodable = (squads >= 0) & (squads < _SQUAD_BIT_COUNT) & (squads % 1 == 0)
    squad_bits = np.where(
        is_encodable,
        1 << (np.where(is_encodable, squads, 0).astype(np.int64) + _FIRST_SQUAD_BIT),
        _UNENCODABLE_SQUAD_FLAG,
    )
    np.bitwise_or.at(
        control_flags,
        state.broadcast_to_agents(state.episode),
        np.where(state.get_controlled_mask(description), squad_bits | CONTROLLED_FLAG, _UNCONTROLLED_FLAG),
    )


def decode_controlled_squads(control_flags: Collection[int]) -> tuple[int, ...] | None:
    """Return the indices of the controlled squads, given the `control_flags` of some episodes.

    Return None if they are unknown or differ between episodes, or if there are several and every agent was controlled.
    """
    squad_bitmasks = {flags >> _FIRST_SQUAD_BIT for flags in control_flags} - {0}
    if len(squad_bitmasks) != 1 or any(flags & _UNENCODABLE_SQUAD_FLAG for flags in control_flags):
        return None
    (squad_bitmask,) = squad_bitmasks
    squads = tuple(squad_index for squad_index in range(_SQUAD_BIT_COUNT) if squad_bitmask >> squad_index & 1)
    return squads if len(squads) == 1 or any(flags & _UNCONTROLLED_FLAG for flags in control_flags) else None


def compute_trained_agent_mask(signature: Signature, description: Description, state: State) -> BoolArray | None:
    """Return a mask of the agents that the policy was trained for, or None if `signature` does not determine them.

    In a scenario that lacks the policy's squads, these are the agents of `signature.team`.
    """
    squads = signature.squads or ()
    squad_names = description.squad_names
    squad_indices = [squad_names.index(squad) if squad in squad_names else squad for squad in squads]
    trained_mask = None
    if squads and has_squads(description) and not any(isinstance(squad, str) for squad in squad_indices):
        trained_mask = np.isin(get_agent_squad_indices(description, state), squad_indices)
    if squad_names and signature.team is not None and "team" in description.columns:
        team_mask = state.get_column(description, "team") == signature.team
        trained_mask = team_mask if trained_mask is None else trained_mask & team_mask
    return trained_mask


def validate_controlled_squads(signature: Signature, description: Description, state: State) -> None:
    """Raise TurnlinkError if `state` has a controlled agent that the policy was not trained for."""
    trained_mask = compute_trained_agent_mask(signature, description, state)
    if trained_mask is not None and (unexpected_mask := state.get_controlled_mask(description) & ~trained_mask).any():
        squad_index = get_agent_squad_indices(description, state)[unexpected_mask.argmax()]
        squad_name = description.squad_names[int(squad_index)] if description.squad_names else f"{squad_index:g}"
        raise TurnlinkError(
            f"the policy was trained for the squads {', '.join(map(str, signature.squads or ()))}, but "
            f"{description.name} marks the squad {squad_name} as controlled. Mark only the trained squads as "
            "controlled, or remove `squads` and `team` from the policy file to use it for other squads"
        )
