"""The proxy's rewriting, as a callback of LiteLLM's proxy.

A request is rewritten once, before LiteLLM's router, and its reply is mapped after it. So retries,
fallbacks and the response cache all see one prompt, and replies with the model's own labels.
"""

import copy
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import litellm  # type: ignore[import-not-found]
from litellm.integrations.custom_logger import CustomLogger  # type: ignore[import-not-found]

from weaver.adapters.calls import AS_IT_CAME, Call, Calls, settings_of
from weaver.errors import PassThroughError, SettingsError
from weaver.formats import format_at, read_usage
from weaver.formats.streams import EventStream
from weaver.formats.wire import Json, WireFormat, compact
from weaver.planner.stats import Stats
from weaver.rewrite.rewriter import HEADER, Caller, asks_off
from weaver.support.offloop import off_loop
from weaver.telemetry import collector

__all__ = ["hook"]

_ROUTES = {
    "acompletion": "chat",
    "anthropic_messages": "messages",
    "aresponses": "responses",
    "atext_completion": "completions",
}
"""The wire format of each of LiteLLM's call types."""
_MAPPED = "chat", "messages"
_ITS_OWN = "litellm_", "_", "metadata", "proxy_server_request", "secret_fields"
"""How the fields start that LiteLLM adds to a request."""
_LOG = "litellm_logging_obj"
"""It lives as long as its request. The call's id would not do, since a client can choose that."""


@dataclass(slots=True)
class _Flight:
    call: Call
    fell_back: bool = False  # to another model, whose cache is not the one that was planned for


class _Hook(CustomLogger):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        if (own := settings_of({})).strict_tenants:  # a callback sees neither every route nor model
            raise SettingsError("strict_tenants: put `weaver serve` behind LiteLLM for that")
        self._calls = Calls(own)
        self._flights = WeakKeyDictionary[Any, _Flight]()
        self._told = WeakKeyDictionary[Any, Call | str]()  # for the reply's header

    def stats(self) -> Stats:
        """Return this worker's totals so far."""
        return self._calls.stats()

    def collector(self) -> Any:
        """Return those as metrics, for `prometheus_client.REGISTRY.register`."""
        return collector(self.stats)

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: Json, call_type: str
    ) -> Json:
        """`data` stays as it is, since LiteLLM may start again from it with another model."""
        try:
            if (wire := _wire(data, call_type)) is None:
                return data
            team, key = user_api_key_dict.team_id, user_api_key_dict.api_key
            caller = Caller(tenant=f"team {team}" if team else key and f"key {key}")
            body = {name: data[name] for name in data if not name.startswith(_ITS_OWN)}
            raw = json.dumps(body, default=repr).encode()
            headers = data["proxy_server_request"].get("headers") or {}
            off = asks_off(headers.get(HEADER))
            work = self._calls.rewriter.work(raw)
            call, fields = await off_loop(work, self._rewrite, wire, raw, caller, off)
            if isinstance(call, Call):
                self._flights[data[_LOG]], self._told[data[_LOG]] = _Flight(call), call
            else:
                self._told[data[_LOG]] = call.args[0]
                call.served()
            return {name: data[name] for name in data if name != "weaver"} | fields
        except Exception as error:
            self._calls.runtime.faults.note(AS_IT_CAME, error)
            return data

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: Any) -> None:
        if flight := self._flight(kwargs):
            flight.fell_back |= bool(kwargs.get("fallback_depth"))
            if not flight.fell_back:
                flight.call.record()

    async def async_post_call_failure_deployment_hook(
        self, request_data: Mapping[str, Any], exception: Exception, call_type: Any, **_: Any
    ) -> None:
        if flight := self._flight(request_data):
            flight.call.cancel()

    async def async_post_call_success_hook(
        self, data: Json, user_api_key_dict: Any, response: Any
    ) -> Any:
        if (flight := self._flight(data)) is None or hasattr(response, "__aiter__"):
            return response
        try:
            raw = _dumped(response)
            if (mapped := await off_loop(len(raw), flight.call.whole, raw)) != raw:
                response = _rebuilt(response, mapped)
        except Exception as error:
            flight.call.give_up(error)
        self._settle(data)
        return response

    async def async_post_call_response_headers_hook(
        self, data: Json, user_api_key_dict: Any, response: Any, **_: Any
    ) -> dict[str, str] | None:
        if (log := data.get(_LOG)) not in self._told:
            return None
        return {HEADER: told if isinstance(told := self._told[log], str) else told.verdict}

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: Any, request_data: Json
    ) -> AsyncIterator[Any]:
        flight = self._flight(request_data)
        chunks = flight and _Chunks(flight.call)
        try:
            async for chunk in response:
                for each in chunks.feed(chunk) if chunks else [chunk]:
                    yield each
            for each in chunks.finish() if chunks else ():
                yield each
        finally:
            self._settle(request_data)

    def _rewrite(
        self, wire: WireFormat, raw: bytes, caller: Caller, off: bool
    ) -> tuple[Call | PassThroughError, Json]:
        """Return the fields that have changed. LiteLLM itself asks for a stream's usage."""
        call, body = self._calls.begin(wire, raw, caller, False, off)
        if body == raw:
            return call, {}
        old, new = json.loads(raw), json.loads(body)
        return call, {name: new[name] for name in new if new[name] != old.get(name)}

    def _flight(self, data: Mapping[str, Any]) -> _Flight | None:
        log = data.get(_LOG)
        return self._flights.get(log) if log in self._flights else None

    def _settle(self, data: Json) -> None:
        if flight := self._flight(data):
            log = data[_LOG]
            if flight.fell_back or (log.caching_details or {}).get("cache_hit"):
                flight.call.cancel()
            else:
                flight.call.settle()
            del self._flights[log]


class _Chunks:
    """LiteLLM streams a chat as objects, and messages as the bytes of their events."""

    def __init__(self, call: Call) -> None:
        self._call, self._events = call, EventStream()
        self._latest: Any = None

    def feed(self, chunk: Any) -> list[Any]:
        self._latest = chunk
        try:
            if isinstance(chunk, bytes | str):
                events = self._call.feed(chunk.encode() if isinstance(chunk, str) else chunk)
                return [events] if events else []
            events = self._call.feed(event := b"data: " + _dumped(chunk) + b"\n\n")
            return [chunk] if event == events else [*self._objects(events)]
        except Exception as error:
            self._call.give_up(error)
            return [chunk]

    def finish(self) -> list[Any]:
        events, reply = self._call.feed(b"", last=True), self._call.reply
        try:
            if reply.cached is None:  # where no chunk shows the usage, the last one hides it
                reply.prompt, reply.cached = read_usage(
                    getattr(self._latest, "_hidden_params", None)
                )
            if not events:
                return []
            return [events] if isinstance(self._latest, bytes | str) else [*self._objects(events)]
        except Exception as error:
            self._call.give_up(error)
            return []

    def _objects(self, events: bytes) -> Iterator[Any]:
        for event in self._events.feed(events):
            yield _rebuilt(self._latest, self._events.data(event))


def _wire(data: Json, call_type: str) -> WireFormat | None:
    """Other routes make the same calls, and translate their replies past these hooks."""
    url = (data.get("proxy_server_request") or {}).get("url") or ""
    wire = format_at(urlsplit(url).path)
    if wire is None or wire.name != _ROUTES.get(call_type):
        return None
    # A semantic cache may answer with the reply to the same chunks under other labels.
    if wire.name in _MAPPED and "semantic" not in str(getattr(litellm.cache, "type", "")).lower():
        return wire
    keeping: Any = copy.copy(wire)
    keeping.is_structured = lambda _: True  # for which the rewriter changes no label
    return keeping  # type: ignore[no-any-return]


def _dumped(reply: Any) -> bytes:
    return compact(
        reply if isinstance(reply, dict) else reply.model_dump(mode="json", warnings=False)
    )


def _rebuilt(reply: Any, raw: bytes) -> Any:
    """Return a new object, since LiteLLM's cache and logs may still hold the old one."""
    fields = json.loads(raw)
    if isinstance(reply, dict):
        return fields
    new = copy.copy(reply)
    if hasattr(reply, "choices"):
        new.choices = type(reply)(**fields).choices
    else:
        new.content = fields["content"]
    return new


hook = _Hook()
