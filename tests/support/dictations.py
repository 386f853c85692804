"""Build Structured Reports as a dictation system writes them."""

from copy import deepcopy

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import BasicTextSRStorage, ExplicitVRLittleEndian, generate_uid

from tests.support.images import make_chest_film

_REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber"),
)
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence")
_RADIOLOGIST_NAME = "Phantom^Reader"


def make_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def make_code_sequence(value, scheme, meaning):
    return [make_dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def make_content_item(value_type, name, relationship="CONTAINS", **attributes):
    """`name` is a code's (value, scheme, meaning), or only the meaning of a private code."""
    name = make_code_sequence("1", "99PHANTOM", name) if isinstance(name, str) else make_code_sequence(*name)
    return make_dataset(RelationshipType=relationship, ValueType=value_type, ConceptNameCodeSequence=name, **attributes)


def make_text_item(name, text):
    return make_content_item("TEXT", name, TextValue=text)


def make_container(name, *children):
    return make_content_item("CONTAINER", name, ContinuityOfContent="SEPARATE", ContentSequence=list(children))


def make_observer_context(observer_type):
    """Return the observer context items for `observer_type`, which is "Person" or "Device"."""
    context = "HAS OBS CONTEXT"
    value = make_code_sequence({"Person": "121006", "Device": "121007"}[observer_type], "DCM", observer_type)
    return [
        make_content_item("CODE", ("121005", "DCM", "Observer Type"), context, ConceptCodeSequence=value),
        make_content_item("PNAME", ("121008", "DCM", "Person Observer Name"), context, PersonName=_RADIOLOGIST_NAME)
        if observer_type == "Person"
        else make_content_item("UIDREF", ("121012", "DCM", "Device Observer UID"), context, UID=generate_uid()),
    ]


def make_text_sr(findings, film=None, *, impression="", final=False, **attributes):
    """Return a radiologist's Basic Text SR for the study of `film`, or for a new study.

    `attributes` override the defaults, and a value of None omits the attribute.
    """
    film = make_chest_film() if film is None else film
    sections = [
        make_container((heading_code, "DCM", f"{name}s"), make_text_item((item_code, "DCM", name), text))
        for heading_code, item_code, name, text in [
            ("121070", "121071", "Finding", findings),
            ("121072", "121073", "Impression", impression),
        ]
        if text
    ]
    verifier = make_dataset(
        VerifyingObserverName=_RADIOLOGIST_NAME,
        VerifyingObserverIdentificationCodeSequence=[],
        VerifyingOrganization="Phantom Hospital",
        VerificationDateTime="20240506090000",
    )
    defaults = {
        **{keyword: film.get(keyword, "") for keyword in _REQUIRED_KEYWORDS},
        **{keyword: deepcopy(film.get(keyword)) for keyword in _OPTIONAL_KEYWORDS},
        "PatientName": str(film.get("PatientName", "")),
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": BasicTextSRStorage,
        "SOPInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "Modality": "SR",
        "Manufacturer": "Phantom Dictation",
        "SeriesNumber": 500,
        "InstanceNumber": 1,
        "ContentDate": "20240506",
        "ContentTime": "090000",
        "ReferencedPerformedProcedureStepSequence": [],
        "PerformedProcedureCodeSequence": [],
        "CompletionFlag": "COMPLETE" if final else "PARTIAL",
        "VerificationFlag": "VERIFIED" if final else "UNVERIFIED",
        "PreliminaryFlag": "FINAL" if final else "PRELIMINARY",
        "VerifyingObserverSequence": [verifier] if final else None,
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": make_code_sequence("18748-4", "LN", "Diagnostic Imaging Report"),
        "ContinuityOfContent": "SEPARATE",
        "ContentSequence": [*make_observer_context("Person"), *sections],
    }
    report = make_dataset(**{keyword: value for keyword, value in (defaults | attributes).items() if value is not None})
    report.file_meta = FileMetaDataset()
    report.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    report.file_meta.MediaStorageSOPClassUID = report.get("SOPClassUID", BasicTextSRStorage)
    report.file_meta.MediaStorageSOPInstanceUID = report.get("SOPInstanceUID", defaults["SOPInstanceUID"])
    return report
