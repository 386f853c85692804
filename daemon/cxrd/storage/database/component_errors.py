"""The current error of each component of the running daemon, for `cxrd status`."""

import time
from sqlite3 import Connection

STARTUP_COMPONENT = "start"  # has an entry while the bundle loads
ANALYSIS_COMPONENT = "analysis"


def record_error(db: Connection, component: str, message: str | None) -> None:
    """Set the component's error, or clear it if `message` is None. An unchanged message causes no write."""
    if message is None:
        db.execute("DELETE FROM component_errors WHERE component = ?", (component,))
    else:
        db.execute(
            """INSERT INTO component_errors (component, message, started_at) VALUES (?, ?, ?)
               ON CONFLICT (component) DO UPDATE SET message = excluded.message WHERE message != excluded.message""",
            (component, message, time.time()),
        )


def clear_errors(db: Connection) -> None:
    db.execute("DELETE FROM component_errors")


def get_errors(db: Connection) -> dict[str, tuple[str, float]]:
    """Map each failing component to its error message and the time at which it began to fail."""
    rows = db.execute("SELECT * FROM component_errors ORDER BY started_at")
    return {row["component"]: (row["message"], row["started_at"]) for row in rows}
