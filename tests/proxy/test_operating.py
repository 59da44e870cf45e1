"""What a platform team needs of `weaver serve`: probes, a log, and its settings from anywhere."""

import json
import re
import subprocess
import sys
import time
from datetime import datetime

import httpx
import pytest
import typer
import yaml
from starlette.testclient import TestClient

from tests import standin
from tests.support import ROOT, free_port, until
from weaver import Weaver
from weaver.cli import app
from weaver.proxy import create_app, health
from weaver.settings import ProxySettings, load, misspelt_variables


@pytest.mark.parametrize("count", [1, 2])
def test_it_is_ready_only_while_an_upstream_is_up(count, monkeypatch):
    monkeypatch.setattr(health, "PERIOD", 0.02)
    ports = [free_port() for _ in range(count)]
    with TestClient(create_app([f"http://127.0.0.1:{port}" for port in ports])) as client:

        def state():
            down = re.search(r"^weaver_upstreams_down (\d)", client.get("/metrics").text, re.M)
            return (
                int(down[1]),
                client.get("/readyz").status_code,
                client.get("/healthz").status_code,
            )

        until(lambda: state() == (count, 503, 200))
        with standin.serving({}, ports[0]) as upstream:  # a hosted API has no /health
            until(lambda: state() == (count - 1, 200, 200))
            upstream.routes["/health"] = 503, {}
            until(lambda: state() == (count, 503, 200))


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_log_starts_with_what_it_will_do_and_the_file_gives_the_port(form, tmp_path):
    port = free_port()
    (tmp_path / "weaver.toml").write_text(f'port = {port}\nlog_format = "{form}"\nauto = true')
    with standin.serving(standin.vllm()) as upstream:
        options = "--upstream", upstream.url, "--config", tmp_path / "weaver.toml", "--bridge=1"
        command = [sys.executable, "-m", "weaver", "serve", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                lines = [process.stderr.readline() for _ in range(3)]
                assert httpx.get(f"http://127.0.0.1:{port}/readyz", timeout=60).is_success
            finally:
                process.kill()
    assert f"Serving http://127.0.0.1:{port}/v1" in lines[2]
    if form == "json":
        rows = [[row["time"], row["level"], row["message"]] for row in map(json.loads, lines)]
    else:
        rows = [line.split(" ", 2) for line in lines]
    assert [level for _, level, _ in rows[:2]] == ["WARNING", "INFO"]
    assert datetime.fromisoformat(rows[1][0]).timestamp() == pytest.approx(time.time(), abs=600)
    assert re.match(r"weaver \d\S+, in front of vLLM.* It will learn .*that pays\.$", rows[1][2])


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("WEAVER_SHADOW_MODE", "WEAVER_SHADOW"),
        ("WEAVER_UPSTREAM_URL", "WEAVER_UPSTREAM"),
        ("WEAVER_EXCERPTS", "WEAVER_EXCERPT"),
        ("weaver_shadow", "WEAVER_SHADOW"),
    ],
)
def test_a_misspelt_variable_is_named(variable, meant, monkeypatch, mistake, caplog):
    monkeypatch.setenv(variable, "1")
    assert mistake("serve", "--upstream=http://127.0.0.1:9").endswith(f"did you mean {meant}?")
    Weaver()
    assert f"{variable}: no such setting" in caplog.text


def test_the_variables_that_kubernetes_sets_are_passed_over(monkeypatch):
    own = {"PORT": "tcp://10.0.0.1:8080", "PORT_8080_TCP_PORT": "8080", "SERVICE_HOST": "10.0.0.1"}
    for name, value in own.items():
        monkeypatch.setenv(f"WEAVER_{name}", value)
    assert (misspelt_variables(), load(ProxySettings, None, {}).port) == ([], 8080)


def test_the_help_has_each_option_once_and_few_at_first(cli):
    text = cli("serve", "--help").out
    options = [param.opts[0] for param in typer.main.get_command(app).commands["serve"].params]
    assert sorted(re.findall(r"^  (--[\w-]+)", text, re.M)) == sorted([*options, "--help"])
    assert len(re.findall(r"^  --", text.split("\n\n")[2], re.M)) < 10


def test_the_version(cli):
    result = cli("--version")
    assert (result.status, bool(re.fullmatch(r"weaver \d+\.\d+\S*\n", result.out))) == (0, True)


def test_the_manifest_names_real_options_and_routes():
    deployment, _ = yaml.safe_load_all((ROOT / "configs" / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    typer.main.get_command(app).commands["serve"].make_context("serve", container["args"])
    probes = {value["httpGet"]["path"] for name, value in container.items() if "Probe" in name}
    assert probes <= {route.path for route in create_app("http://127.0.0.1:9").routes}
