"""Real prompts, from files: one as text or JSON, or a log of them."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weaver.errors import WeaverError
from weaver.formats.turns import unmarked
from weaver.support.encoding import read_text

MAX_FILE_BYTES = 64 << 20
MAX_PROMPT = 2_000_000
"""Characters."""

_JSON = re.compile(r'^[ \t\ufeff]*(?=\{\s*["\']|\[\s*(?:\{|\[\s*\{|"))', re.MULTILINE)
_FIELD = re.compile(r"""["'](messages|prompt|contents|input|role)["']\s*:""", re.IGNORECASE)
_STAMP = re.compile(r'^\[?\d[^\n{]{0,200}(?=\{")', re.MULTILINE)
_SPACE = re.compile(r"(?:[\s,\ufeff\x1a\0]|```\w*)*")
_WRAPPERS = "body", "request", "kwargs", "json", "requests", "prompts", "data"


@dataclass(frozen=True, slots=True)
class Logged:
    place: str
    parts: list[tuple[str, str]]
    """What each part is, such as "the system prompt", and its text; in the engine's order."""


def read(path: Path, warn: list[str]) -> Iterator[Logged]:
    text = read_text(path, MAX_FILE_BYTES)
    if not text.strip():
        raise WeaverError(f"{path} is empty")
    if _STAMP.match(text) and _FIELD.search(text.partition("\n")[0]):
        text = _STAMP.sub("", text)
    start = _JSON.search(text)
    # It is a log only if it names a request's fields, near the top: a prompt may quote JSON.
    if start is None or text[: start.end()].strip().count("\n") > 2 or not _FIELD.search(text):
        yield _checked(Logged(str(path), [("the prompt", text.strip("\n"))]))
        return
    decoder = json.JSONDecoder()
    at = start.end()
    line = 1
    counted = 0
    has_warned = False
    while at < len(text):
        line += text.count("\n", counted, at)
        counted = at
        place = f"{path}, line {line}"
        try:
            value, at = decoder.raw_decode(text, at)
            requests = list(_requests(value))
        except RecursionError:
            raise WeaverError(f"{place}: nested too deeply") from None
        except ValueError as error:
            if at == start.end() or "\n" in (rest := text[at:].strip()) or rest.endswith("}"):
                wrong = getattr(error, "lineno", line)
                raise WeaverError(f"{path}, line {wrong}: not valid JSON") from None
            warn.append(f"{place} is cut short, and was left out.")
            return
        if not (requests or has_warned):
            has_warned = True
            warn.append(f'{place} has no "messages" or "prompt". Such rows were left out.')
        for number, parts in enumerate(requests, 1):
            yield _checked(Logged(f"{path}, item {number}" if len(requests) > 1 else place, parts))
        at = gap.end() if (gap := _SPACE.match(text, at)) else at


def _checked(prompt: Logged) -> Logged:
    if sum(len(text) for _, text in prompt.parts) > MAX_PROMPT:
        raise WeaverError(f"{prompt.place}: longer than the limit of {MAX_PROMPT:,} characters")
    return prompt


def _requests(value: Any) -> Iterator[list[tuple[str, str]]]:
    if isinstance(value, str):
        yield [("the prompt", value)]
    elif isinstance(value, list):
        if value and all(isinstance(each, dict) and "role" in _folded(each) for each in value):
            yield list(_parts({"messages": value}))
        else:
            for each in value:
                yield from _requests(each)
    elif isinstance(value, dict):
        fields = _folded(value)
        for name in ("config", "extra_body"):  # an SDK's arguments
            fields |= _folded(fields[name]) if isinstance(fields.get(name), dict) else {}
        parts = list(_parts(fields))
        if any(name not in ("the model", "the cache salt") for name, _ in parts):
            yield parts
            return
        for inner in map(fields.get, _WRAPPERS):
            if isinstance(inner, str) and _JSON.match(inner):
                inner = json.loads(inner)
            if isinstance(inner, dict | list):
                yield from _requests(inner)
                return


def _parts(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name in ("model", "cache_salt"):
        if fields.get(name):
            yield f"the {name.replace('_', ' ')}", str(fields[name])
    if isinstance(tools := fields.get("tools"), list) and tools:
        lines = (json.dumps(tool, ensure_ascii=False) for tool in unmarked(tools))
        yield "the tools", "\n".join(lines)
    for name in ("system", "instructions", "system_instruction", "systeminstruction"):
        if fields.get(name):
            yield "the system prompt", _text(fields[name])
    said: Any = next(filter(None, map(fields.get, ("messages", "contents", "prompt", "input"))), [])
    for number, message in enumerate(said if isinstance(said, list) else [said], 1):
        role = str(_folded(message).get("role", "user")) if isinstance(message, dict) else None
        if role in ("system", "developer"):
            yield "the system prompt", _text(message)
        else:
            yield f"message {number} ({role})" if role else "the prompt", _text(message)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    fields = _folded(content)
    inner = next((fields[name] for name in ("content", "parts", "text") if fields.get(name)), None)
    return _text(inner) if inner else json.dumps(unmarked(content), ensure_ascii=False)


def _folded(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items()}
