import inspect
import subprocess
import sys
from collections import UserList, deque

import numpy as np
import pytest

from tests.support import ROOT, passage
from weaver import Weaver, weave

A, B = passage("a"), passage("b")


@pytest.fixture
def warm():
    weaver = Weaver()
    weaver.reorder([A, B])
    return weaver


@pytest.mark.parametrize("decorator", [weave, weave()])
def test_each_function_has_its_own_weaver_and_keeps_its_face(decorator):
    def retrieve(*texts: str, k: int = 5) -> list[str]:
        """Find passages."""
        return list(texts)

    one, other = decorator(retrieve), decorator(retrieve)
    one(A, B)
    assert (one(B, A), other(B, A)) == ([A, B], [B, A])
    assert one.weaver.stats().requests == 2
    assert inspect.signature(one) == inspect.signature(retrieve)
    assert (one.__name__, one.__doc__) == ("retrieve", "Find passages.")


async def test_methods_coroutines_and_generators_stay_what_they_are(warm):
    class Store:
        @weave(warm)
        def method(self):
            return [B, A]

        @weave(warm)
        @classmethod
        def of_class(cls):
            return [B, A]

        @weave(warm)
        async def coroutine(self):
            return [B, A]

        @weave(warm)
        def generator(self):
            yield from (B, A)

        @weave(warm)
        async def stream(self):
            yield B
            yield A

        async def __call__(self):
            return [B, A]

    store = Store()
    assert store.method() == Store.of_class() == list(store.generator()) == [A, B]
    assert await store.coroutine() == [text async for text in store.stream()] == [A, B]
    assert await weave(warm)(store)() == [A, B]
    assert inspect.iscoroutinefunction(store.coroutine)
    assert inspect.isgeneratorfunction(store.generator)
    assert inspect.isasyncgenfunction(store.stream)


class Frozen(tuple):
    def __new__(cls, items, took=3):
        made = super().__new__(cls, items)
        made.took = took
        return made


class Hits(list):
    def __init__(self, items, took=3):
        super().__init__(items)
        self.took = took


@pytest.mark.parametrize("kind", [list, tuple, deque, UserList, Hits, Frozen, np.array])
def test_the_container_keeps_its_kind_and_the_retrievers_own_is_untouched(warm, kind):
    held = kind([B, A])
    result = weave(warm)(lambda: held)()
    assert (type(result), list(result), list(held)) == (type(held), [A, B], [B, A])


def test_attributes_iterators_and_none_survive(warm):
    assert weave(warm)(lambda: Hits([B, A], took=9))().took == 9
    assert weave(warm)(lambda: Frozen([B, A], took=9))().took == 9
    assert next(weave(warm)(lambda: iter([B, A]))()) == A
    assert weave(warm)(lambda: None)() is None


class Results:
    def __init__(self, query, hits=()):
        self.query, self.hits = query, iter(hits)

    def __iter__(self):
        return self.hits


class Cursor(Results):
    def __next__(self):
        return next(self.hits)


@pytest.mark.parametrize("kind", [Results, Cursor])
def test_an_unknown_container_comes_back_as_it_was_and_unread(warm, caplog, kind):
    held = kind("query", [B, A])
    assert weave(warm)(lambda: held)() is held
    assert list(held) == [B, A]
    assert warm.stats().requests == 1
    assert f"{kind.__name__} cannot be rebuilt" in caplog.text


@pytest.mark.parametrize("result", [A, {"text": A}, {A, B}])
def test_a_wrong_container_raises(result):
    with pytest.raises(TypeError, match="ranked list"):
        weave(lambda: result)()


@pytest.mark.parametrize("scope", ["tenant", lambda texts, tenant="acme": tenant])
def test_the_scope_comes_from_the_arguments(scope):
    retrieve = weave(scope=scope)(lambda texts, tenant="acme": texts)
    retrieve([A, B])
    assert retrieve([B, A], "acme") == retrieve(tenant="acme", texts=[B, A]) == [A, B]
    assert retrieve([B, A], tenant="other") == [B, A]


def test_the_prefix_is_a_value_or_comes_from_the_arguments():
    weaver = Weaver()
    weave(weaver, prefix="small")(lambda: [A, B])()
    retrieve = weave(weaver, prefix=lambda model: model)(lambda model: [B, A])
    assert (retrieve("small"), retrieve("large")) == ([A, B], [B, A])


def test_mistakes_show_when_the_function_is_decorated():
    async def later(plan): ...

    with pytest.raises(ValueError, match=r"not a parameter.*\(question, tenant\)"):
        weave(scope="tennant")(lambda question, tenant: [])
    with pytest.raises(TypeError, match="function or a Weaver"):
        weave(Weaver)
    with pytest.raises(ValueError, match="on_plan"):
        weave(on_plan=later)


def test_on_plan_is_handed_each_recorded_plan(warm):
    plans = []
    weave(warm, on_plan=plans.append)(lambda: [B, A])()
    (plan,) = plans
    assert plan.order == [1, 0]
    warm.cancel(plan)
    assert warm.stats().cancelled == 1


def test_the_callers_hooks_cannot_fail_a_request(warm, caplog):
    assert weave(warm, on_plan=lambda plan: 1 / 0)(lambda: [B, A])() == [A, B]
    assert weave(warm, scope=lambda: 1 / 0)(lambda: [B, A])() == [B, A]
    assert warm.stats().errors == 2
    assert "on_plan failed: ZeroDivisionError" in caplog.text
    assert "scope or prefix raised ZeroDivisionError" in caplog.text


def test_the_retrievers_own_error_is_the_callers():
    with pytest.raises(ZeroDivisionError):
        weave(lambda: 1 / 0)()


TYPED = """
from weaver import Weaver, weave

@weave
def one(question: str) -> tuple[str, ...]: return ()

@weave(Weaver(), scope="tenant")
async def two(tenant: int) -> list[str]: return []

reveal_type(one)
reveal_type(two)
reveal_type(Weaver().plan([b"x"]).chunks)
"""


def test_a_type_checker_sees_the_functions_own_types():
    # With other options in the project's own cache, the next `make lint` would take a minute.
    options = "--config-file=", "--follow-imports=silent", "--cache-dir=.mypy_cache/decorator"
    command = [sys.executable, "-m", "mypy", *options, "-c", TYPED]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    out = out.replace("builtins.", "").replace("typing.", "")
    assert "def (question: str) -> tuple[str, ...]" in out
    assert "def (tenant: int) -> Coroutine[Any, Any, list[str]]" in out
    assert "list[bytes]" in out
