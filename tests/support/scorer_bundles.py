"""Loading, editing and adapting bundles in tests."""

from unittest.mock import patch

from cxrd_models.adaptation.scorer import AdaptationOptions, adapt_scorer
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle, hash_directory
from cxrd_models.bundle.writer import write_manifest
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.drafting.drafter import Drafter
from cxrd_models.scoring.scorer import Scorer


def load_scorer(bundle_directory):
    return Scorer(bundle_directory / "scorer", Bundle(bundle_directory).manifest.scorer)


def load_analyzer_without_drafter(bundle_directory):
    """Return an Analyzer whose drafts are mocks, for tests that read only scores. Drafting is slower than scoring."""
    with patch.object(Drafter, "load"):
        return Analyzer(bundle_directory)


def adapt_bundle(table_path, method, bundle_directory, output_directory, **options):
    """Run `adapt_scorer` on a label table, and return `output_directory`."""
    images = read_labelled_images(table_path)
    return adapt_scorer(images, method, Bundle(bundle_directory), output_directory, AdaptationOptions(**options)).path


def update_manifest(bundle_directory, **scorer_settings):
    """Update the manifest to match edited files and `scorer_settings`, and return the new provenance."""
    manifest = Bundle(bundle_directory).manifest
    (bundle_directory / "manifest.json").unlink()
    update = {"files": hash_directory(bundle_directory), "scorer": manifest.scorer.model_copy(update=scorer_settings)}
    write_manifest(bundle_directory, manifest.model_copy(update=update))
    return Bundle(bundle_directory).provenance
