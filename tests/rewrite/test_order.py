"""An order that has a meaning stays."""

import json

import pytest

from tests.proxy.shapes import A, B, C, chat, instructed, tagged
from tests.rewrite.driver import ALL_ON, conversation, hits, proxy, texts
from tests.towns import HARBOUR, town


def in_json(name, rows, **more):
    items = [{"content": text, name: value, **more} for text, value in rows]
    return conversation("chat", ["Why?", [json.dumps(items)]])


def in_attributes(name, rows):
    return chat("".join(f'<doc {name}="{value}">{text}</doc>\n' for text, value in rows) + "Why?")


def in_header_lines(name, rows):
    head = "\nID: {}\n├── Title: notes.md\n├── {}: {}\n└── Content:\n"
    chunks = (head.format(7 * ord(text[8]) % 50, name, value) + text for text, value in rows)
    return conversation("chat", ["Why?", ["\n".join(chunks)]], "search_my_dateset_0")


def moves(body, **options):
    """With `pin`, the first document of any ranking goes last."""
    return proxy(tool="search", policy="retrieval", pin=1, **options)(body) != body


SORTED = [
    ("date", ["2023-12-30", "2024-01-05", "2024-11-02"]),
    ("updated", ["2024-03-01T09:00:00Z", "2024-03-01T10:30:00Z", "2024-03-01T11:00:00Z"]),
    ("published", ["March 5, 2024", "April 1, 2024", "January 9, 2025"]),
    ("sent", ["Tue, 5 Mar 2024 10:00:00", "Mon, 1 Apr 2024 09:00:00", "Thu, 9 Jan 2025 08:00:00"]),
    ("Datum", ["28.01.2024", "03.02.2024", "15.01.2025"]),
    ("Datum", ["28. März 2024", "3. Mai 2024", "15. Januar 2025"]),
    ("fecha", ["28 de marzo de 2024", "3 de mayo de 2024", "15 de enero de 2025"]),
    ("дата", ["28 марта 2024", "3 мая 2024", "15 января 2025"]),
    ("month", ["March 2024", "April 2024", "January 2025"]),
    ("日期", ["2024年3月28日", "2024年10月3日", "2025年1月15日"]),
    ("날짜", ["2024년 3월 28일", "2024년 10월 3일", "2025년 1월 15일"]),
    ("created_at", [1700000000, 1700000500, 1800000000]),
    ("page", [2, 9, 10]),
    ("Seite", ["S. 2", "S. 9", "S. 10"]),
    ("صفحة", ["\u0662", "\u0669", "\u0661\u0660"]),
    ("chunk_index", [0, 4, 17]),
    ("chunk", ["handbook.pdf#4", "handbook.pdf#5", "handbook.pdf#12"]),
    ("start", ["00:59", "01:10", "12:00"]),
]


@pytest.mark.parametrize("write", [in_json, in_attributes, in_header_lines])
@pytest.mark.parametrize(("name", "values"), SORTED)
def test_a_sorted_list_stays_and_the_same_values_in_no_order_do_not_hold_it(write, name, values):
    rows = list(zip([A, B, C], values, strict=True))
    assert not moves(write(name, rows))
    assert not moves(write(name, rows[::-1]), layout="chunks_first")
    assert moves(write(name, [rows[0], rows[2], rows[1]]))


def test_a_falling_score_shows_a_ranking_and_a_constant_one_does_not():
    rows = [(A, 1), (B, 2), (C, 3)]
    ranked = [{"content": text, "page": page, "score": 1 / page} for text, page in rows]
    assert moves(conversation("chat", ["Why?", [json.dumps(ranked)]]))
    assert not moves(in_json("page", rows, score=1.0))


def test_pages_stay_that_rise_within_each_file():
    rows = [(A, "a.pdf", 7), (B, "a.pdf", 9), (C, "b.pdf", 2)]
    items = [{"content": text, "metadata": {"source": s, "page": n}} for text, s, n in rows]
    assert not moves(conversation("chat", ["Why?", [json.dumps(items)]]))


SHARED = {
    "English": "and the old bridge was closed for good.",
    "Chinese": "旧桥从此关闭。渡船每天早上六点出发直到日落。",
}


@pytest.mark.parametrize("shared", SHARED.values(), ids=SHARED)
@pytest.mark.parametrize(
    "options", [{}, {"keep": 2}, {"keep": 3}, {"excerpt": 0.3, "whole": 1}, {"pin": 1}], ids=str
)
@pytest.mark.parametrize("place", ["user", "system", "result", "moved", "second result"])
def test_neighbours_that_overlap_stay_together_and_in_their_order(place, options, shared):
    one, other = f"{town('Hull')} {shared}", f"{shared} {town('Ibiza')}"
    send = proxy(**options, **(ALL_ON if place == "moved" else {"tool": "search"}))
    for found in ([other, A, one], [B, one, other, A], [one, other, B], [A, B, one, other]):
        body = {
            "user": chat(tagged(found, HARBOUR)),
            "system": instructed(tagged(found, ""), HARBOUR),
            "second result": conversation("chat", [HARBOUR, [hits(found), hits([C])]]),
        }.get(place, conversation("chat", [HARBOUR, [hits(found)]]))
        sent = "".join(texts(send(body)))
        if found[0] != other and (one in sent or other in sent or "keep" not in options):
            between = sent[sent.index(one) + len(one) : sent.index(other)]
            assert 0 < len(between) < 60


def test_two_versions_of_one_passage_are_not_neighbours():
    titled = f"Notes. {A}"
    send = proxy()
    send(chat(tagged([A, B, titled])))
    assert texts(send(chat(tagged([titled, A, B])))) == [tagged([A, B, titled])]
