import csv
import io

import numpy as np
import pytest
from msgspec.json import encode

from tcpforensics.export.columns import TableWriter
from tcpforensics.export.serialization import encode_csv_row, encode_csv_rows, format_csv
from tcpforensics.export.tables import Column, Table


def test_csv_strings_round_trip():
    cells = ["a,b", 'a"b', "a\nb", "a\rb", "null", "", "é", "\udcff"]
    assert list(csv.reader(io.StringIO(format_csv([cells], False), newline=""))) == [cells]


def test_csv_row_encodes_nulls_numbers_and_formulas():
    cells = [None, float("nan"), float("inf"), True, 1, -1.5, "=1+1"]
    assert encode_csv_row(cells) == b",,,true,1,-1.5,'=1+1"


@pytest.mark.parametrize("text", ["[fd00::1]:80", "", None, "null", "a,b", 'a"b', "-1", "=1", "é", "a\nb", "]"])
def test_csv_batch_equals_its_rows(text):
    table = Table("rows", Column("text", str | None, "", ""), Column("value", float | None, "", ""))
    rows = [(text, None), ("a", float("nan")), (text, -1.5)]
    assert encode_csv_rows(table, list(zip(*rows, strict=True))) == list(map(encode_csv_row, rows))


@pytest.mark.parametrize("extra", [[], [3e-6], [-1e-9], [1e17, np.inf]])
def test_fixed_point_cells_equal_the_shortest_form_of_the_rounded_float(extra):
    rng = np.random.default_rng(1)
    values = rng.choice([-1, 1], 300) * 10 ** rng.uniform(-4, 8, 300)
    values = np.array([*values, *values.round(), 0, 1e-5, 10, 0.5, np.nan, *extra]) + 0.0
    TableWriter(file := io.BytesIO(), "csv", Table("rows", Column("value", float, "", ""))).write({"value": values})
    expected = [b"" if np.isnan(value) else encode(value) for value in values.round(6).tolist()]
    assert file.getvalue().splitlines()[1:] == expected
