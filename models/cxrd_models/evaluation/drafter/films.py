"""Describe the film of each report, for the prompt and for MID-M's image ablation."""

from collections.abc import Sequence
from pathlib import Path

from cxrd_models.bundle.reader import SCORER, Bundle
from cxrd_models.datasets.cohort import ProgressTracker
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.datasets.reports import Report
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.errors import FilmDeclinedError, FilmFailedError, SetupError
from cxrd_models.results import Population
from cxrd_models.scoring.scorer import Scorer


def resolve_film_paths(reports: Sequence[Report], base_directory: Path, warnings: list[str]) -> list[Path | None]:
    """Return the path in each report's `film` column, or else in `file`. Raise SetupError if a file does not exist.

    `file` may instead name the report's source document, so it is ignored, with a warning, if none of its files exists.
    """
    column = "film" if any("film" in report.cells for report in reports) else "file"
    relative_paths = [report.cells.get(column, "").replace("\\", "/") for report in reports]
    paths = [base_directory / relative_path if relative_path else None for relative_path in relative_paths]
    existence_flags = [path.is_file() for path in paths if path]
    if all(existence_flags):
        return paths
    message = (
        f"{existence_flags.count(False)} of the files in the column `{column}` do not exist. "
        f"Paths are relative to {base_directory}."
    )
    if column == "film" or any(existence_flags):
        raise SetupError(message)
    warnings.append(f"{message} The reports are evaluated without films.")
    return [None] * len(reports)


def describe_films(
    paths: Sequence[Path], bundle: Bundle, track: ProgressTracker
) -> tuple[dict[Path, DraftInput], dict[Path, str]]:
    """Return the scores and description of each film that the daemon would score, and the reason for each other one."""
    if not paths:
        return {}, {}
    bundle.verify_files(SCORER)
    scorer, cache = Scorer(bundle.path / SCORER, bundle.manifest.scorer), EmbeddingCache(bundle)
    input_by_path, reason_by_path = {}, {}
    for path in track(list(dict.fromkeys(paths)), "Describing films"):
        try:
            input_by_path[path] = _describe_film(path, scorer, cache)
        except (FilmDeclinedError, FilmFailedError) as error:
            reason_by_path[path] = str(error)
    return input_by_path, reason_by_path


def _describe_film(path: Path, scorer: Scorer, cache: EmbeddingCache) -> DraftInput:
    with cache.open_film(path) as film:
        population = Population.from_age(film.age)
        embedding, _ = scorer.pool_embeddings(film.thumbnail, film.iter_embeddings(), population)
    scores = scorer.score_findings(embedding, population, film.age)
    return DraftInput.from_scores(scores, scorer.predict_observations(embedding, population))
