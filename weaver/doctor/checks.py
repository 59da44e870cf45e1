"""A few requests that show whether a server's prefix cache works, and which flag would help."""

import math
import random
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from weaver.core.request import Request
from weaver.engines.layers import RETENTION, ROUNDING, best_flag, other_flags
from weaver.engines.probe import WORDS
from weaver.engines.protocol import Usage
from weaver.engines.server import Server
from weaver.planner.planner import Planner
from weaver.settings import Settings

LENGTH = 1200
_LONGEST = 4800
"""Words in a probe. The second is tried if the first finds no hit, in case blocks are very long."""
_REQUESTS = 2000
_CORPUS = 2000
_RETRIEVED = 5
_NAMES = {"sliding": "sliding-window", "mamba": "Mamba"}


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Literal["ok", "advice", "problem", "unknown"]
    text: str


def describe(server: Server) -> str:
    sizes = {"a window": server.window, "a cache": server.cache_tokens}
    known = [f"{name} of {size:,} tokens" for name, size in sizes.items() if size]
    title = f"{server.title} {server.version}" if server.version else server.title
    return f"This is {title}, serving {server.model}" + f", with {' and '.join(known)}" * any(known)


def examine(server: Server) -> Iterator[Finding]:
    """The probes start with random text, so that they find nothing that was cached before."""

    def send(words: list[str], question: str) -> Usage:
        messages = [{"role": "user", "content": f"{' '.join(words)}\n{question}"}]
        return next(e for e in server.stream(messages, max_tokens=1) if isinstance(e, Usage))

    def remedy(name: str, words: str = "Start it with") -> str:
        return f" {words} {server.remedies[name]}." if name in server.remedies else ""

    send([secrets.token_hex(4)], "Ready?")  # a first call is slow
    most = int(0.6 * min(server.window or 2 * LENGTH, server.cache_tokens or math.inf))
    for length in dict.fromkeys((min(LENGTH, most), min(_LONGEST, most))):
        words = [secrets.token_hex(8), *random.Random().choices(WORDS, k=length)]
        cold, *warm = (send(words, question) for question in ("Why?", "How?", "Who?"))
        hit = warm[-1].cached_tokens
        seconds = min(each.first_token_seconds for each in warm)
        reused = (hit or 0) - (cold.cached_tokens or 0) > length / 4
        sooner = seconds < cold.first_token_seconds / 2
        if reused or sooner or server.caching is False:
            break

    if reused or (sooner and server.caching is not False):
        yield Finding("ok", "Prefix caching is on.")
    elif server.caching and hit is None:
        yield Finding("unknown", "The server says that prefix caching is on, but no gain shows.")
    elif server.caching:
        yield Finding(
            "problem",
            "The server says that prefix caching is on, but it reused nothing. A hybrid model can"
            " do that, and so can a balancer that sends each request to another replica.",
        )
    else:
        yield Finding("problem", "Prefix caching is off." + remedy("caching"))

    if hit is None:
        yield Finding("problem", "Hits are not reported." + remedy("reports"))
    elif reused:
        whole = f" of {total:,}" if (total := warm[-1].prompt_tokens) else ""
        yield Finding("ok", f"Hits are reported: {hit:,}{whole} tokens.")
    else:
        yield Finding("problem" if sooner else "unknown", f"A repeat was reported as {hit} cached.")

    block = server.block_size
    third_use = None
    if reused:  # the hits of prompts that part at neighbouring places have a block in common
        cuts = [int(length * share) for share in (0.59, 0.37, 0.83)]
        hits = [send(words[: cut + n], "Is it?").cached_tokens or 0 for n, cut in enumerate(cuts)]
        hits += [send(words[: cuts[0] + 1], "Was it?").cached_tokens or 0]
        third_use = hits[-1] - hits[0] > cuts[0] / 2 if hits[-1] > cuts[0] / 2 else None
        block = block or math.gcd(hit or 0, *hits)
        if any(each % block for each in hits):
            block = math.gcd(hit or 0, *hits)
    if not block:
        yield Finding("unknown", "The block size is not told, and no hit shows it.")
    elif block > 256 and server.layers.get("layers") == "mamba":
        text = f"Blocks have {block:,} tokens, to fit a Mamba state. A shorter match gains nothing."
        yield Finding("ok", text)
    elif block > 256:
        text = f"Blocks have {block:,} tokens, so a shorter match gains nothing."
        yield Finding("problem", text + remedy("block", "If the model allows, lower"))
    else:
        yield Finding("ok", f"Blocks have {block} token{'s' * (block > 1)}.")

    if server.caching is not False:
        yield from _examine_layers(server, third_use)

    times = f"{cold.first_token_seconds:.3f} s cold and {seconds:.3f} s warm"
    size = f" for {cold.prompt_tokens:,} tokens" if cold.prompt_tokens else ""
    yield Finding("ok" if sooner else "unknown", f"The first token took {times}{size}.")


def _examine_layers(server: Server, third_use: bool | None) -> Iterator[Finding]:
    """`third_use` is whether a probe's shared prefix hit only then, or None if it is not known."""
    kind = server.layers.get("layers")
    if kind in _NAMES:
        yield from _hybrid(server, third_use)
    elif third_use:
        guess = "mamba" if (server.block_size or 0) > 256 else "sliding"
        yield Finding(
            "advice",
            "A shared prefix hit only on its third use, as with sliding-window or Mamba layers."
            f" Weaver cannot tell that from this server, so set layers={guess} or what your model"
            f" has. For sliding windows, vLLM's {RETENTION} None makes the second use hit.",
        )
    elif kind:
        yield Finding("ok", "All layers are cached as full attention.")
    elif third_use is not None:
        yield Finding("ok", "A shared prefix hits on its second use, as with full attention.")


def _hybrid(server: Server, third_use: bool | None) -> Iterator[Finding]:
    told = server.layers
    settings = Settings().informed(server.cache_tokens, server.block_size, None, **told)
    window = f" of {told['sliding_window']:,} tokens" if "sliding_window" in told else ""
    use = f" A shared prefix hit on its {'third' if third_use else 'second'} use."
    name = _NAMES[settings.layers]
    yield Finding("ok", f"The model has {name} layers{window}." + use * (third_use is not None))
    if settings.layers == "sliding" and not window:
        text = "Set sliding_window and layer_ratio from the model's config, or use kv_events."
        yield Finding("unknown", f"The window is taken to be {settings.sliding_window}. {text}")

    requests = list(_traffic())
    others = other_flags(settings)
    if not server.wide_states:
        others.pop(ROUNDING, None)
    before = _computed(settings, requests) if others else 1
    savings = {flag: 1 - _computed(other, requests) / before for flag, other in others.items()}
    if advice := best_flag(savings):
        yield Finding(
            "advice",
            f"{advice} This is simulated on made-up RAG traffic in weaver's order;"
            " `weaver replay TRACE --engine URL` gives the figure for yours.",
        )
    else:
        yield Finding("ok", f"No other {RETENTION} would gain in this cache.")


def _traffic() -> Iterator[Request]:
    """Each request takes chunks near one place in a corpus, and some places are popular."""
    rng = random.Random(0)
    lengths = [rng.randint(150, 450) for _ in range(_CORPUS)]
    for _ in range(_REQUESTS):
        start = int((_CORPUS - 3 * _RETRIEVED) * rng.random() ** 3)
        keys = rng.sample(range(start, start + 3 * _RETRIEVED), _RETRIEVED)
        yield Request((None, None), keys, [lengths[key] for key in keys], keys, keys, 64, 48)


def _computed(settings: Settings, requests: list[Request]) -> int:
    planner = Planner(settings)
    return sum(each.prompt_tokens - planner.plan(each, record=True).predicted for each in requests)
