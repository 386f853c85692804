"""Select the latest version of a study's report, with the addenda that apply to it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from cxrd_models.report_text.sections import label_addendum

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ReportVersion:
    """The attributes that order the versions of one study's report.

    `written_at` is a Unix timestamp, and `number` orders versions with the same timestamp. `predecessors` are the
    SOP Instance UIDs of the versions that this one replaces.
    """

    findings: str
    written_at: float
    number: int
    sop_instance_uid: str | None
    predecessors: Collection[str]
    is_addendum: bool
    is_final: bool


def select_latest_versions(
    items: Iterable[_Item], get_version: Callable[[_Item], ReportVersion], *, allow_fallback: bool = False
) -> list[_Item]:
    """Return the item with the latest complete report, followed by those with its addenda, oldest first.

    The report must have findings, and no other complete report may name it as a predecessor. A final report outranks
    a newer preliminary one. An addendum applies if it is not older than the report and does not repeat a selected
    version. The order of `items` breaks ties: later is newer.

    If no report qualifies, return an empty list or, with `allow_fallback`, start from the best version there is:
    a replaced report, then one without findings, then the oldest addendum.
    """
    ordered = sorted(
        ((item, get_version(item)) for item in items), key=lambda pair: (pair[1].written_at, pair[1].number)
    )
    versions = [version for _, version in ordered]
    report_index = _find_report_index(versions, allow_fallback)
    if report_index is None:
        return []
    selected_indices = [report_index]
    for index, version in enumerate(versions):
        if not version.is_addendum or version.written_at < versions[report_index].written_at:
            continue
        if not any(is_repeated_in(version.findings, versions[selected].findings) for selected in selected_indices):
            selected_indices.append(index)
    return [ordered[index][0] for index in selected_indices]


def is_repeated_in(addendum: str, findings: str) -> bool:
    """Return whether every line of `addendum` is a line of `findings`, with or without an addendum's label.

    Whole lines are compared, because "left effusion." is a substring of "No left effusion.".
    """
    return set(map(label_addendum, addendum.splitlines())) <= set(map(label_addendum, findings.splitlines()))


def _find_report_index(versions: list[ReportVersion], allow_fallback: bool) -> int | None:
    """Return the index of the report that addenda are appended to. `versions` is sorted oldest first."""
    complete = {index: version for index, version in enumerate(versions) if not version.is_addendum}
    replaced_uids = {uid for version in complete.values() for uid in version.predecessors}
    ranking = [
        (bool(version.findings), version.sop_instance_uid not in replaced_uids, version.is_final, index)
        for index, version in complete.items()
    ]
    if not ranking:
        return 0 if allow_fallback and versions else None
    has_findings, is_current, _, index = max(ranking)
    return index if allow_fallback or (has_findings and is_current) else None
