"""Parsing and evaluation of user expressions."""

import numpy as np
import pytest

from turnlink.bridge import TurnlinkError
from turnlink.bridge.expressions import Expression

VALUES = {"a": np.array([1, 4]), "squads.red.count": 2, "in": 3, "wait time": 10, "été": 5}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-(a + 2) * 1e-1", [-0.3, -0.6]),
        ("a ** 0.5 / squads.red.count", [0.5, 1]),
        ("`wait time` \N{MINUS SIGN} in * été", -5),
        ("(0 < a <= 1) + (a != 1) * 7", [1, 7]),
        ("max(a, 2) + abs(-1) + sqrt (a) - min(a, 0)", [4, 7]),
        ("a \N{EN DASH} 1", [0, 3]),
        ("a / 0", [np.inf, np.inf]),
        ("a = 1 OR not(a ≥ 4) and a", [1, 0]),
        ("min(a, 3, `in` - 1)", [1, 2]),
    ],
)
def test_expression_evaluates_to_expected_value(text, expected):
    assert Expression(text)(VALUES).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "text", ["", "a +", "__import__('os')", "a[0]", "'a'", "a if a else a", "a % 2", "max(a)", "1,5", "-" * 1999 + "a"]
)
def test_unsupported_syntax_is_rejected(text):
    with pytest.raises(TurnlinkError, match="is not a valid expression"):
        Expression(text)


def test_unknown_name_error_suggests_closest_match():
    with pytest.raises(TurnlinkError, match="no column 'wating' exists; did you mean 'waiting'"):
        Expression("-wating").validate_names(["waiting"], "column")
