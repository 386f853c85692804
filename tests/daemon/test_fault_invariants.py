"""Each invariant check of the fault injection tests accepts a valid result, and rejects corrupted ones."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.support.dicom_peers import SR_SOP_CLASSES
from tests.support.fault_injection import invariants, report_invariants
from tests.support.fault_injection.fresh_run import ExpectedResult, SurvivingInputs, select_surviving_inputs
from tests.support.fault_injection.payloads import make_identifiers
from tests.support.fault_injection.results import (
    NO_SCORE,
    ORU,
    InstanceRow,
    ReceivedReport,
    ResourceSample,
    ScenarioResult,
)
from tests.support.fault_injection.scenario import ScenarioConfig
from tests.support.fault_injection.traffic import Channel, InputKind, ScenarioInput

IDENTIFIERS = make_identifiers(0)
STUDY_UID = IDENTIFIERS["StudyInstanceUID"]
POSITIVE, NEGATIVE = frozenset({("pneumonia", True)}), frozenset({("pneumonia", False)})
HIGH_FILM = ScenarioInput(0, InputKind.FRONTAL, "high", image_index=1)
DICTATION = ScenarioInput(0, InputKind.SR_DICTATION, "dictation", finding="a nodule", version=2)
REJECTION_NOTE = ScenarioInput(0, InputKind.REJECTION_NOTE, "note", target_uid="high")
INPUTS = frozenset(
    {
        ScenarioInput(0, InputKind.FRONTAL, "low", image_index=0),
        HIGH_FILM,
        ScenarioInput(0, InputKind.LATERAL, "lateral"),
        ScenarioInput(0, InputKind.CRASHING, "crashing"),
        DICTATION,
    }
)
SURVIVING_INPUTS = SurvivingInputs({"low": 0, "high": 1}, has_crashing_image=True, finding="a nodule")
INSTANCE_ROWS = [
    InstanceRow("low", STUDY_UID, "scored", None),
    InstanceRow("high", STUDY_UID, "scored", None),
    InstanceRow("lateral", STUDY_UID, "skipped", "not a frontal view: View Position says LL"),
    InstanceRow("crashing", STUDY_UID, "failed", "set aside after 3 tries: the worker died (Segmentation fault)"),
]


def make_revisions(kind):
    first_revision = ReceivedReport(
        uid=f"{kind}.1",
        kind=kind,
        series_uid=kind,
        revision=1,
        predecessor_uids=frozenset(),
        identifiers=IDENTIFIERS,
        evidence_uids=frozenset() if kind == ORU else frozenset({"low"}),
        impression="No pneumonia.",
        score=0.2,
        decisions=NEGATIVE,
        findings=frozenset(),
        remarks=frozenset(),
        digest="",
    )
    second_revision = replace(
        first_revision,
        uid=f"{kind}.2",
        revision=2,
        predecessor_uids=frozenset({first_revision.uid}),
        evidence_uids=frozenset() if kind == ORU else frozenset({"low", "high", "dictation"}),
        impression="A nodule.",
        score=0.7,
        decisions=POSITIVE,
        findings=frozenset({"a nodule"}),
        remarks=frozenset({"unanalysed frontal"}),
    )
    return first_revision, second_revision


FIRST, SECOND = make_revisions(SR_SOP_CLASSES[0])
TEXT_REPORTS = make_revisions(SR_SOP_CLASSES[1])
FIRST_ORU, SECOND_ORU = make_revisions(ORU)
THIRD = replace(SECOND, uid="third", revision=3, predecessor_uids=frozenset({SECOND.uid}))
IDLE_SAMPLE = ResourceSample(memory_mb=100, thread_count=10, open_file_count=12)
VALID_RESULT = ScenarioResult(
    config=ScenarioConfig(study_count=1, max_memory_growth_mb=1),
    acknowledged_inputs=INPUTS,
    expected_scores=[0.2, 0.7],
    expected_results={STUDY_UID: ExpectedResult(SURVIVING_INPUTS, POSITIVE, "A nodule.")},
    healthy_pacs_reports=[FIRST, FIRST, SECOND, *TEXT_REPORTS],
    faulty_pacs_reports=[SECOND, *TEXT_REPORTS],
    ris_reports=[FIRST_ORU, SECOND_ORU],
    instance_rows=INSTANCE_ROWS,
    response_counts=Counter(
        [(Channel.C_STORE, 0), (Channel.C_STORE, 0xA700), (Channel.STOW_RS, None), (Channel.MLLP, "AR")]
    ),
    rejected_report_uids=frozenset({FIRST.uid}),
    dead_lettered_report_uids=(FIRST.uid,),
    dictation_count=1,
    status_problems=("1 film failed. See `cxrd status --troubled`.",),
    resource_samples={"daemon": [replace(IDLE_SAMPLE, memory_mb=90), IDLE_SAMPLE, IDLE_SAMPLE]},
)


def with_healthy_reports(*reports):
    return {"healthy_pacs_reports": [*reports, *TEXT_REPORTS]}


def with_expected_result(decisions=POSITIVE, impression="A nodule.", **input_fields):
    return {
        "expected_results": {
            STUDY_UID: ExpectedResult(replace(SURVIVING_INPUTS, **input_fields), decisions, impression)
        }
    }


def with_last_sample(**fields):
    return {"resource_samples": {"worker": [IDLE_SAMPLE, IDLE_SAMPLE, replace(IDLE_SAMPLE, **fields)]}}


EARLY_FINAL = with_expected_result(final_kind=InputKind.EARLY_FINAL_REPORT)
# For each check, changes to the fields of VALID_RESULT that it must detect.
CORRUPTIONS_BY_CHECK = {
    invariants.check_responses_are_success_or_out_of_resources: [
        {"response_counts": Counter([response])}
        for response in [(Channel.C_STORE, 0xC000), (Channel.STOW_RS, 500), (Channel.MLLP, "AE")]
    ],
    invariants.check_each_instance_has_expected_final_status: [
        {"instance_rows": INSTANCE_ROWS[1:]},
        {"instance_rows": [INSTANCE_ROWS[0]._replace(status="queued"), *INSTANCE_ROWS[1:]]},
        {"instance_rows": [*INSTANCE_ROWS[:3], INSTANCE_ROWS[3]._replace(reason="the file changed or vanished")]},
        {"acknowledged_inputs": INPUTS | {REJECTION_NOTE}},
        with_expected_result(image_index_by_uid={"low": 0}),
    ],
    invariants.check_each_text_is_stored_once: [{"dictation_count": 0}, {"dictation_count": 2}],
    invariants.check_status_command_lists_only_failed_and_moved_films: [
        {"status_problems": ()},
        {"status_problems": ("The queue is at max_queue.", *VALID_RESULT.status_problems)},
        {"acknowledged_inputs": INPUTS | {replace(HIGH_FILM, kind=InputKind.MOVED_FILM, study_index=-1)}},
    ],
    invariants.check_work_fails_only_by_injected_fault: [
        {"instance_failure_reasons": ("the disk is full",)},
        {"dictation_failure_reasons": ("They were set aside after 3 tries: the disk is full.",)},
        {"dead_lettered_report_uids": (SECOND.uid,)},
    ],
    report_invariants.check_latest_result_equals_that_of_fresh_run: [
        {"faulty_pacs_reports": list(TEXT_REPORTS)},
        {"ris_reports": []},
        {"ris_reports": [FIRST_ORU]},
        with_healthy_reports(FIRST),
        with_healthy_reports(FIRST, replace(SECOND, findings=frozenset())),
        with_healthy_reports(FIRST, replace(SECOND, remarks=frozenset())),
        with_expected_result(finding="another"),
        with_expected_result(impression="A nodule. No pneumonia."),
        with_expected_result(NEGATIVE),
        with_expected_result(NEGATIVE, final_kind=InputKind.FINAL_REPORT),
        with_expected_result(frozenset(), "", image_index_by_uid={}),
        {"config": ScenarioConfig(study_count=1, keep_days=0), **with_healthy_reports(FIRST)},
    ],
    report_invariants.check_latest_score_is_of_surviving_film: [
        with_expected_result(image_index_by_uid={"low": 0}),
        {
            **with_expected_result(image_index_by_uid={"low": 0}, final_kind=InputKind.FINAL_REPORT),
            "healthy_pacs_reports": [],
            "faulty_pacs_reports": [],
        },
    ],
    report_invariants.check_no_draft_or_oru_follows_final_report: [
        {**EARLY_FINAL, "ris_reports": []},
        {
            **EARLY_FINAL,
            "ris_reports": [replace(FIRST_ORU, impression="")],
            "healthy_pacs_reports": [],
            "faulty_pacs_reports": [],
        },
    ],
    report_invariants.check_each_report_has_patient_identity: [
        with_healthy_reports(replace(FIRST, identifiers=IDENTIFIERS | {"PatientName": "Another"})),
        {"ris_reports": [replace(FIRST_ORU, identifiers=make_identifiers(0, InputKind.MERGE))]},
        {"acknowledged_inputs": INPUTS - {DICTATION} | {replace(DICTATION, identity_change=InputKind.MERGE)}},
    ],
    report_invariants.check_each_report_matches_evidence: [
        with_healthy_reports(replace(FIRST, evidence_uids=frozenset({"low", "unknown"}))),
        with_healthy_reports(replace(FIRST, score=0.7)),
        with_healthy_reports(replace(SECOND, score=0.2)),
        with_healthy_reports(replace(FIRST, score=NO_SCORE)),
        with_healthy_reports(replace(FIRST, findings={"a nodule"})),
        with_healthy_reports(replace(SECOND, findings=set())),
        {"ris_reports": [replace(FIRST_ORU, score=0.5)]},
        {"ris_reports": [replace(FIRST_ORU, findings={"another"})]},
        {
            "instance_failure_reasons": ("a crash",),
            **with_healthy_reports(replace(FIRST, score=NO_SCORE, remarks={"withdrawn"})),
        },
    ],
    report_invariants.check_no_result_is_reported_twice: [
        with_healthy_reports(FIRST, replace(SECOND, uid="duplicate")),
        with_healthy_reports(FIRST, SECOND, replace(THIRD, score=0.71)),
        with_healthy_reports(FIRST, SECOND, replace(FIRST, uid="third", revision=3)),
        {"acknowledged_inputs": INPUTS | {REJECTION_NOTE}, **with_healthy_reports(FIRST, SECOND, THIRD)},
    ],
    report_invariants.check_repeated_deliveries_are_identical: [
        with_healthy_reports(FIRST, replace(FIRST, digest="other"), SECOND),
        {"ris_reports": [FIRST_ORU, replace(FIRST_ORU, digest="other")]},
    ],
    report_invariants.check_each_revision_references_predecessor: [
        with_healthy_reports(replace(SECOND, predecessor_uids=frozenset())),
        with_healthy_reports(replace(FIRST, predecessor_uids=frozenset({"unknown"}))),
        with_healthy_reports(FIRST, replace(SECOND, predecessor_uids=frozenset())),
        {"faulty_pacs_reports": [FIRST, THIRD]},
        {"ris_reports": [FIRST_ORU, replace(SECOND_ORU, predecessor_uids=frozenset())]},
    ],
    report_invariants.check_revisions_arrive_in_order: [
        {"faulty_pacs_reports": [SECOND, FIRST, SECOND, *TEXT_REPORTS]},
        {"ris_reports": [FIRST_ORU, SECOND_ORU, FIRST_ORU]},
    ],
    report_invariants.check_both_pacs_end_with_same_report: [
        {"faulty_pacs_reports": [FIRST, *TEXT_REPORTS]},
        {"faulty_pacs_reports": list(TEXT_REPORTS)},
    ],
    invariants.check_no_work_file_or_process_remains: [
        {"unfinished_work_count": 1},
        {"mismatched_spool_paths": ("spool/partial/a",)},
        {"orphan_command_lines": ("worker",)},
    ],
    invariants.check_database_integrity: [{"integrity_check_rows": ("row 1 missing from index",)}],
    invariants.check_no_unexplained_exit_or_exception: [
        {"unexplained_failures": ("the daemon exited with status -11",)},
        {"log_lines": ("ERROR analysis: KeyError in runner.py:60; trying again in 1 s",)},
        {"log_lines": ("ERROR uncaught exception in a thread: database is locked",)},
    ],
    invariants.check_no_memory_thread_or_file_leak: [
        with_last_sample(memory_mb=102),
        with_last_sample(thread_count=11),
        with_last_sample(open_file_count=13),
    ],
}


@pytest.mark.parametrize("check", invariants.INVARIANT_CHECKS)
def test_check_accepts_valid_result_and_rejects_corrupted_results(check):
    assert list(check(VALID_RESULT)) == []
    for changes in CORRUPTIONS_BY_CHECK[check]:
        assert list(check(replace(VALID_RESULT, **changes))), changes


@pytest.mark.parametrize(
    ("correction", "expected_changes"),
    [
        (REJECTION_NOTE, {"image_index_by_uid": {"low": 0}}),
        (replace(REJECTION_NOTE, kind=InputKind.EXPIRY_NOTE), {}),
        (replace(HIGH_FILM, kind=InputKind.MOVED_FILM, study_index=-1), {"image_index_by_uid": {"low": 0}}),
        (ScenarioInput(0, InputKind.WITHDRAW_COMMAND, "1"), {"image_index_by_uid": {}}),
        (ScenarioInput(0, InputKind.MERGE, "1"), {}),
        (ScenarioInput(0, InputKind.RETRACTION, "1", version=3), {"finding": ""}),
        (ScenarioInput(0, InputKind.RETRACTION, "1", version=1), {}),
        (ScenarioInput(0, InputKind.HL7_DICTATION, "1", finding="another", version=4), {"finding": "another"}),
        (ScenarioInput(0, InputKind.UNATTRIBUTED_TEXT, "1", finding="another", version=9), {}),
        (ScenarioInput(0, InputKind.FINAL_REPORT, "1"), {"final_kind": InputKind.FINAL_REPORT}),
    ],
)
def test_surviving_inputs_reflect_each_correction(correction, expected_changes):
    assert select_surviving_inputs(INPUTS | {correction})[0] == replace(SURVIVING_INPUTS, **expected_changes)
