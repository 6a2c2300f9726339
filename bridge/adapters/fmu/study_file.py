"""`turnlink fmu --write-study`: a study file that minimizes an FMU's `total_cost`."""

import json
import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import TurnlinkError, prefix_errors
from .client import FmuClient
from .interface import FmuInterface
from .variables import Variable, match_variables

log = logging.getLogger(__name__)

_MAX_LISTED_FACTORS = 30
_START_TIME = Variable("start_time", -1, "Real", "parameter", "fixed", True, 0, (0,), -math.inf, math.inf, "s", "", {})


def write_study(path: Path, client: FmuClient, argument_groups: list[list[str]], ranges: Mapping[str, str]) -> None:
    """Run one episode with the default inputs as a check, and write the study.

    Args:
        path: The study file, which must not exist.
        client: The FMU's client.
        argument_groups: The simulator's command. Each group is written on one line.
        ranges: The range of each factor that the study varies, as LOW:HIGH, by name or pattern.
    """
    interface = client.interface
    if path.exists():
        raise TurnlinkError(f"{path} already exists; edit it, or delete it to write a new study")
    if not interface.has_cost:
        raise TurnlinkError(
            "--write-study requires an objective; expected --cost or --final-cost with an expression of variables, "
            f"such as the outputs {', '.join(list(interface.outputs)[:20])}"
        )
    factor_lines = list(_iter_factor_lines(interface, ranges))
    defaults = {name: [spec["default"]] for name, spec in interface.description["parameters"].items()}
    total_cost = client.run_episode(0, {}, lambda **_: defaults)[1]["total_cost"]
    if not math.isfinite(total_cost):
        raise TurnlinkError(f"total_cost is {total_cost} with the default inputs; check the cost, or reduce --step")
    if not ranges and not interface.seed_variables:
        log.warning("Warning: no factor varies, so every test episode is the same; add `factors` to %s", path)
    lines = [
        f"# Learners set: {', '.join(interface.inputs) or 'nothing'}",
        f"# They observe: {', '.join(['time', *interface.outputs, *interface.series_names])}",
        f"# With the FMU's start values, an episode has a total_cost of {total_cost:.6g}.",
        "simulator:",
        "  command: [",
        *(f"    {', '.join(map(_quote_text, group))}," for group in argument_groups),
        "  ]",
        "objective: {outcome: total_cost, direction: minimise}",
        *factor_lines,
        *(["learners:", "  adaptive: {}"] if interface.inputs else ["adapt: []"]),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _quote_text(text: str) -> str:
    """Return `text` as a YAML scalar for a setting that is kept as typed."""
    return text if re.fullmatch(r"-*[\w./][\w./=+-]*", text) else json.dumps(text, ensure_ascii=False)


def _iter_factor_lines(interface: FmuInterface, ranges: Mapping[str, str]) -> Iterator[str]:
    """Yield the study's `factors` with the given `ranges`, followed by comments that list the other factors."""
    start_time = replace(_START_TIME, **interface.description["factors"]["start_time"])
    factors = interface.factors | {"start_time": start_time}
    specs: dict[str, dict[str, Any]] = {}
    for pattern, text in ranges.items():
        with prefix_errors(f"--vary {pattern}"):
            for variable in match_variables(pattern, factors.values(), "factor"):
                specs[variable.name] = variable.narrow_range(text).build_factor_spec()
    yield "factors:" if specs else "# factors:"
    for name, spec in specs.items():
        entries = (f"{key}: {_format_value(value)}" for key, value in spec.items() if key != "whole")
        yield f"  {_quote_text(name)}: {{{', '.join(entries)}}}"
    other_factors = [variable for name, variable in interface.factors.items() if name not in specs]
    for variable in other_factors[:_MAX_LISTED_FACTORS]:
        value = interface.start_values.get(variable.name, variable.start_values[variable.index])
        value = next((label for label, number in variable.labels.items() if number == value), f"{value:.15g}")
        comment = " ".join(f"{variable.description} {variable.unit and f'[{variable.unit}]'}".split())
        yield f"  # {_quote_text(variable.name)}: {value}" + (comment and f"  # {comment}")
    if len(other_factors) > _MAX_LISTED_FACTORS:
        yield f"  # The FMU has {len(other_factors) - _MAX_LISTED_FACTORS} more parameters."


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")
