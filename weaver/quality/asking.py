"""Sends the checks' requests to the engine, none of them twice, and scores the answers."""

import hashlib
import json
import os
import secrets
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import httpx

from weaver.engines.http import Connection
from weaver.engines.protocol import Engine, EngineError
from weaver.errors import WeaverError
from weaver.formats.transcript import Json
from weaver.formats.turns import text_of
from weaver.formats.wire import WireFormat
from weaver.quality.prompts import Case
from weaver.quality.scoring import exact_match, f1
from weaver.rewrite.checks import Scores, Send, Trial
from weaver.rewrite.judging import PLANTS, Hearing, Judge, Said

_HEADER = b'{"weaver_answers": 1}\n'
_REFUSED = 400, 413, 422


def key_of(reader: str, texts: Iterable[str]) -> str:
    """`reader` names all that an answer depends on beside its prompt, such as the model."""
    spelled = json.dumps([reader, *texts])
    return hashlib.sha256(spelled.encode()).hexdigest()[:32]


class Saved:
    """The replies so far, by their keys, and the file that lets a run go on later."""

    def __init__(self, path: Path | None) -> None:
        self.known = _load(path) if path else {}
        self._path = path
        self._lock = threading.Lock()

    def keep(self, replies: Mapping[str, str]) -> None:
        with self._lock:
            self.known |= replies
            if self._path:
                with self._path.open("a", encoding="ascii") as file:
                    file.write(json.dumps(replies) + "\n")


def _load(path: Path) -> dict[str, str]:
    """Start the file if it is new, and drop a last line that an interrupted run left torn."""
    known: dict[str, str] = {}
    with path.open("a+b") as file:
        file.seek(0)
        if not (header := file.readline(100)):
            file.write(_HEADER)
        elif header.rstrip() != _HEADER.rstrip():
            raise WeaverError(f"{path} is not a file of answers that `weaver quality` wrote")
        for number, line in enumerate(file.readlines(), 2):
            if not line.endswith(b"\n"):
                file.truncate(file.tell() - len(line))
                break
            try:
                known |= {key: "" + answer for key, answer in json.loads(line).items()}
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise WeaverError(f"{path}, line {number} is damaged") from None
    return known


class Sender(Protocol):
    """The way to the engine."""

    def key(self, wire: WireFormat, body: Json) -> str: ...

    def ask(self, wire: WireFormat, body: Json) -> str:
        """Return what is saved of the reply."""

    def reply(self, saved: str) -> Json: ...


class BodySender(Connection):
    """Takes requests as they are, on their own routes."""

    def __init__(self, url: str, takes_salt: bool) -> None:
        super().__init__(url)
        # With it, a live service's callers cannot probe for these prompts.
        self._salt = {"cache_salt": secrets.token_hex(16)} if takes_salt else {}

    def key(self, wire: WireFormat, body: Json) -> str:
        return key_of(wire.name, [json.dumps(body, sort_keys=True)])

    def ask(self, wire: WireFormat, body: Json) -> str:
        path = wire.path if wire.name == "ollama" else self.api + wire.path.removeprefix("/v1")
        reply = self.post(path, (self._salt if wire.salted else {}) | body)
        if not isinstance(reply, dict):
            raise EngineError(f"{self.name} does not reply with a JSON object")
        return json.dumps(reply)

    def reply(self, saved: str) -> Any:
        with self.explained():
            return json.loads(saved)

    def _new_client(self) -> httpx.Client:
        client = super()._new_client()
        client.headers["anthropic-version"] = "2023-06-01"
        if key := os.environ.get("WEAVER_API_KEY", "").strip():
            client.headers["x-api-key"] = key
        return client


class ChatSender:
    """Takes a chat's messages, for any kind of engine. `judging` has the model of a named judge."""

    def __init__(self, engine: Engine, max_tokens: int, judging: Engine) -> None:
        self._engine = engine
        self._judging = judging
        self._max_tokens = max_tokens
        self._salt = secrets.token_hex(16)

    def key(self, wire: WireFormat, body: Json) -> str:
        return key_of(f"{self._of(body).model} {self._max_tokens}", map(text_of, body["messages"]))

    def ask(self, wire: WireFormat, body: Json) -> str:
        stream = self._of(body).stream
        events = stream(body["messages"], max_tokens=self._max_tokens, cache_salt=self._salt)
        return "".join(event for event in events if isinstance(event, str))

    def reply(self, saved: str) -> Json:
        return {"choices": [{"message": {"content": saved}}]}

    def _of(self, body: Json) -> Engine:
        return self._judging if "model" in body else self._engine


class CaseResult(NamedTuple):
    case: Case
    before: Said
    after: Said
    scores: Scores
    hearing: Hearing


class Asking:
    """Runs the checks, and asks only what is not saved."""

    def __init__(self, sender: Sender, judge: Judge, saved: Saved) -> None:
        self._sender = sender
        self._judge = judge
        self._saved = saved

    def calls(self, cases: Sequence[Case]) -> tuple[int, int]:
        """Return how many answers are still to be got, and the most that the judge is asked."""
        keys = set[str]()
        judged = min(len(cases), PLANTS)
        for case in cases:
            check = case.check
            times = Counter[str]()
            controls = [check.control] * (check.has_control and not case.correct)
            bodies = check.came, check.sent, *controls
            keys.update(self._key(check.wire, body, times) for body in bodies)
            judged += 2 if case.correct or check.has_control else 3
        return len(keys - self._saved.known.keys()), judged

    def results(
        self, cases: Sequence[Case], parallel: int
    ) -> Generator[CaseResult | EngineError, None, None]:
        """Yield, in order, each result, or the error with which the engine refused a prompt."""
        if parallel == 1:  # in this thread, where Ctrl-C can stop it
            yield from map(self._result, cases)
            return
        with ThreadPoolExecutor(parallel) as pool:
            yield from pool.map(self._result, cases)

    def _result(self, case: Case) -> CaseResult | EngineError:
        try:
            trial = Trial(case.check, self._send_once(case.check.wire), self._judge)
            scores = _by_correct(trial, case.correct) if case.correct else trial.scores()
        except EngineError as error:
            if error.status not in _REFUSED:
                raise
            return error
        return CaseResult(case, trial.original, trial.rewritten, scores, trial.hearing)

    def _send_once(self, wire: WireFormat) -> Send:
        times = Counter[str]()

        def send(body: Json) -> Json:
            key = self._key(wire, body, times)
            if key not in self._saved.known:
                self._saved.keep({key: self._sender.ask(wire, body)})
            return self._sender.reply(self._saved.known[key])

        return send

    def _key(self, wire: WireFormat, body: Json, times: Counter[str]) -> str:
        """A control in which nothing could be swapped is the same request, sampled again."""
        key = self._sender.key(wire, body)
        times[key] += 1
        return key if times[key] == 1 else f"{key} again"


def planted(results: Sequence[CaseResult]) -> tuple[int, int] | None:
    """Return how many planted differences the judge sees, and of how many; or None if correct
    answers have decided all without it.
    """
    if all(each.case.correct and not each.hearing.needed_judge for each in results):
        return None
    tried = [each for each in results if str(each.before)][:PLANTS]
    seen = sum(each.hearing.sees_planted(each.before, n) for n, each in enumerate(tried))
    return seen, len(tried)


def _by_correct(trial: Trial, correct: Sequence[str]) -> Scores:
    """An answer passes if it agrees with the correct one that shares most of its words."""
    is_same = trial.original == trial.rewritten

    def passes(answer: Said) -> bool | None:
        text = str(answer)
        nearest = max(correct, key=lambda each: f1(text, [each]))
        is_exact = bool(exact_match(text, correct))
        shares_words = f1(text, [nearest]) > 0
        if is_exact or is_same or not shares_words:
            return shares_words
        return trial.hearing.agree(Said(nearest), Said(text))

    return Scores(passes(trial.original), passes(trial.rewritten))
