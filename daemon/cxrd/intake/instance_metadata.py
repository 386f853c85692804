"""Computes an instance's content digest and study key, and reads its identifiers.

Databases store the digests and keys, so a change to their inputs would split studies after an upgrade.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from pydicom import Dataset
from pydicom.misc import is_dicom
from pydicom.uid import SecondaryCaptureImageStorage
from pynetdicom.dsutils import split_dataset

from cxrd.identifiers import WORD_LISTS, is_placeholder, normalise_identifier
from cxrd.intake.rejection_note import parse_rejection_note
from cxrd.storage.database.instances import DerivationLevel, InstanceMetadata, PatientStudyIdentifiers
from cxrd_models.dicom.attributes import get_code_string, get_items, get_sop_class_uid, get_string
from cxrd_models.dicom.file_reader import DicomFile, open_film
from cxrd_models.dicom.own_output import is_own_output
from cxrd_models.errors import FilmFailedError
from cxrd_models.films.header_filter import SOP_CLASSES, is_sent_as_frontal_chest
from cxrd_models.report_text import is_sr

_MAX_CODE_STRING_LENGTH = 16
_MAX_VIEW_LENGTH = 64  # that of a Code Meaning
_VIEW_WORD = re.compile(r"\b(?:PA|AP|LAT|LATERAL)\b")
_READ_CHUNK_BYTES = 1 << 18
_PIXEL_BLOCK_BYTES = 1 << 14
_MAX_HASHED_PIXEL_BYTES = 1 << 21
# Each is a sequence, and an attribute of its first item.
_NESTED_ISSUER_KEYWORDS = (
    ("IssuerOfPatientIDQualifiersSequence", "UniversalEntityID"),
    ("IssuerOfAccessionNumberSequence", "UniversalEntityID"),
    ("IssuerOfAccessionNumberSequence", "LocalNamespaceEntityID"),
)
_PREDECESSOR_CODES = ("121320", "121330")  # DCM: Uncompressed predecessor, Lossy compressed predecessor
_KEY_IDENTIFIER_KEYWORDS = ("PatientID", "IssuerOfPatientID", "StudyInstanceUID")
_KEY_DEMOGRAPHIC_KEYWORDS = ("PatientName", "PatientBirthDate")
_KEY_PLACEHOLDER_KEYWORDS = ("PatientSex", "PatientAge", "AccessionNumber", "StudyDate", "StudyTime")


def read_instance_metadata(path: Path, header: Dataset | None, digest: str | None = None) -> InstanceMetadata:
    """Return the metadata of the file at `path`.

    `header` is the file's header, or None for a PNG or JPEG. If `digest` is given, the file is not read again.
    """
    try:
        digest = digest or _compute_digest(path)
        if header is None:
            return InstanceMetadata(digest)
        study_instance_uid = _format_key_component(header, "StudyInstanceUID")
        study_key = compute_study_key(header) if study_instance_uid else digest
        is_image = "Rows" in header and not is_own_output(header)
        # Findings cannot describe a study that has only a presentation state, a dose report or cxrd's own image.
        has_identifiers = is_image or is_sr(header)
        identifiers = _read_identifiers(header, study_instance_uid, study_key)
        return InstanceMetadata(
            digest=digest,
            study_key=study_key,
            sop_instance_uid=_format_key_component(header, "SOPInstanceUID") or None,
            study_instance_uid=study_instance_uid or None,
            identifiers=identifiers if has_identifiers else None,
            is_frontal=is_sent_as_frontal_chest(header) if is_image else None,
            non_image_identifiers=None if has_identifiers else identifiers,
            pixel_digest=_compute_pixel_digest(path) if is_image and get_sop_class_uid(header) in SOP_CLASSES else None,
            derivation_level=_get_derivation_level(header),
            predecessor_uid=_get_predecessor_uid(header),
            rejection_note=parse_rejection_note(header),
            view_position=_get_view(header)[:_MAX_VIEW_LENGTH] or None,
            patient_sex=get_code_string(header, "PatientSex")[:_MAX_CODE_STRING_LENGTH] or None,
            is_stat=_has_stat_priority(header),
        )
    except (OSError, MemoryError):
        raise
    except Exception:  # pydicom parses values lazily, and raises many exception types
        raise FilmFailedError("the attributes that identify the film are damaged; export it again") from None


def compute_study_key(header: Dataset) -> str:
    """Return a digest of every attribute that bears on the patient and the study.

    Equal keys imply one study. Where the patient ID is a placeholder, only equal keys do.
    """
    components = [_format_key_component(header, keyword) for keyword in _KEY_IDENTIFIER_KEYWORDS]
    for keyword in _KEY_DEMOGRAPHIC_KEYWORDS:
        words = re.findall(r"\w+", _format_key_component(header, keyword).casefold())
        components.append(" ".join(words))
    if is_placeholder(_format_key_component(header, "PatientID")):
        components += [_format_key_component(header, keyword) for keyword in _KEY_PLACEHOLDER_KEYWORDS]
    return hashlib.sha256(json.dumps(components).encode()).hexdigest()


def create_content_hash(file_meta: Dataset) -> blake3:
    """Return a hash that holds the transfer syntax, for the caller to update with the data set.

    The rest of the file meta information is excluded, because it depends on how the file was transferred.
    """
    # For a 15 MB film, SHA-256 would take longer than receiving and writing it.
    return blake3(_format_key_component(file_meta, "TransferSyntaxUID").encode())


def _format_key_component(dataset: Dataset, keyword: str) -> str:
    """Return pydicom's representation of an attribute, from which the stored keys are computed.

    `get_string` cannot replace it: that joins multiple values differently, and does not raise for a corrupt value.
    """
    return str(dataset.get(keyword) or "").strip(" \0")


def _read_identifiers(header: Dataset, study_instance_uid: str, study_key: str) -> PatientStudyIdentifiers:
    issuers = {"IssuerOfPatientID": get_string(header, "IssuerOfPatientID")}
    for sequence_keyword, keyword in _NESTED_ISSUER_KEYWORDS:
        if items := get_items(header, sequence_keyword):
            issuers[f"{sequence_keyword}.{keyword}"] = get_string(items[0], keyword)
    return PatientStudyIdentifiers(
        patient_id=get_string(header, "PatientID"),
        accession_number=get_string(header, "AccessionNumber"),
        issuers={attribute: issuer for attribute, issuer in issuers.items() if issuer},
        study_instance_uid=study_instance_uid,
        study_key=study_key,
        patient_name=get_string(header, "PatientName"),
        birth_date=get_string(header, "PatientBirthDate"),
        study_date=get_string(header, "StudyDate"),
    )


def _get_view(header: Dataset) -> str:
    """Return View Position or, since many devices leave that empty, the coded view or the series' only view word."""
    coded_views = [get_code_string(item, "CodeMeaning") for item in get_items(header, "ViewCodeSequence")[:1]]
    view_words = set(_VIEW_WORD.findall(get_code_string(header, "SeriesDescription")))
    candidates = [get_code_string(header, "ViewPosition"), *coded_views, *(view_words if len(view_words) == 1 else ())]
    return next(filter(None, candidates), "")


def _has_stat_priority(header: Dataset) -> bool:
    """Modalities copy the priority from their worklist to the top level, or into the request's item."""
    return any(
        normalise_identifier(get_string(dataset, keyword)) in WORD_LISTS["stat"]
        for dataset in (header, *get_items(header, "RequestAttributesSequence"))
        for keyword in ("RequestedProcedurePriority", "StudyPriorityID")
    )


def _get_derivation_level(header: Dataset) -> DerivationLevel:
    """Classify by values 1 and 2 of Image Type (PS3.3 C.7.6.1.1.2), and by whether a source image is named."""
    image_type = get_code_string(header, "ImageType").split("\\")
    if image_type[0] == "ORIGINAL":
        return DerivationLevel.ORIGINAL
    if get_sop_class_uid(header) == SecondaryCaptureImageStorage:
        return DerivationLevel.CAPTURE
    if image_type[0] != "DERIVED":
        return DerivationLevel.ORIGINAL
    is_secondary = image_type[1:2] == ["SECONDARY"] or get_items(header, "SourceImageSequence")
    return DerivationLevel.DERIVED_SECONDARY if is_secondary else DerivationLevel.DERIVED_PRIMARY


def _get_predecessor_uid(header: Dataset) -> str | None:
    """Lossy compression gives a new SOP Instance UID, and names the source image (PS3.3 C.7.6.1.1.5)."""
    for source in get_items(header, "SourceImageSequence"):
        purposes = get_items(source, "PurposeOfReferenceCodeSequence")
        if any(get_string(purpose, "CodeValue") in _PREDECESSOR_CODES for purpose in purposes):
            return get_string(source, "ReferencedSOPInstanceUID") or None
    return None


def _compute_pixel_digest(path: Path) -> str | None:
    """Hash Pixel Data as it is encoded. Return None if it cannot be read, which the analysis then reports.

    Above `_MAX_HASHED_PIXEL_BYTES`, evenly spaced blocks are hashed: 3 rows in 24 of a 15 MB film. Two exposures differ
    in every row, and hashing all of it would add a quarter to the time that its sender waits.
    """
    with suppress(FilmFailedError), open_film(path) as file:
        if isinstance(file, DicomFile) and (element := file.pixel_element):
            length = file.reader.size - element.offset if element.is_encapsulated else element.length
            stride = _PIXEL_BLOCK_BYTES * (length // _MAX_HASHED_PIXEL_BYTES + 1)
            pixel_hash = blake3(length.to_bytes(8))
            for start in range(0, length, stride):
                pixel_hash.update(
                    file.reader.read_range(element.offset + start, min(_PIXEL_BLOCK_BYTES, length - start))
                )
            return pixel_hash.hexdigest()
    return None


def _compute_digest(path: Path) -> str:
    file_meta, dataset_offset = split_dataset(path) if is_dicom(path) else (Dataset(), 0)
    content_hash = create_content_hash(file_meta)
    with path.open("rb") as file:
        file.seek(dataset_offset)
        while chunk := file.read(_READ_CHUNK_BYTES):
            content_hash.update(chunk)
    return content_hash.hexdigest()
