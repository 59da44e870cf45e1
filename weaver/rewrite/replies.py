"""A reply on its way back: its usage is read, and weaver's labels become the client's."""

import json
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from weaver.formats import read_usage
from weaver.formats.transcript import Json
from weaver.formats.usage import Counts
from weaver.formats.wire import (
    Channel,
    Event,
    Indexes,
    Piece,
    WireFormat,
    as_json,
    compact,
    with_values,
)
from weaver.rewrite.labels import LOOKBEHIND, Edit, Labels, edited, shifted

_ERROR = Event(closes=[()], failed=True)
_OFFSETS = "start_index", "end_index", "index"


class WrittenAnswer(NamedTuple):
    """A text for the user as the model wrote it, and the edits that give the client's."""

    text: str
    edits: Sequence[Edit]


@dataclass(slots=True)
class _Waiting:
    """An event that is not yet passed on. It keeps its bytes unless a text in it changes."""

    raw: bytes
    fields: Json | None = None
    notes: Sequence[tuple[Channel, Json]] = ()
    unsettled: int = 0  # of its pieces
    changed: bool = False


@dataclass(slots=True)
class _Text:
    """One that comes in pieces. A piece waits while it may hold the start of a label."""

    answers: bool = False
    may_be_signed: bool = False
    signed: bool = False
    waiting: list[tuple[Piece, _Waiting]] = field(default_factory=list)
    done: list[str] = field(default_factory=list)  # as the model wrote them
    tail: str = ""  # the end of those
    length: int = 0  # of those
    edits: list[Edit] = field(default_factory=list)
    held: bool = False  # whether it has a label, and waits to be shown signed or not

    def settle(self, labels: Labels, ended: bool) -> None:
        """Edit the pieces that nothing can change any more, and let their events go."""
        if self.held and not (ended or self.signed):
            return
        olds = [piece.holder[piece.field] for piece, _ in self.waiting]
        text = self.tail + "".join(olds)
        start = len(self.tail)
        ends = list(accumulate(map(len, olds), initial=start))
        edits = [] if self.signed else labels.edits(text, start)
        self.held = bool(edits) and self.may_be_signed and not ended
        if self.held:
            return
        safe = len(text) if ended or self.signed else labels.settled(text, start)
        while ends[-1] > safe or any(edit.start < ends[-1] < edit.end for edit in edits):
            ends.pop()
        edits = [edit for edit in edits if edit.end <= ends[-1]]
        new = edited(text, edits)
        spans = pairwise(shifted(ends, edits))
        for (begin, end), old, (piece, event) in zip(spans, olds, self.waiting, strict=False):
            piece.holder[piece.field] = new[begin:end]
            event.changed |= new[begin:end] != old
            event.unsettled -= 1
        del self.waiting[: len(ends) - 1]
        by = self.length - start
        self.edits += (edit._replace(start=edit.start + by, end=edit.end + by) for edit in edits)
        self.done.append(text[start : ends[-1]])
        self.length += ends[-1] - start
        self.tail = text[: ends[-1]][-LOOKBEHIND:]


class Reply:
    """Maps one reply, whole or streamed. One with none of weaver's labels keeps its bytes."""

    def __init__(
        self,
        wire: WireFormat,
        labels: Labels,
        indexes: Indexes,
        hide_usage: bool,
        wants_answers: bool = False,
    ) -> None:
        self.usage = Counts()
        self.started = False  # whether a token has come
        self.failed = False  # whether an error came before any
        self.answers: list[WrittenAnswer] = []  # those that have ended
        self._wire = wire
        self._stream = wire.stream()
        self._labels = labels
        self._reads = bool(labels) or wants_answers
        self._indexes = indexes
        self._hide_usage = hide_usage
        self._texts: dict[Channel, _Text] = {}
        self._open: dict[Channel, _Text] = {}
        self._unread = deque[bytes]()
        self._waiting = deque[_Waiting]()

    @property
    def may_change(self) -> bool:
        return bool(self._labels or self._indexes)

    def unmapped(self) -> "Reply":
        """Return one to go on with after a fault, which still reads the usage."""
        reply = Reply(self._wire, Labels({}), {}, self._hide_usage)
        reply.usage = self.usage
        reply.started = self.started
        return reply

    def whole(self, raw: bytes) -> bytes:
        self.started = True
        reply = json_object(raw)
        if reply is None:
            return raw
        self.usage = read_usage(reply)
        changed = self._map_wholes(self._wire.pieces(reply) if self._reads else ())
        mapped = self._with_indexes(reply)
        return compact(mapped) if changed or mapped is not reply else raw

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """Take more of a stream. Return the events that can be passed on."""
        self._unread += self._stream.feed(data)
        if last and self._stream.pending:
            self._unread.append(bytes(self._stream.pending))
            self._stream.pending.clear()
        while self._unread:
            self._waiting.append(_Waiting(self._unread.popleft()))
            self._read(self._waiting[-1])
        if last:
            self._close([()])
        events = []
        for event in self._waiting:
            if event.unsettled:
                break
            events.append(self._written(event))
        for _ in events:
            self._waiting.popleft()
        return b"".join(events)

    def unsent(self) -> bytes:
        """Return what it was fed and has not passed on, as the upstream sent it."""
        return b"".join(
            [*(event.raw for event in self._waiting), *self._unread, self._stream.pending]
        )

    def _read(self, waiting: _Waiting) -> None:
        counts = any(map(waiting.raw.__contains__, self._wire.usage_marks))
        if self.started and not (self._reads or self._indexes or counts):
            return
        data = self._stream.data(waiting.raw)
        fields = waiting.fields = json_object(data)
        if fields is None:
            self._close([()] if data.strip() == self._stream.done else [])
            return
        if counts and (usage := read_usage(fields)).cached is not None:
            self.usage = usage
        event = _ERROR if fields.get("error") else self._wire.event(fields)
        if self._hide_usage and event.usage_only:
            waiting.raw = b""
        self.failed |= event.failed and not self.started
        self.started |= event.token
        if self._reads:
            self._map(event, waiting)

    def _map(self, event: Event, waiting: _Waiting) -> None:
        if event.may_sign:
            self._text(event.may_sign).may_be_signed = True
        if event.signs:
            self._text(event.signs).signed = True
            self._text(event.signs).settle(self._labels, ended=False)
        streamed = [each for each in event.pieces if isinstance(each.holder[each.field], str)]
        for piece in streamed:
            text = self._text(piece.channel)
            text.answers = piece.answers
            text.waiting.append((piece, waiting))
            waiting.unsettled += 1
            text.settle(self._labels, ended=False)
        self._close(event.closes)
        at_once = [each for each in event.pieces if not isinstance(each.holder[each.field], str)]
        wholes = [piece._replace(answers=False) for piece in (*event.wholes, *at_once)]
        waiting.changed |= self._map_wholes(wholes)
        waiting.notes = [*event.notes, *((p.channel, n) for p in streamed for n in p.notes)]

    def _text(self, channel: Channel) -> _Text:
        if channel not in self._texts:
            self._texts[channel] = _Text()
        self._open[channel] = self._texts[channel]
        return self._texts[channel]

    def _close(self, starts: Sequence[Channel]) -> None:
        for start in starts:
            for channel in [each for each in self._open if each[: len(start)] == start]:
                text = self._open.pop(channel)
                text.settle(self._labels, ended=True)
                if text.answers:
                    self.answers.append(WrittenAnswer("".join(text.done), text.edits))

    def _map_wholes(self, pieces: Iterable[Piece]) -> bool:
        """Tell whether any has changed. Some APIs give a call's arguments as an object."""
        changed = False
        for piece in pieces:
            value = piece.holder[piece.field]
            old = value if isinstance(value, str) else as_json(value)
            edits = self._labels.edits(old)
            if piece.answers and isinstance(value, str):
                self.answers.append(WrittenAnswer(old, edits))
            if edits:
                new = edited(old, edits)
                piece.holder[piece.field] = new if isinstance(value, str) else json.loads(new)
                _shift(piece.notes, edits)
                changed = True
        return changed

    def _with_indexes(self, fields: Json) -> Json:
        cited = self._wire.citations(fields) if self._indexes else {}
        new = {path: self._indexes.get(str(path[-1]), {}).get(n, n) for path, n in cited.items()}
        return with_values(fields, new) if new != cited else fields

    def _written(self, event: _Waiting) -> bytes:
        if event.fields is None or not event.raw:
            return event.raw
        for channel, note in event.notes:
            event.changed |= channel in self._texts and _shift([note], self._texts[channel].edits)
        mapped = self._with_indexes(event.fields)
        if event.changed or mapped is not event.fields:
            return self._stream.with_data(event.raw, compact(mapped))
        return event.raw


def _shift(notes: Sequence[Json], edits: Sequence[Edit]) -> bool:
    """Keep annotations on their words. Tell whether any has moved."""
    places = [(note, name) for note in notes for name in _OFFSETS if type(note.get(name)) is int]
    old = [note[name] for note, name in places]
    new = shifted(old, edits)
    for (note, name), offset in zip(places, new, strict=True):
        note[name] = offset
    return new != old


def json_object(raw: bytes) -> Json | None:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
