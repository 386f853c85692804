"""The study state machine: a pure function from a study's snapshot to the next action.

It runs for each study in the state `report_pending`. `cxrd.pipeline.snapshot` loads the snapshot,
`cxrd.pipeline.study_step` executes the action, and `cxrd.storage.database.study_state` holds the transitions that lead
back to that state.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from cxrd.pipeline.dictation_selection import DictationSelection
from cxrd.storage.database.instances import Exclusion, InstanceRecord, PatientStudyIdentifiers, ScoredInstance
from cxrd.storage.database.report_history import Conclusions, ReportedResult
from cxrd.storage.database.studies import Revision, RevisionInputs
from cxrd.storage.database.study_images import ExcludedImage, UnanalysedImage
from cxrd_models.results import Analysis, Draft
from cxrd_models.scoring.study_aggregation import combine_analyses, get_severity_key

TAKEN_BACK_REASON = "it rested on a film or a dictation that was taken back"
_COMPANION_REASON = "it rested on a derived image, and the original frontal film was not analysed"


@dataclass(frozen=True)
class StudySnapshot:
    """Everything that the next action depends on, read in one transaction."""

    study_id: int
    current_bundle_id: str
    latest_revision: Revision
    # Without the images that are excluded, or that a less derived one outranks.
    scored_instances: tuple[ScoredInstance, ...]
    dictations: DictationSelection
    # None if the latest revision has no score.
    reported_result: ReportedResult | None = None
    # The instance that the latest revision cites, or the copy that has replaced it. None unless it is still scored.
    cited_instance_id: int | None = None
    # Why the image that the latest revision cites has left the study.
    cited_exclusion: ExcludedImage | None = None
    # Whether a less derived image now outranks the one that the latest revision cites.
    cites_companion: bool = False
    # Whether any image was rejected, withdrawn or moved.
    has_removed_image: bool = False
    unanalysed_frontal_reasons: tuple[str, ...] = ()
    # The skipped or failed image that a "not analysed" report would cite.
    unanalysed_image: UnanalysedImage | None = None
    # Whether any destination accepts a "not analysed" report about that image.
    has_not_analysed_destination: bool = False
    # Whether any report of the study was ever queued for a destination.
    has_recipients: bool = False
    # Whether an instance was analysed or received again since the reports were last offered to the destinations.
    is_delivery_requested: bool = False
    # Whether a destination needs a report kind that the latest revision lacks: it is new, or shadow mode has ended.
    is_report_kind_missing: bool = False
    # Whether the dictation behind the latest draft is now unmatched, or matched to another study.
    is_dictation_reassigned: bool = False
    # Whether the reports must be replaced even if the result is the same: two studies were combined, or a final report
    # has overtaken a queued draft.
    is_replacement_due: bool = False
    # Whether a queued report has a patient ID or demographics that have since been corrected.
    is_identity_outdated: bool = False
    # Whether a final report has stopped the ORU that would have corrected an earlier one.
    is_oru_withdrawal_due: bool = False
    # The commit is refused if the study's value has changed.
    input_version: int = 0

    @property
    def should_deliver(self) -> bool:
        """Whether the latest result is to be offered to the destinations. No draft follows a final report."""
        return self.is_delivery_requested and not self.dictations.is_final

    @property
    def needs_new_report_kind(self) -> bool:
        return self.should_deliver and self.is_report_kind_missing


@dataclass(frozen=True)
class Requeue:
    """Score these instances again with the current bundle."""

    instance_ids: tuple[int, ...]


@dataclass(frozen=True)
class Revise:
    """Issue a new revision with the combined `analysis`. The first of `ranked_instances` decides the result.

    Unless it `is_required`, the revision is issued only if its draft proves to differ. See `Revision.is_correction`.
    """

    inputs: RevisionInputs
    analysis: Analysis
    ranked_instances: tuple[InstanceRecord, ...]
    invalidates_previous_draft: bool
    is_required: bool = True
    is_correction: bool = False


@dataclass(frozen=True)
class ReportNotAnalysed:
    """Issue a new revision that says why `image` has no score."""

    image: UnanalysedImage


@dataclass(frozen=True)
class Withdraw:
    """Issue a new revision that takes back the latest one, and has no result."""

    reason: str
    exclusion: Exclusion | None = None


@dataclass(frozen=True)
class Keep:
    """Keep the latest revision, if there is one, and offer it to the destinations if that was requested."""


StudyAction = Requeue | Revise | ReportNotAnalysed | Withdraw | Keep


def decide_action(snapshot: StudySnapshot) -> StudyAction:
    """Return the next action for the study in `snapshot`."""
    if snapshot.scored_instances:
        return _decide_scored_action(snapshot)
    return _decide_withdrawal(snapshot) or _decide_unscored_action(snapshot)


def _decide_scored_action(snapshot: StudySnapshot) -> StudyAction:
    bundle_ids = {instance.id: analysis.provenance.bundle_id for instance, analysis in snapshot.scored_instances}
    outdated_ids = tuple(
        instance_id for instance_id, bundle_id in bundle_ids.items() if bundle_id != snapshot.current_bundle_id
    )
    if len(set(bundle_ids.values())) > 1:  # scores from different bundles are not comparable
        return Requeue(outdated_ids)

    latest, dictations = snapshot.latest_revision, snapshot.dictations
    ranked = rank_instances(snapshot.scored_instances, snapshot.cited_instance_id)
    analysis = replace(ranked[0].analysis, unanalysed_frontal_reasons=snapshot.unanalysed_frontal_reasons)
    inputs = RevisionInputs(ranked[0].instance.id, analysis.provenance.bundle_id, dictations.key)
    is_draft_invalid = inputs.dictation_key != latest.inputs.dictation_key and (
        snapshot.is_dictation_reassigned or dictations.is_retracted(latest.dictation_id)
    )
    is_correction = is_draft_invalid or _has_lost_evidence(snapshot, analysis) or snapshot.is_oru_withdrawal_due
    is_required = is_correction or _is_revision_required(snapshot, inputs, analysis)
    if not is_required and (dictations.is_final or inputs == latest.inputs):  # a final report alone makes no revision
        return Keep()
    if dictations.used and outdated_ids:  # the current bundle would draft, and a report names only one bundle
        return Requeue(outdated_ids)
    ranked_instances = tuple(scored.instance for scored in ranked)
    return Revise(inputs, analysis, ranked_instances, is_draft_invalid, is_required, is_correction)


def _has_lost_evidence(snapshot: StudySnapshot, analysis: Analysis) -> bool:
    """Return whether the latest revision cites a removed image, or reports a finding that only such an image had."""
    if snapshot.latest_revision.withdrawal:
        return False
    reported = snapshot.reported_result
    reported_findings = set(reported.conclusions.locations_by_finding) if reported else set()
    has_lost_finding = snapshot.has_removed_image and not reported_findings.issubset(analysis.positive_findings)
    return snapshot.cited_exclusion is not None or has_lost_finding


def _is_revision_required(snapshot: StudySnapshot, inputs: RevisionInputs, analysis: Analysis) -> bool:
    latest, reported = snapshot.latest_revision, snapshot.reported_result
    return (
        reported is None
        or reported.conclusions != Conclusions.from_analysis(analysis)
        or snapshot.cited_instance_id is None
        or snapshot.needs_new_report_kind
        or snapshot.is_replacement_due
        or snapshot.is_identity_outdated
        # The first report to be sent, and each report of a batch, comes from the bundle that has scored the study.
        or (inputs.bundle_id != latest.inputs.bundle_id and not snapshot.has_recipients)
        # The latest revision's note is about a dictation that has gone.
        or (latest.is_dictation_failed and inputs.dictation_key is None)
    )


def _decide_withdrawal(snapshot: StudySnapshot) -> Withdraw | None:
    """Return the withdrawal that a study without a scored instance needs, if it needs one."""
    cited = snapshot.cited_exclusion
    if cited and not snapshot.latest_revision.withdrawal:
        remarks = [f"a frontal film was not analysed: {reason}" for reason in snapshot.unanalysed_frontal_reasons[:1]]
        return Withdraw(", and ".join([cited.reason, *remarks]), cited.exclusion)
    if snapshot.cites_companion and snapshot.reported_result:
        return Withdraw(_COMPANION_REASON)
    if snapshot.is_oru_withdrawal_due or (snapshot.is_replacement_due and not snapshot.reported_result):
        return Withdraw(TAKEN_BACK_REASON)
    if snapshot.is_identity_outdated and (withdrawal := snapshot.latest_revision.withdrawal):
        return Withdraw(withdrawal.reason, Exclusion(withdrawal.kind) if withdrawal.kind else None)
    return None


def _decide_unscored_action(snapshot: StudySnapshot) -> StudyAction:
    image, latest = snapshot.unanalysed_image, snapshot.latest_revision
    if image is None or snapshot.reported_result:
        return Keep()
    if snapshot.is_identity_outdated:
        return ReportNotAnalysed(image)
    if not (snapshot.should_deliver and snapshot.has_not_analysed_destination):
        return Keep()
    if image.instance.id == latest.inputs.instance_id and not snapshot.needs_new_report_kind:
        return Keep()
    return ReportNotAnalysed(image)


def is_already_reported(snapshot: StudySnapshot, action: Revise, revision: Revision, draft: Draft) -> bool:
    """Return whether the latest revision says what `revision` would, now that its `draft` is known."""
    latest = snapshot.latest_revision
    reported = snapshot.reported_result.draft if snapshot.reported_result else None
    if action.is_required or reported is None:
        return False
    if latest.is_dictation_failed and revision.is_dictation_failed:  # only the error message can differ in the notes
        return draft.impression == reported.impression
    return (
        revision.dictation_error == latest.dictation_error
        and (draft.impression, draft.disagreements) == (reported.impression, reported.disagreements)
        and (draft.from_findings, draft.findings_origin) == (reported.from_findings, reported.findings_origin)
        and set(draft.notes) <= set(reported.notes)
    )


def rank_instances(
    scored_instances: Sequence[ScoredInstance], previous_deciding_id: int | None
) -> list[ScoredInstance]:
    """Sort by severity, and give the first instance the study's combined analysis.

    In a tie `previous_deciding_id` stays first, which avoids a revision. Otherwise the earlier instance goes first.
    """
    ranked = sorted(
        scored_instances,
        key=lambda scored: (
            get_severity_key(scored.analysis),
            scored.instance.id == previous_deciding_id,
            -scored.instance.id,
        ),
        reverse=True,
    )
    if not ranked:
        return []
    deciding, *others = ranked
    combined_analysis = combine_analyses(deciding.analysis, [scored.analysis for scored in others])
    return [ScoredInstance(deciding.instance, combined_analysis), *others]


def collect_study_identifiers(sources: Iterable[InstanceRecord | PatientStudyIdentifiers]) -> frozenset[str]:
    """Return the accession numbers and Study Instance UIDs by which retrieval excludes the study's own report."""
    return frozenset(
        value for source in sources for value in (source.accession_number, source.study_instance_uid) if value
    )
