"""The data of the viewer's map: groups of agents, positions, the flag, waypoints and terrain."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....bridge.protocol.description import Description
from ....learner.trajectories.squads import get_agent_squad_indices
from ....simulator.evasion.settings import SENSORS
from ....simulator.evasion.trajectories import reconstruct_trajectories
from ....simulator.grid.scenario import GridScenario
from .episode_replay import EpisodeReplay
from .rounding import round_for_json

_AGENT_COLUMNS = ("x", "y", "goal_x", "goal_y", "sensor_range", "fire_range")
_WORLD_COLUMNS = ("width", "height", "flag_x", "flag_y")
# A color number N refers to the palette's `series-N`. Team 0 has cool colors, and the other teams share warm ones.
_FIRST_TEAM_COLORS = (1, 8, 6, 3, 9)
_OTHER_TEAM_COLORS = (5, 2, 10, 4, 7)
_DEFAULT_COLORS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10)
_MAX_GROUPS = 64
_MAX_TERRAIN_SIDE_PIXELS = 512


def has_positions(description: Description) -> bool:
    return {"x", "y"} <= description.columns.keys()


class Scene:
    """A serializer of the groups and the map of one case.

    Args:
        description: The simulator's description.
        settings: The settings of a built-in scenario with the case's factors applied, or {} for another simulator.

    Attributes:
        agent_columns: The columns that the map needs for each row. It is empty if the agents have no positions.
    """

    def __init__(self, description: Description, settings: Mapping[str, Any]) -> None:
        self._description = description
        self._settings = settings
        self._game = settings.get("game", "grid") if settings else None
        self.agent_columns = [
            name for name in _AGENT_COLUMNS if name in description.columns and has_positions(description)
        ]

    def add_scene_data(
        self, replay_data: dict[str, Any], trace_names: Sequence[str], full_replay: EpisodeReplay, replay: EpisodeReplay
    ) -> dict[str, Any]:
        """Return `replay_data` with the keys `groups`, `groupIndices` and, if the agents have positions, `map`.

        `replay_data` is the serialized form of `replay`, which is `full_replay` after downsampling, and
        `trace_names` are the names of its `traceValues`.
        """
        if self._game == "evasion" and replay.frame_count:
            return _add_evasion_scene(replay_data, trace_names, full_replay, replay)
        groups, group_indices = self._group_agents(replay)
        scene_data: dict[str, Any] = {"groups": groups, "groupIndices": group_indices.tolist()}
        if self.agent_columns:
            scene_data["map"] = self._serialize_map(replay)
        return replay_data | scene_data

    def _serialize_map(self, replay: EpisodeReplay) -> dict[str, Any]:
        """Serialize the world columns by frame and the agent columns by row."""
        first_rows = replay.frame_offsets[:-1].clip(max=replay.row_count - 1)
        world_columns = {}
        for name in _WORLD_COLUMNS:
            if replay.has_column(name) and replay.row_count:
                column = replay.get_column(name)
                # The flag may move, but a `width` or `height` that varies is not the size of the world.
                if name.startswith("flag") or (np.isfinite(column).all() and np.ptp(column) == 0):
                    world_columns[name] = round_for_json(column[first_rows])
        removal_label = "killed" if self._game else "gone"
        return {
            "worldColumns": world_columns,
            "flagRadius": self._settings.get("flag", {}).get("radius", 0),
            "isGrid": self._game == "grid",
            "periods": [self._description.periods.get(axis) for axis in "xy"],
            # Without ids, the viewer cannot determine which agent was removed.
            "removalLabel": removal_label if replay.has_column("id") else "",
            **{name: round_for_json(replay.get_column(name)) for name in self.agent_columns},
        }

    def _group_agents(self, replay: EpisodeReplay) -> tuple[list[dict[str, Any]], NDArray[Any]]:
        """Group the rows by team and category, and return the serialized groups and the group index of each row."""
        has_teams = replay.has_column("team")
        team_ids = replay.get_column("team") if has_teams else np.zeros(replay.row_count)
        category_names, category_ids = self._categorize_agents(replay)
        group_keys, group_indices = np.unique(np.stack([team_ids, category_ids]), axis=1, return_inverse=True)
        if group_keys.shape[1] > _MAX_GROUPS:
            return [_serialize_group("agents", _DEFAULT_COLORS[0])], np.zeros(replay.row_count, int)
        squads = self._settings.get("squads", {})
        groups = []
        for group_index, (team_id, category_id) in enumerate(group_keys.T):
            category_name = _get_category_name(category_names, category_id)
            squad = squads[category_name] if squads else {}
            is_other_team = bool(team_id != 0)
            name = category_name or "unknown"
            colors: Sequence[int] = _DEFAULT_COLORS
            if has_teams:
                team_name = squad["team"] if squads else self._get_team_name(team_id)
                name = f"{category_name} ({team_name})" if category_name else team_name
                colors = _OTHER_TEAM_COLORS if is_other_team else _FIRST_TEAM_COLORS
            # Each group takes the next color after the earlier groups that use the same `colors`.
            color_index = int(np.count_nonzero((group_keys[0, :group_index] != 0) == is_other_team)) % len(colors)
            groups.append(_serialize_group(name, colors[color_index], is_other_team, squad.get("waypoints", ())))
        return groups, group_indices.ravel()

    def _categorize_agents(self, replay: EpisodeReplay) -> tuple[list[str], NDArray[Any]]:
        """Return the category names, and the category id of each row, which is -1 if it is unknown.

        The category is the agent's squad, or else its first categorical column or, if there are no teams either,
        whether it is controlled.
        """
        description = self._description
        if replay.has_column("squad") or description.squads:
            squad_names = self._settings.get("squads") or description.categories.get("squad") or description.squad_names
            return list(squad_names), get_agent_squad_indices(description, replay.states)
        for column_name, category_names in description.categories.items():
            if column_name in description.agents and column_name != "team":
                one_hot_columns = [replay.get_column(name) for name in description.expand_column(column_name)]
                is_missing = np.isnan(one_hot_columns[0])
                return list(category_names), np.where(is_missing, -1, np.argmax(one_hot_columns, axis=0))
        if replay.has_column("team"):
            return [], np.full(replay.row_count, -1)
        return ["agents"] if replay.controlled_mask.all() else ["controlled", "others"], ~replay.controlled_mask

    def _get_team_name(self, team_id: float) -> str:
        team_names = self._description.categories.get("team")
        return team_names[int(team_id)] if team_names else f"team {team_id:g}"


def _get_category_name(category_names: Sequence[str], category_id: float) -> str:
    if category_id in range(len(category_names)):
        return category_names[int(category_id)]
    return "" if category_id < 0 else f"squad {category_id:g}"


def _serialize_group(
    name: str, color_number: int, is_square: bool = False, waypoints: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    return {
        "name": name,
        "colorNumber": color_number,
        "isSquare": is_square,
        "waypoints": [{key: waypoint[key] for key in ("x", "y", "radius")} for waypoint in waypoints],
    }


def _add_evasion_scene(
    replay_data: dict[str, Any], trace_names: Sequence[str], full_replay: EpisodeReplay, replay: EpisodeReplay
) -> dict[str, Any]:
    """Return `replay_data` with a map of the evasion game, whose positions are reconstructed from `full_replay`.

    The game records rows only for the plane (agent 0), so a row for the rocket (agent 1) is inserted after each.
    """
    recording = full_replay.recording
    outputs = dict(zip(recording.signature.outputs, full_replay.outputs.astype(np.float64), strict=True))
    turn_values, speed_values = (
        outputs.get(name, np.full(full_replay.frame_count, recording.description.parameters[name].default))[:-1]
        for name in ("turn", "speed")
    )
    has_escaped = bool(recording.outcomes["success"][full_replay.episode_index])
    is_caught = not has_escaped and full_replay.has_final_state
    trajectories, sensors = reconstruct_trajectories(
        {name: full_replay.get_column(name) for name in SENSORS}, turn_values, speed_values, is_caught
    )
    trace_values = [
        round_for_json(sensors[name][replay.frame_turns]) if name in sensors else values
        for name, values in zip(trace_names, replay_data["traceValues"], strict=True)
    ]
    positions = trajectories[replay.frame_turns].reshape(-1, 2)
    frame_count = replay.frame_count
    return replay_data | {
        "frameOffsets": list(range(0, 2 * frame_count + 1, 2)),
        "agentIds": [0, 1] * frame_count,
        "groupIndices": [0, 1] * frame_count,
        "controlledMask": [1, 0] * frame_count,
        "traceValues": list(map(_insert_rocket_rows, trace_values)),
        "decisionTurns": _insert_rocket_rows(replay_data["decisionTurns"]),
        "resultLabel": "escaped" if has_escaped else "caught",
        "groups": [
            _serialize_group("plane", _FIRST_TEAM_COLORS[0]) | {"isSingleAgent": True},
            _serialize_group("rocket", _OTHER_TEAM_COLORS[0], is_square=True) | {"isSingleAgent": True},
        ],
        "map": {
            "worldColumns": {},
            "periods": [None, None],
            "removalLabel": "caught",
            "showsAllTrails": True,
            "agentIdsRemovedAtEnd": [0] if is_caught else [],
            "x": round_for_json(positions[:, 0]),
            "y": round_for_json(positions[:, 1]),
        },
    }


def _insert_rocket_rows(plane_values: Sequence[float | None]) -> list[float | None]:
    return [value for plane_value in plane_values for value in (plane_value, None)]


def encode_terrain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Encode the terrain in a grid scenario's `settings` as a PNG data URL, with a legend of [name, color] pairs."""
    from PIL import Image

    terrain = GridScenario.model_validate(settings).terrain
    assert terrain
    image = Image.fromarray(terrain.cell_types[::-1])  # The map's y axis points up, and the image's points down.
    image.putpalette(b"".join(bytes.fromhex(terrain_type.colour[1:]) for terrain_type in terrain.legend.values()))
    image.thumbnail((_MAX_TERRAIN_SIDE_PIXELS, _MAX_TERRAIN_SIDE_PIXELS), Image.Resampling.NEAREST)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {
        "dataUrl": "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode(),
        "legend": [[name, terrain_type.colour] for name, terrain_type in terrain.legend.items()],
    }
