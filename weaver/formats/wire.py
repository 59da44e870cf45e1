"""The `WireFormat` seam: where are a request's texts, and a reply's text and usage?"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from weaver.formats.transcript import INSTRUCTING, Call, Json, Path, Turn
from weaver.formats.turns import unmarked
from weaver.formats.usage import Counts, get

_MAX_EVENT_BYTES = 16 << 20

# A line may end in CRLF, LF or CR. So a last CR after another kind of end waits for what follows.
_END = re.compile(rb"(?>\r\n|\n|\r)(?:\r\n|\n|\r(?=[^\n]))|\r\r")
_DATA = re.compile(rb"(?:^(?:\xef\xbb\xbf)?|(?<=[\r\n]))data: ?([^\r\n]*)")

_PREFIX = "model", "tools", "functions", "chat_template", "chat_template_kwargs"
_UNMAPPED = (
    *("response_format", "output_config", "output_format", "structured_outputs", "format"),
    *("json_schema", "grammar", "regex", "ebnf", "logprobs", "top_logprobs", "audio"),
)
"""Fields that bind a reply to a schema, or that give it in a form in which no label is mapped."""
_LIMITS = "max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict"
_READERS = "user", "safety_identifier", "metadata.user_id"
_FEW_TOKENS = 16
"""A label takes up to six."""
_CLIENT_TOOLS = None, "function", "custom", "namespace"
_LARGEST_LABEL = 999_999

RESULT_INDEX, DOCUMENT_INDEX = "search_result_index", "document_index"
Indexes = Mapping[str, Mapping[int, int]]
"""For each of those fields of a citation: the client's value for the model's, where they differ."""

Channel = tuple[Hashable, ...]
"""Names one text of a reply, such as an answer, its reasoning or a call's arguments."""


class EventStream:
    """Server-sent events."""

    content_type = "text/event-stream"
    done = b"[DONE]"
    """The data of an event that only ends the stream."""
    end = b"\n\n"
    _ends = _END

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that are now complete. One past the limit comes in pieces."""
        searched = max(len(self.pending) - 3, 0)
        self.pending += data
        cuts = [0, *(end.end() for end in self._ends.finditer(self.pending, searched))]
        if len(self.pending) - cuts[-1] > _MAX_EVENT_BYTES:
            cuts.append(len(self.pending))
        events = [bytes(self.pending[start:end]) for start, end in pairwise(cuts)]
        del self.pending[: cuts[-1]]
        return events

    def data(self, event: bytes) -> bytes:
        return b"\n".join(_DATA.findall(event))

    def with_data(self, event: bytes, data: bytes) -> bytes:
        lines = list(_DATA.finditer(event))
        return event[: lines[0].start(1)] + data + event[lines[-1].end(1) :]


class LineStream(EventStream):
    """A stream with a JSON object on each line."""

    content_type = "application/x-ndjson"
    end = b"\n"
    _ends = re.compile(rb"\n")

    def data(self, event: bytes) -> bytes:
        return event.rstrip(b"\r\n")

    def with_data(self, event: bytes, data: bytes) -> bytes:
        return data + event[len(self.data(event)) :]


class Piece(NamedTuple):
    """Where a reply has a text, or an event has some of it: at `holder[field]`."""

    channel: Channel
    holder: Json
    field: str
    answers: bool = False  # it is said to the user, and comes back as history
    notes: Sequence[Json] = ()  # annotations, with offsets into a whole text


class Event(NamedTuple):
    """What one event of a stream means."""

    pieces: Sequence[Piece] = ()
    token: bool = False  # it shows that the prompt has been computed
    closes: Sequence[Channel] = ()  # each ends the channels that start with it, after the pieces
    last: bool = False  # it shows that the answer is whole
    usage_only: bool = False  # it is there only because of `ask_for_usage`
    failed: bool = False  # it tells of an error, though it has no field of that name
    wholes: Sequence[Piece] = ()  # texts that come at once, or that came in pieces before
    notes: Sequence[tuple[Channel, Json]] = ()  # annotations, each with its text
    may_sign: Channel | None = None  # a text of which only the end tells whether it is signed
    signs: Channel | None = None


class AddedCall(NamedTuple):
    """The round that weaver puts at the start of a conversation."""

    ask: str
    like: Call  # a real call of the same tool
    result: str | list[Json]
    told: str


class WireFormat(ABC):
    """The defaults suit the routes of an OpenAI-compatible server. No method changes a body."""

    name: str
    """It is part of the keys in shared state, so it never changes."""
    path: str
    """How its route ends."""
    stream: type[EventStream] = EventStream
    """Cuts a streamed reply into events."""
    opening_tokens = 3
    """What a chat template puts before a message. With none, there are no messages to move."""
    prefix_fields: tuple[str, ...] = _PREFIX
    """The fields of a request that come before its turns in the prompt."""
    usage_marks: tuple[bytes, ...] = b'"usage"', b'"timings"'
    """An event with none of these holds no usage, and so need not be parsed for it."""
    salted = True
    """Whether a request may have a `cache_salt`."""

    def setting(self, body: Json) -> Json:
        """Return those of the `prefix_fields` that a request has, less any cache markers."""
        return {name: unmarked(body[name]) for name in self.prefix_fields if body.get(name)}

    @abstractmethod
    def turns(self, body: Json) -> Iterator[Turn]:
        """Yield a request's turns in prompt order, or raise `ShapeError`."""

    @abstractmethod
    def with_call(self, body: Json, added: AddedCall) -> Json:
        """Return the body with that round after its opening instructions."""

    def result_count(self, body: Json) -> int:
        """Count the `search_result` blocks in a request."""
        return 0

    def citations(self, body: Json) -> dict[Path, int]:
        """Find each index that a citation has, in a request's history, a reply or an event."""
        return {}

    def is_held(self, body: Json) -> bool:
        """Tell whether the server holds some of the request's history."""
        return False

    def is_stored(self, body: Json) -> bool:
        """Tell whether the server may keep the reply, and give it out past weaver."""
        return body.get("store") is True

    def why_labels_stay(self, body: Json) -> str:
        """Name what could refuse one of weaver's labels, or take it where it is not mapped."""
        if self.is_stored(body):
            return "stored"
        if any(_is_unmapped(name, value) for name, value in body.items()):
            return "structured"
        if min(reply_limits(body), default=_FEW_TOKENS) < _FEW_TOKENS:
            return "short"
        tools = objects(body.get("tools")) + objects(body.get("functions"))
        return "tools" if has_server_tools(body) or _may_refuse_label(tools) else ""

    def binds(self, body: Json) -> bool:
        """Tell whether it shows thinking that a provider may bind to all that precedes it."""
        return False

    def drops_history(self, body: Json) -> bool:
        """Tell whether the server may leave out earlier turns, to which no pointer may lead."""
        items = [*objects(body.get("messages")), *objects(body.get("input"))]
        items += [block for item in items for block in objects(item.get("content"))]
        is_compacted = any(item.get("type") == "compaction" for item in items)
        is_cleared = "clear_tool_uses" in str(body.get("context_management"))
        is_cut = body.get("truncation") == "auto" or bool(body.get("truncate_prompt_tokens"))
        return is_compacted or is_cleared or is_cut

    def window(self, body: Json) -> int | None:
        """Return the context window, if the request sets it."""
        return None

    def unbound(self, body: Json) -> tuple[Json, dict[str, str]] | None:
        """Return a body whose signed reasoning need not fit what precedes it, and the values to
        add to its headers. That is for a provider that has refused it for this cause.
        """
        return None

    def chat_messages(self, body: Json) -> list[Json] | None:
        """Return the messages as an engine's /tokenize takes them, if they are in that form."""
        return None

    def ask_for_usage(self, body: Json) -> Json:
        """Return the fields to add to a request, so that its stream reports the usage."""
        return {}

    @staticmethod
    @abstractmethod
    def usage(usage: Any) -> Counts:
        """Read a reply or the usage in it. Another format's must give no wrong figure."""

    @abstractmethod
    def pieces(self, reply: Json) -> list[Piece]:
        """Find the answers, the reasoning and the calls' arguments in a whole reply. What the
        model has signed is left out.
        """

    @abstractmethod
    def event(self, event: Json) -> Event: ...


def reply_limits(body: Json) -> list[float]:
    """Return each limit that a request sets on its reply's tokens."""
    given = (each.get(name) for each in objects([body, body.get("options")]) for name in _LIMITS)
    return [limit for limit in given if isinstance(limit, int | float) and limit >= 0]


def has_server_tools(body: Json) -> bool:
    kinds = (tool.get("type") for tool in objects(body.get("tools")))
    return bool(body.get("mcp_servers")) or any(kind not in _CLIENT_TOOLS for kind in kinds)


def reader_of(body: Json) -> tuple[str, ...]:
    """Return each name that a request gives to the person whom it is for."""
    names = (get(body, path) for path in _READERS)
    return tuple(str(name) for name in names if type(name) in (str, int) and str(name).strip())


def _is_unmapped(name: str, value: Any) -> bool:
    if name not in _UNMAPPED and not name.startswith("guided_"):
        return False
    if name == "logprobs" and type(value) is int:  # for a completion, 0 asks for them too
        return True
    only_effort = isinstance(value, dict) and list(value) == ["effort"]
    return bool(value) and value != {"type": "text"} and not only_effort


def _may_refuse_label(schema: Any) -> bool:
    """Tell whether a tool's parameter could take a small number, and not one of six digits."""
    if isinstance(schema, list):
        return any(map(_may_refuse_label, schema))
    if not isinstance(schema, dict):
        return False
    return any(_narrows(name, value) or _may_refuse_label(value) for name, value in schema.items())


def _narrows(keyword: str, value: Any) -> bool:
    if keyword in ("enum", "const"):
        return any(map(str.isdecimal, json.dumps(value, ensure_ascii=False)))
    if keyword in ("maximum", "exclusiveMaximum"):
        return isinstance(value, int | float) and value <= _LARGEST_LABEL
    if keyword == "maxLength":
        return isinstance(value, int) and value < _FEW_TOKENS
    if keyword == "format":
        return value in ("int8", "uint8", "int16", "uint16")
    if keyword == "allowed_callers":  # the model's code would get the label
        return bool(value != ["direct"])
    return keyword in ("pattern", "multipleOf", "syntax") and not isinstance(value, dict)


def objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def with_values(value: Any, changes: Mapping[Path, Any]) -> Any:
    """Return JSON with other values at those paths. Only what holds a change is copied."""
    if () in changes:
        return changes[()]
    by_step: dict[str | int, dict[Path, Any]] = {}
    for (step, *rest), new in changes.items():
        by_step.setdefault(step, {})[tuple(rest)] = new
    copy = value.copy()
    for step, inner in by_step.items():
        copy[step] = with_values(value[step], inner)
    return copy


def inserted(messages: list[Json], added: AddedCall, *round_: Json) -> list[Json]:
    """Return the messages with a round of one call after their opening instructions."""
    others = (n for n, message in enumerate(messages) if message.get("role") not in INSTRUCTING)
    at = next(others, len(messages))
    asked = {"role": "user", "content": added.ask}
    told = {"role": "assistant", "content": added.told}
    return [*messages[:at], asked, *round_, told, *messages[at:]]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def compact(value: Json) -> bytes:
    """Text stays UTF-8. A lone surrogate, which that cannot hold, becomes an escape, and so does
    what httpx would take for the end of a line.
    """
    text = as_json(value)
    for end in "\x85\u2028\u2029":
        text = text.replace(end, f"\\u{ord(end):04x}")
    return text.encode(errors="backslashreplace")
