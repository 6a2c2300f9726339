"""Loading and validation of scenarios for the built-in simulators."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from ..bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ..bridge.protocol.description import Description
from ..bridge.protocol.step_data import Columns, Simulator
from ..common.settings import Settings, apply_override, find_settings_file, read_settings, validate_settings
from ..common.usage_hints import explain_misuse
from .evasion.scenario import EvasionScenario
from .grid.scenario import GridScenario
from .mixture import MultiScenarioSimulator, merge_descriptions, split_factors_by_scenario

BUILT_IN_DIRECTORY = Path(__file__).parent / "built_in"
SCENARIO_TYPES: dict[str, type[Settings]] = {"grid": GridScenario, "evasion": EvasionScenario}


class Scenario(Protocol):
    """The validated settings of a built-in simulator."""

    def build_description(self) -> Description: ...

    def validate_cases(self, factors: Columns, case_count: int) -> None:
        """Raise `TurnlinkError` if any of the `case_count` rows of `factors` is infeasible."""

    def create_simulator(self, capacity: int | None = None) -> Simulator: ...

    def model_dump(self, *, mode: str, exclude_none: bool) -> dict[str, Any]: ...


def load_scenario(name: str | Path, overrides: Mapping[str, Any] = {}, base_directory: Path = Path()) -> Scenario:
    """Load a scenario from a YAML file, or a built-in scenario by name.

    Args:
        name: The path of the file, or the name of a built-in scenario.
        overrides: Values that replace settings, keyed by dotted path.
        base_directory: The directory against which a relative `name` is resolved.

    Raises:
        TurnlinkError: If the scenario does not exist or is invalid.
    """
    with explain_misuse("scenario", name):
        path = find_settings_file(name, BUILT_IN_DIRECTORY, "scenario", base_directory)
        settings = read_settings(path)
    if any(str(key).lower() in ("scenario", "simulator") for key in settings):
        raise TurnlinkError(f"{path} is a study file; expected a scenario file")
    if path.parent == BUILT_IN_DIRECTORY:
        # Paths in `overrides` are relative to the user's directory, not to the package.
        return make_scenario(apply_overrides(_resolve_built_in_image(settings), overrides), str(name), base_directory)
    return make_scenario(apply_overrides(settings, overrides), str(path), path.parent)


def _resolve_built_in_image(settings: dict[Any, Any]) -> dict[Any, Any]:
    """Return `settings` with `terrain.image` resolved against the directory of the built-in scenarios."""
    if "terrain" not in settings:
        return settings
    return dict(apply_override(settings, "terrain.image", str(BUILT_IN_DIRECTORY / settings["terrain"]["image"])))


def apply_overrides(settings: Mapping[Any, Any], overrides: Mapping[str, Any]) -> Mapping[Any, Any]:
    """Return `settings` with the values in `overrides`, which is keyed by dotted path."""
    for setting_path, value in overrides.items():
        _validate_squad_name(settings, setting_path)
        settings = apply_override(settings, setting_path, value)
    return settings


def _validate_squad_name(settings: Mapping[Any, Any], setting_path: str) -> None:
    """Reject a `setting_path` inside an unknown squad, which is a typo rather than the definition of a new squad."""
    section, *subkeys = setting_path.lower().split(".")
    squads = next((value for key, value in settings.items() if str(key).lower() == "squads"), None)
    squad_names = [str(name).lower() for name in squads] if isinstance(squads, dict) else []
    if section == "squads" and len(subkeys) > 1 and subkeys[0] not in squad_names:
        raise TurnlinkError(
            f"{setting_path}: unknown squad {subkeys[0]!r}; {format_suggestion(subkeys[0], squad_names)}"
        )


def make_scenario(settings: Mapping[Any, Any], source: str, base_directory: Path = Path()) -> Scenario:
    """Validate `settings` as a scenario of the game that they name, by default the grid world.

    Error messages start with `source`. Relative paths are resolved against `base_directory`.
    """
    game = next((str(value).lower() for key, value in settings.items() if str(key).lower() == "game"), "grid")
    if game not in SCENARIO_TYPES:
        raise TurnlinkError(f"{source}: game: unknown game {game!r}; {format_suggestion(game, SCENARIO_TYPES)}")
    scenario: Any = validate_settings(SCENARIO_TYPES[game], settings, source, base_directory)
    with prefix_errors(source):
        scenario.validate_cases({}, 1)
    return scenario  # type: ignore[no-any-return]


class ScenarioSet:
    """One or more named scenarios. If there are several, the factor `scenario` selects one for each episode."""

    def __init__(self, settings: Mapping[str, Mapping[str, Any]]) -> None:
        self._scenarios = {name: make_scenario(scenario_settings, name) for name, scenario_settings in settings.items()}
        self._single_scenario = next(iter(self._scenarios.values())) if len(self._scenarios) == 1 else None

    def build_description(self) -> Description:
        if self._single_scenario:
            return self._single_scenario.build_description()
        return merge_descriptions({name: scenario.build_description() for name, scenario in self._scenarios.items()})

    def validate_cases(self, factors: Columns, case_count: int) -> None:
        for name, rows, scenario_factors in split_factors_by_scenario(list(self._scenarios), factors, case_count):
            self._scenarios[name].validate_cases(scenario_factors, len(rows))

    def create_simulator(self, capacity: int | None = None) -> Simulator:
        if self._single_scenario:
            return self._single_scenario.create_simulator(capacity)
        return MultiScenarioSimulator(
            {name: scenario.create_simulator(capacity) for name, scenario in self._scenarios.items()}
        )
