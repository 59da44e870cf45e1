"""The released surface, as "What is public" in docs/reference/library.md lists it.

Each line of fixtures/public-v1.txt is a fact about the release, and must stay true. More may be
added: `python -m tests.test_public` prints today's.
"""

import inspect
import json
import os
import pkgutil
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient
from typer.testing import CliRunner

from tests import standin
from tests.proxy.shapes import A, B, C, chat, ragflow, tagged, webui
from tests.support import FIXTURES
from weaver import Weaver
from weaver.cli import app
from weaver.proxy import create_app
from weaver.settings import ProxySettings, Settings

CHAT = "/v1/chat/completions"
RESULTS = "Plan", "Stats", "Prompt"
"""Their constructors are not public."""


def parameters(name, function, known=lambda _: True):
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for at, each in enumerate(listed):
        place = f" {at}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.name == "instructions" and default:
            default = " = ..."  # the builder's wording may change
        if known(each.name):
            yield f"{name}({each.name}) {each.kind.description}{place}{default}"
    needed = (p for p in listed if p.default is p.empty and "VAR" not in p.kind.name)
    yield f"{name} needs {sorted(p.name for p in needed)}"  # so a new parameter must be optional


def names_in(*modules):
    for module in map(pkgutil.resolve_name, modules):
        for name in module.__all__:
            path, thing = f"{module.__name__}.{name}", getattr(module, name)
            bases = (base for base in getattr(thing, "__mro__", ()) if "weaver" in base.__module__)
            own = [member for base in bases for member in vars(base)]
            if hasattr(thing, "model_fields"):  # the framework's own fields are not ours to hold
                yield from parameters(path, thing, inspect.get_annotations(thing).__contains__)
            elif name not in RESULTS:
                yield from parameters(path, thing.__init__ if own else thing)
            for member in own:
                if not member.startswith(("_", "model_")):
                    if inspect.isroutine(found := getattr(thing, member)):
                        yield from parameters(f"{path}.{member}", found)
                    else:
                        yield f"{path}.{member}"


def library():
    return names_in("weaver", "weaver.prompt", "weaver.proxy")


def adapters():
    return names_in(
        *(f"weaver.adapters.{name}" for name in ("haystack", "langchain", "llamaindex"))
    )


def settings():
    for name, field in Settings.model_fields.items():
        yield f"{name} = {field.default!r}"
    for name in (*Settings.model_fields, "config"):
        variable = f"WEAVER_{name.upper()}"
        with mock.patch.dict(os.environ, {variable: "/?://,/?://"}):  # which suits no setting
            try:
                Weaver().close()
            except ValueError:
                yield f"{variable} is read"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            is_flag = getattr(each, "is_flag", False)
            form = "flag" if is_flag else "values" if each.multiple or each.nargs != 1 else "value"
            spellings = [f"argument {arguments.index(each)}"] if each in arguments else each.opts
            default = getattr(each.default, "value", each.default)  # of an enum
            for spelling in (*spellings, *each.secondary_opts):
                yield f"{name} {spelling} {form} = {default!r}"
                if is_flag and default is None and each.name in ProxySettings.model_fields:
                    own = ProxySettings.model_fields[each.name].default  # which then holds
                    yield f"{name} {spelling} {form} = {own!r}"
        yield f"{name} needs {[each.opts[0] for each in command.params if each.required]}"


def fields(path, value):
    if isinstance(value, dict):
        for name, each in value.items():
            yield f"{path}.{name}"
            yield from fields(f"{path}.{name}", each)
    for each in value if isinstance(value, list) else ():
        yield from fields(f"{path}[]", each)


def output():
    with tempfile.TemporaryDirectory() as folder:
        sizes = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
        config = dict.fromkeys((*sizes, "vocab_size", "max_position_embeddings"), 64)
        Path(folder, "config.json").write_text(json.dumps(config))
        rows = ({"id": n, "session": n // 3, "chunks": [n, "a", "b"]} for n in range(9))
        (trace := Path(folder, "trace.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        for command in (
            ["plan", trace],
            ["replay", trace, "--json", "--sweep", "--batch", "--replicas=2", "--bridge=1"],
            ["replay", trace, "--json", "--engine=anthropic"],
            ["size", folder, "--json", "--gpu-gb=80", "--corpus-tokens=9"],
        ):
            result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
            yield from fields(command[0], json.loads(result.stdout.splitlines()[0]))


def metrics():
    with standin.serving({}) as upstream, TestClient(create_app(upstream.url)) as client:
        client.post(CHAT, json=chat("No chunks"))
        client.post(CHAT, content=b'{"weaver":' + b"[" * 5000 + b"]" * 5000 + b"}")  # is refused
        for family in text_string_to_metric_families(client.get("/metrics").text):
            for sample in family.samples:
                if sample.name.startswith("weaver_") and not sample.name.endswith("_created"):
                    yield f"{sample.name} {family.type} {sorted(sample.labels)}"


PARTS = library, adapters, settings, commands, output, metrics


def facts(part):
    return dict.fromkeys(f"{part.__name__}: {fact}" for fact in part())


@pytest.mark.parametrize("part", PARTS)
def test_what_was_released_still_holds(part):
    lines = (FIXTURES / "public-v1.txt").read_text("utf-8").splitlines()
    released = [line for line in lines if line.startswith(f"{part.__name__}: ")]
    assert released
    assert sorted(released - facts(part).keys()) == []


@pytest.fixture
def upstream(monkeypatch):
    with standin.serving({"/other": (200, {"from": "upstream"})}) as server:
        for route in (CHAT, "/v1/completions", "/v1/messages"):
            server.routes[route] = 200, {}
        monkeypatch.setenv("WEAVER_UPSTREAM", server.url)
        yield server


def last_sent(upstream, bodies, route=CHAT, tenant_in="X-Unused"):
    """Return the headers and the body that the upstream got for the last request."""
    with TestClient(create_app()) as client:
        for number, body in enumerate(bodies):
            headers = {tenant_in: str(number)}
            assert client.post(route, json=body, headers=headers).status_code == 200
    return [each for each in upstream.seen if "last" in each[1]][-1]


def test_the_proxy_answers_for_its_health_and_relays_other_routes(upstream):
    with TestClient(create_app()) as client:
        assert client.get("/healthz").json()["status"] == "ok"
        assert client.get("/other").json() == {"from": "upstream"}


@pytest.mark.parametrize("route", [CHAT, "/v1/completions", "/v1/messages"])
def test_each_route_takes_the_weaver_field(upstream, route):
    def body(*texts):
        prompt = "\n\n".join([*texts, "Why?"])
        return ({"prompt": prompt} if route == "/v1/completions" else chat(prompt)) | {"last": 1}

    bodies = [body(*texts) | {"weaver": {"chunks": texts}} for texts in ([A, B], [B, A])]
    assert last_sent(upstream, bodies, route)[1] == body(A, B)


def reorders(upstream, shape=webui, **options):
    bodies = (
        {"messages": [{"role": "system", "content": shape(texts)}, *chat("Why?")["messages"]]}
        for texts in ([A, B, C], [B, A, C])
    )
    sent = str(last_sent(upstream, [body | {"last": 1} for body in bodies], **options)[1])
    return sent.index(A) < sent.index(B)


def shortens(upstream):
    body = chat(webui([A, B]), "Yes.", webui([A, B]), last=1)
    return str(last_sent(upstream, [body])[1]).count(A) == 1


def routes(upstream):
    return "X-Pod" in last_sent(upstream, [chat(webui([A, B]), last=1)])[0]


@pytest.mark.parametrize(
    ("variables", "effect", "by_default"),
    [
        ({"PRESET": "ragflow"}, reorders, True),
        ({"PRESET": "open-webui"}, partial(reorders, shape=ragflow), True),
        ({"TAG": "doc"}, partial(reorders, shape=tagged), False),
        ({"RELABEL": "false"}, reorders, True),
        ({"TENANT_HEADER": "X-Org"}, partial(reorders, tenant_in="X-Tenant-ID"), False),
        ({"TENANT_HEADER": "X-Org"}, partial(reorders, tenant_in="X-Org"), True),
        ({"REFERENCES": "true"}, shortens, False),
        ({"ROUTE_HEADER": "X-Pod", "REPLICAS": "2"}, routes, False),
    ],
)
def test_the_proxys_variables_and_defaults(upstream, monkeypatch, variables, effect, by_default):
    monkeypatch.setenv("WEAVER_RELABEL", "true")  # these prompts number their documents
    assert effect(upstream) == by_default
    for name, value in variables.items():
        monkeypatch.setenv(f"WEAVER_{name}", value)
    assert effect(upstream) != by_default


if __name__ == "__main__":
    print(*(fact for part in PARTS for fact in facts(part)), sep="\n")
