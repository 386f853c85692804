"""The logic of `cxrd status`, `retry`, `dismiss` and `cases`. It needs only the database, not a running daemon."""
