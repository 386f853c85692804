"""The OBX segments of cxrd's ORU."""

from collections.abc import Iterator
from typing import NamedTuple

from cxrd.hl7.escaping import STANDARD_DELIMITERS
from cxrd.hl7.tables import PRIVATE_CODING_SYSTEM
from cxrd.reports import wording
from cxrd.reports.character_sets import convert_to_ascii
from cxrd.reports.codes import CODES, FINDING_CODES, load_table
from cxrd.reports.score_format import FormattedScore
from cxrd_models.results import PRIMARY_FINDING, Analysis, NotAnalysed, Region, Score, StudyResult, Withdrawal

# "Results entered, not verified". P would denote a verified preliminary result, C a final one, and X a cancelled order.
STATUS_UNVERIFIED = "R"
STATUS_WRONG = "W"  # "Post original as wrong", in table 0085

_OBSERVATION_NAMES = load_table("oru/codes.toml")

_escape_text = STANDARD_DELIMITERS.escape_text
_join_components = STANDARD_DELIMITERS.join_components


class Observation(NamedTuple):
    """`identifier` and `value` are already escaped."""

    identifier: str
    value_type: str
    value: str
    abnormal_flag: str = ""
    status: str = STATUS_UNVERIFIED

    def format_segment(self, set_id: int, *, ascii_only: bool) -> str:
        fields = {
            1: str(set_id),
            2: self.value_type,
            3: self.identifier,
            4: "1",
            5: convert_to_ascii(self.value) if ascii_only else self.value,
            8: self.abnormal_flag,
            11: self.status,
            17: _join_components("AI", "Algorithm", PRIVATE_CODING_SYSTEM),
        }
        return STANDARD_DELIMITERS.format_segment("OBX", fields)


def build_observation(code: str, value_type: str, value: str) -> Observation:
    """Build the observation `code` of codes.toml. `value` is already escaped."""
    return Observation(_format_identifier(code, _OBSERVATION_NAMES[code]), value_type, value)


def list_observations(result: StudyResult) -> list[Observation]:
    """Return the non-empty observations of `result`, in message order."""
    observations = [_build_text_observation("NOTICE", *wording.warnings(result))]
    if isinstance(result, Analysis):
        observations += _iter_analysis_observations(result)
    elif isinstance(result, NotAnalysed):
        observations.append(build_observation("PNEUMONIA", "CE", _format_code("not_performed")))
        observations.append(_build_text_observation("CONCLUSION", *wording.conclusions(result)))
    else:
        observations.append(_build_text_observation("REASON", result.reason))
        observations.append(_build_text_observation("CONCLUSION", *wording.conclusions(result)))
    if not isinstance(result, Withdrawal):
        observations.append(_build_text_observation("METHOD", *wording.method(result)))
        observations.append(build_observation("BUNDLE", "ST", _escape_text(result.provenance.bundle_id)))
    return [observation for observation in observations if observation.value]


def _iter_analysis_observations(analysis: Analysis) -> Iterator[Observation]:
    for finding, score in analysis.scores.items():
        if score:
            yield from _iter_finding_observations(finding, score, analysis.drawable_regions.get(finding, ()))
    if analysis.unanalysed_frontal_reasons:
        yield build_observation("UNANALYSED", "NM", str(len(analysis.unanalysed_frontal_reasons)))
    yield _build_text_observation("CONCLUSION", *wording.conclusions(analysis))
    yield _build_text_observation("IMPRESSION", analysis.draft.impression)
    yield _build_text_observation("DISAGREEMENT", *wording.disagreements(analysis.draft))
    yield _build_text_observation("NOTE", *wording.basis(analysis.draft), *analysis.draft.notes)


def _iter_finding_observations(finding: str, score: Score, regions: tuple[Region, ...]) -> Iterator[Observation]:
    formatted = FormattedScore.from_score(score)
    flag = "A" if formatted.present else ""  # not "N", which would denote a normal film
    region_values = STANDARD_DELIMITERS.repetition.join(_format_region(finding, region) for region in regions)
    for primary_code, value_type, value, abnormal_flag in (
        ("PNEUMONIA", "CE", _format_code("present" if formatted.present else "absent"), flag),
        ("SCORE", "NM", formatted.score_text, flag),
        ("THRESHOLD", "NM", formatted.threshold_text, ""),
        ("CALIBRATED", "CE", "Y^Yes^HL70136" if score.calibrated else "N^No^HL70136", ""),
        ("REGION", "ST", region_values, ""),
    ):
        yield Observation(_format_finding_identifier(finding, primary_code), value_type, value, abnormal_flag)


def _format_finding_identifier(finding: str, primary_code: str) -> str:
    """Return OBX-3 of the observation of `finding` that corresponds to the primary finding's `primary_code`."""
    if finding == PRIMARY_FINDING:
        return _format_identifier(primary_code, _OBSERVATION_NAMES[primary_code])
    prefix, name = FINDING_CODES[finding].prefix, finding.capitalize()
    if primary_code == "PNEUMONIA":
        return _format_identifier(prefix, f"{name} by AI")
    return _format_identifier(f"{prefix}_{primary_code}", f"{name} {primary_code.lower()}")


def _format_region(finding: str, region: Region) -> str:
    box = "box=" + ",".join(f"{fraction:.4f}" for fraction in region.box)
    return _escape_text("; ".join(filter(None, (wording.format_location(finding, region), box))))


def _build_text_observation(code: str, *paragraphs: str) -> Observation:
    lines = "\n".join(paragraphs).splitlines()
    return build_observation(code, "FT", "\\.br\\".join(map(_escape_text, lines)))


def _format_identifier(code: str, name: str) -> str:
    return _join_components(code, name, PRIVATE_CODING_SYSTEM)


def _format_code(key: str) -> str:
    code = CODES[key]
    return _join_components(code.value, code.meaning, code.scheme_designator)
