"""Persistent state: the spool of received files, the database, its read models, and retention."""
