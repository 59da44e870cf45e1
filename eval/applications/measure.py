"""Runs one application before a new proxy, and counts."""

import contextlib
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from eval.applications.data import Data, Passage
from eval.applications.engine import DIRECT, OPENING, PROXIED, Scripted, Tap, listening, model_of
from eval.applications.frameworks import Application, Setup
from eval.webui.app import serving

OPTIONS = ("--auto",)
FOUND = "weaver found documents"


@dataclass
class Result:
    tokens: Counter[str]
    cached: Counter[str]
    learned: tuple[int, int] | None = None
    """The question, and the request, after which the log first said that it found documents."""
    counts: Counter[str] = field(default_factory=Counter)
    log: str = ""

    def computed(self, arm: str) -> int:
        return self.tokens[arm] - self.cached[arm]

    @property
    def saving(self) -> float:
        return 1 - self.computed(PROXIED) / self.computed(DIRECT)


def measure(
    application: Application,
    data: Data,
    engine: str | None = None,
    options: Sequence[str] = OPTIONS,
    answer_tokens: int | None = None,
) -> Result:
    """Without an engine's URL the model is scripted, and texts and citations are checked too."""
    scripted = Scripted()
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(httpx.Client(timeout=600))
        upstream = engine or stack.enter_context(listening(scripted))
        model = model_of(client, engine) if engine else "scripted"
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        logged = ["bash", "-c", 'exec "$@" 2> >(tee "$0" >&2)', str(log)]
        weaver = [sys.executable, "-m", "weaver", "serve", f"--upstream={upstream}", *options]
        proxy = stack.enter_context(serving([*logged, *weaver]))
        tap = Tap(client, upstream, proxy, answer_tokens)
        url = stack.enter_context(listening(tap))
        ask = stack.enter_context(application(Setup(f"{url}/v1", model, data)))
        result = Result(tap.tokens, tap.cached)
        for number, question in enumerate(data.questions, 1):
            passages = data.search(question)
            scripted.question = question
            scripted.cites = passages[number % len(passages)]["text"]
            answer = ask(question)
            if not result.learned and FOUND in log.read_text():
                result.learned = number, tap.requests
            if not engine:
                result.counts += _checked(scripted, passages, answer.cited)
        result.log = log.read_text()
    return result


def _checked(model: Scripted, passages: list[Passage], cited: str | None) -> Counter[str]:
    """Count the passages that the application sent in one piece, and those that arrived so."""
    came = _words(model.prompts[DIRECT])
    arrived = _words(model.prompts[PROXIED])
    sent = [text for passage in passages if (text := _words(passage["text"])) in came]
    return Counter(
        passages=len(sent),
        whole=sum(text in arrived for text in sent),
        citations=int(cited is not None),
        right=int(model.cites[:OPENING] in (cited or "")),
    )


def _words(text: str) -> str:
    """Keep only the ASCII words, however the layout quotes, escapes or indents them."""
    unescaped = re.sub(r"\\+(?:[nt]|u[0-9a-f]{4})", " ", text)
    return " ".join(re.findall(r"\w+", unescaped, re.ASCII))
