"""SystemdNotifier, with a fake clock and a fake notify socket."""

import os
from contextlib import closing
from itertools import pairwise

import pytest

from cxrd.system.systemd import SystemdNotifier
from tests.support.systemd import WATCHDOG_S, FakeSystemd


@pytest.fixture
def systemd(cleanup):
    return cleanup.enter_context(closing(FakeSystemd()))


def test_notifier_pings_within_half_watchdog_timeout_for_any_loop_delay(systemd, clock):
    notifier = SystemdNotifier(systemd.environment, clock)
    ping_times = [clock.now]
    notifier.notify_ready("ready")
    interval_s = WATCHDOG_S / 4
    for delay_s in [None, 60, 0.98 * interval_s, None, 0, 0.01, 0.01, 0.9 * interval_s, 600] * 3:
        clock.now += notifier.clamp_timeout(delay_s)
        notifier.record_listener_iteration()
        notifier.report_progress()
        ping_times += [clock.now for message in systemd.drain_messages() if "WATCHDOG" in message]
    gaps_s = [later - earlier for earlier, later in pairwise(ping_times)]
    assert interval_s <= round(min(gaps_s), 6) <= max(gaps_s) <= WATCHDOG_S / 2


@pytest.mark.parametrize("variables", [{"WATCHDOG_USEC": ""}, {"WATCHDOG_USEC": "-1"}, {"WATCHDOG_PID": "0"}])
def test_notifier_extends_start_and_reports_ready_but_never_pings_without_watchdog(systemd, clock, variables):
    notifier = SystemdNotifier(systemd.environment | variables, clock)
    notifier.report_progress()
    notifier.notify_ready("two\nREADY=lines")
    clock.now += 600
    notifier.record_listener_iteration()
    notifier.report_progress()
    expected = [{"EXTEND_TIMEOUT_USEC": "60000000"}, {"READY": "1", "STATUS": "two READY=lines"}]
    assert systemd.drain_messages() == expected


def test_notifier_resends_fields_after_socket_was_absent_or_full(tmp_path, monkeypatch, cleanup, clock):
    monkeypatch.chdir(tmp_path)
    address = f"/proc/{os.getpid()}/cwd/notify"  # a socket path is limited to 107 bytes
    notifier = SystemdNotifier({"NOTIFY_SOCKET": address}, clock)
    notifier.notify_ready("first")
    systemd = cleanup.enter_context(closing(FakeSystemd(address)))
    for index in range(2000):
        notifier.set_status(f"status {index}")
    assert systemd.drain_messages()[0] == {"READY": "1", "STATUS": "status 0"}

    notifier.report_progress()
    assert systemd.drain_messages() == [{"STATUS": "status 1999"}]


def test_notifier_leaves_timeout_unlimited_without_notify_socket():
    assert SystemdNotifier({"WATCHDOG_USEC": "1000"}).clamp_timeout(None) is None
