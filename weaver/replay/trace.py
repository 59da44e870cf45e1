"""A trace's requests, as the planner takes them. docs/reference/traces.md gives the formats."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from weaver.core.cuts import without_spares
from weaver.core.request import Request
from weaver.errors import WeaverError
from weaver.inputs import tokens
from weaver.inputs.items import ASSUMED_TOKENS
from weaver.planner.excerpts import of_questions
from weaver.replay.corpus import Corpus
from weaver.replay.readers import Notes, fields
from weaver.replay.readers.fields import Fields, Row, first
from weaver.replay.readers.forms import Form
from weaver.replay.readers.requests import Requests
from weaver.replay.readers.times import Times
from weaver.rewrite.advice import REASONS
from weaver.settings import Settings
from weaver.telemetry.trace import MAX_CHUNKS

RESTART = 600
"""Seconds. A clock that goes back further than this has restarted; less is writers out of step."""
_RAGPULSE_TRACE, _RAGPULSE_CORPUS = "0_trace.jsonl", "2_passages.jsonl"
_ID = ("id", *fields.REQUEST_ID)
_SORTED_BY = 200
"""The characters of a text that are kept for the policy `sorted`, in a request that is held."""
_SESSIONS = 100_000
_TEXT_ROOM = 32 << 20
"""Characters that are kept for `texts_for`."""
_Questions = LRUCache[tuple[object, str | None], str]
"""The last one of each conversation."""


class Clock:
    """Seconds since a trace's first request, which never go back."""

    def __init__(self) -> None:
        self.elapsed = 0.0
        self.ties = 0  # times that equal the one before
        self.previous: float | None = None
        self._latest: float | None = None

    def tick(self, time: float) -> None:
        self.ties += time == self.previous
        self.previous = time
        if self._latest is None or time < self._latest - RESTART:
            self._latest = time
        elif time > self._latest:
            self.elapsed += time - self._latest
            self._latest = time


@dataclass(slots=True)
class TraceRequest:
    id: Any
    request: Request  # its items are the chunks' ids, or else their texts, as the file wrote them
    session: str | None = None
    time: float | None = None
    answers: Any = None  # as the file wrote them; only `weaver quality` reads them

    @property
    def chunks(self) -> Sequence[Any]:
        return self.request.items

    def without_texts(self, keep: int | None = None) -> "TraceRequest":
        """Return a copy with no spares, small enough to be held however long the texts are."""
        request = without_spares(self.request, keep)
        names = [n[:_SORTED_BY] if isinstance(n, str) else n for n in request.names]
        request = replace(request, names=names, items=names, texts=(), query=None)
        return replace(self, id=None, request=request, answers=None)


@dataclass(slots=True)
class Trace:
    """Can be read once, in constant memory apart from the corpus. `notes` fills as it is read."""

    path: Path
    corpus: Path | None = None
    settings: Settings = field(default_factory=Settings)
    chunk_tokens: int = ASSUMED_TOKENS
    head: int | None = None  # in place of what each row says
    tail: int | None = None
    notes: Notes = field(default_factory=Notes)
    paths: Mapping[str, str | None] = field(default_factory=dict)  # by the roles in forms.ROLES
    time_format: str | None = None
    with_texts: bool = False  # as it is wherever the settings ask for excerpts
    texts_for: int = 0  # so many requests get their texts anyway, if those are at hand
    outlined: Callable[[str, Fields], object] | None = None
    """Is given each row that records its prompt's layout, and its place."""

    def __iter__(self) -> Iterator[TraceRequest]:
        path, beside = self._files()
        count = tokens.counter(self.settings.tokenizer)
        form = Form(self.paths)
        times = Times(self.time_format, self._expires, self.notes)
        with_texts = self.with_texts or self.settings.cuts
        room = math.inf if with_texts else _TEXT_ROOM * bool(self.texts_for)
        corpus = Corpus(beside, count, self.chunk_tokens, self.notes, form, room)
        requests = Requests(path, form, times, self.notes)
        asked = _Questions(_SESSIONS)
        clock = Clock()
        number = -1
        most = 0
        estimated = False
        for number, (place, row) in enumerate(self._planned(requests)):
            request = self._request(row, place, number, corpus)
            if with_texts or number < self.texts_for:
                self._add_texts(request, row, place, corpus, asked)
            else:
                corpus.text_room = 0
            if request.time is not None:
                clock.tick(request.time)
            request.request.time = clock.elapsed + bool(times.seen)  # 0 stands for no time
            most = max(most, len(request.chunks))
            estimated = estimated or ("weaverformat" in row and row.get("tokenizer") is False)
            yield request
        name = "standard input" if str(path) == "-" else str(path)
        for idle in (each for each in form.values() if requests.remedy and not each.found):
            raise WeaverError(f"{name}: {idle} finds nothing; {requests.remedy}")
        if number < 0:
            raise WeaverError(" ".join([f"{name} has no requests.", *self.notes]))
        times.finish()
        if self._expires and not times.seen:
            ways = " or ".join(requests.time_options) or "--time-field PATH"
            bill = "; the bill is too low" if self.settings.rules else ""
            told = f"The trace has no times, so nothing expires{bill}. If it has them, give {ways}"
            self.notes.add("timeless", told)
        if (rules := self.settings.rules) and rules.delay and clock.ties > number / 4:
            told = "requests share the time of the one before, and miss its cache write"
            remedy = "If the times are rounded, set write_seconds to 0"
            self.notes.add("ties", f"{clock.ties:,} {told}. {remedy}")
        if doubt := self.settings.doubt:
            self.notes.add("terms", doubt)
        if most < 2:
            told = "No request has more than one chunk, so there is nothing to order"
            self.notes.add("few", f"{told}; if yours do, {requests.remedy}")
        for name in ("window_tokens", "max_age"):
            if self.settings.bridge and name not in self.settings.model_fields_set:
                self.notes.add(name, f"{name} is not set, so it limits no bridge here")
        self._note_lengths(corpus, estimated)

    def _note_lengths(self, corpus: Corpus, recorded_estimates: bool) -> None:
        if recorded_estimates:
            told = "The trace was recorded with no tokenizer, so its lengths may be estimates"
            self.notes.add("recorded", told)
        if corpus.guessed:
            ways = " or ".join([*corpus.text_options, "--corpus"])
            self.notes.add(
                "assumed",
                f"A chunk with no length was taken to have {self.chunk_tokens} tokens;"
                f" {ways} gives the lengths, and --chunk-tokens another guess",
            )
        if corpus.estimated and self.settings.tokenizer is None:
            told = "Lengths were estimated from the texts; WEAVER_TOKENIZER names a tokenizer"
            self.notes.add("estimated", told)

    def _planned(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The proxy also records the requests that it passes through, for the forecast."""
        planned = False
        passed = Counter[str]()
        for place, row in rows:
            own = "weaverformat" in row and "turns" in row
            if own and self.outlined is not None:
                self.outlined(place, row)
            if own and row.get("planned") is False:
                passed[str(row.get("left"))] += 1
            else:
                planned = True
                yield place, row
        if passed and not planned:
            cause = REASONS.get(passed.most_common(1)[0][0], "it could not read them")
            count = passed.total()
            raise WeaverError(f"weaver left all {count:,} recorded requests alone: {cause}")

    def _add_texts(
        self, request: TraceRequest, row: Fields, place: str, corpus: Corpus, asked: _Questions
    ) -> None:
        texts = list(map(corpus.text, request.request.names))
        query = first(row, fields.QUESTION)
        if isinstance(query, str) and any(texts):
            session = request.request.context[0], request.session
            questions = [asked[session], query] if session in asked else [query]
            if request.session is not None:
                asked[session] = query
            request.request.texts, request.request.query = texts, of_questions(questions)
        elif self.settings.cuts and texts:
            lack = "query" if any(texts) else "text"
            way = "--query-field" if any(texts) else "--corpus or --chunk-text-field"
            if "weaverformat" in row:  # it has hashes, which no option turns into words
                way = "a recording with WEAVER_TRACE_TEXT=1"
                way += " and query=" * any(texts)
            self.notes.add(
                f"no {lack}", f"{place} has no {lack}, so it was not cut; {way} gives it"
            )

    @property
    def _expires(self) -> bool:
        """Tell whether the result depends on the times."""
        aged = self.settings.bridge > 0 and "max_age" in self.settings.model_fields_set
        return aged or self.settings.rules is not None

    def _files(self) -> tuple[Path, Path | None]:
        if self.path == self.corpus:
            raise WeaverError("the trace and the corpus should be two files")
        path = self.path / _RAGPULSE_TRACE if (self.path / _RAGPULSE_TRACE).is_file() else self.path
        beside = path.parent / _RAGPULSE_CORPUS
        if self.corpus is None and path.name == _RAGPULSE_TRACE and beside.is_file():
            self.notes.add("corpus", f"Lengths were read from {beside}")
            return path, beside
        return path, self.corpus

    def _request(self, row: Fields, place: str, number: int, corpus: Corpus) -> TraceRequest:
        given = row["chunks"]
        if len(given) > MAX_CHUNKS:
            raise WeaverError(
                f"{place}: more than the limit of {MAX_CHUNKS:,} chunks; if the prompt takes"
                " only the first, give --chunks-field a slice such as 'hits[:10]'"
            )
        if isinstance(sizes := first(row, fields.TOKENS), list) and len(sizes) == len(given):
            pairs = zip(given, sizes, strict=True)
            given = [c if isinstance(c, dict | list) else {"id": c, "tokens": n} for c, n in pairs]
        known = [corpus.read(chunk, place) for chunk in given]
        chunks, names, lengths = zip(*known, strict=True) if known else ((), (), ())
        scope = first(row, fields.SCOPE)
        prefix = row.get("prefix")
        request = Request(
            (
                None if scope is None else str(fields.label(scope, place, "--scope-field")),
                None if prefix is None else hash(str(prefix)),
            ),
            list(map(hash, names)),
            lengths,
            [None] * len(names),
            names,
            _own(self.head, row.get("headtokens"), self.settings.head_tokens, place),
            _own(self.tail, row.get("tailtokens"), self.settings.tail_tokens, place),
            _history(row, place) if "lead" in row and "weaverformat" in row else (),
            list(chunks),
        )
        id_ = first(row, _ID)
        session = first(row, fields.SESSION)
        return TraceRequest(
            number if id_ is None or id_ != id_ else id_,  # a data frame writes NaN for no id
            request,
            str(session) if isinstance(session, str | int | float) and session != "" else None,
            row.get("time"),
            first(
                row, (*fields.TRUTHS, "answers") if row.keys() & fields.TRUTHS else fields.ANSWERS
            ),
        )


def _own(chosen: int | None, written: Any, default: int, place: str) -> int:
    if chosen is not None:
        return chosen
    return default if written is None else fields.count(written, "head_ or tail_tokens", place)


def _history(row: Fields, place: str) -> list[tuple[int, int]]:
    lead = row["lead"]
    if not (isinstance(lead, list) and all(isinstance(message, dict) for message in lead)):
        raise WeaverError(f'{place}: "lead" should be a list of objects with "id" and "tokens"')
    return [
        (hash(str(m.get("id"))), fields.count(m.get("tokens"), '"tokens"', place)) for m in lead
    ]
