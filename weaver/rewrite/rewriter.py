"""From a client's request to the one that goes upstream, and all that follows from sending it."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from weaver.errors import SettingsError
from weaver.formats.providers import SALTED
from weaver.formats.transcript import Json, Transcript, Turn
from weaver.formats.usage import Counts
from weaver.formats.wire import Indexes, WireFormat, reader_of
from weaver.planner.aside import WEAVING, Phase
from weaver.planner.plan import Decision, FullPrompt, decision_of
from weaver.planner.stats import Stats
from weaver.rewrite import body as bodies
from weaver.rewrite import field, recall, rendering
from weaver.rewrite.advice import Advice
from weaver.rewrite.finders import Finders
from weaver.rewrite.labels import Labels, edited, has_lasting_numbers
from weaver.rewrite.learning import Learner, Lesson
from weaver.rewrite.learning.telling import Teller
from weaver.rewrite.limits import HostedTerms, Limits, tells_of_binding
from weaver.rewrite.memory import Memory, digest
from weaver.rewrite.outline import Outliner
from weaver.rewrite.recall import Allowed
from weaver.rewrite.rendering import for_tokenize
from weaver.rewrite.replies import WrittenAnswer
from weaver.rewrite.setbacks import Setbacks
from weaver.rewrite.simulation import Simulated, TokenFit, simulated
from weaver.rewrite.steps import Rewritten, Steps
from weaver.rewrite.tenants import Caller, Tenants, scope_of
from weaver.rewrite.text import joined
from weaver.rewrite.verifying import Verifier
from weaver.runtime import Runtime
from weaver.settings import ProxySettings
from weaver.support.threads import LIGHT
from weaver.telemetry.baseline import Whole
from weaver.telemetry.reports import SEEN
from weaver.telemetry.trace import WRITTEN


class Incoming(NamedTuple):
    """A client's request, as far as it could be read."""

    wire: WireFormat
    caller: Caller
    raw: bytes
    """Its own body, with the tenant's salt and without the field that is only for weaver."""
    body: Json
    scope: bytes | None
    came: Transcript | None = None
    reason: str = ""
    """Why no step can take it, if none can."""
    lessons: Sequence[Lesson] = ()

    @property
    def subject(self) -> Hashable:
        """Stands for the caller and the model."""
        return self.scope, repr(self.body.get("model"))

    @property
    def shares_cache(self) -> bool:
        """Whether it is a tenant's, and no salt keeps other tenants from its cached prompt."""
        return bool(self.caller.tenant) and not (self.wire.salted and self.body.get("cache_salt"))

    @property
    def is_signed(self) -> bool:
        return self.came is not None and any(turn.signed for turn in self.came.turns)


class Outgoing(NamedTuple):
    """What the steps made of it."""

    body: Json
    rewritten: Rewritten
    labels: Labels
    indexes: Indexes
    hides_usage: bool
    """Whether its stream is asked for a usage that the client did not ask for."""
    is_changed: bool
    """Whether a step has changed its prompt."""

    @property
    def labels_stay(self) -> str:
        """Why its labelled documents had to keep their order, if they did."""
        is_labelled = any(run.labelled for _, run in self.rewritten.came.runs())
        return self.rewritten.allowed.labels_stay if is_labelled else ""

    @property
    def keeps(self) -> bool:
        """Whether its prompt is to be kept for the chat's next turn, under its answer."""
        return self.rewritten.thread is not None

    @property
    def decision(self) -> Decision | None:
        return decision_of(self.rewritten.planned.plan)


class Rewriter:
    """Joins the steps to one engine's planner, store and counters. It is safe to share.

    An `Exchange` takes each request through it.
    """

    def __init__(self, runtime: Runtime, settings: ProxySettings) -> None:
        self.faults = runtime.faults
        self.advice = Advice(settings)
        self.terms = HostedTerms(runtime)
        self._limits = Limits(runtime)
        self.tenants = Tenants(settings, self._limits.takes_salt, runtime.cache_salt)
        self.setbacks = Setbacks()
        self.verifier = Verifier(runtime.store, settings, runtime.faults)
        self.deferred = deque[Callable[[], None]]()
        """What is done before the state is next read: recording a request that has left, or
        settling a dropped reply, which the garbage collector may close under the planner's lock."""
        self._runtime = runtime
        self._settings = settings
        self._finders = Finders(settings)
        self._memory = Memory(runtime.store)
        self._learner = None
        if settings.auto:
            teller = Teller(self.advice.spell, _what_it_does(settings))
            self._learner = Learner(self._memory, teller, self._finders.is_open)
        self._fit = TokenFit()
        self._steps = Steps(runtime.items, self._memory, self._fit, lambda: runtime.counts_exactly)
        self._outliner = Outliner(runtime.trace, runtime.given, settings) if runtime.trace else None
        runtime.state.listeners += self.setbacks, self.verifier

    def check_engine(self) -> None:
        """Refuse at the start what could serve no request. An engine that is down may come."""
        runtime = self._runtime
        if self.tenants.strict and not runtime.given.url:
            raise SettingsError("strict_tenants: it needs the URL of vLLM or SGLang in `engine`")
        if self.tenants.strict and runtime.lookup.server and runtime.engine_kind not in SALTED:
            raise SettingsError(
                "strict_tenants: the engine is not vLLM or SGLang, so takes no salt"
            )

    def work(self, raw: bytes) -> int:
        """Return the size for `off_loop`. A user's scorer may be slow, however short the text."""
        return max(len(raw), LIGHT + 1) if self._settings.scorer is not None else len(raw)

    def admit(self, wire: WireFormat, raw: bytes, caller: Caller) -> Incoming:
        """Salt a request. This comes before all else, so that no fault can lose the salt."""
        self._catch_up()
        parsed = bodies.parse(raw)
        salt = self.tenants.salt(wire, raw, parsed, caller)
        scope = scope_of(caller, parsed.body.get("cache_salt"))
        body = parsed.body | salt
        if field.NAME in body or not salt.keys().isdisjoint(parsed.body):
            raw = bodies.dumps(field.without(body), len(raw))
        else:
            raw = bodies.with_fields(raw, salt)
        return Incoming(wire, caller, raw, body, scope, reason=parsed.reason)

    def read(self, request: Incoming) -> Incoming:
        """Give it its transcript, with the documents found."""
        came = request.reason or rendering.parse(request.wire, request.body, request.scope)
        if isinstance(came, str):
            return request._replace(reason=came)
        is_signed = any(turn.signed for turn in came.turns)
        if is_signed and not self._limits.binds(request.wire, request.body, came):
            came = came._replace(turns=tuple(t._replace(loose=t.signed) for t in came.turns))
        if request.wire.is_held(request.body):
            return request._replace(came=came, reason="held")
        listed = field.find(came, request.body, self._memory)
        if isinstance(listed, str):
            return request._replace(came=came, reason=listed)
        came, reason = self._finders.find(came, listed)
        if self._learner is None or reason == "too_many":
            return request._replace(came=came, reason=reason)
        came, lessons = self._learner.find(came)
        return request._replace(
            came=came, reason="" if any(came.runs()) else reason, lessons=lessons
        )

    def rewrite(self, request: Incoming, avoid: Sequence[str], labels_stay: str) -> Outgoing:
        """Take a request that has documents. Nothing knows of the result until it is recorded."""
        wire, came = request.wire, request.came
        body = field.without(request.body)
        assert came is not None
        self.terms.see(body.get("model"))
        stopped = self.verifier.stopped()
        phase = self._phase(request, stopped)
        allowed = self._allowed(request, came, stopped)._replace(
            off=self._runtime.items.is_off(phase),
            labels_stay=labels_stay or self._why_labels_stay(request, stopped),
        )
        if "excerpts" in stopped:
            came = came.with_runs({index: run.choose(cuts={}) for index, run in came.runs()})
        opening = wire.opening_tokens
        rewritten = self._steps.rewrite(came, allowed, request.scope, opening, avoid, phase)
        new, indexes = rendering.render(wire, body, rewritten.prompt)
        is_changed = new is not body
        usage = wire.ask_for_usage(body) if self._wants_usage(request, is_changed) else {}
        labels = Labels.of(rewritten.prompt)
        return Outgoing(new | usage, rewritten, labels, indexes, bool(usage), is_changed)

    def record(self, request: Incoming, sent: Outgoing) -> None:
        """Note that the steps' result is being sent."""
        decision = sent.decision
        if decision:
            decision.memo[SEEN] = True
        if decision and self._runtime.baseline:
            self._follow(request, sent, decision)
        elif decision and sent.keeps:
            decision.memo["length"] = self._simulated(request, sent.rewritten.prompt).length
        if decision and self._outliner:
            decision.memo.setdefault(WRITTEN, None)  # else it gets a line that has no turns
        tokens = None
        messages = request.wire.chat_messages(sent.body)
        if messages is not None:
            rest = sent.body.get("cache_salt"), for_tokenize(sent.body)
            tokens = FullPrompt(messages, sent.body.get("tools") or (), *rest)
        self._steps.record(sent.rewritten, tokens)
        assert request.came is not None
        field.remember(request.came, request.body, self._memory)

    def note(self, request: Incoming, sent: Outgoing | None) -> None:
        """Learn from a request, advise on it and trace it, once however often it is tried."""
        reason = sent.labels_stay if sent else request.reason
        self.advice.left_alone(reason)
        came = request.came
        if came is None:
            return
        decision = sent.decision if sent else None
        self.advice.consider(sent.rewritten.came if sent else came)
        if self._settings.appends and sent and not sent.keeps:
            bar_on_labels = sent.rewritten.allowed.bar_on_kept_labels
            self.advice.not_kept(came, self._reader(request), bar_on_labels)
            self._not_kept(request, came)
        if self._outliner or (self._settings.auto and not self._settings.appends):
            came = came._replace(chat=self.advice.follow(came, decision, self._runtime.settings))
        if self._learner:
            self._learner.learn(came, request.lessons)
        if self._outliner:
            theirs = request.caller, request.scope, request.wire, request.body
            planned = sent.rewritten.planned if sent else None
            self._outliner.write(came, *theirs, reason, self._runtime.settings, planned)

    def observe(self, sent: Outgoing, usage: Counts, first_token: float | None) -> None:
        plan = sent.rewritten.planned.plan
        self._runtime.items.report(plan, usage.cached, usage.prompt, first_token)
        self._steps.observe(sent.rewritten, usage)
        length = sent.decision.memo.get("length") if sent.decision else None
        if length and usage.prompt:
            self._fit.learn(length, usage.prompt)

    def remember(self, request: Incoming, sent: Outgoing, answer: WrittenAnswer) -> None:
        """Keep its chat, and where it had weaver's labels. Count it if it cites wrongly."""
        theirs = edited(*answer)
        opening = request.wire.opening_tokens
        held = self._steps.answered(sent.rewritten, theirs, answer.text, request.scope, opening)
        if held and sent.decision:
            self._follow_answer(request, held, theirs, sent)
        if not sent.labels:
            return
        if answer.edits:
            self._memory.keep(*recall.offsets(sent.rewritten.came, *answer))
        wrongly = sent.labels.is_miscited(answer.text, request.raw.decode(errors="ignore"))
        if wrongly or answer.edits:
            self.setbacks.cited(request.subject, wrongly)

    def cancel(self, sent: Outgoing) -> None:
        self._runtime.items.cancel(sent.rewritten.planned.plan)

    def take_back(self, request: Incoming, refused: Outgoing, words: bytes) -> None:
        """The upstream has refused it in those words, and then taken the client's own request. So
        the change was the cause. If that added documents, their length is taken for it.
        """
        rewritten = refused.rewritten
        self._steps.take_back(rewritten)
        turns = rewritten.prompt.turns
        if any(turn.loose for turn in turns) and any(turn.added for turn in turns):
            self._limits.found_binding(rewritten.came)
        if tells_of_binding(words):  # that is this conversation's alone
            return
        if any(each.added for _, run in rewritten.prompt.runs() for each in run.documents):
            sent = self._simulated(request, rewritten.prompt)
            self._limits.refused(rewritten.came, sent.request.prompt_tokens)
            return
        cause = "the upstream refused a rewritten request, and took the client's own"
        if refused.hides_usage:
            self.setbacks.pause("asking for usage", request.subject, cause)
        if refused.is_changed and not (refused.hides_usage and b"stream_options" in words):
            self.setbacks.pause("rewriting", request.subject, cause)

    def forget(self) -> None:
        self._catch_up()
        self._steps.kept.forget()

    def passed(self, request: Incoming) -> None:
        """The upstream has taken a request that has no plan, which the baseline still follows."""
        if request.came is None:
            return
        self._not_kept(request, request.came)
        baseline = self._runtime.baseline
        if baseline:
            prompt = self._simulated(request, request.came)
            self._runtime.state.change(baseline.passed, prompt.request)

    def is_unbound(self, request: Incoming) -> bool:
        """Tell whether the conversation's signed reasoning has needed the provider's remedy."""
        return request.is_signed and self._memory.get(_first_signature(request)) is not None

    def unbind(self, request: Incoming) -> None:
        self._memory.keep(_first_signature(request), ())

    def verdict(self, sent: Outgoing) -> str:
        """Return the reply's header. It has no figure of tokens: a predicted hit, or a length that
        has been counted, would tell what other readers have sent.
        """
        decision = sent.decision
        if decision is None:
            return "error"
        if decision.phase.aside or self._settings.shadow:
            return decision.phase.aside or "shadow"
        told: dict[str, object] = {"chunks": len(decision.retrieved.keys)}
        if sent.labels_stay:
            told["kept"] = sent.labels_stay
        if sent.rewritten.thread:
            told["chat"] = sent.rewritten.thread.verdict
        return "; ".join(["woven", *(f"{name}={value}" for name, value in told.items())])

    def stats(self) -> Stats:
        self._catch_up()
        self.verifier.stopped()  # which takes in other workers' results
        return self._runtime.state.stats()

    def close(self) -> None:
        self._catch_up()
        self._steps.close()
        self._runtime.close()

    def _catch_up(self) -> None:
        while self.deferred:
            try:
                job = self.deferred.popleft()
            except IndexError:  # another thread was first
                return
            job()

    def _phase(self, request: Incoming, stopped: Collection[str]) -> Phase:
        if request.caller.off:
            return Phase("off")
        schedule = self._runtime.items.schedule
        phase = schedule.phase() if schedule else WEAVING
        is_paused = "order" in stopped or self.setbacks.is_paused("rewriting", request.subject)
        return Phase("paused") if is_paused and not phase.aside else phase

    def _allowed(self, request: Incoming, came: Transcript, stopped: Collection[str]) -> Allowed:
        """Answers have suffered under the steps that are `stopped`."""
        wire, body, settings = request.wire, request.body, self._settings
        if wire.drops_history(body):  # to which a pointer may lead
            stopped = *stopped, "references", "chunks_first", "append_only"
        # A question or a score is hard to guess, and so hides what follows it in a shared cache.
        hides = request.shares_cache and not settings.names_layout
        moves = settings.moves and "chunks_first" not in stopped and not hides
        if moves and not settings.names_layout:
            moves = not has_lasting_numbers(came)
        bridges = bool(self._runtime.settings.bridge) and "bridges" not in stopped
        allowed = Allowed(
            references=settings.shortens and "references" not in stopped,
            chunks_first=moves and self._limits.may_move(wire, body),
            scores_stay=hides,
            reader=None if "append_only" in stopped else self._reader(request),
            bridges=bridges and not self._limits.binds(wire, body, came),
            has_tools=bool(body.get("tools") or body.get("functions")),
        )
        if not allowed.bridges and allowed.reader is None:
            return allowed
        room = self._limits.room(wire, body, came)
        return allowed._replace(room=room, relocates=self._may_relocate(request, came))

    def _why_labels_stay(self, request: Incoming, stopped: Collection[str]) -> str:
        if not self._settings.relabels:
            return "setting"
        if self.setbacks.is_paused("relabelling", request.subject):
            return "miscited"
        return request.wire.why_labels_stay(request.body) or ("harm" if "labels" in stopped else "")

    def _reader(self, request: Incoming) -> Hashable:
        """Return None unless `append_only` may act. With public documents, no name is a name."""
        if not self._settings.appends or not self._limits.caches_turns(request.wire):
            return None
        reader = reader_of(request.body)
        return reader if reader or self._settings.public_documents else None

    def _may_relocate(self, request: Incoming, came: Transcript) -> bool:
        """A server carries the messages of a stored response forward, and not its instructions."""
        wire, body = request.wire, request.body
        is_chained = self._memory.get(digest("chained", came.context)) is not None
        if is_chained and wire.is_stored(body):
            return False
        return self._limits.may_move(wire, body) and not self._limits.binds(wire, body, came)

    def _not_kept(self, request: Incoming, came: Transcript) -> None:
        if not self._settings.appends:
            return
        reader = reader_of(request.body)
        if request.reason == "held":
            self._memory.keep(digest("chained", came.context), ())
        elif reader and not self._settings.public_documents:
            self._steps.chats.not_kept(came, reader)

    def _wants_usage(self, request: Incoming, is_changed: bool) -> bool:
        """A request that no step has changed keeps its bytes, unless the operator is measuring."""
        measures = self._settings.shadow or self._settings.holdout > 0
        # llama.cpp tells its hits unasked, in fields that would move to the hidden event.
        if self._runtime.engine_kind == "llama.cpp" or request.caller.off:
            return False
        is_paused = self.setbacks.is_paused("asking for usage", request.subject)
        return (is_changed or measures) and not is_paused

    def _simulated(self, request: Incoming, prompt: Transcript) -> Simulated:
        salt = repr(request.body.get("cache_salt"))
        return simulated(prompt, salt, request.wire.opening_tokens, self._fit)

    def _follow(self, request: Incoming, sent: Outgoing, decision: Decision) -> None:
        """Show the baseline both prompts. What a tenant's salt costs is not held against weaver."""
        assert request.came is not None
        came = self._simulated(request, request.came)
        after = self._simulated(request, sent.rewritten.prompt) if sent.is_changed else came
        decision.memo["whole"] = Whole(came.request, after.request)
        decision.memo["length"] = after.length

    def _follow_answer(
        self, request: Incoming, held: Transcript, theirs: str, sent: Outgoing
    ) -> None:
        """Show the baseline an answer that the engine holds, after both prompts."""
        baseline, came = self._runtime.baseline, request.came
        has_answer = len(held.turns) > len(sent.rewritten.prompt.turns)
        if not (baseline and came and sent.decision and has_answer):
            return
        came = came._replace(turns=(*came.turns, Turn("assistant", (theirs,))))
        whole = Whole(*(self._simulated(request, each).request for each in (came, held)))
        self._runtime.state.change(baseline.answered, sent.decision.replica, whole)


def _what_it_does(settings: ProxySettings) -> str:
    if settings.shadow:
        return "records them, in shadow mode"
    others = {
        "moves them ahead where that pays": settings.moves,
        "keeps them in a chat's turns": settings.appends,
        "shortens repeats": settings.shortens,
    }
    *first, last = "reorders them", *filter(others.get, others)
    return f"{', '.join(first)} and {last}" if first else last


def _first_signature(request: Incoming) -> bytes:
    assert request.came is not None
    turn = next(turn for turn in request.came.turns if turn.signed)
    return digest("unbound", request.came.context, text=joined(turn.before))
