import contextlib
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.excerpts.test_sentences import TEXTS, split
from tests.work import lines
from weaver import Weaver
from weaver.core.cuts import EMPTIED
from weaver.errors import LoggableError, NothingToGoOn, SettingsError
from weaver.excerpts import chunks, render
from weaver.excerpts.cutter import MAX_CHARACTERS, Cutter

# A question, and sentences of which the third answers it.
CASES = {
    "English": (
        "Who designed the bridges?",
        "The town lies on a river. |Its market opens on Fridays. |Brunel made the design of the"
        " bridge. |Wool was the main trade. |A summary of its history hangs in the hall.",
    ),
    "Korean": (
        "다리를 설계한 사람은 누구인가?",
        "이 마을은 강가에 있다. |시장은 금요일마다 열린다. |다리는 브루넬이 설계했다. "
        "|양모가 주요 산업이었다. |겨울에는 눈이 많이 온다.",
    ),
    "Japanese": (
        "橋を設計したのは誰ですか",
        "この町は川のそばにある。|市場は金曜日に開かれる。|橋はブルネルが設計した。"
        "|羊毛が主な産業だった。|冬には雪が多く降る。",
    ),
    "Chinese": (
        "大桥是谁设计的",
        "这个小镇位于河边。|市场每周五开放。|布鲁内尔设计了大桥。|羊毛曾是主要的产业。|冬天经常下大雪。",
    ),
    "Russian": (
        "Кто спроектировал мосты?",
        "Город стоит на реке. |Рынок открыт по пятницам. |Мост спроектирован Брюнелем. "
        "|Шерсть была главным товаром. |Зимой идёт много снега.",
    ),
    "German": (
        "Wer hat die Brücke gebaut?",
        "Die Stadt liegt am Fluss. |Der Markt ist freitags offen. |Brunel baute die Brücken. "
        "|Wolle war das wichtigste Gut. |Im Winter fällt viel Schnee.",
    ),
}
TOWNS = {name: text.replace("|", "") for name, (_, text) in CASES.items()}
QUERY, TOWN = CASES["English"][0], TOWNS["English"]
ANSWER = "Brunel made the design of the bridge."


def excerpts(query, texts, ranks=None, share=0.3, scorer=None):
    cuts = Cutter(share, scorer).cut(query, texts, ranks or range(len(texts)))
    return [render(text, cuts[n]) if n in cuts else text for n, text in enumerate(texts)]


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_kept_in_any_script(name):
    query, marked = CASES[name]
    assert excerpts(query, [TOWNS[name]]) == [f"[…] {marked.split('|')[2].strip()} […]"]


@pytest.mark.parametrize("asked", CASES)
def test_only_chunks_in_the_language_of_the_query_are_cut(asked):
    query = f"{CASES[asked][0]} Brunel"
    texts = {name: f"{text} Brunel" for name, text in TOWNS.items()}
    cuts = Cutter(0.3, None).cut(query, [*texts.values()], range(len(texts)))
    assert [[*texts][rank] for rank in cuts] == [asked]
    del texts[asked]
    with pytest.raises(NothingToGoOn, match="another language"):
        excerpts(query, [*texts.values()])


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("Summarise this", "English"),
        ("Give me a summary of the town and its bridge", "English"),
        ("Who designed the bridge?\nTL;DR please", "English"),
        ("List all bridges of the town. How many are there?", "English"),
        ("Which bridges does the town have? Name every one.", "English"),
        ("Nenne alle Brücken der Stadt", "German"),
        ("列出小镇的所有大桥", "Chinese"),
        ("What is this about?", "English"),
        ("Explain photosynthesis", "English"),
        ("När föddes Brunel?", "English"),
        (" ", "English"),
        ("이 마을과 다리를 요약해 줘", "Korean"),
        ("この町について要約して", "Japanese"),
        ("请总结这个小镇的情况", "Chinese"),
    ],
)
def test_with_nothing_to_go_on_nothing_is_cut(query, name):
    assert Weaver(excerpt=0.3, whole=0).reorder([TOWNS[name]], query=query) == [TOWNS[name]]


@pytest.mark.parametrize("query", ["年假几天？", "年假多少天", "请问年假有多少天呢"])  # noqa: RUF001
def test_a_short_question_in_chinese_is_cut_for(query):
    answer = "员工每年享有二十五天带薪假期。"
    assert excerpts(query, [f"{TOWNS['Chinese']}{answer}"], share=0.25) == [f"[…] {answer}"]


def test_the_second_hop_is_found_by_its_heading_which_is_kept():
    rest = (
        "Little else is known. Some letters survive. A street has the name. Nothing more is said."
    )
    texts = [
        "Clifton Bridge\n\nThe Clifton Bridge was designed by Isambard Brunel.",
        f"John Rennie\n\nHe came from East Linton. {rest}",
        f"Isambard Brunel\n\nHe came from Portsmouth. {rest}",
    ]
    query = "What is the birthplace of the designer of the Clifton Bridge?"
    _, other, hop = excerpts(query, texts, [1, 2], share=0.25)
    assert hop.startswith("Isambard Brunel\n\nHe came from Portsmouth.")
    assert other == "[…]"


def test_a_follow_up_counts_for_more_than_the_question_before():
    (text,) = excerpts("Where is the river?\nAnd wool?", [TOWN], share=0.2)
    assert text == "[…] Wool was the main trade. […]"


def test_a_table_that_answers_is_kept_whole_though_it_is_larger_than_the_share():
    table = "Tolls:\n\n| vehicle | toll |\n|---|---|\n" + "| cart | 2 |\n" * 30 + "| lorry | 9 |"
    (text,) = excerpts("What is the toll for a lorry?", [f"{TOWN}\n\n{table}\n\n{TOWN}"])
    assert text == f"[…]\n\n{table}\n\n[…]"


@pytest.mark.parametrize("share", [0.1, 0.3, 0.7])
def test_the_share_is_of_the_cut_chunks_together(share):
    texts = [f"{TOWN} " * 10, "It often rains in the hills. " * 40, TOWN]
    cuts = Cutter(share, None).cut(QUERY, texts, [0, 1])
    kept = sum(b - a for rank in (0, 1) for a, b in cuts.get(rank, [(0, len(texts[rank]))]))
    assert 2 not in cuts
    assert kept / len(texts[0] + texts[1]) == pytest.approx(share, abs=0.03)


@given(TEXTS, st.lists(TEXTS, max_size=4), st.floats(0, 1))
def test_any_text_is_cut_only_between_its_units(query, texts, share):
    texts = [f"{text}\n{TOWN}" if n % 2 else text for n, text in enumerate(texts)]
    with contextlib.suppress(NothingToGoOn):
        for rank, spans in Cutter(share, None).cut(query + QUERY, texts, range(len(texts))).items():
            edges = [edge for span in spans for edge in span]
            assert edges == sorted(edges)
            units = {edge for unit in split(texts[rank]) for edge in unit}
            assert spans == EMPTIED or set(edges) <= units


def test_a_chunk_is_split_once(monkeypatch):
    seen = []
    real = chunks.split
    monkeypatch.setattr(chunks, "split", lambda text, *more: seen.append(text) or real(text, *more))
    cutter = Cutter(0.3, None)
    assert cutter.cut(QUERY, [TOWN], [0]) != cutter.cut("Which river?", [TOWN], [0])
    assert seen == [TOWN]


@pytest.mark.parametrize("name", ["English", "Chinese"])
def test_the_cache_keeps_to_its_bytes(name):
    cache = chunks.ChunkCache(100_000)
    cache.get(TOWNS[name])
    tracemalloc.start()
    try:
        for number in range(100):
            cache.get(f"{number} {TOWNS[name]}")
        assert 20_000 < tracemalloc.get_traced_memory()[0] < 110_000
    finally:
        tracemalloc.stop()
    assert len(cache.get(f"{TOWNS[name]} " * 200).spans) == 1000  # too large to be held


@pytest.mark.parametrize("piece", ["It is. ", "Why? ", "Ann: Not so.\n", "A heading\n\n"])
def test_sentences_that_all_need_each_other_take_linear_work(piece):
    def work(times):
        text = f"The river runs. {piece * times}"
        return lines(lambda: Cutter("auto", None).cut("Where is the river?", [text], [0]))

    assert work(1000) < 15 * work(100)


def test_a_request_past_the_limit_is_refused():
    with pytest.raises(LoggableError, match="over 1,000,000 characters"):
        excerpts(QUERY, ["a" * MAX_CHARACTERS])


def test_a_function_scores_the_sentences_in_any_language():
    def scorer(query, sentences):
        assert (query, len(sentences)) == (CASES["Korean"][0], 5)
        return [-1 - ("Wool" not in sentence) for sentence in sentences]

    texts = excerpts(CASES["Korean"][0], ["Whole. Text.", TOWN], [1], 0.2, scorer)
    assert texts == ["Whole. Text.", "[…] Wool was the main trade. […]"]
    with pytest.raises(NothingToGoOn):
        excerpts("Summarise this", [TOWN], scorer=scorer)


@pytest.mark.parametrize(
    ("scorer", "logged"),
    [
        (lambda query, _: {}[query], "raised KeyError"),
        (lambda *_: None, "list of numbers"),
        (lambda *_: [1, 2], "2 scores for 5 sentences"),
        (lambda *_: [1, 2, 3, 4, math.nan], "NaN"),
        (lambda *_: [0] * 5, ""),
    ],
)
def test_a_scorer_that_fails_leaves_the_chunks_whole(scorer, logged, caplog):
    assert Weaver(excerpt=0.3, whole=0, scorer=scorer).reorder([TOWN], query=QUERY) == [TOWN]
    assert logged in caplog.text
    assert "bridge" not in caplog.text


@pytest.mark.slow
def test_a_cross_encoder_needs_no_shared_words(tmp_path):
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    for scorer in name, CrossEncoder(name):
        weaver = Weaver(excerpt=0.3, whole=0, scorer=scorer)
        assert weaver.reorder([TOWN], query="Which architect planned it?") == [f"[…] {ANSWER} […]"]
    with pytest.raises(SettingsError, match="cannot load the scorer"):
        Weaver(excerpt=0.3, scorer=tmp_path)
