"""Write the fixture of the current bundle format: `python -m tests.released.make_bundle`.

Run it once, in the release that introduces a format. A committed fixture is never written again.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cxrd_export import DATA_DIRECTORY
from cxrd_models.bundle.manifest import FORMAT_VERSION
from tests.support.images import make_chest_film, save_dataset
from tests.support.labelled_images import make_labelled_pixels, write_labelled_images
from tests.support.weights import save_siglip, save_t5

# fp32 gives the same results on every processor, and int8 does not.
RECIPE = """
name = "random-weights"
caveat = "These models have seeded random weights."

[scorer]
family = "siglip"
source = "./random-siglip"
precision = "fp32"
gate = false

[drafter]
source = "./random-t5"
precision = "fp32"
corpus = "./corpus.jsonl"
method = { prompt = "compact", candidates = 8, prompt_tokens = 1024, max_new_tokens = 24 }
"""
FINDINGS = [
    "The heart is mildly enlarged. There is a small effusion on the left. No pneumothorax.",
    "There is dense consolidation in the right lower lobe. The heart is of normal size.",
    "The lungs are clear. No pleural effusion or pneumothorax. Normal heart size.",
]
# File name: patient age, pneumonia, effusion.
IMAGES = {
    "adult_negative.dcm": ("050Y", False, False),
    "adult_positive.dcm": ("050Y", True, True),
    "adult_with_findings.dcm": ("050Y", True, False),
    "child_negative.dcm": ("005Y", False, False),
    "child_positive.dcm": ("005Y", True, False),
}


def run_cxrd(working_directory, *arguments):
    command = [sys.executable, "-m", "cxrd", *map(str, arguments)]
    return subprocess.run(command, cwd=working_directory, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_bundle(work_directory, bundle_directory):
    """Export, then fit a probe for adults and a kNN head for children, so that both kinds of head are stored."""
    save_siglip(work_directory / "random-siglip")
    save_t5(work_directory / "random-t5")
    corpus_lines = (DATA_DIRECTORY / "corpus.jsonl").read_text().splitlines(keepends=True)
    (work_directory / "corpus.jsonl").write_text("".join(corpus_lines[:6] + corpus_lines[6::20]))
    (work_directory / "recipe.toml").write_text(RECIPE)
    adults = write_labelled_images(work_directory / "adults", range(96))
    children = write_labelled_images(work_directory / "children", range(100, 148), age=lambda seed: 5)
    run_cxrd(work_directory, "export", "recipe.toml", "--out", "exported")
    run_cxrd(work_directory, "adapt", "scorer", adults, "--method=probe", "--bundle=exported", "--out=probe")
    run_cxrd(work_directory, "adapt", "scorer", children, "--method=knn", "--bundle=probe", "--out=knn")
    shutil.copytree(work_directory / "knn", bundle_directory)


def write_inputs(fixture_directory):
    (fixture_directory / "images").mkdir()
    for seed, (file_name, (age, pneumonia, effusion)) in enumerate(IMAGES.items(), 1000):
        image = make_chest_film(
            seed, pixels=make_labelled_pixels(seed, pneumonia, effusion), PatientAge=age, PatientBirthDate=""
        )
        save_dataset(image, fixture_directory / "images" / file_name)
    table = f"accession_number,patient_id,findings\nACC001002,PHANTOM1002,{FINDINGS[0]}\n"
    (fixture_directory / "findings.csv").write_text(table)
    reports = [json.dumps({"id": index, "findings": findings}) for index, findings in enumerate(FINDINGS, 1)]
    (fixture_directory / "reports.jsonl").write_text("\n".join(reports) + "\n")


def record_results(fixture_directory, output_directory):
    run_cxrd(
        fixture_directory, "batch", "images", "--findings=findings.csv", "--bundle=bundle", "--out", output_directory
    )
    results = [json.loads(line) for line in (output_directory / "results.jsonl").read_text().splitlines()]
    for result in results:
        del result["reports"], result["logged_as"], result["file"]  # these depend on the run, not on the bundle
    drafts = run_cxrd(fixture_directory, "draft", "reports.jsonl", "--bundle=bundle")
    expected = {
        "bundle_id": json.loads((fixture_directory / "bundle" / "manifest.json").read_text())["bundle_id"],
        "batch": {result["source"]: result for result in results},
        "draft": [json.loads(line) for line in drafts.splitlines()],
    }
    (fixture_directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def main():
    fixture_directory = Path(__file__).absolute().parent / f"bundle_{FORMAT_VERSION}"
    fixture_directory.mkdir()
    with tempfile.TemporaryDirectory() as work_directory:
        write_bundle(Path(work_directory), fixture_directory / "bundle")
        write_inputs(fixture_directory)
        record_results(fixture_directory, Path(work_directory) / "results")


if __name__ == "__main__":
    main()
