"""Prompts as Open WebUI 0.12 and RAGFlow lay them out. The wording around the chunks is ours."""

from tests.support import passage
from weaver.rewrite.labels import key_line, new_label

A, B, C, D = map(passage, "ABCD")


def webui(documents, ids=None, question="Why?"):
    ids = ids or range(1, len(documents) + 1)
    pairs = zip(ids, documents, strict=True)
    sources = "\n".join(f'<source id="{n}" name="notes.md">{text}</source>' for n, text in pairs)
    rules = 'Cite as [1] if a <source> tag has an id, as in <source id="1">.'
    return f"{rules}\n\n<context>\n{sources}\n</context>\n\n{question}"


def woven(documents, order, ids=None, question="Why?"):
    """Return `webui` of the documents as weaver sends it, in that order and with its own labels."""
    own = {text: new_label(text, "notes.md", ()) for text in documents}
    ids = ids or range(1, len(documents) + 1)
    key = key_line(dict(zip(own.values(), map(str, ids), strict=True)))
    text = webui(order, [own[text] for text in order], question)
    return text.replace("</context>", f"</context>\n{key}")


def ragflow(documents):
    heads = (f"\nID: {n}\n├── Title: notes.md\n└── Content:\n" for n in range(len(documents)))
    chunks = "\n\n------\n\n".join(map(str.__add__, heads, documents))
    rules = (
        "Cite as [ID:i].\n<context>\nID: 45\n└── Content: A sample.\n\nID: 46\n└── Content:\nMore."
    )
    return f"Here is what we know:\n\n------\n{chunks}\nThat is all.\n{rules}"


def tagged(documents, question="Why?"):
    return "".join(f"<doc>{text}</doc>\n" for text in documents) + question


def chat(*contents, **fields):
    """The user and the assistant take turns."""
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"model": "m", "messages": messages, **fields}


def anything(documents):
    """AnythingLLM's system message."""
    marked = (f"[CONTEXT {n}]:\n{text}\n[END CONTEXT {n}]\n\n" for n, text in enumerate(documents))
    return "Answer from these.\nContext:\n" + "".join(marked)


def ragflow_agent(documents):
    """An id belongs to its chunk, and is no rank."""
    head = "\nID: {}\n├── Title: notes.md\n├── URL: u\n└── Content:\n"
    return "\n".join(head.format(7 * ord(text[8]) % 500) + text for text in documents)


def instructed(system, *contents, **fields):
    body = chat(*contents, **fields)
    return body | {"messages": [{"role": "system", "content": system}, *body["messages"]]}
