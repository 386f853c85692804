"""Whether an ADT message is about a study's patient, or about another hospital's patient who has the same ID."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from sqlite3 import Connection, Row

from cxrd.identifiers import is_placeholder
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.name_comparison import has_birth_date_conflict, is_same_birth_date, is_same_name
from cxrd.storage.database.patient_identity import PatientDemographics, PatientIdentity


@dataclass(frozen=True, repr=False)
class PatientEvidence:
    """A patient ID, and each version of the demographics that one source has for it."""

    identity: PatientIdentity
    versions: Sequence[PatientDemographics]

    @classmethod
    def from_identifiers(cls, identifiers: PatientStudyIdentifiers) -> "PatientEvidence":
        demographics = PatientDemographics(identifiers.patient_name, identifiers.birth_date)
        return cls(PatientIdentity.from_identifiers(identifiers), [demographics])

    def has_same_demographics(self, other: "PatientEvidence") -> bool:
        """Either value suffices, because a correction may change the other."""
        return any(
            is_same_birth_date(first.birth_date, second.birth_date) or is_same_name(first.name, second.name)
            for first, second in product(self.versions, other.versions)
        )


@dataclass(frozen=True, repr=False)
class PatientUpdate:
    """The demographics in an ADT message. If it `is_local`, its ID is known to be this site's."""

    identity: PatientIdentity
    demographics: PatientDemographics
    is_local: bool

    @property
    def evidence(self) -> PatientEvidence:
        return PatientEvidence(self.identity, [self.demographics])


def is_about_patient(message: PatientEvidence, patient: PatientEvidence) -> bool:
    """Return whether `message` applies to `patient`, who has its ID.

    A message that names an authority which the films lack needs agreeing demographics. One that names none only must
    not contradict them.
    """
    if message.identity.has_same_issuer(patient.identity) or message.has_same_demographics(patient):
        return True
    if message.identity.issuers:
        return False
    return is_placeholder(message.identity.patient_id) or not any(
        has_birth_date_conflict(first.birth_date, second.birth_date)
        for first, second in product(message.versions, patient.versions)
    )


def load_study_evidence(db: Connection, study: Row) -> PatientEvidence:
    """Read the demographics of the study's images, as sent and as corrected. A purged study has none."""
    query = "SELECT identifiers FROM instances WHERE study_id = ? AND identifiers IS NOT NULL"
    images = (PatientStudyIdentifiers.from_json(row[0]) for row in db.execute(query, (study["id"],)))
    versions = {PatientDemographics(image.patient_name, image.birth_date) for image in images}
    if study["demographics"]:
        versions.add(PatientDemographics.from_json(study["demographics"]))
    return PatientEvidence(PatientIdentity.from_row(study), list(versions))


def is_about_studies(db: Connection, message: PatientEvidence, studies: Iterable[Row]) -> bool:
    """Return whether `message` applies to one patient's `studies`. Purged ones count only if there is no other."""
    evidence = [load_study_evidence(db, study) for study in studies]
    return any(is_about_patient(message, item) for item in [item for item in evidence if item.versions] or evidence)
