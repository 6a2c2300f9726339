"""Selection and validation of the parameters that a study's learners adapt."""

from collections.abc import Iterator

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.protocol.description import Description
from .cases import match_name
from .study import Study

_DEFAULT_PARAMETERS = ("r", "alpha", "tau")
_IGNORED_BY_MOVE_RULE = {"mana": _DEFAULT_PARAMETERS}


def get_adapted_parameters(study: Study, description: Description) -> tuple[str, ...]:
    """Return the names of the adapted parameters, in the letter case of `description.parameters`.

    These are `study.adapt` if it is set. The default is r, alpha and tau if the simulator has all three, and otherwise
    all of its parameters, excluding those that the study varies as factors.
    """
    known_parameters = description.parameters
    if not known_parameters and not study.is_sweep:
        raise TurnlinkError(f"{description.name} has no parameters to adapt; set `adapt: []` to disable training")
    if study.adapt is None:
        has_default_parameters = known_parameters.keys() >= set(_DEFAULT_PARAMETERS)
        default_names = _DEFAULT_PARAMETERS if has_default_parameters else tuple(sorted(known_parameters))
        factor_parameters = dict(_iter_factor_parameters(study, study.learning or ())) if study.scenario else {}
        return tuple(name for name in default_names if name not in factor_parameters) or default_names
    names = tuple(dict.fromkeys(match_name(name, known_parameters) for name in study.adapt))
    for name in names:
        if name not in known_parameters:
            raise TurnlinkError(
                f"adapt: {description.name} has no parameter {name!r}; {format_suggestion(name, known_parameters)}"
            )
    return names


def _get_factor_names(study: Study) -> list[str]:
    design_table = study.design if isinstance(study.design, dict) else {}
    factor_names = [*study.factors, *design_table, *(name for stage in study.stages for name in stage.factors)]
    return [name.strip().lower() for name in factor_names]


def _iter_factor_parameters(study: Study, squads: list[str] | tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield (parameter, factor) for each parameter of `squads` that a factor of `study` would set."""
    for factor in _get_factor_names(study):
        if not study.scenario:
            yield factor, factor
        for prefix in (f"squads.{squad.lower()}." for squad in squads):
            if factor.startswith(prefix):
                yield factor.removeprefix(prefix).removeprefix("triggers.").replace(".", "_"), factor


def validate_no_factor_conflict(study: Study, squads: list[str], parameters: tuple[str, ...], setter_name: str) -> None:
    """Raise `TurnlinkError` if a factor sets one of the `parameters` of `squads`.

    The policy would overwrite the factor's value, so the results would report a value that was never simulated.
    `setter_name` identifies that policy in the message.
    """
    for parameter, factor in _iter_factor_parameters(study, squads):
        if parameter in map(str.lower, parameters):
            raise TurnlinkError(
                f"factors.{factor}: {setter_name} sets {parameter} on every turn, which would overwrite the factor"
            )


def validate_adapted_parameters(study: Study, description: Description) -> None:
    """Raise `TurnlinkError` if an adapted parameter is a factor, or is ignored by every move rule in use."""
    parameter_names = get_adapted_parameters(study, description)
    validate_no_factor_conflict(study, study.learning or [], parameter_names, "`adapt`")
    move_rules = set(_iter_move_rules(study))
    for name in parameter_names:
        if move_rules and all(name in _IGNORED_BY_MOVE_RULE.get(move_rule, ()) for move_rule in move_rules):
            raise TurnlinkError(
                f"adapt: the move rule {' and '.join(sorted(move_rules))} ignores {name}; "
                "expected parameters that it reads, such as `adapt: [enemy_weight, flag_weight]`"
            )


def _iter_move_rules(study: Study) -> Iterator[str]:
    """Yield every move rule that a learning squad can have, from the scenario or from a factor."""
    design_table = study.design if isinstance(study.design, dict) else {}
    factor_values = {name.strip().lower(): values for name, values in design_table.items()}
    factor_values |= {name.strip().lower(): domain.choices or [] for name, domain in study.factors.items()}
    for settings in (study.scenario or {}).values():
        for name, squad in settings.get("squads", {}).items():
            if name in (study.learning or ()):
                inherited_rules = factor_values.get("move_rule", [settings["move_rule"]])
                squad_rules = [squad["move_rule"]] if "move_rule" in squad else inherited_rules
                for move_rule in factor_values.get(f"squads.{name.lower()}.move_rule", squad_rules):
                    yield str(move_rule).lower()
