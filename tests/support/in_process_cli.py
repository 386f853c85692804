"""Runs the `cxrd` command in the test's own process, which saves an interpreter start for each call."""

import gc
import io
import logging
import os
import sys
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from cxrd.cli import main


class CommandResult(NamedTuple):
    """`error` is the one-line message that `main` exits with, or "" if there is none."""

    exit_code: int
    stdout: str
    error: str


@contextmanager
def restore_process_state():
    """Undo what commands change for the whole process: the umask, the environment and logging. Freeze no objects."""
    with ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o022))
        stack.enter_context(patch.object(gc, "freeze"))
        stack.enter_context(patch.dict(os.environ))
        for logger in map(logging.getLogger, (None, "cxrd", "cxrd_export", "cxrd_models")):
            stack.enter_context(patch.object(logger, "handlers", list(logger.handlers)))
            stack.callback(logger.setLevel, logger.level)
        yield


def run_cxrd(working_directory, *arguments):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with (
        restore_process_state(),
        chdir(working_directory),
        patch.object(sys, "argv", ["cxrd", *map(str, arguments)]),
        redirect_stdout(stdout),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    output = stdout.buffer.getvalue().decode()
    code = exit_info.value.code
    if isinstance(code, str):  # Python prints the string to standard error, and exits with 1.
        return CommandResult(1, output, code)
    return CommandResult(code or 0, output, "")
