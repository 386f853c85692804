"""Which dictations count when several applications send text for one study."""

import pytest

from cxrd.pipeline.dictation_selection import select_dictations
from cxrd.storage.database.dictations import Dictation, DictationContent
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd_models.results import FindingsOrigin

PERSON = FindingsOrigin("SCRIBE", is_dictated=True)
SAME_APPLICATION = FindingsOrigin("SCRIBE", is_dictated=False)
OTHER_APPLICATION = FindingsOrigin("SECONDLOOK", is_dictated=False)
FINAL, ADDENDUM, RETRACTION = {"is_final": True}, {"is_addendum": True}, {"is_retraction": True}


def select_versions(*versions):
    """Each version is (origin, findings, optional dicts of other fields), oldest first."""
    dictations = []
    for index, (origin, findings, *field_dicts) in enumerate(versions):
        fields = {"is_final": False} | {key: value for fields in field_dicts for key, value in fields.items()}
        content = DictationContent(findings, written_at=index, origin=origin, **fields)
        dictations.append(Dictation(index, None, PatientStudyIdentifiers("1", "1"), content))
    return select_dictations(dictations[::-1])


@pytest.mark.parametrize(
    ("versions", "expected_ids", "expected_origin"),
    [
        ([(PERSON, "a"), (OTHER_APPLICATION, "b")], [0], PERSON),
        ([(PERSON, "a"), (OTHER_APPLICATION, "b", ADDENDUM)], [0], PERSON),
        ([(PERSON, "a"), (SAME_APPLICATION, "b")], [1], SAME_APPLICATION),
        ([(PERSON, "a"), (SAME_APPLICATION, "b", ADDENDUM)], [0, 1], PERSON),
        ([(PERSON, "a"), (None, "b")], [1], None),
        ([(PERSON, ""), (OTHER_APPLICATION, "b")], [1], OTHER_APPLICATION),
        ([(OTHER_APPLICATION, "a"), (PERSON, "b", ADDENDUM)], [0, 1], FindingsOrigin("SECONDLOOK and SCRIBE", False)),
        ([(PERSON, "a"), (OTHER_APPLICATION, "b"), (OTHER_APPLICATION, "", RETRACTION)], [0], PERSON),
        ([(PERSON, "a"), (OTHER_APPLICATION, "a"), (OTHER_APPLICATION, "", RETRACTION)], [], None),
        ([(PERSON, "a"), (OTHER_APPLICATION, "", RETRACTION)], [], None),
        ([(OTHER_APPLICATION, "b"), (PERSON, "a"), (SAME_APPLICATION, "", RETRACTION)], [], None),
        ([(PERSON, "a"), (OTHER_APPLICATION, "b", FINAL)], [], None),
    ],
)
def test_used_dictations_and_their_origin(versions, expected_ids, expected_origin):
    selection = select_versions(*versions)
    assert ([dictation.id for dictation in selection.used], selection.origin) == (expected_ids, expected_origin)
    assert sorted([*expected_ids, *selection.unused]) == list(range(len(versions)))


@pytest.mark.parametrize(
    ("versions", "expected_lines"),
    [
        ([(PERSON, "a"), (PERSON, "b")], ["b"]),
        ([(PERSON, "a", FINAL), (PERSON, "b")], ["a"]),
        ([(PERSON, "a", FINAL), (PERSON, "b", FINAL, ADDENDUM)], ["a", "b"]),
        ([(PERSON, "b", FINAL, ADDENDUM)], ["b"]),
        ([(PERSON, "a"), (PERSON, "", FINAL)], ["a"]),
        ([(PERSON, "a", FINAL), (OTHER_APPLICATION, "b", FINAL)], ["a"]),
        ([(PERSON, "a", FINAL), (PERSON, "", RETRACTION)], []),
    ],
)
def test_report_text_is_that_of_final_report_or_else_latest(versions, expected_lines):
    report_text = select_versions(*versions).report_text
    assert [line.split()[-1] for line in report_text.splitlines()] == expected_lines
