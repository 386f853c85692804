"""Withdrawal of a study that retention has purged."""

from io import BytesIO

import pytest
from pydicom import dcmread

from cxrd.admin.corrections import withdraw_study
from cxrd.config import Hl7Destination
from cxrd.pipeline.routing import Router
from cxrd.pipeline.runner import Pipeline
from cxrd.reports import ReportKind
from cxrd.storage.database.audit_log import Actor
from tests.support.images import make_chest_film


def read_reports(service, column, revision):
    with service.database.transaction() as db:
        return dict(db.execute(f"SELECT kind, {column} FROM reports WHERE revision = ?", (revision,)))


@pytest.mark.slow
def test_purged_study_is_withdrawn_from_tombstones_that_hold_no_name_or_result(service):
    service.start([{"reports": list(ReportKind)}])
    router = Router([*service.config.destinations, Hl7Destination(name="ris", kind="hl7", host="127.0.0.1", port=2575)])
    service.pipeline = Pipeline(service.database, service.worker, service.ingestor.completion_tracker, router)
    service.receive_objects(make_chest_film(1, InstanceNumber=90))
    first_reports = read_reports(service, "sop_instance_uid", 1)
    with service.database.transaction() as db:
        db.execute("UPDATE outbox SET state = 'delivered'")
    service.run_retention(days=31)

    tombstones = read_reports(service, "tombstone", 1)
    assert tombstones.keys() == {*ReportKind, "oru"}
    for tombstone in tombstones.values():
        assert len(tombstone) < 2000
        assert not any(value in tombstone for value in (b"Phantom^", b"19700304", b"0.9000", b"A draft"))

    with service.database.transaction() as db:
        withdraw_study(db, 1, "Wrong patient", Actor("ann"))
    service.run_until_idle()

    withdrawals = read_reports(service, "data", 2)
    assert all(first_reports[kind].encode() in withdrawals[kind] for kind in tombstones)
    assert b'|SCORE^Pneumonia score^99CXRD|1|""||||||W|' in withdrawals["oru"]
    assert b"\rPID|1||PHANTOM0001\r" in withdrawals["oru"]
    for kind in ReportKind:
        dataset = dcmread(BytesIO(withdrawals[kind]))
        assert (dataset.PatientID, dataset.AccessionNumber, dataset.InstanceNumber) == ("PHANTOM0001", "ACC000001", 2)
