"""The SQLite database that records every received object, its result and the delivery of its reports.

Each module holds the statements for one table or task. Its functions take the connection of a `Database.transaction`.
"""

from cxrd.storage.database.connection import (
    DATABASE_FILENAME,
    Database,
    MigrationPendingError,
    connect_database,
    is_in_use,
    open_database_exclusive,
)

__all__ = [
    "DATABASE_FILENAME",
    "Database",
    "MigrationPendingError",
    "connect_database",
    "is_in_use",
    "open_database_exclusive",
]
