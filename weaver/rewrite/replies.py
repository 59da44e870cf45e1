"""A reply on its way back: its usage is read, and its citations get the client's labels."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from weaver.formats import usage
from weaver.rewrite.citations import Citations
from weaver.rewrite.rewriter import Rewritten

MAX_EVENT_BYTES = 16 << 20

_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_DATA = re.compile(rb"(?:^|(?<=[\r\n]))data: ?([^\r\n]*)(\r\n|\r|\n|\Z)")


class Reply:
    def __init__(self, request: Rewritten) -> None:
        self.cached: int | None = None
        self.started = False  # whether a token has come
        self.failed = False  # whether an error came before any
        self._request = request
        self._pending = bytearray()
        self._citations: defaultdict[Any, Citations] = defaultdict(
            lambda: Citations(request.labels, request.quoted)
        )
        self._latest: dict[str, Any] = {}

    def whole(self, raw: bytes) -> bytes:
        self.started = True
        if (reply := _object(raw)) is None:
            return raw
        self.cached, changed = usage.read(reply).cached, False
        if self._request.labels:
            places = [*map(_text_in, _objects(reply.get("choices")))]
            places += ((block, "text") for block in _objects(reply.get("content")))
            for number, (holder, field) in enumerate(places):
                changed |= self._map(number, holder, field, last=True)
        return _dumps(reply) if changed else raw

    def feed(self, data: bytes) -> bytes:
        """Return the events of a stream that are now complete."""
        searched = max(len(self._pending) - 3, 0)
        self._pending += data
        out, at = [], 0
        for end in _END.finditer(self._pending, searched):
            out.append(self._event(bytes(self._pending[at : end.end()])))
            at = end.end()
        self._pending = self._pending[at:]
        if len(self._pending) > MAX_EVENT_BYTES:
            out.append(bytes(self._pending))
            self._pending = bytearray()
        return b"".join(out)

    def finish(self) -> bytes:
        return self._event(bytes(self._pending)) + b"".join(self._held())

    def _event(self, raw: bytes) -> bytes:
        labels = self._request.labels
        counts = b'"usage"' in raw or b'"timings"' in raw
        if self.started and not (labels or counts):
            return raw
        lines = list(_DATA.finditer(raw))
        data = b"\n".join(line[1] for line in lines)
        if (event := _object(data)) is None:
            return b"".join(self._held()) + raw if data.strip() == b"[DONE]" else raw
        if counts and (cached := usage.read(event).cached) is not None:
            self.cached = cached
        kind, changed = event.get("type"), False
        if event.get("error"):
            self.failed = not self.started
        if event.get("error") or kind in ("content_block_stop", "message_delta", "message_stop"):
            return b"".join(self._held()) + raw
        if kind == "content_block_delta":
            self.started, self._latest = True, event
            if labels and isinstance(delta := event.get("delta"), dict):
                changed = self._map(event.get("index"), delta, "text", last=False)
        for choice in _objects(event.get("choices")):
            holder, field = _text_in(choice)
            last, self._latest = bool(choice.get("finish_reason")), event
            said = holder.items() if field == "content" else [(field, holder.get(field))]
            self.started |= last or any(value for name, value in said if name != "role")
            if labels:
                changed |= self._map(choice.get("index", 0), holder, field, last)
        if self._request.hide_usage and event.get("usage") and not event.get("choices"):
            return b""
        if not changed:
            return raw
        return raw[: lines[0].start(1)] + _dumps(event) + raw[lines[-1].end(1) :]

    def _map(self, index: Any, holder: dict[str, Any], field: str, last: bool) -> bool:
        if not isinstance(old := holder.get(field) or "", str):
            return False
        if (new := self._citations[index].feed(old, last)) != old:
            holder[field] = new
        return new != old

    def _held(self) -> Iterator[bytes]:
        """Yield events for text that was held back in case it began a citation."""
        latest = self._latest
        for index, citations in self._citations.items():
            if not (text := citations.feed("", last=True)):
                continue
            if "choices" not in latest:
                event = latest | {"index": index, "delta": {"type": "text_delta", "text": text}}
                yield b"event: content_block_delta\ndata: " + _dumps(event) + b"\n\n"
                continue
            chat = "delta" in latest["choices"][0]
            choice = {"index": index, **({"delta": {"content": text}} if chat else {"text": text})}
            event = {name: value for name, value in latest.items() if name != "usage"}
            yield b"data: " + _dumps(event | {"choices": [choice]}) + b"\n\n"


def _text_in(choice: dict[str, Any]) -> tuple[dict[str, Any], str]:
    if isinstance(inner := choice.get("delta", choice.get("message")), dict):
        return inner, "content"
    if "text" in choice:
        return choice, "text"
    choice["delta"] = inner = {}  # a last event may have none, and yet must bring what was held
    return inner, "content"


def _object(raw: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _dumps(value: dict[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
