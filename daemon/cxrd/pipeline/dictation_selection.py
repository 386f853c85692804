"""Selecting the dictations that a study's draft is based on."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import Dictation
from cxrd_models.report_text.cues import split_words
from cxrd_models.report_text.sections import label_addendum
from cxrd_models.report_text.versions import ReportVersion, select_latest_versions
from cxrd_models.results import FindingsOrigin

_MIN_REPEATED_FRACTION = 0.5


@dataclass(frozen=True)
class DictationSelection:
    """The dictations to draft from, and the status of each other one.

    With no `used` dictation the draft rests on the image alone. If the study `is_final`, nothing is drafted.
    `latest_versions` are the study's final report or, failing that, its latest findings, each with its addenda.
    """

    is_final: bool
    used: tuple[Dictation, ...]
    unused: Mapping[int, DictationStatus]
    latest_versions: tuple[Dictation, ...] = ()

    @property
    def findings(self) -> str:
        return _join_findings(self.used)

    @property
    def impression(self) -> str:
        """The impressions that the radiologist wrote in the `used` dictations."""
        return "\n\n".join(filter(None, (dictation.content.authored_impression for dictation in self.used)))

    @property
    def report_text(self) -> str:
        """The findings that a labeller needs: those of the final report, or else the latest."""
        return _join_findings(self.latest_versions)

    @property
    def origin(self) -> FindingsOrigin | None:
        """Who sent `findings`. They count as dictated only if each of their applications named a person."""
        origins = [dictation.content.origin for dictation in self.used if dictation.content.origin]
        if not origins:
            return None
        applications = dict.fromkeys(origin.application for origin in origins)
        is_dictated = _get_dictating_applications(self.used) == applications.keys()
        return FindingsOrigin(" and ".join(filter(None, applications)), is_dictated)

    @property
    def key(self) -> str | None:
        """A key that depends only on the words of the findings and the impression, not on their layout or source."""
        if self.used:
            text = "\n".join(" ".join(section.split()) for section in (self.findings, self.impression) if section)
            return hashlib.sha256(text.encode()).hexdigest()
        return "final" if self.is_final else None

    def is_retracted(self, dictation_id: int | None) -> bool:
        return dictation_id is not None and self.unused.get(dictation_id) is DictationStatus.RETRACTED

    def is_void(self, dictation: Dictation) -> bool:
        """Return whether `dictation` is retracted, or has a final status that does not count."""
        is_outranked = self.unused.get(dictation.id) is DictationStatus.OUTRANKED
        return self.is_retracted(dictation.id) or (is_outranked and dictation.content.is_final)


def select_dictations(dictations: Sequence[Dictation]) -> DictationSelection:
    """Select the latest report and its addenda, among the dictations written after the last retraction."""
    current: list[Dictation] = []
    unused: dict[int, DictationStatus] = {}
    for dictation in sorted(dictations, key=_get_sort_key):
        if dictation.content.is_retraction:
            retained = _list_unaffected(current, dictation)
            unused |= {earlier.id: DictationStatus.RETRACTED for earlier in current if earlier not in retained}
            unused[dictation.id] = DictationStatus.RETRACTION
            current = retained
        else:
            current.append(dictation)
    candidates = _remove_outranked(current)
    final_reports = [dictation for dictation in current if _is_final_report(dictation, candidates)]
    latest_versions = _select_versions(_remove_outranked(final_reports)) or _select_versions(candidates)
    is_final = bool(final_reports)
    used = () if is_final else latest_versions
    for dictation in current:
        is_void_final = dictation.content.is_final and dictation not in final_reports
        if is_void_final or (dictation not in candidates and not is_final):
            unused[dictation.id] = DictationStatus.OUTRANKED
        elif dictation not in used:
            unused[dictation.id] = _get_unused_status(dictation, is_study_final=is_final, has_report=bool(used))
    if is_final and not latest_versions:  # only an addendum has come
        latest_versions = tuple(select_latest_versions(final_reports, _get_report_version, allow_fallback=True))
    return DictationSelection(is_final, used, unused, latest_versions)


def _is_final_report(dictation: Dictation, candidates: Sequence[Dictation]) -> bool:
    """Return False for an unattested final report that a person's text outranks, which may be another AI's result.

    One that repeats the person's text has been relayed by a system that omits the radiologist.
    """
    content = dictation.content
    if not content.is_unattested or dictation in candidates:
        return content.is_final
    word_pairs = _list_word_pairs(content.final_text or content.findings)
    return any(
        len(word_pairs & other_pairs) > _MIN_REPEATED_FRACTION * len(other_pairs)
        for other_pairs in (_list_word_pairs(other.content.findings) for other in candidates)
    )


def _list_word_pairs(text: str) -> set[tuple[str, str]]:
    return set(pairwise(split_words(text)))


def _select_versions(dictations: Sequence[Dictation]) -> tuple[Dictation, ...]:
    return tuple(select_latest_versions(dictations, _get_report_version))


def _join_findings(dictations: Sequence[Dictation]) -> str:
    contents = (dictation.content for dictation in dictations if dictation.content.findings)
    return "\n".join(
        label_addendum(content.findings) if content.is_addendum else content.findings for content in contents
    )


def _get_dictating_applications(dictations: Iterable[Dictation]) -> set[str]:
    """Return the applications that named a person. Their other messages are taken to be that person's too."""
    origins = (dictation.content.origin for dictation in dictations)
    return {origin.application for origin in origins if origin and origin.is_dictated}


def _get_application(dictation: Dictation) -> str | None:
    return dictation.content.origin.application if dictation.content.origin else None


def _remove_outranked(dictations: Sequence[Dictation]) -> list[Dictation]:
    """If a person wrote a complete report, remove the dictations of each application that named nobody."""
    reports = (
        dictation for dictation in dictations if dictation.content.findings and not dictation.content.is_addendum
    )
    if not _get_dictating_applications(reports):
        return list(dictations)
    retained_applications = {None, *_get_dictating_applications(dictations)}
    return [dictation for dictation in dictations if _get_application(dictation) in retained_applications]


def _list_unaffected(earlier_dictations: Sequence[Dictation], retraction: Dictation) -> list[Dictation]:
    """Return the dictations that `retraction` leaves valid, which are usually none.

    An application that names nobody and takes back its own text does not take back a person's different text.
    """
    application = _get_application(retraction)
    dictating_applications = _get_dictating_applications([*earlier_dictations, retraction])
    own_texts = [
        other.content.findings.split() for other in earlier_dictations if _get_application(other) == application
    ]
    if application in dictating_applications or not any(own_texts):
        return []
    return [
        dictation
        for dictation in earlier_dictations
        if _get_application(dictation) in dictating_applications and dictation.content.findings.split() not in own_texts
    ]


def _get_sort_key(dictation: Dictation) -> tuple[float, int, int]:
    # The order of arrival only breaks ties.
    return dictation.content.written_at, dictation.content.sequence_number, dictation.id


def _get_report_version(dictation: Dictation) -> ReportVersion:
    content = dictation.content
    return ReportVersion(
        findings=content.findings,
        written_at=content.written_at,
        number=content.sequence_number,
        sop_instance_uid=dictation.sop_instance_uid,
        predecessors=content.predecessor_uids,
        is_addendum=content.is_addendum,
        is_final=content.is_final,
    )


def _get_unused_status(dictation: Dictation, *, is_study_final: bool, has_report: bool) -> DictationStatus:
    if is_study_final:
        return DictationStatus.FINAL if dictation.content.is_final else DictationStatus.SUPERSEDED_BY_FINAL
    if not dictation.content.findings:
        return DictationStatus.EMPTY
    if dictation.content.is_addendum and not has_report:
        return DictationStatus.ORPHAN_ADDENDUM
    return DictationStatus.SUPERSEDED
