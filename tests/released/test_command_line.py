"""The released commands, options, exit codes, `batch` and `draft` outputs, and benchmark names."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from pydicom import dcmread

from cxrd.cli import app, main
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset

REPOSITORY_ROOT = Path(__file__).parents[2]
REQUIRED = "required"
STUDY_FILTER = {"--config": REQUIRED, "[ACCESSION]": None, "--patient": None, "--study": None}
# Each command's arguments (by metavar, in order) and options, with their defaults.
COMMANDS = {
    "": {"--version": False},
    "adapt": {},
    "adapt drafter": {
        "REPORTS": REQUIRED,
        "--bundle": REQUIRED,
        "--out": REQUIRED,
        "--method": "corpus",
        "--epochs": None,
    },
    "adapt scorer": {
        "FILMS.csv": REQUIRED,
        "--bundle": REQUIRED,
        "--out": REQUIRED,
        "--method": "auto",
        "--sensitivity": None,
        "--specificity": None,
        "--population": None,
        "--views": None,
        "--report-prompts": None,
        "--epochs": None,
        "--other-disease-label": None,
        "--network": None,
    },
    "audit": {"--config": REQUIRED, "--since": None},
    "backup": {"--config": REQUIRED, "--out": REQUIRED},
    "batch": {
        "PATH...": REQUIRED,
        "--bundle": REQUIRED,
        "--out": REQUIRED,
        "--findings": None,
        "--watch": False,
        "--film-timeout": 120,
        "--ray": None,
        "--ray-cpus": None,
    },
    "cases": {"--config": REQUIRED, "--out": REQUIRED, "--since": None, "--labelled": False},
    "demo": {"[FILM]...": None, "--bundle": None, "--open": False},
    "dismiss": STUDY_FILTER
    | {"--destination": None, "--failed": False, "--withheld": False, "--held": False, "--alerts": False},
    "doctor": {"--config": REQUIRED, "--json": False, "--user": None},
    "draft": {"REPORTS": REQUIRED, "--bundle": REQUIRED},
    "evaluate": {},
    "evaluate drafter": {"REPORTS": REQUIRED, "--bundle": REQUIRED, "--out": REQUIRED, "--sample": 100},
    "evaluate scorer": {
        "FILMS.csv": REQUIRED,
        "--bundle": REQUIRED,
        "--out": REQUIRED,
        "--by": None,
        "--baseline": None,
        "--view-films": 40,
        "--train": None,
        "--epochs": None,
        "--network": None,
    },
    "export": {"RECIPE": REQUIRED, "--out": REQUIRED, "--device": "cpu", "--views": None},
    "init": {
        "--config": Path("cxrd.toml"),
        "--bundle": None,
        "--state-dir": None,
        "--sender": None,
        "--pacs": None,
        "--shadow": False,
        "--hl7-sender": None,
        "--no-http": False,
    },
    "retrieve": {
        "--config": REQUIRED,
        "--archive": REQUIRED,
        "--out": REQUIRED,
        "--since": None,
        "--until": None,
        "--accessions": None,
        "--rate": None,
    },
    "retry": STUDY_FILTER | {"--destination": None},
    "serve": {"--config": REQUIRED},
    "status": STUDY_FILTER | {"--troubled": False, "--limit": 10, "--json": False},
    "user": {"NAME": REQUIRED, "--may": None},
    "withdraw": STUDY_FILTER | {"--reason": REQUIRED},
}
SECONDARY_FINDINGS = {
    "Atelectasis": "atelectasis",
    "Cardiomegaly": "cardiomegaly",
    "Consolidation": "consolidation",
    "Edema": "edema",
    "Enlarged Cardiomediastinum": "enlarged_cardiomediastinum",
    "Fracture": "fracture",
    "Lung Lesion": "lung_lesion",
    "Lung Opacity": "lung_opacity",
    "Pleural Effusion": "pleural_effusion",
    "Pleural Other": "pleural_other",
    "Pneumothorax": "pneumothorax",
    "Support Devices": "support_devices",
}


def walk_commands(command=None, name=""):
    command = command or typer.main.get_command(app)
    yield name, command
    for child_name, child in getattr(command, "commands", {}).items():
        yield from walk_commands(child, f"{name} {child_name}".strip())


def get_parameter_name(parameter):
    return "/".join(parameter.opts) if parameter.param_type_name == "option" else parameter.metavar


def run_module(directory, module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_commands_have_released_parameters_and_defaults():
    actual = {
        name: {
            get_parameter_name(parameter): REQUIRED if parameter.required else parameter.default
            for parameter in command.params
        }
        for name, command in walk_commands()
    }
    assert actual == COMMANDS


def test_config_option_defaults_to_environment_variable():
    actual = {
        (name, get_parameter_name(parameter), parameter.envvar)
        for name, command in walk_commands()
        for parameter in command.params
        if parameter.envvar
    }
    command_names = (
        "backup",
        "retrieve",
        "serve",
        "doctor",
        "status",
        "retry",
        "dismiss",
        "withdraw",
        "audit",
        "cases",
    )
    assert actual == {(name, "--config", "CXRD_CONFIG") for name in command_names}


@pytest.mark.parametrize(
    ("command_name", "option", "choices"),
    [
        ("export", "--device", "cpu|cuda|tensorrt"),
        ("export", "--views", "single|all|filtered|adaptive"),
        ("adapt drafter", "--method", "corpus|lora"),
        ("adapt scorer", "--method", "auto|prompts|threshold|probe|knn|lora|finetune"),
        ("adapt scorer", "--population", "adult|child"),
        ("adapt scorer", "--views", "single|all|filtered|adaptive"),
    ],
)
def test_options_have_released_choices(monkeypatch, capsys, command_name, option, choices):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    monkeypatch.setattr(sys, "argv", ["cxrd", *command_name.split(), "--help"])
    with pytest.raises(SystemExit):
        main()
    assert any(f" {option} " in line and choices in line for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(("arguments", "exit_code"), [("--version", 0), ("--help", 0), ("absent", 2), ("batch", 2)])
def test_exit_code_for_usage(monkeypatch, arguments, exit_code):
    monkeypatch.setattr(sys, "argv", ["cxrd", *arguments.split()])
    with pytest.raises(SystemExit) as raised:
        main()
    assert raised.value.code == exit_code


def test_error_exits_with_prefixed_message(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["cxrd", "status", "--config", str(tmp_path / "absent.toml")])
    with pytest.raises(SystemExit) as raised:
        main()
    assert raised.value.code.startswith("cxrd: ")  # Python prints a string code and exits with 1


@pytest.fixture(scope="module")
def batch_output(tiny_bundle, tmp_path_factory):
    """The output directory for a film with table findings, a film without, an SR and a truncated file."""
    directory = tmp_path_factory.mktemp("batch")
    save_dataset(make_chest_film(1), directory / "in/1")
    film_bytes = save_dataset(make_chest_film(2), directory / "in/2").read_bytes()
    save_dataset(make_text_sr("The lungs are clear.", make_chest_film(3)), directory / "in/3")
    (directory / "in/4").write_bytes(film_bytes[:60000])
    (directory / "table.csv").write_text(
        "accession_number,patient_id,findings\nACC000001,PHANTOM0001,Large left pneumothorax.\n"
    )
    run_module(directory, "cxrd", "batch", "in", "--findings", "table.csv", "--bundle", tiny_bundle, "--out", "out")
    return directory / "out"


def test_batch_output_directory_layout(batch_output):
    names = {path.name for path in batch_output.iterdir()}
    assert names == {"results.jsonl", "results.csv", "table-rows.jsonl", "reports", "ledger"}
    assert (batch_output / "ledger/ledger.sqlite").is_file()
    report_paths = list((batch_output / "reports").iterdir())
    assert len(report_paths) == 4
    assert all(path.name == f"{dcmread(path).SOPInstanceUID}.dcm" for path in report_paths)


def test_results_jsonl_keys_and_values(batch_output):
    results = {result["source"]: result for result in read_json_lines(batch_output / "results.jsonl")}
    for result in results.values():
        assert " ".join(result) == (
            "source status reason sop_instance_uid study_instance_uid pneumonia population observations impression "
            "from_findings sentences guard_changed disagreements notes reports logged_as "
            "accession_number patient_id study_date view file report_status report"
        )
    assert [results[f"in/{name}"]["status"] for name in "1234"] == ["scored", "scored", "skipped", "failed"]
    assert [results[f"in/{name}"]["logged_as"] for name in "123"] == ["film 1", "film 2", "dictation 2"]
    scored = results["in/1"]
    assert list(scored["pneumonia"]) == ["score", "present", "threshold", "regions"]
    assert list(scored["observations"]) == list(SECONDARY_FINDINGS)
    assert scored["population"] == "adult"
    assert list(scored["sentences"][0]) == ["text", "source", "evidence"]
    assert all(name.startswith("reports/") for name in scored["reports"])
    assert [results["in/3"][key] for key in ("pneumonia", "population", "observations", "impression")] == [None] * 4


def test_results_csv_columns_and_values(batch_output):
    with (batch_output / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["source"]: row for row in csv.DictReader(file)}
    finding_columns = " ".join(f"{column} {column}_score" for column in SECONDARY_FINDINGS.values())
    assert " ".join(rows["in/1"]) == (
        "source status reason pneumonia pneumonia_score population impression drafted_from disagreements notes "
        f"{finding_columns} sop_instance_uid study_instance_uid reports logged_as "
        "accession_number patient_id study_date view file report_status report"
    )
    assert [rows[f"in/{name}"]["drafted_from"] for name in "123"] == ["findings", "film", ""]
    assert rows["in/1"]["pneumonia"] in ("positive", "negative")
    assert rows["in/3"]["pneumonia"] == "not assessed"


def test_table_rows_jsonl_keys(batch_output):
    (row,) = read_json_lines(batch_output / "table-rows.jsonl")
    assert list(row) == ["line", "used", "reason", "logged_as"]
    assert (row["line"], row["used"], row["logged_as"]) == (2, True, "dictation 1")


def test_draft_output_keys(tiny_bundle, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"findings": "There is a left effusion."}\n{"findings": ""}\n')
    output = run_module(tmp_path, "cxrd", "draft", "in.jsonl", "--bundle", tiny_bundle)
    drafted, declined = map(json.loads, output.splitlines())
    assert list(drafted) == ["id", "impression", "sentences", "guard_changed", "examples", "notes", "reason"]
    assert list(drafted["sentences"][0]) == ["text", "source", "evidence"]
    assert list(declined) == ["id", "impression", "reason"]


def test_benchmark_options_and_part_names(monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    help_text = run_module(REPOSITORY_ROOT, "benchmarks", "--help")
    assert "[--device {cpu,cuda,tensorrt}] [--work DIR] [--random-xl] [PART ...]" in help_text
    assert (
        "CPU parts: encoder-starter, encoder-medimageinsight, generator-small, generator-base, draft, study-starter, "
        "study-medimageinsight, batch, receiving, decoding, commands."
    ) in help_text
    assert "GPU parts: encoder-medimageinsight, views, generator-xl, study-xl." in help_text
    assert (
        "accuracy, faults, operations, console, web, hl7, backfill, "
        "export-starter, export-medimageinsight, export-large"
    ) in help_text
