import json

import pytest

from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import BundleError
from tests.support.scorer_bundles import update_manifest


def test_loading_fails_when_any_file_is_altered_or_missing(bundle_copy):
    paths = [path for path in bundle_copy.rglob("*") if path.is_file() and path.name != "manifest.json"]
    assert len(paths) > 10
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1 if content else 0]))
        # An Analyzer never reads the text encoder, so only a full verification hashes it.
        verify_bundle = (
            (lambda directory: Bundle(directory).verify_files()) if path.stem == "text_encoder" else Analyzer
        )
        with pytest.raises(BundleError, match=f"{path.name} does not match"):
            verify_bundle(bundle_copy)
        path.unlink()
        with pytest.raises(BundleError, match=f"lacks .*{path.name}"):
            Analyzer(bundle_copy)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda text: text.replace('"views": "single"', '"views": "all"'), "changed after export"),
        (lambda text: json.dumps({"format_version": 99}), "has format 99.*Upgrade"),
        (lambda text: text[:100], "not a cxrd manifest"),
        (lambda text: "[]", "not a cxrd manifest"),
    ],
)
def test_bundle_rejects_invalid_manifest(tiny_bundle, tmp_path, edit_manifest, message):
    (tmp_path / "manifest.json").write_text(edit_manifest((tiny_bundle / "manifest.json").read_text()))
    with pytest.raises(BundleError, match=message):
        Bundle(tmp_path)


def test_bundle_error_names_export_command_when_manifest_is_missing(tmp_path):
    with pytest.raises(BundleError, match="cxrd export"):
        Bundle(tmp_path)


def test_model_identity_depends_only_on_own_files_and_settings(bundle_copy):
    original = Bundle(bundle_copy).provenance
    (bundle_copy / "drafter" / "corpus.jsonl").write_text("")
    after_drafter_change = update_manifest(bundle_copy)
    after_scorer_change = update_manifest(bundle_copy, views="all")
    assert original.scorer == after_drafter_change.scorer != after_scorer_change.scorer
    assert original.drafter != after_drafter_change.drafter == after_scorer_change.drafter
    assert len({original.bundle_id, after_drafter_change.bundle_id, after_scorer_change.bundle_id}) == 3
