"""`decide_action`, by example and by seeded property tests over snapshots."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrd.pipeline.dictation_selection import select_dictations
from cxrd.pipeline.state_machine import (
    Keep,
    ReportNotAnalysed,
    Requeue,
    Revise,
    StudySnapshot,
    Withdraw,
    decide_action,
    is_already_reported,
)
from cxrd.storage.database.dictations import Dictation, DictationContent
from cxrd.storage.database.instances import Exclusion, InstanceRecord, PatientStudyIdentifiers, ScoredInstance
from cxrd.storage.database.report_history import Conclusions, ReportedResult
from cxrd.storage.database.studies import QueuePriority, Revision, RevisionInputs, StudyWithdrawal
from cxrd.storage.database.study_images import ExcludedImage, UnanalysedImage
from cxrd_models.results import PRIMARY_FINDING, Draft, FindingsOrigin, Region, Score
from tests.daemon.pipeline.harness import IMAGE_IMPRESSION, make_film_analysis


def make_instance(instance_id):
    return InstanceRecord(instance_id, Path(str(instance_id)), None, None, None, None, QueuePriority(False, 0))


def make_scored_instance(instance_id, score=0.2, **options):
    return ScoredInstance(make_instance(instance_id), make_film_analysis(score, **options))


def make_selection(*contents):
    identifiers = PatientStudyIdentifiers("P1", "A1")
    return select_dictations(
        [Dictation(index, None, identifiers, content) for index, content in enumerate(contents, start=1)]
    )


PRELIMINARY = DictationContent("Clear.", is_final=False, written_at=1)
FINAL = DictationContent("Clear.", is_final=True, written_at=2)
RETRACTION = DictationContent("", is_final=False, written_at=3, is_retraction=True)
IMAGE = UnanalysedImage(make_instance(9), "not a chest", is_frontal=True)

EMPTY = StudySnapshot(1, "first", Revision(0, RevisionInputs()), scored_instances=(), dictations=make_selection())
UNSCORED = replace(EMPTY, unanalysed_image=IMAGE, has_not_analysed_destination=True, is_delivery_requested=True)
SCORED = replace(EMPTY, scored_instances=(make_scored_instance(1),))
NEGATIVE = ReportedResult(Conclusions({}), Draft(IMAGE_IMPRESSION))
REJECTION = ExcludedImage(Exclusion.REJECTED, "rejected")
WITHDRAWAL = Revision(2, RevisionInputs(1), is_correction=True, withdrawal=StudyWithdrawal("rejected", "rejected", 0))
REPORTED = replace(
    SCORED, latest_revision=Revision(1, RevisionInputs(1, "first")), reported_result=NEGATIVE, cited_instance_id=1
)
DRAFTED = replace(
    REPORTED,
    dictations=make_selection(PRELIMINARY),
    latest_revision=Revision(1, RevisionInputs(1, "first", make_selection(PRELIMINARY).key), dictation_id=1),
)
REJECTED = replace(
    REPORTED, scored_instances=(), cited_instance_id=None, cited_exclusion=REJECTION, has_removed_image=True
)


def add_instance(snapshot, **options):
    return replace(snapshot, scored_instances=(*snapshot.scored_instances, make_scored_instance(2, **options)))


EXAMPLES = {
    "no instance": (EMPTY, Keep),
    "first score": (SCORED, Revise),
    "unchanged inputs": (REPORTED, Keep),
    "lower score": (add_instance(REPORTED, score=0.1), Keep),
    "equal score": (add_instance(REPORTED, score=0.2), Keep),
    "positive score": (add_instance(REPORTED, score=0.6), Revise),
    "failed frontal": (replace(REPORTED, unanalysed_frontal_reasons=("damaged",)), Revise),
    "rejected film": (REJECTED, Withdraw),
    "rejected film and retake": (add_instance(REJECTED), Revise),
    "rejected film, withdrawn": (replace(REJECTED, latest_revision=WITHDRAWAL, reported_result=None), Keep),
    "other film rejected": (replace(REPORTED, has_removed_image=True), Keep),
    "final report and queued draft": (
        replace(REPORTED, dictations=make_selection(FINAL), is_replacement_due=True),
        Revise,
    ),
    "new secondary finding": (add_instance(REPORTED, score=0.1, has_effusion=True), Revise),
    "mixed bundles": (add_instance(REPORTED, bundle_id="second"), Requeue),
    "new bundle alone": (replace(REPORTED, current_bundle_id="second"), Keep),
    "new dictation": (replace(REPORTED, dictations=make_selection(PRELIMINARY)), Revise),
    "new dictation and bundle": (
        replace(REPORTED, dictations=make_selection(PRELIMINARY), current_bundle_id="second"),
        Requeue,
    ),
    "final report": (replace(DRAFTED, dictations=make_selection(PRELIMINARY, FINAL)), Keep),
    "final report and reassigned dictation": (
        replace(DRAFTED, dictations=make_selection(FINAL), is_dictation_reassigned=True),
        Revise,
    ),
    "retraction": (replace(DRAFTED, dictations=make_selection(PRELIMINARY, RETRACTION)), Revise),
    "missing kind": (replace(REPORTED, is_report_kind_missing=True), Keep),
    "missing kind, requested": (replace(REPORTED, is_report_kind_missing=True, is_delivery_requested=True), Revise),
    "unscored": (UNSCORED, ReportNotAnalysed),
    "unscored, not requested": (replace(UNSCORED, is_delivery_requested=False), Keep),
    "unscored, no destination": (replace(UNSCORED, has_not_analysed_destination=False), Keep),
    "unscored, final report": (replace(UNSCORED, dictations=make_selection(FINAL)), Keep),
    "unscored, already reported": (replace(UNSCORED, latest_revision=Revision(1, RevisionInputs(9))), Keep),
    "unscored after a score": (
        replace(UNSCORED, latest_revision=REPORTED.latest_revision, reported_result=NEGATIVE),
        Keep,
    ),
}


@pytest.mark.parametrize(("snapshot", "expected_type"), EXAMPLES.values(), ids=EXAMPLES)
def test_decide_action_returns_expected_action(snapshot, expected_type):
    assert isinstance(decide_action(snapshot), expected_type)


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        (Draft(IMAGE_IMPRESSION, examples=("other",), guard_changed=True), True),
        (Draft("Other words."), False),
        (Draft(IMAGE_IMPRESSION, disagreements=("They differ.",)), False),
        (Draft(IMAGE_IMPRESSION, notes=("A note.",)), False),
        (Draft(IMAGE_IMPRESSION, from_findings=True), False),
        (Draft(IMAGE_IMPRESSION, findings_origin=FindingsOrigin("RIS", True)), False),
    ],
)
def test_higher_score_with_same_decision_is_reported_only_if_draft_differs(draft, expected):
    snapshot = add_instance(REPORTED, score=0.3)

    action = decide_action(snapshot)

    assert is_already_reported(snapshot, action, Revision(2, action.inputs), draft) is expected


@pytest.mark.parametrize(
    ("side", "zone", "expected"), [("right", "lower", False), ("left", "lower", True), ("right", "upper", True)]
)
def test_revision_is_required_when_region_changes_side_or_zone(side, zone, expected):
    def make_localised_instance(instance_id, score, region):
        instance, analysis = make_scored_instance(instance_id)
        return ScoredInstance(instance, replace(analysis, scores={PRIMARY_FINDING: Score(score, 0.5, True, (region,))}))

    first = make_localised_instance(1, 0.7, Region((0.1, 0.5, 0.2, 0.2), "right", "lower"))
    repeat = make_localised_instance(2, 0.8, Region((0.12, 0.52, 0.2, 0.2), side, zone))
    reported = replace(NEGATIVE, conclusions=Conclusions.from_analysis(first.analysis))

    action = decide_action(replace(REPORTED, scored_instances=(first, repeat), reported_result=reported))

    assert action.is_required is expected


@st.composite
def generate_snapshots(draw):
    bundle_ids = st.sampled_from(["first", "first", "second"])
    scored_instances = tuple(
        make_scored_instance(
            instance_id,
            draw(st.sampled_from([0.2, 0.4, 0.8])),
            bundle_id=draw(bundle_ids),
            threshold=draw(st.sampled_from([0.3, 0.5])),
            has_effusion=draw(st.booleans()),
        )
        for instance_id in range(1, draw(st.integers(0, 3)) + 1)
    )
    revisions = [EMPTY.latest_revision, Revision(1, RevisionInputs(9)), DRAFTED.latest_revision]
    revisions += [Revision(2, RevisionInputs(2, "first"), dictation_error=error) for error in (None, "crashed")]
    latest = draw(st.sampled_from([*revisions, WITHDRAWAL]))
    exclusion = draw(st.sampled_from([None, REJECTION])) if latest.number else None
    is_cited_scored = not exclusion and latest.inputs.instance_id in range(1, len(scored_instances) + 1)
    return StudySnapshot(
        study_id=1,
        reported_result=NEGATIVE if latest.inputs.bundle_id else None,
        cited_instance_id=latest.inputs.instance_id if is_cited_scored else None,
        cited_exclusion=exclusion,
        has_removed_image=exclusion is not None,
        has_recipients=draw(st.booleans()),
        is_replacement_due=bool(latest.number) and draw(st.booleans()),
        current_bundle_id=draw(bundle_ids),
        latest_revision=latest,
        scored_instances=scored_instances,
        dictations=make_selection(*draw(st.lists(st.sampled_from([PRELIMINARY, FINAL, RETRACTION]), max_size=2))),
        unanalysed_image=draw(st.sampled_from([None, IMAGE])),
        has_not_analysed_destination=draw(st.booleans()),
        is_delivery_requested=draw(st.booleans()),
        is_report_kind_missing=draw(st.booleans()),
        is_dictation_reassigned=draw(st.booleans()),
    )


def apply_action(snapshot, action):
    """Return the snapshot that follows `action` if every worker job succeeds."""
    if isinstance(action, Requeue):
        provenance = make_film_analysis(0, bundle_id=snapshot.current_bundle_id).provenance
        rescored = tuple(
            ScoredInstance(instance, replace(analysis, provenance=provenance))
            if instance.id in action.instance_ids
            else ScoredInstance(instance, analysis)
            for instance, analysis in snapshot.scored_instances
        )
        return replace(snapshot, scored_instances=rescored, is_delivery_requested=True)
    number = snapshot.latest_revision.number + 1
    snapshot = replace(snapshot, is_report_kind_missing=False, is_dictation_reassigned=False, is_replacement_due=False)
    snapshot = replace(snapshot, reported_result=None, cited_instance_id=None, is_delivery_requested=False)
    if isinstance(action, Withdraw):
        return replace(snapshot, latest_revision=replace(WITHDRAWAL, number=number))
    snapshot = replace(snapshot, cited_exclusion=None)
    if isinstance(action, ReportNotAnalysed):
        return replace(snapshot, latest_revision=Revision(number, RevisionInputs(action.image.instance.id)))
    return replace(
        snapshot,
        latest_revision=Revision(number, action.inputs),
        reported_result=ReportedResult(Conclusions.from_analysis(action.analysis), action.analysis.draft),
        cited_instance_id=action.inputs.instance_id,
    )


@pytest.mark.slow
@settings(max_examples=300)
@given(generate_snapshots())
def test_decide_action_reaches_keep_after_at_most_one_requeue_and_one_revision(snapshot):
    for action_types in (Requeue, Revise | ReportNotAnalysed | Withdraw):
        action = decide_action(snapshot)
        if isinstance(action, action_types):
            snapshot = apply_action(snapshot, action)

    assert decide_action(snapshot) == Keep()


@pytest.mark.slow
@settings(max_examples=300)
@given(generate_snapshots())
def test_decide_action_upholds_safety_rules(snapshot):
    analyses = [scored.analysis for scored in snapshot.scored_instances]

    action = decide_action(snapshot)

    if isinstance(action, Revise):
        assert {analysis.provenance.bundle_id for analysis in analyses} == {action.inputs.bundle_id}
        assert set(action.analysis.positive_findings) == {
            finding for analysis in analyses for finding in analysis.positive_findings
        }
        assert not snapshot.dictations.used or action.inputs.bundle_id == snapshot.current_bundle_id
    elif isinstance(action, ReportNotAnalysed):
        assert not analyses
        assert not snapshot.dictations.is_final
    elif isinstance(action, Requeue):
        assert action.instance_ids
    elif isinstance(action, Withdraw):
        assert not analyses
        assert snapshot.latest_revision.number
    else:
        assert not snapshot.cited_exclusion or snapshot.latest_revision.withdrawal
        assert not analyses or snapshot.latest_revision.inputs.bundle_id is not None


@pytest.mark.slow
@given(generate_snapshots())
def test_decide_action_is_independent_of_instance_order(snapshot):
    action = decide_action(snapshot)

    reversed_action = decide_action(replace(snapshot, scored_instances=snapshot.scored_instances[::-1]))

    if isinstance(action, Requeue):
        assert set(reversed_action.instance_ids) == set(action.instance_ids)
    else:
        assert reversed_action == action
