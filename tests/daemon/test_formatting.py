import csv

import pytest

from cxrd.formatting import write_csv


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", " \t=cmd|' /C calc'!A0", "\r=1"])
def test_write_csv_escapes_only_cells_that_start_a_formula(tmp_path, formula):
    path = tmp_path / "table.csv"
    write_csv(path, ["formula", "number", "text"], [[formula, -0.5, "a;=1,\n=2"]])
    with path.open(encoding="utf-8-sig", newline="") as file:
        _, row = csv.reader(file)
    assert row == [f"'{formula}", "-0.5", "a;=1,\n=2"]
