"""What a fresh run gives for the inputs that survive all corrections. It uses no database and no state machine."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.bundle.writer import copy_bundle_for_update
from cxrd_models.scoring.study_aggregation import combine_analyses, get_severity_key
from tests.support.fault_injection.payloads import format_findings, get_pixels, make_identifiers
from tests.support.fault_injection.traffic import DICTATION_KINDS, IMAGE_COUNT, InputKind, get_other_study_index
from tests.support.images import make_chest_film, save_dataset

_FINAL_KINDS = (InputKind.FINAL_REPORT, InputKind.EARLY_FINAL_REPORT)
_THRESHOLD_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class SurvivingInputs:
    """One study's inputs, less those that a correction has removed or a newer version has replaced."""

    image_index_by_uid: dict[str, int]
    has_crashing_image: bool = False
    finding: str = ""
    final_kind: InputKind | None = None


@dataclass(frozen=True)
class ExpectedResult:
    """A study without a scored film has no `decisions`."""

    inputs: SurvivingInputs
    decisions: frozenset[tuple[str, bool]] = frozenset()
    impression: str = ""


def select_surviving_inputs(inputs):
    """Map each study index to its SurvivingInputs."""
    inputs_by_study = defaultdict(list)
    for item in inputs:
        inputs_by_study[item.study_index].append(item)
    return {
        study_index: _select_study_inputs(items, inputs_by_study.get(get_other_study_index(study_index), []))
        for study_index, items in inputs_by_study.items()
    }


def _select_study_inputs(items, other_study_items):
    def list_items(*kinds):
        return sorted((item for item in items if item.kind in kinds), key=lambda item: item.version)

    removed_uids = {note.target_uid for note in list_items(InputKind.REJECTION_NOTE)}
    removed_uids |= {item.uid for item in other_study_items if item.kind is InputKind.MOVED_FILM}
    films = [] if list_items(InputKind.WITHDRAW_COMMAND) else list_items(InputKind.FRONTAL, InputKind.MOVED_FILM)
    versions = list_items(*DICTATION_KINDS, InputKind.RETRACTION) or list_items(InputKind.UNATTRIBUTED_TEXT)
    return SurvivingInputs(
        image_index_by_uid={film.uid: film.image_index for film in films if film.uid not in removed_uids},
        has_crashing_image=bool(list_items(InputKind.CRASHING)),
        finding=versions[-1].finding if versions else "",  # a retraction has none
        final_kind=next((item.kind for item in list_items(*_FINAL_KINDS)), None),
    )


class FreshRun:
    """Analyses in this process with a copy of the bundle, at `bundle_directory`, that the daemon must use too.

    The copy's threshold makes some images positive and others negative, which a bundle with random weights does not.
    """

    def __init__(self, original_bundle_directory, work_directory):
        self._film_path = work_directory / "reference.dcm"
        self._analyzer = Analyzer(original_bundle_directory)
        scores = sorted(self._analyse_image(index).primary_score.value for index in range(_THRESHOLD_SAMPLE_COUNT))
        middle = len(scores) // 2
        self.bundle_directory = work_directory / "bundle"
        threshold = (scores[middle - 1] + scores[middle]) / 2
        _copy_with_threshold(Bundle(original_bundle_directory), self.bundle_directory, threshold)
        self._analyzer = Analyzer(self.bundle_directory)
        self._get_analysis = cache(self._analyse_image)

    def list_scores(self):
        """Return the primary score of each image, by its index."""
        return [self._get_analysis(index).primary_score.value for index in range(IMAGE_COUNT)]

    def compute_results(self, inputs):
        """Map each Study Instance UID to its ExpectedResult."""
        return {
            make_identifiers(study_index)["StudyInstanceUID"]: self._compute_result(study)
            for study_index, study in select_surviving_inputs(inputs).items()
        }

    def _compute_result(self, study):
        analyses = sorted(
            map(self._get_analysis, study.image_index_by_uid.values()), key=get_severity_key, reverse=True
        )
        if not analyses:
            return ExpectedResult(study)
        analysis = combine_analyses(analyses[0], analyses[1:])
        decisions = frozenset((name.lower(), bool(score.present)) for name, score in analysis.scores.items() if score)
        if study.final_kind:
            return ExpectedResult(study, decisions)
        if study.finding:
            analysis = self._analyzer.draft_from_findings(analysis, format_findings(study.finding))
        return ExpectedResult(study, decisions, " ".join(analysis.draft.impression.split()))

    def _analyse_image(self, image_index):
        return self._analyzer.analyse(save_dataset(make_chest_film(pixels=get_pixels(image_index)), self._film_path))


def _copy_with_threshold(bundle, output_directory, threshold):
    classifier = {"head": "combined", "views": bundle.manifest.scorer.views, "pneumonia": {"threshold": threshold}}
    with copy_bundle_for_update(bundle, output_directory, {}) as staging_directory:
        rules_path = staging_directory / "scorer" / "fit" / "rules.json"
        rules_path.write_text(json.dumps(json.loads(rules_path.read_text()) | {"rules": {"adult": classifier}}))
