import os
import subprocess
import sys
import zipfile

import pytest

import weaver
from tests.support import FIXTURES, ROOT
from weaver import prompt, proxy
from weaver.adapters import client, haystack, langchain, llamaindex


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_the_public_names():
    assert weaver.__all__ == ["Chunk", "Plan", "Stats", "Weaver", "weave"]
    assert prompt.__all__ == ["Prompt", "PromptBuilder"]
    assert langchain.__all__ == ["WeaverRetriever"]
    assert llamaindex.__all__ == ["WeaverPostprocessor"]
    assert haystack.__all__ == ["WeaverRanker"]
    assert client.__all__ == ["Middleware"]
    assert {n for n in dir(client.Middleware) if n[0] != "_"} == {
        "wrap",
        "stats",
        "collector",
        "forget",
        "close",
    }
    assert proxy.__all__ == ["create_app"]
    assert {name for name in dir(weaver.Plan) if not name.startswith("_")} == {
        *("chunks", "texts", "order", "cached_tokens", "replica", "breakpoints", "added")
    }
    assert {name for name in dir(prompt.Prompt) if not name.startswith("_")} == {
        *("messages", "plan", "sources", "labels", "request", "cited", "renumber", "history")
    }
    methods = {name for name in dir(weaver.Weaver()) if not name.startswith("_")}
    assert methods == {
        "plan",
        "plan_batch",
        "choose_packs",
        "record",
        "observe",
        "cancel",
        "reorder",
        "forget",
        "stats",
        "collector",
        "cache_salt",
        "close",
        "set_replica",
    }


@pytest.mark.parametrize("module", ["weaver", "weaver.prompt", "weaver.cli"])
def test_importing_loads_nothing_heavy(module):
    loaded = run(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)").stdout.split()
    assert module in loaded
    assert not {
        "torch",
        "transformers",
        "tokenizers",
        "faiss",
        "langchain_core",
        "matplotlib",
        "zmq",
        "redis",
        "aiohttp",
        "openai",
        "anthropic",
    } & set(loaded)
    assert module == "weaver.cli" or not {"httpx", "numpy"} & set(loaded)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, check=True)
    return next(folder.glob("*.whl"))


def test_the_base_install_plans_and_names_each_missing_extra(wheel, tmp_path):
    assert {"py.typed", "LICENSE"} <= {
        name.split("/")[-1] for name in zipfile.ZipFile(wheel).namelist()
    }
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path, check=True)
    python, command = tmp_path / "bin" / "python", tmp_path / "bin" / "weaver"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        wheel,
        check=True,
    )
    assert run(command, "plan", FIXTURES / "trace-v1.jsonl", cwd=tmp_path).stdout.count("\n") == 4
    replay = command, "replay", FIXTURES / "trace-v1.jsonl"
    assert "What it rests on" in run(*replay, cwd=tmp_path).stdout
    assert "rag-weaver[report]" in run(*replay, "--html", "page.html", cwd=tmp_path).stderr
    demo = run(command, "demo", cwd=tmp_path)
    assert (demo.returncode, demo.stderr.count("\n")) == (2, 1)
    assert 'pip install "rag-weaver[rag]"' in demo.stderr
    for name in ("haystack", "langchain", "llamaindex"):
        adapter = run(python, "-c", f"import weaver.adapters.{name}", cwd=tmp_path)
        assert f'pip install "rag-weaver[{name}]"' in adapter.stderr
    assert "rag-weaver[proxy]" in run(command, "serve", "--upstream=x", cwd=tmp_path).stderr


def install(what, site):
    """Return the package's data files."""
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, what, check=True)
    files = (path for path in (site / "weaver").rglob("*.*") if path.suffix not in (".py", ".pyc"))
    return {path.relative_to(site) for path in files}


def test_the_demo_runs_outside_the_checkout(wheel, tmp_path):
    install(wheel, site := tmp_path / "site")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = run(sys.executable, "-c", "import weaver; print(weaver.__file__)", **outside)
    assert where.stdout.startswith(str(site))
    demo = run(site / "bin" / "weaver", "demo", "--seconds=1", "--max-tokens=4", "-k1", **outside)
    assert demo.returncode == 0, demo.stderr
    assert "model-written" in demo.stdout
    assert "first token, median" in demo.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_git_has_the_wheels_data(wheel, tmp_path):
    from_git = install(f"git+{ROOT.resolve().as_uri()}", tmp_path / "git")
    assert from_git == install(wheel, tmp_path / "wheel") != set()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "git")}}
    assert "demo" in run(tmp_path / "git" / "bin" / "weaver", "--help", **outside).stdout
