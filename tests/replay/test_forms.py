"""Logs that are described by options, the standard forms, and the shapes that are refused."""

import json
import re
import shlex

import pytest

from tests.support import json_lines, passage
from weaver import Weaver
from weaver.errors import WeaverError
from weaver.inputs.tokens import estimate
from weaver.replay.readers import requests
from weaver.replay.readers.forms import Form
from weaver.replay.readers.source import Notes
from weaver.replay.trace import Trace

ASKED = [("q1", ["a", "b"]), ("q2", ["c", "b", "a"])]
HITS = [("q1", 2, "b"), ("q2", 3, "a"), ("q2", 1, "c"), ("q1", 1, "a"), ("q2", 2, "b")]


def lines(row):
    return "".join(json.dumps(row(id_, chunks)) + "\n" for id_, chunks in ASKED)


def each_hit(header, line):
    return header + "".join(line.format(*hit, n=n) + "\n" for n, hit in enumerate(HITS))


def candidates(id_, chunks):
    found = [{"docid": c, "score": 0.5, "doc": {"segment": passage(c)}} for c in chunks]
    return {"query": {"qid": id_, "text": "Why?"}, "candidates": found}


@pytest.fixture
def read(cli):
    def run(content, *options):
        result = cli("plan", "-", "--policy=retrieval", *options, stdin=content.encode())
        assert result.status == 0, result.err
        return [(row["id"], row["chunks"]) for row in json_lines(result.out)]

    return run


@pytest.mark.parametrize(
    "content",
    [
        each_hit("", "{0} Q0 {2} {1} 2.5 name"),
        each_hit("", "{0}\tQ0\t{2}\t{1}\t-1e-3\ttext"),
        each_hit("# BM25, no tuning\n\n", " {0}  0  {2}  {1}  2.5  my run\r"),
        each_hit("qid Q0 docid rank score run\n", "{0} Q0 {2} {1} 2.5"),
        each_hit("id,message_id,position,document_id,segment_id,content\n", "r{n},{0},{1},D,{2},t"),
        each_hit("trace_id,message_id,rank,chunk_id\n", "{0},m,{1},{2}"),
        each_hit("ID;Message ID;Position;Document ID\n", "r{n};{0};{1};{2}"),
        each_hit("", '{{"id": {n}, "message_id": "{0}", "position": {1}, "segment_id": "{2}"}}'),
        each_hit("context.span_id,document_position,input,document\n", "{0},{1},Why?,{2}"),
        each_hit("context.span_id,document_position,trace_id,reference\n", "{0},{1},t,{2}"),
        each_hit("span_id,document_position,document.id,document.content\n", "{0},{1},{2},t"),
        each_hit("", '{{"context.span_id": "{0}", "document_position": {1}, "document": "{2}"}}'),
    ],
)
def test_a_standard_form_needs_no_option(read, content):
    assert read(content) == ASKED


def test_a_short_text_in_phoenixs_table_is_a_text(tmp_path):
    (tmp_path / "t").write_text("context.span_id,document_position,document\ns,0,Leave is long.\n")
    assert [row.request.lengths for row in Trace(tmp_path / "t")] == [(estimate("Leave is long."),)]


def test_a_hit_of_dify_with_no_segment_is_known_by_its_text(read):
    table = "id,message_id,position,document_id,segment_id,content\n1,m,1,D,,One\n2,m,2,D,s,Two\n"
    assert read(table) == [("m", ["One", "s"])]


def test_segments_of_one_document_are_told_apart(read):
    row = {"chunks": [{"document_id": "D", "segment_id": id_} for id_ in ("x", "y", 0)]}
    assert read(json.dumps(row)) == [(0, ["x", "y", "D#0"])]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (lines(lambda i, c: {"id": i, "result": {"hits": c}}), "--chunks-field result.hits"),
        (lines(lambda i, c: {"id": i, "result.hits": c}), "--chunks-field result.hits"),
        (lines(lambda i, c: {"id": i, "chunks": ["x"], "Top K": c}), "--chunks-field 'top k'"),
        (lines(lambda i, c: {"id": i, "data": c}), "--chunks-field data"),
        (lines(lambda i, c: {"id": i, "ids": [c]}), "--chunks-field ids[0]"),
        (lines(lambda i, c: {"id": 0, "n": i, "hits": c}), "--id-field n"),
        (
            lines(lambda i, c: {"id": i, "hits": [{"id": 1, "meta": {"key": x}} for x in c]}),
            "--chunk-id-field meta.key",
        ),
        (
            lines(lambda i, c: {"id": i, "hits": [{"doc": {"body": x}} for x in c]}),
            "--chunk-text-field doc.body",
        ),
        (
            json.dumps({"log": [candidates(*each) for each in ASKED]}, indent=1),
            "--chunks-field candidates --id-field query.qid",
        ),
        ("Frage;Treffer Nr\nq1;a|b\nq2;c|b|a\n", "--chunks-field 'Treffer Nr' --id-field Frage"),
        (
            'id\tresult\nq1\t{"hits": ["a", "b"]}\n' + "q2\t{'hits': ['c', 'b', 'a']}\n",
            "--chunks-field result.hits",
        ),
        (
            each_hit("turn,results,no,pid\n", "{0},5,{1},{2}"),
            "--id-field turn --rank-field no --chunk-id-field pid",
        ),
        (
            each_hit("", '{{"q": {{"n": "{0}"}}, "id": "{2}", "at": {1}}}'),
            "--id-field q.n --rank-field at --chunk-id-field id",
        ),
    ],
)
def test_options_describe_any_log(read, content, options):
    assert read(content, *shlex.split(options)) == ASKED


def test_the_other_roles_and_the_corpus_follow_their_paths(tmp_path):
    row = {"m": {"org": "o", "chat": 5, "at": 9}, "time": "fast", "hits": [{"pid": "a"}]}
    (tmp_path / "t").write_text(json.dumps(row))
    (tmp_path / "c").write_text(f"pid\tbody\na\t{passage('a')}\n")
    paths = {"scope": "m.org", "session": "m.chat", "time": "m.at"}
    paths |= {"chunk_id": "pid", "chunk_text": "body"}
    (got,) = Trace(tmp_path / "t", tmp_path / "c", paths=paths)
    assert (got.request.context[0], got.session, got.time) == ("o", "5", 9)
    assert got.request.lengths == (estimate(passage("a")),)


@pytest.mark.parametrize("holder", ["payload", "_source", "metadata", "entity", "properties"])
def test_a_stores_hit_has_the_length_of_its_text(tmp_path, holder):
    (tmp_path / "t").write_text(json.dumps({"hits": [{"_id": 1, holder: {"text": "Short."}}]}))
    assert [row.request.lengths for row in Trace(tmp_path / "t")] == [(estimate("Short."),)]


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        (
            candidates,
            "--chunks-field candidates --id-field query.qid --chunk-text-field doc.segment",
        ),
        (lambda i, c: {"id": i, "hits": {"hits": c}}, "--chunks-field hits.hits"),
        (lambda i, c: {"id": i, "out": json.dumps({"a.b": c})}, """--chunks-field 'out."a.b"'"""),
        (lambda i, c: {"id": i, "docs": dict.fromkeys(c, 0.5)}, "--chunks-field 'keys(docs)'"),
        (lambda i, c: {"qid": i, "items": [{"id": x} for x in c]}, "--chunks-field items"),
        (lambda i, c: {"id": i, "hits": [{"pid": x} for x in c]}, "--chunk-id-field pid"),
        (lambda i, c: {"id": i, "hits": [[0.5, x] for x in c]}, "--chunk-id-field '[1]'"),
        (
            lambda i, c: {"id": i, "hits": [[x, passage(x), 0.5] for x in c]},
            "--chunk-id-field '[0]' --chunk-text-field '[1]'",
        ),
    ],
)
def test_a_refusal_gives_the_options_that_read_the_log(read, mistake, row, advice):
    assert f"give {advice}" in mistake("plan", "-", stdin=lines(row).encode())
    assert read(lines(row), *shlex.split(advice)) == ASKED


@pytest.mark.parametrize(
    ("content", "readings"),
    [
        ('{"documents": ["a", "b"], "results": ["c", "d"]}', [[["a", "b"]], [["c", "d"]]]),
        ('{"retrieved": ["a", "b"], "reranked": ["b"]}', [[["a", "b"]], [["b"]]]),
        ("docs,contexts\na|b|c,c|a\n", [[["a", "b", "c"]], [["c", "a"]]]),
        ('{"id": 1, "text": "Why?", "top": [{"id": "a"}]}', [[["a"]], [["Why?"]]]),
        (
            '{"results": [{"id": 1, "chunks": ["a"]}, {"id": 2, "chunks": ["b"]}]}',
            [[["a"], ["b"]], [[1, 2]], [["a", "b"]]],
        ),
        *(
            (
                json.dumps(
                    {"results": [{"id": "q1", name: ["a", "b"]}, {"id": "q2", name: ["c"]}]}
                ),
                [[["a", "b"], ["c"]], [["q1", "q2"]], [["a", "b", "c"]]],
            )
            for name in ("retrieved_chunks", "contexts", "doc_ids")
        ),
    ],
)
def test_a_shape_with_several_readings_is_refused_with_each(read, mistake, content, readings):
    ways = re.findall(r"--[\w-]+ [^\s,]+", mistake("plan", "-", stdin=content.encode()))
    assert [[chunks for _, chunks in read(content, *shlex.split(w))] for w in ways] == readings


@pytest.mark.parametrize(
    ("content", "options", "told"),
    [
        ('{"documents": ["a", "b"], "ids": [1, 2]}', [], "--chunks-field ids reads the other"),
        (json.dumps({"docs": ["a"], "contexts": [passage("a")]}), [], "read from docs"),
        ('{"n": 1}\n{"top": {"a": 1}}\n', ["--chunks-field=keys(top)"], "line 1 has nothing at"),
        ('{"chunks": [["d", 0], ["d", 1]]}', [], "--chunk-id-field 'to_string(@)'"),
        (lines(candidates), ["--chunks-field=candidates"], "--chunk-text-field doc.segment"),
        ('{"event": 1}\n{"top": ["a"]}\n', ["--chunks-field=top"], "line 1 has nothing at"),
        ("1 Q0 a 1 2.5 x\n1 Q0", [], "line 2 is cut short"),
    ],
)
def test_what_was_passed_over_is_told(cli, content, options, told):
    result = cli("plan", "-", *options, stdin=content.encode())
    assert (result.status, told in result.err) == (0, True)


@pytest.mark.parametrize(
    ("content", "options", "told"),
    [
        ('{"top": ["a"]}', "--chunks-field tip", "tip finds nothing; give --chunks-field top"),
        ('{"top": {"k": ["a"]}}', "--chunks-field top", "not a list; give --chunks-field top.k"),
        ('{"chunks": ["a"]}', "--time-field at", "--time-field at finds nothing"),
        ('{"chunks": ["a"]}', "--chunks-field a[", "not a JMESPath expression"),
        ('{"chunks": ["a"]}', "--chunks-field ''", "from 1 to 1,000 characters"),
        ('{"chunks": ["a"]}', "--chunks-field a --rank-field b", "sort_by"),
        ('{"chunks": ["secret"]}', "--chunks-field keys(chunks)", "invalid type)"),
        ('id\tresults\n1\t{"hits": ["a"]}\n', "", "--chunks-field COLUMN.hits"),
        ("turn,chunk_id\n1,a\n", "", "--id-field names. The fields here are: turn, chunk_id"),
        ("Frage,Treffer\n1,a\n", "", "--chunks-field or --chunk-id-field"),
        ("1 Q0 a 1 2.5 x\n1 Q0 b\n", "", "line 2: 3 fields, where a TREC run has"),
    ],
)
def test_what_cannot_be_read_is_named(mistake, content, options, told):
    assert told in mistake("replay", "-", *shlex.split(options), stdin=content.encode())


@pytest.mark.parametrize("own", [{"sources": ["bm25"]}, {"text": "Short.", "passages": ["p"]}])
def test_a_chunk_may_have_a_list_of_its_own(read, own):
    (request,) = read(json.dumps({"results": [{"id": "a", **own}, {"id": "b", **own}]}))
    assert request[1] == ["a", "b"]


def test_too_many_hits_are_refused_before_the_rest_is_read():
    row = {"qid": "q", "docid": "a"}
    rest = ((f"line {n}", row, row) for n in range(1, 1_000_001))
    with pytest.raises(WeaverError, match=r"line 10001: .*limit of 10,000 chunks"):
        list(requests.gather_hits(rest, Form(), Notes()))
    assert next(rest)[0] == "line 10002"


def test_a_requests_hits_have_a_limit_on_their_texts(mistake, read, monkeypatch):
    monkeypatch.setattr(requests, "MAX_TEXT", 6)
    assert read("qid,text\nq,one\nq,two\n") == [("q", ["one", "two"])]
    assert "or 6 characters" in mistake("plan", "-", stdin=b"qid,text\nq,one\nq,three\n")


def pairs(n):
    return [[f"doc-{(n + i) % 5}", round(0.9 - i / 10 + n / 1e4, 4)] for i in range(5)]


def test_pairs_of_an_id_and_a_score_save_as_the_ids_do(cli):
    def report(chunks):
        content = "".join(json.dumps(chunks(n)) + "\n" for n in range(10))
        return json.loads(cli("replay", "-", "--json", stdin=content.encode()).out)

    paired, bare = report(pairs), report(lambda n: [id_ for id_, _ in pairs(n)])
    assert paired["policies"]["best"]["saving"] == bare["policies"]["best"]["saving"] > 0.4


def test_ids_that_were_recorded_as_texts_are_told_of_with_a_remedy_that_works(cli, tmp_path):
    weaver = Weaver(shadow=True, trace=tmp_path / "t")
    for n in range(10):
        weaver.reorder([id_ for id_, _ in pairs(n)])
    weaver.close()
    result = cli("replay", tmp_path / "t", "--json")
    assert "look like ids" in result.err
    assert json.loads(result.out)["recommendation"][0].startswith("Do not rely on these figures")
    option = shlex.split(re.search(r"--chunks-field \S+", result.err)[0])
    assert json.loads(cli("replay", tmp_path / "t", "--json", *option).out)["verdict"] == "yes"


def test_ids_that_hold_their_scores_are_told_of(cli):
    content = "".join(json.dumps(list(map(str, pairs(n)))) + "\n" for n in range(10))
    assert "Hardly any chunk comes back" in cli("replay", "-", stdin=content.encode()).err
