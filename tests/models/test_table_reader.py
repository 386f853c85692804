import csv

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cxrd_models.table_reader import read_table


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab,;"\t|\né').map(lambda text: f"<{text}>"), min_size=1), st.sampled_from(",;\t|"))
def test_read_table_round_trips_any_cell_with_any_separator(tmp_path, cells, separator):
    path = tmp_path / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "text"], *enumerate(cells)])
    assert [row.get_text("text") for row in read_table(path, ["id", "text"])] == cells
