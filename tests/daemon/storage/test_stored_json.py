"""The JSON in database columns."""

import json
from dataclasses import fields

import pytest

from cxrd.storage.database.dictations import DictationContent
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.stored_json import dump_analysis, dump_draft, load_analysis, load_draft
from cxrd_models.errors import SetupError
from cxrd_models.results import (
    Analysis,
    Draft,
    FindingsOrigin,
    ModelIdentity,
    Population,
    Provenance,
    Region,
    Score,
    Sentence,
)

# No field has its default value, so that a field which is not stored fails the round trip.
DRAFT = Draft(
    "Œdema.",
    (Sentence("Œdema.", "rule", ("Edema",)),),
    True,
    ("1",),
    True,
    ("They differ.",),
    ("A note.",),
    FindingsOrigin("RIS", True),
)
ANALYSIS = Analysis(
    {"Pneumonia": Score(0.1 + 0.2, 0.5, True, (Region((0.1, 0.2, 0.3, 0.4), None, "lower"),)), "Edema": None},
    DRAFT,
    Provenance("id", "recipe", ModelIdentity("a", "b", "c"), ModelIdentity("d", "e", "f"), "A caveat."),
    ("Inverted.",),
    Population.CHILD,
    True,
    3,
    {"Edema": 0.25},
)
IDENTIFIERS = PatientStudyIdentifiers("P1", "A1", {"IssuerOfPatientID": "N"}, "1.2", "key", "Müller^I", "1970", "2024")
CONTENT = DictationContent("Clear.", True, 1.5, 2, True, ("1.2",), ("1", "2", "3", "4"), True, final_text="Normal.")
STUDY_LEVEL_FIELDS = {"unanalysed_frontal_reasons", "findings_from_other_films"}  # never set on a stored analysis

each_stored_type = pytest.mark.parametrize(
    ("value", "dump", "load"),
    [
        (ANALYSIS, dump_analysis, load_analysis),
        (DRAFT, dump_draft, load_draft),
        (IDENTIFIERS, PatientStudyIdentifiers.to_json, PatientStudyIdentifiers.from_json),
        (CONTENT, DictationContent.to_json, DictationContent.from_json),
    ],
    ids=["analysis", "draft", "identifiers", "content"],
)


@each_stored_type
def test_round_trip_keeps_every_field(value, dump, load):
    text = dump(value)

    assert load(text) == value
    assert len(json.loads(text)) == len({field.name for field in fields(value)} - STUDY_LEVEL_FIELDS)


@each_stored_type
def test_load_rejects_missing_key(value, dump, load):
    stored = json.loads(dump(value))

    for missing_key in stored.keys() - {"copied_impression"}:  # optional, because migrated dictations lack it
        text = json.dumps({key: field for key, field in stored.items() if key != missing_key})
        with pytest.raises(SetupError, match=f"lacks the key '{missing_key}'"):
            load(text)


def test_digest_input_has_released_bytes():
    expected = (
        '{"patient_id":"P1","accession_number":"A1","issuers":{"IssuerOfPatientID":"N"},"study_instance_uid":"1.2",'
        '"study_key":"key","name":"Müller^I","birth_date":"1970","study_date":"2024"}'
    )

    assert IDENTIFIERS.to_digest_input() == expected.encode()
