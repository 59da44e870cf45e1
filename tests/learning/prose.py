"""Seeded prose, a retriever over it, and the bodies of requests."""

import functools
import gc
import json
import random
from itertools import product
from types import FunctionType, MethodType, ModuleType

RULES = "You answer staff questions. Rely on the material given, and say so if it is not enough."
_WORDS = ["".join(word) for word in product("bdgklmnprstv", "aeiou", "lmnrst", "aeio")]


def sentence(rng, words=9):
    return " ".join(rng.choices(_WORDS, k=words)).capitalize() + "."


def paragraph(rng, sentences=5):
    return " ".join(sentence(rng) for _ in range(sentences))


def question(rng):
    return sentence(rng, 7)[:-1] + "?"


@functools.cache
def corpus(seed=0, size=30):
    rng = random.Random(f"corpus {seed}")
    return [{"id": f"d{n}", "title": f"f{n}x.md", "text": paragraph(rng)} for n in range(size)]


def pool(seed=0, size=30):
    return [doc["text"] for doc in corpus(seed, size)]


def retrieved(rng, seed=0, count=4):
    """Return documents that are near each other in the corpus, in any order, as a search does."""
    docs = corpus(seed)
    near = (docs * 2)[(start := rng.randrange(len(docs))) : start + 8]
    scores = sorted((round(rng.uniform(0.3, 0.95), 4) for _ in range(count)), reverse=True)
    found = zip(rng.sample(near, count), scores, strict=True)
    return [doc | {"score": score} for doc, score in found]


def searches(count, seed=0):
    rng = random.Random(seed)
    return [(question(rng), retrieved(rng, seed)) for _ in range(count)]


def bare(docs, joiner="\n\n"):
    return joiner.join(doc["text"] for doc in docs)


def chat(user, system=RULES):
    messages = [{"role": "system", "content": system}] if system else []
    return {"model": "m", "messages": [*messages, {"role": "user", "content": user}]}


def called(tool, arguments, result, id_="call_1"):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    calls = [{"id": id_, "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": id_, "content": result},
    ]


def agent(asked, result, tool="search", arguments=None):
    body = chat(asked)
    body["messages"] += called(tool, arguments or {"query": asked}, result)
    return body


def text_of(body):
    return "\n".join(message["content"] or "" for message in body["messages"])


def strings_in(root, without):
    """Yield each string that `root` keeps alive, but not through code or through `without`."""
    seen, stack = {id(root), id(without)}, [root]
    while stack:
        item = stack.pop()
        if isinstance(item, str | bytes):
            yield str(item)
        for child in gc.get_referents(item):
            is_code = isinstance(child, type | ModuleType | FunctionType | MethodType)
            if id(child) not in seen and not is_code:
                seen.add(id(child))
                stack.append(child)
