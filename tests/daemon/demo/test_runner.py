"""The real `cxrd demo` process."""

import os
import re
import shutil
import signal
import subprocess
import sys

import httpx
import psutil
from PIL import Image

from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.processes import HANG_ATTRIBUTES, Command, has_exited, wait_until

DEMO_COMMAND = (sys.executable, "-m", "cxrd", "demo")


def run_demo(*arguments):
    return subprocess.run([*DEMO_COMMAND, *arguments], capture_output=True, text=True, check=False)


def test_demo_prints_reports_or_reason_for_each_file(tiny_bundle, tmp_path):
    valid_path = save_dataset(make_chest_film(), tmp_path / "valid.dcm")
    shutil.copy(valid_path, tmp_path / "copy.dcm")
    save_dataset(make_chest_film(1, ViewPosition="LL"), tmp_path / "lateral.dcm")
    (tmp_path / "truncated.dcm").write_bytes(valid_path.read_bytes()[:-2000])
    (tmp_path / "notes.txt").write_text("not a film")
    Image.fromarray(make_chest_pixels()).save(tmp_path / "film.png")
    make_chest_film(2).save_as(tmp_path / "no-preamble", implicit_vr=False, little_endian=True)
    expected_text_by_name = {
        "valid.dcm": "both reports",
        "copy.dcm": "has already received this film",
        "lateral.dcm": "No report: skipped: not a frontal view",
        "truncated.dcm": "No report: not sent",
        "notes.txt": "No report: not sent",
        "film.png": "use `cxrd batch`",
        "no-preamble": "both reports",
    }

    result = run_demo("--bundle", tiny_bundle, *(tmp_path / name for name in expected_text_by_name))

    assert result.returncode == 0, result.stderr
    _, *sections = re.split(r"\n\S+ \(\d+\.\d MB\)\n", result.stdout)
    for section, expected_text in zip(sections, expected_text_by_name.values(), strict=True):
        assert expected_text in section


def test_demo_shows_error_of_daemon_that_fails_to_start(tiny_bundle, tmp_path):
    incomplete_bundle = tmp_path / "bundle"
    incomplete_bundle.mkdir()
    shutil.copy(tiny_bundle / "manifest.json", incomplete_bundle)

    result = run_demo("--bundle", incomplete_bundle, save_dataset(make_chest_film(), tmp_path / "film.dcm"))

    assert result.returncode == 1
    daemon_line, demo_line = result.stderr.splitlines()
    assert str(incomplete_bundle) in daemon_line
    assert "the daemon did not start" in demo_line


def test_daemon_exits_when_demo_is_stopped(tiny_bundle, tmp_path):
    film_path = save_dataset(make_chest_film(**HANG_ATTRIBUTES), tmp_path / "film.dcm")
    command = Command(tmp_path, "demo", "--bundle", tiny_bundle, film_path)
    (daemon,) = wait_until(psutil.Process(command.process.pid).children)
    wait_until(daemon.children)
    assert command.stop() == 1
    assert has_exited(daemon)


def test_demo_reports_sample_with_cached_starter_opens_console_and_cleans_up_on_sigint(starter_bundle, tmp_path):
    from cxrd_export.recipe import compute_recipe_fingerprint

    (tmp_path / "cxrd").mkdir()
    (tmp_path / "cxrd" / f"starter-{compute_recipe_fingerprint('starter')[:12]}").symlink_to(starter_bundle)
    with subprocess.Popen(
        [*DEMO_COMMAND, "--open"],
        env=os.environ | {"BROWSER": "echo browsing %s", "TMPDIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as demo:
        try:
            output = ""
            while not (line := next(demo.stdout)).startswith("The console is at"):
                output += line
            url = line.split()[-1]
            credentials = ("demo", next(demo.stdout).split()[-1])
            assert next(line for line in demo.stdout if "browsing" in line) == f"browsing {url}\n"
            assert httpx.get(url, trust_env=False).status_code == 401
            worklist_page = httpx.get(url, auth=credentials, trust_env=False).text
            study_page = httpx.get(f"{url}console/studies/2", auth=credentials, trust_env=False).text
            descendants = psutil.Process(demo.pid).children(recursive=True)
        finally:
            os.killpg(demo.pid, signal.SIGINT)  # a terminal signals the whole process group
        assert demo.wait() == 0
        assert demo.stderr.read() == ""
    assert "RG1_UNCR.dcm" in output
    assert re.findall("The PACS received a (.*), UNVERIFIED", output) == ["Comprehensive SR", "Basic Text SR"]
    assert len(re.findall(r"Impression: Possible pneumonia in the right ", output)) == 2
    assert re.search(r"both reports after \d+\.\d\d s", output)
    assert worklist_page.count('id="study-') == 3
    assert "Sample, Leg" in worklist_page
    assert "which names no author" in study_page  # the source of the draft
    assert all(map(has_exited, descendants))
    assert list(tmp_path.glob("cxrd-*")) == []
