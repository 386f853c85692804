"""The columns that make a batch's results a table for `evaluate scorer` and `adapt scorer`."""

from pathlib import Path

import pytest

from tests.support.batch import read_results_csv, save_image_file
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset

pytestmark = pytest.mark.slow

HEADER_KEYS = ("accession_number", "patient_id", "study_date", "view")


def test_results_have_identifiers_and_final_report(batch, tmp_path):
    signed, archived, unsigned, tabulated = (make_chest_film(seed, StudyDate="20240506") for seed in range(1, 5))
    unsigned.update({"PatientID": "=1+1", "StudyDate": "", "ViewPosition": ""})
    inputs = {
        "signed": signed,
        "signed-lateral": make_chest_film(1, StudyInstanceUID=signed.StudyInstanceUID, ViewPosition="LL"),
        "signed-sr": make_text_sr("The lungs are clear.", signed, impression="No pneumonia.", final=True),
        "archived": archived,
        "archived-sr": make_text_sr(
            "", archived, impression='Left "basal", pneumonia.', CompletionFlag="COMPLETE", PreliminaryFlag=None
        ),
        "unsigned": unsigned,
        "unsigned-sr": make_text_sr("Right lower lobe pneumonia.", unsigned),
        "tabulated": tabulated,
    }
    for name, dataset in inputs.items():
        save_dataset(dataset, tmp_path / "in" / name)
    save_image_file(tmp_path / "in/film.png")
    table = "accession,mrn,findings,impression,status\nACC000004,PHANTOM0004,Right basal opacity.,Pneumonia.,final\n"
    (tmp_path / "table.csv").write_text(table)

    results = batch.run("in", findings_path=Path("table.csv"))

    assert [results["in/signed"][key] for key in HEADER_KEYS] == ["ACC000001", "PHANTOM0001", "2024-05-06", "PA"]
    assert [results["in/unsigned"][key] for key in HEADER_KEYS] == ["ACC000003", "=1+1", None, None]
    assert [results["in/film.png"][key] for key in HEADER_KEYS] == [None] * 4
    rows = read_results_csv(tmp_path / "out")
    assert rows["in/unsigned"]["patient_id"] == "'=1+1"
    assert rows["in/signed-lateral"]["view"] == "LL"
    assert {row["file"]: (row["report_status"], row["report"]) for row in rows.values()} == {
        f"{tmp_path}/in/signed": ("final", "FINDINGS:\nThe lungs are clear.\nIMPRESSION:\nNo pneumonia."),
        f"{tmp_path}/in/archived": ("unverified", 'IMPRESSION:\nLeft "basal", pneumonia.'),
        f"{tmp_path}/in/tabulated": ("final", "FINDINGS:\nRight basal opacity.\nIMPRESSION:\nPneumonia."),
        f"{tmp_path}/in/unsigned": ("", ""),
        f"{tmp_path}/in/film.png": ("", ""),
        "": ("", ""),
    }
