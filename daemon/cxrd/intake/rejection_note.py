"""Reads an IHE Imaging Object Change Management rejection note, which is a Key Object Selection document."""

from pydicom import Dataset
from pydicom.uid import KeyObjectSelectionDocumentStorage

from cxrd.storage.database.instances import RejectionNote
from cxrd_models.dicom.attributes import get_code_string, get_items, get_sop_class_uid, get_string

# By document title, from PS3.16 CID 7010. 113039, "Data Retention Policy Expired", says nothing against a result.
_REASON_BY_TITLE = {
    ("113001", "DCM"): "the film was rejected for quality reasons",
    ("113037", "DCM"): "the film was rejected for patient safety reasons",
    ("113038", "DCM"): "the film was rejected for an incorrect modality worklist entry",
}


def parse_rejection_note(header: Dataset) -> RejectionNote | None:
    """Return the instances that `header` rejects, or None if it is any other object.

    A conforming note lists each instance both in its content and in its evidence, which alone gives the study.
    """
    if get_sop_class_uid(header) != KeyObjectSelectionDocumentStorage:
        return None
    titles = get_items(header, "ConceptNameCodeSequence")[:1]
    codes = [(get_string(title, "CodeValue"), get_code_string(title, "CodingSchemeDesignator")) for title in titles]
    if not codes or codes[0] not in _REASON_BY_TITLE:
        return None
    own_study_uid = get_string(header, "StudyInstanceUID") or None
    study_uids = {uid: own_study_uid for item in get_items(header, "ContentSequence") for uid in _list_uids(item)}
    for study in get_items(header, "CurrentRequestedProcedureEvidenceSequence"):
        for series in get_items(study, "ReferencedSeriesSequence"):
            study_uids |= dict.fromkeys(_list_uids(series), get_string(study, "StudyInstanceUID") or own_study_uid)
    return RejectionNote(_REASON_BY_TITLE[codes[0]], study_uids)


def _list_uids(item: Dataset) -> list[str]:
    uids = (get_string(reference, "ReferencedSOPInstanceUID") for reference in get_items(item, "ReferencedSOPSequence"))
    return [uid for uid in uids if uid]
