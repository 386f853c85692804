"""The invariants of the reports that the destinations received. Each check yields a description of each violation."""

from collections import defaultdict
from itertools import pairwise

from tests.support.dicom_peers import SR_SOP_CLASSES
from tests.support.fault_injection.payloads import make_identifiers
from tests.support.fault_injection.results import NO_SCORE, ORU
from tests.support.fault_injection.traffic import CORRECTION_KINDS, InputKind, get_other_study_index

_SCORE_TOLERANCE = 1e-4  # a report rounds its score
_FRONTAL_KINDS = (InputKind.FRONTAL, InputKind.MOVED_FILM)


def check_latest_result_equals_that_of_fresh_run(result):
    """After a final report, the RIS gets nothing but withdrawals, and a PACS may keep an earlier draft.

    With keep_days=0 a late film starts a new study, so only the most severe decision of all reports is compared.
    """
    for description, kind, expected, reports in _iter_reports_by_study(result):
        if result.retains_studies:
            report = max(reports, key=lambda report: report.revision, default=None)
        else:
            report = max(reports, key=lambda report: report.score, default=None)
        if kind == ORU and expected.inputs.final_kind:
            continue
        if report is None:
            if expected.decisions or expected.inputs.has_crashing_image:
                yield f"{description} has no report, expected {expected}"
        elif report.decisions != expected.decisions or (
            result.retains_studies and _has_unexpected_text(report, expected)
        ):
            yield f"{description} has {report}, expected {expected}"


def check_latest_score_is_of_surviving_film(result):
    """This also holds at the RIS after a final report."""
    for description, _, expected, reports in _iter_reports_by_study(result):
        report = max(reports, key=lambda report: report.revision, default=None)
        scores = [NO_SCORE, *(result.expected_scores[index] for index in expected.inputs.image_index_by_uid.values())]
        if report and not any(_is_same_score(report.score, score) for score in scores):
            yield f"{description} has {report}, whose score is none of {scores}"


def check_each_report_has_patient_identity(result):
    """A merge or a new name makes no revision, but findings under the new identity show that it was known."""
    inputs_by_study = group_by(result.acknowledged_inputs, _get_study_uid)
    for report in _deduplicate_reports(result.all_reports):
        inputs = inputs_by_study[report.study_uid]
        sources = [item for item in inputs if item.identity_change and item.finding in report.findings] or inputs
        values = {pair for item in sources for pair in make_identifiers(item.study_index, item.identity_change).items()}
        if not report.identifiers.items() <= values:
            yield f"{report} has identifiers other than {sorted(values)}"


def check_no_draft_or_oru_follows_final_report(result):
    for description, kind, expected, reports in _iter_reports_by_study(result):
        if expected.inputs.final_kind is InputKind.EARLY_FINAL_REPORT:
            yield from (f"{description} has {report}" for report in reports if kind == ORU or report.impression)


def check_each_report_matches_evidence(result):
    inputs_by_study = group_by(result.acknowledged_inputs, _get_study_uid)
    for report in _deduplicate_reports(result.all_reports):
        inputs = inputs_by_study[report.study_uid]
        if not report.evidence_uids <= {item.uid for item in inputs}:
            yield f"{report} references an instance of another study"
        else:
            yield from _check_score(result, report, inputs)
            yield from _check_findings(report, inputs)


def check_no_result_is_reported_twice(result):
    """Each revision changes what its reader sees. Only a correction can bring an earlier result back."""
    corrected_indices = {item.study_index for item in filter_by_kind(result.acknowledged_inputs, *CORRECTION_KINDS)}
    corrected_indices |= set(map(get_other_study_index, corrected_indices))
    corrected_uids = {make_identifiers(study_index)["StudyInstanceUID"] for study_index in corrected_indices}
    if any("Killed" in reason for reason in result.instance_failure_reasons):  # a retry removes the remark again
        corrected_uids |= {report.study_uid for report in result.all_reports if "unanalysed frontal" in report.remarks}

    def get_result_key(report):
        content = (report.decisions, report.impression, report.findings, report.remarks, *report.identifiers.values())
        if not result.retains_studies:  # each film that follows its study's deletion is reported
            return report.kind, content, report.evidence_uids, report.score
        return report.kind, content, report.score if report.study_uid in corrected_uids else None

    reports = [report for report in result.all_reports if result.retains_studies or report.kind != ORU]
    for result_key, duplicates in group_by(_deduplicate_reports(reports), get_result_key).items():
        revisions = sorted(report.revision for report in duplicates)
        is_corrected = duplicates[0].study_uid in corrected_uids
        if any(later - earlier <= 1 or not is_corrected for earlier, later in pairwise(revisions)):
            yield f"{result_key} is in {[(report.uid, report.revision) for report in duplicates]}"


def check_repeated_deliveries_are_identical(result):
    for uid, reports in group_by(result.all_reports, lambda report: report.uid).items():
        if len({report.digest for report in reports}) > 1:
            yield f"{uid} was delivered with different bytes"


def check_each_revision_references_predecessor(result):
    """A revision that was superseded in the queue leaves a gap in the numbers, but not in the references."""
    for destination, reports in result.reports_by_destination.items():
        for chain in _list_revision_chains(result, reports):
            if (chain[0].revision == 1) == bool(chain[0].predecessor_uids):
                yield f"at {destination}, the predecessors of {chain[0]} contradict its number"
            for earlier, later in pairwise(chain):
                if earlier.uid not in later.predecessor_uids:
                    yield f"at {destination}, {later} does not replace revision {earlier.revision}, {earlier.uid}"


def check_revisions_arrive_in_order(result):
    """This includes repeated deliveries: no destination gets a result again after its correction."""
    for destination, reports in result.reports_by_destination.items():
        for chain in _list_revision_chains(result, reports, deduplicate=False):
            for earlier, later in pairwise(chain):
                if later.uid != earlier.uid and later.revision <= earlier.revision:
                    yield f"{destination} received revision {later.revision}, {later.uid}, after {earlier.revision}"


def check_both_pacs_end_with_same_report(result):
    """A withdrawal is not needed where the result was never sent."""
    latest_reports = [
        {chain[-1].uid: chain[-1] for chain in _list_revision_chains(result, reports)}
        for reports in (result.healthy_pacs_reports, result.faulty_pacs_reports)
    ]
    for own_reports, other_reports in (latest_reports, latest_reports[::-1]):
        for uid in own_reports.keys() - other_reports.keys():
            if "withdrawn" not in own_reports[uid].remarks:
                yield f"only one PACS ends with {own_reports[uid]}"


REPORT_CHECKS = (
    check_latest_result_equals_that_of_fresh_run,
    check_latest_score_is_of_surviving_film,
    check_each_report_has_patient_identity,
    check_no_draft_or_oru_follows_final_report,
    check_each_report_matches_evidence,
    check_no_result_is_reported_twice,
    check_repeated_deliveries_are_identical,
    check_each_revision_references_predecessor,
    check_revisions_arrive_in_order,
    check_both_pacs_end_with_same_report,
)


def filter_by_kind(inputs, *kinds):
    return [item for item in inputs if item.kind in kinds]


def group_by(items, get_key):
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def _iter_reports_by_study(result):
    """Yield a description, the kind, the ExpectedResult and the reports, for each destination, study and kind."""
    for destination, reports in result.reports_by_destination.items():
        reports_by_chain = group_by(reports, lambda report: (report.study_uid, report.kind))
        for study_uid, expected in result.expected_results.items():
            for kind in [ORU] if reports is result.ris_reports else SR_SOP_CLASSES:
                yield f"for study {study_uid}, {destination}", kind, expected, reports_by_chain[study_uid, kind]


def _has_unexpected_text(report, expected):
    if not expected.decisions:
        return bool(report.impression)
    if ("unanalysed frontal" in report.remarks) != expected.inputs.has_crashing_image:
        return True
    expected_findings = {expected.inputs.finding} - {""}
    is_same_draft = (report.impression, report.findings) == (expected.impression, expected_findings)
    return not (is_same_draft or expected.inputs.final_kind)


def _check_score(result, report, inputs):
    films = filter_by_kind(inputs, *_FRONTAL_KINDS)
    if report.score == NO_SCORE:
        is_corrected = (
            not {film.uid for film in films}
            <= result.expected_results[report.study_uid].inputs.image_index_by_uid.keys()
        )
        # A sender that repeats a moved film's original, after a lost response, moves the film back for a moment.
        is_corrected = is_corrected or bool(filter_by_kind(inputs, InputKind.MOVED_FILM))
        if not (is_corrected or ("withdrawn" not in report.remarks and result.instance_failure_reasons)):
            yield f"{report} has no score, but no film failed or was removed"
        return
    scores = [result.expected_scores[film.image_index] for film in films]
    if report.kind != ORU:
        cited_scores = [score for film, score in zip(films, scores, strict=True) if film.uid in report.evidence_uids]
        scores = sorted(cited_scores)[-1:]
    if not any(_is_same_score(report.score, score) for score in scores):
        yield f"{report} does not have the highest score of its films, {scores}"


def _check_findings(report, inputs):
    """An SR cites a dictation that is an SR. Nothing can cite an HL7 message."""
    cited_findings = {item.finding for item in inputs if item.finding and item.uid in report.evidence_uids}
    uncited_kinds = [InputKind.HL7_DICTATION, InputKind.UNATTRIBUTED_TEXT]
    uncited_kinds += [InputKind.SR_DICTATION] if report.kind == ORU else []
    alternatives = [set(), *({item.finding} for item in filter_by_kind(inputs, *uncited_kinds))]
    if report.findings not in ([cited_findings] if cited_findings else alternatives):
        yield f"{report} does not have the findings of its dictation"


def _is_same_score(reported_score, expected_score):
    return abs(reported_score - expected_score) < _SCORE_TOLERANCE


def _get_study_uid(item):
    return make_identifiers(item.study_index)["StudyInstanceUID"]


def _deduplicate_reports(reports):
    """Return one report for each UID, in order of first arrival."""
    return [deliveries[0] for deliveries in group_by(reports, lambda report: report.uid).values()]


def _list_revision_chains(result, reports, *, deduplicate=True):
    """With keep_days=0 a study may be deleted and received again, which starts a new series and a new chain."""
    reports = _deduplicate_reports(reports) if deduplicate else reports
    if result.retains_studies:
        return list(group_by(reports, lambda report: (report.study_uid, report.kind)).values())
    return list(
        group_by((report for report in reports if report.kind != ORU), lambda report: report.series_uid).values()
    )
