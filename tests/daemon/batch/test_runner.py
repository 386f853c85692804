"""The inputs, outputs and reruns of a batch, with the worker in the test's process."""

import csv
import json
import os
import shutil

import pytest
from pydicom import dcmread
from pydicom.fileset import FileSet

from cxrd.reports import report_text
from cxrd_models.bundle.reader import Bundle
from tests.support.batch import GERMAN_FINDINGS, get_statuses, read_results_csv, save_image_file
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.requirements import require_shared_path


def read_report_text(tmp_path, result):
    _, basic_text_report = result["reports"]
    return report_text(dcmread(tmp_path / "out" / basic_text_report))


def read_file_states(directory):
    return {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in directory.iterdir()}


def test_batch_writes_score_per_film_and_reports_per_study(batch, tmp_path, study_films, scores_by_seed):
    for name, film in zip("abz", study_films, strict=True):
        save_dataset(film, tmp_path / "in" / name)
    shutil.copy(tmp_path / "in/a", tmp_path / "in/copy")
    save_dataset(make_chest_film(7), tmp_path / "in/m")
    original_inputs = read_file_states(tmp_path / "in")

    results = batch.run("./in/", "in/a")

    assert [results[f"./in/{name}"]["pneumonia"]["score"] for name in "abz"] == list(scores_by_seed.values())
    assert results["./in/copy"] == results["./in/a"] | {"source": "./in/copy"}
    assert results["./in/a"]["reports"] == results["./in/z"]["reports"] != results["./in/m"]["reports"]
    assert len(results) == 5
    assert len(list((tmp_path / "out/reports").iterdir())) == 4
    assert read_file_states(tmp_path / "in") == original_inputs
    assert (tmp_path / "out").stat().st_mode & 0o077 == 0


def test_results_csv_escapes_formulas_and_marks_unscored_files_not_assessed(batch, tmp_path):
    film = make_chest_film()
    save_dataset(film, tmp_path / "=1+1")
    save_dataset(make_text_sr("Small left pleural effusion.", film), tmp_path / "sr")
    os.truncate(save_dataset(make_chest_film(2), tmp_path / "truncated"), 60000)

    result = batch.run("=1+1", "sr", "truncated")["=1+1"]

    rows = read_results_csv(tmp_path / "out")
    assert set(rows) == {"'=1+1", "sr", "truncated"}
    scored_row = rows.pop("'=1+1")
    assert scored_row["pneumonia"] == ("positive" if result["pneumonia"]["present"] else "negative")
    assert float(scored_row["pneumonia_score"]) == result["pneumonia"]["score"]
    assert scored_row["impression"] == result["impression"]
    assert scored_row["drafted_from"] == "findings"
    assert scored_row["reports"].split() == result["reports"]
    assert scored_row["fracture"] == "not assessed"
    for row in rows.values():
        assert (row["pneumonia"], row["pneumonia_score"], row["drafted_from"]) == ("not assessed", "", "")
        assert row["reason"]


def test_outputs_are_private_when_output_directory_is_world_readable(batch, tmp_path):
    (tmp_path / "out").mkdir(mode=0o755)
    batch.run(save_dataset(make_chest_film(), tmp_path / "film"))
    assert {path.stat().st_mode & 0o007 for path in (tmp_path / "out").rglob("*")} == {0}


def test_batch_scores_films_and_skips_viewer_files_in_cd_export(batch, tmp_path):
    file_set = FileSet()
    file_set.add(make_chest_film())
    file_set.write(tmp_path / "in/cd")
    save_image_file(tmp_path / "in/cd/AUTORUN/logo.png")
    (tmp_path / "in/cd/README.TXT").write_text("Insert the disc.")
    for name in ("loose.png", "loose.jpg"):
        save_image_file(tmp_path / "in" / name)

    results = batch.run("in")

    assert get_statuses(results) == {
        "in/cd/DICOMDIR": "skipped",
        "in/cd/README.TXT": "skipped",
        "in/cd/AUTORUN/logo.png": "skipped",
        "in/cd/PT000000/ST000000/SE000000/IM000000": "scored",
        "in/loose.png": "scored",
        "in/loose.jpg": "scored",
    }
    assert "viewer" in results["in/cd/AUTORUN/logo.png"]["reason"]
    png_result = results["in/loose.png"]
    assert (png_result["sop_instance_uid"], png_result["study_instance_uid"], png_result["reports"]) == (None, None, [])


def test_rerun_follows_changed_inputs_and_bundle(batch, tmp_path, study_films, other_bundle):
    def find_other_bundle_mentions(results):
        short_id = Bundle(other_bundle).provenance.bundle_id[:12].encode()
        paths = [tmp_path / "out" / name for result in results.values() for name in result["reports"]]
        return {short_id in path.read_bytes() for path in paths}

    for name, film in zip("abz", study_films, strict=True):
        save_dataset(film, tmp_path / "in" / name)
    other_path = save_dataset(make_chest_film(7), tmp_path / "in/other")
    first_results = batch.run(".")
    shutil.rmtree(tmp_path / "out/reports")
    assert batch.run(".") == first_results

    (tmp_path / "in/z").unlink()
    original_stat = other_path.stat()
    save_dataset(make_chest_film(8), other_path)
    os.utime(other_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    results = batch.run(".")
    assert set(results) == {"./in/a", "./in/b", "./in/other"}
    assert results["./in/other"]["pneumonia"] != first_results["./in/other"]["pneumonia"]
    assert results["./in/a"]["reports"] != first_results["./in/a"]["reports"]
    revised_report = dcmread(tmp_path / "out" / results["./in/a"]["reports"][0])
    assert study_films[2].SOPInstanceUID not in str(revised_report)

    assert find_other_bundle_mentions(results) == {False}
    assert find_other_bundle_mentions(batch.run(".", bundle=other_bundle)) == {True}


@pytest.fixture
def findings_path(tmp_path):
    """A findings table, beside four films and three SRs in "in".

    Film 0 has a preliminary SR, film 1 a final SR, film 2 a table row, and film 3 a table row in German.
    """
    films = [make_chest_film(seed) for seed in range(4)]
    for seed, film in enumerate(films):
        save_dataset(film, tmp_path / f"in/{seed}")
    save_dataset(make_text_sr("Right lower lobe pneumonia.", films[0]), tmp_path / "in/-sorts-first")
    save_dataset(make_text_sr("Left rib fracture.", films[1], final=True), tmp_path / "in/final")
    save_dataset(make_text_sr("The lungs are clear.", make_chest_film(9)), tmp_path / "in/unmatched")
    path = tmp_path / "table.csv"
    path.write_text(
        "accession_number,patient_id,findings\n"
        "ACC000002,PHANTOM0002,Large left pneumothorax. No pneumonia.\n"
        f"ACC000003,PHANTOM0003,{GERMAN_FINDINGS}\n"
        "ACC000003,PHANTOM0002,Large right pleural effusion.\n"
    )
    return path


def test_findings_from_srs_and_table_reach_results_and_reports(batch, tmp_path, findings_path):
    results = batch.run("in", findings_path=findings_path)

    assert len(list((tmp_path / "out/reports").iterdir())) == 8
    assert [results[f"in/{seed}"]["from_findings"] for seed in range(4)] == [True, False, True, False]
    assert "left pneumothorax" in results["in/2"]["impression"].lower()
    assert "Large left pneumothorax" in str([sentence["evidence"] for sentence in results["in/2"]["sentences"]])
    for result, is_pneumonia_dictated in [(results["in/0"], True), (results["in/2"], False)]:
        assert bool(result["disagreements"]) == (result["pneumonia"]["present"] != is_pneumonia_dictated)
        for expected_text in [result["impression"], *result["disagreements"], "dictated findings"]:
            assert expected_text in read_report_text(tmp_path, result)
    assert results["in/1"]["impression"] is None
    assert "Impression" not in read_report_text(tmp_path, results["in/1"])
    for result, expected_text in [(results["in/1"], "final report"), (results["in/3"], "English")]:
        assert expected_text in result["notes"][-1]
        assert result["notes"][-1] in read_report_text(tmp_path, result)
    for name, expected_text in {"-sorts-first": "drafted from", "final": "final report", "unmatched": "held"}.items():
        assert results[f"in/{name}"]["status"] == "skipped"
        assert expected_text in results[f"in/{name}"]["reason"]


def test_unused_findings_are_logged_without_patient_data(batch, tmp_path, findings_path):
    batch.run("in", findings_path=findings_path)

    for expected_text in ("line 3: these findings are declined", "line 4: held", "1 SR in"):
        assert expected_text in batch.log
    assert [text for text in ("ACC0", "PHANTOM", "pneumo", "Erguss") if text in batch.log] == []
    rows = map(json.loads, (tmp_path / "out/table-rows.jsonl").read_text().splitlines())
    assert [(row["line"], row["used"]) for row in rows] == [(2, True), (3, False), (4, False)]


def test_rerun_keeps_unchanged_findings_and_drops_removed_ones(batch, tmp_path, findings_path):
    output_paths = [tmp_path / "out/results.jsonl", tmp_path / "out/table-rows.jsonl"]
    batch.run("in", findings_path=findings_path)
    first_outputs = [path.read_bytes() for path in output_paths]
    batch.run("in", findings_path=findings_path)
    assert [path.read_bytes() for path in output_paths] == first_outputs

    (tmp_path / "in/-sorts-first").unlink()
    (tmp_path / "in/final").unlink()
    results = batch.run("in")
    for seed in range(4):
        result = results[f"in/{seed}"]
        assert (result["from_findings"], result["notes"][1:]) == (False, [])  # the first lists what was assessed
        assert result["impression"] in read_report_text(tmp_path, result)
    assert not (tmp_path / "out/table-rows.jsonl").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_batch_classifies_third_party_files(batch):
    directory = require_shared_path("data/dicom")
    with (directory / "files.csv").open() as file:
        kind_by_name = {row["file"]: row["kind"] for row in csv.DictReader(file)}
    statuses_by_kind = {
        "frontal_chest": {"scored"},
        "not_radiograph": {"skipped"},
        "no_usable_pixels": {"skipped", "failed"},
    }

    results = batch.run(directory)

    assert set(results) == {str(path) for path in directory.iterdir()}
    for name, kind in kind_by_name.items():
        assert results[str(directory / name)]["status"] in statuses_by_kind.get(kind, {"scored", "skipped"}), name
    first, second = (results[str(directory / f"udacity_test{number}.dcm")] for number in (1, 2))  # they share UIDs
    assert first["pneumonia"] != second["pneumonia"]
    assert first["reports"] != second["reports"]
