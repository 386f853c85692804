"""The part of a sent report that outlives retention, so that it can still be withdrawn.

A tombstone has the identifiers that retention keeps anyway, and no name, birth date, result, text or pixels.
"""

from io import BytesIO
from sqlite3 import Connection

from pydicom import dcmread
from pydicom.tag import Tag

_DICOM_KEYWORDS = (
    "SpecificCharacterSet",
    "TimezoneOffsetFromUTC",
    "PatientID",
    "IssuerOfPatientID",
    "IssuerOfPatientIDQualifiersSequence",
    "AccessionNumber",
    "IssuerOfAccessionNumberSequence",
    "StudyInstanceUID",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "SeriesInstanceUID",
    "SeriesDate",
    "SeriesTime",
    "SOPClassUID",
    "SOPInstanceUID",
    "InstanceNumber",
    # A presentation state, and so its withdrawal, requires these.
    "ReferencedSeriesSequence",
    "DisplayedAreaSelectionSequence",
    "PresentationLUTShape",
)
_DICOM_TAGS = [Tag(keyword) for keyword in _DICOM_KEYWORDS]
# The fields after PID-3 describe the patient, and those after OBX-4 hold the result.
_LAST_FIELD_BY_SEGMENT = {b"PID": 3, b"OBX": 4}


def save_tombstones(db: Connection, study_id: int) -> None:
    """Store a tombstone of the latest report of each kind that was queued for each destination of the study."""
    rows = db.execute(
        """SELECT id, kind, data FROM reports WHERE data IS NOT NULL AND id IN (
               SELECT max(id) FROM reports CROSS JOIN outbox ON report_id = id WHERE study_id = ?
               GROUP BY kind, destination)""",
        (study_id,),
    ).fetchall()
    for row in rows:
        tombstone = _reduce_oru(row["data"]) if row["kind"] == "oru" else _reduce_dicom(row["data"])
        db.execute("UPDATE reports SET tombstone = ? WHERE id = ?", (tombstone, row["id"]))


def _reduce_dicom(data: bytes) -> bytes:
    output = BytesIO()
    dcmread(BytesIO(data), stop_before_pixels=True, specific_tags=_DICOM_TAGS).save_as(output)
    return output.getvalue()


def _reduce_oru(message: bytes) -> bytes:
    """Keep each observation's code, because a withdrawal sets exactly those observations to null."""
    segments = []
    for segment in message.split(b"\r"):
        fields = segment.split(b"|")
        is_study_uid = fields[0] == b"OBX" and fields[3].startswith(b"STUDY^")
        last_field = len(fields) if is_study_uid else _LAST_FIELD_BY_SEGMENT.get(fields[0], len(fields))
        segments.append(b"|".join(fields[: last_field + 1]))
    return b"\r".join(segments)
