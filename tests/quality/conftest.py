import json

import pytest

from tests.quality import vaults
from tests.store.conftest import valkey  # noqa: F401


@pytest.fixture
def server():
    with vaults.engine() as running:
        yield running


@pytest.fixture
def quality(cli, server, tmp_path):
    def run(rows, *options):
        (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return cli("quality", trace, "--engine", server.url, *options)

    return run
