"""From a folder of text and Markdown to passages."""

import os
import stat
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from weaver.errors import WeaverError, require
from weaver.inputs.tokens import estimate
from weaver.support.encoding import EncodingError, read_text
from weaver.support.faults import logger

_MARKDOWN = (".md", ".markdown", ".mdx")
SUFFIXES = (*_MARKDOWN, ".txt", ".text", ".rst")
MAX_FILE_BYTES = 32 << 20
MAX_FILES = 100_000

# Characters in a passage: about 150 tokens, which the embedding model reads whole.
_PASSAGE, _DENSE_PASSAGE = 700, 250


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    source: str
    line: int


def split(text: str, source: str) -> list[Passage]:
    """Cut at headings, paragraphs and sentences, the largest that fit."""
    splitters = require("semantic_text_splitter", "rag")
    kind = (
        splitters.MarkdownSplitter if source.lower().endswith(_MARKDOWN) else splitters.TextSplitter
    )
    text = unicodedata.normalize("NFC", text)
    size = _DENSE_PASSAGE if estimate(text) > len(text) / 2 else _PASSAGE
    pieces = kind(size).chunk_indices(text)
    passages = []
    line = 1
    counted = 0
    start = None
    for number, (offset, piece) in enumerate(pieces, 1):
        start = offset if start is None else start
        end = offset + len(piece)
        if end - start >= size // 8 or number == len(pieces):  # a heading joins what follows it
            line += text.count("\n", counted, start)
            passages.append(Passage(text[start:end], source, line))
            counted = start
            start = None
    return passages


class Folder:
    """Reads a folder again and again, and splits only the files that have changed."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if not path.is_dir():
            raise WeaverError(f"{path} is not a folder")
        self.path = path
        self._encoding = encoding
        self._files: dict[Path, tuple[tuple[int, ...], list[Passage]]] = {}

    def passages(self) -> list[Passage]:
        files = {}
        for path, status in self._walk():
            # The change time also moves when a tool puts the old modification time back.
            stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            known = self._files.get(path)
            files[path] = known if known and known[0] == stamp else (stamp, self._read(path))
        self._files = files
        passages = [passage for _, each in files.values() for passage in each]
        if not passages:
            raise WeaverError(f"{self.path} has no text in files that end in {', '.join(SUFFIXES)}")
        return passages

    def _read(self, path: Path) -> list[Passage]:
        try:
            text = read_text(path, MAX_FILE_BYTES, self._encoding)
        except EncodingError as error:
            raise WeaverError(f"{error}, or name its encoding, as in --encoding cp949") from None
        return split(text, path.relative_to(self.path).as_posix())

    def _walk(self) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in self._paths():
            try:
                status = path.stat()
            except OSError as error:  # a broken link, or an editor's file that has just gone
                _skip(error)
                continue
            if stat.S_ISREG(status.st_mode):
                found.append((path, status))
            if len(found) > MAX_FILES:
                raise WeaverError(f"{self.path} has more than the limit of {MAX_FILES:,} files")
        return found

    def _paths(self) -> Iterator[Path]:
        for parent, folders, names in os.walk(self.path, onerror=_skip):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(names):
                if name.lower().endswith(SUFFIXES) and not name.startswith((".", "~$")):
                    yield Path(parent, name)


def _skip(error: OSError) -> None:
    logger.warning("weaver skipped %r: %s", error.filename, error.strerror)
