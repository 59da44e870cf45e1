"""What the demo asks, and about which text."""

import random
import textwrap
from importlib.resources import files

from weaver.errors import WeaverError
from weaver.rag.index import Index
from weaver.rag.passages import Passage, split

# Model-written: a few topics, each asked in several ways, as on a help desk.
_TEXT = (files("weaver.rag") / "questions.txt").read_text("utf-8")
_TOPICS = [topic.splitlines() for topic in _TEXT.split("\n\n")]
QUESTIONS = [question for topic in _TOPICS for question in topic]

_LONGEST_PAGE = 15_000
"""Characters. The few longer pages are half of the text, and much of them repeats the others."""


def python_reference() -> list[Passage]:
    """Return the shorter pages of the language reference that ships with Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise WeaverError("this Python has no pydoc_data; pass --docs DIR") from None
    pages = sorted(page for page in topics.items() if len(page[1]) < _LONGEST_PAGE)
    passages = (passage for name, text in pages for passage in split(text, name))
    return list({passage.text: passage for passage in passages}.values())


def questions_about(passages: list[Passage], index: Index) -> list[str]:
    """Make questions in the same pattern from the first words of passages that are alike."""
    seeds = random.Random(0).sample(passages, min(len(_TOPICS), len(passages)))
    topics = [index.search(seed.text, len(_TOPICS[0])) for seed in seeds]
    openings = (
        textwrap.shorten(passage.text.lstrip("#>*- "), 80, placeholder="") or passage.text[:40]
        for topic in topics
        for passage in topic
    )
    return [f'What do the sources say about "{words}"?' for words in dict.fromkeys(openings)]
