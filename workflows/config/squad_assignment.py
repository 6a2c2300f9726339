"""Resolution of which squads of a built-in scenario learn, belong to the opponent, or run saved policies."""

from collections.abc import Mapping
from typing import Any

from ...bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ...common.settings import Settings, validate_settings
from ...simulator.grid.settings import Squad
from ...simulator.scenarios import Scenario
from .sections import OpponentConfig, RoleConfig
from .study import get_learning_teams


class _SidesConfig(Settings):
    """The study settings that must be parsed before squads can be assigned."""

    roles: dict[str, RoleConfig] = {}
    opponent: OpponentConfig | None = None


def resolve_squad_assignments(settings: dict[str, Any], scenarios: Mapping[str, Scenario]) -> dict[str, Any]:
    """Return the study's `settings` with `scenarios` inlined, and both sides' `learning` made explicit.

    In each scenario, exactly the squads that learn or run a saved policy are marked as controlled.
    """
    side_settings = {key: settings[key] for key in _SidesConfig.model_fields if key in settings}
    sides = validate_settings(_SidesConfig, side_settings, "sides")
    scenario_settings = {
        scenario_name: scenario.model_dump(mode="json", exclude_none=True)
        for scenario_name, scenario in scenarios.items()
    }
    playing_squads = _to_name_list(settings.get("playing"))
    for key in ("playing", "roles", "opponent"):
        if len(scenario_settings) > 1 and key in settings and settings[key] != {}:
            raise TurnlinkError(f"{key}: requires a single scenario, but the study has {len(scenario_settings)}")
    learning_squads = _to_name_list(settings.get("learning")) or _get_role_squads(sides.roles)
    updates = {}
    if sides.opponent:
        with prefix_errors("opponent"):
            learning_squads, opponent_squads = _resolve_opposing_squads(
                sides.opponent, next(iter(scenario_settings.values())), learning_squads, playing_squads
            )
        opponent_settings = sides.opponent.model_dump(exclude_unset=True)
        updates["opponent"] = opponent_settings | {"learning": opponent_squads, "team": None}
    for scenario in scenario_settings.values():
        _mark_controlled_squads(scenario.get("squads", {}), learning_squads, playing_squads)
    named_squads = (
        named_squad for scenario in scenario_settings.values() for named_squad in scenario.get("squads", {}).items()
    )
    learning_names = (name for name, squad in named_squads if get_learning_teams({name: squad}, playing_squads))
    return settings | updates | {"scenario": scenario_settings, "learning": list(dict.fromkeys(learning_names)) or None}


def _to_name_list(value: Any) -> list[str]:
    return [] if value is None else list(map(str, value if isinstance(value, list | dict) else [value]))


def _get_role_squads(roles: Mapping[str, RoleConfig]) -> list[str]:
    """Return the squads that `roles` select, or [] if any role selects by another column."""
    selectors = [role.get_selector(name) for name, role in roles.items()]
    if not all("squad" in selector for selector in selectors):
        return []
    return [name for selector in selectors for name in selector["squad"]]


def _validate_squad_names(key: str, names: list[str], squads: Mapping[str, Any]) -> None:
    for name in names:
        if name not in squads:
            raise TurnlinkError(f"{key}: unknown squad {name!r}; {format_suggestion(name, squads)}")


def _resolve_opposing_squads(
    opponent: OpponentConfig, scenario: dict[str, Any], learning_squads: list[str], playing_squads: list[str]
) -> tuple[list[str], list[str]]:
    """Return (learning squads, opponent squads). An unspecified side is taken from the other team."""
    squads = {name: squad for name, squad in scenario.get("squads", {}).items() if name not in playing_squads}
    if not squads:
        raise TurnlinkError("the scenario has no squads that an opponent could control")
    opponent_squads = opponent.learning or _get_role_squads(opponent.roles)
    for name in set(opponent_squads) & set(playing_squads):
        raise TurnlinkError(f"the squad {name} is also in `playing`; to use its saved policy, set `opponent: null`")
    _validate_squad_names("learning", [*opponent_squads, *learning_squads], squads)
    if opponent.team not in (None, "blue", "red"):
        raise TurnlinkError(f"team: expected blue or red, not {opponent.team!r}")
    learning_teams = {squads[name]["team"] for name in learning_squads}
    if opponent.team:
        opponent_team = opponent.team
    elif opponent_squads:
        opponent_team = squads[opponent_squads[0]]["team"]
    else:
        opponent_team = "blue" if "red" in learning_teams else "red"
    opponent_squads = opponent_squads or [name for name, squad in squads.items() if squad["team"] == opponent_team]
    other_team_squads = {name: squad for name, squad in squads.items() if squad["team"] != opponent_team}
    learning_squads = (
        learning_squads
        or [name for name, squad in other_team_squads.items() if Squad.model_validate(squad).is_controlled]
        or list(other_team_squads)
    )
    if not opponent_squads or not learning_squads:
        raise TurnlinkError(
            "expected at least one learning squad on each team; "
            f"got {learning_squads} for the learner and {opponent_squads} for the opponent"
        )
    if set(learning_squads) - other_team_squads.keys() or set(opponent_squads) & other_team_squads.keys():
        raise TurnlinkError(
            f"the opponent's squads ({', '.join(opponent_squads)}) must be of one team, "
            f"and the learning squads ({', '.join(learning_squads)}) of the other"
        )
    return learning_squads, opponent_squads


def _mark_controlled_squads(squads: dict[str, Any], learning_squads: list[str], playing_squads: list[str]) -> None:
    """Set `controlled` in the settings of all `squads`, in place, and check that exactly one team learns."""
    _validate_squad_names("learning", learning_squads, squads)
    _validate_squad_names("playing", playing_squads, squads)
    for name in set(learning_squads) & set(playing_squads):
        raise TurnlinkError(f"playing.{name}: the squad is also in `learning`; remove it from one of the two")
    for name, squad in squads.items():
        learns_by_default = not learning_squads and Squad.model_validate(squad).is_controlled
        squad["controlled"] = learns_by_default or name in (*playing_squads, *learning_squads)
    learning_teams = get_learning_teams(squads, playing_squads)
    if squads and not learning_teams:
        raise TurnlinkError("learning: no learning squad is selected; expected at least one that is not in `playing`")
    if len(learning_teams) > 1:
        raise TurnlinkError(
            "learning: expected squads of one team, because they share one objective; got squads of both teams. "
            "List the other team's squads in `opponent: {learning: [...]}`"
        )
