import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

LOGGING_SCRIPT = """
import logging
from cxrd.system.logs import start_logging
from cxrd.system.progress import ConsoleHandler

start_logging(logging.WARNING, ConsoleHandler())
for name in ("cxrd.pipeline", "cxrd_models.report_text", "pydicom", "pynetdicom"):
    logging.getLogger(name).warning("%s logs %s", name, "long " * 40)
"""

UNCAUGHT_ERRORS_SCRIPT = """
import sys, threading, warnings
from cxrd.system.logs import start_logging

def raise_error(*_):
    raise ValueError("Doe^Jane")

class FailingFinaliser:
    __del__ = raise_error

if sys.argv[1] == "cxrd":
    start_logging()
warnings.simplefilter("always")  # as a library may do
warnings.warn("Doe^Jane")
FailingFinaliser()
thread = threading.Thread(target=raise_error)
thread.start()
thread.join()
raise_error()
"""


def run_script(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)


def test_start_logging_prints_only_cxrd_records_without_wrapping():
    result = run_script(LOGGING_SCRIPT)
    assert result.returncode == 0
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["cxrd.pipeline", "cxrd_models.report_text"]


def test_start_logging_omits_messages_of_uncaught_errors():
    assert run_script(UNCAUGHT_ERRORS_SCRIPT, "default").stderr.count(": Doe^Jane") == 4

    result = run_script(UNCAUGHT_ERRORS_SCRIPT, "cxrd")
    assert result.returncode == 1
    assert result.stderr.count("ValueError in ") == 3
    assert "Jane" not in result.stderr
