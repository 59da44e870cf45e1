"""Documents that are found by their structure: in a named tool's result, or in an API's fields."""

import ast
import json
import re

import pytest

from tests.proxy.shapes import chat, instructed
from tests.rewrite.driver import conversation, key, own, proxy, texts, unlabelled
from tests.towns import HARBOUR, A, B, C, D, harbour, school

QUOTED = f'Elba is "the isle" of C:\\maps, it\'s said.\n서울 \U0001f600. {D}'
"""It has every kind of character that JSON or Python escapes."""
MARKER = {"cache_control": {"type": "ephemeral"}}


def row(text):
    return {"source": f"{text[:4]}.md", "text": text}


def rows(found):
    return list(map(row, found))


def parts(strings):
    return [{"type": "text", "text": each} for each in strings]


def tags(found):
    return "".join(f"<doc>{text}</doc>\n" for text in found)


def in_tags(text):
    return re.findall(r"(?s)<doc>(.*?)</doc>", text)


def in_rows(items):
    return [each["text"] for each in items]


def in_parts(items):
    return [json.loads(each["text"])["text"] for each in items]


SHAPES = {
    "an object to a string": (
        lambda found: json.dumps(parts(map(json.dumps, rows(found)))),
        lambda result: in_parts(json.loads(result)),
    ),
    "a list of such strings": (
        lambda found: json.dumps(list(map(json.dumps, rows(found))), indent=2),
        lambda result: in_rows(map(json.loads, json.loads(result))),
    ),
    "a list in a string": (
        lambda found: json.dumps([{"response": json.dumps(rows(found))}]),
        lambda result: in_rows(json.loads(json.loads(result)[0]["response"])),
    ),
    "only a string": (
        lambda found: json.dumps(json.dumps(rows(found))),
        lambda result: in_rows(json.loads(json.loads(result))),
    ),
    "tags in a string": (
        lambda found: json.dumps({"result": tags(found)}),
        lambda result: in_tags(json.loads(result)["result"]),
    ),
    "python in a string": (
        lambda found: json.dumps({"result": str(found)}),
        lambda result: ast.literal_eval(json.loads(result)["result"]),
    ),
    "an object to a part": (lambda found: parts(map(json.dumps, rows(found))), in_parts),
    "a text to a part": (parts, in_rows),
    "json lines": (
        lambda found: "\n".join(map(json.dumps, rows(found))),
        lambda result: in_rows(map(json.loads, result.split("\n"))),
    ),
    "python's strings": (str, ast.literal_eval),
    "python's dictionaries": (
        lambda found: str(rows(found)),
        lambda result: in_rows(ast.literal_eval(result)),
    ),
}
"""How a tool writes its texts, and how to read them back, which fails if the form is broken."""
each_shape = pytest.mark.parametrize(("write", "read"), SHAPES.values(), ids=SHAPES)


def searched(*results, question=HARBOUR, route="chat"):
    return conversation(route, [question, *([each] for each in results)])


def results(body):
    return [each["content"] for each in body["messages"] if each["role"] == "tool"]


def second(write, first, then, **options):
    """Return the result as it is sent, after a request that had the `first` texts."""
    send = proxy(tool="search", **options)
    send(searched(write(first)))
    return results(send(searched(write(then))))[-1]


def moved(write, first, then):
    """Return the results of the last of some requests that ask different questions."""
    send = proxy(tool="search", layout="chunks_first")
    for number, found in enumerate([first, first, first, then]):
        sent = send(searched(write(found), question=f"Why {number}?"))
    return results(sent)


@each_shape
def test_a_result_is_reordered_with_each_documents_own_fields(write, read):
    assert second(write, [A, QUOTED, B], [B, A, QUOTED]) == write([A, QUOTED, B])


@each_shape
def test_the_result_of_another_tool_is_not(write, read):
    send = proxy(tag=(), tool="find")
    for found in ([A, B], [B, A]):
        assert send(body := searched(write(found))) == body


@each_shape
def test_only_a_repeats_text_becomes_a_pointer(write, read):
    body = searched(write([A, QUOTED]), write([QUOTED, B]))
    first, later = results(proxy(tool="search", references=True)(body))
    pointer, new = read(later)
    assert (first, new) == (write([A, QUOTED]), B)
    assert 'Elba is "the isle" of C:' in pointer
    assert len(pointer) < len(QUOTED) / 2
    assert ("Elba.md" in str(later)) == ("Elba.md" in str(first))


@each_shape
def test_only_a_documents_text_is_cut(write, read):
    (result,) = results(proxy(tool="search", excerpt=0.3)(searched(write([A, B, QUOTED]))))
    first, _, last = read(result)
    assert (first, harbour("Dover") in last, school("Dover") in last) == (A, True, False)
    assert ("Elba.md" in str(result)) == ("Elba.md" in str(write([QUOTED])))


@each_shape
def test_documents_that_move_ahead_are_whole_there_and_leave_pointers(write, read):
    front, in_place = moved(write, [A, QUOTED], [QUOTED, A])
    assert [each[:12] for each in read(in_place)] == ["(Above: Elba", "(Above: Avon"]
    if front.startswith("["):
        items = ast.literal_eval(front) if front[1:3] in ("'A", "{'") else json.loads(front)
        front = "".join(each if isinstance(each, str) else "".join(each.values()) for each in items)
    assert front.index(A) < front.index(QUOTED)


def test_a_string_with_no_escapes_is_read_too():
    write = SHAPES["python in a string"][0]
    assert second(write, [A, B], [B, A]) == write([A, B])


def test_a_pythons_list_may_start_with_an_apostrophe_or_hold_json_or_half_an_emoji():
    for text in (f"It's so. {C}", f'Set ["a", "b"] first. {C}', f"\ud83d {C}"):
        assert second(str, [A, text], [text, A]) == str([A, text])

    def write(found):
        return "['" + "', '".join(found) + "']"

    assert second(write, [A, text], [text, A]) == write([A, text])


@pytest.mark.parametrize(
    "write",
    [
        lambda found: str({"documents": found, "ids": [each[:4] for each in found]}),
        lambda found: f"Texts: {json.dumps(found)}\nFiles: {json.dumps([t[:4] for t in found])}",
        lambda found: json.dumps({"texts": found, "files": [each[:4] for each in found]}),
    ],
)
def test_a_column_of_a_table_keeps_its_order(write):
    assert second(write, [A, B], [B, A]) == write([B, A])


def test_a_field_of_a_wrapper_stays_with_the_object_in_it():
    def write(found):
        return json.dumps([{"id": each[:4], "text": json.dumps(row(each))} for each in found])

    assert second(write, [A, B], [B, A]) == write([A, B])
    (result,) = results(proxy(tool="search", excerpt=0.3)(searched(write([A, B, C]))))
    assert in_parts(json.loads(result)) == [A, B, C]


def test_one_long_hit_is_not_taken_for_the_whole_result():
    def write(found):
        return json.dumps({"data": {"hits": rows([tags(found), "Short."])}})

    assert second(write, [A, B], [B, A]) == write([B, A])


def test_tags_are_not_looked_for_in_json_that_is_in_a_string():
    result = json.dumps(json.dumps({"text": tags([A, B])}))
    body = searched(result, result)
    assert proxy(tool="search", references=True)(body) == body


@pytest.mark.parametrize("blank", ["", "\n"])
def test_a_blank_part_and_a_short_heading_stay_in_their_places(blank):
    def write(found):
        return parts(["2 results:", found[0], blank, found[1], blank])

    assert second(write, [A, B], [B, A]) == write([A, B])


def test_an_image_between_two_parts_keeps_their_order():
    def write(found):
        one, other = parts(found)
        return [one, {"type": "image_url", "image_url": {"url": "data:,"}}, other]

    assert second(write, [A, B], [B, A]) == write([B, A])


def twice(found):
    hits = [{"id": text[:4], "vector": [], "metadata": row(text)} for text in found]
    return json.dumps({"context": rows(found), "hits": hits})


def both_copies(result):
    value = json.loads(result)
    copy = in_rows(each["metadata"] for each in value["hits"])
    assert in_rows(value["context"]) == copy
    return copy


def test_both_copies_of_a_repeat_become_pointers():
    _, later = results(
        proxy(tool="search", references=True)(searched(twice([A, B]), twice([B, C])))
    )
    assert both_copies(later) == [f"(Above: {B[:24]}…)", C]


def test_both_copies_are_cut_alike_and_keep_their_order():
    assert second(twice, [A, B], [B, A]) == twice([B, A])
    (result,) = results(proxy(tool="search", excerpt=0.3, keep=3)(searched(twice([A, B, C, D]))))
    first, _, third, fourth = both_copies(result)
    assert (first, harbour("Cadiz") in third, "Trains from Cadiz" in third) == (A, True, False)
    assert "Dover" not in fourth


def test_one_copy_moves_ahead_and_both_point_to_it():
    front, in_place = moved(twice, [A, B], [B, A])
    assert [each["content"] for each in json.loads(front)] == [A, B]
    assert [each[:12] for each in both_copies(in_place)] == ["(Above: Bres", "(Above: Avon"]


def test_a_list_that_echoes_the_labels_gets_weavers():
    def write(found):
        sources = (f"Source {n}:\n{text}\n" for n, text in enumerate(found, 1))
        titles = (f"[{n}] {text[:4]}.md" for n, text in enumerate(found, 1))
        return "\n".join([*sources, "Files:", *titles])

    send = proxy(tag=(), split=r"^Source (?P<label>\d+):\n|(?P<end>^Files:)")
    for found in ([A, B], [B, A]):
        system, _ = texts(send(instructed(write(found), "Why?")))
    a, b = own(send)
    assert system.index(A) < system.index(B)
    assert system.endswith(f"Files:\n[{b}] Bres.md\n[{a}] Avon.md\n{key(send)}")


def test_such_a_list_in_a_users_message_may_be_the_users_and_is_not_edited():
    send = proxy(tag=(), split=r"^Source (?P<label>\d+):\n|(?P<end>^Question:)")
    for one, other, asked in ([A, B, "which"], [A, B, "what"], [B, A, "where"]):
        quiz = f"Question: {asked} is it?\n[1] The north\n[2] The south"
        (sent,) = texts(send(chat(f"Source 1:\n{one}\n\nSource 2:\n{other}\n\n{quiz}")))
    assert sent.endswith(quiz)
    assert unlabelled(send, sent).startswith(f"Source 2:\n{A}\n\nSource 1:\n{B}")


def with_field(found, system="Help.", question=HARBOUR, **fields):
    return instructed(system, question, documents=rows(found), **fields)


def test_the_documents_field_is_reordered_with_no_option():
    send = proxy(tag=(), relabel=None)
    send(with_field([A, QUOTED, B]))
    assert send(with_field([B, A, QUOTED], question="Why?")) == with_field(
        [A, QUOTED, B], question="Why?"
    )
    assert send.last.plan.cached_tokens > 200


@pytest.mark.parametrize(
    "given",
    [
        {"system": "Cite the documents."},
        {"system": "Help.\nCite the documents."},
        {"question": "Why? Give citations."},
        {"model": "CohereLabs/c4ai-command-r7b"},
        {"chat_template_kwargs": {"controls": {"citations": True}}},
    ],
)
def test_it_is_left_alone_where_a_citation_may_depend_on_a_place(given):
    send = proxy(excerpt=0.3)
    for found in ([A, B, C], [C, B, A]):
        assert send(body := with_field(found, **given)) == body


def test_a_word_that_only_holds_cite_asks_for_no_citations():
    send = proxy()
    send(with_field([A, B], "Be excited."))
    assert send(with_field([B, A], "Be excited.")) == with_field([A, B], "Be excited.")


@pytest.mark.parametrize("documents", ["text", 7, {"a": 1}, [[A], [B]], [1, 2], [None, {}]])
def test_an_odd_field_passes_with_or_without_messages(documents):
    for body in (chat("Why?", documents=documents), {"documents": documents}):
        assert proxy()(body) == body


def test_no_pointer_leads_to_the_field_which_a_template_may_leave_out():
    body = searched(json.dumps(rows([A, B]))) | {"documents": rows([A, B])}
    assert proxy(tool="search", references=True)(body) == body


def test_the_field_loses_its_spares_and_is_cut():
    assert proxy(keep=2)(with_field([A, B, C])) == with_field([A, B])
    first, _, last = proxy(excerpt=0.3)(with_field([A, B, C]))["documents"]
    assert (first, last["source"]) == (row(A), "Cadi.md")
    assert (harbour("Cadiz") in last["text"], "Trains from Cadiz" in last["text"]) == (True, False)


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": "AA"},
}


def blocks(found):
    sources = ({"type": "text", "media_type": "text/plain", "data": text} for text in found)
    return [{"type": "document", "source": each, "title": each["data"][:4]} for each in sources]


def asking(found, question=HARBOUR):
    return [*blocks(found), *parts([question])]


def citing(*indexes):
    cited = [{"type": "char_location", "document_index": n, "start_char_index": 0} for n in indexes]
    return [{"type": "text", "text": "So.", "citations": cited}]


def after_other_documents(found):
    """Three documents come before these: in a message, in a result, and in the same message."""
    body = conversation("messages", ["Look.", [[PDF]]], "read")
    body["messages"][0]["content"] = asking([D], "Look.")
    body["messages"] += chat("x", "Seen.", [PDF, *asking(found)])["messages"][1:]
    return body


@pytest.mark.parametrize(
    ("write", "first"), [(lambda found: chat(asking(found)), 0), (after_other_documents, 3)]
)
def test_a_documents_index_is_mapped_in_the_reply_and_in_the_history(write, first):
    send = proxy(tag=(), relabel=None)
    send(write([A, B, C]), "messages")
    assert send(write([C, A, B]), "messages") == write([A, B, C])
    ours = [*range(first + 4)]
    theirs = [*range(first), first + 1, first + 2, first, first + 3]
    reply = send.last.exchange.whole(json.dumps({"content": citing(*ours)}).encode())
    assert json.loads(reply) == {"content": citing(*theirs)}

    def continued(body, indexes):
        more = chat("x", citing(*indexes), "Go on.")["messages"][1:]
        return body | {"messages": [*body["messages"], *more]}

    sent = send(continued(write([C, A, B]), theirs), "messages")
    assert sent == continued(write([A, B, C]), ours)


def test_it_is_mapped_in_a_stream_at_any_cut():
    def stream(index):
        delta = {"type": "citations_delta", "citation": citing(index)[0]["citations"][0]}
        event = {"type": "content_block_delta", "index": 0, "delta": delta}
        return f"event: content_block_delta\ndata: {json.dumps(event)}\n\n".encode()

    send = proxy()
    send(chat(asking([A, B])), "messages")
    send(chat(asking([B, A]), stream=True), "messages")
    out = b"".join(send.last.exchange.feed(bytes([byte])) for byte in stream(0))
    assert json.loads(out.partition(b"data: ")[2]) == json.loads(stream(1).partition(b"data: ")[2])


def test_a_cache_marker_stays_in_its_place_among_the_blocks():
    def write(found):
        content = asking(found)
        content[1] |= MARKER
        return chat(content)

    send = proxy()
    send(write([A, B]), "messages")
    assert send(write([B, A]), "messages") == write([A, B])


def test_blocks_are_never_cut_dropped_moved_or_pointed_to():
    send = proxy(tool="search", excerpt=0.3, keep=2, references=True, layout="chunks_first")
    for number in range(4):
        late = [*parts([f"{number}. {HARBOUR}"]), *blocks([A, B, C])]
        assert send(body := chat(late), "messages") == body
    assert send(body := chat(asking([A, B, C]), "So.", asking([A, B, C])), "messages") == body
    body = searched(json.dumps(rows([A, B])), route="messages")
    body["messages"][0]["content"] = asking([A, B])
    assert proxy(tool="search", references=True)(body, "messages") == body


@pytest.mark.parametrize(
    ("result", "options", "words"),
    [
        (
            f"{A}\n\n{B}",
            {"upstream": "u"},
            "no tags or list. Say where each document starts with --split, or use --auto.",
        ),
        (f"{A}\n\n{B}", {}, "starts with the argument `split`, or use the argument `auto`."),
        (
            json.dumps({"one": A, "other": B}),
            {},
            "JSON with no list of passages. Have it return a list",
        ),
    ],
)
def test_the_log_names_the_form_of_a_result_that_cannot_be_read(caplog, result, options, words):
    send = proxy(tool="search", **options)
    for number in range(25):
        send(searched(result, question=f"Why {number}?"))
    (line,) = caplog.messages
    assert line.startswith("weaver cannot read the result of the tool search: it is ")
    assert words in line
