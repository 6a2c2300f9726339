"""The progress of agents along their squad's waypoints."""

from typing import Any

from ...compiled.jit import compile_inline
from .layout import RADIUS, WAYPOINT, ExtraArrays, WorldArrays, X, Y
from .positions import compute_squared_distance, pack_position, to_squared_radius
from .triggers import activate_trigger


@compile_inline
def set_waypoint(world: WorldArrays, extras: ExtraArrays, agent_index: Any, waypoint_index: int) -> None:
    """Set the agent's goal to the waypoint at `waypoint_index`, or to its squad's goal after the last waypoint."""
    squad_index = world.agents[agent_index].squad
    agent_extra = extras.agent_extras[agent_index]
    agent_extra.waypoint_index = waypoint_index
    agent_extra.goal_position = world.squads[squad_index].goal_position
    agent_extra.squared_arrival_radius = -1
    if waypoint_index < world.squads[squad_index].waypoint_count:
        x = extras.waypoints[squad_index, waypoint_index, X]
        y = extras.waypoints[squad_index, waypoint_index, Y]
        agent_extra.goal_position = pack_position(x, y)
        agent_extra.squared_arrival_radius = to_squared_radius(extras.waypoints[squad_index, waypoint_index, RADIUS])


@compile_inline
def update_waypoint(world: WorldArrays, extras: ExtraArrays, agent_index: Any) -> None:
    """If the agent has reached its waypoint, select the next one and activate the squad's `waypoint` trigger."""
    agent_extra = extras.agent_extras[agent_index]
    squared_distance = compute_squared_distance(world.positions[agent_index], agent_extra.goal_position)
    if squared_distance <= agent_extra.squared_arrival_radius:
        set_waypoint(world, extras, agent_index, agent_extra.waypoint_index + 1)
        activate_trigger(world, extras, agent_index, WAYPOINT)
