"""Build the objects that correct a study, and read what a destination of `InProcessService` receives."""

from copy import deepcopy
from io import BytesIO

from PIL import Image
from pydicom import dcmread
from pydicom.encaps import encapsulate
from pydicom.sr.codedict import codes
from pydicom.uid import JPEGBaseline8Bit, KeyObjectSelectionDocumentStorage

from cxrd.reports import report_text
from cxrd.storage.database import outbox
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.outbox import DeliveryState
from tests.support.dictations import make_code_sequence, make_dataset, make_text_sr

QUALITY = codes.DCM.RejectedForQualityReasons
PATIENT_SAFETY = codes.DCM.RejectedForPatientSafetyReasons
WRONG_WORKLIST_ENTRY = codes.DCM.IncorrectModalityWorklistEntry
RETENTION_EXPIRED = codes.DCM.DataRetentionPolicyExpired
OTHER_PATIENT = {"PatientID": "PHANTOM0099", "PatientName": "Other^Person"}


def make_rejection_note(*instances, title=PATIENT_SAFETY, **attributes):
    """Build a Key Object Selection document that names `instances`, in the study of the first."""

    def make_references(instance):
        return [
            make_dataset(ReferencedSOPClassUID=instance.SOPClassUID, ReferencedSOPInstanceUID=instance.SOPInstanceUID)
        ]

    def make_evidence(instance):
        series = make_dataset(
            SeriesInstanceUID=instance.SeriesInstanceUID, ReferencedSOPSequence=make_references(instance)
        )
        return make_dataset(StudyInstanceUID=instance.StudyInstanceUID, ReferencedSeriesSequence=[series])

    defaults = {
        "SOPClassUID": KeyObjectSelectionDocumentStorage,
        "Modality": "KO",
        **dict.fromkeys(("CompletionFlag", "VerificationFlag", "PreliminaryFlag")),
        "ConceptNameCodeSequence": make_code_sequence(title.value, title.scheme_designator, title.meaning),
        "CurrentRequestedProcedureEvidenceSequence": [make_evidence(instance) for instance in instances],
        "ContentSequence": [
            make_dataset(
                RelationshipType="CONTAINS", ValueType="IMAGE", ReferencedSOPSequence=make_references(instance)
            )
            for instance in instances
        ],
    }
    return make_text_sr("", instances[0], **defaults | attributes)


def copy_instance(instance, **attributes):
    """Return `instance` with the same UIDs and pixels, and a changed header."""
    copy = deepcopy(instance)
    copy.update(attributes)
    return copy


def compress_lossily(film, *, has_new_uid=False):
    """Return a 12-bit `film` in JPEG Baseline. With a new UID it names its source, as DCMTK's output does."""
    pixels, stream = (film.pixel_array >> 4).astype("uint8"), BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=90)
    copy = copy_instance(film, LossyImageCompression="01")
    copy.set_pixel_data(pixels, "MONOCHROME2", 8, generate_instance_uid=has_new_uid)
    copy.PixelData, copy.file_meta.TransferSyntaxUID = encapsulate([stream.getvalue()]), JPEGBaseline8Bit
    if has_new_uid:
        purpose = make_code_sequence("121320", "DCM", "Uncompressed predecessor")
        source = make_dataset(ReferencedSOPInstanceUID=film.SOPInstanceUID, PurposeOfReferenceCodeSequence=purpose)
        copy.update({"SourceImageSequence": [source], "ImageType": ["DERIVED", "PRIMARY"]})
    return copy


def collect_reports(service, name="pacs"):
    """Deliver the reports that are pending for a destination. Return each as a data set, or an ORU as bytes."""
    with service.database.transaction(durable=False) as db:
        entries = [
            entry for priority in (True, False) for entry in outbox.list_pending(db, name, 99, high_priority=priority)
        ]
        for entry in entries:
            outbox.record_attempt(db, Actor(name), entry, DeliveryState.DELIVERED, "status 0000")
    reports = [entry.report for entry in entries]
    return [report.data if report.kind == "oru" else dcmread(BytesIO(report.data)) for report in reports]


def classify_report(report):
    """Return what a Basic Text SR concludes: "withdrawn", "not analysed", "positive" or "negative"."""
    text = report_text(report)
    phrases = {
        "withdrawn": "Withdrawn.",
        "not analysed": "Not analysed.",
        "positive": "Pneumonia: present",
        "negative": "Pneumonia: absent",
    }
    (conclusion,) = (conclusion for conclusion, phrase in phrases.items() if phrase in text)
    return conclusion


def collect_conclusions(service, name="pacs"):
    return [classify_report(report) for report in collect_reports(service, name)]


def list_predecessor_uids(report):
    return [
        reference.ReferencedSOPInstanceUID
        for study in report.get("PredecessorDocumentsSequence", [])
        for series in study.ReferencedSeriesSequence
        for reference in series.ReferencedSOPSequence
    ]
