"""Dense retrieval: sentence-transformers for the vectors, SQLite to keep them, FAISS to search."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from weaver.errors import WeaverError, first_line, require
from weaver.rag.passages import Passage

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"weav")

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS vectors (
    embedder TEXT NOT NULL,
    passage BLOB NOT NULL,
    vector BLOB NOT NULL, -- little-endian float32, of unit length
    PRIMARY KEY (embedder, passage)
);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH = 64
_SAMPLE = 5000

_Track = Callable[[Sequence[Any]], Iterable[Any]]


def default_path(corpus: str) -> Path:
    """Keep an index out of the folder that it is for, which may be shared or read-only."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = hashlib.sha256(os.fsencode(corpus)).hexdigest()[:16]
    return home / "weaver" / "indexes" / f"{name}.sqlite"


class VectorStore:
    """Each write is a transaction, so a crash or a second process cannot tear the file."""

    def __init__(self, path: Path, embedder: str) -> None:
        self._path = path
        self._embedder = embedder
        with self._open() as db:
            (application,) = db.execute("PRAGMA application_id").fetchone()
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.executescript(_SCHEMA)
            elif application != _APPLICATION:
                raise WeaverError(f"{path} is not a weaver index; name another with --index")
            elif version != FORMAT_VERSION:
                raise WeaverError(
                    f"{path} has format version {version}; this release reads {FORMAT_VERSION}"
                )

    def load(self) -> dict[bytes, bytes]:
        with self._open() as db:
            query = "SELECT passage, vector FROM vectors WHERE embedder = ?"
            return dict(db.execute(query, [self._embedder]))

    def add(self, vectors: Mapping[bytes, bytes]) -> None:
        with self._open() as db:
            rows = [(self._embedder, key, vector) for key, vector in vectors.items()]
            db.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)

    def remove(self, keys: Iterable[bytes]) -> None:
        with self._open() as db:
            rows = [(self._embedder, key) for key in keys]
            db.executemany("DELETE FROM vectors WHERE embedder = ? AND passage = ?", rows)

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as db, db:
                yield db
        except (OSError, sqlite3.Error) as error:
            raise WeaverError(
                f"cannot use the index {self._path} ({error}); name another with --index"
            ) from error


class Index:
    """Exact search by cosine. A passage is embedded once, for as long as its text stays."""

    def __init__(self, path: Path, embedder: str = DEFAULT_EMBEDDER) -> None:
        self._store = VectorStore(path, embedder)
        models = require("sentence_transformers", "rag")
        self._faiss = require("faiss", "rag")
        try:
            self._model = models.SentenceTransformer(embedder)
        except (OSError, ValueError) as error:
            raise WeaverError(
                f"cannot load the embedder {embedder}: {first_line(error)}"
            ) from error
        self._passages: list[Passage] = []
        self._index: Any = None

    def sync(self, passages: list[Passage], track: _Track = iter) -> list[str]:
        """Make the index hold just `passages`. Return the texts that it held and no longer does.

        `track` wraps the batches to embed, if there are any, as a progress bar does.
        """
        if passages == self._passages:
            return []
        keys = [hashlib.sha256(passage.text.encode()).digest() for passage in passages]
        texts = {key: passage.text for key, passage in zip(keys, passages, strict=True)}
        vectors = self._store.load()
        # Texts of like length go together, which wastes least on padding.
        missing = sorted(texts.keys() - vectors.keys(), key=lambda key: (len(texts[key]), key))
        batches = [missing[start : start + _BATCH] for start in range(0, len(missing), _BATCH)]
        for batch in track(batches) if batches else ():
            rows = self._embed(self._model.encode_document, [texts[key] for key in batch])
            fresh = {key: row.tobytes() for key, row in zip(batch, rows, strict=True)}
            self._store.add(fresh)  # now, so that an interrupted run loses one batch
            vectors |= fresh
        if stale := vectors.keys() - texts.keys():
            self._store.remove(stale)

        matrix = np.stack([np.frombuffer(vectors[key], "<f4") for key in keys])
        self._index = self._faiss.IndexFlatIP(matrix.shape[1])
        self._index.add(matrix)
        gone = {passage.text for passage in self._passages} - set(texts.values())
        self._passages = passages
        return sorted(gone)

    def search(self, question: str, k: int) -> list[Passage]:
        """Return up to `k` passages, best first."""
        return self._nearest(self._embed(self._model.encode_query, [question]), k)[0]

    def neighbours(self, k: int) -> list[list[Passage]]:
        """Return what a question about each passage might retrieve; in a large corpus, a sample."""
        size = len(self._passages)
        return self._nearest(self._index.reconstruct_n(0, size)[:: size // _SAMPLE + 1].copy(), k)

    def _nearest(self, vectors: Any, k: int) -> list[list[Passage]]:
        _, hits = self._index.search(vectors, min(k, len(self._passages)))
        # FAISS pads with -1, which as an index would fetch the last passage.
        return [[self._passages[hit] for hit in row if hit >= 0] for row in hits]

    @staticmethod
    def _embed(encode: Callable[..., Any], texts: list[str]) -> Any:
        return encode(texts, normalize_embeddings=True, show_progress_bar=False).astype("<f4")
