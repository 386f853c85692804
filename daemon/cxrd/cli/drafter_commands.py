"""The commands that take report text: `draft`, `adapt drafter` and `evaluate drafter`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from cxrd.cli import export_commands
from cxrd.cli.options import BundleOption, NewBundleOption, collect_method_options
from cxrd.system.process import freeze_gc_during_imports
from cxrd_models.errors import FilmFailedError, FindingsDeclinedError
from cxrd_models.results import Draft

_DEFAULT_EPOCHS = 5

_ReportsArgument = Annotated[
    Path, typer.Argument(metavar="REPORTS", help="JSON Lines, CSV, or a directory of text files or SRs.")
]


def draft_impressions(reports_path: _ReportsArgument, bundle_directory: BundleOption) -> None:
    """Draft an impression from each report's findings, and print one JSON line per report."""
    with freeze_gc_during_imports():
        from cxrd.system.progress import show_progress
        from cxrd_models.bundle.reader import Bundle
        from cxrd_models.datasets.reports import read_reports
        from cxrd_models.drafting.inputs import DraftInput

    with show_progress():
        reports = read_reports(reports_path, with_impressions=False)
        with freeze_gc_during_imports():
            from cxrd_models.drafting.drafter import Drafter

            drafter = Drafter.load(Bundle(bundle_directory))
        for report in reports:
            try:
                draft = drafter.draft_impression(DraftInput.from_report(report.findings, report.study_identifiers))
                fields = _serialise_draft(draft)
            except (FindingsDeclinedError, FilmFailedError) as error:
                fields = {"impression": None, "reason": str(error)}
            print(json.dumps({"id": report.id, **fields}), flush=True)


def adapt_drafter(
    reports_path: _ReportsArgument,
    bundle_directory: BundleOption,
    output_directory: NewBundleOption,
    method: Annotated[
        Literal["corpus", "lora"],
        typer.Option("--method", help="corpus replaces the retrieval corpus; lora also trains the model."),
    ] = "corpus",
    epochs: Annotated[
        float | None,
        typer.Option(
            "--epochs", min=0.01, max=100, help=f"For lora: passes over the reports, {_DEFAULT_EPOCHS} by default."
        ),
    ] = None,
) -> None:
    """Adapt the drafter to your site's reporting style, from past reports."""
    epochs = collect_method_options("--method", [method], ["lora"], epochs=epochs).get("epochs", _DEFAULT_EPOCHS)

    from cxrd.system.progress import show_progress
    from cxrd_models.adaptation.drafter import adapt_corpus
    from cxrd_models.bundle.reader import Bundle
    from cxrd_models.datasets.reports import read_reports

    with show_progress():
        base_bundle = Bundle(bundle_directory)
        reports = read_reports(reports_path, with_impressions=True)
        if method == "lora":
            new_bundle = export_commands.train_drafter(reports, base_bundle, output_directory, epochs)
        else:
            new_bundle = adapt_corpus(reports, base_bundle, output_directory)
    print(
        f"Wrote {output_directory}: bundle {new_bundle.provenance.bundle_id[:12]}. "
        "It holds patient text, so only you can read it.",
        file=sys.stderr,
    )


def evaluate_drafter(
    reports_path: _ReportsArgument,
    bundle_directory: BundleOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the metrics, the HTML page and the drafts.")
    ],
    sample_size: Annotated[
        int, typer.Option("--sample", min=0, help="The number of reports for masking, ablations and shot counts.")
    ] = 100,
) -> None:
    """Measure drafts against radiologists' findings and impressions, and compare them with baselines."""
    from cxrd.system.progress import show_progress
    from cxrd_models.bundle.reader import Bundle
    from cxrd_models.evaluation.drafter.evaluation import format_summary, run_evaluation

    with show_progress() as track_progress:
        result = run_evaluation(reports_path, Bundle(bundle_directory), output_directory, sample_size, track_progress)
    print(*format_summary(result), sep="\n")
    print(
        f"Wrote {output_directory / 'evaluation.html'} and its data. They hold report text, so only you can read them.",
        file=sys.stderr,
    )


def _serialise_draft(draft: Draft) -> dict[str, object]:
    """Return the released JSON keys of a draft."""
    return {
        "impression": draft.impression,
        "sentences": [sentence.to_released_json() for sentence in draft.sentences],
        "guard_changed": draft.guard_changed,
        "examples": draft.examples,
        "notes": draft.notes,
        "reason": None,
    }
