"""Real frameworks, with their own prompts, before a real `weaver serve --auto`."""

import random

import pytest

from eval.applications.data import Data, Passage
from eval.applications.frameworks import APPLICATIONS
from eval.applications.measure import measure

pytestmark = pytest.mark.slow

TOPICS, PER_TOPIC = 12, 3
SYLLABLES = "ba", "de", "ki", "lo", "mu", "na", "po", "ri", "su", "te"


def sentence(chance):
    words = ("".join(chance.choices(SYLLABLES, k=chance.randint(1, 4))) for _ in range(12))
    return " ".join(words).capitalize() + "."


def library(questions):
    """Each question finds its topic's passages, in an order of its own, and two others."""
    chance = random.Random(0)
    texts = [" ".join(sentence(chance) for _ in range(6)) for _ in range(TOPICS * PER_TOPIC)]
    found = {}
    for _ in range(questions):
        topic = chance.randrange(TOPICS)
        hits = chance.sample(texts[topic::TOPICS], PER_TOPIC)
        hits += chance.sample([text for text in texts if text not in hits], 2)
        found[sentence(chance).replace(".", "?")] = [
            Passage(source=f"{texts.index(text)}.md", text=text, score=chance.random() - rank)
            for rank, text in enumerate(hits)
        ]
    return Data(list(found), found)


def check(name, questions=80):
    result = measure(APPLICATIONS[name], library(questions))
    assert result.learned, result.log
    assert result.counts["whole"] == result.counts["passages"] >= 2 * questions
    return result


@pytest.mark.parametrize(
    "name",
    [
        "langchain_chain",
        "langchain_tool",
        "llamaindex_query",
        "llamaindex_chat",
        "haystack_pipeline",
        "dspy_rag_chat",
        "mcp_agent",
    ],
)
def test_the_layout_is_learned_and_saves_tokens_with_texts_whole(name):
    assert check(name).saving > 0


def test_two_passages_a_question_are_enough_in_the_end():
    assert check("llamaindex_query_top2", questions=160).saving > 0


def test_the_citation_engine_saves_tokens_and_cites_the_right_passages():
    result = check("llamaindex_citation")
    assert result.saving > 0
    assert result.counts["right"] == result.counts["citations"] == 80


def test_dspy_is_told_why_its_default_api_saves_nothing():
    result = check("dspy_rag")
    assert result.saving == 0
    assert "store=false" in result.log
