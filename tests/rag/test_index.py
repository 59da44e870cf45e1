import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.support import FIXTURES
from weaver.errors import WeaverError
from weaver.rag.index import DEFAULT_EMBEDDER, Index, VectorStore
from weaver.rag.passages import Passage

CATS, TAX, RAIN = (
    Passage(text, "notes.txt", line)
    for line, text in enumerate(["Cats purr.", "Tax is due in April.", "It rains in Seoul."], 1)
)


def sync(index, passages):
    """Return how many passages were embedded, and the texts that went."""
    embedded = []
    gone = index.sync(passages, lambda batches: embedded.extend(batches) or batches)
    return sum(map(len, embedded)), gone


@pytest.mark.slow
def test_it_follows_edits_and_embeds_each_text_once(tmp_path):
    path = tmp_path / "index.sqlite"
    index = Index(path)
    assert sync(index, [CATS, TAX]) == (2, [])
    assert sync(index, [CATS, RAIN]) == (1, [TAX.text])
    reopened = Index(path)
    assert sync(reopened, [RAIN, CATS]) == (0, [])
    assert reopened.search("What is the weather?", 1) == [RAIN]
    assert len(VectorStore(path, DEFAULT_EMBEDDER).load()) == 2
    assert VectorStore(path, "another embedder").load() == {}


@pytest.mark.slow
def test_format_1_opens_whole_and_k_may_exceed_its_size(tmp_path):
    index = Index(shutil.copyfile(FIXTURES / "index-v1.sqlite", tmp_path / "index.sqlite"))
    assert sync(index, [CATS, TAX, RAIN]) == (0, [])
    for k in (5, 10**12):
        found = index.search("When must I pay?", k)
        assert (found[0], len(found), len(set(found))) == (TAX, 3, 3)
    index._index.remove_ids(np.array([2]))  # FAISS now pads its hits with -1
    assert index.search("When must I pay?", 5) == [TAX, CATS]


@pytest.mark.parametrize(
    ("start", "change", "cause"),
    [
        (FIXTURES / "index-v1.sqlite", "PRAGMA user_version = 2", "format version 2"),
        (None, "CREATE TABLE accounts (name)", "not a weaver index"),
        (FIXTURES / "config-v1.toml", None, "not a database"),
    ],
)
def test_another_kind_of_file_is_refused_and_left_alone(tmp_path, start, change, cause):
    path = tmp_path / "index.sqlite"
    if start:
        shutil.copyfile(start, path)
    if change:
        with closing(sqlite3.connect(path)) as db:
            db.execute(change)
    before = path.read_bytes()
    with pytest.raises(WeaverError, match=cause):
        Index(path)
    assert path.read_bytes() == before
