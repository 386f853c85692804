"""Released names of drafting: a bundle's drafter data files, report columns, and the output of `evaluate drafter`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.reports import read_reports
from cxrd_models.drafting.grounding.findings import ParsedFindings
from cxrd_models.drafting.grounding.lexicon import Lexicon
from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.retrieval import Retriever, write_corpus
from cxrd_models.drafting.templates import TextTemplates
from cxrd_models.evaluation.drafter.evaluation import run_evaluation
from tests.support.images import make_chest_film, save_dataset

CORPUS_ROW = {
    "id": "site-1",
    "origin": "site",
    "study": ["A1"],
    "observations": "Edema",
    "findings": "Mild edema.",
    "impression": "Edema.",
}


def split_names(names):
    return set(names.split())


def test_lexicon_keys(tmp_path):
    """A site's copy of the released file has other tables too. They are accepted."""
    released = (Path(__file__).parent / "bundle_1/bundle/drafter/lexicon.toml").read_text("utf-8")
    extended = released.replace("[terms.acute]\n", '[terms.acute]\nspine = "spondylosis"\n').replace(
        "[terms.important]\n", '[terms.important]\naorta = "(tortuous|unfolded) aorta"\n'
    )
    (tmp_path / "lexicon.toml").write_text(extended, "utf-8")

    findings = ParsedFindings("Lungs clear. Unfolded aorta. Spondylosis.", Lexicon(tmp_path / "lexicon.toml"))

    assert [passage.text for passage in findings.passages] == ["Spondylosis.", "Unfolded aorta."]


def test_wording_keys(tmp_path):
    (tmp_path / "wording.toml").write_text("""
        mid_m = { role = "a", task = "b", present = "c", absent = "d", percentage = "e" }
        observations.Edema = { name = "f", terms = ["g"] }
        [findings]
        all_clear = "h"
        otherwise = "i"
        only_image = "j"
        only_findings = "k"
        masked = "l"
        illegible = "m"
        [image]
        finding = "n"
        scope = "o"
        present = { default = "p", patterns = ["q"] }
        absent = { default = "r", patterns = ["s"] }
    """)

    loaded = TextTemplates.load(tmp_path).model_dump(mode="json", by_alias=True)

    assert loaded == tomllib.loads((tmp_path / "wording.toml").read_text())


def test_corpus_files_are_written_in_format_1(tmp_path):
    example = CorpusExample(
        "site-1", "site", DraftInput("Mild edema.", {"Edema": 1.0}, {}, frozenset({"A1"})), "Edema."
    )

    write_corpus(tmp_path, [example])

    assert {path.name for path in tmp_path.iterdir()} == {"corpus.jsonl", "corpus_index.npz"}
    assert (tmp_path / "corpus.jsonl").read_text() == json.dumps(CORPUS_ROW) + "\n"
    with np.load(tmp_path / "corpus_index.npz") as index:
        assert index.files == ["terms", "offsets", "data", "indices", "indptr"]
        assert json.loads(index["terms"].tobytes()) == ["mild", "edema"]


def test_corpus_files_of_format_1_are_read(tmp_path):
    line = json.dumps(CORPUS_ROW) + "\n"
    (tmp_path / "corpus.jsonl").write_text(line)
    np.savez(
        tmp_path / "corpus_index.npz",
        terms=np.frombuffer(b'["mild", "edema"]', np.uint8),
        offsets=[0, len(line)],
        data=np.array([0.1, 0.1], np.float32),
        indices=np.array([0, 0], np.int32),
        indptr=np.array([0, 1, 2], np.int64),
    )

    [example] = Retriever(tmp_path).find_nearest(DraftInput("Edema."), 2)

    assert (example.id, example.origin, example.impression) == ("site-1", "site", "Edema.")
    assert example.draft_input.findings == "Mild edema."
    assert example.draft_input.study_identifiers == {"A1"}
    assert example.draft_input.description["Edema"] == 1


def read_row(directory, row):
    (directory / "reports.jsonl").write_text(json.dumps(row))
    [report] = read_reports(directory / "reports.jsonl", with_impressions=False)
    return report


def test_report_id_columns(tmp_path):
    for column in ("id", "report id", "reportid", "uid", "study id", "exam id", "case id", "note id"):
        assert read_row(tmp_path, {column: "R1", "findings": "Edema."}).id == "R1"


def test_report_findings_columns(tmp_path):
    for column in ("findings", "finding", "findings text", "report findings", "section findings"):
        assert read_row(tmp_path, {column: "Edema."}).findings == "Edema."


def test_report_impression_columns(tmp_path):
    for column in (
        *("impression", "impressions", "impression text", "report impression", "section impression"),
        *("conclusion", "conclusions", "opinion", "summary"),
    ):
        assert read_row(tmp_path, {"findings": "Edema.", column: "Failure."}).impression == "Failure."


def test_report_full_text_columns(tmp_path):
    for column in (
        *("report", "report text", "reporttext", "full report", "radiology report"),
        *("report body", "result text", "text", "narrative", "body"),
    ):
        report = read_row(tmp_path, {column: "Findings: Edema. Impression: Failure."})
        assert (report.findings, report.impression) == ("Edema.", "Failure.")


@pytest.mark.parametrize(
    ("name", "synonyms"),
    [
        ("accession_number", ["accession", "accessionnumber", "accession no", "accession num", "acc", "acc no"]),
        ("study_instance_uid", ["studyinstanceuid", "study uid", "studyuid"]),
        ("patient_id", ["patientid", "mrn", "medical record number"]),
        ("issuer_of_patient_id", ["issuerofpatientid", "issuer"]),
    ],
)
def test_report_identifier_columns(tmp_path, name, synonyms):
    for column in (name, *synonyms):
        assert read_row(tmp_path, {"findings": "Edema.", column: "X1"}).cells == {name: "X1"}


SYSTEMS = [
    *("bundle", "model_before_guard", "model_after_guard", "retrieval_and_guard", "guard_alone"),
    *("abnormal_sentences", "nearest_report", "constant", "radiologist"),
]
VARIANTS = ["model", "without_text", "without_image", "without_text_and_image", "0_shot", "1_shot"]
EXPERIMENT_SYSTEMS = ["bundle", *(f"{name}_{stage}_guard" for name in VARIANTS for stage in ("before", "after"))]
MASK_RATES = ["0", "0.1", "0.3", "0.5"]
SYSTEM_KEYS = split_names("rouge_l label_f1 invented contradicted kept kept_by_mesh guard_changed sentences declined")
DRAFT_KEYS = split_names(
    "impression reason rouge_l invented contradicted dropped dropped_by_mesh guard_changed sources"
)
FRACTION_KEYS = {"count", "of", "share"}


@pytest.fixture(scope="module")
def evaluation_directory(tiny_bundle, tmp_path_factory):
    directory = tmp_path_factory.mktemp("drafter-evaluation")
    save_dataset(make_chest_film(0), directory / "film.dcm")
    row = {
        "id": "R1",
        "findings": "There is a small left pleural effusion. The lungs are otherwise clear.",
        "impression": "Small left effusion.",
        "mesh": ["Pleural Effusion/left/small"],
        "film": "film.dcm",
    }
    (directory / "reports.jsonl").write_text(json.dumps(row))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cxrd_models.evaluation.metrics.BOOTSTRAP_RESAMPLE_COUNT", 10)  # for speed
        run_evaluation(directory / "reports.jsonl", Bundle(tiny_bundle), directory / "output", 1)
    return directory / "output"


def test_evaluate_drafter_file_names(evaluation_directory):
    names = {path.name for path in evaluation_directory.iterdir()}
    assert names == {"evaluation.json", "evaluation.html", "drafts.jsonl"}


def test_evaluate_drafter_json_keys(evaluation_directory):
    result = json.loads((evaluation_directory / "evaluation.json").read_text())

    assert result.keys() >= split_names(
        "bundle reports warnings systems experiments labeller flagged flagged_when_masked worst"
    )
    assert result["bundle"].keys() == split_names("bundle_id recipe scorer drafter caveat method")
    assert result["bundle"]["method"].keys() == split_names(
        "prompt description shots text image candidates prompt_tokens max_new_tokens"
    )
    assert result["reports"] == {"all": 1, "non_normal": 1, "unseen": 1, "with_mesh": 1, "with_film": 1, "sample": 1}
    assert result["labeller"].keys() == {"reports", "micro", "labels", "sides"}
    assert result["worst"][0].keys() == DRAFT_KEYS | {"id", "findings", "reference"}
    assert list(result["systems"]) == SYSTEMS
    assert list(result["experiments"]) == EXPERIMENT_SYSTEMS
    assert list(result["experiments"]["bundle"]) == MASK_RATES
    assert result["experiments"]["bundle"]["0.5"].keys() >= SYSTEM_KEYS | {"share_of_unmasked"}


def test_evaluate_drafter_metric_keys(evaluation_directory):
    metrics = json.loads((evaluation_directory / "evaluation.json").read_text())["systems"]["bundle"]

    assert metrics.keys() >= SYSTEM_KEYS
    assert list(metrics["rouge_l"]) == ["all", "non_normal", "unseen"]
    assert metrics["rouge_l"]["all"].keys() == {"mean", "interval"}
    assert metrics["label_f1"]["micro"].keys() == {"support", "precision", "recall", "f1"}
    diseases = ["cardiomegaly", "edema", "consolidation", "atelectasis", "pleural effusion"]
    assert list(metrics["label_f1"]["labels"]) == diseases
    for name in ("invented", "contradicted", "guard_changed"):
        assert metrics[name].keys() == FRACTION_KEYS
    for name in ("kept", "kept_by_mesh"):
        assert metrics[name].keys() == FRACTION_KEYS | {"findings"}
        assert list(metrics[name]["findings"]) == [
            *("pneumothorax", "effusion", "consolidation or opacity", "edema"),
            *("cardiomegaly", "mass or nodule", "fracture", "misplaced device"),
        ]


def test_evaluate_drafter_drafts_jsonl_keys(evaluation_directory):
    line = json.loads((evaluation_directory / "drafts.jsonl").read_text())

    assert line.keys() == split_names("id findings reference non_normal unseen systems experiments")
    assert list(line["systems"]) == SYSTEMS
    assert line["systems"]["bundle"].keys() == DRAFT_KEYS
    assert list(line["experiments"]) == MASK_RATES
    assert line["experiments"]["0.5"].keys() == {"findings", "systems"}
    assert list(line["experiments"]["0.5"]["systems"]) == EXPERIMENT_SYSTEMS
