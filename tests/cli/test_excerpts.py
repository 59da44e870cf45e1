"""--excerpt and --keep in the commands."""

import json

import pytest

from tests.support import json_lines
from tests.towns import HARBOUR, NAMES, A, B, C, D, harbour, town

CHUNKS = [{"id": text[0], "text": text} for text in (A, B, C, D)]


def trace(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def test_plan_gives_the_offsets_that_are_kept(cli):
    given = trace({"asked": HARBOUR, "chunks": CHUNKS})
    result = cli("plan", "-", "--excerpt=0.2", "--keep=3", "--query-field=asked", stdin=given)
    (row,) = json_lines(result.out)
    ((start, end),) = row["excerpts"].pop("C")
    assert (row["chunks"], row["excerpts"], C[start:end]) == (list("ABC"), {}, harbour("Cadiz"))


def test_plan_lists_a_chunk_of_which_nothing_is_kept(cli):
    other = {"id": "G", "text": "Glaciers carved the valleys and the lakes long ago, " * 6}
    given = trace({"query": HARBOUR, "chunks": [*CHUNKS, other]})
    (row,) = json_lines(cli("plan", "-", "--excerpt=auto", stdin=given).out)
    assert (row["chunks"], row["excerpts"]["G"]) == (list("ABCDG"), [])


@pytest.mark.parametrize(
    ("row", "lack"), [({"chunks": CHUNKS}, "query"), ({"query": "?", "chunks": [1, 2, 3]}, "text")]
)
def test_a_trace_that_cannot_be_cut_says_what_it_lacks(cli, row, lack):
    result = cli("plan", "-", "--excerpt=0.3", stdin=trace(row))
    assert ("excerpts" in result.out, f"has no {lack}" in result.err) == (False, True)


@pytest.mark.parametrize("excerpt", ["0.3", "auto"])
def test_replay_gives_the_saving_with_and_without_cuts(cli, tmp_path, excerpt):
    given, page = trace({"query": HARBOUR, "chunks": CHUNKS}), tmp_path / "report.html"
    result = cli("replay", "-", "--excerpt", excerpt, "--json", "--html", page, stdin=given)
    policies = json.loads(result.out)["policies"]
    assert policies["best"]["saving"] > 0.15
    assert policies["uncut"]["saving"] == policies["retrieval"]["saving"] == 0
    assert "With every chunk whole, the saving is 0%" in page.read_text()


def test_a_recording_without_text_is_not_said_to_be_cut_and_names_its_remedy(cli):
    chunks = [{"id": name, "tokens": 200} for name in "abc"]
    given = trace(*({"weaver_format": 1, "chunks": each} for each in (chunks, chunks[::-1])))
    result = cli("replay", "-", "--excerpt=0.3", stdin=given)
    out, err = " ".join(result.out.split()), " ".join(result.err.split())
    assert "Excerpts were not tried" in out
    assert "That is with excerpts" not in out
    assert "a recording with WEAVER_TRACE_TEXT=1 gives it" in err


@pytest.mark.slow
def test_ask_marks_what_was_cut_and_preloads_packs_whole(cli, tmp_path):
    for name in NAMES[:4]:
        (tmp_path / f"{name}.txt").write_text(town(name))
    options = "--docs", tmp_path, "--max-tokens=1", "--excerpt=0.3", "--keep=3", "--whole=1"
    out = cli("ask", HARBOUR, *options).out
    assert (out.count("(cut)"), out.count("(not sent)")) == (2, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEAVER_CACHED_PRICE", "0.1")  # so the engine is not timed
        assert "(cut)" not in cli("ask", HARBOUR, *options, "--mode=hybrid").out
