import subprocess
import sys

import pytest

# The kernel may deliver a signal to any thread, for example when Ctrl-C and a parent's SIGTERM arrive together.
SIGNAL_IN_OTHER_THREAD_SCRIPT = """
import signal, threading
from cxrd.system.loop import WakeupEvent, register_stop_handlers, run_loop

wakeup = WakeupEvent()
register_stop_handlers(wakeup.stop)
threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
run_loop("idle", lambda: None, wakeup)
"""


@pytest.mark.slow
def test_idle_loop_stops_when_another_thread_receives_signal():
    result = subprocess.run([sys.executable, "-c", SIGNAL_IN_OTHER_THREAD_SCRIPT], timeout=30, check=False)
    assert result.returncode == 0
