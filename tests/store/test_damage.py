"""Damage costs the entries that it touches, in a file and in a stream."""

import random
import sqlite3
import threading

import pytest
import redis

from tests.support import FIXTURES, chunks, names, until
from weaver import Weaver
from weaver.api import runtime_of
from weaver.store.file import read

PROMPTS = "ab", "cd", "ef"


@pytest.fixture
def file(tmp_path):
    weaver = Weaver(store=(file := tmp_path / "state"))
    for letters in PROMPTS:
        weaver.reorder(chunks(letters))
    weaver.close()
    return file


def known(weaver):
    return " ".join(p for p in (*PROMPTS, "gh") if weaver.plan(chunks(p)).cached_tokens == 256)


DAMAGE = {
    "the end cut": (lambda a, b, c: a + b + c[:-5], "ab cd"),
    "the start cut": (lambda a, b, c: a[5:] + b + c, "cd ef"),
    "a line of words": (lambda a, b, c: a + b"<<<<<<< HEAD\n" + b + c, "ab cd ef"),
    "words first": (lambda a, b, c: b"oops\n" + a + b + c, "ab cd ef"),
    "noise": (lambda a, b, c: a + random.Random(0).randbytes(9000) + b + c, "ab cd ef"),
    "noise first": (lambda a, b, c: random.Random(0).randbytes(4096) + b + c, "cd ef"),
    "NULs at the end": (lambda a, b, c: a + b + c + bytes(4096), "ab cd ef"),
    "NULs over a line's end": (lambda a, b, c: a + b[:40] + bytes(3 << 20) + c, "ab ef"),
    "NULs at the start": (lambda a, b, c: bytes(9) + a[9:] + b + c, "cd ef"),
    "only NULs": (lambda *_: bytes(4096), ""),
    "bad UTF-8": (lambda a, b, c: a + b[:30] + b"\xff\xc3" + b[32:] + c, "ab ef"),
    "a lost line end": (lambda a, b, c: a[:-1] + b + c, "ab cd ef"),
    "written on after a cut": (lambda a, b, c: a + b[:50] + c, "ab ef"),
    "the only line cut": (lambda a, *_: a[:-5], ""),
    "the only line cut early": (lambda a, *_: a[:7], ""),
    "UTF-16 cut": (lambda *lines: b"".join(lines).decode().encode("utf-16")[:-5], "ab cd"),
    "a list of numbers": (lambda a, b, c: a + b"[96,96]\n" + b + c, "ab cd ef"),
    "deep brackets": (lambda a, b, c: a + b"[" * 10**5 + b"\n" + b + c, "ab cd ef"),
    "another version": (lambda a, b, c: a + b"[9" + b[2:] + c, "ab ef"),
    "other versions at the ends": (lambda a, b, c: b"[2" + a[2:] + b + b"[13" + c[2:], "cd"),
    "the version joined to the time": (lambda a, b, c: a + b[:2] + b[12:] + c, "ab ef"),
    "UTF-16's mark over the start": (lambda a, b, c: b"\xff\xfe" + a[2:] + b + c, "cd ef"),
    "UTF-32's mark over the start": (lambda a, b, c: b"\0\0\xfe\xff" + a[4:] + b + c, "cd ef"),
    "a mark over the only line": (lambda a, *_: b"\xfe\xff" + a[2:], ""),
    "a huge time": (lambda a, b, c: a + b[:3] + b"9" * 400 + b[3:] + c, "ab ef"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_the_good_lines_load_and_are_saved_again(kind, file, caplog):
    spoil, good = DAMAGE[kind]
    file.write_bytes(spoiled := spoil(*file.read_bytes().splitlines(keepends=True)))
    weaver = Weaver(store=file)
    assert (known(weaver), weaver.stats().errors) == (good, 1)
    assert f"{file} has damaged lines" in caplog.text
    weaver.reorder(chunks("gh"))
    weaver.close()
    weaver = Weaver(store=file)
    assert (known(weaver), weaver.stats().errors) == (f"{good} gh".strip(), 0)
    assert file.with_name("state.damaged").read_bytes() == spoiled


def test_any_damage_spares_every_line_that_it_does_not_touch(tmp_path):
    whole, rng = (FIXTURES / "state-v1.jsonl").read_bytes(), random.Random(0)
    for _ in range(500):
        start = rng.randrange(len(whole))
        size = rng.choice([0, 1, 5, 60])
        junk = rng.choice([rng.randbytes, bytes])(rng.choice([0, 1, 5, 300]))
        spoiled = whole[:start] + junk + whole[start + size :]
        (file := tmp_path / "state").write_bytes(spoiled)
        spared = [line.decode() for line in whole.splitlines() if line in spoiled]
        assert [line for line in read(file).lines if line in spared] == spared


def test_a_chunk_whose_forget_was_damaged_is_not_bridged_after_a_restart(tmp_path):
    weaver = Weaver(store=(file := tmp_path / "state"), bridge=1)
    weaver.reorder(chunks("abcd"))
    weaver.forget("b")
    weaver.close()
    file.write_bytes(file.read_bytes()[:-5])
    weaver = Weaver(store=file, bridge=1)
    for _ in range(2):
        assert names(weaver.reorder(chunks("acd"), allow=True)) == "acd"


def database(_):
    (connection := sqlite3.connect(":memory:")).execute("create table notes (text)")
    return connection.serialize()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda good: good + b'[2,0,"record"]\n', "line 4: it has format version 2"),
        (lambda good: good[:-5] + b'\n[3,{"kind":"novel"}]', "format version 3"),
        (lambda good: good.replace(b"[1,", b"[2,"), "line 1: it has format version 2"),
        (lambda good: good + good.replace(b"[1,", b"[2,"), "line 4: it has format version 2"),
        (lambda good: b"[2" + good.splitlines()[0][2:], "format version 2"),
        (lambda good: b"\xff\xfe" + good.replace(b"[1,", b"[2,")[2:], "line 1"),
        (lambda good: good.replace(b"[1,", b"[2,").decode().encode("utf-16"), "format version 2"),
        (lambda _: "My notes\n".encode("utf-16"), "not an entry"),
        (lambda good: b"My\nown\nnotes\non\nthis:\n" + good, "line 1: it is not an entry"),
        (lambda _: b'[1,2,"a row"]\n[1,3,"another"]\n', "not an entry"),
        (lambda _: b"[\n1\n]\n", "not an entry"),
        (lambda _: b'{"id": 1, "chunks": ["a"]}\n' * 30_000, "not an entry"),
        (lambda _: random.Random(0).randbytes(5000), "not an entry"),
        (database, "not an entry"),
    ],
)
def test_a_newer_or_another_file_is_refused_and_left_as_it_is(content, cause, file):
    file.write_bytes(other := content(file.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        Weaver(store=file)
    assert file.read_bytes() == other


@pytest.mark.parametrize("entry", [b'[1,0,"forget",12', b"\xff\0", b'[2,0,"forget",1]', b""])
def test_after_a_damaged_entry_in_a_stream_nothing_older_is_bridged(entry, valkey):
    weaver, client = Weaver(store=valkey.url, bridge=1), redis.Redis.from_url(valkey.url)
    store = runtime_of(weaver).store
    weaver.reorder(chunks("abcd"))
    until(lambda: weaver.plan(chunks("acd"), allow=True).added)
    late = weaver.plan(chunks("abcd"))
    client.xadd("weaver:1:default", {store._new_name(): entry})
    until(lambda: weaver.stats().errors and store.current)
    weaver.record(late)
    assert not weaver.plan(chunks("acd"), allow=True).added
    weaver.reorder(chunks("abcd"))
    until(lambda: weaver.plan(chunks("acd"), allow=True).added)

    weaver.reorder(chunks("ef"))
    weaver.close()
    later = Weaver(store=valkey.url)
    assert (known(later), later.stats().errors) == ("ab ef", 1)
    later.close()


def test_nor_after_entries_were_trimmed_before_they_were_read(valkey, monkeypatch):
    weaver = Weaver(store=valkey.url, bridge=1)
    store, stream = runtime_of(weaver).store, redis.Redis.from_url(valkey.url).pipeline()
    weaver.reorder(chunks("abcd"))
    until(lambda: weaver.plan(chunks("acd"), allow=True).added and store._last != "0")
    monkeypatch.setattr("weaver.store.valkey.STALE", 600)  # so that only the trimming tells
    for _ in range(900):
        stream.xadd("weaver:1:default", {store._new_name(): '[1,0,"cancel",0]'})
    *_, last, _ = stream.xtrim("weaver:1:default", 500, approximate=False).execute()
    until(lambda: store._last == last and store.current)
    assert not weaver.plan(chunks("acd"), allow=True).added
    weaver.close()


def test_a_closed_store_has_no_thread_left_to_log(valkey):
    others = set(threading.enumerate())
    Weaver(store=valkey.url).close()
    assert set(threading.enumerate()) <= others
