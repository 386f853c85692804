"""The final report's text, from SRs and HL7 messages, and its comparison with the study's result."""

from dataclasses import replace
from itertools import permutations

import pytest
from pydicom.uid import generate_uid

from cxrd.admin.corrections import withdraw_study
from cxrd.config import Hl7Config
from cxrd.hl7.mllp import MllpFrame
from cxrd.intake.hl7.handler import Hl7MessageHandler
from cxrd.pipeline.final_report import FinalReport, find_final_report
from cxrd.reports import wording
from cxrd.storage.database.audit_log import Actor, Sender
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.queries import agreement
from cxrd_models.labelling import reports
from cxrd_models.results import Score
from tests.support.corrections import collect_reports, make_rejection_note
from tests.support.dictations import make_container, make_text_item, make_text_sr
from tests.support.hl7 import RADIOLOGIST, build_msh, build_obr, build_obx, build_oru_message
from tests.support.in_process_service import make_scored_film
from tests.support.processes import query_database

NEGATIVE_FILM, POSITIVE_FILM = make_scored_film(score=20), make_scored_film(score=90)
NORMAL, PNEUMONIA, UNCERTAIN = "The lungs are clear.", "Right lower lobe pneumonia.", "Possible pneumonia."
COMPLETE_UNVERIFIED = {"CompletionFlag": "COMPLETE", "PreliminaryFlag": None}


def make_final_sr(findings, hour=9, film=NEGATIVE_FILM, **attributes):
    return make_text_sr(findings, film, **{"final": True, "ContentTime": f"{hour:02}"} | attributes)


def make_addendum_sr(text, hour):
    return make_final_sr("", hour, ContentSequence=[make_container("Addendum", make_text_item("Text", text))])


def make_oru(*segments, status="F", hour=9):
    header = build_msh(f7=f"20240506{hour:02}0000")
    return build_oru_message(*segments, header=header, order=build_obr(f25=status, f32=RADIOLOGIST))


def receive_inputs(service, *inputs):
    """Receive each data set or HL7 message, and run the pipeline after each."""
    for item in inputs:
        if isinstance(item, bytes):
            Hl7MessageHandler(Hl7Config(), service.ingestor).handle_frame(MllpFrame(item, True), Sender("HL7"))
            service.run_until_idle()
        else:
            service.receive_objects(item)


def get_final_report(service):
    with service.database.transaction() as db:
        return find_final_report(db, 1)


def get_counts(service):
    """Return the non-zero counts by finding, sender and outcome."""
    with service.database.transaction() as db:
        counts_by_key = agreement.sum_all_counts(db)
    return {
        (*key, outcome): count
        for key, counts in counts_by_key.items()
        for outcome, count in vars(counts).items()
        if count
    }


def list_outcomes(service):
    """Return the outcome of each counted comparison, after checking that the counts match the stored comparisons."""
    counts = get_counts(service)
    query = "SELECT finding, sender, outcome, count(*) FROM report_comparisons GROUP BY 1, 2, 3"
    assert {tuple(key): count for *key, count in query_database(service.database.directory, query)} == counts
    return [outcome for (_, _, outcome), count in counts.items() for _ in range(count)]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        pytest.param(
            [make_final_sr(NORMAL, impression=PNEUMONIA)],
            FinalReport(f"FINDINGS:\n{NORMAL}\nIMPRESSION:\n{PNEUMONIA}", is_verified=True),
            id="verified SR",
        ),
        pytest.param(
            [make_final_sr("", impression=PNEUMONIA, final=False, **COMPLETE_UNVERIFIED)],
            FinalReport(f"IMPRESSION:\n{PNEUMONIA}", is_verified=False),
            id="complete SR with only an impression",
        ),
        pytest.param(
            [make_final_sr(NORMAL), make_final_sr(PNEUMONIA, 10, final=False, **COMPLETE_UNVERIFIED)],
            FinalReport(f"FINDINGS:\n{NORMAL}", is_verified=True),
            id="verified outranks newer unverified",
        ),
        pytest.param(
            [make_final_sr(NORMAL, final=False, **COMPLETE_UNVERIFIED), make_addendum_sr(PNEUMONIA, 10)],
            FinalReport(f"FINDINGS:\n{NORMAL}\nAddendum: {PNEUMONIA}", is_verified=False),
            id="verified addendum to unverified report",
        ),
        pytest.param(
            [make_oru(build_obx(NORMAL, "&GDT", f11="F"), build_obx(PNEUMONIA, "&IMP", f11="F"))],
            FinalReport(f"FINDINGS:\n{NORMAL}\nIMPRESSION:\n{PNEUMONIA}", is_verified=True),
            id="ORU with a labelled impression",
        ),
        pytest.param(
            [make_oru(f"NTE|1||IMPRESSION: {PNEUMONIA}")],
            FinalReport(f"IMPRESSION:\n{PNEUMONIA}", is_verified=True),
            id="ORU with an impression in a note",
        ),
        pytest.param([make_final_sr(NORMAL, final=False)], None, id="partial SR"),
        pytest.param([make_final_sr(NORMAL, final=False, CompletionFlag="COMPLETE")], None, id="preliminary SR"),
        pytest.param([make_oru(status="P")], None, id="preliminary ORU"),
        pytest.param([make_addendum_sr(PNEUMONIA, 10)], None, id="addendum alone"),
        pytest.param([make_final_sr(f"Pneumonia: present. {wording.DRAFT}")], None, id="SR that quotes cxrd"),
        pytest.param([make_oru(build_obx(f"Pneumonia: present. {wording.DRAFT}"))], None, id="ORU that quotes cxrd"),
    ],
)
def test_final_report_is_selected(service, inputs, expected):
    receive_inputs(service, NEGATIVE_FILM, *inputs)
    assert get_final_report(service) == expected


@pytest.mark.parametrize("verification_flag", ["UNVERIFIED", "VERIFIED"])
def test_own_report_is_never_final_report(service, verification_flag):
    receive_inputs(service, POSITIVE_FILM)
    (report,) = collect_reports(service)
    report.VerifyingObserverSequence = make_final_sr(NORMAL).VerifyingObserverSequence
    report.update({"CompletionFlag": "COMPLETE", "PreliminaryFlag": "FINAL", "VerificationFlag": verification_flag})

    receive_inputs(service, report)

    assert get_final_report(service) is None
    assert list_outcomes(service) == []


@pytest.mark.parametrize(
    ("film", "text", "expected_outcome"),
    [
        (POSITIVE_FILM, PNEUMONIA, "both_positive"),
        (NEGATIVE_FILM, NORMAL, "both_negative"),
        (NEGATIVE_FILM, PNEUMONIA, "report_only"),
        (POSITIVE_FILM, NORMAL, "model_only"),
        (POSITIVE_FILM, UNCERTAIN, "uncertain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_result_is_compared_with_impression(service, film, text, expected_outcome):
    receive_inputs(service, film, make_final_sr("", impression=text))
    assert get_counts(service) == {("Pneumonia", "ROOM1", expected_outcome): 1}


SCENARIOS = {
    "amendment": ([NEGATIVE_FILM, make_final_sr(NORMAL), make_final_sr(PNEUMONIA, 10)], ["report_only"]),
    "addendum": ([NEGATIVE_FILM, make_final_sr(NORMAL), make_addendum_sr(PNEUMONIA, 10)], ["report_only"]),
    "retraction": ([POSITIVE_FILM, make_oru(), make_oru(status="X", hour=10)], []),
    "revision": ([NEGATIVE_FILM, POSITIVE_FILM, make_final_sr(PNEUMONIA)], ["both_positive"]),
    "rejection": ([POSITIVE_FILM, make_final_sr(PNEUMONIA), make_rejection_note(POSITIVE_FILM)], []),
}


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_outcome_does_not_depend_on_arrival_order(service, scenario, order):
    inputs, expected_outcomes = SCENARIOS[scenario]
    receive_inputs(service, *(inputs[index] for index in order))
    assert list_outcomes(service) == expected_outcomes


def test_each_assessed_finding_is_compared_in_shadow_mode(service, monkeypatch):
    def analyse_film(path, analyse_primary=service.worker.analyse_film):
        analysis = analyse_primary(path)
        return replace(analysis, scores=analysis.scores | {"Cardiomegaly": Score(0.1, 0.5, True), "Edema": None})

    monkeypatch.setattr(service.worker, "analyse_film", analyse_film)
    service.start(shadow=True)

    receive_inputs(service, NEGATIVE_FILM, make_final_sr("Marked cardiomegaly. Pulmonary edema."))

    assert get_counts(service) == {
        ("Cardiomegaly", "ROOM1", "report_only"): 1,
        ("Pneumonia", "ROOM1", "both_negative"): 1,
    }


def test_withdrawal_removes_comparison(service):
    receive_inputs(service, POSITIVE_FILM, make_final_sr(NORMAL))
    with service.database.transaction() as db:
        withdraw_study(db, 1, "wrong patient", Actor("admin"))
    service.run_until_idle()
    assert list_outcomes(service) == []


def test_merged_studies_are_counted_once(service):
    other_film = make_scored_film(score=90, PatientID="PHANTOM0099")
    receive_inputs(
        service, NEGATIVE_FILM, make_final_sr(PNEUMONIA), other_film, make_final_sr(PNEUMONIA, film=other_film)
    )
    assert list_outcomes(service) == ["both_positive", "report_only"]

    old, surviving = PatientStudyIdentifiers("PHANTOM0099", ""), PatientStudyIdentifiers("PHANTOM0001", "")
    service.ingestor.merge_patient(old, surviving, Sender("HL7"), occurred_at=1)
    service.run_until_idle()

    assert list_outcomes(service) == ["both_positive"]


def test_retention_erases_evidence_and_keeps_counts(service):
    receive_inputs(service, NEGATIVE_FILM, make_final_sr(PNEUMONIA))
    service.deliver_reports()

    service.run_retention(31)

    assert get_counts(service) == {("Pneumonia", "ROOM1", "report_only"): 1}
    assert query_database(service.database.directory, "SELECT * FROM report_comparisons") == []
    assert not any(PNEUMONIA.encode() in path.read_bytes() for path in service.database.directory.glob("ledger.*"))


def test_resent_report_restores_text_that_format_2_did_not_store(service):
    report = make_final_sr(PNEUMONIA)
    receive_inputs(service, report)
    with service.database.transaction() as db:
        db.execute("UPDATE dictations SET content = json_set(content, '$.final_text', '')")
    receive_inputs(service, POSITIVE_FILM)
    assert list_outcomes(service) == []

    receive_inputs(service, report)

    assert list_outcomes(service) == ["both_positive"]


@pytest.mark.parametrize("is_report_first", [False, True])
def test_report_is_labelled_outside_transactions(service, monkeypatch, is_report_first):
    def record_transaction_state(text):
        transaction_states.append(connection.in_transaction)
        return split_versions(text)

    transaction_states, split_versions = [], reports.split_versions
    with service.database.transaction() as connection:
        monkeypatch.setattr(reports, "split_versions", record_transaction_state)
    inputs = [NEGATIVE_FILM, make_final_sr(f"{PNEUMONIA} Seen on {generate_uid()}.")]  # not in any cache

    receive_inputs(service, *(reversed(inputs) if is_report_first else inputs))

    assert transaction_states == [False, False]
    assert list_outcomes(service) == ["report_only"]
