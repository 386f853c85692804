"""Build the data set or the message of a scenario's input. Each is the same on every call."""

from functools import cache

from pydicom.uid import ComputedRadiographyImageStorage, KeyObjectSelectionDocumentStorage

from tests.support.dictations import make_code_sequence, make_dataset, make_text_sr
from tests.support.fault_injection.traffic import InputKind
from tests.support.hl7 import RADIOLOGIST, build_message, build_msh, build_obr, build_obx, build_pid, build_txa
from tests.support.images import make_chest_film, make_chest_pixels
from tests.support.processes import CRASH_ATTRIBUTES

_REJECTION_CODES = ("113001", "113037", "113038")
_EXPIRY_CODE = "113039"


@cache
def get_pixels(image_index):
    return make_chest_pixels(image_index, 128)


def make_identifiers(study_index, identity_change=None):
    """Return the study's identifiers, as they are after `identity_change`."""
    number = 2 * abs(study_index) + 1 + (study_index < 0)
    identifiers = {
        "StudyInstanceUID": f"2.25.{number}",
        "PatientID": f"SURVIVOR{number:05}" if identity_change is InputKind.MERGE else f"PHANTOM{number:05}",
        "PatientName": f"Phantom^Number{number}",
        "PatientBirthDate": f"{1930 + number % 70}0304",
        "AccessionNumber": f"ACC{number:06}",
    }
    return identifiers | {"PatientName": f"Corrected^Name{number}"} if identity_change else identifiers


def format_findings(finding):
    return f"There is a {finding}."


def build_dataset(item):
    uids = {"SOPInstanceUID": item.uid, "SeriesInstanceUID": f"{item.uid}.1"}
    attributes = make_identifiers(item.study_index, item.identity_change) | uids
    if item.kind is InputKind.LATERAL:
        attributes["ViewPosition"] = "LL"
    elif item.kind is InputKind.CRASHING:
        attributes |= CRASH_ATTRIBUTES
    film = make_chest_film(pixels=get_pixels(item.image_index), **attributes)
    if item.kind is InputKind.SR_DICTATION:
        return make_text_sr(format_findings(item.finding), film, ContentTime=f"{item.version:02}0000", **uids)
    if item.kind in (InputKind.REJECTION_NOTE, InputKind.EXPIRY_NOTE):
        return _build_rejection_note(item, film, uids)
    return film


def _build_rejection_note(item, film, uids):
    code = _EXPIRY_CODE if item.kind is InputKind.EXPIRY_NOTE else _REJECTION_CODES[item.version]
    reference = make_dataset(
        ReferencedSOPClassUID=ComputedRadiographyImageStorage, ReferencedSOPInstanceUID=item.target_uid
    )
    series = make_dataset(SeriesInstanceUID=f"{item.target_uid}.1", ReferencedSOPSequence=[reference])
    return make_text_sr(
        "",
        film,
        SOPClassUID=KeyObjectSelectionDocumentStorage,
        Modality="KO",
        ConceptNameCodeSequence=make_code_sequence(code, "DCM", "Rejected"),
        CurrentRequestedProcedureEvidenceSequence=[
            make_dataset(StudyInstanceUID=film.StudyInstanceUID, ReferencedSeriesSequence=[series])
        ],
        ContentSequence=[
            make_dataset(RelationshipType="CONTAINS", ValueType="IMAGE", ReferencedSOPSequence=[reference])
        ],
        **uids,
    )


def build_hl7_message(item):
    """MSH-7 is the hour of `item.version`, as the Content Time of an SR is. A final report is an ORU or an MDM."""
    identifiers = make_identifiers(item.study_index, item.identity_change)
    msh_fields = {"f7": f"20240506{item.version:02}0000", "f10": item.uid[-20:]}
    pid = build_pid(f3=identifiers["PatientID"], f5=identifiers["PatientName"], f7=identifiers["PatientBirthDate"])
    obr_fields = {"f18": identifiers["AccessionNumber"], "f32": RADIOLOGIST}
    obx = build_obx(format_findings(item.finding))
    match item.kind:
        case InputKind.MERGE:
            mrg = f"MRG|{make_identifiers(item.study_index)['PatientID']}"
            return build_message(build_msh(f9="ADT^A40", **msh_fields), "EVN|A40", pid, mrg)
        case InputKind.NAME_UPDATE:
            return build_message(build_msh(f9="ADT^A08", **msh_fields), "EVN|A08", pid)
        case InputKind.FINAL_REPORT | InputKind.EARLY_FINAL_REPORT if item.version % 2:
            txa = build_txa(f15=identifiers["AccessionNumber"])
            return build_message(build_msh(f9="MDM^T02", **msh_fields), pid, txa, obx)
        case InputKind.FINAL_REPORT | InputKind.EARLY_FINAL_REPORT:
            obr_fields["f25"] = "F"
        case InputKind.RETRACTION:
            obx = build_obx("", f11="W")
        case InputKind.UNATTRIBUTED_TEXT:
            msh_fields["f3"], obr_fields["f32"] = "SECONDLOOK", ""
    return build_message(build_msh(**msh_fields), pid, build_obr(**obr_fields), obx)
