"""`cxrd export`, and the other commands' calls into cxrd_export. No other module of the daemon imports that package."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from typing import TYPE_CHECKING, Annotated

import typer

from cxrd.cli.options import ViewsOption
from cxrd_models.errors import SetupError
from cxrd_models.types import Device

if TYPE_CHECKING:
    from cxrd_models.adaptation.classifiers import FoldPredictor
    from cxrd_models.adaptation.scorer import AdaptationOptions, TrainingOptions
    from cxrd_models.bundle.reader import Bundle
    from cxrd_models.datasets.cohort import ProgressTracker
    from cxrd_models.datasets.labels import LabelledImage
    from cxrd_models.datasets.reports import Report


def export_recipe(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's name, a TOML file or a bundle.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="BUNDLE", help="The bundle directory to write.")],
    device: Annotated[Device, typer.Option("--device", help="The device that will run the bundle.")] = "cpu",
    augmentation_mode: ViewsOption = None,
) -> None:
    """Convert a recipe's weights into a bundle."""
    with _require_export_extra():
        from cxrd_export.export import export_bundle

        bundle = export_bundle(recipe, output_directory, device, augmentation_mode)
    print(
        f"Wrote {output_directory}: bundle {bundle.provenance.bundle_id[:12]} for {device}, "
        f"scorer in {bundle.manifest.scorer.precision}, drafter in {bundle.manifest.drafter.precision}",
        file=sys.stderr,
    )


def train_scorer(
    images: Sequence["LabelledImage"],
    method: str,
    bundle: "Bundle",
    output_directory: Path,
    options: "AdaptationOptions",
) -> "Bundle":
    """Run `method`, which is `lora` or `finetune`."""
    with _require_export_extra() as track_progress:
        from cxrd_export.training.scorer.adapt import adapt_with_finetuning, adapt_with_lora

        adapt_bundle = adapt_with_lora if method == "lora" else adapt_with_finetuning
        return adapt_bundle(images, bundle, output_directory, options, track_progress)


def build_fold_predictors(
    methods: Collection[str], bundle: "Bundle", options: "TrainingOptions", track_progress: "ProgressTracker"
) -> dict[str, "FoldPredictor"]:
    """Return the learning curves' predictor for each of `methods`. Without any, PyTorch is not needed."""
    if not methods:
        return {}
    with _translate_import_errors():
        from cxrd_export.training.scorer import learning_curves

        return learning_curves.build_fold_predictors(methods, bundle, options, track_progress)


def train_drafter(reports: Sequence["Report"], bundle: "Bundle", output_directory: Path, epochs: float) -> "Bundle":
    with _require_export_extra() as track_progress:
        from cxrd_export.training.drafter.adapt import adapt_with_lora

        return adapt_with_lora(reports, bundle, output_directory, epochs, track_progress)


def get_cached_starter() -> Path:
    """Return the starter bundle in the user's cache. It is built on first use, and when its recipe or data change."""
    from cxrd_models.environment import get_cache_directory

    with _require_export_extra():
        from cxrd_export.recipe import compute_recipe_fingerprint

        bundle_directory = get_cache_directory() / f"starter-{compute_recipe_fingerprint('starter')[:12]}"
    if not bundle_directory.exists():
        print("Building the starter bundle, once. It downloads 0.4 GB of weights.", file=sys.stderr)
        export_recipe("starter", bundle_directory)
    return bundle_directory


def get_sample_film() -> Path:
    with _require_export_extra():
        from cxrd_export.samples import get_sample_film_path

        return get_sample_film_path()


@contextmanager
def _require_export_extra() -> Iterator["ProgressTracker"]:
    from cxrd.system.progress import show_progress

    with _translate_import_errors(), show_progress() as track_progress:
        yield track_progress


@contextmanager
def _translate_import_errors() -> Iterator[None]:
    """Convert a missing module, or a broken torchvision, into a SetupError that gives the remedy."""
    try:
        yield
    except (ImportError, RuntimeError) as error:
        if _is_raised_by_torchvision(error):
            raise SetupError(
                "torchvision is installed and cannot be imported, which also breaks transformers. Install the build "
                "that matches your PyTorch, or uninstall it: only `finetune` needs it."
            ) from None
        if not isinstance(error, ModuleNotFoundError):
            raise
        raise SetupError(
            f"Building a bundle needs {error.name}, which is not installed. Install cxrd with its `export` extra, "
            "or copy a bundle from a machine that has it."
        ) from None


def _is_raised_by_torchvision(error: BaseException | None) -> bool:
    """Search the causes too, because transformers reports any failed import as a missing module of its own."""
    while error:
        if any(frame.f_globals.get("__name__") == "torchvision" for frame, _ in walk_tb(error.__traceback__)):
            return True
        error = error.__cause__
    return False
