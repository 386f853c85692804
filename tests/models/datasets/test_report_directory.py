import os

import pytest

from cxrd_models.datasets.reports import read_reports
from tests.support.dictations import make_dataset, make_observer_context, make_text_item, make_text_sr
from tests.support.images import make_chest_film, save_dataset


def make_successor_attributes(predecessor):
    series = make_dataset(ReferencedSOPSequence=[make_dataset(ReferencedSOPInstanceUID=predecessor.SOPInstanceUID)])
    return {"PredecessorDocumentsSequence": [make_dataset(ReferencedSeriesSequence=[series])]}


def test_read_reports_returns_reports_and_counts_other_files_in_directory(tmp_path, caplog):
    film = make_chest_film(1)
    sr_path = save_dataset(make_text_sr("Edema.", film, impression="Failure."), tmp_path / "2024" / "SR1.txt")
    device_content = [*make_observer_context("Device"), make_text_item("Finding", "Mass.")]
    save_dataset(make_text_sr("Mass.", ContentSequence=device_content), tmp_path / "ai.dcm")
    save_dataset(film, tmp_path / "film.dcm")
    content_by_name = {
        "a": b"\xef\xbb\xbfAccession #: A7\r\nFINDINGS: Mass.\r\nIMPRESSION: Cancer.\r\n",
        "b - Copy.txt": b"Accession: A7\nFindings: Mass. Impression: Cancer.",
        "normal1.txt": b"Accession: XXXX\nLungs clear, heart normal\n",
        "normal2.txt": b"Accession: XXXX\nLungs clear, heart normal\n",
        "Secret.txt": "Findings: 2 ± 1 cm".encode("cp1252"),
        "README": b"Exported on Monday.",
        "table.csv": b"id,findings\n1,Edema.",
        "truncated.dcm": sr_path.read_bytes()[:-9],
        ".DS_Store": b"\0",
    }
    for name, content in content_by_name.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")

    reports = read_reports(tmp_path, with_impressions=False)

    assert [
        (report.id, report.findings, report.impression, report.study_identifiers - {report.id}) for report in reports
    ] == [
        ("2024/SR1.txt", "Edema.", "Failure.", {film.AccessionNumber, film.StudyInstanceUID}),
        ("a", "Mass.", "Cancer.", {"A7"}),
        ("normal1.txt", "Lungs clear, heart normal", "", set()),
        ("normal2.txt", "Lungs clear, heart normal", "", set()),
    ]
    assert reports[0].cells["patient_id"] == film.PatientID
    [warning] = caplog.messages
    assert set(warning.rpartition(": ")[2].rstrip(".").split("; ")) == {
        "1 hidden",
        "4 not a text report or SR",
        "1 not UTF-8 text",
        "1 written by a device",
        "1 unreadable or damaged",
        "1 superseded or duplicate",
    }


@pytest.mark.parametrize(
    "make_latest_attributes",
    [
        pytest.param(make_successor_attributes, id="successor"),
        pytest.param(lambda _: {"final": True, "ContentTime": "080000"}, id="final"),
        pytest.param(lambda _: {"ContentDate": "20240507"}, id="newer"),
    ],
)
@pytest.mark.parametrize(("superseded_name", "latest_name"), [("a", "b"), ("b", "a")])
def test_read_reports_returns_only_latest_sr_of_study(
    tmp_path, caplog, make_latest_attributes, superseded_name, latest_name
):
    film = make_chest_film()
    superseded = make_text_sr("Left effusion.", film)
    save_dataset(superseded, tmp_path / superseded_name)
    save_dataset(make_text_sr("Right effusion.", film, **make_latest_attributes(superseded)), tmp_path / latest_name)

    [report] = read_reports(tmp_path, with_impressions=False)

    assert (report.id, report.findings) == (latest_name, "Right effusion.")
    assert "1 superseded" in caplog.text


def test_read_reports_appends_separate_addendum_only_to_same_patients_report(tmp_path):
    film = make_chest_film()
    original = make_text_sr("Edema.", film, impression="Failure.", final=True)
    addendum = make_text_sr("ADDENDUM: Small pneumothorax.", film, final=True, **make_successor_attributes(original))
    save_dataset(original, tmp_path / "a")
    save_dataset(addendum, tmp_path / "b")
    save_dataset(make_text_sr("Mass.", film, impression="Cancer.", PatientID="OTHER"), tmp_path / "c")

    reports = read_reports(tmp_path, with_impressions=True)

    assert [(report.findings, report.impression) for report in reports] == [
        ("Edema.\nAddendum: Small pneumothorax.", "Failure."),
        ("Mass.", "Cancer."),
    ]


def test_read_reports_appends_only_newer_addendum_even_if_it_is_a_substring(tmp_path):
    film = make_chest_film()
    save_dataset(make_text_sr("ADDENDUM: Mass.", film, ContentTime="08"), tmp_path / "a")
    save_dataset(make_text_sr("No left effusion.", film, ContentTime="09"), tmp_path / "b")
    save_dataset(make_text_sr("ADDENDUM: left effusion.", film, ContentTime="10"), tmp_path / "c")

    [report] = read_reports(tmp_path, with_impressions=False)

    assert report.findings == "No left effusion.\nAddendum: left effusion."
