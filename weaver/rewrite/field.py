"""The `weaver` field, in which a request lists its own chunks."""

from collections.abc import Iterator
from itertools import chain

from weaver.formats.transcript import Json, Transcript, Turn, words_of
from weaver.rewrite.finders.finder import MAX_DOCUMENTS, Extent, Found, UnclearError
from weaver.rewrite.finders.lists import listed
from weaver.rewrite.memory import Memory, digest
from weaver.rewrite.text import turn_parts

NAME = "weaver"


def without(body: Json) -> Json:
    return {name: value for name, value in body.items() if name != NAME} if NAME in body else body


def find(came: Transcript, body: Json, memory: Memory) -> dict[int, Found] | str:
    """Return the chunks that this request or an earlier one has listed, by turn; or else the reason
    why the field cannot be followed.
    """
    found = {}
    if NAME in body or memory.get(digest("lists", came.context)) is not None:
        for index, text in _texts(came):
            offsets = memory.get(digest("listed", came.context, text=text)) or ()
            spans = zip(offsets[::2], offsets[1::2], strict=True)
            if offsets:
                found[index] = Found(tuple(Extent.bare(start, end) for start, end in spans))
    if body.get(NAME) is None:
        return found
    try:
        index, _, own = _given(came, body)
    except UnclearError as error:
        return str(error)
    return found | {index: own}


def remember(came: Transcript, body: Json, memory: Memory) -> None:
    """A later call has those chunks as history, and does not list them again."""
    if body.get(NAME) is not None:
        _, text, found = _given(came, body)
        offsets = chain.from_iterable((extent.start, extent.end) for extent in found.extents)
        memory.keep(digest("listed", came.context, text=text), offsets)
        memory.keep(digest("lists", came.context), ())


def _given(came: Transcript, body: Json) -> tuple[int, str, Found]:
    given = body[NAME]
    chunks = given.get("chunks") if isinstance(given, dict) and len(given) == 1 else None
    is_list = isinstance(chunks, list) and 0 < len(chunks) <= MAX_DOCUMENTS
    if chunks and is_list and all(isinstance(chunk, str) and chunk for chunk in chunks):
        for index, text in reversed(list(_texts(came))):
            if found := listed(chunks, text):
                return index, text, found
    raise UnclearError("field")


def _texts(came: Transcript) -> Iterator[tuple[int, str]]:
    for index, turn in enumerate(came.turns):
        if _may_have_chunks(turn):
            yield index, "".join(words_of(turn_parts(turn)))


def _may_have_chunks(turn: Turn) -> bool:
    is_text = turn.first_result is None and not turn.listed
    return is_text and turn.role != "assistant" and not turn.for_code
