import re
from contextlib import ExitStack, closing

import httpx
import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy import scripted
from weaver.adapters.client import Middleware
from weaver.proxy import create_app


@pytest.fixture(params=["proxy", "middleware"])
def connect(request):
    """Makes a client of a new weaver, whose `counted` gives one of that weaver's totals."""
    with ExitStack() as stack:

        def client(url, **settings):
            settings = {"relabel": True, **settings}
            if request.param == "proxy":
                http = stack.enter_context(TestClient(create_app(url, **settings)))
                http.counted = lambda name: _total(http.get("/metrics").text, name)
                return http
            middleware = stack.enter_context(closing(Middleware(engine=url, **settings)))
            http = stack.enter_context(middleware.wrap(httpx.Client(base_url=url)))
            http.counted = lambda name: getattr(middleware.stats(), name)
            return http

        yield client


@pytest.fixture
def engine():
    with standin.serving(standin.vllm() | {"*": (200, {})}) as server:
        yield server


@pytest.fixture
def upstream():
    with scripted.upstream() as server:
        yield server


def _total(metrics, name):
    return float(re.search(rf"^weaver_{name}_total (.+)", metrics, re.MULTILINE)[1])
