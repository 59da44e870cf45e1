"""Each way in knows its query, and its framework's prompt has the excerpt."""

import asyncio
import contextlib

import httpx
import openai
import pytest
from haystack import Document as HaystackDocument
from haystack import Pipeline
from haystack.components.builders import PromptBuilder
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from starlette.testclient import TestClient

from tests import standin
from tests.proxy.shapes import chat, tagged
from tests.towns import HARBOUR, A, B, C, harbour
from weaver import Weaver
from weaver.adapters.client import Middleware
from weaver.adapters.haystack import WeaverRanker
from weaver.adapters.langchain import WeaverRetriever
from weaver.adapters.llamaindex import WeaverPostprocessor
from weaver.proxy import create_app

either = pytest.mark.parametrize("excerpt", [0.3, "auto"])


def is_cut(prompt):
    return (
        A in prompt
        and harbour("Brest") in prompt
        and harbour("Cadiz") in prompt
        and "Winters around Cadiz" not in prompt
    )


@either
def test_langchain(excerpt):
    found = [Document(text, id=text[0], metadata={"page": 7}) for text in (A, B, C)]
    base = RunnableLambda(lambda _: found)
    sent = WeaverRetriever(retriever=base, weaver=Weaver(excerpt=excerpt)).invoke(HARBOUR)
    assert is_cut(" ".join(each.page_content for each in sent))
    assert (sent[2].id, sent[2].metadata, found[2].page_content) == ("C", {"page": 7}, C)


@either
def test_llamaindex(excerpt):
    nodes = [TextNode(id_=text[0], text=text, metadata={"page": 7}) for text in (A, B, C)]

    class Found(BaseRetriever):
        def _retrieve(self, query):
            return [NodeWithScore(node=node, score=0.5) for node in nodes]

    step = WeaverPostprocessor(weaver=Weaver(excerpt=excerpt))
    engine = RetrieverQueryEngine.from_args(Found(), MockLLM(), node_postprocessors=[step])
    response = engine.query(HARBOUR)
    cut = response.source_nodes[2]
    assert is_cut(str(response))
    assert (cut.node_id, cut.score, cut.metadata, nodes[2].text) == ("C", 0.5, {"page": 7}, C)


@either
def test_haystack(excerpt):
    found = [HaystackDocument(content=text, meta={"page": 7}) for text in (A, B, C)]
    template = "{% for d in documents %}{{ d.content }} (page {{ d.meta.page }}){% endfor %}"
    pipeline = Pipeline()
    pipeline.add_component("weave", WeaverRanker(Weaver(excerpt=excerpt)))
    pipeline.add_component("prompt", PromptBuilder(template, required_variables="*"))
    pipeline.connect("weave", "prompt")
    prompt = pipeline.run({"weave": {"documents": found, "query": HARBOUR}})["prompt"]["prompt"]
    assert (is_cut(prompt), prompt.count("(page 7)"), found[2].content) == (True, 3, C)


@either
def test_the_in_process_client(excerpt):
    routes = {"*": lambda *_: (200, {"choices": []})}
    middleware = Middleware(tag="doc", excerpt=excerpt)
    with standin.serving(routes) as server, contextlib.closing(middleware):
        http = middleware.wrap(openai.DefaultHttpxClient())
        with openai.OpenAI(base_url=server.url, api_key="k", http_client=http) as client:
            message = {"role": "user", "content": tagged([A, B, C], HARBOUR)}
            client.chat.completions.create(model="m", messages=[message])
        assert is_cut(server.seen[-1][1]["messages"][0]["content"])
        assert middleware.stats().cut == 1


def test_a_query_that_is_no_text_fails_no_request():
    found = [HaystackDocument(content=text) for text in (A, B, C)]
    assert WeaverRanker(Weaver()).run(found, query=[HARBOUR]) == {"documents": found}


async def in_process(url, scorer):
    with contextlib.closing(Middleware(tag="doc", excerpt=0.3, scorer=scorer)) as middleware:
        async with middleware.wrap(httpx.AsyncClient(base_url=url)) as client:
            await client.post("/v1/chat/completions", json=chat(tagged([A, B, C], HARBOUR)))


async def proxied(url, scorer):
    with TestClient(create_app(url, tag="doc", excerpt=0.3, scorer=scorer)) as client:
        client.post("/v1/chat/completions", json=chat(tagged([A, B, C], HARBOUR)))


async def retrieved(_, scorer):
    base = RunnableLambda(lambda _: [*map(Document, (A, B, C))])
    weaver = Weaver(excerpt=0.3, scorer=scorer)
    await WeaverRetriever(retriever=base, weaver=weaver).ainvoke(HARBOUR)


@pytest.mark.parametrize("way", [in_process, proxied, retrieved])
def test_a_scorer_of_ones_own_holds_up_no_event_loop(way):
    loops = []

    def scorer(_, sentences):
        loops.append(asyncio._get_running_loop())
        return [*map(len, sentences)]

    with standin.serving({"*": lambda *_: (200, {"choices": []})}) as server:
        asyncio.run(way(server.url, scorer))
    assert loops == [None]
