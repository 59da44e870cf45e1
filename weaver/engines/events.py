"""vLLM's KV events, from ZeroMQ: in order, with gaps replayed and restarts noticed."""

import time
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from cachetools import FIFOCache

from weaver.engines.protocol import EngineError
from weaver.errors import require

HEARTBEAT = 2.0
"""Seconds of silence after which the replay endpoint is asked, and for which it may be silent."""
MAX_MESSAGE_BYTES = 64 << 20

_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size"),
        *("lora_id", "medium", "lora_name", "extra_keys", "group_idx"),
        *("kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
"""Older releases send an event as an array: its type, and then a first part of these."""

Event = dict[str, Any]


class Endpoints(NamedTuple):
    """Where one rank publishes its KV events, and where it replays them, if it does."""

    events: str
    replay: str = ""


class Interruption(Enum):
    LOST = "events were missed"
    RESTARTED = "the engine started again"


class Subscriber:
    """An endpoint that starts with @ is bound, for a vLLM that connects to it."""

    def __init__(self, source: Endpoints, warn: Callable[[str], None]) -> None:
        self._zmq = zmq = require("zmq", "events")
        endpoint, self._replay = source
        self._warn = warn
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._socket = self._context.socket(zmq.SUB)
        self._socket.subscribe(b"")
        try:
            if endpoint.startswith("@"):
                self._socket.bind(endpoint[1:])
            else:
                self._socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise EngineError(f"cannot use {endpoint}: {error.strerror}") from error
        self._next = 0
        # A hash of each message by its number: of more than vLLM replays, and than a socket queues.
        self._seen: FIFOCache[int, int] = FIFOCache(16_384)
        self._heard = -HEARTBEAT
        self._answers = True

    def receive(self, seconds: float) -> Iterator[list[Event] | Interruption]:
        """Wait that long for a message. Yield its events, after those of any that were missed."""
        if self._socket.poll(1000 * seconds):
            number, payload = _parts(self._socket.recv_multipart())
            if number < 0:
                yield [{}]
                return
            if number < self._next and self._seen.get(number) != hash(payload):
                yield self._restart()
            if number > self._next:
                yield from self._catch_up()
            yield from self._take(number, payload)
        elif time.monotonic() - self._heard < HEARTBEAT:
            return
        else:  # the last message may have been missed, or the engine be another by now
            yield from self._catch_up()
        self._heard = time.monotonic()

    def close(self) -> None:
        self._context.destroy()

    def _catch_up(self) -> Iterator[list[Event] | Interruption]:
        last = self._next - 1
        if (messages := self._ask(max(last, 0))) is None:
            return
        # An engine that still has our last message is the same one. One that is far ahead may be.
        changed = last in messages and hash(messages[last]) != self._seen[last]
        if last >= 0 and (changed or not messages):
            yield self._restart()
            messages = self._ask(0) or {}
        for number, payload in messages.items():
            yield from self._take(number, payload)

    def _take(self, number: int, payload: bytes) -> Iterator[list[Event] | Interruption]:
        if number < self._next:
            return
        if number > self._next:
            yield Interruption.LOST
        self._next = number + 1
        self._seen[number] = hash(payload)
        yield decode(payload)

    def _restart(self) -> Interruption:
        self._next = 0
        self._seen.clear()
        return Interruption.RESTARTED

    def _ask(self, first: int) -> dict[int, bytes] | None:
        """Return the messages from that number on, or None if the engine does not answer."""
        if not self._replay:
            return None
        messages: dict[int, bytes] = {}
        with self._context.socket(self._zmq.DEALER) as socket:  # a new one has no late replies
            socket.setsockopt(self._zmq.RCVHWM, 0)
            socket.connect(self._replay.removeprefix("@"))
            socket.send_multipart([b"", first.to_bytes(8)])
            while socket.poll(1000 * HEARTBEAT):
                number, payload = _parts(socket.recv_multipart())
                if number < 0:
                    self._answers = True
                    return messages
                messages[number] = payload
                self._heard = time.monotonic()
        if self._answers:
            self._warn(f"no KV events come from {self._replay}")
        self._answers = False
        return messages or None


def decode(payload: bytes) -> list[Event]:
    """An event that cannot be read comes out with no type."""
    try:
        events = list(require("msgpack", "events").unpackb(payload)[1])
    except (ValueError, LookupError, TypeError):
        return [{}]
    return [event if isinstance(event, dict) else _named(event) for event in events]


def _named(event: Any) -> Event:
    if not (isinstance(event, list) and event and isinstance(event[0], str)):
        return {}
    return {"type": event[0], **dict(zip(_FIELDS.get(event[0], ()), event[1:], strict=False))}


def _parts(frames: list[bytes]) -> tuple[int, bytes]:
    if len(frames) < 2 or len(frames[-2]) != 8:
        return -1, b""
    return int.from_bytes(frames[-2], signed=True), frames[-1]
