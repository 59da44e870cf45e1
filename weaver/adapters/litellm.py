"""LiteLLM's proxy, as the transport of an `Exchange`.

No method of a callback can send a request again. So this one also wraps `route_request`, by which
the proxy hands a request to its router. That comes after the guardrails, so every try has their
edits. The reply is mapped there too, after the response cache and before the other callbacks.
"""

import contextlib
import copy
import functools
import json
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import httpx
import litellm  # type: ignore[import-not-found]
from litellm.integrations.custom_logger import CustomLogger  # type: ignore[import-not-found]
from litellm.proxy import common_request_processing  # type: ignore[import-not-found]

from weaver.adapters.hosting import new_rewriter, settings_of
from weaver.adapters.sending import chain_async
from weaver.errors import SettingsError
from weaver.formats import FORMATS, read_usage
from weaver.formats.transcript import Json
from weaver.formats.usage import get
from weaver.formats.wire import EventStream, compact
from weaver.planner.stats import Stats
from weaver.rewrite import field
from weaver.rewrite.exchange import AS_IT_CAME, HEADER, ID_HEADER, Exchange, asks_off
from weaver.rewrite.replies import json_object
from weaver.rewrite.tenants import Caller
from weaver.rewrite.verifying import from_loop
from weaver.support.faults import Faults
from weaver.support.threads import off_loop
from weaver.telemetry import collector

__all__ = ["Hook", "hook"]  # noqa: F822

Route = Callable[..., Awaitable[Awaitable[Any]]]
"""It checks a request, and returns the call that sends it."""

_WIRES = {wire.name: wire for wire in FORMATS}
_CALLS = {
    "acompletion": _WIRES["chat"],
    "anthropic_messages": _WIRES["messages"],
    "aresponses": _WIRES["responses"],
    "atext_completion": _WIRES["completions"],
}
_ITS_OWN = "litellm_", "_", "metadata", "proxy_server_request", "secret_fields"
"""How the fields start that LiteLLM adds to a request."""
_LOG = "litellm_logging_obj"
"""It lives as long as its request. The call's id would not do, since a client can choose that."""
_SCOPED_HEADERS = "provider_specific_header"
_OF_THE_CALLER = "user_api_key", "user_id", "tags"
_BETA = "anthropic-beta"
_OPENINGS = "message_start", "content_block_start", "response.created", "response.in_progress"
"""Where LiteLLM translates a stream, it writes these events before the upstream has sent any."""
_UNMAPPED = "passed a reply on with weaver's labels"


class Hook(CustomLogger):  # type: ignore[misc]
    """The callback. Its arguments are `Middleware`'s. A process has one: either yours, or this
    module's `hook`, which takes its settings from WEAVER_* variables and WEAVER_CONFIG.
    """

    def __init__(self, **given: Any) -> None:
        super().__init__()
        settings = settings_of(given)
        if isinstance(getattr(common_request_processing.route_request, "__self__", None), Hook):
            raise SettingsError("LiteLLM has a hook of weaver's already")
        if settings.strict_tenants:  # a callback sees neither every route nor every model
            raise SettingsError("strict_tenants: put `weaver serve` behind LiteLLM for that")
        self._rewriter = new_rewriter(settings)
        self._verifies = settings.verify > 0
        self._flights = WeakKeyDictionary[Any, _Flight]()
        self._route: Route = common_request_processing.route_request
        common_request_processing.route_request = self._route_request

    def stats(self) -> Stats:
        """Return this worker's totals so far."""
        return self._rewriter.stats()

    def collector(self) -> Any:
        """Return those as metrics, for `prometheus_client.REGISTRY.register`."""
        return collector(self.stats)

    def forget(self) -> None:
        """Remove the documents that are kept for chats and bridges, in all workers of the store."""
        self._rewriter.forget()

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: Any) -> None:
        if flight := self._flight(kwargs):
            flight.attempting(kwargs)

    async def async_post_call_failure_deployment_hook(
        self, request_data: Mapping[str, Any], exception: Exception, call_type: Any, **_: Any
    ) -> None:
        if flight := self._flight(request_data):
            flight.failed(exception)

    async def async_post_call_response_headers_hook(
        self, data: Json, user_api_key_dict: Any, response: Any, **_: Any
    ) -> dict[str, str] | None:
        flight = self._flight(data)
        return {HEADER: flight.exchange.verdict} if flight else None

    async def _route_request(self, data: Json, **options: Any) -> Awaitable[Any]:
        route = functools.partial(self._route, **options)
        if options.get("route_type") not in _CALLS or self not in litellm.callbacks:
            return await route(data=data)
        try:
            flight = await self._begin(data, options["route_type"], options["user_api_key_dict"])
            self._flights[data[_LOG]] = flight
            if self._verifies:
                flight.exchange.post = from_loop(functools.partial(_post, route, _caller(data)))
        except Exception as error:
            self._rewriter.faults.note(AS_IT_CAME, error)
            return await route(data=data)
        return flight.send(data, route)

    async def _begin(self, data: Json, call_type: str, key: Any) -> "_Flight":
        wire = _CALLS[call_type]
        body = {name: data[name] for name in data if not name.startswith(_ITS_OWN)}
        if reader := get(data, "proxy_server_request.body.metadata.user_id"):
            body["metadata"] = {"user_id": reader}
        body |= wire.ask_for_usage(body)  # LiteLLM sees to that, so the exchange must not
        raw = json.dumps(body, default=repr).encode()
        headers = _headers(data)
        tenant = f"team {key.team_id}" if key.team_id else key.api_key and f"key {key.api_key}"
        caller = Caller("", tenant, headers.get(ID_HEADER), asks_off(headers.get(HEADER)))
        is_semantic = "semantic" in str(getattr(litellm.cache, "type", "")).lower()
        labels_stay = "cached" if is_semantic else ""
        work = self._rewriter.work(raw)
        exchange = await off_loop(
            work, Exchange, self._rewriter, wire, raw, caller, (), labels_stay
        )
        return _Flight(exchange, raw, self._rewriter.faults)

    def _flight(self, data: Mapping[str, Any]) -> "_Flight | None":
        log = data.get(_LOG)
        return None if log is None else self._flights.get(log)


class _Flight:
    """One request. In each try of its exchange, the router may make several attempts.

    It keeps nothing of LiteLLM's, since that would keep its own key in `_flights` alive.
    """

    def __init__(self, exchange: Exchange, raw: bytes, faults: Faults) -> None:
        self.exchange = exchange
        self._raw = raw
        self._faults = faults
        self._is_refused = False  # so that another try follows this one
        self._is_recorded = False
        self._is_elsewhere = False  # at another model, whose cache was not planned for

    async def send(self, data: Json, route: Route) -> Any:
        """Return the reply, mapped."""
        while True:
            self._is_refused = self._is_elsewhere = False
            self._record()
            try:
                response = await self._try(data, route)
            except BaseException:
                self.exchange.cancel()
                raise
            if not self._is_refused:
                return response

    def attempting(self, kwargs: Json) -> None:
        """The client's own request comes before the router's retries and its other models."""
        if self._is_refused:
            told = "weaver sends another request in place of this one"
            raise litellm.BadRequestError(told, model=kwargs.get("model"), llm_provider="")
        self._is_elsewhere |= bool(kwargs.get("fallback_depth"))
        if self._is_elsewhere:
            self.exchange.cancel()
        elif not self._is_recorded:
            self._record()

    def failed(self, error: Exception) -> None:
        self._is_recorded = False
        if not self._is_refused:
            words = str(error).encode(errors="replace")
            self._is_refused = self.exchange.falls_back(_status(error), words)

    def _record(self) -> None:
        self._is_recorded = True
        self.exchange.sending()

    async def _try(self, data: Json, route: Route) -> Any:
        request = self._request(data)
        call = await route(data=request)
        if "model" in request:  # routing resolves a team's own name for it
            data["model"] = request["model"]
        try:
            response = await call
            if self._is_refused:  # one of several calls at once was, and another has answered
                await _close(response)
                return None
            if hasattr(response, "__aiter__"):
                return await self._streamed(response, data[_LOG])
        except Exception as error:
            self.failed(error)
            if self._is_refused:
                return None
            raise
        self.exchange.falls_back(200, b"")
        return await self._whole(response, data[_LOG])

    def _request(self, data: Json) -> Json:
        """Return LiteLLM's arguments for this try. Only the fields that have changed are new."""
        request = {name: data[name] for name in data if name != field.NAME}
        if self.exchange.body == self._raw:
            return request
        old = json.loads(self._raw)
        new = json.loads(self.exchange.body)
        request |= {name: new[name] for name in new if new[name] != old.get(name)}
        request = _salted(request)
        beta = _headers(data).get(_BETA)
        theirs = [(_BETA.encode(), beta.encode())] if beta else []
        headers = self.exchange.headers(theirs)
        if headers != theirs:
            request[_SCOPED_HEADERS] = _with_headers(data.get(_SCOPED_HEADERS), headers)
        return request

    async def _whole(self, response: Any, log: Any) -> Any:
        if self.exchange.reply is None:
            return response
        try:
            raw = _dumped(response)
            mapped = await off_loop(len(raw), self.exchange.whole, raw)
            if mapped != raw:
                response = _patched(response, json.loads(raw), json.loads(mapped))
        except Exception as error:
            self._faults.note(_UNMAPPED, error)
        self._end(log, self.exchange.settle)
        return response

    async def _streamed(self, response: Any, log: Any) -> Any:
        exchange = self.exchange
        rest = aiter(response)
        first: list[Any] = []
        events = EventStream()
        head = b""
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(_close, response)
            wants_event = exchange.wants(200, EventStream.content_type) == "event"
            while wants_event and not exchange.has_event(head):
                chunk = await anext(rest, None)
                if chunk is None:
                    break
                first.append(chunk)
                whole = events.feed(_event(chunk))
                head += b"".join(each for each in whole if not _is_opening(each))
            self._is_refused = exchange.falls_back(200, head or bytes(events.pending))
            if self._is_refused:
                return None
            on_failure.pop_all()
        if not (first or exchange.reply):
            return response
        return _Stream(response, self._mapped(chain_async(first, rest), log))

    async def _mapped(self, source: AsyncIterator[Any], log: Any) -> AsyncGenerator[Any, None]:
        chunks = _Chunks(self.exchange, self._faults)
        try:
            async for chunk in source:
                for each in chunks.feed(chunk):
                    yield each
            for each in chunks.finish():
                yield each
            self._end(log, self.exchange.settle)
        except BaseException:
            self._end(log, self.exchange.abandon)
            raise

    def _end(self, log: Any, settle: Callable[[], None]) -> None:
        """A reply from LiteLLM's cache, or from another model, tells nothing of the engine."""
        if self._is_elsewhere or (log.caching_details or {}).get("cache_hit"):
            self.exchange.reply = None
        settle()


class _Chunks:
    """Maps a stream, which LiteLLM gives as objects or as the bytes of its events."""

    def __init__(self, exchange: Exchange, faults: Faults) -> None:
        self._exchange = exchange
        self._faults = faults
        self._events = EventStream()
        self._waiting = deque[tuple[Any, bytes]]()  # objects, each with the event that it made
        self._latest: Any = None

    def feed(self, chunk: Any) -> list[Any]:
        self._latest = chunk
        event = _event(chunk)
        if not event:
            return [chunk]
        if not isinstance(chunk, bytes | str):
            self._waiting.append((chunk, event))
        return self._chunks(self._exchange.feed(event))

    def finish(self) -> list[Any]:
        events = self._exchange.feed(b"", last=True)
        reply = self._exchange.reply
        if reply and reply.usage.cached is None:  # where no chunk shows it, the last one hides it
            reply.usage = read_usage(getattr(self._latest, "_hidden_params", None))
        return self._chunks(events)

    def _chunks(self, events: bytes) -> list[Any]:
        if not self._waiting:
            return [events] if events else []
        return [self._object(event) for event in self._events.feed(events)]

    def _object(self, event: bytes) -> Any:
        chunk, was = self._waiting.popleft()
        if event == was:
            return chunk
        try:
            old = json.loads(self._events.data(was))
            new = json.loads(self._events.data(event))
            return _patched(chunk, old, new)
        except Exception as error:
            self._faults.note(_UNMAPPED, error)
            return chunk


class _Stream:
    """LiteLLM's stream with other chunks. The proxy still finds its class and its attributes."""

    def __init__(self, response: Any, chunks: AsyncGenerator[Any, None]) -> None:
        vars(self).update(_weaver_response=response, _weaver_chunks=chunks)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._weaver_response)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._weaver_response, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._weaver_response, name, value)

    def __aiter__(self) -> "_Stream":
        return self

    async def __anext__(self) -> Any:
        return await anext(self._weaver_chunks)

    async def aclose(self) -> None:
        try:
            await self._weaver_chunks.aclose()
        finally:
            await _close(self._weaver_response)


def _caller(data: Json) -> Json:
    """Return what tells LiteLLM whose a request is, by which it routes and books the spend."""
    told = (name for name in ("metadata", "litellm_metadata") if isinstance(data.get(name), dict))
    caller = {
        name: {key: value for key, value in data[name].items() if key.startswith(_OF_THE_CALLER)}
        for name in told
    }
    return caller | {name: data[name] for name in (_SCOPED_HEADERS,) if name in data}


async def _post(route: Route, caller: Json, raw: bytes) -> tuple[int, bytes]:
    """A check's call passes by the response cache, and is not answered by another model."""
    request = _salted(json.loads(raw)) | {name: copy.copy(caller[name]) for name in caller}
    request |= {"cache": {"no-cache": True, "no-store": True}, "disable_fallbacks": True}
    try:
        return 200, _dumped(await (await route(data=request)))
    except Exception as error:
        return _status(error), b""


def _salted(request: Json) -> Json:
    """Responses drops a field that it does not know."""
    if "cache_salt" not in request or "input" not in request:
        return request
    salt = {"cache_salt": request["cache_salt"]}
    return request | {"extra_body": salt | (request.get("extra_body") or {})}


async def _close(response: Any) -> None:
    if hasattr(response, "aclose"):
        await response.aclose()


def _headers(data: Json) -> Mapping[str, str]:
    headers = (data.get("proxy_server_request") or {}).get("headers") or {}
    return {name.lower(): value for name, value in headers.items()}


def _with_headers(scoped: Any, headers: list[tuple[bytes, bytes]]) -> list[Json]:
    """Add to those that LiteLLM sends to Claude's hosts. The last value of each counts."""
    given = [scoped] if isinstance(scoped, dict) else scoped or []
    added = {name.decode(): value.decode() for name, value in headers}
    return [*given, {"custom_llm_provider": "anthropic,bedrock,vertex_ai", "extra_headers": added}]


def _status(error: BaseException) -> int:
    """LiteLLM also says 500 where it could not reach the upstream, which has refused nothing."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    if any(isinstance(each, OSError | httpx.TransportError) for each in causes):
        return 502
    status = str(getattr(error, "status_code", ""))
    return int(status) if status.isdecimal() and status != "200" else 500


def _event(chunk: Any) -> bytes:
    """Return nothing for a chunk that cannot be read, and so is passed on as it is."""
    try:
        if isinstance(chunk, bytes | str):
            return chunk.encode() if isinstance(chunk, str) else chunk
        return b"data: " + _dumped(chunk) + b"\n\n"
    except (AttributeError, TypeError, ValueError):
        return b""


def _is_opening(event: bytes) -> bool:
    fields = json_object(EventStream().data(event)) or {}
    return fields.get("type") in _OPENINGS


def _dumped(reply: Any) -> bytes:
    if isinstance(reply, dict):
        return json.dumps(reply, default=_fields).encode()
    return compact(_fields(reply))


def _fields(value: Any) -> Any:
    return value.model_dump(mode="json", warnings=False) if hasattr(value, "model_dump") else None


def _patched(value: Any, old: Any, new: Any) -> Any:
    """Make in `value` the changes from its `old` JSON to the `new`.

    What holds a change is copied, since LiteLLM's cache and logs may still have the original.
    """
    if old == new:
        return value
    if isinstance(new, list):
        return [_patched(*each) for each in zip(value, old, new, strict=True)]
    if not isinstance(new, dict) or old.keys() != new.keys():
        return new
    patched = copy.copy(value)
    for name in (name for name in new if new[name] != old[name]):
        if isinstance(value, dict):
            patched[name] = _patched(value[name], old[name], new[name])
        else:
            setattr(patched, name, _patched(getattr(value, name), old[name], new[name]))
    return patched


@functools.cache
def __getattr__(name: str) -> Hook:
    """Make `hook` only when it is asked for."""
    if name != "hook":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return Hook()
