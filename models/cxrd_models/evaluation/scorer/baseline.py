"""The comparison of a bundle with a baseline bundle on the same films."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from cxrd_models.evaluation.metrics import Json, compare_paired_metrics
from cxrd_models.evaluation.output import write_private_table
from cxrd_models.evaluation.scorer.film_table import AttributesByPath
from cxrd_models.evaluation.scorer.scored_films import (
    ScoredFilm,
    collect_outcomes,
    list_assessed_findings,
    select_population,
)
from cxrd_models.results import PRIMARY_FINDING, Population, Score

CHANGES_FILENAME = "changed_decisions.csv"
# The order in which changes are listed. `unknown` has no certain label, or no score from one of the bundles.
_EFFECTS = ("worse", "better", "unknown")
_CHANGE_COLUMNS = (
    "file",
    "patient_id",
    "line",
    "finding",
    "label",
    "baseline_decision",
    "decision",
    "baseline_score",
    "score",
    "effect",
)


def compare_metrics(films: Sequence[ScoredFilm], baseline_films: Sequence[ScoredFilm]) -> Json:
    """Return the paired metrics of each finding, by population, on the films for which both bundles assess it."""
    baseline_by_path = {film.image.path: film for film in baseline_films}
    results: Json = {}
    for population in Population:
        shared_films = [film for film in select_population(films, population) if film.image.path in baseline_by_path]
        for finding in list_assessed_findings(shared_films):
            paired_films = [
                film
                for film in shared_films
                if film.is_measurable(finding) and finding in baseline_by_path[film.image.path].scores
            ]
            if paired_films:
                outcomes = collect_outcomes(paired_films, finding)
                baseline = collect_outcomes((baseline_by_path[film.image.path] for film in paired_films), finding)
                results.setdefault(population, {})[finding] = compare_paired_metrics(outcomes, baseline)
    return results


def list_changed_decisions(
    films: Sequence[ScoredFilm], baseline_films: Sequence[ScoredFilm], attributes: AttributesByPath
) -> list[Json]:
    """Return a row of `_CHANGE_COLUMNS` for each decision that differs, those that got worse first."""
    changes = list(_iter_changes(films, baseline_films, attributes))
    return sorted(changes, key=lambda change: (_EFFECTS.index(change["effect"]), change["line"]))


def count_changes(changes: Sequence[Json]) -> Json:
    """Return the number of `changes` for each finding, by effect."""
    counts = Counter((change["finding"], change["effect"]) for change in changes)
    findings = sorted({finding for finding, _ in counts}, key=lambda finding: (finding != PRIMARY_FINDING, finding))
    return {finding: {effect: counts[finding, effect] for effect in _EFFECTS} for finding in findings}


def write_changed_decisions(output_directory: Path, changes: Sequence[Json]) -> None:
    write_private_table(output_directory / CHANGES_FILENAME, _CHANGE_COLUMNS, changes)


def _iter_changes(
    films: Sequence[ScoredFilm], baseline_films: Sequence[ScoredFilm], attributes: AttributesByPath
) -> Iterator[Json]:
    scores_by_path = {film.image.path: film.scores for film in films}
    baseline_scores_by_path = {film.image.path: film.scores for film in baseline_films}
    images_by_path = {film.image.path: film.image for film in (*films, *baseline_films)}
    findings = list_assessed_findings([*films, *baseline_films])
    for path, image in images_by_path.items():
        for finding in findings:
            score = scores_by_path.get(path, {}).get(finding)
            baseline_score = baseline_scores_by_path.get(path, {}).get(finding)
            decision, baseline_decision = _format_decision(score), _format_decision(baseline_score)
            # A finding that only one bundle assesses would list every film, so only its positives are changes.
            is_relevant = finding == PRIMARY_FINDING or "positive" in (decision, baseline_decision)
            if decision == baseline_decision or not is_relevant:
                continue
            label, effect = image.get_label(finding), "unknown"
            if score and baseline_score and label in (decision, baseline_decision):
                effect = "better" if label == decision else "worse"
            yield {
                "file": image.get_cell("file"),
                "patient_id": attributes[path]["patient_id"],
                "line": image.row.line_number,
                "finding": finding,
                "label": label,
                "baseline_decision": baseline_decision,
                "decision": decision,
                "baseline_score": baseline_score and baseline_score.value,
                "score": score and score.value,
                "effect": effect,
            }


def _format_decision(score: Score | None) -> str:
    if score is None:
        return "not assessed"
    return "positive" if score.present else "negative"
