"""Number formatting in reports."""

import pytest

from turnlink.workflows.report.number_format import format_number


@pytest.mark.parametrize(
    ("value", "difference", "expected"),
    [(101329.16, 0, "101,329"), (101329.16, 0.2, "101,329.16"), (1e9 + 0.5, 1, "1,000,000,000.5"), (-0.0, 0, "0"),
     (1.2345678e-15, 0, "1.235e-15"), (1.2345678e-15, 1e-20, "1.234568e-15"), (0.25, 0, "0.25"), (1200, 0, "1,200")],
)  # fmt: skip
def test_format_number_keeps_significant_digits(value, difference, expected):
    assert format_number(value, difference) == expected
