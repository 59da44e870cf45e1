"""The time and memory that `--auto` takes, on requests that all differ."""

import argparse
import json
import random
import resource
import sys
import time

from weaver.adapters.hosting import new_rewriter
from weaver.formats import FORMATS
from weaver.rewrite.exchange import Exchange
from weaver.rewrite.tenants import Caller
from weaver.settings import ProxySettings

_ROWS = 10


def request(rng: random.Random) -> bytes:
    """Return a question and five paragraphs that no other request has."""
    question, *paragraphs = (rng.randbytes(150).hex(" ", 3) + "." for _ in range(6))
    system = "\n\n".join(["Answer from this material.", *paragraphs])
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return json.dumps({"model": "m", "messages": messages}).encode()


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    step = max(parser.parse_args().requests // _ROWS, 1)
    rewriter = new_rewriter(ProxySettings(auto=True))
    wire = next(wire for wire in FORMATS if wire.name == "chat")
    rng = random.Random(0)
    print("| requests | CPU ms a request | peak MB |\n|---|---|---|")
    for row in range(1, _ROWS + 1):
        start = time.process_time()
        for _ in range(step):
            exchange = Exchange(rewriter, wire, request(rng), Caller())
            exchange.sending()
            exchange.settle()
        each = 1000 * (time.process_time() - start) / step
        print(f"| {row * step:,} | {each:.2f} | {peak_megabytes():.0f} |", flush=True)


if __name__ == "__main__":
    main()
