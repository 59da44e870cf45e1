"""The samples in the README and docs/ run."""

import ast
import re
import shlex
import tomllib

import httpx
import pytest
import typer

from tests import standin
from tests.docs.pages import DOCS, PAGES, cases, name_of, samples
from tests.support import VLLM_URL, blocks, needs_vllm
from weaver.adapters.client import Middleware
from weaver.cli import app
from weaver.doctor import checks
from weaver.settings import ProxySettings

SERVER = "http://127.0.0.1:8000"
SLOW_IMPORT = re.compile(r"^(from|import) (anthropic|haystack|langchain|llama_index)", re.M)
TRACES = DOCS / "reference" / "traces.md"
TRACE, CORPUS, PLANNED = blocks(TRACES, "jsonl")
COMMANDS = cases(
    dict.fromkeys(
        line for block in samples("sh") for line in block.splitlines() if line.startswith("weaver ")
    )
)


def marks(sample, slow):
    if SERVER in sample:
        return [pytest.mark.slow, needs_vllm]
    return [pytest.mark.slow] if slow else []


def python_cases():
    """A sample may build on the earlier ones of its page that need no server or framework."""
    for page in PAGES:
        if page.name == "in-process.md":  # tests/adapters/test_agents.py has a model for its agents
            continue
        earlier = []
        for number, sample in enumerate(blocks(page, "python"), 1):
            needs = marks(sample, slow=SLOW_IMPORT.search(sample))
            yield pytest.param([*earlier], sample, marks=needs, id=f"{name_of(page)}-{number}")
            if not needs:
                earlier.append(sample)


def run(sample, namespace):
    """Run it, and return the lines of the functions and lambdas that were never called."""
    tree = ast.parse(sample.replace(SERVER, VLLM_URL or SERVER))
    idle = namespace["_idle"] = set()
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            idle.add(place := (node.lineno, node.col_offset))
            (called,) = ast.parse(f"_idle.discard({place})").body
            if isinstance(node, ast.Lambda):
                node.body = ast.BoolOp(ast.Or(), [called.value, node.body])
            else:
                node.body.insert(ast.get_docstring(node) is not None, called)
    exec(compile(ast.fix_missing_locations(tree), "sample", "exec"), namespace)
    return sorted(line for line, _ in idle)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the samples name, in the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "leave.md").write_text("Everyone gets 25 days of leave.")
    (tmp_path / "questions.txt").write_text("How much leave?")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Why?"}\n{"prompt": "How?"}')
    requests, questions = blocks(DOCS / "guides" / "quality.md", "jsonl")
    (tmp_path / "requests.jsonl").write_text(requests)
    (tmp_path / "questions.jsonl").write_text(questions)
    (tmp_path / "trace.jsonl").write_text(TRACE)
    (tmp_path / "corpus.jsonl").write_text(CORPUS)


def record_a_shadow_run(path):
    """Two requests, of which weaver would reorder the second."""
    leave, pay = (f"<doc>{f'The rules for {topic}. ' * 20}</doc>" for topic in ("leave", "pay"))
    middleware = Middleware(tag="doc", shadow=True, trace=path, trace_text=True)
    with standin.serving(standin.sglang()) as engine, middleware.wrap(httpx.Client()) as client:
        for prompt in (f"{leave}\n{pay}\nHow much leave?", f"{pay}\n{leave}\nWhen is pay day?"):
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 20}
            client.post(f"{engine.url}/v1/chat/completions", json=body).raise_for_status()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(("earlier", "sample"), cases(python_cases()))
def test_python_runs_all_that_it_defines_without_a_warning(earlier, sample, monkeypatch, caplog):
    namespace = {}
    with standin.serving(standin.hosted("anthropic")) as provider:
        standin.point_at(monkeypatch, "anthropic", provider.url)
        for each in [*earlier, sample]:
            assert run(each, namespace) == [], "the functions on these lines are never called"
    assert [r.getMessage() for r in caplog.records if r.name.partition(".")[0] == "weaver"] == []


def test_a_function_that_is_never_called_is_noticed():
    sample = "def used(): return 1\ndef idle(): ...\nf = lambda: 2\nassert (lambda: used())() == 1"
    assert run(sample, {}) == [2, 3]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_has_the_options_that_it_is_given(line):
    name, *arguments = shlex.split(line, comments=True)[1:]
    typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    "line",
    cases(
        pytest.param(line, marks=marks(line, slow="--docs" in line or "--html" in line))
        for line in COMMANDS
        if not line.startswith("weaver serve ")  # it never ends; tests/proxy/test_serve.py runs it
    ),
)
def test_a_command_runs(line, cli, monkeypatch):
    monkeypatch.setattr(checks, "LENGTH", 300)
    name, *arguments = shlex.split(line.replace(SERVER, VLLM_URL or SERVER), comments=True)[1:]
    if "shadow.jsonl" in arguments:
        record_a_shadow_run("shadow.jsonl")
    if "hybrid" in arguments:  # spares the timing, for which `weaver calibrate` has a sample
        monkeypatch.setenv("WEAVER_CACHED_PRICE", "0.1")
    if name in ("ask", "demo", "quality"):
        arguments.append("--max-tokens=2")
    for _ in range(3):  # a busy machine can spoil one calibration, but a fault spoils them all
        result = cli(name, *arguments, stdin=b"Why?\n")
        if "too noisy" not in result.err:
            break
    status = 4 if name == "quality" else 0  # one question is too few to tell
    assert (result.status, bool(result.out)) == (status, True), result.err
    if name == "calibrate":
        printed = tomllib.loads(result.out.removeprefix("version = 1"))
        assert {"block_size", "cached_price"} <= ProxySettings(**printed).model_fields_set


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("trace", [TRACE, *cases(blocks(TRACES, "csv"))])
def test_each_form_of_the_trace_gives_the_plan_that_is_shown(trace, cli):
    assert cli("plan", "-", "--corpus=corpus.jsonl", stdin=trace.encode()).out == PLANNED


@pytest.mark.parametrize("sample", samples("toml"))
def test_settings_are_valid(sample):
    values = tomllib.loads(sample)
    assert ProxySettings(**values).model_fields_set == values.keys()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_sample_escapes_these_tests(page):
    """A block marked `py` or `bash`, or a command in a `text` block, would never be run."""
    known = {"python", "sh", "toml", "text", "mermaid"} | {
        "batch.md": {"python vllm"},  # tests/engines/test_vllm_local.py
        "finding.md": {"json"},  # tests/rewrite/test_rewriter.py
        "litellm.md": {"yaml"},  # tests/adapters/test_litellm.py
        "quality.md": {"jsonl"},
        "traces.md": {"jsonl", "csv"},
    }.get(page.name, set())
    fences = re.findall(r"^( *)```(.*)\n((?s:.*?))^ *```", page.read_text("utf-8"), re.M)
    assert {indent + language for indent, language, _ in fences} <= known
    lines = [line for _, _, block in fences for line in block.splitlines()]
    commands = [line for line in lines if re.match(r"[\s$]*(\w+=\S* )*weaver [a-z]", line)]
    assert [line for line in commands if line not in COMMANDS] == []
