"""An environment's constructor arguments and `reset` options as factors."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...compatibility import get_signature
from ...errors import TurnlinkError


def _infer_factor_spec(value: Any, annotation: str = "") -> dict[str, Any] | None:
    """Return the declaration of a factor with the default `value` and type `annotation`, or None if it is no scalar."""
    type_names = {type(value).__name__, *re.split(r"\s*\|\s*", re.sub(r"^[\w.]*Optional\[(.*)]$", r"\1", annotation))}
    if "bool" in type_names:
        return {"choices": [False, True]}
    if "float" in type_names:
        return {}
    return {"whole": True} if "int" in type_names else None


def get_keyword_parameters(*constructors: Callable[..., Any] | None) -> dict[str, inspect.Parameter]:
    """Return the named parameters of `constructors`, each of which forwards its `**kwargs`, if any, to the next."""
    parameters: dict[str, inspect.Parameter] = {}
    for constructor in filter(None, constructors):
        try:
            signature = get_signature(constructor)
        except (TypeError, ValueError):  # an extension type may have no signature
            break
        for name, parameter in signature.parameters.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                parameters.setdefault(name, parameter)
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            break
    return parameters


def build_factor_specs(
    parameters: Mapping[str, inspect.Parameter],
    arguments: Mapping[str, Any],
    reset_options: Mapping[str, Any],
    declared_factors: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the description's `factors`: each numeric or boolean argument or option, and `declared_factors`.

    Args:
        parameters: The parameters of the environment's constructor.
        arguments: The arguments that the user passes to the constructor.
        reset_options: The options that the user passes to `reset`.
        declared_factors: A list of choices, or a declaration in the protocol's format, by factor name.

    Raises:
        TurnlinkError: If a declaration has the wrong type.
    """
    specs = {name: _infer_factor_spec(value) for name, value in arguments.items()}
    for name, parameter in parameters.items():
        annotation = parameter.annotation
        annotation_text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
        spec = _infer_factor_spec(parameter.default, annotation_text)
        # An integer passed to a float parameter does not restrict it, but a float passed to an integer one widens it.
        if spec is not None and specs.get(name) != {}:
            specs[name] = spec
    specs |= {name: _infer_factor_spec(value) for name, value in reset_options.items()}
    for name, declaration in declared_factors.items():
        if not isinstance(declaration, list | Mapping):
            raise TurnlinkError(
                f"--factor {name}: expected a list of choices or a map such as {{low: 0, high: 1}}, not {declaration!r}"
            )
        specs[name] = {"choices": declaration} if isinstance(declaration, list) else dict(declaration)
    return {name: spec for name, spec in specs.items() if spec is not None}
