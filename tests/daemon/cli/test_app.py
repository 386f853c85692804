"""Global options, option validation and error output."""

import subprocess
import sys
from importlib.metadata import version
from unittest.mock import MagicMock

import pytest

from tests.support.in_process_cli import run_cxrd


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_version_option_prints_version(tmp_path):
    assert run_cxrd(tmp_path, "--version").stdout == f"cxrd {version('cxrd')}\n"


@pytest.mark.slow
def test_help_imports_no_heavy_library():
    result = run_python("-X", "importtime", "-m", "cxrd", "--help")
    assert "serve" in result.stdout
    assert "typer" in result.stderr
    assert [name for name in ("numpy", "pydicom", "pydantic") if name in result.stderr] == []


@pytest.mark.parametrize("command", ["demo", "batch in --bundle b --out out", "draft reports --bundle b"])
def test_command_is_rejected_outside_linux(tmp_path, monkeypatch, command):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "only Linux is supported" in run_cxrd(tmp_path, *command.split()).error


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("drafter --epochs 5", "--epochs has no effect with --method corpus"),
        ("scorer --epochs 2 --method probe", "--epochs has no effect with --method probe"),
        ("scorer --method lora --network resnet18", "--network has no effect with --method lora"),
        ("scorer --other-disease-label 0", "--other-disease-label has no effect with --method auto"),
    ],
)
def test_lora_option_is_rejected_with_other_method(tmp_path, command, expected_message):
    result = run_cxrd(tmp_path, "adapt", *command.split(), "table.csv", "--bundle", "b", "--out", "new")
    assert result.exit_code == 1
    assert expected_message in result.error


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [("", (4, 0)), ("--epochs 2 --other-disease-label 0.7", (2, 0.7))])
def test_lora_receives_options_or_defaults(tmp_path, monkeypatch, options, expected):
    train_scorer = MagicMock()
    monkeypatch.setattr("cxrd.cli.export_commands.train_scorer", train_scorer)
    monkeypatch.setattr("cxrd_models.datasets.labels.read_labelled_images", MagicMock())
    monkeypatch.setattr("cxrd_models.bundle.reader.Bundle.__init__", lambda self, path: None)

    result = run_cxrd(tmp_path, *f"adapt scorer table.csv --method lora --bundle b --out new {options}".split())

    assert result.exit_code == 0
    train_scorer.assert_called_once()
    training = train_scorer.call_args.args[-1].training
    assert (training.epochs, training.other_disease_label) == expected


def test_ray_cpus_is_rejected_without_ray(tmp_path):
    result = run_cxrd(tmp_path, "batch", "in", "--bundle", "b", "--out", "out", "--ray-cpus", 4)
    assert result.exit_code == 1
    assert "--ray-cpus has no effect without --ray" in result.error


def test_demo_reports_missing_file_before_building_bundle(tmp_path):
    result = run_cxrd(tmp_path, "demo", tmp_path / "absent.dcm")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "absent.dcm is not a file" in result.error


@pytest.mark.slow
def test_error_is_one_line_with_exit_status_1(tmp_path):
    result = run_python("-m", "cxrd", "serve", "--config", str(tmp_path / "absent.toml"))
    assert result.returncode == 1
    assert result.stderr == f"cxrd: cannot read the configuration {tmp_path}/absent.toml: No such file or directory\n"
