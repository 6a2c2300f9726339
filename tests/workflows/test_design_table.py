"""Parsing of design tables from CSV and xlsx files."""

import datetime
import re
import zipfile

import openpyxl
import pytest

from turnlink.bridge import TurnlinkError
from turnlink.workflows.doe.design_table import read_design


def assert_design_result(path, expected):
    """Check that reading `path` gives the columns `expected`, or fails with `expected` if it is a string."""
    if isinstance(expected, str):
        with pytest.raises(TurnlinkError, match=re.escape(expected)):
            read_design(path)
    else:
        assert read_design(path) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Title\na\n0,5\n0,25\n", {"a": [0.5, 0.25]}),
        ("a\n1\n2\n", {"a": [1, 2]}),
        ("a\nmana\nmana\n", {"a": ["mana", "mana"]}),
    ],
)
def test_single_column_csv_is_parsed(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    assert read_design(tmp_path / "t.csv") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"2,500.5",1\n0.25,1\n', [2500.5, 0.25]),
        ('a,b\n"1,000,000",1\n"-1,234,567.125",1\n', [1_000_000, -1_234_567.125]),
        ("a;b\n2.500,5;1\n0,25;1\n", [2500.5, 0.25]),
        ("a;b\n2\xa0500,5;1\n1\u202f000;1\n", [2500.5, 1000]),
        ("a,b\n192.168.100.200,1\n", ["192.168.100.200"]),
    ],
)
def test_unambiguous_thousands_separators_are_removed(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert read_design(tmp_path / "t.csv")["a"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'a,b\n"2,500.5",1\n"1,500",2\n', "1,500 is ambiguous"),
        (b"a;b\n1.500;2\n", "line 2, column a: 1.500 is ambiguous"),
        (b'a,b\n"1,500",2\n', "1,500 is ambiguous"),
        (b"a,b\n1,2\n3,\n", "line 3, column b: the cell is empty"),
        (b"a,b\n1,2\nn/a,3\n", "line 3, column a: 'n/a' is not a number"),
        (b"a,b\n1,5,2\n", "column 3, which has no header"),
        (b"a,A\n1,2\n", "duplicate column"),
        (b"a,b\n", "expected a row of factor names"),
        ("é,b\n1,2\n".encode("cp1252"), "save this file as 'CSV UTF-8'"),
    ],
)
def test_ambiguous_or_malformed_csv_is_rejected(tmp_path, text, message):
    (tmp_path / "t.csv").write_bytes(text)
    with pytest.raises(TurnlinkError, match=message):
        read_design(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("colour,n\n#ff0000,1\nblue,2\n", {"colour": ["#ff0000", "blue"], "n": [1, 2]}),
        ('#made in May\na,b\n1,2\n# a note, "unfinished\n3,4\n', {"a": [1, 3], "b": [2, 4]}),
        ("a\n9007199254740993\n", {"a": [9007199254740993]}),
        ("a,b\n8,0.05\n#N/A,0.1\n14,0.2\n", "line 3: a cell contains the error #N/A"),
        ("a\n#DIV/0!\n2\n3\n", "line 2: a cell contains the error #DIV/0!"),
        ("a,b\n8,1\n#NV,2\n", "line 3, column a: '#NV' is not a number"),
        ("a,\n1,2\n3,4\n", "line 2: expected a row of factor names"),
    ],
)
def test_csv_rows_are_never_dropped_silently(tmp_path, text, expected):
    (path := tmp_path / "t.csv").write_text(text)
    assert_design_result(path, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b\n0.125 1\n0.5 2\n", {"a": [0.125, 0.5], "b": [1, 2]}),
        ("My first design\n\n   a     b \r\n 0,5    -1\r\n0,25     2\r\n", {"a": [0.5, 0.25], "b": [-1, 2]}),
        ('"flow rate" soil\n1 "sandy loam"\n2 clay\n', {"flow rate": [1, 2], "soil": ["sandy loam", "clay"]}),
        ("a b\n1\n2 3\n", "line 2, column b: the cell is empty"),
        ("a b\n1 000 2\n2 3\n", "line 2: '2' is in column 3"),
        ("flow rate\n1\n2\n", {"flow rate": [1, 2]}),
        ("soil type\nsandy loam\nsilty clay\n", {"soil type": ["sandy loam", "silty clay"]}),
        ("scenario\nmap 1\nmap 2\n", {"scenario": ["map 1", "map 2"]}),
    ],
)
def test_spaces_separate_columns_only_if_header_and_rows_agree(tmp_path, text, expected):
    (path := tmp_path / "t.txt").write_text(text)
    assert_design_result(path, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1,2\n3,5\nTotal,7\nMean,3.5\n", {"a": [1, 3], "b": [2, 5]}),
        (",a\n,1\n,3\nTotal:,4\n", {"a": [1, 3]}),
        ("m,n,a\nx,u,1\ny,v,3\nGrand total,,4\n", {"m": ["x", "y"], "n": ["u", "v"], "a": [1, 3]}),
        ("m,a\nx,0.14\ny,0.33\nTotal,0.5\n", "line 4: the row 'Total' summarizes the rows above it"),
        ("m,a\nnone,1\npartial,3\ntotal,5\n", {"m": ["none", "partial", "total"], "a": [1, 3, 5]}),
        ("m,a\nmin,1\nmax,1\nmean,1\n", {"m": ["min", "max", "mean"], "a": [1, 1, 1]}),
    ],
)
def test_summary_row_is_not_a_case(tmp_path, text, expected):
    (path := tmp_path / "t.csv").write_text(text)
    assert_design_result(path, expected)


def write_workbook(path, sheets, *edits):
    """Write an xlsx file. `edits` are (pattern, replacement) pairs for XML that openpyxl cannot produce."""
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet.row_dimensions[2].hidden = True
        if rows[0] == ["Title"]:
            sheet.merge_cells("A1:C1")
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            for pattern, replacement in edits:
                text = re.sub(pattern, replacement, text)
            archive.writestr(name, text)
    return path


TABLE_ROWS = [["a", "b"], [1.125, "x"], [1e-15, "y"]]
TABLE_COLUMNS = {"a": [1.125, 1e-15], "b": ["x", "y"]}
FORMULA_SHEETS = {"s": [["a"], [1], ["=0.1+0.2"]]}
RECALCULATION_EDITS = ('fullCalcOnLoad="1"', ""), (r"<v ?/>|<v></v>", "<v>0.30000000000000004</v>")


@pytest.mark.parametrize(
    ("sheets", "edits", "expected"),
    [
        ({"s": [["Title"], [], *([None, *row] for row in TABLE_ROWS)]}, [], TABLE_COLUMNS),
        ({"s": TABLE_ROWS}, [('ref="A1:B3"', 'ref="A1:A2"')], TABLE_COLUMNS),
        ({"notes": [["see over"]], "Design": TABLE_ROWS}, [], TABLE_COLUMNS),
        ({"s": [["a", "b"], [True, "2"], [False, 3]]}, [], {"a": ["True", "False"], "b": [2, 3]}),
        (FORMULA_SHEETS, RECALCULATION_EDITS, {"a": [1, 0.3]}),
        (FORMULA_SHEETS, RECALCULATION_EDITS[:1], "row 3: the cell A3 contains an unevaluated formula"),
        (FORMULA_SHEETS, RECALCULATION_EDITS[1:], "row 3: the cell A3 contains an unevaluated formula"),
        (FORMULA_SHEETS, [('Load="1"', 'Load="true"'), RECALCULATION_EDITS[1]], "A3 contains an unevaluated formula"),
        (FORMULA_SHEETS, [('Load="1"', "Load='1'"), RECALCULATION_EDITS[1]], "A3 contains an unevaluated formula"),
        (FORMULA_SHEETS, [('Load="1"', 'Load="false"'), RECALCULATION_EDITS[1]], {"a": [1, 0.3]}),
        ({"s": [*TABLE_ROWS, ["=SUM(A$2:A3)", "Total"]]}, RECALCULATION_EDITS, TABLE_COLUMNS),
        ({"s": [*TABLE_ROWS, ["=SUBTOTAL(109,Table1[a])"]]}, [], TABLE_COLUMNS),
        ({"s": [["a"], [0.3], [0.4], ["=1-SUM(A2:A3)"]]}, RECALCULATION_EDITS, {"a": [0.3, 0.4, 0.3]}),
        ({"one": TABLE_ROWS, "two": TABLE_ROWS}, [], "the sheets 'one', 'two' all contain data"),
        ({"s": [["a"], [1], ["#REF!"]]}, [], "row 3: the cell A3 contains the error #REF!"),
        ({"s": [["a"], [1], [datetime.date(2024, 1, 2)]]}, [], "row 3, column a: '2024-01-02' is not a number"),
        ({"s": TABLE_ROWS}, [("</sheetData>", "")], "cannot be read as a workbook"),
        (
            {"s": TABLE_ROWS},
            [("</worksheet>", lambda _: " " * (33 << 20) + "</worksheet>")],
            "uncompressed workbook exceeds 64 MB",
        ),
    ],
)
def test_workbook_is_read_completely_or_rejected(tmp_path, sheets, edits, expected):
    assert_design_result(write_workbook(tmp_path / "t.xlsx", sheets, *edits), expected)
