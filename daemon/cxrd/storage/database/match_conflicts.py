"""Which attributes of a held dictation differ from those of the stored images. Logs show this, so it has no values."""

from collections.abc import Iterator
from sqlite3 import Connection

from cxrd.identifiers import is_absent
from cxrd.storage.database import patients
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.instances import IS_IN_STUDY, PatientStudyIdentifiers
from cxrd.storage.database.name_comparison import has_birth_date_conflict, has_name_conflict
from cxrd.storage.database.patient_identity import PatientIdentity


def describe_conflict(db: Connection, dictation: PatientStudyIdentifiers, status: DictationStatus) -> str | None:
    """Return the detail of `status`, such as "patient ID", from the closest image. Only a conflict has one."""
    if status not in (DictationStatus.IDENTIFIER_CONFLICT, DictationStatus.DEMOGRAPHICS_CONFLICT):
        return None
    dictation = patients.resolve_identifiers(db, dictation)
    images = _list_related_images(db, dictation)
    differences = [list(_iter_identifier_differences(dictation, image)) for image in images]
    if status is DictationStatus.DEMOGRAPHICS_CONFLICT:
        matching_images = [image for image, names in zip(images, differences, strict=True) if not names]
        differences = [list(_iter_demographic_differences(dictation, image)) for image in matching_images]
    closest = min(filter(None, differences), key=lambda names: (len(names), names), default=["identifier"])
    return " and ".join(closest)


def _list_related_images(db: Connection, dictation: PatientStudyIdentifiers) -> list[PatientStudyIdentifiers]:
    accession_number = None if is_absent(dictation.accession_number) else dictation.accession_number
    rows = db.execute(
        f"""SELECT DISTINCT identifiers FROM instances
            WHERE (study_instance_uid = ? OR accession_number = ?) AND identifiers IS NOT NULL AND {IS_IN_STUDY}""",
        (dictation.study_instance_uid, accession_number),
    )
    return [PatientStudyIdentifiers.from_json(row["identifiers"]) for row in rows]


def _iter_identifier_differences(dictation: PatientStudyIdentifiers, image: PatientStudyIdentifiers) -> Iterator[str]:
    if dictation.patient_id != image.patient_id:
        yield "patient ID"
    numbers = (dictation.accession_number, image.accession_number)
    if numbers[0] != numbers[1] and not any(map(is_absent, numbers)):
        yield "accession number"
    attributes = {name for name, issuer in dictation.issuers.items() if image.issuers.get(name, issuer) != issuer}
    patient_attributes = PatientIdentity.from_identifiers(dictation).issuers.keys()
    if attributes & patient_attributes:
        yield "issuer of the patient ID"
    if attributes - patient_attributes:
        yield "issuer of the accession number"


def _iter_demographic_differences(dictation: PatientStudyIdentifiers, image: PatientStudyIdentifiers) -> Iterator[str]:
    if has_name_conflict(dictation.patient_name, image.patient_name):
        yield "patient name"
    if has_birth_date_conflict(dictation.birth_date, image.birth_date):
        yield "birth date"
