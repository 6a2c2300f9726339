"""The columns of a logged table or a time series, found by name and parsed only when they are needed."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

import re
from collections.abc import Sequence
from itertools import compress, count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import TurnlinkError, format_suggestion
from ..protocol.step_data import BoolArray, Float64Array
from .table_file import get_summary_label, is_number, parse_column, read_table_file

_MISSING_WORDS = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")
_WORD_VALUES = dict.fromkeys(_MISSING_WORDS, np.nan) | {"true": 1, "false": 0, "inf": np.inf, "-inf": -np.inf}


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with an underscore for each run of spaces."""
    return re.sub(r"\s+", "_", name.strip()).lower()


def split_unit(header_cell: str) -> tuple[str, str]:
    """Split `header_cell`, such as "time [s]" or "time (s)", into a name and a unit, which may be empty."""
    match = re.fullmatch(r"(.+?)\s*(?:\[([^][]*)]|\((.*)\))", header_cell)
    return (match[1], (match[2] or match[3] or "").strip()) if match else (header_cell, "")


class LoggedTable:
    """The rows of a CSV or xlsx file below its header, which is the first row that names `key_column`.

    Attributes:
        header: The cells of the header.
        row_numbers: The number of each row in the file.
    """

    def __init__(self, path: Path, key_column: str = "episode") -> None:
        self.path = path
        rows, self._decimal_separator, self._error_prefix = read_table_file(path, "data")
        is_header = (any(split_unit(cell)[0].lower() == key_column for cell in cells) for _, cells in rows)
        header_index = next(compress(count(), is_header), None)
        if header_index is None:
            raise TurnlinkError(f"{path}: no column is named {key_column!r}; expected it in a row of column names")
        (self._header_number, self.header), *body = rows[header_index:]
        while body and get_summary_label(body[-1][1]):
            body.pop()
        if not body:
            raise TurnlinkError(f"{self._error_prefix} {self._header_number}: expected rows below the column names")
        self.row_numbers = np.array([row_number for row_number, _ in body])
        self._rows = [cells for _, cells in body]
        self.reject_rows(
            np.array([any(cells[len(self.header) :]) for cells in self._rows]),
            None,
            f"the row has more cells than the {len(self.header)} column names",
        )

    def has_column(self, name: str) -> bool:
        return normalize_name(name) in map(normalize_name, self.header)

    def read_texts(self, name: str) -> list[str]:
        """Return the cells of the column `name`. A header that differs in case or spaces matches if none is equal."""
        indices = [index for index, cell in enumerate(self.header) if normalize_name(cell) == normalize_name(name)]
        indices = [index for index in indices if self.header[index] == name] or indices
        location = f"{self._error_prefix} {self._header_number}"
        if not indices:
            raise TurnlinkError(f"{location}: missing the column {name!r}; {format_suggestion(name, self.header)}")
        if len(indices) > 1:
            raise TurnlinkError(f"{location}: duplicate column {name!r}")
        return [cells[indices[0]] if indices[0] < len(cells) else "" for cells in self._rows]

    def read_numbers(self, name: str) -> Float64Array:
        """Return the values of the column `name`, with NaN for a missing one."""
        texts = self.read_texts(name)
        words = list(map(str.lower, texts))
        is_word = np.array(list(map(_WORD_VALUES.__contains__, words)))
        self.reject_rows(~is_word & ~np.array(list(map(is_number, texts))), name, "is not a number")
        values = np.empty(len(texts))
        values[is_word] = [_WORD_VALUES[word] for word in compress(words, is_word.tolist())]
        cells = list(compress(zip(self.row_numbers.tolist(), texts, strict=True), (~is_word).tolist()))
        values[~is_word] = parse_column(name, cells, self._decimal_separator, self._error_prefix)
        return values

    def read_category_indices(self, name: str, categories: Sequence[str]) -> Float64Array:
        """Return the index in `categories` of each cell of the column `name`, with NaN for a missing one."""
        indices: dict[str, float] = dict.fromkeys(_MISSING_WORDS, np.nan)
        indices |= {str(index): index for index in range(len(categories))}
        indices |= {normalize_name(category): index for index, category in enumerate(categories)}
        indices |= {category: index for index, category in enumerate(categories)}
        values = np.array([indices.get(text, indices.get(normalize_name(text), -1)) for text in self.read_texts(name)])
        self.reject_rows(values < 0, name, f"is not one of {', '.join(categories)}")
        return values.astype(np.float64)

    def read_labels(self, name: str) -> NDArray[Any]:
        """Return the cells of the column `name`, none of which may be empty."""
        labels = np.array(self.read_texts(name))
        self.reject_rows(labels == "", name, "is empty, or the cell is merged with another")
        return labels

    def reject_rows(self, invalid_mask: BoolArray, name: str | None, reason: str) -> None:
        """Raise TurnlinkError for the first row of `invalid_mask`, and quote its cell in the column `name`, if any."""
        if invalid_mask.any():
            index = int(np.flatnonzero(invalid_mask)[0])
            cell = f", column {name}: {self.read_texts(name)[index]!r}" if name else ":"
            raise TurnlinkError(f"{self._error_prefix} {self.row_numbers[index]}{cell} {reason}")
