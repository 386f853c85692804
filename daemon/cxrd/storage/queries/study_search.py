"""The console's search for studies by name or identifier."""

import json
import re
from sqlite3 import Connection
from typing import NamedTuple

from cxrd.storage.database.name_comparison import list_name_words

MAX_PARTIAL_MATCHES = 1000
_MAX_NAME_WORDS = 6


class SearchResult(NamedTuple):
    """`exact_ids` have the text as a whole identifier. `is_truncated` if older partial matches were left out."""

    study_ids: frozenset[int]
    exact_ids: frozenset[int]
    is_truncated: bool


def search_studies(db: Connection, text: str) -> SearchResult:
    """Find the studies that have `text` in an identifier, or each of its words in the patient's name."""
    if "\0" in text:  # LIKE would ignore the rest of the pattern
        return SearchResult(frozenset(), frozenset(), is_truncated=False)
    exact_ids, partial_ids = _find_exact_matches(db, text), _list_partial_matches(db, text)
    study_ids = exact_ids.union(partial_ids[:MAX_PARTIAL_MATCHES])
    return SearchResult(study_ids, exact_ids, is_truncated=len(partial_ids) > MAX_PARTIAL_MATCHES)


def _find_exact_matches(db: Connection, text: str) -> frozenset[int]:
    """Look `text` up in indexes. This also finds a study's further accession numbers, and a merged patient ID."""
    rows = db.execute(
        """WITH spellings AS (SELECT value FROM json_each(?))
           SELECT study_id FROM instances WHERE accession_number IN spellings
           UNION SELECT study_id FROM dictations WHERE accession_number IN spellings
           UNION SELECT coalesce(merged_into_id, id) FROM studies WHERE patient_id IN (
               SELECT value FROM spellings
               UNION SELECT surviving_id FROM patient_merges WHERE patient_id IN spellings)""",
        (json.dumps([text, text.upper(), text.lower()]),),
    )
    return frozenset(row["study_id"] for row in rows if row["study_id"] is not None)


def _list_partial_matches(db: Connection, text: str) -> list[int]:
    """Scan one covering index, newest first, for one match more than MAX_PARTIAL_MATCHES."""
    words = list_name_words(text)[:_MAX_NAME_WORDS]
    name_condition = " AND ".join(["name_key LIKE ?"] * len(words)) or "FALSE"
    patterns = [f"%{part}%" for part in (*words, *[re.sub(r"[%_\\]", r"\\\g<0>", text)] * 2)]
    rows = db.execute(
        rf"""SELECT id FROM studies INDEXED BY studies_by_receipt WHERE merged_into_id IS NULL
               AND ({name_condition} OR patient_id LIKE ? ESCAPE '\' OR accession_number LIKE ? ESCAPE '\')
             ORDER BY received_at DESC LIMIT {MAX_PARTIAL_MATCHES + 1}""",
        patterns,
    )
    return [row["id"] for row in rows]
