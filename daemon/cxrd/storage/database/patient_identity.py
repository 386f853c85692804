"""The identifier and the demographics of a patient."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from sqlite3 import Connection, Row
from typing import Self

from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.stored_json import dump_json, load_json

_ISSUER_KEYWORD = "IssuerOfPatientID"  # also the prefix of the patient's other issuer attributes


@dataclass(frozen=True, repr=False)
class PatientIdentity:
    """A patient ID and its issuers, which are keyed by DICOM attribute."""

    patient_id: str
    issuers: Mapping[str, str]

    @classmethod
    def from_identifiers(cls, identifiers: PatientStudyIdentifiers) -> Self:
        issuers = {name: issuer for name, issuer in identifiers.issuers.items() if name.startswith(_ISSUER_KEYWORD)}
        return cls(identifiers.patient_id, issuers)

    @classmethod
    def from_row(cls, row: Row, id_column: str = "patient_id", issuers_column: str = "patient_issuers") -> Self:
        return cls(row[id_column] or "", dict(load_json(row[issuers_column])))

    def to_columns(self) -> tuple[str | None, str]:
        return self.patient_id or None, dump_json(dict(self.issuers))

    @property
    def issuer(self) -> str:
        """Issuer of Patient ID, which is part of a study's key."""
        return self.issuers.get(_ISSUER_KEYWORD, "")

    def is_same_patient(self, other: "PatientIdentity") -> bool:
        """Return whether the IDs are equal, and no issuer is present on both sides and differs."""
        return self.patient_id == other.patient_id and all(
            other.issuers.get(name, issuer) == issuer for name, issuer in self.issuers.items()
        )

    def has_same_issuer(self, other: "PatientIdentity") -> bool:
        return any(other.issuers.get(name) == issuer for name, issuer in self.issuers.items())

    def apply_to(self, identifiers: PatientStudyIdentifiers) -> PatientStudyIdentifiers:
        """Return `identifiers` under this ID. No issuer is added, because the sender's later objects would lack it."""
        return replace(identifiers, patient_id=self.patient_id, issuers=self.replace_issuers(identifiers.issuers))

    def replace_issuers(self, issuers: Mapping[str, str]) -> dict[str, str]:
        return {name: self.issuers.get(name, issuer) for name, issuer in issuers.items()}


@dataclass(frozen=True, repr=False)
class PatientDemographics:
    """Corrected values, as a DICOM PN, DA and CS. An empty value corrects nothing."""

    name: str = ""
    birth_date: str = ""
    sex: str = ""

    def to_json(self) -> str:
        return dump_json({"name": self.name, "birth_date": self.birth_date, "sex": self.sex})

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = load_json(text)
        return cls(stored["name"], stored["birth_date"], stored["sex"])

    def overlay(self, newer: "PatientDemographics") -> "PatientDemographics":
        return PatientDemographics(*(new or old for old, new in zip(astuple(self), astuple(newer), strict=True)))


@dataclass(frozen=True, repr=False)
class PatientCorrection:
    """What a study's reports carry in place of the film's values. `identity` is set only after a patient merge."""

    identity: PatientIdentity | None
    demographics: PatientDemographics


def get_patient_correction(db: Connection, study_id: int) -> PatientCorrection | None:
    row = db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone()
    if not (row["has_merged_patient"] or row["demographics"]):
        return None
    return PatientCorrection(
        PatientIdentity.from_row(row) if row["has_merged_patient"] else None,
        PatientDemographics.from_json(row["demographics"]) if row["demographics"] else PatientDemographics(),
    )
