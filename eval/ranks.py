"""What routing to data-parallel ranks saves, on a real vLLM that has several.

For docs/results/benchmarks.md, four clients sent 200 SQuAD requests through the proxy, to two ranks
with 6,144 tokens of cache each. The figures are the means of two runs.
"""

import argparse
import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from eval.workload import by_article
from weaver.engines.discovery import discover
from weaver.proxy import create_app
from weaver.replay.readers import rows

WAYS: dict[str, dict[str, Any]] = {
    "retrieval order; vLLM chooses the rank": {"shadow": True},
    "reordered; vLLM chooses the rank": {"route_header": "X-Ignored", "replicas": 1},
    "weaver orders and routes": {},
}


def served(url: str) -> Counter[str]:
    """Return the requests that each rank has finished."""
    counts = Counter[str]()
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            if sample.name == "vllm:request_success_total":
                counts[sample.labels["engine"]] += int(sample.value)
    return counts


def computed(url: str, bodies: Sequence[Any], clients: int, settings: dict[str, Any]) -> int:
    def send(body: Any) -> int:
        usage = proxy.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
        return int(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])

    httpx.post(f"{url}/reset_prefix_cache").raise_for_status()
    application = create_app(url, tag="doc", **settings)
    with TestClient(application) as proxy, ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(send, bodies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="of SQuAD, with its corpus.jsonl beside it")
    parser.add_argument("url", help="a vLLM in development mode, whose cache is reset")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=4, help="that send at once")
    args = parser.parse_args()
    with closing(discover(args.url)) as engine:
        print(f"{engine.ranks} ranks, each with {engine.cache_tokens:,} tokens of cache\n")
    texts = {row["id"]: row["text"] for _, row in rows(args.trace.with_name("corpus.jsonl"))}
    asked = [row for article in by_article(args.trace) for row in article][: args.requests]
    random.Random(0).shuffle(asked)
    bodies = []
    for row in asked:
        found = "".join(f"<doc>{texts[chunk]}</doc>\n" for chunk in row["chunks"][:3])
        messages = [{"role": "user", "content": found + row["query"]}]
        bodies.append({"model": engine.model, "messages": messages, "max_tokens": 1})
    print("| way | tokens computed | requests a rank |\n|---|---|---|")
    for name, settings in WAYS.items():
        before = served(args.url)
        tokens = computed(args.url, bodies, args.clients, settings)
        loads = " and ".join(str(n - before[rank]) for rank, n in sorted(served(args.url).items()))
        print(f"| {name} | {tokens:,} | {loads} |")


if __name__ == "__main__":
    main()
