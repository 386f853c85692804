"""The sentences that describe a result, shared by every report kind and the console.

The public names are released API. No returned list contains an empty string.
"""

from collections.abc import Sequence

from cxrd.reports.codes import FINDING_CODES
from cxrd.reports.score_format import FormattedScore
from cxrd_models.results import PRIMARY_FINDING, Analysis, Draft, NotAnalysed, Region, Score, StudyResult, Withdrawal

DRAFT = "AI draft, not reviewed"
NOTICE = f"{DRAFT}. Made by research software, not a medical device."
NOT_ANALYSED = "Not analysed"
# This names no disease or finding, because text-mining software could parse one as negated.
NO_RESULT = "This report says nothing about what the study shows. Read the study as usual."
WITHDRAWN = "Withdrawn"
DISREGARD = "Every earlier cxrd report of this study is withdrawn and must be disregarded."
REGIONS_ARE_APPROXIMATE = "Outlines are approximate."

_VERSION_LENGTH = 12  # as `cxrd status` shows a bundle ID


def warnings(result: StudyResult) -> list[str]:
    """Return the draft notice, followed by the bundle's caveat if it has one and `result` has scores."""
    caveat = result.provenance.caveat if isinstance(result, Analysis) else None
    return [NOTICE, caveat] if caveat else [NOTICE]


def conclusions(result: StudyResult) -> list[str]:
    """Return the decision for each finding, the primary one first, or the reason why `result` has none."""
    if isinstance(result, Withdrawal):
        return [f"{WITHDRAWN}. {DISREGARD} {NO_RESULT}", reason(result)]
    if isinstance(result, NotAnalysed):
        return [f"{NOT_ANALYSED}. {NO_RESULT}", reason(result)]
    return [
        f"{decision(PRIMARY_FINDING, result.primary_score)} {score_basis(result)}",
        *describe_unanalysed_films(result.unanalysed_frontal_reasons),
        *describe_locations(result),
        *other_findings(result),
    ]


def reason(result: NotAnalysed | Withdrawal) -> str:
    return _format_reason(result.reason)


def _format_reason(text: str) -> str:
    return f"Reason: {text.strip().removesuffix('.')}."


def describe_unanalysed_films(reasons: Sequence[str]) -> list[str]:
    """Return the warning that a result omits frontal films, given one reason for each such film."""
    if not reasons:
        return []
    if len(reasons) == 1:
        warning = "A frontal film of this study was not analysed, and this result does not cover it."
    else:
        warning = f"{len(reasons)} frontal films of this study were not analysed, and this result does not cover them."
    return [" ".join([warning, *map(_format_reason, dict.fromkeys(reasons))])]


def describe_locations(analysis: Analysis) -> list[str]:
    """Return a sentence for each positive finding whose regions have a side or a zone."""
    sentences = []
    for finding, score in analysis.scores.items():
        if score and (locations := list_locations(finding, score)):
            suffix = ", on another film of the study" if finding in analysis.findings_from_other_films else ""
            sentences.append(f"{finding.capitalize()} location: {'; '.join(locations)}{suffix}.")
    return sentences


def list_locations(finding: str, score: Score) -> list[str]:
    """Return the distinct locations of the regions of `score`, the strongest first."""
    regions = score.regions if score.present else ()
    return list(dict.fromkeys(filter(None, (format_location(finding, region) for region in regions))))


def format_location(finding: str, region: Region) -> str:
    """Return a phrase such as "right lower zone", or "" for a finding whose site has neither sides nor zones."""
    if not FINDING_CODES[finding].has_zones:
        return ""
    return f"{region.side} {region.zone} zone" if region.side else f"{region.zone} zone (side uncertain)"


def format_region_label(finding: str, region: Region) -> str:
    """Return the caption of the outline of `region`."""
    return ", ".join(filter(None, (finding.capitalize(), format_location(finding, region))))


def decision(name: str, score: Score) -> str:
    """Return the decision for the finding `name`, with its score and threshold."""
    formatted = FormattedScore.from_score(score)
    return f"{format_decision(name, formatted.present)}. {describe_score(formatted)}"


def format_decision(finding: str, is_present: bool) -> str:
    """Return the headline of a result, such as "Pneumonia: present"."""
    return f"{_get_display_name(finding)}: {format_presence(is_present)}"


def _get_display_name(finding: str) -> str:
    """The label "Pleural Other" comes from CheXpert, and is not a radiologist's term."""
    return "Other pleural finding" if finding == "Pleural Other" else finding.capitalize()


def format_presence(is_present: bool) -> str:
    return "present" if is_present else "absent"


def describe_score(formatted: FormattedScore) -> str:
    return f"Score {formatted.score_text} is {formatted.comparison} the threshold {formatted.threshold_text}."


def score_basis(analysis: Analysis) -> str:
    """State whether the primary score is calibrated, and which population's threshold was applied."""
    calibration = "calibrated" if analysis.primary_score.calibrated else "uncalibrated and is not a probability"
    threshold = f"the {analysis.population} threshold was used"
    population = f"By the patient's age, {threshold}" if analysis.age_known else f"The age is unknown, so {threshold}"
    return f"The score is {calibration}. {population}."


def other_findings(analysis: Analysis) -> list[str]:
    """Return the decision for each assessed secondary finding, then one sentence that lists the unassessed ones."""
    scores = analysis.secondary_scores
    decisions = [decision(finding, score) for finding, score in scores.items() if score]
    unassessed_names = [_get_display_name(finding).lower() for finding, score in scores.items() if not score]
    # An impression that is drafted from dictated findings may mention findings that the scorer did not assess.
    qualifier = " by the scorer" if analysis.draft.from_findings else ""
    return [*decisions, f"Not assessed{qualifier}: {', '.join([*unassessed_names, 'any other finding'])}."]


def remarks(draft: Draft) -> list[str]:
    """Return the remarks on `draft`. Reports keep them out of the impression, so that it can be copied on its own."""
    return [*basis(draft), *disagreements(draft), *filter(None, draft.notes)]


def basis(draft: Draft) -> list[str]:
    """Return the sentences that say which findings text `draft` was made from, if it was made from any."""
    if not draft.from_findings:
        return []
    return [f"The impression is drafted from {describe_draft_source(draft)}. The scores come from the film alone."]


def describe_draft_source(draft: Draft) -> str:
    """Name what `draft` was made from. Received text is called dictated only if its message names a person."""
    if not draft.from_findings:
        return "the film alone"
    if draft.findings_origin is None:
        return "the dictated findings"
    sender = draft.findings_origin.application or "an unnamed application"
    if draft.findings_origin.is_dictated:
        return f"the dictated findings, sent by {sender}"
    return f"text sent by {sender}, which names no author and may not be a radiologist's"


def disagreements(draft: Draft) -> list[str]:
    return [f"Disagreement: {disagreement}" for disagreement in draft.disagreements]


def method(result: StudyResult, film_count: int = 1) -> list[str]:
    """Name the bundle, `film_count` if it is over 1, and the notes of the pixel pipeline.

    The models' own names and the whole bundle ID are for software, which reads them from the header.
    """
    if isinstance(result, Withdrawal):
        return []
    sentences = [f"AI model: {result.provenance.recipe}, version {result.provenance.bundle_id[:_VERSION_LENGTH]}."]
    if isinstance(result, NotAnalysed):
        return sentences
    if film_count > 1:
        sentences.append(f"The score is the highest of {film_count} films.")
    return [*sentences, *describe_film_notes(result)]


def describe_film_notes(analysis: Analysis) -> list[str]:
    return [f"Note: {note.removesuffix('.')}." for note in analysis.notes if note]
