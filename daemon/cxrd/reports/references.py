"""What a report cites: its films and dictations, and the reports that it replaces."""

from collections.abc import Iterable
from dataclasses import dataclass

from pydicom import Dataset

from cxrd.reports.codes import build_code_sequence
from cxrd.reports.part10 import Attributes
from cxrd.reports.source_attributes import InstanceReference, get_exact_string


@dataclass(frozen=True, repr=False)
class Predecessors:
    """The headers of the reports that a new one replaces, the latest first. A study's first report has none."""

    headers: tuple[Dataset, ...]

    @property
    def next_revision(self) -> int:
        return int(self.headers[0].InstanceNumber) + 1 if self.headers else 1

    @property
    def references(self) -> list[InstanceReference]:
        return list(dict.fromkeys(map(InstanceReference.from_dataset, self.headers)))

    def get_series_attributes(self) -> Attributes:
        """Return the attributes that keep a revision in the series of its predecessor, if it has one."""
        keywords = ("SeriesInstanceUID", "SeriesDate", "SeriesTime") if self.headers else ()
        return {keyword: get_exact_string(self.headers[0], keyword) for keyword in keywords}

    def build_replaced_items(self) -> list[Attributes]:
        return [build_reference_item(reference, "replaced_report") for reference in self.references]


def build_reference_item(instance: InstanceReference, purpose_concept: str) -> Attributes:
    return {**instance.to_sop_reference(), "PurposeOfReferenceCodeSequence": build_code_sequence(purpose_concept)}


def build_hierarchical_references(instances: Iterable[InstanceReference]) -> list[Attributes]:
    """Group `instances` by study and series (Hierarchical SOP Instance Reference Macro).

    There can be several studies, because a dictation system may store its SR under another Study Instance UID.
    """
    series_by_study: dict[str, dict[str, list[Attributes]]] = {}
    for instance in dict.fromkeys(instances):
        references_by_series = series_by_study.setdefault(instance.study_instance_uid, {})
        references_by_series.setdefault(instance.series_instance_uid, []).append(instance.to_sop_reference())
    return [
        {
            "StudyInstanceUID": study_uid,
            "ReferencedSeriesSequence": [
                {"SeriesInstanceUID": series_uid, "ReferencedSOPSequence": references}
                for series_uid, references in references_by_series.items()
            ],
        }
        for study_uid, references_by_series in series_by_study.items()
    ]
