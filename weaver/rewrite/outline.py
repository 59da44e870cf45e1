"""A transcript in the trace file: its turns and their documents, as hashes and lengths.

docs/reference/traces.md describes the fields. No object ends with a list, so that a line which a
crash cuts short does not end as a whole one does.
"""

import re
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from weaver.formats.transcript import (
    Call,
    Coding,
    Document,
    Hashed,
    Json,
    Mark,
    Markup,
    Opaque,
    Part,
    Run,
    Transcript,
    Turn,
    words_of,
)
from weaver.formats.wire import WireFormat, as_json
from weaver.planner.plan import decision_of
from weaver.rewrite.checks import acts
from weaver.rewrite.cutting import of_arguments
from weaver.rewrite.finders.fields import unscored
from weaver.rewrite.finders.finder import has_words
from weaver.rewrite.memory import digest, number
from weaver.rewrite.planning import Planned
from weaver.rewrite.rendering import MAX_CHARACTERS
from weaver.rewrite.tenants import Caller
from weaver.rewrite.text import characters, joined, tokens
from weaver.settings import ProxySettings, Settings
from weaver.telemetry.trace import WRITTEN, TraceFile

ENGINE = (
    *("cache_tokens", "block_size", "layers", "sliding_window", "layer_ratio", "retention"),
    "offload_tokens",
)
"""The settings that are recorded if they were given, or if the engine told them."""
OPTIONS = (
    *("preset", "tag", "split", "tool", "auto", "layout", "references", "relabel"),
    *("policy", "pin", "keep", "excerpt", "whole", "public_documents"),
)
"""And those that are recorded if they were given."""

_SHORTEST = 64
"""Characters in a piece of prose. A shorter one would be easier to guess from its hash."""
_LONGEST_ID = 128
_SECRET = re.compile(r"(?i)salt|api_|secret|credential|password|headers|(?:key|_token|key_id)\Z")
"""A gateway may take the upstream's keys among a body's fields."""

_Length = Annotated[int, Field(ge=0, le=4 * MAX_CHARACTERS)]
_Hash = tuple[str, _Length, _Length]
"""A text's hash, its characters and its tokens."""
_Text = _Hash | str


class Outliner:
    """Writes each request as the client sent it."""

    def __init__(self, file: TraceFile, given: Settings, own: ProxySettings) -> None:
        self._file = file
        self._with_text = given.trace_text
        self._served = {
            **own.model_dump(include={*OPTIONS}, exclude_defaults=True),
            **own.model_dump(include={"layout", "references", "relabel"}, exclude_unset=True),
            **given.model_dump(include={*OPTIONS}, exclude_defaults=True),
            **given.model_dump(include={*ENGINE}, exclude_unset=True),
            "proxy": bool(own.upstream),
        }

    def write(
        self,
        came: Transcript,
        caller: Caller,
        scope: bytes | None,
        wire: WireFormat,
        body: Json,
        reason: str,
        settings: Settings,
        planned: Planned | None,
    ) -> None:
        """`reason` says why it passed through or kept its labels, if it did."""
        asked = [_words(turn) for turn in came.turns if turn.role == "user"]
        row: Json = {
            "id": (caller.request or uuid.uuid4().hex)[:_LONGEST_ID],
            "session": self._file.digest(repr([scope, came.chat or asked[:1]])),
            "served": self._served,
            "told": settings.model_dump(
                include={*ENGINE} - self._served.keys(), exclude_unset=True
            ),
            "start": self._hashed(came.tools, str(came.start)),
            "turns": list(map(self._turn, came.turns)),
        }
        facts = {
            "hosted": settings.terms and settings.terms.kind,
            "replicas": len(settings.replicas) > 1 and len(settings.replicas),
            "caller": scope and self._file.digest(scope.hex()),
            "salted": bool(caller.tenant or body.get("cache_salt")),
            "query": self._with_text and asked and asked[-1],
            "left": reason,
        }
        row |= {name: value for name, value in facts.items() if value} | self._whole(wire, body)
        decision = decision_of(planned.plan) if planned else None
        if planned is None or decision is None:
            self._file.write(None, row)
            return
        decision.memo[WRITTEN] = row["id"]
        # In a trace a document is its text, whatever label or score stands around that.
        documents = planned.run.documents
        texts = ["\n".join(documents[rank].text for rank in unit) for unit in planned.units]
        self._file.write(replace(decision.retrieved, names=texts), row)

    def _whole(self, wire: WireFormat, body: Json) -> Json:
        """Return the fields by which `weaver quality` can send a request again, if it may."""
        if not self._with_text or acts(wire, body):
            return {}
        text = as_json({name: body[name] for name in body if not _SECRET.search(name)})
        return {"url": wire.path, "body": text} if len(text) <= MAX_CHARACTERS // 4 else {}

    def _turn(self, turn: Turn) -> Json:
        run = turn.run if turn.run and turn.run.documents else None
        around = (turn.run.opening, turn.run.closing) if turn.run else ("", "")
        before = joined([*words_of(turn.before), around[0]])
        after = joined([around[1], *words_of(turn.after)])
        row: Json = {"text": self._prose(turn, before if run else before + after)}
        if run:
            row["documents"] = [self._document(each, run.coding) for each in run.documents]
            row["after"] = self._prose(turn, after)
        others = [part for part in (*turn.before, *turn.after) if isinstance(part, Opaque)]
        if others:
            row["other"] = self._hashed(joined(others))
        query = of_arguments(turn.call.arguments) if self._with_text and run and turn.call else ""
        first_parts = turn.before if run else turn.before[:1]
        in_parts = len(words_of(first_parts)) < len(first_parts) or (run and run.spans_parts)
        facts = {
            "query": query,
            "json": run and run.coding is not Coding.PLAIN,
            "pinned": run and run.pinned,
            "copies": run and run.copies > 1 and run.copies,
            "guessed": run and run.guessed,
            "listed": turn.listed,
            "retrieves": turn.retrieves,
            "parts": in_parts,
            "signed": turn.signed,
            "loose": turn.loose,
        }
        role = "system" if turn.instructs else turn.role
        role = role if role in ("system", "user", "assistant", "tool") else "other"
        return row | {name: value for name, value in facts.items() if value} | {"role": role}

    def _document(self, document: Document, coding: Coding) -> Json:
        is_shown = self._with_text and coding is not Coding.BLOCKS  # which are never cut
        row: Json = {"body": document.text if is_shown else self._hashed(document.text)}
        around = unscored(document.markup) if document.score else document.markup
        row["around"] = self._hashed(joined(around))
        row["bare"] = self._hashed(joined(document.bare))
        if document.score:
            row["score"] = zlib.crc32(document.score.encode(errors="ignore")) % 1000
        if document.title:
            row["title"] = self._hashed(document.title)
        facts = {"follows": document.follows, "unseen": document.unseen}
        row |= {name: True for name, value in facts.items() if value}
        return row | {"label": int(document.label) if document.label else None}

    def _prose(self, turn: Turn, text: str) -> list[_Text]:
        """Prompts that begin with one template begin with the same pieces, whatever follows."""
        if not text or (self._with_text and turn.role == "user"):
            return [text] if text else []
        if len(text) <= _SHORTEST and not has_words(text):
            return [re.sub(r"\S", "-", text)]
        if not (turn.instructs or turn.role == "user"):
            return [self._hashed(text)]
        pieces: list[_Text] = []
        at = 0
        while at < len(text):
            size = max(_SHORTEST, at // 8)
            end = at + size if at + size + _SHORTEST // 2 <= len(text) else len(text)
            pieces.append(self._hashed(text[at:end], text[:end]))
            at = end
        return pieces

    def _hashed(self, text: str, identity: str | None = None) -> _Hash:
        return self._file.digest(identity or text), characters(text), tokens(text)


def _words(turn: Turn) -> str:
    return " ".join(" ".join(words_of((*turn.before, *turn.after))).split())


class DocumentRow(BaseModel, frozen=True):
    body: _Text
    around: _Hash
    bare: _Hash | None = None
    title: _Hash | None = None
    label: _Length | None = None
    follows: bool = False
    unseen: bool = False
    score: _Length | None = None
    """Differs where the scores do."""

    def read(self, coding: Coding) -> Document:
        text = _read(self.body)
        title = _read(self.title or "")
        label = "" if self.label is None else str(self.label)
        unknown = joined(['{"content":"","source":"', title, '"}'])
        bare = _read(self.bare or (self.around if coding is Coding.PLAIN else unknown))
        markup = self._markup(_read(self.around), coding)
        score = "" if self.score is None else f"score: 0.{self.score}"
        markup = (f"{score}\n", *markup) if score else markup
        facts = label, title, self.follows, score, self.unseen
        return Document(text, text, markup, self._markup(bare, coding), *facts)

    def _markup(self, around: str, coding: Coding) -> Markup:
        """A tag's attributes stand before the text, and most of an item's other fields after it."""
        label = () if self.label is None else (Mark.LABEL,)
        return (
            (*label, around, Mark.TEXT) if coding is Coding.PLAIN else (*label, Mark.TEXT, around)
        )


class TurnRow(BaseModel, frozen=True):
    role: Literal["system", "user", "assistant", "tool", "other"]
    text: tuple[_Text, ...]
    documents: tuple[DocumentRow, ...] = ()
    after: tuple[_Text, ...] = ()
    other: _Hash | None = None
    query: str | None = None
    as_json: Annotated[bool, Field(alias="json")] = False
    pinned: bool = False
    copies: Literal[1, 2] = 1
    guessed: bool = False
    listed: bool = False
    retrieves: bool = False
    parts: bool = False
    signed: bool = False
    loose: bool = False

    def read(self) -> Turn:
        before: tuple[Part, ...] = (*[Mark.BREAK] * self.parts, *map(_read, self.text))
        after: tuple[Part, ...] = tuple(map(_read, self.after))
        after += (Opaque(_read(self.other)),) if self.other else ()
        call = Call("search", arguments={"query": self.query}) if self.retrieves else None
        turn = Turn(
            self.role, before + after, call=call, signed=self.signed, retrieves=self.retrieves
        )
        turn = turn._replace(loose=self.loose)
        if not self.documents:
            return turn
        coding = Coding.JSON if self.as_json else Coding.PLAIN
        documents = tuple(each.read(coding) for each in self.documents)
        gaps = (("," if self.as_json else "\n",),) * (len(documents) - 1)
        run = Run(documents, gaps, coding=coding, pinned=self.pinned)
        run = run._replace(copies=self.copies, guessed=self.guessed)
        return turn._replace(before=before, run=run, after=after, listed=self.listed)

    def texts(self) -> Iterator[_Text]:
        inner = (text for each in self.documents for text in (each.body, each.around, each.title))
        return filter(None, (*self.text, *self.after, self.other, *inner))


class Outline(BaseModel):
    """A row of the trace, as it is read."""

    id: str
    session: Any = None
    start: _Hash
    turns: Annotated[list[TurnRow], Field(min_length=1)]
    served: dict[str, Any] = {}
    told: dict[str, Any] = {}
    reported: dict[str, _Length] = {}
    hosted: str = ""
    replicas: int = 0
    caller: str = ""
    salted: bool = False
    left: str = ""

    def read(self, turns: tuple[Turn, ...]) -> Transcript:
        """Take its turns as they were read, since a conversation has each in many rows."""
        start = self.start[0]
        prompt = Transcript(number(start), _read(self.start), turns, digest(self.caller, start))
        return prompt._replace(chat=digest(self.session) if self.session else b"")

    @property
    def size(self) -> int:
        """The characters that it stands for."""
        texts = self.start, *(text for turn in self.turns for text in turn.texts())
        return sum(
            len(each) if isinstance(each, str) else max(each[1], 5 * each[2]) for each in texts
        )


def _read(text: _Text) -> str:
    return text if isinstance(text, str) else Hashed(*text)
