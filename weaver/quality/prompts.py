"""The prompt that each arm makes of a trace's questions, by the library's own steps."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from weaver.api import Weaver
from weaver.engines.protocol import Engine, Messages
from weaver.errors import WeaverError
from weaver.formats.chat import Chat
from weaver.formats.terms import PROVIDERS
from weaver.formats.turns import text_of
from weaver.planner.plan import decision_of
from weaver.prompt import PromptBuilder
from weaver.rag.comparison import UNAFFECTED
from weaver.replay.readers.fields import decoded
from weaver.replay.report import share_saved
from weaver.replay.trace import TraceRequest
from weaver.rewrite.checks import Check
from weaver.rewrite.labels import Labels
from weaver.settings import Settings

INSTRUCTIONS = "Answer the question from the sources, in as few words as you can. Do not cite."
AS_RETRIEVED = {"policy": "retrieval", "pin": 0, "bridge": 0, "excerpt": 1}
WITHOUT, WITH, CONTROL = "without", "with", "control"
_LIVE = UNAFFECTED.keys() - {*AS_RETRIEVED, "keep", "whole", "scorer"}
"""Settings that tie a Weaver to a live service, such as its store and its trace file."""


class Case(NamedTuple):
    id: Any
    check: Check
    correct: Sequence[str]  # none, if the file has none


class Sample(NamedTuple):
    cases: list[Case]
    """One for each request that the settings change, latest first."""
    requests: int
    saving: float  # predicted, of the computed tokens


class Treatment(NamedTuple):
    """How the prompts of one arm are built."""

    settings: Mapping[str, Any]
    top: int | None = None
    """The chunks that it is given; by default, all."""
    swaps: bool = False
    """Whether two neighbours among them change places."""


class Built(NamedTuple):
    messages: Messages
    computed: int  # predicted
    steps: tuple[str, ...]

    @property
    def texts(self) -> list[str]:
        """What the model reads, without a hosted API's cache markers."""
        return [*map(text_of, self.messages)]


class Question(NamedTuple):
    id: Any
    query: str
    answers: list[str]  # none, if the trace has none
    prompts: dict[str, Built]  # by arm; the others are held against the first

    def differs(self, one: str, other: str) -> bool:
        return self.prompts[one].texts != self.prompts[other].texts


def with_and_without(settings: Settings, engine: Engine) -> dict[str, Treatment]:
    """Return the arms for a user's settings, with the cache's shape taken from the engine."""
    hosted = engine.kind in PROVIDERS
    block = None if hosted else engine.block_size
    settings = settings.informed(engine.cache_tokens, block, engine.window, **engine.layers)
    usable = inspect.signature(Weaver).parameters.keys() - _LIVE
    own = {name: getattr(settings, name) for name in settings.model_fields_set & usable}
    if hosted:
        own["engine"] = f"{engine.kind}:{engine.model}"
    else:
        own.setdefault("tokenizer", engine.count)
    without = Treatment(own | AS_RETRIEVED, settings.keep)
    return {WITHOUT: without, WITH: Treatment(own), CONTROL: without._replace(swaps=True)}


def sample_of(questions: Sequence[Question]) -> Sample:
    """Take questions that have the arms of `with_and_without`."""
    cases = []
    for question in (each for each in questions if each.differs(WITHOUT, WITH)):
        arms = [question.prompts[name] for name in (WITHOUT, WITH, CONTROL)]
        came, sent, control = ({"messages": list(arm.messages)} for arm in arms)
        about = question.query, arms[0].texts[-1], arms[1].steps
        check = Check(Chat(), *about, came, sent, control, Labels({}))
        cases.append(Case(question.id, check, question.answers))
    before, after = (sum(q.prompts[name].computed for q in questions) for name in (WITHOUT, WITH))
    return Sample(cases, len(questions), share_saved(before, after))


def with_texts(trace: Iterable[TraceRequest]) -> Iterator[TraceRequest]:
    """Yield the rows that have chunks. Each must have its words."""
    count = 0
    for row in (row for row in trace if row.chunks):
        if not (row.request.query or "").strip() or None in row.request.texts:
            raise WeaverError(
                f'request {row.id!r:.80} needs its "query" and the "text" of each chunk;'
                " --query-field, and --corpus or --chunk-text-field, say where they are."
                " Weaver's own trace has them only if it was recorded with WEAVER_TRACE_TEXT=1"
            )
        count += 1
        yield row
    if not count:
        raise WeaverError("no request of the trace has any chunks")


def build(
    trace: Iterable[TraceRequest],
    arms: Mapping[str, Treatment],
    last: int,
    instructions: str = INSTRUCTIONS,
    room: int | None = None,
) -> list[Question]:
    """Return the `last` questions, latest first. The earlier ones warm each arm's cache model.

    A bridge keeps its prompt within `room` tokens.
    """
    questions: deque[Question] = deque(maxlen=last)
    with ExitStack() as stack:
        weavers = {
            name: stack.enter_context(closing(Weaver(**UNAFFECTED | dict(arm.settings))))
            for name, arm in arms.items()
        }
        builders = {
            name: PromptBuilder(weaver, instructions=instructions, answer_tokens=0)
            for name, weaver in weavers.items()
        }
        for number, row in enumerate(with_texts(trace)):
            query = row.request.query or ""
            prompts = {}
            for name, arm in arms.items():
                texts = list(row.request.texts[: arm.top])
                if arm.swaps and len(texts) > 1:
                    at = number % (len(texts) - 1)
                    texts[at : at + 2] = texts[at + 1], texts[at]
                # A prefix keeps tenants apart as a scope does, and puts no tag in the prompt.
                prompt = builders[name].build(
                    texts, query, prefix=row.request.context, max_tokens=room, allow=True
                )
                if (decision := decision_of(prompt.plan)) is None:
                    raise WeaverError(f"request {row.id!r:.80} could not be planned")
                weavers[name].record(prompt.plan)
                computed = decision.request.prompt_tokens - decision.predicted
                taken = {"excerpts": decision.cuts, "bridges": decision.request.added, "order": 1}
                prompts[name] = Built(prompt.messages, computed, tuple(filter(taken.get, taken)))
            answers = list(correct_answers(row.answers, row.id))
            questions.appendleft(Question(row.id, query, answers, prompts))
    return [*questions]


def correct_answers(written: Any, id_: Any) -> tuple[str, ...]:
    given = decoded(written)  # a table's cell may spell a list
    given = given.get("text", given) if isinstance(given, dict) else given
    answers = []
    for each in given if isinstance(given, list) else [given]:
        answer = each.get("text", each) if isinstance(each, dict) else each  # as in SQuAD
        if isinstance(answer, dict | list):
            raise WeaverError(f"request {id_!r:.80}: an answer should be a text or a number")
        if answer is not None and answer == answer:  # a data frame writes NaN for none
            answers.append(f"{answer:.15g}" if isinstance(answer, float) else str(answer).strip())
    return tuple(filter(None, answers))
