"""The commands that take labelled films: `adapt scorer` and `evaluate scorer`."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from cxrd.cli import export_commands
from cxrd.cli.options import BundleOption, NewBundleOption, ViewsOption, collect_method_options
from cxrd_models.results import Population

_AdaptationMethod = Literal["auto", "prompts", "threshold", "probe", "knn", "lora", "finetune"]
_LabelsArgument = Annotated[
    Path, typer.Argument(metavar="FILMS.csv", help="A table with file, and pneumonia or report.")
]
_EpochsOption = Annotated[
    float | None,
    typer.Option("--epochs", min=0.01, max=100, help="For lora and finetune: passes over the films, 4 by default."),
]
_NetworkOption = Annotated[
    str | None,
    typer.Option("--network", metavar="NAME", help="For finetune: a timm network, densenet121 by default."),
]


class _TrainingMethod(StrEnum):
    LORA = "lora"
    FINETUNE = "finetune"


def _collect_training_options(
    flag: str, methods: Sequence[str], network: str | None, **options: float | None
) -> dict[str, Any]:
    """Return the provided fields of `TrainingOptions`. Raises SetupError for one that `methods` would ignore."""
    shared_options = collect_method_options(flag, methods, list(_TrainingMethod), **options)
    return shared_options | collect_method_options(flag, methods, [_TrainingMethod.FINETUNE], network=network)


def adapt_scorer(
    labels_path: _LabelsArgument,
    bundle_directory: BundleOption,
    output_directory: NewBundleOption,
    method: Annotated[
        _AdaptationMethod, typer.Option("--method", help="auto selects the best of prompts, probe and knn.")
    ] = "auto",
    sensitivity: Annotated[
        float | None, typer.Option("--sensitivity", help="Fit the threshold to this sensitivity, not to the best MCC.")
    ] = None,
    specificity: Annotated[
        float | None, typer.Option("--specificity", help="Fit the threshold to this specificity, not to the best MCC.")
    ] = None,
    population: Annotated[Population | None, typer.Option("--population", help="Fit only this population.")] = None,
    augmentation_mode: ViewsOption = None,
    report_prompts_path: Annotated[
        Path | None,
        typer.Option("--report-prompts", metavar="FILE", help="Your own labelled reports, to use as prompts."),
    ] = None,
    epochs: _EpochsOption = None,
    other_disease_label: Annotated[
        float | None,
        typer.Option(
            "--other-disease-label",
            min=0,
            max=1,
            help="For lora and finetune: the label of films with only other findings, 0 by default.",
        ),
    ] = None,
    network: _NetworkOption = None,
) -> None:
    """Fit the pneumonia scorer and its thresholds to labelled films."""
    training_options = _collect_training_options(
        "--method", [method], network, epochs=epochs, other_disease_label=other_disease_label
    )

    from cxrd.system.progress import show_progress
    from cxrd_models.adaptation import scorer
    from cxrd_models.adaptation.calibration import OperatingPointTarget
    from cxrd_models.bundle.reader import Bundle
    from cxrd_models.datasets.labels import read_labelled_images

    options = scorer.AdaptationOptions(
        OperatingPointTarget(sensitivity, specificity),
        population,
        augmentation_mode,
        report_prompts_path,
        scorer.TrainingOptions(**training_options),
    )
    images = read_labelled_images(labels_path)
    base_bundle = Bundle(bundle_directory)
    if method in list(_TrainingMethod):
        new_bundle = export_commands.train_scorer(images, method, base_bundle, output_directory, options)
    else:
        with show_progress() as track_progress:
            new_bundle = scorer.adapt_scorer(images, method, base_bundle, output_directory, options, track_progress)
    bundle_id = new_bundle.provenance.bundle_id
    print(f"Wrote {output_directory}: bundle {bundle_id[:12]}, readable only by you", file=sys.stderr)


def evaluate_scorer(
    labels_path: _LabelsArgument,
    bundle_directory: BundleOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for evaluation.html, its JSON and films.csv.")
    ],
    subgroup_columns: Annotated[
        list[str] | None, typer.Option("--by", metavar="NAME", help="Also group by this column or DICOM attribute.")
    ] = None,
    baseline_directory: Annotated[
        Path | None, typer.Option("--baseline", metavar="BUNDLE", help="Compare with this bundle on the same films.")
    ] = None,
    augmented_film_count: Annotated[
        int, typer.Option("--view-films", min=0, help="The number of films that get all 64 views, to compare modes.")
    ] = 40,
    training_methods: Annotated[
        list[_TrainingMethod] | None,
        typer.Option("--train", help="Add this method to the learning curves. It trains up to 25 models."),
    ] = None,
    epochs: _EpochsOption = None,
    network: _NetworkOption = None,
) -> None:
    """Measure the scorer on labelled films, and compare prompts, views, methods and subgroups."""
    methods = [method.value for method in training_methods or []]
    training_options = _collect_training_options("--train", methods, network, epochs=epochs)

    from cxrd.system.progress import show_progress
    from cxrd_models.adaptation.scorer import TrainingOptions
    from cxrd_models.bundle.reader import Bundle
    from cxrd_models.evaluation.scorer.evaluation import evaluate_bundle_scorer
    from cxrd_models.evaluation.scorer.summary import format_summary

    with show_progress() as track_progress:
        bundle = Bundle(bundle_directory)
        fold_predictors = export_commands.build_fold_predictors(
            methods, bundle, TrainingOptions(**training_options), track_progress
        )
        result = evaluate_bundle_scorer(
            labels_path,
            bundle,
            output_directory,
            subgroup_columns or [],
            augmented_film_count,
            track_progress,
            fold_predictors,
            Bundle(baseline_directory) if baseline_directory else None,
        )
    print(format_summary(result))
    print(f"Wrote {output_directory / 'evaluation.html'} and {output_directory / 'evaluation.json'}", file=sys.stderr)
