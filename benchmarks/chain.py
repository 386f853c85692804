"""From an archive to an adapted bundle with no editing: `retrieve`, `batch`, `evaluate scorer` and `adapt scorer`.

The archive is an Orthanc that holds Open-i's films, with their reports as SRs. For another size or bundle, run
`python -m benchmarks.chain`.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain, starmap
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.uid import generate_uid

from benchmarks.inputs import create_disk_directory
from benchmarks.targets import require
from benchmarks.timing import format_duration, print_table
from tests.support.archives import build_archive, upload_to_orthanc
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.processes import format_toml
from tests.support.requirements import require_shared_path

_FIRST_DATE, _LAST_DATE = date(2026, 5, 1), date(2026, 5, 31)
_PNEUMONIA_TERMS = {"Pneumonia", "Consolidation", "Airspace Disease"}
# An archive's converter often names no verifier.
_UNVERIFIED_ATTRIBUTES = {"CompletionFlag": "COMPLETE", "PreliminaryFlag": None}


@dataclass(frozen=True)
class _Study:
    """`has_pneumonia` is by the MeSH terms that the National Library of Medicine's coders assigned."""

    frontal_path: Path
    lateral_path: Path | None
    findings: str
    impression: str
    has_pneumonia: bool


def run(bundle_directory: Path, film_count: int | None = None, work_directory: Path | None = None) -> None:
    """Run the chain on `film_count` frontal films, or on all. The outputs stay only in a given `work_directory`."""
    studies = _select_studies(film_count)
    object_count = sum(3 if study.lateral_path else 2 for study in studies)
    with create_disk_directory() as temporary_directory:
        directory = work_directory or temporary_directory
        directory.mkdir(parents=True, exist_ok=True)
        with isolate_network(), closing(Orthanc(temporary_directory / "orthanc")) as orthanc:
            orthanc.wait_until_ready()
            upload_to_orthanc(orthanc, chain.from_iterable(starmap(_build_objects, enumerate(studies))))
            archive = build_archive(orthanc.port, method="c-get")
            settings = {"bundle": str(bundle_directory), "state_dir": "state", "shadow": True, "archives": [archive]}
            (directory / "cxrd.toml").write_text(format_toml(settings))
            command = f"retrieve --archive main --since {_FIRST_DATE} --until {_LAST_DATE} --out films"
            rows = [_measure_command(directory, command, "--config", "cxrd.toml")]
        for command in (
            "batch films --out results",
            "evaluate scorer results/results.csv --by view --out evaluation",
            "adapt scorer results/results.csv --out adapted",
        ):
            rows.append(_measure_command(directory, command, "--bundle", str(bundle_directory)))
        print_table([f"{len(studies):,} studies, {object_count:,} objects", "Time"], rows)
        _check_outputs(directory, studies, object_count)


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _select_studies(film_count: int | None) -> list[_Study]:
    """Up to half of the selection has pneumonia, so that a small one has enough of each class for `adapt`."""
    reports = {
        report["id"]: report
        for split in ("train", "val")
        for report in map(json.loads, require_shared_path(f"data/reports/{split}.jsonl").read_text().splitlines())
    }
    directory = require_shared_path("data/paired")
    rows = _read_csv(directory / "images.csv")
    lateral_paths = {row["id"]: directory / row["file"] for row in rows if row["view"] == "lateral"}
    studies = [
        _Study(
            frontal_path=directory / row["file"],
            lateral_path=lateral_paths.get(row["id"]),
            findings=reports[row["id"]]["findings"],
            impression=reports[row["id"]]["impression"],
            has_pneumonia=any(term.partition("/")[0] in _PNEUMONIA_TERMS for term in row["mesh"].split("|")),
        )
        for row in rows
        if row["view"] == "frontal"
    ]
    film_count = film_count or len(studies)
    positives = [study for study in studies if study.has_pneumonia][: film_count // 2]
    return [*positives, *(study for study in studies if not study.has_pneumonia)][:film_count]


def _build_objects(index: int, study: _Study) -> Iterator[Dataset]:
    study_date = _FIRST_DATE + timedelta(index % _LAST_DATE.day)
    attributes = {"StudyInstanceUID": generate_uid(), "StudyDate": f"{study_date:%Y%m%d}"}
    for path, view in ((study.lateral_path, "LL"), (study.frontal_path, "PA")):
        if path:
            pixels = np.asarray(Image.open(path).convert("L"))
            film = make_chest_film(index, pixels=pixels, ViewPosition=view, PatientOrientation=None, **attributes)
            yield film
    flags = _UNVERIFIED_ATTRIBUTES if index % 2 else {"final": True}
    yield make_text_sr(study.findings, film, impression=study.impression, **flags)


def _measure_command(directory: Path, command: str, *options: str) -> tuple[str, str]:
    started_at = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cxrd", *command.split(), *options], cwd=directory, check=True)
    return f"`cxrd {command}`", format_duration(time.perf_counter() - started_at)


def _check_outputs(directory: Path, studies: Sequence[_Study], object_count: int) -> None:
    """Check that nothing was lost on the way, and print the mined labels beside the MeSH terms."""
    results = _read_csv(directory / "results/results.csv")
    read_count = sum(bool(row["sop_instance_uid"]) for row in results)
    require(read_count == object_count, f"batch read {read_count:,} of {object_count:,} objects")
    scored_rows = [row for row in results if row["status"] == "scored"]
    require(all(row["report"] for row in scored_rows), "a scored film has no report")
    require((directory / "adapted/manifest.json").is_file(), "adapt wrote no bundle")

    films = _read_csv(directory / "evaluation/films.csv")
    counts = Counter(
        (studies[int(film["patient_id"].removeprefix("PHANTOM"))].has_pneumonia, film["label"]) for film in films
    )
    labels = ("positive", "uncertain", "negative")
    print_table(
        [f"{len(films):,} evaluated of {len(scored_rows):,} scored films", *(f"Mined {label}" for label in labels)],
        [
            [title, *(counts[has_pneumonia, label] for label in labels)]
            for title, has_pneumonia in (("Pneumonia by MeSH", True), ("Other", False))
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chain", description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True, metavar="DIR")
    parser.add_argument("--films", type=int, metavar="N", help="the number of frontal films; all by default")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the outputs in this new directory")
    arguments = parser.parse_args()
    run(arguments.bundle.absolute(), arguments.films, arguments.out)


if __name__ == "__main__":
    main()
