"""Install and start real Open WebUI, and make the requests that its browser client makes."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import snapshot_download

VERSION = "0.12.4"
TORCH = "torch==2.13.0"
EMBEDDINGS = "sentence-transformers/all-MiniLM-L6-v2"  # Open WebUI's default
Json = dict[str, Any]


def install() -> Path:
    """Return the `open-webui` program, from an environment that later runs reuse."""
    home = Path.home() / ".cache" / "weaver" / f"open-webui-{VERSION}"
    program = home / "bin" / "open-webui"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        pip = [str(home / "bin" / "pip"), "install", TORCH, f"open-webui=={VERSION}"]
        subprocess.run(pip, check=True, stdout=sys.stderr)
    return program


def wait(done: Callable[[], bool], what: str, seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} took more than {seconds} s")
        time.sleep(0.1)


@contextlib.contextmanager
def serving(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[str]:
    """Run a server on a free loopback port until the block ends, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host=127.0.0.1", f"--port={port}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):

        def listening() -> bool:
            if process.poll() is not None:
                log.seek(0)
                raise ChildProcessError(f"{' '.join(command)} stopped:\n{log.read()[-2000:]}")
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait(listening, f"starting {command[0]}")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@contextlib.contextmanager
def started(model_url: str) -> Iterator["OpenWebUI"]:
    """Start with an empty database. It inherits no setting, so all but these are the defaults."""
    program = install()
    weights = snapshot_download(EMBEDDINGS, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as data:
        env = {
            "PATH": os.environ["PATH"],
            "HOME": data,
            "DATA_DIR": data,
            "WEBUI_SECRET_KEY": secrets.token_hex(),
            "OFFLINE_MODE": "true",  # no update checks and no downloads
            "ANONYMIZED_TELEMETRY": "false",
            "ENABLE_OLLAMA_API": "false",
            "OPENAI_API_BASE_URL": f"{model_url}/v1",
            "RAG_EMBEDDING_MODEL": weights,
            "OMP_NUM_THREADS": "1",  # on a busy machine, more threads embed many times slower
        }
        with (
            serving([str(program), "serve"], env) as url,
            httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        ):
            yield OpenWebUI(client)


class OpenWebUI:
    """The first user of a new installation, who is its administrator."""

    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        self._files: dict[str, Json] = {}
        account = {"name": "User", "email": "user@example.com", "password": secrets.token_hex(16)}
        token = self._call("POST", "/api/v1/auths/signup", json=account)["token"]
        client.headers["Authorization"] = f"Bearer {token}"
        self._memory = self._call("GET", "/api/config")["features"]["enable_memories"]

    def _call(self, method: str, path: str, **options: Any) -> Any:
        response = self._client.request(method, path, **options)
        if response.is_error:
            raise ConnectionError(f"Open WebUI answered {path} with: {response.text[:500]}")
        return response.json()

    def add_knowledge(
        self, files: Mapping[str, str], models: Sequence[str], params: Json | None = None
    ) -> None:
        """Make a knowledge base of these texts, by file name, and attach it to each model."""
        about = {"name": "Documents", "description": "All the documents."}
        base = self._call("POST", "/api/v1/knowledge/create", json=about)
        for name, text in files.items():
            file = self._call(
                "POST",
                "/api/v1/files/?process_in_background=false",
                files={"file": (name, text.encode(), "text/markdown")},
            )
            self._call(
                "POST", f"/api/v1/knowledge/{base['id']}/file/add", json={"file_id": file["id"]}
            )
            item = {"type": "file", "id": file["id"], "url": file["id"], "name": name}
            self._files[name] = item | {"content_type": file["meta"]["content_type"]}
        meta = {"knowledge": [{**base, "type": "collection"}]}
        for model in models:
            form = {"id": model, "name": model, "meta": meta, "params": params or {}}
            self._call("POST", "/api/v1/models/create", json=form)

    def connect(self, url: str, models: Sequence[str] = ()) -> None:
        """Send the model's calls to `url` from now on. Name `models` if it lists none."""
        config = self._call("GET", "/openai/config") | {"OPENAI_API_BASE_URLS": [f"{url}/v1"]}
        if models:
            config["OPENAI_API_CONFIGS"] = {"0": {"model_ids": list(models)}}
        self._call("POST", "/openai/config/update", json=config)
        self._call("GET", "/api/models?refresh=true")

    def ask(self, model: str, question: str, attach: Sequence[str], after: Json | None) -> Json:
        """Start a chat, or go on `after` a reply. Return the reply as Open WebUI has stored it."""
        reply_id, parent = str(uuid.uuid4()), after["id"] if after else None
        files = [self._files[name] for name in attach]
        message = {"id": str(uuid.uuid4()), "parentId": parent, "childrenIds": [reply_id]}
        message |= {"role": "user", "content": question, "models": [model]}
        first = {} if after else {"title_generation": True, "tags_generation": True}
        form = {
            "stream": True,
            "model": model,
            "params": {},
            "features": {"memory": self._memory},
            "session_id": "browser",  # without one, the model is offered no builtin tools
            "id": reply_id,
            "parent_id": parent,
            "user_message": message | ({"files": files} if files else {}),
            "background_tasks": first | {"follow_up_generation": True},
            **({"chat_id": after["chat_id"]} if after else {}),
            **({"files": files} if files else {}),
        }
        chat = self._call("POST", "/api/chat/completions", json=form)["chat_id"]
        wait(lambda: not self._call("GET", f"/api/tasks/chat/{chat}")["task_ids"], "a reply")
        stored = self._call("GET", f"/api/v1/chats/{chat}")["chat"]["history"]["messages"][reply_id]
        if stored.get("error"):
            raise ConnectionError(f"Open WebUI shows an error for a reply: {stored['error']}")
        return {**stored, "chat_id": chat}


def text_of(reply: Json) -> str:
    messages = (item for item in reply["output"] if item["type"] == "message")
    return "".join(part["text"] for item in messages for part in item["content"])


def linked_files(reply: Json) -> dict[int, str]:
    """Say which file each citation number opens. The client numbers them as they first appear."""
    chunks = (chunk for source in reply.get("sources", []) for chunk in source["metadata"])
    return dict(enumerate(dict.fromkeys(chunk["source"] for chunk in chunks), 1))
