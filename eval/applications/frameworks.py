"""Each application as its framework's defaults or its tutorial have it. None knows of weaver.

Each imports its framework when it starts, since that takes seconds.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from eval.applications.data import Data

KEY = "unused"
INSTRUCTIONS = "You have a tool that searches a library. Use it to answer the user's questions."
TURNS = 3
HAYSTACK_TEMPLATE = """
    Given these documents, answer the question.
    Documents:
    {% for doc in documents %}
        {{ doc.content }}
    {% endfor %}

    Question: {{query}}
    Answer:
    """


@dataclass(frozen=True)
class Setup:
    base_url: str
    model: str
    data: Data


@dataclass(frozen=True)
class Answer:
    text: str
    cited: str | None = None
    """The passage to which the application links the answer's citation, if it links any."""


Ask = Callable[[str], Answer]
Application = Callable[[Setup], AbstractContextManager[Ask]]


def _langchain_retriever(setup: Setup) -> Any:
    from langchain_core.documents import Document
    from langchain_core.retrievers import BaseRetriever

    class Retriever(BaseRetriever):
        def _get_relevant_documents(self, query: str, *, run_manager: Any) -> list[Document]:
            hits = setup.data.search(query)
            return [Document(hit["text"], metadata={"source": hit["source"]}) for hit in hits]

    return Retriever()


def _langchain_agent(setup: Setup, **options: Any) -> Ask:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from pydantic import SecretStr

    model = ChatOpenAI(model=setup.model, base_url=setup.base_url, api_key=SecretStr(KEY))
    agent: Any = create_agent(model, **options)

    def ask(question: str) -> Answer:
        state = agent.invoke({"messages": [{"role": "user", "content": question}]})
        return Answer(state["messages"][-1].text)

    return ask


@contextmanager
def langchain_chain(setup: Setup) -> Iterator[Ask]:
    from langchain.agents.middleware import ModelRequest, dynamic_prompt

    retriever = _langchain_retriever(setup)

    @dynamic_prompt
    def with_context(request: ModelRequest[Any]) -> str:
        documents = retriever.invoke(request.state["messages"][-1].text)
        context = "\n\n".join(document.page_content for document in documents)
        rules = "You are a helpful assistant. Use the following context in your response:"
        return f"{rules}\n\n{context}"

    yield _langchain_agent(setup, middleware=[with_context])


@contextmanager
def langchain_tool(setup: Setup) -> Iterator[Ask]:
    from langchain_core.tools import create_retriever_tool

    tool = create_retriever_tool(_langchain_retriever(setup), "search", "Search the library.")
    yield _langchain_agent(setup, tools=[tool], system_prompt=INSTRUCTIONS)


def llamaindex_retriever(setup: Setup) -> Any:
    """Its nodes show the model their `file_path`, as those of `SimpleDirectoryReader` do."""
    from llama_index.core.retrievers import BaseRetriever
    from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode

    class Retriever(BaseRetriever):
        def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
            return [
                NodeWithScore(
                    node=TextNode(text=hit["text"], metadata={"file_path": hit["source"]}),
                    score=hit["score"],
                )
                for hit in setup.data.search(query_bundle.query_str)
            ]

    return Retriever()


def llamaindex_model(setup: Setup) -> Any:
    from llama_index.llms.openai_like import OpenAILike  # type: ignore[import-untyped]

    return OpenAILike(
        model=setup.model,
        api_base=setup.base_url,
        api_key=KEY,
        is_chat_model=True,
        context_window=8192,
    )


@contextmanager
def llamaindex_query(setup: Setup) -> Iterator[Ask]:
    from llama_index.core.query_engine import RetrieverQueryEngine

    retriever = llamaindex_retriever(setup)
    engine = RetrieverQueryEngine.from_args(retriever, llm=llamaindex_model(setup))
    yield lambda question: Answer(str(engine.query(question)))


def llamaindex_query_top2(setup: Setup) -> AbstractContextManager[Ask]:
    """LlamaIndex retrieves two passages by default."""
    return llamaindex_query(Setup(setup.base_url, setup.model, setup.data.top(2)))


@contextmanager
def llamaindex_citation(setup: Setup) -> Iterator[Ask]:
    from llama_index.core.query_engine import CitationQueryEngine

    engine = CitationQueryEngine(llamaindex_retriever(setup), llm=llamaindex_model(setup))

    def ask(question: str) -> Answer:
        response = engine.query(question)
        sources = {str(n): source.text for n, source in enumerate(response.source_nodes, 1)}
        label = re.search(r"\[(\w+)\]", str(response))
        return Answer(str(response), sources.get(label[1], "") if label else "")

    yield ask


@contextmanager
def llamaindex_chat(setup: Setup) -> Iterator[Ask]:
    """The engine that `as_chat_engine` gives by default, in conversations of a few turns."""
    from llama_index.core.chat_engine import CondensePlusContextChatEngine

    retriever = llamaindex_retriever(setup)
    engine = CondensePlusContextChatEngine.from_defaults(retriever, llm=llamaindex_model(setup))
    turns = count()

    def ask(question: str) -> Answer:
        if next(turns) % TURNS == 0:
            engine.reset()
        return Answer(engine.chat(question).response)

    yield ask


@contextmanager
def haystack_pipeline(setup: Setup) -> Iterator[Ask]:
    """Haystack has no default prompt, so this has the one in `PromptBuilder`'s documentation."""
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
    from haystack import Document, Pipeline, component
    from haystack.components.builders import ChatPromptBuilder
    from haystack.components.generators.chat import OpenAIChatGenerator
    from haystack.dataclasses import ChatMessage
    from haystack.utils import Secret

    @component
    class Retriever:
        @component.output_types(documents=list[Document])
        def run(self, query: str) -> dict[str, list[Document]]:
            hits = setup.data.search(query)
            return {"documents": [Document(content=h["text"], score=h["score"]) for h in hits]}

    builder = ChatPromptBuilder([ChatMessage.from_user(HAYSTACK_TEMPLATE)], required_variables="*")
    key = Secret.from_token(KEY)
    model = OpenAIChatGenerator(api_key=key, model=setup.model, api_base_url=setup.base_url)
    pipeline = Pipeline()
    pipeline.add_component("retriever", Retriever())
    pipeline.add_component("builder", builder)
    pipeline.add_component("model", model)
    pipeline.connect("retriever.documents", "builder.documents")
    pipeline.connect("builder.prompt", "model.messages")

    def ask(question: str) -> Answer:
        result = pipeline.run({"retriever": {"query": question}, "builder": {"query": question}})
        return Answer(result["model"]["replies"][0].text)

    yield ask


@contextmanager
def dspy_rag(setup: Setup, **options: str) -> Iterator[Ask]:
    """It uses the Responses API. Its cache of answers is off, or a rerun would send nothing."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it downloads a list of models
    import dspy  # type: ignore[import-untyped]

    name = f"openai/{setup.model}"
    model = dspy.LM(name, api_base=setup.base_url, api_key=KEY, cache=False, **options)
    respond = dspy.ChainOfThought("context, question -> response")

    def ask(question: str) -> Answer:
        context = [hit["text"] for hit in setup.data.search(question)]
        return Answer(respond(context=context, question=question).response)

    with dspy.context(lm=model):
        yield ask


def dspy_rag_chat(setup: Setup) -> AbstractContextManager[Ask]:
    """The server may store a reply of the Responses API, so labelled passages stay put there."""
    return dspy_rag(setup, model_type="chat")


@contextmanager
def mcp_agent(setup: Setup) -> Iterator[Ask]:
    """An agent of OpenAI's Agents SDK, whose search tool is in another process."""
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner
    from agents.mcp import MCPServerStdio
    from anyio.from_thread import start_blocking_portal
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=setup.base_url, api_key=KEY)
    model = OpenAIChatCompletionsModel(setup.model, client)
    with tempfile.TemporaryDirectory() as folder, start_blocking_portal() as portal:
        passages = Path(folder, "passages.json")
        passages.write_text(json.dumps(setup.data.found))
        program = Path(__file__).with_name("search_server.py")
        server = MCPServerStdio(
            {"command": sys.executable, "args": [str(program), str(passages)]},
            client_session_timeout_seconds=60,
        )
        agent = Agent("librarian", instructions=INSTRUCTIONS, model=model, mcp_servers=[server])

        async def ask(question: str) -> Answer:
            result = await Runner.run(agent, question, run_config=RunConfig(tracing_disabled=True))
            return Answer(result.final_output)

        with portal.wrap_async_context_manager(server):
            yield lambda question: portal.call(ask, question)
        portal.call(client.close)


APPLICATIONS: dict[str, Application] = {
    application.__name__: application
    for application in (
        langchain_chain,
        langchain_tool,
        llamaindex_query,
        llamaindex_query_top2,
        llamaindex_citation,
        llamaindex_chat,
        haystack_pipeline,
        dspy_rag,
        dspy_rag_chat,
        mcp_agent,
    )
}
