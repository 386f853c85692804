import json
import stat
from collections import Counter

import pytest
from rouge_score.rouge_scorer import RougeScorer
from typer.testing import CliRunner

from cxrd.cli import app
from cxrd_models.adaptation.drafter import adapt_corpus
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.cohort import track_silently
from cxrd_models.datasets.reports import read_reports
from cxrd_models.drafting.drafter import Drafter
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.prompt_builder import PromptBuilder
from cxrd_models.errors import SetupError
from cxrd_models.evaluation.drafter.evaluation import format_summary, run_evaluation
from cxrd_models.evaluation.drafter.films import describe_films
from cxrd_models.results import Draft
from tests.support.images import make_chest_film, save_dataset

NORMAL_FINDINGS = "The lungs are clear. There is no pleural effusion or pneumothorax. The heart is normal in size."
NORMAL_REPORT = {
    "id": "<b>a",
    "findings": NORMAL_FINDINGS,
    "impression": "No acute disease. <script>x</script>",
    "mesh": ["normal"],
}
EFFUSION_REPORT = {
    "id": "b",
    "findings": "There is a small left pleural effusion. The lungs are otherwise clear. There is no pneumothorax.",
    "impression": "Small left effusion.",
    "mesh": ["Pleural Effusion/left/small"],
}
PNEUMOTHORAX_REPORT = {
    "id": "c",
    "findings": "The heart is enlarged. There is a large right pneumothorax. There is no pleural effusion.",
    "impression": "Cardiomegaly and a large right pneumothorax.",
}
GERMAN_REPORT = {
    "id": "d",
    "findings": "Die Lunge ist beidseits frei, kein Erguss und kein Infiltrat.",
    "impression": "Normal.",
}
ENGLISH_REPORTS = [NORMAL_REPORT, EFFUSION_REPORT, PNEUMOTHORAX_REPORT]


def write_reports(directory, reports):
    path = directory / "reports.jsonl"
    path.write_text("".join(json.dumps(report) + "\n" for report in reports))
    return path


def read_drafts(output_directory):
    return [json.loads(line) for line in (output_directory / "drafts.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def _reduce_bootstrap_resamples(monkeypatch):
    """One evaluation computes over 100 intervals, which would take most of each test's time."""
    monkeypatch.setattr("cxrd_models.evaluation.metrics.BOOTSTRAP_RESAMPLE_COUNT", 50)


@pytest.fixture(scope="module")
def tiny_drafter(tiny_bundle):
    return Drafter.load(Bundle(tiny_bundle))


@pytest.fixture
def bundle(tiny_bundle, tiny_drafter, monkeypatch):
    """The tiny bundle, whose drafter is loaded only once for the module."""
    load_drafter = Drafter.load
    monkeypatch.setattr(
        Drafter, "load", lambda bundle: tiny_drafter if bundle.path == tiny_bundle else load_drafter(bundle)
    )
    return Bundle(tiny_bundle)


@pytest.fixture
def prompt_counts(monkeypatch):
    """Replace the model with one that always writes the same sentence, and count how often it gets each prompt."""
    counts = Counter()

    def generate_text(_, context):
        counts.update([context.prompt])
        return "Small right pleural effusion."

    monkeypatch.setattr(Drafter, "generate_text", generate_text)
    return counts


def test_command_evaluates_daemon_drafts_and_writes_private_files(bundle, tiny_drafter, tmp_path, caplog):
    output_directory = tmp_path / "output"
    output_directory.mkdir()
    (output_directory / "evaluation.html").touch(mode=0o644)
    reports_path = write_reports(tmp_path, [*ENGLISH_REPORTS, GERMAN_REPORT])
    arguments = [reports_path, "--bundle", bundle.path, "--out", output_directory, "--sample", 1]

    result = CliRunner().invoke(app, ["evaluate", "drafter", *map(str, arguments)])

    assert result.exit_code == 0, result.output
    expected_drafts = [
        tiny_drafter.draft_impression(DraftInput.from_report(report["findings"])).impression
        for report in ENGLISH_REPORTS
    ]
    actual_drafts = [line["systems"]["bundle"]["impression"] for line in read_drafts(output_directory)]
    assert actual_drafts == [*expected_drafts, None]

    normal_score, *non_normal_scores = (
        RougeScorer(["rougeL"]).score(report["impression"], draft)["rougeL"].fmeasure
        for report, draft in zip(ENGLISH_REPORTS, expected_drafts, strict=True)
    )
    rouge_l = json.loads((output_directory / "evaluation.json").read_text())["systems"]["bundle"]["rouge_l"]
    assert rouge_l["all"]["mean"] == pytest.approx((normal_score + sum(non_normal_scores)) / 4, abs=1e-4)
    assert rouge_l["non_normal"]["interval"] == pytest.approx(sorted(non_normal_scores), abs=1e-4)

    assert f"{rouge_l['all']['mean']:.3f}" in result.stdout
    assert "declined 1" in result.stdout
    assert "effusion" not in result.stdout + result.stderr + caplog.text
    assert [stat.S_IMODE(path.stat().st_mode) for path in output_directory.iterdir()] == [0o600] * 3

    page = (output_directory / "evaluation.html").read_text()
    assert "&lt;b&gt;a" in page
    assert not any(markup in page for markup in ("<b>", "<script", "src=", "href="))
    assert "The image ablations do not apply" in page


def test_evaluation_counts_inventions_only_before_guard(bundle, tmp_path, prompt_counts):
    result = run_evaluation(write_reports(tmp_path, ENGLISH_REPORTS), bundle, tmp_path, sample_size=3)

    systems = result["systems"]
    invented_and_kept = {
        name: (metrics["invented"]["count"], metrics["kept"]["count"]) for name, metrics in systems.items()
    }
    assert invented_and_kept["model_before_guard"] == (3, 1)
    for name in ("bundle", "model_after_guard", "abnormal_sentences"):
        assert invented_and_kept[name] == (0, 3)
    assert invented_and_kept["constant"] == (0, 0)
    ungrounded = systems["model_before_guard"]
    assert ungrounded["label_f1"]["micro"] == {"support": 2, "precision": 0.3333, "recall": 0.5, "f1": 0.4}
    assert ungrounded["kept_by_mesh"]["of"] == 1
    assert systems["bundle"]["guard_changed"]["share"] == 1
    assert "model" not in systems["retrieval_and_guard"]["sentences"]
    assert result["reports"]["non_normal"] == 2
    assert result["labeller"]["reports"] == 2
    assert result["flagged"] == []
    assert set(prompt_counts.values()) == {1}


def test_evaluation_flags_drafts_when_guard_is_disabled(bundle, tmp_path, prompt_counts, monkeypatch):
    monkeypatch.setattr(PromptBuilder, "ground_text", lambda _, text, *__: Draft(text))

    result = run_evaluation(write_reports(tmp_path, ENGLISH_REPORTS), bundle, tmp_path, sample_size=1)

    assert len(result["flagged"]) == 3
    assert result["flagged_when_masked"]
    page = (tmp_path / "evaluation.html").read_text()
    assert "Invented: side of pleural effusion: right" in page
    assert "Dropped: pneumothorax; cardiomegaly" in page


def test_masking_is_seeded_and_evaluated_against_unmasked_findings(bundle, tmp_path, prompt_counts):
    reports_path = write_reports(tmp_path, [EFFUSION_REPORT | {"id": index} for index in range(8)])

    result = run_evaluation(reports_path, bundle, tmp_path / "first", sample_size=6)
    repeated_result = run_evaluation(reports_path, bundle, tmp_path / "second", sample_size=6)

    assert repeated_result == result
    experiments = result["experiments"]
    assert [name for name in experiments if name.endswith("after_guard")] == [
        f"{name}_after_guard" for name in ("model", "without_text", "0_shot", "1_shot")
    ]
    unmasked, half_masked = experiments["bundle"]["0"], experiments["bundle"]["0.5"]
    assert unmasked["kept"]["count"] == half_masked["kept"]["of"] == 6
    assert half_masked["kept"]["count"] < 6
    expected_fraction = half_masked["rouge_l"]["all"]["mean"] / unmasked["rouge_l"]["all"]["mean"]
    assert half_masked["share_of_unmasked"] == pytest.approx(expected_fraction, abs=1e-4)
    lines = read_drafts(tmp_path / "first")
    assert len({line["experiments"]["0.5"]["findings"] for line in lines if line["experiments"]}) == 6
    # With the tiny tokenizer, a second example may exceed the prompt's budget.
    assert {prompt.count("Finding:") - 1 for prompt in prompt_counts if "Finding:" in prompt} >= {0, 1}
    assert any("Finding:" not in prompt for prompt in prompt_counts)


@pytest.mark.parametrize("column", ["film", "file"])
def test_evaluation_adds_descriptions_and_image_ablations_with_films(bundle, tmp_path, prompt_counts, column):
    save_dataset(make_chest_film(0), tmp_path / "frontal.dcm")
    save_dataset(make_chest_film(1, ViewPosition="LL"), tmp_path / "lateral.dcm")
    reports = [NORMAL_REPORT | {column: "frontal.dcm"}, EFFUSION_REPORT | {column: "lateral.dcm"}]

    result = run_evaluation(write_reports(tmp_path, reports), bundle, tmp_path, sample_size=2)

    assert result["reports"]["with_film"] == 1
    assert "1 films were not scored" in result["warnings"][0]
    assert {"without_image_before_guard", "without_text_and_image_after_guard"} <= result["experiments"].keys()
    query = f"Finding: {NORMAL_FINDINGS} Impression:"
    has_description = {prompt.endswith(f"in the image. {query}") for prompt in prompt_counts if prompt.endswith(query)}
    assert has_description == {True, False}
    (unscored_film,) = result["unscored_films"]
    assert (unscored_film["id"], unscored_film["file"]) == ("b", str(tmp_path / "lateral.dcm"))
    assert "not a frontal view" in unscored_film["reason"]
    page = (tmp_path / "evaluation.html").read_text()
    assert "lateral.dcm" in page
    assert "do not apply" not in page


def test_image_ablation_is_paired_and_limited_to_reports_with_film(bundle, tmp_path, monkeypatch):
    def generate_text(_, context):
        has_description = "Image description:" in context.prompt
        return EFFUSION_REPORT["impression"] if has_description else "Unrelated words."

    monkeypatch.setattr(Drafter, "generate_text", generate_text)
    monkeypatch.setattr(
        Drafter.load(bundle), "prompt_builder", Drafter.load(bundle).prompt_builder.with_config(shots=0)
    )
    save_dataset(make_chest_film(0), tmp_path / "frontal.dcm")
    reports = [EFFUSION_REPORT | {"file": "frontal.dcm"}, EFFUSION_REPORT | {"id": "text-only"}]

    result = run_evaluation(write_reports(tmp_path, reports), bundle, tmp_path, sample_size=2)

    difference = result["experiments"]["without_image_before_guard"]["0"]["rouge_l_difference"]
    assert difference["reference"] == "model_before_guard"
    assert difference["with_film"] == {"mean": -1, "interval": [-1, -1]}
    assert difference["all"] == {"mean": -0.5, "interval": [-1, 0]}
    assert sum(line.startswith("Without the image") for line in format_summary(result)) == 4


def test_film_description_equals_daemon_analysis_and_is_cached(bundle, tmp_path, monkeypatch):
    path = tmp_path / "frontal.dcm"
    save_dataset(make_chest_film(0), path)
    analysis = Analyzer(bundle.path).analyse(path)
    expected = {path: DraftInput.from_scores(analysis.scores, analysis.description)}, {}

    assert describe_films([path], bundle, track_silently) == expected
    monkeypatch.delattr("cxrd_models.scoring.self_test.load_encoder")
    assert describe_films([path], bundle, track_silently) == expected


def test_file_column_is_ignored_only_if_no_file_exists(bundle, tmp_path, prompt_counts):
    reports_path = write_reports(tmp_path, [NORMAL_REPORT | {"file": "a.txt"}, EFFUSION_REPORT | {"file": "b.txt"}])

    assert "evaluated without films" in run_evaluation(reports_path, bundle, tmp_path)["warnings"][0]
    (tmp_path / "a.txt").touch()
    with pytest.raises(SetupError, match="1 of the files in the column `file` do not exist"):
        run_evaluation(reports_path, bundle, tmp_path)


def test_evaluation_counts_copies_and_words(bundle, tmp_path, prompt_counts):
    impressions = ["1. Small left pleural effusion. 2. No pneumothorax.", "Small left effusion.", "Mall left."]
    reports = [EFFUSION_REPORT | {"id": text, "impression": text} for text in impressions]

    systems = run_evaluation(write_reports(tmp_path, reports), bundle, tmp_path)["systems"]

    assert (systems["radiologist"]["copied"]["count"], systems["radiologist"]["median_words"]) == (1, 3)
    expected_difference = 1 - systems["bundle"]["rouge_l"]["all"]["mean"]
    assert systems["radiologist"]["rouge_l_difference"]["all"]["mean"] == pytest.approx(expected_difference, abs=1e-4)


def test_evaluation_warns_and_skips_same_study_when_report_is_in_corpus(bundle, tmp_path, prompt_counts):
    corpus_reports = read_reports(write_reports(tmp_path, ENGLISH_REPORTS), with_impressions=True)
    site_bundle = adapt_corpus(corpus_reports, bundle, tmp_path / "site")
    reports = [
        EFFUSION_REPORT,
        PNEUMOTHORAX_REPORT | {"id": "same-text"},
        NORMAL_REPORT | {"id": "new-text", "findings": f"{NORMAL_FINDINGS} No fracture."},
    ]

    result = run_evaluation(write_reports(tmp_path, reports), site_bundle, tmp_path / "output")

    assert result["warnings"][0].startswith("1 of these 3 reports share an identifier")
    lines = read_drafts(tmp_path / "output")
    assert [line["unseen"] for line in lines] == [False, False, True]
    assert [line["systems"]["nearest_report"]["rouge_l"] == 1 for line in lines] == [False, True, True]


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (GERMAN_REPORT, "declined every report"),
        (NORMAL_REPORT | {"impression": ""}, "no report with both"),
        (NORMAL_REPORT | {"impression": "Normal. " * 2000}, "over 10,000 characters"),
        (NORMAL_REPORT | {"film": "none.dcm"}, "do not exist"),
    ],
)
def test_evaluation_raises_when_no_report_is_usable(bundle, tmp_path, report, message):
    with pytest.raises(SetupError, match=message):
        run_evaluation(write_reports(tmp_path, [report]), bundle, tmp_path / "output")


def test_evaluation_raises_when_output_would_overwrite_input(bundle, tmp_path):
    reports_path = write_reports(tmp_path, ENGLISH_REPORTS).rename(tmp_path / "drafts.jsonl")
    with pytest.raises(SetupError, match="would overwrite"):
        run_evaluation(reports_path, bundle, tmp_path)
