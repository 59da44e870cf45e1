"""From a client's request to the one that goes upstream."""

import json
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from weaver.errors import PassThroughError
from weaver.formats import providers
from weaver.formats.content import unmarked
from weaver.formats.wire import Json, WireFormat
from weaver.inputs.tokens import estimate
from weaver.planner.decision import Decision, FullPrompt
from weaver.planner.plan import Plan, decision_of
from weaver.rewrite import body as bodies
from weaver.rewrite import chunks as blocks
from weaver.rewrite.finders import Finder
from weaver.rewrite.history import History, digest
from weaver.rewrite.parts import Parts, Piece
from weaver.rewrite.replies import Reply
from weaver.rewrite.writer import Writer, number
from weaver.runtime import Runtime

FIELD = "weaver"
_COUNTING = 64
"""Prompts that may wait for the tokenizer. Any more keep their estimates."""


class Caller(NamedTuple):
    key: str = ""
    tenant: str | None = None


@dataclass(slots=True)
class Rewritten:
    body: bytes
    plan: Plan[Any]
    parts: Parts
    prompt: FullPrompt | None
    reply: Reply
    """It takes the upstream's reply, and gives the client's."""


class Rewriter:
    def __init__(self, runtime: Runtime, finders: Sequence[Finder], references: bool) -> None:
        self._runtime = runtime
        self._shadow = runtime.settings.shadow
        self._references = references and not self._shadow
        self._history = History(runtime.store, finders)
        self._counter, self._counting = ThreadPoolExecutor(2, "weaver"), set[Future[None]]()

    def rewrite(
        self, wire: WireFormat, raw: bytes, caller: Caller, avoid: Sequence[str], usage: bool
    ) -> Rewritten:
        """Plan the last run of chunks, and write the earlier ones as they were written before.

        With `usage`, a stream is asked to report it.
        """
        runtime, body = self._runtime, bodies.parse(raw)
        changed, field = FIELD in body, body.pop(FIELD, None)
        salt = body.get("cache_salt")
        scope = digest(*caller, salt) if any(caller) or salt else None
        setting = {name: unmarked(body[name]) for name in wire.prefix_fields if body.get(name)}
        try:
            turns = wire.turns(body)
            found = self._history.find(turns, digest(scope, wire.name, setting), field)
            last, before = max(found.blocks), [turn.text for turn in turns]
            if blocks.labels(before[last], found.blocks[last][0])[0] and wire.is_structured(body):
                raise PassThroughError("structured")
        except PassThroughError as error:
            error.body = bodies.dumps(body) if changed else None
            raise

        tools = json.dumps(setting["tools"]) if "tools" in setting else ""
        parts = Parts(runtime, [Piece(number(wire.name, setting), tools)])
        writer = Writer(parts, wire, self._references)
        for index, turn in enumerate(turns[:last]):
            if index in found.blocks:
                writer.earlier(turn, *found.blocks[index])
            else:
                writer.plain(turn, unclear=index in found.unclear, precedes=True)
        block, fixed = found.blocks[last]
        parts.chunks = writer.open(turns[last], block)
        tail = sum(map(estimate, [before[last][block[-1].end :], *before[last + 1 :]]))
        items, frame = parts.for_planner(scope, tail + runtime.settings.answer_tokens)
        plan = runtime.items.plan(items, frame, order=fixed, avoid=avoid)
        order = [rank for rank in plan.order if rank is not None]
        self._history.remember(found.name, block, order)
        writer.close(turns[last], block, order)
        for index, turn in enumerate(turns[last + 1 :], last + 1):
            writer.plain(turn, unclear=index in found.unclear, precedes=False)

        # llama.cpp tells its hits unasked, in fields that would move to the hidden event.
        asks = usage and not self._shadow and runtime.engine_kind != "llama.cpp"
        asked = wire.ask_for_usage(body) if asks else {}
        extra = asked | self._salt(scope if caller.tenant and not salt else None)
        if changed or extra or before != [turn.text for turn in turns]:
            raw = bodies.dumps(body := body | extra)
        prompt = None
        if (messages := wire.chat_messages(body)) is not None:
            prompt = FullPrompt(messages, body.get("tools") or (), body.get("cache_salt"))
        reply = Reply(wire, writer.labels, writer.quoted, hide_usage=bool(asked))
        return Rewritten(raw, plan, parts, prompt, reply)

    def record(self, request: Rewritten) -> None:
        """Note that it is being sent. Lengths that were estimated are counted in the background."""
        if (decision := decision_of(request.plan)) is None:
            return
        decision.prompt = None if request.parts.guessed else request.prompt
        self._runtime.items.record(request.plan)
        if request.parts.guessed and len(self._counting) < _COUNTING:
            self._counting.add(job := self._counter.submit(self._count, request, decision))
            job.add_done_callback(self._counting.discard)

    def close(self) -> None:
        self._counter.shutdown(cancel_futures=True)

    def _count(self, request: Rewritten, decision: Decision) -> None:
        try:
            head, history, lengths = request.parts.lengths(self._runtime.reader.count)
            counted = replace(decision.request, head=head, history=history, lengths=lengths)
            self._runtime.planner.amend(decision, counted, request.prompt)
        except Exception as error:
            self._runtime.faults.note("kept its estimates", error)

    def _salt(self, tenant: Hashable) -> Json:
        if tenant and not self._shadow and self._runtime.engine_kind in providers.SALTED:
            return {"cache_salt": self._runtime.cache_salt(tenant)}
        return {}
