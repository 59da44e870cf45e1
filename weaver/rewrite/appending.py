"""The steps of `append_only`. A chat's documents stay in the user's turn that they came with, so
that each prompt extends the last one and its answer.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from weaver.formats.transcript import (
    Document,
    Hashed,
    Layout,
    Mark,
    Opaque,
    Part,
    Run,
    Transcript,
    Turn,
    words_of,
)
from weaver.rewrite.earlier import Earlier
from weaver.rewrite.labels import numbers_in, texts_of
from weaver.rewrite.text import characters, joined, turn_parts

_OPENING, _CLOSING = "<documents>\n", "\n</documents>"
_ELSEWHERE = "(The documents come with the user's messages, in <documents> tags.)"
"""It takes their place in the instructions."""
_LEAD = 80
"""Characters. A later system message with no more beside its documents only carries them."""
_INSTRUCTION = 300
_LINES = 6
"""At each end of a turn, of which one is taken to end the question."""
_LINE_LEAD = re.compile(r"[^:\n]{1,24}:\s*")
_LONG_TEMPLATE = 400
_QUOTED = 40
_LONGEST_TEMPLATE = 200_000
_BEFORE_QUESTION = re.compile(r"""(?:\A|[\n:\uff1a>"\]])\s*+\Z""")
_AFTER_QUESTION = re.compile(r"""[ \t]*+(?:\Z|[\r\n<"])""")


class ChatRequest(NamedTuple):
    """A request whose documents could be kept."""

    prompt: Transcript
    """With them in the user's last turn."""
    asked: int
    """That turn's index."""
    question: tuple[Part, ...] | None = None
    """That turn as the client sent it, if the documents were in another."""

    @property
    def run(self) -> Run:
        run = self.prompt.turns[self.asked].run
        assert run is not None
        return run

    def words(self) -> str:
        """Return what the user's turn says besides the documents."""
        turn = self.prompt.turns[self.asked]
        return _lines(self.question) if self.question else around_documents(turn)


class Conversation(NamedTuple):
    """A chat's last prompt, as far as the client's next one will lack it."""

    name: bytes
    turns: Mapping[int, Turn]
    asked: int
    words: str
    is_bare: bool
    """Whether those words are the user's alone, with no template."""
    earlier: Earlier
    """The documents in those turns."""
    answer: tuple[str, str] = ("", "")
    """As the client got it, and as the model wrote it."""


def chat_of(came: Transcript) -> ChatRequest | None:
    """Return None unless the documents are new with this question, and can stand in its turn.

    A tool's results stay in a history without weaver's help.
    """
    turns = came.turns
    holders = [index for index, _ in came.runs() if turns[index].role != "tool"]
    asked = max(user_turns(turns), default=None)
    if len(holders) != 1 or asked is None or any(turn.unclear or turn.listed for turn in turns):
        return None
    (index,) = holders
    holder, target = turns[index], turns[asked]
    assert holder.run is not None
    if _has_other_labels(holder.run):
        return None
    if index == asked:
        return ChatRequest(came, asked)
    if holder.run.spans_parts or target.run or not words_of(target.before):
        return None
    if _only_carries(holder, index, asked):
        merged = _opened_by(target, holder.before, holder.run, holder.after)
        rest = (*turns[:index], *turns[index + 1 : asked], merged, *turns[asked + 1 :])
        prompt = came._replace(turns=rest, dropped=holder.paths[0][:2])
        return ChatRequest(prompt, asked - 1, target.before)
    if not all(turn.instructs for turn in turns[: index + 1]):
        return None
    before, run, after = _without_strangers(holder.run)
    words = *holder.before, *before, _ELSEWHERE, *after, *holder.after
    left = holder._replace(before=words, run=None, after=())
    run = run._replace(
        opening=joined([_OPENING, run.opening]), closing=joined([run.closing, _CLOSING])
    )
    changed = {index: left, asked: _opened_by(target, (), run, ())}
    return ChatRequest(came.with_turns(changed), asked, target.before)


def _without_strangers(run: Run) -> tuple[tuple[Part, ...], Run, tuple[Part, ...]]:
    """Where only white space joins documents, a short text at either end may be an instruction for
    this user, which must stay one. It shows by being new, beside a text that is known to end there.
    """
    if not run.guessed:
        return (), run, ()
    documents, gaps = run.documents, run.gaps
    before: tuple[Part, ...] = ()
    after: tuple[Part, ...] = ()
    first = _strangers(documents, [each.follows for each in documents[1:]])
    if first:
        pairs = zip(documents[:first], gaps, strict=False)
        before = tuple(part for each, gap in pairs for part in (each.written, *gap))
        documents = documents[first]._replace(follows=False), *documents[first + 1 :]
        gaps = gaps[first:]
    last = _strangers(documents[::-1], [each.follows for each in documents[:0:-1]])
    if last:
        pairs = zip(documents[-last:], gaps[-last:], strict=True)
        after = tuple(part for each, gap in pairs for part in (*gap, each.written))
        documents, gaps = documents[:-last], gaps[:-last]
    return before, run._replace(documents=documents, gaps=gaps), after


def _strangers(inwards: Sequence[Document], are_tied: Sequence[bool]) -> int:
    """Count them from one end. `are_tied` tells of each whether it may belong to the next."""
    length = 0
    for count, (document, inner) in enumerate(pairwise(inwards), 1):
        length += characters(document.text)
        if not document.unseen or length > _INSTRUCTION:
            break
        if not (inner.unseen and are_tied[count - 1]):
            return count
    return 0


def _has_other_labels(run: Run) -> bool:
    """Open WebUI's empty sources have the client's, which would mean others in a later turn."""
    return run.labelled and not run.echoes and re.search(r"\d", run.closing) is not None


def _only_carries(turn: Turn, index: int, asked: int) -> bool:
    """Tell whether it is a message that is only there for the documents."""
    parts = *turn.before, *turn.after
    is_text = len(turn.paths) == 1 and len(words_of(parts)) == len(parts)
    if not (is_text and turn.paths[0][0] in ("messages", "input")):
        return False
    if turn.role == "user":
        return index == asked - 1
    is_known = turn.run is not None and not turn.run.guessed
    return 0 < index < asked and is_known and characters(joined(parts)) <= _LEAD


def _opened_by(turn: Turn, before: tuple[Part, ...], run: Run, after: tuple[Part, ...]) -> Turn:
    """Start a turn's first text with those parts."""
    start = next(n for n, part in enumerate(turn.before) if isinstance(part, str))
    before = *turn.before[:start], *before
    after = *after, "\n\n", *turn.before[start:]
    return turn._replace(before=before, run=run, after=after)


def user_turns(turns: Sequence[Turn]) -> list[int]:
    """Return their indexes."""
    return [index for index, turn in enumerate(turns) if turn.role == "user"]


def answer_before(prompt: Transcript, asked: int) -> str | None:
    """Return the words of the last answer before that turn, if there is one."""
    earlier = (turn for turn in reversed(prompt.turns[:asked]) if turn.role == "assistant")
    return next((joined(words_of(turn.before)) for turn in earlier), None)


def answers(prompt: Transcript, asked: int) -> Iterator[tuple[int, str]]:
    """Yield the texts of the history's answers, latest first, each with its question's index."""
    texts: list[str] = []
    for index in reversed(range(asked)):
        turn = prompt.turns[index]
        if turn.role == "assistant":
            texts += reversed(words_of(turn.before))
        elif turn.role == "user":
            yield from ((index, said(text)) for text in texts)
            texts = []


def said(answer: str) -> str:
    """Return what every client keeps of an answer. Some drop the reasoning that it starts with."""
    return answer if isinstance(answer, Hashed) else answer.rpartition("</think>")[2].strip()


def fits(kept: Conversation, chat: ChatRequest) -> bool:
    """Tell whether the history has the user's words as they were."""
    turns = chat.prompt.turns
    if not all(_can_replace(turn, turns[index]) for index, turn in kept.turns.items()):
        return False
    question = _lines(turns[kept.asked].before)
    if isinstance(question, Hashed):
        return True
    if kept.is_bare:
        return question.strip() == kept.words.strip()
    return _is_in_template(question.strip(), kept.words, chat.words())


def _lines(parts: Sequence[Part]) -> str:
    """Return the words, with each text part on a line of its own."""
    return joined(words_of(tuple("\n" if part is Mark.BREAK else part for part in parts)))


def _can_replace(kept: Turn, present: Turn) -> bool:
    """It needs as many text parts, or a plain string, for which a list of parts can stand."""
    others, theirs = (
        [part for part in (*turn.before, *turn.after) if isinstance(part, Opaque)]
        for turn in (kept, present)
    )
    is_string = [path[-1] for path in present.paths] == ["content"]
    return others == theirs and (is_string or _part_count(kept) == len(present.paths))


def _part_count(turn: Turn) -> int:
    return turn_parts(turn).count(Mark.BREAK) + 1 if turn.paths else 0


def endings(words: str) -> set[str]:
    """Return each line that may end the question in those words, as a history would have it."""
    lines = list(filter(None, map(str.strip, words.split("\n"))))
    ends = {*lines[:_LINES], *lines[-_LINES:]}
    return ends | {line[lead.end() :] for line in ends if (lead := _LINE_LEAD.match(line))}


def last_line(turn: Turn) -> str:
    return _lines(turn.before).strip().rpartition("\n")[2].strip()


def around_documents(turn: Turn) -> str:
    return _lines((*turn.before, "\n", *turn.after))


def _is_in_template(question: str, then: str, now: str) -> bool:
    """Tell whether all else that was sent with a question is also around the present one."""
    if not question or len(then) > _LONGEST_TEMPLATE:
        return False
    start = _shared_start(then, now)
    end = _shared_start(then[::-1], now[::-1])
    at = then.find(question, max(len(then) - end - len(question), 0), start + len(question))
    pieces = [then[:at], then[at + len(question) :]]
    if at < 0:  # some templates ask it twice
        pieces = then.split(question)
        length = (len(now) - sum(map(len, pieces))) // max(len(pieces) - 1, 1)
        if len(pieces) < 3 or now[len(pieces[0]) :][:length].join(pieces) != now:
            return False
    # Two questions may begin or end alike, so what is left over must not be a part of one.
    return all(
        _BEFORE_QUESTION.search(before[-_LEAD:]) and _AFTER_QUESTION.match(after)
        for before, after in pairwise(pieces)
    )


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def has_label_of(kept: Conversation, prompt: Transcript) -> bool:
    """Tell whether the client's request has a number that is a kept document's label."""
    labels = {each.own_label for each in kept.earlier.documents} - {""}
    return bool(labels) and not labels.isdisjoint(numbers_in(texts_of(prompt)))


def extended(chat: ChatRequest, kept: Conversation) -> Transcript:
    """Return the prompt with the earlier turns as they were sent."""
    prompt = chat.prompt
    turns = {
        index: turn._replace(paths=prompt.turns[index].paths, name=prompt.turns[index].name)
        for index, turn in kept.turns.items()
    }
    for index in range(kept.asked + 1, chat.asked):
        if prompt.turns[index].role == "user":
            break
        turns[index] = _as_written(prompt.turns[index], *kept.answer)
    runs = {index: turn.run for index, turn in kept.turns.items() if turn.run}
    last = max(runs)
    is_unchanged = _own(runs[last]) == _own(chat.run) and not runs[last].choice.cuts
    if chat.question and is_unchanged and not prompt.dropped:
        del runs[last]
        turns[chat.asked] = prompt.turns[chat.asked]._replace(
            before=chat.question, run=None, after=()
        )
    else:
        turn = _without_template(prompt.turns[chat.asked], kept, prompt.turns[kept.asked])
        turns[chat.asked] = turn._replace(run=_continuing(chat.run, kept))
    return prompt.with_turns(turns).with_runs({n: _not_retrieved(run) for n, run in runs.items()})


def _without_template(turn: Turn, kept: Conversation, asked: Turn) -> Turn:
    """A long template before the documents becomes a pointer too, but for the lines that lead to
    them. It is not the user's, since the history's question, `asked`, has come without it.
    """
    template = _lines(turn.before)
    if kept.is_bare or len(turn.before) != 1 or isinstance(template, Hashed):
        return turn
    is_repeated = any(each.before == turn.before for each in kept.turns.values())
    asks_after = _lines(asked.before).strip() in kept.words.removeprefix(template)
    is_template = kept.words.startswith(template) and asks_after
    if not (is_template and is_repeated and len(template) >= _LONG_TEMPLATE):
        return turn
    lead = template.rpartition("\n\n")[2]
    opening = " ".join(template[:_QUOTED].split())
    pointer = f'(Follow the instructions above that begin: "{opening}…")\n\n'
    return turn._replace(before=(pointer + lead * (len(lead) <= _LEAD),))


def _as_written(turn: Turn, theirs: str, own: str) -> Turn:
    if turn.role != "assistant" or theirs == own:
        return turn
    parts = (
        own.join(part.rsplit(theirs, 1)) if isinstance(part, str) and said(part) == theirs else part
        for part in turn.before
    )
    return turn._replace(before=tuple(parts))


def _own(run: Run) -> list[tuple[str, str, str]]:
    return [(each.text, each.heading, each.label) for each in run.documents if not each.added]


def _continuing(run: Run, kept: Conversation) -> Run:
    """A document that comes again has the label that it had."""
    labels = kept.earlier.labels(run.documents)
    documents = (
        document._replace(own_label=label if run.labelled else "")
        for document, label in zip(run.documents, labels, strict=True)
    )
    return run._replace(documents=tuple(documents), continues=True).choose(layout=Layout.AS_SENT)


def _not_retrieved(run: Run) -> Run:
    return run._replace(documents=tuple(each._replace(added=True) for each in run.documents))


def conversation_of(name: bytes, chat: ChatRequest, sent: Transcript) -> Conversation | None:
    """Return what to keep of a prompt. One with the client's labels cannot be sent again."""
    if len(sent.turns) != len(chat.prompt.turns):
        return None
    turns = {}
    for index, turn in enumerate(sent.turns[: chat.asked + 1]):
        if turn.role == "tool" or turn.instructs:
            continue
        if turn.run and turn.run.labelled and not turn.run.choice.relabelled:
            return None
        if turn.run:
            turns[index] = turn._replace(run=turn.run.choose(layout=Layout.AS_SENT))
        elif index == chat.asked or turn.before != chat.prompt.turns[index].before:
            turns[index] = turn
    earlier = Earlier(turn.run.documents for turn in turns.values() if turn.run)
    return Conversation(name, turns, chat.asked, chat.words(), chat.question is not None, earlier)
