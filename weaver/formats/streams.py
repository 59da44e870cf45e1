"""Streamed replies, cut into events so that those which are not changed keep their bytes."""

import re
from itertools import pairwise

MAX_EVENT_BYTES = 16 << 20

# A line may end in CRLF, LF or CR. So a last CR after another kind of end waits for what follows.
_END = re.compile(rb"(?>\r\n|\n|\r)(?:\r\n|\n|\r(?=[^\n]))|\r\r")
_DATA = re.compile(rb"(?:^(?:\xef\xbb\xbf)?|(?<=[\r\n]))data: ?([^\r\n]*)")


class EventStream:
    """Server-sent events."""

    content_type = "text/event-stream"
    done = b"[DONE]"
    """The data of an event that only ends the stream."""
    end, _ends = b"\n\n", _END

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that are now complete. One past the limit comes in pieces."""
        searched = max(len(self.pending) - 3, 0)
        self.pending += data
        cuts = [0, *(end.end() for end in self._ends.finditer(self.pending, searched))]
        if len(self.pending) - cuts[-1] > MAX_EVENT_BYTES:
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
    end, _ends = b"\n", re.compile(rb"\n")

    def data(self, event: bytes) -> bytes:
        return event.rstrip(b"\r\n")

    def with_data(self, event: bytes, data: bytes) -> bytes:
        return data + event[len(self.data(event)) :]
