"""Time series of an FMU's inputs, read from a CSV or xlsx file."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...errors import TurnlinkError, format_suggestion, prefix_errors
from ...protocol.step_data import Float64Array
from ...tables.logged_table import LoggedTable, normalize_name, split_unit
from ...tables.table_file import is_number, normalize_number
from .variables import Variable

_SECONDS_BY_UNIT = {
    **dict.fromkeys(("", "s", "sec", "seconds"), 1),
    **dict.fromkeys(("min", "minutes"), 60),
    **dict.fromkeys(("h", "hours"), 3600),
    **dict.fromkeys(("d", "days"), 86400),
}
_RELATIVE_TIME_TOLERANCE = 1e-12  # 3 * 0.3 is less than 0.9, but must select the row for 0.9


class InputSeries:
    """A table with the column `time` and a column for each of some `variables`.

    Continuous variables are interpolated linearly, and others keep their value until the next row. Two rows with the
    same time define a discontinuity.

    Attributes:
        names: The variables that have a column.
        first_time: The time of the first row, in seconds.
        last_time: The time of the last row, in seconds.
    """

    def __init__(self, path: Path, variables: Mapping[str, Variable]) -> None:
        table = LoggedTable(path, "time")
        time_header = next(cell for cell in table.header if split_unit(cell)[0].lower() == "time")
        self._times = _read_times(table, time_header)
        self.first_time, self.last_time = map(float, self._times[[0, -1]])
        inputs = {name: variable for name, variable in variables.items() if variable.is_controllable}
        columns: dict[str, Float64Array] = {}
        for header_cell in (cell for cell in table.header if cell not in ("", time_header)):
            is_remark = not any(_is_value(text, inputs) for text in set(table.read_texts(header_cell)))
            with prefix_errors(f"{path}, column {header_cell}"):
                if not (variable := _find_variable(header_cell, inputs)):
                    if is_remark:
                        continue
                    raise TurnlinkError(f"the FMU has no such input; {format_suggestion(header_cell, inputs)}")
                if variable.name in columns:
                    raise TurnlinkError(f"{variable.name} already has a column")
            columns[variable.name] = _read_values(table, header_cell, variable)
        if not columns:
            raise TurnlinkError(f"{path}: no column is named after an input; expected some of {', '.join(inputs)}")
        self.names = list(columns)
        self._rows = np.column_stack(list(columns.values()))
        self._is_continuous = np.array(
            [inputs[name].is_float and inputs[name].variability == "continuous" for name in columns]
        )

    def covers_interval(self, start_time: float, stop_time: float) -> bool:
        tolerance = _RELATIVE_TIME_TOLERANCE * max(abs(start_time), abs(stop_time))
        return self.first_time - tolerance <= start_time and stop_time <= self.last_time + tolerance

    def interpolate_values(self, time: float) -> dict[str, float]:
        """Return the value of each variable at `time`. At a discontinuity, it is that of the later row."""
        times = self._times
        next_index = max(int(times.searchsorted(time + _RELATIVE_TIME_TOLERANCE * abs(time), "right")), 1)
        values = self._rows[next_index - 1]
        if next_index < len(times) and time > times[next_index - 1]:
            fraction = (time - times[next_index - 1]) / (times[next_index] - times[next_index - 1])
            values = values + self._is_continuous * fraction * (self._rows[next_index] - values)
        return dict(zip(self.names, values.tolist(), strict=True))


def _read_times(table: LoggedTable, header_cell: str) -> Float64Array:
    unit = split_unit(header_cell)[1].lower()
    if unit not in _SECONDS_BY_UNIT:
        raise TurnlinkError(f"{table.path}, column {header_cell}: unknown unit {unit!r}; expected s, min, h or d")
    times = table.read_numbers(header_cell)
    table.reject_rows(~np.isfinite(times), header_cell, "is not a finite number")
    table.reject_rows(np.diff(times, prepend=-np.inf) < 0, header_cell, "is earlier than the time of the previous row")
    return times * _SECONDS_BY_UNIT[unit]


def _normalize_unit(unit: str) -> str:
    return unit.replace("°", "deg").replace(" ", "").replace(".", "")


def _find_variable(header_cell: str, inputs: Mapping[str, Variable]) -> Variable | None:
    """Return the input that `header_cell` names, with or without its unit. Case is ignored if that is unambiguous."""
    for name, unit in ((header_cell, ""), split_unit(header_cell)):
        similar_inputs = [
            variable for variable in inputs.values() if normalize_name(variable.name) == normalize_name(name)
        ]
        if variable := inputs.get(name) or (similar_inputs[0] if len(similar_inputs) == 1 else None):
            if unit and variable.unit and _normalize_unit(unit) != _normalize_unit(variable.unit):
                raise TurnlinkError(f"the unit is {unit}, but the FMU expects {variable.name} in {variable.unit}")
            return variable
    return None


def _is_value(text: str, inputs: Mapping[str, Variable]) -> bool:
    """Return whether `text` is a number, or a word that denotes a value of one of `inputs`."""
    return is_number(text) or any(text.lower() == label.lower() for item in inputs.values() for label in item.labels)


def _read_values(table: LoggedTable, header_cell: str, variable: Variable) -> Float64Array:
    if variable.labels:
        texts = table.read_texts(header_cell)
        values_by_text = {text: _parse_label(text, variable) for text in set(texts)}
        values = np.array([values_by_text[text] for text in texts], np.float64)
    else:
        values = table.read_numbers(header_cell)
    table.reject_rows(~variable.contains_values(values), header_cell, f"is not {variable.describe_domain()}")
    return values


def _parse_label(text: str, variable: Variable) -> float:
    """Return the value of the Boolean or enumeration `variable` that `text` denotes, or NaN if there is none."""
    try:
        return float(variable.parse_value(normalize_number(text) if is_number(text) else text))
    except TurnlinkError:
        return np.nan
