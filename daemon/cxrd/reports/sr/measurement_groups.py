"""The measurement groups of the TID 1500 report: one for each assessed finding, and one for each region."""

from collections.abc import Iterator

from cxrd.reports.codes import FINDING_CODES
from cxrd.reports.geometry import ImageSize, Rectangle
from cxrd.reports.part10 import Attributes
from cxrd.reports.score_format import FormattedScore
from cxrd.reports.source_attributes import InstanceReference
from cxrd.reports.sr.content_items import (
    HAS_CONCEPT_MOD,
    HAS_OBS_CONTEXT,
    INFERRED_FROM,
    build_code_item,
    build_container,
    build_image_item,
    build_numeric_item,
    build_region_item,
    build_text_items,
    build_uid_item,
)
from cxrd.reports.uids import derive_uid
from cxrd_models.results import PRIMARY_FINDING, Analysis, Region, Score


def build_measurement_groups(analysis: Analysis, film: InstanceReference, size: ImageSize) -> Iterator[Attributes]:
    """Yield each finding's group followed by those of its regions, the primary finding first."""
    for finding, score in analysis.scores.items():
        if score is None:
            continue
        yield _build_score_group(analysis, finding, score, film)
        for number, region in enumerate(analysis.drawable_regions.get(finding, ()), 1):
            yield _build_region_group(finding, number, region, film, size)


def build_finding_items(analysis: Analysis) -> list[Attributes]:
    """Build a Finding item if the primary finding is present.

    A negative study has none: some software treats any Finding as positive, and "Normal" would overstate the result.
    """
    return [build_code_item("finding", PRIMARY_FINDING)] if analysis.primary_score.present else []


def _build_score_group(analysis: Analysis, finding: str, score: Score, film: InstanceReference) -> Attributes:
    """Build a TID 1501 group."""
    formatted, provenance, codes = FormattedScore.from_score(score), analysis.provenance, FINDING_CODES[finding]
    calibration = f"calibrated={'true' if score.calibrated else 'false'}"
    if finding == PRIMARY_FINDING:
        parameters = [
            f"bundle={provenance.bundle_id}",
            f"threshold={formatted.threshold_text}",
            calibration,
            f"population={analysis.population}",
            f"views={analysis.views}",
        ]
    else:
        parameters = [f"{codes.prefix.lower()}_{calibration}"]
    is_from_film = finding not in analysis.findings_from_other_films
    source_images = [build_image_item("source", film, INFERRED_FROM)] if is_from_film else []
    tracking_identifier = f"cxrd {finding.lower()} assessment"
    return build_container(
        "measurement_group",
        *_build_tracking_items(tracking_identifier, film.study_instance_uid),
        *(build_finding_items(analysis) if finding == PRIMARY_FINDING else ()),
        build_code_item("finding_site", codes.site, HAS_CONCEPT_MOD),
        *build_text_items("algorithm_name", provenance.scorer.name, relationship=HAS_CONCEPT_MOD),
        *build_text_items("algorithm_version", provenance.scorer.digest, relationship=HAS_CONCEPT_MOD),
        *build_text_items("algorithm_parameters", *parameters, relationship=HAS_CONCEPT_MOD),
        build_numeric_item(codes.score, formatted.score_text, formatted.score, *source_images),
        build_numeric_item(codes.threshold, formatted.threshold_text, formatted.threshold),
        template_id="1501",
    )


def _build_region_group(
    finding: str, number: int, region: Region, film: InstanceReference, size: ImageSize
) -> Attributes:
    """Build a TID 1410 group. It has no score, because a score belongs to the whole film.

    The optional template identifier is omitted: PixelMed also tries each group as TID 1501, and warns of a mismatch.
    """
    codes, site_modifiers = FINDING_CODES[finding], []
    if codes.has_zones and region.side:
        site_modifiers.append(build_code_item("laterality", region.side, HAS_CONCEPT_MOD))
    if codes.has_zones:
        site_modifiers.append(build_code_item("topographical_modifier", region.zone, HAS_CONCEPT_MOD))
    return build_container(
        "measurement_group",
        *_build_tracking_items(f"cxrd {finding.lower()} region {number}", film.sop_instance_uid),
        build_code_item("finding", finding),
        build_region_item(Rectangle.from_region(region, size).to_polyline(), film),
        build_code_item("finding_site", codes.site, HAS_CONCEPT_MOD, site_modifiers),
    )


def _build_tracking_items(identifier: str, scope_uid: str) -> list[Attributes]:
    return [
        *build_text_items("tracking_identifier", identifier, relationship=HAS_OBS_CONTEXT),
        build_uid_item("tracking_uid", derive_uid(identifier, scope_uid)),
    ]
