"""The invariants of a scenario's result. Each check yields a description of each violation."""

import re

from tests.support.fault_injection.payloads import make_identifiers
from tests.support.fault_injection.report_invariants import REPORT_CHECKS, filter_by_kind, group_by
from tests.support.fault_injection.traffic import TEXT_KINDS, Channel, InputKind

_CRASH_REASON_PATTERN = r"set aside after 3 tries: the worker died \((Segmentation fault|Killed)\)"
_FRONTAL_KINDS = (InputKind.FRONTAL, InputKind.MOVED_FILM, InputKind.RENAMED_FILM)
_REMOVAL_REASON_PATTERN = "reject|moved|Wrong patient|worklist"
_EXPECTED_STATUS_AND_REASON = {
    **dict.fromkeys(_FRONTAL_KINDS, ("scored", "^$")),
    InputKind.LATERAL: ("skipped", "not a frontal view|Wrong patient"),
    InputKind.CRASHING: ("failed", _CRASH_REASON_PATTERN),
    InputKind.REJECTION_NOTE: ("skipped", "a rejection note"),
    InputKind.EXPIRY_NOTE: ("skipped", "."),
}
# Success, or a request to send again later. None is a lost connection.
_VALID_RESPONSES = {Channel.C_STORE: (0, 0xA700), Channel.STOW_RS: (200, 202, 503), Channel.MLLP: ("AA", "AR")}
# An exception that cxrd did not anticipate is logged with its location.
_UNEXPECTED_EXCEPTION_PATTERN = r"Traceback|uncaught exception| in \w+\.py:\d+"


def check_responses_are_success_or_out_of_resources(result):
    for channel, response in result.response_counts:
        if response not in (*_VALID_RESPONSES[channel], None):
            yield f"{channel} was answered with {response}"


def check_each_instance_has_expected_final_status(result):
    rows_by_uids = group_by(result.instance_rows, lambda row: (row.uid, row.study_uid))
    for item in filter_by_kind(result.acknowledged_inputs, *_EXPECTED_STATUS_AND_REASON):
        study_uid = make_identifiers(item.study_index)["StudyInstanceUID"]
        status, reason_pattern = _EXPECTED_STATUS_AND_REASON[item.kind]
        if item.kind in _FRONTAL_KINDS and item.uid not in result.expected_results[study_uid].inputs.image_index_by_uid:
            status, reason_pattern = "skipped", _REMOVAL_REASON_PATTERN
        rows = rows_by_uids[item.uid, study_uid]
        if not rows or not all(row.status == status and re.search(reason_pattern, row.reason or "") for row in rows):
            yield f"{item} has the rows {rows}"


def check_each_text_is_stored_once(result):
    """With keep_days=0, a duplicate of a deleted dictation is stored again."""
    expected_count = len(filter_by_kind(result.acknowledged_inputs, *TEXT_KINDS))
    if result.dictation_count < expected_count or (result.retains_studies and result.dictation_count > expected_count):
        yield f"{expected_count} texts were acknowledged, and {result.dictation_count} are stored"


def check_status_command_lists_only_failed_and_moved_films(result):
    failed_count = len(filter_by_kind(result.acknowledged_inputs, InputKind.CRASHING))
    patterns = [f"{failed_count} films? failed\\."] * bool(failed_count)
    patterns += [r"\d+ alerts? about corrections"] * bool(
        filter_by_kind(result.acknowledged_inputs, InputKind.MOVED_FILM)
    )
    problems = result.status_problems
    if len(problems) != len(patterns) or not all(
        any(re.match(pattern, text) for text in problems) for pattern in patterns
    ):
        yield f"`cxrd status` lists {problems}, expected {patterns}"


def check_work_fails_only_by_injected_fault(result):
    for reason in result.instance_failure_reasons:
        if not re.fullmatch(_CRASH_REASON_PATTERN, reason):
            yield f"a film failed: {reason}"
    for reason in result.dictation_failure_reasons:
        if not reason.endswith("tries: the worker died (Killed)."):
            yield f"a dictation failed: {reason}"
    for uid in result.dead_lettered_report_uids:
        if uid not in result.rejected_report_uids:
            yield f"{uid} was dead-lettered"


def check_no_work_file_or_process_remains(result):
    if result.unfinished_work_count:
        yield f"{result.unfinished_work_count} work items are unfinished"
    for path in result.mismatched_spool_paths:
        yield f"the spool and the database disagree on {path}"
    for command_line in result.orphan_command_lines:
        yield f"the process {command_line} is still running"


def check_database_integrity(result):
    if result.integrity_check_rows != ("ok",):
        yield from result.integrity_check_rows


def check_no_unexplained_exit_or_exception(result):
    yield from result.unexplained_failures
    yield from result.find_log_lines(_UNEXPECTED_EXCEPTION_PATTERN)


def check_no_memory_thread_or_file_leak(result):
    for process_name, samples in result.resource_samples.items():
        first_sample, last_sample = samples[0], samples[-1]
        if (
            compute_memory_growth_mb(samples) > result.config.max_memory_growth_mb
            or last_sample.thread_count > first_sample.thread_count
            or last_sample.open_file_count > first_sample.open_file_count
        ):
            yield f"the {process_name} has the resource samples {samples}"


INVARIANT_CHECKS = (
    check_responses_are_success_or_out_of_resources,
    check_each_instance_has_expected_final_status,
    check_each_text_is_stored_once,
    check_status_command_lists_only_failed_and_moved_films,
    check_work_fails_only_by_injected_fault,
    *REPORT_CHECKS,
    check_no_work_file_or_process_remains,
    check_database_integrity,
    check_no_unexplained_exit_or_exception,
    check_no_memory_thread_or_file_leak,
)


def find_violations(result):
    """Return the violations by the name of their check. Checks that pass are omitted."""
    violations_by_check = {check.__name__: list(check(result)) for check in INVARIANT_CHECKS}
    return {name: violations for name, violations in violations_by_check.items() if violations}


def compute_memory_growth_mb(samples):
    """Return the growth over the second half of `samples`. During the first half, caches are still filling."""
    return samples[-1].memory_mb - samples[(len(samples) - 1) // 2].memory_mb
