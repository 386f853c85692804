"""Format 1 to 2: scores and labels by finding, standard table and column names, and no triggers.

A migration must keep working when the application changes, so it imports none of its types or constants.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

_RENAMED_CONTENT_KEYS = {
    "final": "is_final",
    "number": "sequence_number",
    "addendum": "is_addendum",
    "predecessors": "predecessor_uids",
    "uids": "reference_uids",
    "retracts": "is_retraction",
}
# In format 1 the reason of these statuses ends with the drafter's error message.
_STATUSES_WITH_DETAIL = ("DECLINED", "SET_ASIDE")
_DETAIL_SEPARATOR = "so its study's draft rests on the film alone."


def convert_analysis(text: str | None) -> str | None:
    if text is None:
        return None
    analysis = json.loads(text)
    secondary_scores = {observation["name"]: observation["score"] for observation in analysis.pop("observations")}
    analysis["scores"] = {"Pneumonia": analysis.pop("pneumonia"), **secondary_scores}
    analysis["augmentation_count"] = analysis.pop("views")
    return _dump_json(analysis)


def convert_identifiers(text: str | None) -> str | None:
    return _rename_keys(text, {"name": "patient_name"})


def convert_dictation_content(text: str | None) -> str | None:
    return _rename_keys(text, _RENAMED_CONTENT_KEYS)


def convert_finding_names(names: str | None) -> str:
    """Convert a `|`-separated list to a JSON array."""
    return _dump_json(names.split("|") if names else [])


def extract_status_detail(status: str, reason: str) -> str | None:
    if status not in _STATUSES_WITH_DETAIL:
        return None
    return reason.partition(_DETAIL_SEPARATOR)[2].removeprefix(" ") or None


def _rename_keys(text: str | None, new_keys: Mapping[str, str]) -> str | None:
    if text is None:
        return None
    fields = json.loads(text)
    for old_key, new_key in new_keys.items():
        fields[new_key] = fields.pop(old_key)
    return _dump_json(fields)


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


SQL_FUNCTIONS: tuple[Callable[..., str | None], ...] = (
    convert_analysis,
    convert_identifiers,
    convert_dictation_content,
    convert_finding_names,
    extract_status_detail,
)
