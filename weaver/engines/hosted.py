"""Hosted APIs, through their makers' SDKs, which find their own keys and addresses."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from weaver.engines import http
from weaver.engines.protocol import Engine, EngineError, Messages, Usage, timed
from weaver.errors import first_line, require
from weaver.formats import chat, providers, terms
from weaver.formats.messages import Messages as AnthropicFormat
from weaver.formats.transcript import Json
from weaver.inputs.tokens import estimate

DEEPSEEK_URL = "https://api.deepseek.com"
RETRIES = 2


class Hosted(Engine):
    def __init__(self, engine: str, model: str | None) -> None:
        kind, _, named = (part.strip() for part in engine.partition(":"))
        if model and named and model != named:
            raise EngineError(f"--engine names the model {named}, but --model {model}")
        found = terms.terms_of(f"{kind}:{model or named}")
        if found is None or not found.model:
            raise EngineError(f"--engine {kind} needs --model")
        self.kind, self.model = found.kind, found.model
        self.block_size = found.rules.step
        self._maker = maker = terms.maker(self.kind)
        self._key = f"{maker.upper()}_API_KEY"
        key = os.environ.get(self._key, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise EngineError(f"--engine {kind} needs its key in {self._key}")
        seconds = http.TIMEOUT.read or 0
        options: dict[str, Any] = {"api_key": key, "timeout": seconds, "max_retries": RETRIES}
        if maker == "anthropic":
            self._client = require("anthropic", "hosted").Anthropic(**options)
        elif maker == "gemini":
            waits = {"timeout": int(1000 * seconds), "retry_options": {"attempts": RETRIES + 1}}
            self._client = require("google.genai", "hosted").Client(api_key=key, http_options=waits)
        else:
            if maker == "deepseek":
                options["base_url"] = os.environ.get("DEEPSEEK_BASE_URL") or DEEPSEEK_URL
            self._client = require("openai", "hosted").OpenAI(**options)

    def count(self, text: str) -> int:
        return estimate(text)

    def stream(
        self, messages: Messages, *, max_tokens: int, cache_salt: str | None = None
    ) -> Generator[str | Usage, None, None]:
        request = providers.request(self.kind, messages, cache_salt) | {"model": self.model}
        send = {"anthropic": self._anthropic, "gemini": self._gemini}.get(self._maker, self._openai)
        wire = AnthropicFormat() if self._maker == "anthropic" else chat.Chat()
        try:
            yield from timed(self._maker, wire, send(request, max_tokens))
        except EngineError:
            raise
        except Exception as error:
            raise self._explained(error) from error

    def close(self) -> None:
        self._client.close()

    def _anthropic(self, request: dict[str, Any], limit: int) -> Iterator[Json]:
        with self._client.messages.create(**request, max_tokens=limit, stream=True) as events:
            yield from (event.model_dump() for event in events)

    def _gemini(self, request: dict[str, Any], limit: int) -> Iterator[Json]:
        request["config"]["max_output_tokens"] = limit
        with closing(self._client.models.generate_content_stream(**request)) as events:
            for event in events:
                last = any(each.finish_reason for each in event.candidates or ())
                choice = {"text": event.text, "finish_reason": last}  # as a completion's
                yield {"choices": [choice], "usage": event.usage_metadata}

    def _openai(self, request: dict[str, Any], limit: int) -> Iterator[Json]:
        request["max_tokens" if self._maker == "deepseek" else "max_completion_tokens"] = limit
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        with self._client.chat.completions.create(**request) as events:
            yield from (event.model_dump() for event in events)

    def _explained(self, error: Exception) -> EngineError:
        """The SDKs share no exception types, but their names and fields agree well enough."""
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        body = getattr(error, "body", None) or getattr(error, "message", None)
        cause = http.message(body) if body else first_line(error)
        kind = type(error).__name__
        if isinstance(status, int) and status >= 400:
            headers = getattr(getattr(error, "response", None), "headers", None)
            return http.refusal(self._maker, status, cause, headers, self._key)
        if "Timeout" in kind:
            return EngineError(f"{self._maker} was silent for {http.TIMEOUT.read:g} seconds")
        if "Connect" in kind:
            return EngineError(f"cannot reach {self._maker}, or it cut its reply short")
        if "Protocol" in kind or "Read" in kind:
            return EngineError(f"{self._maker} cut its reply short: {cause}")
        return EngineError(f"{self._maker} failed: {cause}")
