"""Builders of analyses and film headers, and helpers that read a report back."""

import warnings
from dataclasses import replace
from io import BytesIO

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from cxrd.reports import ReportKind, build_report
from cxrd_models.results import PRIMARY_FINDING, Analysis, Draft, ModelIdentity, NotAnalysed, Provenance, Region, Score
from tests.support.images import make_chest_film

POSITIVE_SCORE = 0.87312
NEGATIVE_SCORE = 0.12
FINDING_CODE = "121071"
IMPRESSION_CODE = "121073"
PNEUMONIA_CODE = "233604007"
SCORE_CODE = "246262008"
THRESHOLD_CODE = "THRESHOLD"
TYPE_2_KEYWORDS = [
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "ReferringPhysicianName",
]
PROVENANCE = Provenance(
    "0f1e2d3c4b5a",
    "starter",
    ModelIdentity("acme/scorer", "Acme", "a" * 64),
    ModelIdentity("apex/drafter", "Apex", "b" * 64),
)
NOT_ANALYSED_RESULT = NotAnalysed("a blank picture", PROVENANCE)
PIXELS = np.full((300, 200), 255, np.uint8)  # brighter than any text in a Secondary Capture


def make_analysis(
    value=POSITIVE_SCORE,
    threshold=0.5,
    *,
    calibrated=False,
    impression="A draft.",
    notes=(),
    secondary_scores=(),
    **provenance_overrides,
):
    """Build an analysis whose primary score is `value`. `secondary_scores` maps a finding to a Score or None."""
    scores = {PRIMARY_FINDING: Score(value, threshold, calibrated), **dict(secondary_scores)}
    return Analysis(scores, Draft(impression), replace(PROVENANCE, **provenance_overrides), notes)


def make_analysis_from_findings(**options):
    draft = Draft("No pneumonia.", from_findings=True, disagreements=("They disagree.",), notes=("A word is masked.",))
    return replace(make_analysis(**options), draft=draft)


def make_localised_analysis(**options):
    """Build an analysis with two regions of pneumonia, one of effusion, and no cardiomegaly."""
    pneumonia_regions = (
        Region((0.125, 0.5, 0.25, 0.25), "right", "lower"),
        Region((0.625, 0.125, 0.125, 0.125), None, "upper"),
    )
    scores = {
        PRIMARY_FINDING: Score(POSITIVE_SCORE, 0.5, False, pneumonia_regions),
        "Cardiomegaly": Score(0.1, 0.2, True),
        "Pleural Effusion": Score(0.8, 0.3, True, (Region((0.625, 0.75, 0.375, 0.25), "left", "lower"),)),
    }
    return replace(make_analysis(**options), scores=scores)


def make_dataset(**attributes):
    """Build a data set. A `bytes` value is stored without validation, as a non-conforming modality would store it."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        if isinstance(value, bytes):
            value += b" " * (len(value) % 2)
            dataset[keyword] = RawDataElement(Tag(keyword), dictionary_VR(keyword), len(value), value, 0, False, True)
        else:
            setattr(dataset, keyword, value)
    dataset.set_original_encoding(False, True, dataset._character_set)
    return dataset


def set_raw_values(dataset, **raw_values):
    """Store `bytes` values in `dataset` without validation."""
    dataset.update(dict(make_dataset(**raw_values).items()))


def make_header(**attributes):
    """Return a chest film's header as read from a file. None deletes an attribute, and `bytes` are not validated."""
    raw_values = {keyword: value for keyword, value in attributes.items() if isinstance(value, bytes)}
    file = BytesIO()
    with warnings.catch_warnings(action="ignore"):
        film = make_chest_film(**{keyword: value for keyword, value in attributes.items() if keyword not in raw_values})
        set_raw_values(film, **raw_values)
        film.set_original_encoding(False, True, film._character_set)
        film.save_as(file)
        file.seek(0)
        return dcmread(file, stop_before_pixels=True, force=True)


def read_report(report):
    return dcmread(BytesIO(report.data))


def build_report_dataset(film=None, result=None, kind=ReportKind.MEASUREMENT, **options):
    """Build a report, and parse it as a receiver would."""
    film = make_header() if film is None else film
    return read_report(build_report(kind, result or make_analysis(), film, **options))


def save_report(report, output_directory):
    path = output_directory / f"{report.sop_instance_uid}.dcm"
    path.write_bytes(report.data)
    return path


def find_content_items(dataset, code_value):
    """Return the content items, at any depth, whose concept name has `code_value`."""
    sequences = (element.value for element in dataset.iterall() if element.keyword == "ContentSequence")
    return [item for items in sequences for item in items if item.ConceptNameCodeSequence[0].CodeValue == code_value]


_PROCEDURE_CODE = {"CodeValue": "36643-5", "CodingSchemeDesignator": "LN", "CodeMeaning": "Röntgen".encode("latin-1")}
# Arguments of make_header
HEADER_VARIANTS = {
    "minimal": dict.fromkeys([*TYPE_2_KEYWORDS, "PatientOrientation"]),
    "invalid": {
        "SpecificCharacterSet": "ISO IR 100",
        "PatientName": "MÜLLER ONE".encode("latin-1"),
        "PatientBirthDate": b"00000000",
        "PatientSex": b"U",
        "PatientAge": b"62",
        "StudyDate": b"2024-01-01",
        "StudyTime": b"10:10:10",
        "StudyDescription": b"\xfc" * 64,
        "InstitutionName": b"North\\South",
        "ReferringPhysicianName": b"a^b^c^d^e^f",
        "TimezoneOffsetFromUTC": b"CET",
        "IssuerOfAccessionNumberSequence": [make_dataset()],
        "ProcedureCodeSequence": [make_dataset(CodeValue="1"), make_dataset()],
        "RequestAttributesSequence": [make_dataset()],
    },
    "complete": {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientAge": "054Y",
        "IssuerOfPatientID": "North",
        "IssuerOfPatientIDQualifiersSequence": [make_dataset(UniversalEntityID="1.2.3", UniversalEntityIDType="ISO")],
        "IssuerOfAccessionNumberSequence": [make_dataset(LocalNamespaceEntityID="RIS")],
        "StudyDescription": "Chest",
        "InstitutionName": "North",
        "TimezoneOffsetFromUTC": "+0100",
        "ProcedureCodeSequence": [make_dataset(**_PROCEDURE_CODE)],
        "RequestAttributesSequence": [
            make_dataset(RequestedProcedureID="P1", RequestedProcedureCodeSequence=[make_dataset(**_PROCEDURE_CODE)])
        ],
    },
}
