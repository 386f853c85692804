"""Dictations from the rows of a batch run's findings table."""

import json

import pytest
from pydicom import uid

from cxrd.batch.findings_table import FindingsTable
from cxrd.storage.database import dictations, instances
from cxrd_models.errors import SetupError
from tests.daemon.pipeline.harness import EFFUSION, IMAGE_IMPRESSION, NODULE, make_film

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value")


def run_with_table(harness, table_text, *films):
    """Process a table and `films`, and return each row's reason by line number."""
    path = harness.database.directory / "table"
    path.write_text(table_text)
    table = FindingsTable(path)
    with harness.database.transaction() as db:
        table.insert_dictations(db)
    harness.receive_together(*films)
    with harness.database.transaction() as db:
        json_lines = table.report_row_statuses(dictations.get_statuses(db), instances.get_patient_accession_pairs(db))
    return {row["line"]: row["reason"] for row in map(json.loads, json_lines.splitlines())}


def test_unmatched_rows_are_reported_with_line_and_reason(harness, caplog):
    expected_reasons = {
        f'9,A1,P1,,"{EFFUSION}\nIMPRESSION: Pneumothorax."': "drafted from",
        f"9,NA,NULL,,{NODULE}": "placeholder",
        f"9,42,P3,,{NODULE}": "leading zeros",
        f"9,A4,7,,{NODULE}": "leading zeros",
        f"9,1.2E+11,P3,,{NODULE}": "spreadsheet",
        f"9,A5,P5,,{NODULE}": "more than one study",
        f"9,A6,P6,SOUTH,{NODULE}": "another issuer",
        f"9,A7,P7,,{NODULE}": "different findings",
        f"9,A7,P7,NORTH,{EFFUSION}": "different findings",
        f"9,A8,P8,,{NODULE}": "no film",
        "9,A6,P6,NULL,NA": "no findings",
    }
    film_identifiers = ["A1 P1", "NA NULL", "0042 P3", "A4 007", "A5 P5", "A5 P5", "A6 P6", "A7 P7"]
    films = [
        make_film(
            AccessionNumber=accession_number,
            PatientID=patient_id,
            IssuerOfPatientID="NORTH",
            StudyInstanceUID=uid.generate_uid(),
        )
        for accession_number, patient_id in map(str.split, film_identifiers)
    ]

    reasons = run_with_table(harness, "\n".join(["id,Accession,MRN,Issuer,Findings", *expected_reasons]), *films)

    assert list(reasons) == [2, *range(4, 14)]
    for expected, actual in zip(expected_reasons.values(), reasons.values(), strict=True):
        assert expected in actual
    assert harness.impressions == [EFFUSION] + [IMAGE_IMPRESSION] * 7
    assert [job.report_impression for job in harness.worker.draft_jobs] == ["Pneumothorax."]
    assert "lines 5, 6, 7: held: a spreadsheet" in caplog.text


@pytest.mark.parametrize(
    ("cells", "impression"),
    [
        ({"status": "Preliminary", "final": "no"}, f"{EFFUSION} ?"),
        ({"status": "NA", "final": None}, f"{EFFUSION} ?"),
        ({"status": "F"}, ""),
        ({"Report Status": "corrected"}, ""),
        ({"final": True}, ""),
    ],
)
def test_row_ends_drafting_only_when_final(harness, cells, impression):
    row = {"accession_number": 1234, "patient_id": "P1", "findings": f"{EFFUSION} \ud800"} | cells

    run_with_table(harness, json.dumps(row), make_film(AccessionNumber="1234", PatientID="P1"))

    assert harness.impressions == [impression]


@pytest.mark.parametrize(
    ("table_text", "message"),
    [
        ("accession,findings\nA1,Clear.", "patient_id"),
        ('{"accession": "A1", "findings": "Clear."}', "patient_id"),
        ("accession,mrn\nA1,P1", "findings"),
        ("accession,mrn,findings,status\nA1,P1,Clear.,cancelled", "line 2: `status`"),
        ("accession,mrn,findings,final\nA1,P1,Clear.,Clear.", "line 2: `final`"),
    ],
)
def test_invalid_table_is_rejected_without_quoting_findings(harness, table_text, message):
    with pytest.raises(SetupError, match=message) as error:
        run_with_table(harness, table_text)

    assert "Clear" not in str(error.value)
