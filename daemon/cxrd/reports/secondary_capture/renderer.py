"""Rendering of the report image. It is greyscale, like diagnostic monitors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageDraw import ImageDraw

from cxrd.reports import wording
from cxrd.reports.score_format import FormattedScore
from cxrd.reports.secondary_capture.outlines import draw_outlines
from cxrd.reports.secondary_capture.text_layout import Paragraph, TextColumn, TextStyle, load_font
from cxrd_models.results import PRIMARY_FINDING, Analysis, NotAnalysed, Withdrawal


class _PageLayout(NamedTuple):
    image_height: int
    text_width: int
    font_size: int


# The first layout in which the text fits is used. The last one makes a file of just under 2 MB.
_LAYOUTS = (
    _PageLayout(1024, 580, 28),
    _PageLayout(1024, 580, 25),
    _PageLayout(1024, 700, 25),
    _PageLayout(1280, 700, 25),
    _PageLayout(1280, 900, 24),
)
_IMAGE_WIDTH = 1536
_NOTICE_WIDTH, _NOTICE_HEIGHT = 1024, 640
_BANNER_HEIGHT = 64
_MARGIN = 40
_SCORE_GAUGE_HEIGHT = 236

_BACKGROUND_GREY, _BANNER_GREY, _GAUGE_TRACK_GREY = 22, 52, 78
_DIM_GREY, _MEDIUM_GREY, _BRIGHT_GREY = 168, 200, 236

_TITLE_STYLE = TextStyle(_BRIGHT_GREY, scale=2.2, bold=True)
_HEADING_STYLE = TextStyle(_DIM_GREY, scale=0.8, space_above=1, bold=True)
_BODY_STYLE = TextStyle(_BRIGHT_GREY)
_PRESENT_FINDINGS_STYLE = TextStyle(_BRIGHT_GREY, scale=1.1, space_above=0.7, bold=True)
_CALLOUT_STYLE = TextStyle(_BRIGHT_GREY, scale=0.9, space_above=0.9, bold=True, has_left_bar=True)
_REMARK_STYLE = TextStyle(_MEDIUM_GREY, scale=0.8, space_above=0.6)
_SECONDARY_FINDINGS_STYLE = TextStyle(_MEDIUM_GREY, scale=0.8, space_above=1)
_FOOTNOTE_STYLE = TextStyle(_DIM_GREY, scale=0.72, space_above=1)


def render_analysis(
    analysis: Analysis, pixels: NDArray[np.uint8], pixel_aspect_ratio: float, film_count: int, revision: int
) -> Image.Image:
    """Render the film beside its scores and draft. `pixel_aspect_ratio` is a pixel's height divided by its width."""
    paragraphs = _build_paragraphs(analysis, film_count)
    text_top = _BANNER_HEIGHT + _SCORE_GAUGE_HEIGHT
    for layout in _LAYOUTS:
        available_height = layout.image_height - text_top - _MARGIN // 2
        column = TextColumn.from_paragraphs(paragraphs, layout.text_width, layout.font_size)
        if column.height <= available_height:
            break
    text_left = _IMAGE_WIDTH - _MARGIN - layout.text_width

    image, canvas = _create_page(_IMAGE_WIDTH, layout.image_height, revision, notice_font_size=26)
    panel_width, panel_height = text_left - _MARGIN, layout.image_height - _BANNER_HEIGHT
    film_image = _fit_film(pixels, pixel_aspect_ratio, panel_width, panel_height)
    draw_outlines(film_image, analysis.drawable_regions)
    image.paste(0, (0, _BANNER_HEIGHT, panel_width, layout.image_height))
    film_left, film_top = (panel_width - film_image.width) // 2, (panel_height - film_image.height) // 2
    image.paste(film_image, (film_left, _BANNER_HEIGHT + film_top))
    formatted_score = FormattedScore.from_score(analysis.primary_score)
    _draw_score_gauge(canvas, PRIMARY_FINDING, formatted_score, text_left, layout.text_width)
    column.truncate_to_height(available_height).draw_text(canvas, text_left, text_top)
    return image


def render_notice(result: NotAnalysed | Withdrawal, revision: int) -> Image.Image:
    """Render text only. An unmarked film would look like a negative result, and this film may crash the decoder."""
    is_withdrawal = isinstance(result, Withdrawal)
    paragraphs = [
        Paragraph(_TITLE_STYLE, wording.WITHDRAWN if is_withdrawal else wording.NOT_ANALYSED),
        Paragraph(_BODY_STYLE, wording.DISREGARD if is_withdrawal else ""),
        Paragraph(_BODY_STYLE, wording.NO_RESULT),
        Paragraph(_CALLOUT_STYLE, wording.reason(result)),
        Paragraph(_FOOTNOTE_STYLE, " ".join(wording.method(result))),
    ]
    image, canvas = _create_page(_NOTICE_WIDTH, _NOTICE_HEIGHT, revision, notice_font_size=22)
    available_height = _NOTICE_HEIGHT - _BANNER_HEIGHT - 2 * _MARGIN
    column = TextColumn.from_paragraphs(paragraphs, _NOTICE_WIDTH - 4 * _MARGIN, font_size=30)
    column = column.truncate_to_height(available_height)
    column.draw_text(canvas, 2 * _MARGIN, _BANNER_HEIGHT + _MARGIN + (available_height - column.height) / 3)
    return image


def _build_paragraphs(analysis: Analysis, film_count: int) -> list[Paragraph]:
    draft = analysis.draft
    *decisions, not_assessed_sentence = wording.other_findings(analysis)
    present_findings = [finding for finding, score in analysis.secondary_scores.items() if score and score.present]
    _notice, *caveats = wording.warnings(analysis)  # the notice is in the banner
    footnotes = ["The film is a reduced copy, not for diagnosis.", *wording.method(analysis, film_count)]
    if analysis.drawable_regions:
        footnotes.insert(1, wording.REGIONS_ARE_APPROXIMATE)
    return [
        Paragraph(_CALLOUT_STYLE, "".join(wording.describe_unanalysed_films(analysis.unanalysed_frontal_reasons))),
        Paragraph(_REMARK_STYLE, " ".join([wording.score_basis(analysis), *caveats])),
        # The gauge has only the primary finding, and its "absent" must not hide that another is present.
        Paragraph(_PRESENT_FINDINGS_STYLE, "\n".join(wording.format_decision(name, True) for name in present_findings)),
        Paragraph(_CALLOUT_STYLE, "\n".join(wording.disagreements(draft))),
        Paragraph(_HEADING_STYLE, "DRAFT IMPRESSION" if draft.impression.strip() else "NO DRAFT IMPRESSION"),
        Paragraph(_BODY_STYLE, draft.impression),
        Paragraph(_REMARK_STYLE, " ".join([*draft.notes, *wording.basis(draft)])),
        Paragraph(_SECONDARY_FINDINGS_STYLE, "\n".join([*wording.describe_locations(analysis), *decisions])),
        Paragraph(_REMARK_STYLE if decisions else _SECONDARY_FINDINGS_STYLE, not_assessed_sentence),
        Paragraph(_FOOTNOTE_STYLE, " ".join(footnotes)),
    ]


def _create_page(width: int, height: int, revision: int, notice_font_size: int) -> tuple[Image.Image, ImageDraw]:
    """Create an image with the draft notice and the revision label."""
    image = Image.new("L", (width, height), _BACKGROUND_GREY)
    canvas = ImageDraw(image)
    canvas.rectangle((0, 0, width, _BANNER_HEIGHT - 1), _BANNER_GREY)
    # The notice is centred, because viewers draw their overlays in the corners.
    notice_font = load_font(notice_font_size, bold=True)
    canvas.text((width / 2, _BANNER_HEIGHT / 2), wording.NOTICE, _BRIGHT_GREY, notice_font, "mm")
    _draw_revision_label(canvas, revision, width - _MARGIN, _BANNER_HEIGHT + 42)
    return image, canvas


def _draw_revision_label(canvas: ImageDraw, revision: int, right_x: int, centre_y: int) -> None:
    if revision == 1:
        canvas.text((right_x, centre_y), "Revision 1", _DIM_GREY, load_font(21), "rm")
        return
    label, font, padding = f"Revision {revision} replaces {revision - 1}", load_font(21, bold=True), 12
    position = (right_x - padding, centre_y)
    left, top, right, bottom = canvas.textbbox(position, label, font, "rm")
    canvas.rounded_rectangle((left - padding, top - 9, right + padding, bottom + 6), 6, _MEDIUM_GREY)
    canvas.text(position, label, _BACKGROUND_GREY, font, "rm")


def _fit_film(pixels: NDArray[np.uint8], pixel_aspect_ratio: float, width: int, height: int) -> Image.Image:
    """Scale the whole film to fit `width` x `height`."""
    film_height, film_width = pixels.shape[0] * pixel_aspect_ratio, pixels.shape[1]
    scale = min(width / film_width, height / film_height)
    size = max(1, round(film_width * scale)), max(1, round(film_height * scale))
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, reducing_gap=1.5)


def _draw_score_gauge(canvas: ImageDraw, finding: str, formatted: FormattedScore, left: int, width: int) -> None:
    """Draw the decision for `finding`, and a scale from 0 to 1 that marks its score and threshold."""
    canvas.text((left, _BANNER_HEIGHT + 42), "AI RESULT", _DIM_GREY, load_font(22, bold=True), "lm")
    headline = wording.format_decision(finding, formatted.present)
    canvas.text((left, _BANNER_HEIGHT + 94), headline, _BRIGHT_GREY, load_font(44, bold=formatted.present), "lm")

    axis_y = _BANNER_HEIGHT + 182
    score_x, threshold_x = left + formatted.score * width, left + formatted.threshold * width
    canvas.rectangle((left, axis_y - 4, left + width, axis_y + 4), _GAUGE_TRACK_GREY)
    canvas.rectangle((left, axis_y - 4, score_x, axis_y + 4), _DIM_GREY)
    canvas.rectangle((threshold_x - 1, axis_y - 4, threshold_x + 1, axis_y + 20), _BRIGHT_GREY)
    canvas.polygon([(score_x, axis_y - 5), (score_x - 9, axis_y - 19), (score_x + 9, axis_y - 19)], _BRIGHT_GREY)
    for label, label_x, label_y, font in (
        (formatted.score_text, score_x, axis_y - 36, load_font(28, bold=True)),
        (f"threshold {formatted.threshold_text}", threshold_x, axis_y + 36, load_font(22)),
    ):
        half_width = font.getlength(label) / 2
        clamped_x = min(max(label_x, left + half_width), left + width - half_width)
        canvas.text((clamped_x, label_y), label, _BRIGHT_GREY, font, "mm")
