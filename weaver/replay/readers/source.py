"""A file's lines, whether it is gzipped or not, and what there is to say about them."""

import gzip
import io
import json
import sqlite3
import sys
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from weaver.errors import WeaverError
from weaver.support.encoding import declared_encoding

MAX_LINE = 16 << 20
"""Characters in a line, a table's row or one element of a JSON array."""

LOOKAHEAD = 4 << 20
"""Characters that are held to tell a file's form, beside the line that passes this."""

Line = tuple[int, str]


class Notes:
    """What was assumed or passed over. Each kind is told once, so any number of them fits."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, kind: str, text: str) -> None:
        self._first.setdefault(kind, text)
        self._counts[kind] += 1

    def once(self, kind: str, text: str) -> None:
        """Add what holds for the whole file, so that a count would say nothing."""
        if kind not in self._first:
            self.add(kind, text)

    def __iter__(self) -> Iterator[str]:
        for kind, text in self._first.items():
            more = self._counts[kind] - 1
            yield f"{text} (and {more:,} more like it)." if more else f"{text}."


class Source:
    def __init__(self, path: Path, notes: Notes) -> None:
        self._path = None if str(path) == "-" else path
        self.name = str(self._path or "standard input")
        self.notes = notes

    def place(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def lines(self) -> Generator[Line, None, None]:
        """Yield each line with its number. One past the limit comes in several pieces."""
        try:
            with self._path.open("rb") if self._path else nullcontext(sys.stdin.buffer) as raw:
                data: Any = raw  # buffered, so its start can be seen without being used up
                if data.peek(2).startswith(b"\x1f\x8b"):
                    data = io.BufferedReader(_Unzipped(self, data))
                if data.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
                    raise WeaverError(
                        f"{self.name} is a workbook, an archive or Parquet: save it as CSV or JSON"
                    )
                text = io.TextIOWrapper(data, declared_encoding(data.peek(4)), "surrogateescape")
                number = 1
                while piece := text.readline(MAX_LINE + 1):
                    yield number, piece
                    number += piece[-1] == "\n"
        except (gzip.BadGzipFile, zlib.error) as error:
            raise WeaverError(f"{self.name} is a damaged gzip file: {error}") from None
        except OSError as error:
            raise WeaverError(f"cannot read {self.name}: {error.strerror}") from None
        except UnicodeError:
            raise WeaverError(f"{self.name} is not UTF-8 text: save it as UTF-8") from None

    def checked(self, number: int, text: str) -> str:
        if len(text) > MAX_LINE:
            raise self.too_long(number)
        if not is_utf8(text):
            cause = ", for it has a NUL character" * ("\0" in text)
            raise WeaverError(
                f"{self.place(number)}: not UTF-8 text{cause}; save the file as UTF-8"
            )
        return text

    def too_long(self, number: int) -> WeaverError:
        return WeaverError(
            f"{self.place(number)}: longer than the limit of {MAX_LINE:,} characters"
        )

    def torn(self, number: int) -> None:
        self.notes.add("torn", f"{self.place(number)} is cut short, and was left out")


class _Unzipped(io.RawIOBase):
    """Gives all that a gzip file holds, even if its writer never closed it."""

    def __init__(self, source: Source, data: Any) -> None:
        self._source = source
        self._file = gzip.GzipFile(fileobj=data)
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self._ended else self._file.readinto1(buffer)
        except EOFError:
            self._source.notes.add("gzip", f"{self._source.name} is a gzip file that ends early")
            self._ended = True
            return 0


def is_utf8(text: str) -> bool:
    try:
        return "\0" not in text and (text.isascii() or bool(text.encode()))
    except UnicodeError:
        return False


def cleaned(line: str) -> str:
    """Strip a line, also of the marks that files keep when they are joined or pasted."""
    text = line.strip().lstrip("\ufeff").rstrip("\x1a")
    return "" if text == "```" else text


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
