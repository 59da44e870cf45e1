"""Documents that `--split` describes."""

import re

import pytest

from tests import standin
from tests.proxy.shapes import chat
from tests.proxy.test_serve import CHAT, running
from tests.rewrite.driver import answered, conversation, key, own, proxy, texts, unlabelled
from tests.towns import HARBOUR, A, B, C, harbour
from weaver.adapters.client import Middleware
from weaver.errors import SettingsError
from weaver.settings import ProxySettings, load

NUMBERED = r"^\[(?P<label>\d{1,3})\] |(?P<end>^Question:)"
LISTED = r"^(?P<label>\d+)\. |(?P<end>^Question:)"


def written(found, form="[{n}] {text}", before="Context:\n", after="\n\nQuestion: Why?"):
    each = (form.format(n=n, text=text, name=text[:4]) for n, text in enumerate(found, 1))
    return before + "\n\n".join(each) + after


def second(pattern, first, then, **options):
    """Return the user's message as it is sent after the `first` one, and what sent it."""
    send = proxy(tag=(), relabel=None, split=pattern, **options)
    send(chat(first))
    return texts(send(chat(then)))[0], send


@pytest.mark.parametrize(
    ("pattern", "form"),
    [
        (r"^File: |(?P<end>^Question:)", "File: {name}\n{text}"),
        (r"^(?=File: )|(?P<end>^Question:)", "File: {name}\n{text}"),
        (r"^File: \w+\n«(?P<text>[^»]*)»", "File: {name}\n«{text}»"),
        (r"\n-{3}\n|(?P<end>^Question:)", "\n---\n{text}"),
    ],
)
def test_a_document_moves_with_its_header(pattern, form):
    sent, _ = second(pattern, written([A, B, C], form), written([C, A, B], form))
    assert sent == written([A, B, C], form)


def test_with_no_end_the_last_document_stays_with_what_follows_it():
    form = "File: {name}\n{text}"
    sent, _ = second("^File: ", written([A, B, C], form), written([B, A, C], form))
    assert sent == written([A, B, C], form)
    sent, _ = second("^File: ", written([A, B, C], form), written([C, B, A], form))
    assert sent.endswith(f"{A}\n\nQuestion: Why?")


def test_the_end_may_be_that_of_the_text():
    first, then = (written(found, "File: a\n{text}", after="") for found in ([A, B], [B, A]))
    sent, _ = second(r"^File:|(?P<end>\Z)", first, then)
    assert sent == first


def test_a_separator_is_for_the_results_of_named_tools_where_there_are_any():
    send = proxy(tag=(), tool="search", split=r"\n\n")
    for found in ([A, B, C], [C, B, A]):
        question = "\n\n".join(["Read.", *found, "Why?"])
        assert texts(send(chat(question))) == [question]
        sent = send(conversation("chat", ["Why?", ["\n\n".join(found)]]))
        assert texts(sent)[-1] == "\n\n".join([A, B, C])


@pytest.mark.parametrize(
    "pattern",
    [NUMBERED, r"^(?=\[(?P<label>\d+)\] )|(?P<end>^Question:)", r"^\[(?P<label>\d)\] (?P<text>.*)"],
)
def test_a_rank_becomes_weavers_label_and_is_mapped_back(pattern):
    sent, send = second(pattern, written([A, B]), written([B, A]))
    a, b = own(send)
    assert sent.startswith(f"Context:\n[{a}] {A}\n\n[{b}] {B}\n{key(send)}")
    assert unlabelled(send, sent) == f"Context:\n[2] {A}\n\n[1] {B}\n\nQuestion: Why?"
    assert answered(send, f"So [{a}].") == "So [2]."


def test_samples_before_the_documents_stay_as_they_are():
    sample = "As in:\n[1] Owls hunt.\n[2] Hawks fly.\nQuestion: Who?\nAnswer: [2]\n\nNow:\n"
    sent, send = second(NUMBERED, written([A, B], before=sample), written([B, A], before=sample))
    assert sent.startswith(f"{sample}[{own(send)[0]}] {A}")


@pytest.mark.parametrize(
    "found",
    [
        [f"{A}\n1. Stir.\n2. Bake.", B],
        [f"{A}\n1. Stir.\n2. Bake.\n3. Eat."],
        [A, f"{B}\n1. Stir.\n2. Bake."],
        ["Some recipes follow.", "Do so:\n1. Stir.\n2. Bake."],
    ],
)
def test_a_numbered_list_in_a_document_is_never_taken_for_documents(found):
    text = written(found, "{n}. {text}")
    sent, send = second(LISTED, text, text)
    assert (sent, send.last.reason) == (text, "labels")


def test_a_document_that_holds_the_end_is_not_parted():
    first, then = (
        [*found, f"{C}\nQuestion: Is it far?\nNo.", "More."] for found in ([A, B], [B, A])
    )
    sent, send = second(NUMBERED, written(first), written(then))
    assert (sent, send.last.reason) == (written(then), "ambiguous")


@pytest.mark.parametrize("pattern", [r"^(?P<text>\[(?P<label>\d)\].*)", r"^\[\d(?=(?P<text>.*))"])
def test_groups_that_overlap_or_leave_the_match_find_nothing(pattern):
    sent, send = second(pattern, written([A, B]), written([B, A]))
    assert (sent, send.last.reason) == (written([B, A]), "ambiguous")


def test_only_the_text_under_a_header_is_cut():
    text = written([A, B, C], "File: {name}\nPage: 4\n{text}", after=f"\n\nQuestion: {HARBOUR}")
    (sent,) = texts(proxy(tag=(), split=r"^File: |(?P<end>^Question:)", excerpt=0.3)(chat(text)))
    assert "File: Cadi\nPage: 4\n" in sent
    assert (harbour("Cadiz") in sent, "Trains from Cadiz" in sent) == (True, False)


def test_scores_go_behind_the_documents_in_their_new_order():
    def scored(*pairs):
        return written([f"Score: {score}\n{text}" for text, score in pairs], "File: a\n{text}")

    pattern = r"^File: |(?P<end>^Question:)"
    sent, send = second(pattern, scored((A, 0.9), (B, 0.8)), scored((B, 0.7), (A, 0.6)))
    after = "\n(In this order: Score 0.6; Score 0.7)\n\nQuestion: Why?"
    assert sent == written([A, B], "File: a\n{text}", after=after)
    assert send.last.plan.cached_tokens > 150


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("[1", "not a regular expression: unterminated character set"),
        ("a{99999999999999999999}", "not a regular expression"),
        (r"(?P<rank>\d)", "may name the groups label, text, end, but not rank"),
        ("", "matches everywhere"),
        (r"\n*", "matches everywhere"),
    ],
)
def test_a_bad_pattern_is_refused_at_the_start(pattern, words):
    with pytest.raises(SettingsError, match=re.escape(words)):
        Middleware(split=pattern)


def test_a_patterns_commas_and_spaces_survive_in_a_variable_and_in_a_file(tmp_path, monkeypatch):
    pattern, file = r"^\d{1,3}, ", tmp_path / "weaver.toml"
    for value, wanted in ((f"'{pattern}'", (pattern,)), (f"['{pattern}', 'a']", (pattern, "a"))):
        file.write_text(f"split = {value}")
        assert load(ProxySettings, file, {}).split == wanted
    monkeypatch.setenv("WEAVER_SPLIT", pattern)
    assert load(ProxySettings, None, {}).split == (pattern,)


def test_the_command_takes_a_pattern_with_a_comma():
    with (
        standin.serving({CHAT: (200, {})}) as upstream,
        running(upstream.url, "--split", NUMBERED) as served,
    ):
        for found in ([A, B], [B, A]):
            served.client.post(CHAT, json=chat(written(found))).raise_for_status()
    (sent,) = texts(upstream.seen[-1][1])
    assert sent.index(A) < sent.index(B)
