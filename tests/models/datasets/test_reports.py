import json
import subprocess
import sys

import pytest

from cxrd_models.datasets.reports import Report, read_reports
from cxrd_models.errors import SetupError


@pytest.fixture
def read_table_text(tmp_path):
    def read(text, with_impressions=False):
        (tmp_path / "reports.csv").write_bytes(text.encode())
        return read_reports(tmp_path / "reports.csv", with_impressions=with_impressions)

    return read


def to_json_lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    "text",
    [
        'id,findings,impression\n007,"Edema, mild.\nMass.",Failure.\n',
        '\ufeffReport ID;Findings;Conclusion;\r\n007;"Edema, mild.\r\nMass.";Failure.;\r\n;;;\r\n',
        'Report,,\n,,\nid,findings,impression\n007,"FINDINGS: Edema, mild.\nMass.",IMPRESSION: Failure.\n',
        'uid\tReport Text\n007\t"History: Cough\nFindings\nEdema, mild.\nMass.\nImpression\nFailure."\n',
        'id,findings,impression,text\n007,NA,,"Edema, mild.\nMass. Impression: Failure."\n',
        'id,findings,impression\n007,"Edema, mild.\nMass.",Failure. Signed by Phantom\n\ufeffid,findings,impression',
        to_json_lines(
            {"id": "007", "findings": "Edema, mild.\nMass.\nImpression: Failure.", "impression": float("nan")}
        ),
        to_json_lines({"ID": "007", "Findings": ["Edema, mild.", "Mass."], "Impression": "Failure.", "notes": None}),
    ],
)
def test_read_reports_returns_same_report_for_every_table_format(read_table_text, text):
    [report] = read_table_text(text, with_impressions=True)
    assert report == Report("007", "Edema, mild.\nMass.", "Failure.", {"007"}, {}, report.line_number)


def test_read_reports_identifies_json_row_by_id_or_line_number(read_table_text):
    text = to_json_lines({"id": 0, "findings": "Edema."}, {"id": "1", "findings": ""}, {}, {"findings": None})

    reports = read_table_text(text)

    assert [(report.id, report.findings, report.study_identifiers) for report in reports] == [
        (0, "Edema.", {"0"}),
        ("1", "", {"1"}),
        (4, "", set()),
    ]


def test_read_reports_identifies_csv_row_by_first_line(read_table_text):
    reports = read_table_text('text\n"Edema.\nFindings\n"\n\nMass.')
    assert [(report.id, report.findings) for report in reports] == [(2, "Edema."), (6, "Mass.")]


def test_read_reports_returns_empty_list_for_table_without_rows(read_table_text):
    assert read_table_text("id,findings\n") == []


def test_read_reports_replaces_unpaired_surrogates(read_table_text):
    row = {"findings": "Edema \ud83d", "impression": ["Failure \ud83d"], "mrn": "\ud83d"}
    [report] = read_table_text(to_json_lines(row))
    assert (report.findings, report.impression, report.cells) == ("Edema ?", "Failure ?", {"patient_id": "?"})


def test_read_reports_returns_other_columns_and_study_identifiers(read_table_text):
    row = {"findings": "Edema.", "Accession #": "A1", "StudyInstanceUID": "1.2", "MRN": 7, "mesh": ["Œdema", "b"]}

    report, unidentified_report = read_table_text(to_json_lines(row, {"findings": "Mass.", "accession": "NULL"}))

    assert report.study_identifiers == {"A1", "1.2"}
    assert unidentified_report.study_identifiers == set()
    assert json.loads(report.cells["mesh"]) == row["mesh"]
    assert report.cells.keys() == {"accession_number", "study_instance_uid", "patient_id", "mesh"}


def test_read_reports_skips_incomplete_reports_with_one_warning(read_table_text, caplog):
    text = 'id,findings,impression\na,"Secret.\nSecret.",\nb,Edema.,Failure.\nc,,Secret.'

    reports = read_table_text(text, with_impressions=True)

    assert [report.id for report in reports] == ["b"]
    [warning] = caplog.messages
    assert warning.endswith(": 2 without findings or an impression (line 2, 5).")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,findings\n1,Secret.", "no report with both findings and an impression"),
        ("id,words\n1,Secret.", "no header row with the column findings"),
        ('id,words\n1,"Secret.\nFindings\nSecret."', "no header row"),
        ("FINDINGS:\nSecret.\nIMPRESSION:\nSecret.", "no header row"),
        ("id,findings\n1,Secret, secret.", "line 2: more cells than columns"),
        ('id,findings\n1,"Secret.\n2,Secret.', "not valid CSV"),
        (to_json_lines({"words": "Secret."}), "no `findings` or `report`"),
        (to_json_lines({"findings": {"lungs": "Secret."}}), "line 1: `findings` is not text"),
        (to_json_lines({"findings": "Secret.", "Findings": "Secret."}), "two columns named `findings`"),
        (json.dumps([{"findings": "Secret."}], indent=1), "line 1: not a JSON object"),
    ],
)
def test_read_reports_raises_without_report_text_for_invalid_table(read_table_text, text, message):
    with pytest.raises(SetupError, match=message) as error:
        read_table_text(text, with_impressions=True)
    assert "Secret" not in str(error.value)


def test_read_reports_names_path_when_table_is_missing(tmp_path):
    with pytest.raises(SetupError, match=r"absent\.csv cannot be read"):
        read_reports(tmp_path / "absent.csv", with_impressions=False)


@pytest.mark.slow
def test_reports_module_does_not_import_onnxruntime():
    script = "import sys, cxrd_models.datasets.reports; print('onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
