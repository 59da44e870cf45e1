from contextlib import ExitStack, closing

import pytest

from tests.chats.talking import Worker
from tests.store.conftest import valkey  # noqa: F401


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *model, **settings: stack.enter_context(closing(Worker(*model, **settings)))


@pytest.fixture
def worker(start):
    return start()


@pytest.fixture
def model(worker):
    return worker.model
