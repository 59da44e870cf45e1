"""Excerpts and spares in the library."""

import copy
import dataclasses
import gc
import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support import chunks, names
from tests.towns import HARBOUR, NAMES, SCHOOL, A, B, C, D, E, F, harbour, school, town
from weaver import Chunk, Weaver, weave
from weaver.errors import SettingsError
from weaver.excerpts import MARK
from weaver.prompt import PromptBuilder

OTHER = (
    "Glaciers carved the valleys long ago. Farmers keep goats on the slopes above the tree line. "
    "The roads close for snow from December to March. Walkers come in summer for the flowers. "
    "A cable car runs up from the village every hour. The huts serve soup and bread at noon."
)
LONG = "Glaciers carved the valleys and the lakes of the north long ago, as all the guides tell us."
Row = namedtuple("Row", "id text")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    text: str
    page: int


class Model(BaseModel, frozen=True):
    page_content: str
    page: int


def is_excerpt(text, name, sentence=harbour):
    return sentence(name) in text and MARK in text and len(text) < len(town(name))


def test_the_top_chunks_go_whole_and_the_rest_keep_what_was_asked():
    weaver = Weaver(excerpt=0.3)
    plan = weaver.plan(items := [A, B, C, D], query=HARBOUR)
    assert plan.chunks == items
    assert plan.texts[:2] == [A, B]
    assert is_excerpt(plan.texts[2], "Cadiz")
    assert is_excerpt(plan.texts[3], "Dover")
    weaver.record(plan)
    saved = weaver.stats()
    assert (saved.cut, saved.cut_tokens > 80) == (1, True)
    weaver.cancel(plan)
    assert (weaver.stats().cut, weaver.stats().cut_tokens) == (0, 0)


def test_what_is_cached_goes_whole_and_first_whatever_its_rank():
    weaver = Weaver(excerpt=0.3)
    weaver.reorder([A, B], query=SCHOOL)
    *whole, last = weaver.reorder([C, D, E, B, A], query=HARBOUR)
    assert (whole[:2], sorted(whole[2:])) == ([A, B], [C, D])
    assert is_excerpt(last, "Elba")


def test_an_excerpt_is_never_taken_for_its_chunk():
    weaver, plain = Weaver(excerpt=0.3, bridge=4), Weaver()
    weaver.reorder([A, B, C, D], query=HARBOUR)
    plain.reorder([A, B])
    plan = weaver.plan([C, D, A, B], query=SCHOOL, allow=True)
    assert plan.cached_tokens == plain.plan([A, B, C, D]).cached_tokens
    assert sorted(plan.texts) == [A, B, C, D]
    assert not weaver.plan([D, A, B], query=SCHOOL, allow=True).added


@pytest.mark.parametrize("excerpt", [0.3, "auto"])
def test_the_same_request_gets_the_same_prompt(excerpt):
    weaver = Weaver(excerpt=excerpt)
    first = weaver.reorder([A, B, C, D], query=HARBOUR)
    assert C not in first
    weaver.reorder([C, D, A, B], query=SCHOOL)  # now all four are cached
    assert weaver.reorder([A, B, C, D], query=HARBOUR) == first


def test_a_chunk_of_which_nothing_is_kept_stays_as_a_mark():
    hits = [{"text": text, "page": page} for page, text in enumerate((A, B, C, LONG))]
    sent = Weaver(excerpt=0.15).reorder(hits, query=HARBOUR)
    assert (len(sent), sent[3]) == (4, {"text": MARK, "page": 3})


def test_a_share_that_has_only_top_chunks_says_so_once(caplog):
    weaver = Weaver(excerpt=0.3)
    assert weaver.reorder([A, B], query=HARBOUR) == weaver.reorder([A, B], query=HARBOUR) == [A, B]
    assert caplog.text.count('set excerpt to "auto"') == 1


@pytest.mark.parametrize(("count", "most"), [(2, 0.85), (5, 0.6), (50, 0.3)])
def test_auto_finds_the_answer_last_among_few_chunks_and_many(count, most):
    items = [town(f"No{number}") for number in range(count)]
    items[-1] += f" {OTHER} {town('Hull')}"
    items[-1] += " Zeppelins first landed at the airfield in 1912."
    sent = Weaver(excerpt="auto").reorder(items, query="When did zeppelins land at the airfield?")
    assert (len(sent), "Zeppelins first landed" in "".join(sent)) == (count, True)
    assert len("".join(sent)) < most * len("".join(items))


def test_auto_keeps_a_second_hop_that_shares_no_word_with_the_question():
    people = "Ada Voss", "Ben Ruiz", "Dan Okoye", "Cara Lund"
    items = [f"Avon\n\n{A} The first mayor of Avon was Cara Lund."]
    items += [f"{name}\n\n{name} grew up on a farm near Lyon. {OTHER}" for name in people]
    query = "What is the birthplace of the first mayor of Avon?"
    sent = Weaver(excerpt="auto").reorder(items, query=query)
    assert "Cara Lund grew up on a farm" in "".join(sent) != "".join(items)


def test_under_auto_a_chunk_goes_whole_once_it_keeps_coming_back():
    weaver = Weaver(excerpt="auto")
    long = " ".join([A, *[OTHER] * 8])

    def first(number):
        return weaver.reorder([long, town(f"No{number}")], query=f"{HARBOUR} {number}")

    sent = [first(number) for number in range(16)]
    assert (long in sent[0], harbour("Avon") in "".join(sent[0])) == (False, True)
    assert sent[-1][0] == long
    assert weaver.reorder([B, C, long], query="Who founded the school of Brest?")[0] == long


def test_auto_keeps_as_many_whole_as_it_is_told():
    items = [f"{each} {OTHER}" for each in (A, B, C, D)]
    sent = Weaver(excerpt="AUTO", whole=3).reorder(items, query=HARBOUR)
    assert [each in items for each in sent] == [True, True, True, False]


def test_under_auto_a_users_scorer_chooses_what_is_sent():
    def scorer(_, sentences):
        return ["widow" in sentence for sentence in sentences]

    items = [f"{each} {OTHER}" for each in (A, B, C, D)]
    sent = Weaver(excerpt="auto", scorer=scorer).reorder(items, query=HARBOUR)
    assert is_excerpt(sent[-1], "Dover", school)


@pytest.mark.parametrize("wrong", ["automatic", 0, 1.5, True])
def test_any_other_excerpt_is_refused(wrong):
    with pytest.raises(SettingsError, match="excerpt: it should be auto, or a share"):
        Weaver(excerpt=wrong)


def test_a_pinned_chunk_is_whole_and_last():
    sent = Weaver(excerpt=0.3, whole=0, pin=1).reorder([A, B, C], query=HARBOUR)
    assert sent[-1] == A
    assert is_excerpt(sent[0], "Brest")


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda t: {"text": t, "page": 7}, lambda item: item["text"]),
        (lambda t: {"_id": t[0], "_source": {"body": t}}, lambda item: item["_source"]["body"]),
        (lambda t: (7, t, 0.5), lambda item: item[1]),
        (lambda t: Row(t[0], t), lambda item: item.text),
        (lambda t: Frozen(t, 7), lambda item: item.text),
        (lambda t: (Model(page_content=t, page=7), 0.5), lambda item: item[0].page_content),
        (lambda t: SimpleNamespace(payload={"text": t}), lambda item: item.payload["text"]),
        (lambda t: Chunk(t, id=t[0]), lambda item: item.text),
    ],
)
def test_a_cut_item_is_a_copy_that_differs_only_in_its_text(make, text):
    items = [make(each) for each in (A, B, C)]
    before = copy.deepcopy(items)
    first, second, cut = Weaver(excerpt=0.3).reorder(items, query=HARBOUR)
    assert items == before
    assert (first is items[0], second is items[1], type(cut)) == (True, True, type(items[2]))
    assert is_excerpt(text(cut), "Cadiz")
    assert repr(cut).replace(text(cut), C) == repr(items[2])


def test_a_string_with_attributes_keeps_them():
    class Passage(str):
        page = None

    items = [*map(Passage, (A, B, C))]
    items[2].page = 7
    cut = Weaver(excerpt=0.3).reorder(items, query=HARBOUR)[2]
    assert (is_excerpt(cut, "Cadiz"), type(cut), cut.page) == (True, Passage, 7)


@pytest.mark.parametrize("scorer", [None, lambda _, sentences: [*map(len, sentences)]])
def test_no_text_is_held_that_forget_would_miss(scorer):
    weaver, text = Weaver(excerpt=0.3, scorer=scorer), town("Hull")
    before = sys.getrefcount(text)
    assert text not in weaver.reorder([A, B, text], query=HARBOUR)
    gc.collect()
    assert sys.getrefcount(text) == before


def test_an_item_that_cannot_be_copied_goes_whole(caplog):
    class Single:
        def __init__(self, text):
            self.text = text

        def __copy__(self):
            return self

    items = [Single(text) for text in (A, B, C)]
    assert Weaver(excerpt=0.3).reorder(items, query=HARBOUR) == items
    assert (items[2].text, "cannot be copied" in caplog.text) == (C, True)


def test_without_a_query_nothing_is_cut_and_the_log_says_so_once(caplog):
    weaver = Weaver(excerpt=0.3)
    assert weaver.reorder([A, B, C]) == weaver.reorder([A, B, C]) == [A, B, C]
    assert caplog.text.count("Pass query=") == 1


def test_a_scorer_that_fails_leaves_the_chunks_whole():
    weaver = Weaver(excerpt=0.3, scorer=lambda *_: 1 / 0)
    assert weaver.reorder([A, B, C], query=HARBOUR) == [A, B, C]
    assert (weaver.stats().errors, weaver.stats().cut) == (1, 0)


def test_shadow_mode_cuts_nothing_and_sends_no_spare():
    weaver = Weaver(excerpt=0.3, keep=3, shadow=True)
    assert weaver.reorder([A, B, C, D], query=HARBOUR) == [A, B, C]


def test_a_spare_is_sent_only_on_a_cached_path_to_a_wanted_chunk():
    weaver = Weaver(keep=3)
    assert names(weaver.reorder(chunks("abcxy"))) == "abc"
    plan = weaver.plan(chunks("acdxb"))
    assert (names(plan.chunks), plan.order, plan.added) == ("abcd", [0, 4, 1, 2], [])
    assert names(weaver.plan(chunks("adebc")).chunks) == "ade"


@pytest.mark.parametrize(
    ("named", "call"),
    [
        (None, lambda find: find(HARBOUR, "")),
        ("other", lambda find: find("", other=HARBOUR)),
        (lambda question, other: other["q"], lambda find: find("", {"q": HARBOUR})),
    ],
)
def test_the_decorator_finds_the_query(named, call):
    find = weave(Weaver(excerpt=0.3), query=named)(lambda question, other: (A, B, C))
    assert call(find)[:2] == (A, B)
    assert is_excerpt(call(find)[2], "Cadiz")


def test_the_builder_cites_an_excerpt_by_its_chunks_label():
    prompt = PromptBuilder(Weaver(excerpt=0.3)).build([A, B, C], HARBOUR)
    assert prompt.labels == PromptBuilder(Weaver()).build([A, B, C], HARBOUR).labels
    assert f"[{prompt.labels[2]}] {prompt.plan.texts[2]}\n" in prompt.messages[-1]["content"]
    assert is_excerpt(prompt.plan.texts[2], "Cadiz")
    assert prompt.cited(f"In 1850 [{prompt.labels[2]}].") == [2]


def test_a_history_that_holds_an_excerpt_does_not_hold_its_chunk():
    builder = PromptBuilder(Weaver(excerpt=0.3), layout="append_only")
    history = builder.build([A, B, C], HARBOUR).history("In 1850.")
    sent = builder.build([C, A, F], SCHOOL, history=history).plan
    assert (sent.chunks, sent.texts[0]) == ([C, F], C)
    assert school("Faro") in sent.texts[1] != F  # it is third as retrieved


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.permutations(NAMES), st.sampled_from([HARBOUR, SCHOOL])), max_size=8),
    st.fixed_dictionaries(
        {"whole": st.integers(0, 3), "pin": st.integers(0, 2), "bridge": st.sampled_from([0, 1])}
    ),
    st.sampled_from([None, 3]),
    st.sampled_from([0.3, "auto"]),
)
def test_every_text_is_whole_or_its_own_sentences_in_order(requests, options, keep, excerpt):
    weaver = Weaver(excerpt=excerpt, keep=keep, **options)
    for found, query in requests:
        items = [town(name) for name in found[:5]]
        weaver.record(plan := weaver.plan(items, query=query, allow=True))
        assert set(items[: options["whole"]]) <= set(plan.texts)
        assert len(set(plan.chunks)) == len(plan.chunks)
        for chunk, rank, text in zip(plan.chunks, plan.order, plan.texts, strict=True):
            assert text == chunk or (MARK in text and rank is not None)
            places = [chunk.index(part.strip()) for part in text.split(MARK) if part.strip()]
            assert places == sorted(places)
        assert set(items[:keep]) <= set(plan.chunks)
    assert weaver.stats().errors == 0
