"""The attributes that identify cxrd and the models behind a result."""

from cxrd.implementation import VERSION
from cxrd.reports.codes import build_code_sequence
from cxrd.reports.part10 import CONTROL_CHARACTERS, Attributes
from cxrd.reports.uids import derive_uid
from cxrd_models import MANUFACTURER
from cxrd_models.results import Analysis, ModelIdentity, StudyResult

_MAX_LONG_STRING_BYTES = 64


def build_equipment_attributes(result: StudyResult) -> Attributes:
    equipment = {"Manufacturer": MANUFACTURER, "ManufacturerModelName": MANUFACTURER, "SoftwareVersions": VERSION}
    if not isinstance(result, Analysis):
        return equipment
    provenance = result.provenance
    contributors = [_build_contributing_equipment(provenance.scorer, provenance.bundle_id, "Scored the film")]
    if result.draft.impression:
        description = "Drafted the impression"
        contributors.append(_build_contributing_equipment(provenance.drafter, provenance.bundle_id, description))
    return {**equipment, "ContributingEquipmentSequence": contributors}


def _build_contributing_equipment(model: ModelIdentity, bundle_id: str, description: str) -> Attributes:
    return {
        "PurposeOfReferenceCodeSequence": build_code_sequence("processing_equipment"),
        "Manufacturer": _to_long_string(model.manufacturer) or "Unknown",
        "ManufacturerModelName": _to_long_string(model.name),
        "DeviceSerialNumber": _to_long_string(bundle_id),
        "SoftwareVersions": _to_long_string(model.digest),
        "DeviceUID": derive_uid("model", model.digest),
        "ContributionDescription": description,
    }


def _to_long_string(text: str) -> str:
    """Convert `text` to a valid LO value. A recipe may give its models any name."""
    text = CONTROL_CHARACTERS.sub(" ", text).replace("\\", "/")
    return text.encode(errors="replace")[:_MAX_LONG_STRING_BYTES].decode(errors="ignore").strip()
