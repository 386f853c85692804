import socket

import pytest

from cxrd.net.connection_limiter import ConnectionLimiter


@pytest.fixture
def add_connection(cleanup):
    """Return a function that registers a new, non-blocking connection as pending."""

    def add_to_limiter(limiter):
        connection, _ = map(cleanup.enter_context, socket.socketpair())
        connection.setblocking(False)
        limiter.add_pending(connection, "192.0.2.1")
        return connection

    return add_to_limiter


def is_shut_down(connection):
    try:
        return connection.recv(1) == b""
    except BlockingIOError:
        return False


def test_limiter_rejects_activation_at_limit_until_slot_is_freed(add_connection):
    limiter = ConnectionLimiter(1, 600)
    first, second = add_connection(limiter), add_connection(limiter)
    assert limiter.try_activate(first)
    assert not limiter.try_activate(second)

    limiter.add_pending(first, "192.0.2.1")
    assert limiter.try_activate(second)
    limiter.remove_connection(second)
    assert limiter.try_activate(first)
    assert not any(map(is_shut_down, (first, second)))


@pytest.mark.parametrize(("timeout_s", "is_expired"), [(0, True), (600, False), (None, False)])
def test_limiter_expires_only_pending_connections_past_timeout(add_connection, timeout_s, is_expired):
    limiter = ConnectionLimiter(1, timeout_s)
    active, pending = add_connection(limiter), add_connection(limiter)
    limiter.try_activate(active)
    limiter.close_expired()
    assert not is_shut_down(active)
    assert is_shut_down(pending) is is_expired


def test_limiter_with_evict_idle_evicts_pending_before_least_recently_active(add_connection):
    limiter = ConnectionLimiter(3, None, "HL7", evict_idle=True)
    busy, idle, silent = (add_connection(limiter) for _ in range(3))
    for connection in (busy, idle, busy):
        assert limiter.try_activate(connection)

    fourth = add_connection(limiter)
    assert [is_shut_down(connection) for connection in (busy, idle, silent)] == [False, False, True]
    assert not limiter.try_activate(silent)

    assert limiter.try_activate(fourth)
    fifth = add_connection(limiter)
    assert [is_shut_down(connection) for connection in (busy, idle, fourth, fifth)] == [False, True, False, False]

    limiter.close_all()
    assert all(map(is_shut_down, (busy, fourth, fifth)))
