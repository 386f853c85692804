"""Helpers for tests that send messages to the in-process service."""

from cxrd.storage.database.stored_json import load_draft
from tests.support.hl7 import build_msh, build_obr, build_oru_message
from tests.support.processes import query_database


def build_timed_message(minute, *obx_segments, application="RIS", patient=None, **obr_fields):
    header = build_msh(f3=application, f7=f"2024050609{minute:02}")
    return build_oru_message(*obx_segments, header=header, patient=patient, order=build_obr(**obr_fields))


def get_draft(service, study_id=1):
    """Return the study's draft. FakeWorker uses the dictated findings as the impression."""
    ((draft_json,),) = query_database(service.database.directory, f"SELECT draft FROM studies WHERE id = {study_id}")
    return load_draft(draft_json)


def list_statuses(service):
    rows = query_database(service.database.directory, "SELECT status FROM dictations ORDER BY id")
    return [status for (status,) in rows]


def get_ack_code(ack):
    return ack["MSA.1"] if ack else None
