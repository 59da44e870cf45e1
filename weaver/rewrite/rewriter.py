"""From a client's request to the one that goes upstream."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from weaver.api import Weaver
from weaver.formats import providers
from weaver.hooks import Whole
from weaver.inputs.tokens import estimate
from weaver.planner.plan import Plan
from weaver.rewrite import body as bodies
from weaver.rewrite import chunks as blocks
from weaver.rewrite.body import Route
from weaver.rewrite.chunks import PassThroughError
from weaver.rewrite.citations import Quotes
from weaver.rewrite.finders import Finder
from weaver.rewrite.history import History, digest
from weaver.rewrite.lengths import Piece, Tally
from weaver.rewrite.walk import Walk, number

FIELD = "weaver"

_PREFIX = "model", "tools", "functions", "documents", "chat_template", "chat_template_kwargs"
_STRUCTURED = (
    "response_format",
    "output_config",
    "output_format",
    "structured_outputs",
    "json_schema",
    "grammar",
    "regex",
    "ebnf",
)


@dataclass(slots=True)
class Rewritten:
    body: bytes
    plan: Plan[Any]
    tally: Tally
    whole: Whole | None
    labels: dict[str, str]  # the client's for each of the model's, where they differ
    quoted: Quotes
    hide_usage: bool


class Rewriter:
    def __init__(self, weaver: Weaver, finders: Sequence[Finder], references: bool) -> None:
        self._weaver = weaver
        self._shadow = weaver._settings.shadow
        self._references = references and not self._shadow
        self._history = History(weaver, finders)

    def rewrite(
        self,
        route: Route,
        raw: bytes,
        key: str,
        tenant: str | None,
        avoid: Sequence[str] = (),
        usage: bool = True,
    ) -> Rewritten:
        """Plan the last run of chunks, and write the earlier ones as they were written before.

        With `usage`, a stream is asked to report it.
        """
        body = bodies.parse(raw)
        changed, field = FIELD in body, body.pop(FIELD, None)
        salt = body.get("cache_salt")
        scope = digest(key, tenant, salt) if key or tenant or salt else None
        setting = {name: providers.unmarked(body[name]) for name in _PREFIX if body.get(name)}
        try:
            turns = bodies.turns(route, body)
            found = self._history.find(turns, digest(scope, route, setting), field)
            last, before = max(found.blocks), [turn.text for turn in turns]
            if blocks.labels(before[last], found.blocks[last][0])[0] and _structured(body):
                raise PassThroughError("structured")
        except PassThroughError as error:
            error.body = _dumps(body) if changed else None
            raise

        tools = json.dumps(setting["tools"]) if "tools" in setting else ""
        walk = Walk(self._weaver, route, Piece(number(route, setting), tools), self._references)
        for index, turn in enumerate(turns[:last]):
            if index in found.blocks:
                walk.earlier(turn, *found.blocks[index])
            else:
                walk.plain(turn, unclear=index in found.unclear, precedes=True)
        tally, (block, fixed) = walk.tally, found.blocks[last]
        tally.chunks = walk.open(turns[last], block)
        tail = sum(map(estimate, [before[last][block[-1].end :], *before[last + 1 :]]))
        plan = tally.plan(scope, tail + self._weaver._settings.answer_tokens, fixed, avoid)
        order = [rank for rank in plan.order if rank is not None]
        self._history.remember(found.name, block, order)
        walk.close(turns[last], block, order)
        for index, turn in enumerate(turns[last + 1 :], last + 1):
            walk.plain(turn, unclear=index in found.unclear, precedes=False)

        extra = {} if self._shadow else self._extra(route, body, scope if tenant else None, usage)
        if changed or extra or before != [turn.text for turn in turns]:
            raw = _dumps(body | extra)
        whole = None
        if route == "chat":
            whole = Whole(body["messages"], body.get("tools") or (), extra.get("cache_salt", salt))
        hide = "stream_options" in extra
        return Rewritten(raw, plan, tally, whole, walk.labels, walk.quoted, hide)

    def _extra(
        self, route: Route, body: dict[str, Any], tenant: Hashable, usage: bool
    ) -> dict[str, Any]:
        extra: dict[str, Any] = {}
        options = body.get("stream_options") or {}
        asks = route != "messages" and body.get("stream") is True and isinstance(options, dict)
        # llama.cpp tells its hits unasked, in fields that would move to the hidden event.
        asks = asks and usage and self._weaver._kind != "llama.cpp"
        if asks and not options.get("include_usage"):
            extra["stream_options"] = options | {"include_usage": True}
        if tenant and not body.get("cache_salt") and self._weaver._kind in providers.SALTED:
            extra["cache_salt"] = self._weaver.cache_salt(tenant)
        return extra


def _structured(body: dict[str, Any]) -> bool:
    """Tell whether the answer is data, in which a citation cannot be told from another number."""
    forms = (body[name] for name in body if name in _STRUCTURED or name.startswith("guided_"))
    choice = body.get("tool_choice")
    choice = choice.get("type") if isinstance(choice, dict) else choice
    return choice not in (None, "auto", "none") or any(
        form and form != {"type": "text"} and not (type(form) is dict and [*form] == ["effort"])
        for form in forms
    )


def _dumps(body: dict[str, Any]) -> bytes:
    return json.dumps(body, allow_nan=False, separators=(",", ":")).encode()
