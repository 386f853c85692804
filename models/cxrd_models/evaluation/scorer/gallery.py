"""The films on which the bundle was most confidently wrong."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from cxrd_models.evaluation.metrics import Json
from cxrd_models.evaluation.scorer.scored_films import ScoredFilm, list_assessed_findings
from cxrd_models.films import read_film
from cxrd_models.labelling import LabelStatus
from cxrd_models.results import Score

_FILMS_PER_ERROR_TYPE = 6
_THUMBNAIL_SIDE = 480


def list_worst_misses(films: Sequence[ScoredFilm]) -> Json:
    """Return the worst false negatives and false positives of each assessed finding, the worst first."""
    return {
        finding: {
            "false_negatives": _list_misses(films, finding, "positive"),
            "false_positives": _list_misses(films, finding, "negative"),
        }
        for finding in list_assessed_findings(films)
    }


def render_thumbnail(path: Path) -> str:
    """Return the film as the model saw it, cropped and upright, as a JPEG data URL."""
    image, buffer = Image.fromarray(read_film(path).picture), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _list_misses(films: Sequence[ScoredFilm], finding: str, label: LabelStatus) -> list[Json]:
    wrong_films = [
        film
        for film in films
        if finding in film.scores
        and film.image.get_label(finding) == label
        and film.scores[finding].present != (label == "positive")
    ]
    wrong_films.sort(key=lambda film: -_measure_confidence(film.scores[finding]))
    return [_describe_miss(film, finding) for film in wrong_films[:_FILMS_PER_ERROR_TYPE]]


def _measure_confidence(score: Score) -> float:
    """Return the score's distance from its threshold, from 0 to 1, because populations differ in threshold."""
    return abs(score.value - score.threshold) / (1 - score.threshold if score.present else score.threshold)


def _describe_miss(film: ScoredFilm, finding: str) -> Json:
    score, mined_label = film.scores[finding], film.image.mined_labels.get(finding)
    return {
        "line": film.image.row.line_number,
        "file": film.image.get_cell("file"),
        "score": round(score.value, 4),
        "threshold": round(score.threshold, 4),
        "evidence": mined_label and mined_label.sentence,  # None for a reader's label
    }
