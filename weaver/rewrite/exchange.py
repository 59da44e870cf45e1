"""One request's life: rewrite, send, fall back, map the reply, observe.

The proxy, `Middleware` and the LiteLLM hook supply only the transport:

    exchange = Exchange(rewriter, wire, raw, caller)
    while True:
        exchange.sending()
        response = send(exchange.body, exchange.headers(theirs))
        head = what `exchange.wants` of the response
        if not exchange.falls_back(response.status, head):
            break
    pass on `exchange.whole(...)` or each `exchange.feed(...)`, then `exchange.settle()`

For `verify` they also set `exchange.post`.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from weaver.formats.transcript import Json, Transcript
from weaver.formats.usage import get
from weaver.formats.wire import WireFormat
from weaver.rewrite import body as bodies
from weaver.rewrite import field
from weaver.rewrite.checks import Check, acts, check_of
from weaver.rewrite.limits import tells_of_binding
from weaver.rewrite.replies import Reply, WrittenAnswer, json_object
from weaver.rewrite.rewriter import Outgoing, Rewriter
from weaver.rewrite.tenants import Caller
from weaver.rewrite.verifying import Post

KEY_HEADERS = "authorization", "x-api-key", "api-key"
ID_HEADER = "x-request-id"
HEADER = "x-weaver"
AS_IT_CAME = "sent a request on as it came"

Headers = list[tuple[bytes, bytes]]

_OF_ONE_BODY = frozenset(
    (b"content-length", b"content-digest", b"repr-digest", b"content-md5", b"digest", b"etag")
)
_OF_ONE_CALL = b"idempotency-key", b"x-idempotency-key", ID_HEADER.encode()
_ABOUT_THE_BODY = 400, 413, 422, 500
"""llama.cpp and Ollama answer 500 where a chat template refuses a conversation."""
_NOT_ABOUT_IT = "overloaded", "rate_limit", "authentication", "permission", "quota", "timeout"
"""Words in the type of an error that starts a stream, which has no status of its own."""
_LONGEST_HEAD = 1 << 20


def asks_off(header: str | None) -> bool:
    return "off" in map(str.strip, (header or "").lower().split(","))


def for_another_body(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Drop the headers that describe one body's bytes."""
    return [(name, value) for name, value in headers if name.lower() not in _OF_ONE_BODY]


def for_a_check(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Also drop those by which a server would take it for the client's own call again."""
    return [pair for pair in for_another_body(headers) if pair[0].lower() not in _OF_ONE_CALL]


def _error_in(event: Json) -> object:
    is_error = "error" in (event.get("type"), event.get("object"))
    return event.get("error") or get(event, "response.error") or (event if is_error else None)


class Exchange:
    """Only strict tenants can make it raise. After any other fault, the request or the rest of its
    reply goes as it came.

    `avoid` names replicas. `labels_stay` is the transport's own reason to keep the client's labels.
    A request that `is_repeated`, for another replica, has been counted and traced already.
    """

    def __init__(
        self,
        rewriter: Rewriter,
        wire: WireFormat,
        raw: bytes,
        caller: Caller,
        avoid: Sequence[str] = (),
        labels_stay: str = "",
        is_repeated: bool = False,
    ) -> None:
        self.first_token: float | None = None
        """Seconds from the request until then, in a stream."""
        self.verdict = "error"
        """The reply's `X-Weaver` header, once it is being sent."""
        self.outgoing: Outgoing | None = None
        """What the steps made of the request, while that is what is sent."""
        self.reply: Reply | None = None
        self.post: Post | None = None
        self._start = time.perf_counter()
        self._rewriter = rewriter
        self._raw = raw
        self._request = rewriter.admit(wire, raw, caller)
        self.body = self._request.raw
        """To send at this try."""
        self._added_headers: dict[str, str] = {}
        self._is_recorded = True  # whether the latest try is
        self._recording = threading.Lock()  # another request's thread may do that
        self._is_noted = is_repeated
        self._is_unbound = False
        self._is_settled = False
        self._awaits_event = False  # whether the latest response was read as far as that
        self._refused: tuple[Outgoing, bytes] | None = None  # with the upstream's words
        try:
            self._rewrite(avoid, labels_stay)
        except Exception as error:
            rewriter.faults.note(AS_IT_CAME, error)
            self._request = self._request._replace(reason="error")
            self._own()

    @property
    def reason(self) -> str:
        """Why the request passes through, if it does."""
        return "off" if self._request.caller.off else self._request.reason

    @property
    def came(self) -> Transcript | None:
        return self._request.came

    @property
    def is_changed(self) -> bool:
        return self.outgoing is not None and self.outgoing.is_changed

    @property
    def reads(self) -> bool:
        """Whether weaver may read the reply, which must then not be compressed."""
        return bool(self.outgoing or self._refused) or self._may_be_bound

    def headers(self, theirs: Iterable[tuple[bytes, bytes]]) -> Headers:
        """Return the request's headers for this try."""
        headers = list(theirs) if self.body == self._raw else for_another_body(theirs)
        for name, value in self._added_headers.items():
            given = [old for key, old in headers if key.lower() == name.encode()]
            headers = [pair for pair in headers if pair[0].lower() != name.encode()]
            values = given if value.encode() in b",".join(given) else [*given, value.encode()]
            headers.append((name.encode(), b",".join(values)))
        return headers

    def sending(self, record_later: bool = False) -> None:
        """Begin a try. With `record_later`, it is recorded when anything next depends on that."""
        self._is_recorded = False
        if self.outgoing:
            with self._guarded("did not record a request"):
                self.verdict = self._rewriter.verdict(self.outgoing)
        else:
            self.verdict = "fallback" if self._refused else self.reason
        if record_later:
            self._rewriter.deferred.append(self.record)
        else:
            self.record()

    def record(self) -> None:
        """Record the try, once. That cannot wait for the reply's end, since concurrent requests
        share a prefix that is still being computed.
        """
        with self._recording, self._guarded("did not record a request"):
            if self._is_recorded:
                return
            self._is_recorded = True
            if self.outgoing:
                self._rewriter.record(self._request, self.outgoing)
            if not self._is_noted:
                self._is_noted = True
                self._rewriter.note(self._request, self.outgoing)

    def wants(self, status: int, content_type: str) -> Literal["nothing", "body", "event"]:
        """Say what `falls_back` must see of a response, before any of it is passed on."""
        has_remedy = self._may_be_bound and not self._is_unbound
        if not (self._is_rewritten or self._refused or has_remedy):
            return "nothing"
        if status == 200:
            self._awaits_event = self.streams(content_type)
            return "event" if self._awaits_event else "nothing"
        return "body" if status in _ABOUT_THE_BODY else "nothing"

    def has_event(self, head: bytes) -> bool:
        return len(head) > _LONGEST_HEAD or self._first_event(head) is not None

    def falls_back(self, status: int, head: bytes) -> bool:
        """Tell whether there is another try, and get that ready. Else the response is final."""
        is_refusal = self._is_refusal(status, head)
        request = self._request
        is_bound = tells_of_binding(head) and self._may_be_bound
        if is_refusal and self.outgoing and self._is_rewritten:
            self._refused = self.outgoing, head
            self._rewriter.setbacks.counts.add("fallbacks")
            self._own()
            return True
        if is_refusal and is_bound and not self._is_unbound and request.wire.unbound(request.body):
            self._is_unbound = True
            self._refused = self._refused or (self.outgoing and (self.outgoing, head))
            self._own()
            return True
        if status == 200 and not is_refusal:
            with self._guarded("started afresh"):
                self._accepted(head)
        else:
            self.cancel()
        return False

    def streams(self, content_type: str) -> bool:
        kind = content_type.partition(";")[0].strip().lower()
        return kind == self._request.wire.stream.content_type

    def whole(self, raw: bytes) -> bytes:
        """Map a reply that is not streamed."""
        with self._guarded("passed a reply on with weaver's labels"):
            raw = self.reply.whole(raw) if self.reply else raw
        self._remember_answers()
        return raw

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """Take more of a streamed reply, and return what can be passed on."""
        reply = self.reply
        if reply is None:
            return data
        try:
            events = reply.feed(data, last)
        except Exception as error:
            self._rewriter.faults.note("passed a reply on with weaver's labels", error)
            if not reply.may_change:
                self.settle()
            self.reply = reply.unmapped() if reply.may_change else None
            return self.feed(reply.unsent(), last)
        if reply.started and self.first_token is None:
            self.first_token = time.perf_counter() - self._start
        self._remember_answers()
        return events

    def settle(self) -> None:
        """The reply has ended, or was dropped. Only a token shows that the prompt was computed."""
        self.record()
        if self._is_settled or self.outgoing is None:
            return
        self._is_settled = True
        reply = self.reply
        if reply and reply.started and not reply.failed:
            with self._guarded("did not observe a reply"):
                self._rewriter.observe(self.outgoing, reply.usage, self.first_token)
            verifier = self._rewriter.verifier
            with self._guarded("did not check an answer"):
                if self.post and self.is_changed and verifier.draws():
                    verifier.submit(self.check, self.post)
        else:
            self.cancel()

    def check(self) -> Check | None:
        """Return None if the request was not changed, or must not be sent again."""
        request, outgoing = self._request, self.outgoing
        body = field.without(request.body)
        if not (outgoing and outgoing.is_changed and request.came) or acts(request.wire, body):
            return None
        return check_of(request.wire, body, request.came, outgoing.body, outgoing.rewritten)

    def answered(self, text: str) -> None:
        """Take the answer that a recorded request once got, in place of a reply."""
        if self.outgoing:
            self._rewriter.remember(self._request, self.outgoing, WrittenAnswer(text, ()))

    def abandon(self) -> None:
        """Have it settled before the next request. A finalizer may call this."""
        if not self._is_settled:
            self._rewriter.deferred.append(self.settle)

    def cancel(self) -> None:
        """The prompt has not reached the engine."""
        self.record()
        if self.outgoing:
            with self._guarded("did not take a request back"):
                self._rewriter.cancel(self.outgoing)

    @property
    def _is_rewritten(self) -> bool:
        outgoing = self.outgoing
        return outgoing is not None and (outgoing.is_changed or outgoing.hides_usage)

    @property
    def _may_be_bound(self) -> bool:
        """A history that weaver cannot read now may have been rewritten while it could."""
        request = self._request
        is_unread = request.came is None and bool(request.body)
        return request.is_signed or (is_unread and b'"signature"' in request.raw)

    def _rewrite(self, avoid: Sequence[str], labels_stay: str) -> None:
        self._request = request = self._rewriter.read(self._request)
        self._is_unbound = self._rewriter.is_unbound(request)
        if request.reason:
            self._own()
            return
        self.outgoing = outgoing = self._rewriter.rewrite(request, avoid, labels_stay)
        if self._is_rewritten or self._is_unbound:
            self._send(outgoing.body)

    def _own(self) -> None:
        """Send the client's own request."""
        self.cancel()
        self.outgoing = None
        self.body = self._request.raw
        if self._is_unbound:
            self._send(self._request.body)

    def _send(self, body: Json) -> None:
        remedy = self._request.wire.unbound(body) if self._is_unbound else None
        body, self._added_headers = remedy or (body, {})
        self.body = bodies.dumps(field.without(body), len(self._raw))

    def _accepted(self, head: bytes) -> None:
        request, rewriter, outgoing = self._request, self._rewriter, self.outgoing
        if self._is_unbound and request.is_signed:
            rewriter.unbind(request)
        if outgoing:
            self.reply = Reply(
                request.wire,
                outgoing.labels,
                outgoing.indexes,
                outgoing.hides_usage,
                outgoing.keeps,
            )
        else:
            rewriter.passed(request)
        if self._refused and self._has_succeeded(head):
            rewriter.take_back(request, *self._refused)

    def _has_succeeded(self, head: bytes) -> bool:
        """A stream has status 200 even if it is empty, or starts with an error."""
        if not self._awaits_event:
            return True
        event = self._first_event(head, ended=True)
        return event is not None and _error_in(event) is None

    def _is_refusal(self, status: int, head: bytes) -> bool:
        """Tell whether the upstream has refused the request for its body."""
        event = self._first_event(head, ended=True) if status == 200 and head else None
        if event is None:
            return status in _ABOUT_THE_BODY
        error = _error_in(event)
        if error is None:
            return False
        code = str(get(error, "code"))
        if len(code) == 3 and code.isdecimal():  # a status, which some gateways give as a string
            return int(code) in _ABOUT_THE_BODY
        return not any(word in f"{get(error, 'type')} {code}" for word in _NOT_ABOUT_IT)

    def _first_event(self, head: bytes, ended: bool = False) -> Json | None:
        stream = self._request.wire.stream()
        events = stream.feed(head + stream.end if ended else head)
        data = next(filter(None, map(stream.data, events)), None)
        return None if data is None else json_object(data) or {}

    def _remember_answers(self) -> None:
        """This is done before the client has the reply's end, and so before its next call."""
        while self.reply and self.outgoing and self.reply.answers:
            self.record()
            with self._guarded("did not remember an answer's labels"):
                self._rewriter.remember(self._request, self.outgoing, self.reply.answers.pop())

    @contextlib.contextmanager
    def _guarded(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._rewriter.faults.note(outcome, error)
