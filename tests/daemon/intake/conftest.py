import logging

import pytest

from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.system.loop import WakeupEvent
from tests.support.storage_scp import run_storage_scp


@pytest.fixture
def completion_tracker(clock):
    return StudyCompletionTracker(5, WakeupEvent(), clock)


@pytest.fixture
def start_scp(database, completion_tracker, cleanup, caplog):
    """Return a function that starts a StorageScp and returns its port. All calls in one test share the database."""
    caplog.set_level(logging.INFO, "cxrd")
    cleanup.enter_context(caplog.filtering(logging.Filter("cxrd")))  # the daemon also discards other records
    return lambda **settings: cleanup.enter_context(run_storage_scp(database, completion_tracker, **settings))
