"""Delivery of stored reports: a dispatcher for each destination, and a transport for each kind of destination."""

from cxrd.delivery.dispatcher import OutboxDispatcher

__all__ = ["OutboxDispatcher"]
