"""Sockets, TLS, connection limits and the pynetdicom patches."""
