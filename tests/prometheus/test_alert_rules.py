"""The alert rules in prometheus/."""

import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.dictations import make_text_sr
from tests.support.in_process_service import make_scored_film
from tests.support.requirements import require_program
from tests.support.web import serve_http

RULES_PATH = Path(__file__).parents[2] / "prometheus/cxrd.rules.yml"
UNIT_TESTS_PATH = Path(__file__).with_name("cxrd.rules.test.yml")


def run_promtool(*arguments, **options):
    command = [require_program("promtool"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def metrics_text(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("metrics")) as web:
        film = make_scored_film()
        web.service.receive_objects(film, make_text_sr("The lungs are clear.", film, final=True))
        return web.client.get("/metrics").raise_for_status().text


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("check", "rules", RULES_PATH), ("test", "rules", UNIT_TESTS_PATH)])
def test_promtool_accepts_rules(arguments):
    run_promtool(*arguments)


@pytest.mark.slow
def test_promtool_accepts_metrics(metrics_text):
    run_promtool("check", "metrics", input=metrics_text)


def test_every_alert_has_unit_test():
    alert_names = set(re.findall(r"alert: (\w+)", RULES_PATH.read_text()))
    assert alert_names == set(re.findall(r"Cxrd\w+", UNIT_TESTS_PATH.read_text()))


@pytest.mark.slow
def test_daemon_exports_every_metric_and_label_value_that_rules_name(metrics_text):
    samples = [sample for family in text_string_to_metric_families(metrics_text) for sample in family.samples]
    selectors = re.findall(r"\b(cxrd_\w+)(?:\{(\w+)[=!~]+\"([^\"]*)\"\})?", RULES_PATH.read_text())

    assert len(selectors) > 10
    for name, label, values in selectors:
        exported_values = {sample.labels.get(label, "") for sample in samples if sample.name == name}
        assert set(values.split("|")) <= exported_values, name
