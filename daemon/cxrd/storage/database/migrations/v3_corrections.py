"""Format 2 to 3: rejections, patient merges, withdrawals, regions, the worklist's keys, and agreement.

A migration must keep working when the application changes, so it imports none of its types or constants.
"""

import json
import re
import unicodedata
from collections.abc import Callable
from functools import partial

_dump_json = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


def convert_analysis_regions(text: str) -> str:
    analysis = json.loads(text)
    for score in filter(None, analysis["scores"].values()):
        score["regions"] = []
    analysis["draft"]["findings_origin"] = None
    return _dump_json(analysis)


def convert_draft(text: str | None) -> str | None:
    return None if text is None else _dump_json(json.loads(text) | {"findings_origin": None})


def convert_patient_issuers(identifiers: str | None) -> str:
    issuers = json.loads(identifiers)["issuers"] if identifiers else {}
    return _dump_json({name: issuer for name, issuer in issuers.items() if name.startswith("IssuerOfPatientID")})


def convert_name_key(identifiers: str | None) -> str | None:
    name = json.loads(identifiers)["patient_name"] if identifiers else ""
    decomposed = unicodedata.normalize("NFKD", name.casefold())
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return " ".join(re.findall(r"[^\W_]+", unaccented)) or None


SQL_FUNCTIONS: tuple[Callable[..., str | None], ...] = (
    convert_analysis_regions,
    convert_draft,
    convert_name_key,
    convert_patient_issuers,
)
