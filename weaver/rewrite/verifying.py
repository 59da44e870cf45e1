"""Checks a share of the live answers, and stops a step under which they suffer."""

import asyncio
import contextlib
import json
import random
import secrets
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from weaver.errors import LoggableError
from weaver.formats import read_usage
from weaver.formats.transcript import Json
from weaver.formats.usage import figure
from weaver.formats.wire import compact
from weaver.planner.listener import Listener
from weaver.planner.stats import Stats
from weaver.rewrite.checks import MARGIN, STEPS, Check, Trial
from weaver.rewrite.judging import PLANTS, SEEN_ENOUGH, Judge
from weaver.rewrite.memory import Recent, number
from weaver.rewrite.outline import OPTIONS
from weaver.settings import ProxySettings
from weaver.store.base import Store
from weaver.store.entries import CHECK, Note
from weaver.support.faults import Faults, logger
from weaver.support.threads import ForkSafeLock, Worker
from weaver.telemetry import totals

_LEVEL = 0.05
HORIZON = 10_000
"""With no harm past the margin, the chance of an alarm within so many checks is under `_LEVEL`."""
_STAKES = 0.05, 0.15, 0.35, 0.7
"""The small ones find a slight harm, and the large ones find a grave one soon."""
AT_ONCE = 2
"""Checks, each of which makes one call at a time."""
WAITING = 32
_SECONDS = 600
"""For one call."""
_PLANTED_EVERY = 5
_UNJUDGED = "could not check an answer"

Post = Callable[[bytes], tuple[int, bytes]]
"""Sends a body as the request's own was sent, from another thread. It gives the status too."""


class Alarm:
    """It bets that each loss exceeds the margin, and rings once its capital has grown 20 times.

    With no harm the bets are at best fair, so Ville's inequality bounds that chance. Half of the
    capital is there at the start. The rest comes bit by bit, as in Shiryaev and Roberts's test, so
    that a harm which begins late is found too.
    """

    def __init__(self) -> None:
        self._capital = [0.5] * len(_STAKES)

    @property
    def rings(self) -> bool:
        return sum(self._capital) / len(_STAKES) >= 1 / _LEVEL

    def add(self, loss: int) -> None:
        """Take 1 for an answer that did worse than its control, -1 for a better one, or 0."""
        self._capital = [
            (capital + 0.5 / HORIZON) * (1 + stake * (loss - MARGIN))
            for capital, stake in zip(self._capital, _STAKES, strict=True)
        ]


def from_loop(post: Callable[[bytes], Awaitable[tuple[int, bytes]]]) -> Post:
    """Have it run in the present event loop, which owns the transport's connections."""
    loop = asyncio.get_running_loop()

    async def posted(body: bytes) -> tuple[int, bytes]:
        return await post(body)

    def wait(body: bytes) -> tuple[int, bytes]:
        if not loop.is_running():
            raise LoggableError("its event loop has ended")
        future = asyncio.run_coroutine_threadsafe(posted(body), loop)
        try:
            return future.result(_SECONDS)
        finally:
            future.cancel()

    return wait


class CheckResult(NamedTuple):
    """What workers tell each other."""

    serial: int
    settings: int
    stopped: int
    """A bit for each of the `STEPS` that had been stopped."""
    step: int = -1
    """The riskiest one that the request had. With none, it only tells what is stopped."""
    loss: int = 0


class HarmEvidence:
    """The results since the last stop, from all workers that share a store and the settings."""

    def __init__(self, store: Store, settings: ProxySettings) -> None:
        self.stopped: tuple[str, ...] = ()
        self._store = store
        self._settings = number(settings.model_dump(include={*OPTIONS, "bridge"})) >> 16
        self._known = Recent[bool](20_000)  # a store may tell a result twice
        self._guard = ForkSafeLock()
        self._start(0)

    def add(self, step: str, loss: int, stopped: tuple[str, ...]) -> None:
        """`stopped` is as it was when the check began."""
        self.catch_up()
        with self._guard.lock:
            self._take(self._tell(_bits(stopped), STEPS.index(step), loss))

    def catch_up(self) -> None:
        while self._store.checks:
            with self._guard.lock, contextlib.suppress(LookupError, TypeError):
                self._take(CheckResult(*self._store.checks.popleft()[2]))

    def _start(self, bits: int) -> None:
        self.stopped = tuple(step for at, step in enumerate(STEPS) if bits >> at & 1)
        self._alarm = Alarm()
        self._excess = Counter[int]()  # by step
        self._checks = 0

    def _tell(self, *fields: int) -> CheckResult:
        result = CheckResult(secrets.randbits(48), self._settings, *fields)
        self._store.publish(Note([CHECK, [], list(result)]))
        return result

    def _take(self, result: CheckResult) -> None:
        if result.settings != self._settings or self._known.get(result.serial):
            return
        self._known.put(result.serial, True)
        self._stop(result.stopped, "another worker, or an earlier run, has shown harm")
        if result.step < 0 or result.stopped != _bits(self.stopped):
            return
        self._alarm.add(result.loss)
        self._excess[result.step] += result.loss
        self._checks += 1
        if self._alarm.rings:
            # After a long harmless run the excess may be negative for all.
            riskiest = min(+self._excess, default=result.step)
            cause = f"answers did worse than their controls too often, in {self._checks:,} checks"
            self._stop(1 << riskiest, cause)
            self._known.put(self._tell(_bits(self.stopped)).serial, True)

    def _stop(self, bits: int, cause: str) -> None:
        before = self.stopped
        if bits & ~_bits(before):
            self._start(bits | _bits(before))
            new = " and ".join(step for step in self.stopped if step not in before)
            rest = "Requests now go as they came" if "order" in new else "It checks the rest"
            logger.warning("weaver stops %s, since answers suffer harm: %s. %s.", new, cause, rest)


class Verifier(Listener):
    """Its threads do all the work, so no reply waits for it."""

    def __init__(self, store: Store, settings: ProxySettings, faults: Faults) -> None:
        self._share = settings.verify
        self._judge = Judge.named(settings.judge) if settings.verify else Judge()
        self._evidence = HarmEvidence(store, settings)
        self._faults = faults
        self._counts = Stats()
        self._random = random.Random()
        self._waiting = deque[Callable[[], None]]()
        self._workers = [Worker(partial(self._work, place)) for place in range(AT_ONCE)]
        self._guard = ForkSafeLock()

    def stopped(self) -> tuple[str, ...]:
        if self._share:
            self._evidence.catch_up()
        return self._evidence.stopped

    def draws(self) -> bool:
        return self._random.random() < self._share

    def submit(self, build: Callable[[], Check | None], post: Post) -> None:
        """`build` gives None for a request that must not be sent again."""
        if len(self._waiting) >= WAITING:
            self._count(checks_skipped=1)
            return
        self._waiting.append(partial(self._run, build, post))
        for worker in self._workers:
            worker.wake()
            worker.nudge()

    def add_to(self, stats: Stats) -> None:
        totals.add(stats, self._counts)
        stats.stopped += self._evidence.stopped

    def close(self, wait: bool) -> None:
        """A call that is under way is not waited for."""
        self._waiting.clear()
        for worker in self._workers:
            worker.stop()

    def _work(self, place: int) -> None:
        while self._workers[place].rest(None):
            with contextlib.suppress(IndexError):  # none is left
                while True:
                    self._waiting.popleft()()

    def _run(self, build: Callable[[], Check | None], post: Post) -> None:
        try:
            stopped = self.stopped()
            check = build()
            if check is None or set(check.steps) & set(stopped):  # a history may still have one
                self._count(checks_skipped=1)
            else:
                self._try(check, post, stopped)
        except Exception as error:
            self._count(checks_unjudged=1)
            if not self._workers[0].stopped:
                self._faults.note(_UNJUDGED, error)

    def _try(self, check: Check, post: Post, stopped: tuple[str, ...]) -> None:
        trial = Trial(check, partial(self._send, post), self._judge)
        loss = trial.scores().loss
        failure = trial.hearing.failure
        counts = self._counts
        is_due = counts.checks + counts.checks_unjudged >= _PLANTED_EVERY * counts.planted
        if is_due and str(trial.original):
            self._test_judge(trial)
        if loss is not None:
            self._evidence.add(check.steps[0], loss, stopped)
            self._count(checks=1, checks_worse=loss > 0, checks_better=loss < 0)
            return
        if failure:
            self._faults.note(_UNJUDGED, failure)
        self._count(checks_unjudged=1)

    def _test_judge(self, trial: Trial) -> None:
        counts = self._counts
        seen = trial.hearing.sees_planted(trial.original, counts.planted)
        self._count(planted=1, planted_seen=seen)
        if counts.planted == PLANTS and counts.planted_seen < SEEN_ENOUGH * PLANTS:
            logger.warning(
                "weaver's judge saw only %d of %d planted differences, so it may miss harm. Name a"
                " stronger one in `judge`.",
                *(counts.planted_seen, PLANTS),
            )

    def _send(self, post: Post, body: Json) -> Json:
        if self._workers[0].stopped:
            raise LoggableError("it is closed")
        self._count(check_calls=1)
        status, raw = post(compact(body))
        if status != 200:
            raise LoggableError(f"the upstream replied with status {status}")
        reply: Json = json.loads(raw)
        written = figure(reply, "usage.completion_tokens", "usage.output_tokens", "eval_count")
        read = read_usage(reply).prompt or figure(reply, "usage.input_tokens")
        self._count(check_prompt_tokens=read or 0, check_answer_tokens=written or 0)
        return reply

    def _count(self, **more: int) -> None:
        with self._guard.lock:
            for name, count in more.items():
                setattr(self._counts, name, getattr(self._counts, name) + count)


def _bits(steps: tuple[str, ...]) -> int:
    return sum(1 << STEPS.index(step) for step in steps)
