"""Validation of cases whose settings are individually valid, but together cannot be simulated or won."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from .cases import CaseArrays
from .layout import ALL_AT_FLAG, BLUE
from .settings import FLOAT_TOLERANCE, MAX_AGENTS, GridSettings
from .terrain import Terrain, count_walls


def _raise_if_any(
    invalid_mask: NDArray[np.bool_], setting_path: str, message_template: str, *columns: NDArray[Any]
) -> None:
    """Raise `TurnlinkError` for the first case in `invalid_mask`, formatting the message with its `columns`."""
    if invalid_mask.any():
        message = message_template.format(*(column[invalid_mask][0] for column in columns))
        raise TurnlinkError(f"{setting_path}: {message}")


def _count_open_cells(terrain: Terrain | None, left: Any, right: Any, bottom: Any, top: Any) -> Any:
    """Count the cells that are not walls in each rectangle. `right` and `top` are exclusive."""
    right = np.maximum(left, right)
    top = np.maximum(bottom, top)
    area = (right - left) * (top - bottom)
    if terrain is None:
        return area
    return area - count_walls(terrain.wall_prefix_sums, left, right, bottom, top)


def validate_feasibility(scenario: GridSettings, cases: CaseArrays) -> None:
    """Raise `TurnlinkError` if any of `cases` has invalid agent counts or positions, or too few open cells."""
    episode_records = cases.episode_records
    squad_records = cases.squad_records
    terrain = scenario.terrain
    width = episode_records["map_width"].astype(np.int64)
    height = episode_records["map_height"].astype(np.int64)
    squad_sizes = squad_records["count"].astype(np.int64)
    if terrain and terrain.cell_types.shape != (scenario.map.height, scenario.map.width):
        image_size = " by ".join(map(str, terrain.cell_types.shape[::-1]))
        raise TurnlinkError(
            f"terrain.image: the image has {image_size} pixels, but the map has {width[0]} by {height[0]} cells"
        )
    agent_counts = squad_sizes.sum(axis=1)
    blue_agent_counts = squad_sizes[:, squad_records["team"][0] == BLUE].sum(axis=1)
    _raise_if_any(agent_counts > MAX_AGENTS, "squads", f"{{}} agents exceed the limit of {MAX_AGENTS}", agent_counts)
    _raise_if_any(blue_agent_counts == 0, "squads", "the blue team has 0 agents; expected at least one blue agent")

    def validate_position(setting_path: str, x: Any, y: Any, reject_walls: bool = True) -> None:
        for axis, coordinate, dimension_name, size in (("x", x, "width", width), ("y", y, "height", height)):
            _raise_if_any(
                coordinate >= size,
                f"{setting_path}.{axis}",
                f"{{:g}} is out of bounds; expected a coordinate below map.{dimension_name} ({{}})",
                coordinate,
                size,
            )
        if terrain and reject_walls:
            is_wall = terrain.wall_mask[y.astype(int), x.astype(int)]
            _raise_if_any(is_wall, setting_path, "x = {:g}, y = {:g} is a wall cell; expected an open cell", x, y)

    validate_position("flag", episode_records["flag_x"], episode_records["flag_y"])
    for squad_index, (name, squad) in enumerate(scenario.squads.items()):
        start_x = squad_records["start_x"][:, squad_index]
        start_y = squad_records["start_y"][:, squad_index]
        validate_position(f"squads.{name}.start", start_x, start_y, reject_walls=False)
        for waypoint_index in range(len(squad.waypoints)):
            x, y = cases.waypoints[:, squad_index, waypoint_index, :2].T
            validate_position(f"squads.{name}.waypoints.{waypoint_index}", x, y)
    _validate_start_areas(scenario, squad_records, width[:, None], height[:, None], squad_sizes)
    if (all_at_flag_mask := episode_records["success"] == ALL_AT_FLAG).any():
        _validate_flag_capacity(terrain, episode_records[all_at_flag_mask], blue_agent_counts[all_at_flag_mask])


def _validate_start_areas(
    scenario: GridSettings, squad_records: NDArray[Any], map_widths: Any, map_heights: Any, squad_sizes: Any
) -> None:
    """Check that each start area has enough free cells for its squad, for any placement of the earlier squads."""
    x, y, spread = (squad_records[f"start_{name}"].astype(np.int64) for name in ("x", "y", "spread"))
    bounds = (
        np.maximum(x - spread, 0),
        np.minimum(x + spread + 1, map_widths),
        np.maximum(y - spread, 0),
        np.minimum(y + spread + 1, map_heights),
    )
    for squad_index, name in enumerate(scenario.squads):
        intersection_bounds = (
            min_or_max(bound[:, : squad_index + 1], bound[:, [squad_index]])
            for min_or_max, bound in zip((np.maximum, np.minimum) * 2, bounds, strict=True)
        )
        overlap_counts = _count_open_cells(scenario.terrain, *intersection_bounds)
        # In the worst case, each earlier squad places as many agents as it can in its overlap with this square.
        occupied_counts = np.minimum(overlap_counts[:, :squad_index], squad_sizes[:, :squad_index]).sum(axis=1)
        free_counts = (overlap_counts[:, squad_index] - occupied_counts).clip(0)
        message_template = (
            "{} agents exceed the {} cells guaranteed to be free in the start area; increase start.spread"
        )
        _raise_if_any(
            squad_sizes[:, squad_index] > free_counts,
            f"squads.{name}.count",
            message_template,
            squad_sizes[:, squad_index],
            free_counts,
        )


def _validate_flag_capacity(terrain: Terrain | None, episode_records: NDArray[Any], blue_agent_counts: Any) -> None:
    """Check that the flag's radius contains enough open cells for the survivors that `all_at_flag` requires."""
    required_counts = np.ceil(episode_records["min_survivors"] * blue_agent_counts - FLOAT_TOLERANCE).astype(np.int64)
    x, y, width, height = (
        episode_records[field_name][:, None].astype(np.int64)
        for field_name in ("flag_x", "flag_y", "map_width", "map_height")
    )
    max_radius = int(min(episode_records["flag_radius"].max(), height.max()))
    dy = np.arange(-max_radius, max_radius + 1)
    squared_half_width = episode_records["flag_radius"][:, None] ** 2 + FLOAT_TOLERANCE - dy**2
    half_width = np.where(squared_half_width >= 0, np.sqrt(squared_half_width.clip(0)), -1).astype(np.int64)
    bounds = (
        (x - half_width).clip(0, width),
        (x + half_width + 1).clip(0, width),
        (y + dy).clip(0, height),
        (y + dy + 1).clip(0, height),
    )
    open_cell_counts = _count_open_cells(terrain, *bounds).sum(axis=1)
    _raise_if_any(
        open_cell_counts < required_counts,
        "flag.radius",
        "all_at_flag requires {} agents at the flag, but its radius contains {} open cells",
        required_counts,
        open_cell_counts,
    )
