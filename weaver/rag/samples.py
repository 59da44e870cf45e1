"""What the demo asks, and about which text."""

import random
import textwrap

from weaver.errors import WeaverError
from weaver.rag.index import Index
from weaver.rag.passages import Passage, split

# Model-written: a few topics, each asked in several ways, as on a help desk.
_TEXT = """\
When is the finally clause of a try statement executed?
What happens if a finally clause has a return statement?
Does finally run when the try block returns?
What happens to an exception when the finally clause runs?
Is the finally clause executed after break or continue?
Which return value wins, the one in try or the one in finally?

What does __slots__ do?
Can an instance with __slots__ get new attributes?
How does __slots__ save memory?
Are __slots__ inherited by subclasses?
Do instances of a class with __slots__ have a __dict__?
Can a class that defines __slots__ support weak references?

What is a context manager?
Which methods does the with statement call?
When is the __exit__ method of a context manager called?
How can a context manager suppress an exception?
What does the __enter__ method of a context manager return?
What is the with statement used for?

What does the global statement do?
What is the difference between global and nonlocal?
When do I need the nonlocal statement?
How do I assign to a global variable inside a function?
What happens if a name is used before its global declaration?
Which scope does a nonlocal name refer to?
"""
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
