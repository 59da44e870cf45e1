import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from weaver.excerpts import MARK, render
from weaver.excerpts.chunks import AnalyzedChunk

BLOCKS = {
    "table": "| plan | price |\n|---|---|\n| Basic. Small. | 5 |\n| Pro | 9 |",
    "tabs": "plan\tprice\nBasic. Small.\t5",
    "list": "- Stop it. Wait.\n- Start it.\n  Then look.\n\n- Done.",
    "numbered": "1. Stop it. Wait.\n2. Run:\n   ```\nx = 1\n\nY = 2\n   ```\n3. Done.",
    "Japanese list": "・止める。待つ。\n・始める。",
    "fence": "```python\nx = a.B. C\n\n# Done. Next.\n```",
    "nested fence": "````\n```\nA. B.\n```\n````",
    "indented": "    x = 1. Y\n\n    Z = 2",
    "HTML": "<table>\n<tr><td>One. Two.</td></tr>\n\n<tr><td>Three</td></tr>\n</table>",
}
PIECES = [
    *'aA1.!?。 \t\n\r|-"漢ก\u0301\x1c\u2028\ud800',
    "```",
    "<pre>",
    "Dr.",
    "# ",
    *"(){}:",
    "    ",
    "[1]",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=40).map("".join) | st.text()


def split(text):
    return AnalyzedChunk(text).spans if text.strip() else []


def units(text):
    return [text[start:end] for start, end in split(text)]


@pytest.mark.parametrize(
    "marked",
    [
        "It rained. ¦Did it stop? ¦No!",
        'Dr. J. R. Smith paid $3.50 at a.com, e.g. on Jan. 5. ¦"We go." ¦He went.[2] ¦We did too.',
        "서울은 수도이다. ¦인구는 9.4백만 명이다. ¦어디에 있는가?",
        "東京は首都です。¦彼は「行こう。」と言った。¦円周率は3.14です。",
        "北京是首都。¦它在哪里？¦在北方！",  # noqa: RUF001
        "दिल्ली राजधानी है। ¦यह बड़ा है।",
        "أين القاهرة؟ ¦هي في مصر.",
        "Это Москва. ¦Она большая.",
        "กรุงเทพมหานครเป็นเมืองหลวง" * 4 + " เชียงใหม่อยู่ทางเหนือ ของประเทศ",  # a space is in doubt
        "A line that was wrapped at a fixed width goes\non in the next one. ¦Then it ends.",
        "A heading\r\n\r\n¦Its text is a good deal longer.",
    ],
)
def test_sentences_in_any_script(marked):
    assert units(marked.replace("¦", "")) == [each.strip() for each in marked.split("¦")]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_block_is_one_unit_with_its_introduction(block, newline):
    text = f"It rained. See this:\n\n{block}\n\nIt stopped. It froze.".replace("\n", newline)
    whole = f"See this:\n\n{block}".replace("\n", newline)
    assert units(text) == ["It rained.", whole, "It stopped.", "It froze."]


def test_a_fence_that_the_chunker_left_open_runs_to_the_end():
    assert units("```\nOne. Two.\n\nThree.") == ["```\nOne. Two.\n\nThree."]


@pytest.mark.parametrize("name", ["table", "list", "fence"])
def test_the_marks_do_not_join_a_block(name):
    text = f"It rained. See this:\n\n{BLOCKS[name]}\n\nIt stopped. It froze."
    html = MarkdownIt().enable("table").render
    assert html(BLOCKS[name]) in html(render(text, (split(text)[1],)))


@given(TEXTS)
def test_units_are_in_order_and_leave_out_only_white_space(text):
    spans = split(text)
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(edges)
    assert all(text[start:end].strip() for start, end in spans)
    assert "".join("".join(units(text)).split()) == "".join(text.split())


def test_each_gap_is_marked():
    text = "One. Two. Three. Four."
    assert render(text, ((5, 9),)) == f"{MARK} Two. {MARK}"
    assert render(text, ((0, 4), (17, 22))) == f"One. {MARK} Four."
    assert render(f"One. {MARK}", ((0, 4),)) != f"One. {MARK}"
