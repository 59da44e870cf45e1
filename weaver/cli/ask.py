"""`weaver ask`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from weaver.cli import options
from weaver.cli.output import embedding_bar, quiet_models, say, warn
from weaver.engines.probe import PRICES, probe
from weaver.engines.protocol import Engine, EngineError
from weaver.errors import WeaverError
from weaver.formats.terms import PROVIDERS
from weaver.rag.answer import Answer, Answerer, Preloaded, warm
from weaver.rag.index import DEFAULT_EMBEDDER, Index, default_path
from weaver.rag.passages import Folder, Passage
from weaver.settings import Settings, load

_HYBRID_BRIDGE = 4
_PACK_TOKENS = 8192
_Find = Callable[[str], list[Passage]]


class Mode(StrEnum):
    rag = "rag"
    cag = "cag"
    hybrid = "hybrid"


@options.takes(*options.PLANNING)
def ask(
    docs: Annotated[Path, typer.Option(help="A folder of text and Markdown.")],
    question: Annotated[
        str | None, typer.Argument(help="Without one, questions are read a line at a time.")
    ] = None,
    mode: Annotated[
        Mode, typer.Option(help="rag retrieves; cag preloads it all; hybrid does some of each.")
    ] = Mode.rag,
    engine: options.EngineName = "embedded",
    model: options.Model = None,
    vllm_options: options.VllmOptions = None,
    top_k: options.TopK = 5,
    max_tokens: options.MaxTokens = 128,
    scope: Annotated[str | None, typer.Option(help="A tenant, sent as cache_salt.")] = None,
    kv_file: Annotated[Path | None, typer.Option(help="For cag: keeps the KV on disk.")] = None,
    pack_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"For hybrid: the packs' budget. [{_PACK_TOKENS}]")
    ] = None,
    past_questions: Annotated[
        Path | None, typer.Option(help="For hybrid: past questions, one a line.")
    ] = None,
    embedder: Annotated[
        str, typer.Option(help="A sentence-transformers model.")
    ] = DEFAULT_EMBEDDER,
    index: Annotated[Path | None, typer.Option(help="The index file. [in ~/.cache]")] = None,
    encoding: options.Encoding = None,
    config: options.Config = None,
    **given: Any,
) -> None:
    """Answer from a folder of documents: retrieve, reorder, and stream the answer."""
    # Mistakes that are quick to find come before the models, which are slow to load.
    if question is not None and not question.strip():
        raise WeaverError("the question is empty")
    if kv_file is not None and (mode != Mode.cag or engine != "embedded"):
        raise WeaverError("--kv-file needs --mode cag and the embedded engine")
    if kv_file is not None and not kv_file.parent.is_dir():
        raise WeaverError(f"--kv-file should be in a folder that exists, not {kv_file.parent}")
    if (past_questions or pack_tokens) and mode != Mode.hybrid:
        flag = "--past-questions" if past_questions else "--pack-tokens"
        raise WeaverError(f"{flag} needs --mode hybrid")
    chosen = load(Settings, config, given)
    given = _for_mode(mode, given, chosen)
    past = past_questions and options.read_questions(past_questions, encoding)
    folder = Folder(docs, encoding)
    passages = folder.passages()
    quiet_models()
    with closing(options.open_engine(engine, model, vllm_options)) as opened:
        answerer: Answerer
        if mode == Mode.cag:
            answerer = Preloaded(opened, max_tokens, **given, config=config)
            find = _whole(answerer, folder, scope, kv_file)
        else:
            if mode == Mode.hybrid or (chosen.bridge and question is None):  # so it can bridge
                given |= _prices(opened, chosen)
            answerer = Answerer(opened, max_tokens, **given, config=config)
            search = Index(index or default_path(str(docs.resolve())), embedder)
            search.sync(passages, embedding_bar)
            find = _nearest(answerer, folder, search, top_k)
            if mode == Mode.hybrid:
                likely = map(find, past) if past else search.neighbours(top_k)
                packs = answerer.weaver.choose_packs(likely, tokens=pack_tokens or _PACK_TOKENS)
                warn(f"Preloading {sum(map(len, packs)):,} passages in {len(packs):,} packs")
                warm(answerer, packs, scope)
        asked = _questions() if question is None else [question]
        if not _answer_all(answerer, find, asked, scope, whole=mode == Mode.cag):
            raise typer.Exit(2)


def _for_mode(mode: Mode, given: dict[str, Any], chosen: Settings) -> dict[str, Any]:
    if mode == Mode.cag and (named := [name for name in given if given[name] is not None]):
        raise WeaverError(f"--mode cag retrieves nothing, so it takes no --{named[0]}")
    if mode == Mode.hybrid:
        bridge = chosen.bridge if "bridge" in chosen.model_fields_set else _HYBRID_BRIDGE
        if chosen.policy != "best" or not bridge:
            raise WeaverError("--mode hybrid needs the policy best, and a bridge of more than 0")
        return given | {"bridge": bridge}
    return given


def _prices(engine: Engine, chosen: Settings) -> dict[str, Any]:
    if chosen.model_fields_set.intersection(PRICES) or engine.kind in PROVIDERS:
        return {}
    warn("Timing the engine, to learn which bridges pay. See `weaver calibrate`.")
    try:
        return probe(engine).settings
    except EngineError as error:
        warn(f"Going on with the default prices: {error}")
        return {}


def _answer_all(
    answerer: Answerer, find: _Find, questions: Iterable[str], scope: str | None, whole: bool
) -> bool:
    """Return whether all were answered. One failure does not cost the warm cache."""
    answered = True
    for question in questions:
        try:
            found = find(_checked(question))
            answer = answerer.answer(found, question, scope=scope, on_text=lambda t: say(t, ""))
        except WeaverError as error:
            warn(f"weaver: {error}")
            answered = False
        else:
            _report(answer, None if whole else len(found))
    return answered


def _nearest(answerer: Answerer, folder: Folder, index: Index, k: int) -> _Find:
    def find(question: str) -> list[Passage]:
        answerer.weaver.forget([*index.sync(folder.passages(), embedding_bar)])
        return index.search(question, k)

    return find


def _whole(answerer: Preloaded, folder: Folder, scope: str | None, file: Path | None) -> _Find:
    loaded = folder.passages()
    warn(f"Preloading {len(loaded):,} passages")
    answerer.load(loaded, scope, file)

    def find(_question: str) -> list[Passage]:
        nonlocal loaded
        if (passages := folder.passages()) != loaded:
            warn("The files have changed. Preloading them again")
            answerer.load(passages, scope)
            loaded = passages
        return loaded

    return find


def _questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("\nQuestion (Ctrl-D ends): ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if question := line.decode(sys.stdin.encoding, "surrogateescape").strip("\ufeff \t\r\n"):
            yield question


def _checked(question: str) -> str:
    try:
        question.encode()
    except UnicodeError:
        raise WeaverError("the question is not UTF-8 text") from None
    return question


def _report(answer: Answer, retrieved: int | None) -> None:
    """With nothing `retrieved`, every passage is a source, and only the cited ones are listed."""
    if not answer.text.strip():
        warn("The answer is empty. A model that reasons first may need more --max-tokens.")
    prompt = answer.prompt
    cited = prompt.cited(answer.text)
    whole = f"Sources: all {len(prompt.sources):,} passages"
    say(f"\n\n{whole if retrieved is None else 'Sources, best match first:'}")
    sent = dict(zip(prompt.plan.chunks, prompt.plan.texts, strict=True))
    for rank in cited if retrieved is None else range(len(prompt.sources)):
        passage = prompt.sources[rank]
        added = retrieved is not None and rank >= retrieved
        cut = " (not sent)" if passage not in sent else " (cut)" * (sent[passage] != passage.text)
        marks = " (added from the cache)" * added + cut + " (cited)" * (rank in cited)
        say(f"  {rank + 1}. [{prompt.labels[rank]}] {passage.source}:{passage.line}{marks}")
    usage = answer.usage
    cached = (
        "cached tokens are unknown (`weaver doctor` says why)"
        if usage.cached_tokens is None or usage.prompt_tokens is None
        else f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} prompt tokens were cached"
    )
    warn(
        f"First token after {usage.first_token_seconds:.2f} s; {cached};"
        f" weaver predicted {answer.prompt.plan.cached_tokens:,}."
    )
