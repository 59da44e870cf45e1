"""The samples in the README and docs/ run, and their links lead somewhere."""

import re
import shlex
import shutil
import tomllib

import pytest
import typer

from tests.support import ROOT, VLLM_URL, blocks
from weaver import Stats
from weaver.cli import app
from weaver.doctor import checks
from weaver.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVER = "http://127.0.0.1:8000"


def with_server(sample):
    if SERVER in sample and not VLLM_URL:
        pytest.skip("WEAVER_TEST_VLLM_URL is not set")
    return sample.replace(SERVER, VLLM_URL or "")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_samples_run_without_a_warning(page, monkeypatch, caplog, tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for sample in blocks(page, "python"):
        exec(compile(with_server(sample), page.name, "exec"), namespace)
    assert not [record for record in caplog.records if record.name == "weaver"]


@pytest.mark.parametrize(
    "line",
    dict.fromkeys(
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("weaver ")
    ).keys(),
)
def test_commands_run(line, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "leave.md").write_text("Everyone gets 25 days of leave.")
    (tmp_path / "questions.txt").write_text("How much leave?")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Why?"}\n{"prompt": "How?"}')
    monkeypatch.setattr(checks, "LENGTH", 300)
    trace, corpus = blocks(ROOT / "docs" / "traces.md", "jsonl")[:2]
    (tmp_path / "trace.jsonl").write_text(trace)
    (tmp_path / "corpus.jsonl").write_text(corpus)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    name, *arguments = shlex.split(with_server(line), comments=True)[1:]
    if "vllm" in arguments:  # needs another Python, in which test_vllm_local.py runs that engine
        command = typer.main.get_command(app).commands[name]
        assert command.make_context(name, arguments).params["engine"] == "vllm"
        return
    if name == "serve":  # runs until it is stopped, as in tests/proxy/test_serve.py
        command = typer.main.get_command(app).commands[name]
        assert command.make_context(name, arguments).params["upstream"][0] == VLLM_URL
        return
    if "hybrid" in arguments:  # `weaver calibrate` has a sample of its own
        monkeypatch.setenv("WEAVER_CACHED_PRICE", "0.1")
    brief = ["--max-tokens=2"] if name in ("ask", "demo") else []
    result = cli(name, *arguments, *brief, stdin=b"Why?\n")
    if name == "calibrate" and "too noisy" in result.err:
        pytest.skip("the machine is too busy to time")
    assert (result.status, bool(result.out)) == (0, True)
    if name == "calibrate":
        assert Settings(**tomllib.loads(result.out.removeprefix("version = 1"))).block_size > 0
    if name == "plan" and "--policy" not in arguments:
        assert result.out == blocks(ROOT / "docs" / "traces.md", "jsonl")[2]


@pytest.mark.parametrize("table", blocks(ROOT / "docs" / "traces.md", "csv"))
def test_the_tables_are_the_same_trace(table, cli):
    planned = blocks(ROOT / "docs" / "traces.md", "jsonl")[2]
    assert cli("plan", "-", stdin=table.encode()).out == planned


@pytest.mark.parametrize("sample", [sample for page in PAGES for sample in blocks(page, "toml")])
def test_settings_samples_are_valid(sample):
    values = tomllib.loads(sample)
    assert Settings(**values).model_fields_set == values.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads(path, anchor):
        target = page.parent / path if path else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
        return anchor in (re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings)

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8"))
    assert [link for link in links if not leads(*link)] == []


def test_every_setting_figure_and_option_is_described():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    commands = typer.main.get_command(app).commands.values()
    flags = [param.opts[0] for command in commands for param in command.params]
    wanted = [*Settings.model_fields, *Stats.__slots__, *(f for f in flags if f.startswith("--"))]
    assert [name for name in wanted if f"`{name}" not in text] == []
