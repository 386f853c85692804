"""films.csv: each film's labels, scores and groups."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from cxrd_models.datasets.cohort import ExcludedImage
from cxrd_models.datasets.labels import LabelledImage
from cxrd_models.evaluation.output import write_private_table
from cxrd_models.evaluation.scorer.scored_films import ScoredFilm, list_assessed_findings
from cxrd_models.results import PRIMARY_FINDING, Score
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from cxrd_models.table_reader import normalise_column_name

_log = logging.getLogger(__name__)

FILM_TABLE_FILENAME = "films.csv"
_FALLBACK_FILENAME = "films.evaluated.csv"
_HEADER_PREFIX = b'"file","patient_id","label","score","present",'

AttributesByPath = Mapping[Path, Mapping[str, str]]


def write_film_table(
    output_directory: Path,
    films: Sequence[ScoredFilm],
    excluded_images: Sequence[ExcludedImage],
    attributes: AttributesByPath,
) -> None:
    """Write a row for each film, in the order of the label table. An excluded film has a reason and no score."""
    results: list[tuple[LabelledImage, Mapping[str, Score], str | None, str | None]] = [
        *((film.image, film.scores, film.sample.population, None) for film in films),
        *((image, {}, None, reason) for image, reason in excluded_images),
    ]
    results.sort(key=lambda result: result[0].row.line_number)
    assessed_findings = list_assessed_findings(films)
    labelled_findings = [name for name in SECONDARY_FINDINGS if any(film.image.get_label(name) for film in films)]
    rows = []
    for image, scores, population, reason in results:
        row: dict[str, object] = {"file": image.get_cell("file"), "patient_id": attributes[image.path]["patient_id"]}
        row |= _describe_finding(image, PRIMARY_FINDING, scores.get(PRIMARY_FINDING))
        row |= {"population": population, "line": image.row.line_number, "not_scored": reason}
        for finding in SECONDARY_FINDINGS:
            prefix, cells = normalise_column_name(finding), _describe_finding(image, finding, scores.get(finding))
            if finding in assessed_findings:
                row |= {f"{prefix}_{column}": cell for column, cell in cells.items()}
            elif finding in labelled_findings:
                row[f"{prefix}_label"] = cells["label"]
        rows.append(row | {name: value for name, value in attributes[image.path].items() if name not in row})
    write_private_table(_choose_path(output_directory, films[0].image.row.path), list(rows[0]), rows)


def _describe_finding(image: LabelledImage, finding: str, score: Score | None) -> dict[str, object]:
    label, mined_label = image.get_label(finding), image.mined_labels.get(finding)
    return {
        "label": label,
        "score": score and score.value,
        "present": score and str(score.present).lower(),
        "threshold": score and score.threshold,
        "label_source": label and ("mined" if mined_label else "reader"),
        "evidence": mined_label and mined_label.sentence,
    }


def _choose_path(output_directory: Path, table_path: Path) -> Path:
    """Return the path of films.csv, unless that would replace a file of the user's, such as the label table."""
    path = output_directory / FILM_TABLE_FILENAME
    if not path.is_file():
        return path
    with path.open("rb") as file:
        if file.read(len(_HEADER_PREFIX)) == _HEADER_PREFIX and not path.samefile(table_path):
            return path
    _log.warning("%s is kept as it is. The rows for each film are in %s.", path, _FALLBACK_FILENAME)
    return output_directory / _FALLBACK_FILENAME
