"""A temporary database, for rows that must be grouped or sorted however many there are."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from weaver.errors import WeaverError


@contextmanager
def spool(schema: str) -> Iterator[sqlite3.Connection]:
    """It stays in memory while it is small, and SQLite deletes its file."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(f"PRAGMA journal_mode = OFF; {schema}")
            yield database
    except sqlite3.Error as error:
        raise WeaverError(f"cannot sort the trace in the temporary folder: {error}") from None


def stored(database: sqlite3.Connection, column: str, table: str, rowid: int) -> Any:
    """Return a value that was stored as JSON."""
    found = database.execute(f"SELECT {column} FROM {table} WHERE rowid = ?", [rowid])
    return json.loads(found.fetchone()[0])
