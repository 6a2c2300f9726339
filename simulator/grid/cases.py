"""Conversion of a scenario and columns of factor values to the initial arrays of episodes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Columns, Float64Array
from ...common.settings import get_literal_choices, iter_leaf_settings
from .layout import (
    DEFAULT_STATE,
    DELAY,
    EPISODE_DTYPE,
    LINK_COLUMNS,
    RECEIVER_SQUAD,
    SENDER_SQUAD,
    SENSOR_RANGE,
    SQUAD_DTYPE,
    TERRAIN_COLUMNS,
    TRIGGER_STATE_COLUMNS,
    WAYPOINT_COLUMNS,
)
from .settings import CAPABILITIES, DISABLED_THRESHOLD, TRIGGER_EVENTS, GridSettings

_INHERITED_SETTINGS = ("move_rule", "precision", "threshold")
_BASE_MODEL_VALUES = {
    "move_range": 1,
    "shots_per_turn": 1,
    "hits_to_kill": 1,
    "advance": 0,
    "cluster": DISABLED_THRESHOLD,
    "combat": -DISABLED_THRESHOLD,
}


class CaseArrays(NamedTuple):
    """The settings of several cases. Each array is indexed by case, and then like its counterpart in `layout`."""

    episode_records: NDArray[Any]
    squad_records: NDArray[Any]
    trigger_states: Float64Array
    waypoints: Float64Array
    terrain_properties: Float64Array
    links: Float64Array

    @property
    def inbox_length(self) -> int:
        """The maximum number of messages in transit to one agent, or 0 if there are no links."""
        return int(self.links[:, :, DELAY].max(initial=-1)) + 1

    @property
    def is_base_model(self) -> bool:
        """Whether all cases have the base model's capabilities and thresholds, and no awareness map."""
        return not self.episode_records["awareness_turns"].any() and all(
            (self.squad_records[field_name] == base_value).all()
            for field_name, base_value in _BASE_MODEL_VALUES.items()
        )


class CaseBuilder:
    """A vectorized builder of the `CaseArrays` of one scenario."""

    def __init__(self, scenario: GridSettings) -> None:
        self._scenario = scenario
        squads = scenario.squads.values()
        self._squad_names = list(scenario.squads)
        self._terrain_names = list(scenario.terrain.legend if scenario.terrain else ())
        self._link_endpoints = [
            (name, receiver_name) for name, squad in scenario.squads.items() for receiver_name in squad.links
        ]
        self._choices_by_path = {path: get_literal_choices(field) for path, field, _ in iter_leaf_settings(scenario)}
        state_count = 1 + len(TRIGGER_EVENTS) * ("triggers" in scenario.enabled_features)
        self._default_case = CaseArrays(
            np.zeros(1, EPISODE_DTYPE),
            np.zeros((1, len(squads)), SQUAD_DTYPE),
            np.full((1, len(squads), state_count, len(TRIGGER_STATE_COLUMNS)), np.nan),
            np.zeros((1, len(squads), max(len(squad.waypoints) for squad in squads), len(WAYPOINT_COLUMNS))),
            np.zeros((1, len(self._terrain_names), len(TERRAIN_COLUMNS))),
            np.zeros((1, len(self._link_endpoints), len(LINK_COLUMNS))),
        )
        self._default_case.squad_records["message_weight"] = np.nan  # NaN defaults to the case's enemy_weight
        for link, endpoints in zip(self._default_case.links[0], self._link_endpoints, strict=True):
            link[[SENDER_SQUAD, RECEIVER_SQUAD]] = [self._squad_names.index(name) for name in endpoints]
        for path, _, value in iter_leaf_settings(scenario):
            if value is not None and path != "game":
                self._assign_setting(self._default_case, path, np.array([value]))
        self._default_case.squad_records["controlled"] = [squad.is_controlled for squad in squads]
        for trigger_state, event in enumerate(TRIGGER_EVENTS, 1):
            trigger_flags = np.array([bool(getattr(squad.triggers, event)) for squad in squads], np.uint32)
            self._default_case.squad_records["trigger_mask"] |= trigger_flags << trigger_state
        self._default_case.squad_records["waypoint_count"] = [len(squad.waypoints) for squad in squads]

    def build_cases(self, factors: Columns, case_count: int) -> CaseArrays:
        """Build `case_count` cases from the columns in `factors`. The caller must have checked the values' ranges."""
        # NumPy copies structured records field by field, so copying them as bytes is many times faster.
        records = (
            np.repeat(array.view(np.uint8)[None], case_count, 0).view(array.dtype)[:, 0]
            for array in self._default_case[:2]
        )
        cases = CaseArrays(*records, *(array.repeat(case_count, axis=0) for array in self._default_case[2:]))
        for path, values in factors.items():
            self._assign_setting(cases, path, values)
        return cases

    def _assign_setting(self, cases: CaseArrays, path: str, values: NDArray[Any]) -> None:
        """Write `values`, one per case, to the setting at the dotted `path`. A choice is stored as its index."""
        if choices := self._choices_by_path[path]:
            values = (values[:, None] == np.array(choices)).argmax(axis=1)
        match path.split("."):
            case ["squads", squad, "triggers", event, setting]:
                trigger_states = cases.trigger_states[:, self._squad_names.index(squad)]
                trigger_states[:, 1 + TRIGGER_EVENTS.index(event), TRIGGER_STATE_COLUMNS.index(setting)] = values
            case ["squads", squad, "waypoints", waypoint_index, setting]:
                waypoints = cases.waypoints[:, self._squad_names.index(squad)]
                waypoints[:, int(waypoint_index), WAYPOINT_COLUMNS.index(setting)] = values
            case ["squads", squad, "links", receiver_name, setting]:
                cases.links[:, self._link_endpoints.index((squad, receiver_name)), LINK_COLUMNS.index(setting)] = values
            case ["squads", squad, *subkeys]:
                squad_index = self._squad_names.index(squad)
                cases.squad_records["_".join(subkeys)][:, squad_index] = values
                if subkeys[0] in CAPABILITIES:
                    column = SENSOR_RANGE + CAPABILITIES.index(subkeys[0])
                    cases.trigger_states[:, squad_index, DEFAULT_STATE, column] = values
            case ["terrain", "legend", terrain_name, setting] if setting in TERRAIN_COLUMNS:
                terrain_index = self._terrain_names.index(terrain_name)
                cases.terrain_properties[:, terrain_index, TERRAIN_COLUMNS.index(setting)] = values
            case ["terrain", *_]:
                pass  # the image and its colors are the same in every case
            case [setting] if setting in _INHERITED_SETTINGS:
                inherits_mask = [getattr(squad, setting) is None for squad in self._scenario.squads.values()]
                cases.squad_records[setting][:, inherits_mask] = values[:, None]
            case keys:
                cases.episode_records["_".join(keys)] = values
