"""Strict checking of state dict keys."""

from collections.abc import Collection

from cxrd_models.errors import ExportError


def require_matching_keys(description: str, missing_keys: Collection[str], unexpected_keys: Collection[str]) -> None:
    """Raise ExportError if there are any missing or unexpected keys. `description` is the subject of the message."""
    mismatches = [
        f"{len(keys)} {kind}, such as {min(keys)}"
        for kind, keys in (("missing", missing_keys), ("unexpected", unexpected_keys))
        if keys
    ]
    if mismatches:
        raise ExportError(
            f"{description} do not match the model's keys: {'; '.join(mismatches)}. "
            "Check that they were saved from this architecture."
        )
