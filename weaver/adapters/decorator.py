"""`@weave`: reorder what a retrieval function returns."""

import contextlib
import copy
import functools
import inspect
from collections import UserList, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Set
from typing import Any, TypeVar, cast, overload

from weaver.adapters.serve import OnPlan, check_on_plan, for_call, serve
from weaver.api import Weaver, runtime_of
from weaver.errors import SettingsError
from weaver.inputs.fields import attribute
from weaver.inputs.items import check_container, line_for
from weaver.planner.plan import Plan, items_to_send

F = TypeVar("F", bound=Callable[..., Any])
FromCall = Callable[..., Hashable]
Finish = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_QUERIES = "query", "question", "q"


@overload
def weave(weaver: F, /) -> F: ...
@overload
def weave(
    weaver: Weaver | None = None,
    *,
    scope: str | FromCall | None = None,
    prefix: Hashable | FromCall = None,
    on_plan: OnPlan | None = None,
    allow: Callable[..., bool] | bool | None = None,
    query: str | FromCall | None = None,
) -> Callable[[F], F]: ...
def weave(
    weaver: Any = None,
    *,
    scope: str | FromCall | None = None,
    prefix: Hashable | FromCall = None,
    on_plan: OnPlan | None = None,
    allow: Callable[..., bool] | bool | None = None,
    query: str | FromCall | None = None,
) -> Any:
    """Reorder the ranked items that a function or method returns, sync or async.

    Use it as `@weave`, with a Weaver of its own, or as `@weave(weaver)`. Either way the Weaver
    is the decorated function's `weaver` attribute.

    Args:
        scope: The name of the parameter that holds the scope, or a function that takes the
            call's arguments and returns it.
        prefix: What precedes the chunks in the prompt: a value, or such a function.
        on_plan: A function that is handed each `Plan`.
        allow: For bridging: a function of an item, or of an item and the call's arguments, that
            says whether the caller may read it; or True, if all in a scope may read everything.
        query: For excerpts: the name of the parameter that holds the query, or a function of the
            call's arguments. By default it is the parameter `query`, `question` or `q`.
    """
    if weaver is not None and not isinstance(weaver, Weaver):
        return weave(scope=scope, prefix=prefix, on_plan=on_plan, allow=allow, query=query)(weaver)
    check_on_plan(on_plan)
    allow_of = for_call(allow)

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"@weave takes a function or a Weaver, not {type(function).__name__}")
        own = weaver or Weaver()
        fell_back = functools.partial(runtime_of(own).items.fall_back, [])
        scope_of = _from_call(function, "scope", scope)
        query_of = _query_function(function, query, own)
        prefix_of = prefix if callable(prefix) else lambda *_, **__: prefix

        def finish(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if result is None:
                return None
            if type(result) is not list and not _can_rebuild(result):
                line = line_for(result) or "list(result)"
                fell_back(f"a {type(result).__name__} cannot be rebuilt. Return: {line}")
                return result
            plan = serve(
                own,
                result,
                lambda: scope_of(*args, **kwargs),
                lambda: prefix_of(*args, **kwargs),
                on_plan,
                allow_of(*args, **kwargs) if _can_grow(result) else None,
                query_of(args, kwargs) if query_of and _holds_copies(result, own) else None,
            )
            try:
                return _same_kind(result, plan)
            except Exception as error:  # such as a read-only list
                own.cancel(plan)
                fell_back(error)
                return result

        wrapper = functools.wraps(function)(_wrap(function, finish))
        cast(Any, wrapper).weaver = own
        return wrapper

    return decorate


def _from_call(function: Callable[..., Any], name: str, given: str | FromCall | None) -> FromCall:
    if given is None:
        return lambda *_, **__: None
    if callable(given):
        return given
    signature = inspect.signature(function)
    if given not in signature.parameters:
        # Taking it for a fixed scope would let a typing error put all tenants in one.
        raise SettingsError(
            f"{name}={given!r} is not a parameter of the function, which takes"
            f" ({', '.join(signature.parameters)}); name one, or pass a function"
        )
    default = signature.parameters[given].default
    return lambda *args, **kwargs: signature.bind(*args, **kwargs).arguments.get(given, default)


def _query_function(
    function: Callable[..., Any], given: str | FromCall | None, weaver: Weaver
) -> Callable[[tuple[Any, ...], dict[str, Any]], object] | None:
    """Return None where nothing needs the query. One that cannot be had fails no request."""
    runtime = runtime_of(weaver)
    if given is None and (runtime.planner.excerpts or runtime.settings.trace_text):
        with contextlib.suppress(ValueError):  # a built-in has no signature
            given = next(filter(inspect.signature(function).parameters.get, _QUERIES), None)
    if given is None:
        return None
    find = _from_call(function, "query", given)

    def query_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        try:
            return find(*args, **kwargs)
        except Exception as error:
            runtime.faults.note("sent the chunks whole", f"query= raised {type(error).__name__}")
            return None

    return query_of


def _wrap(function: Callable[..., Any], finish: Finish) -> Callable[..., Any]:
    """Return a function of the same kind as `function`, since frameworks dispatch on that."""

    async def later(result: Awaitable[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return finish(await result, args, kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await later(function(*args, **kwargs), args, kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        for item in finish([item async for item in function(*args, **kwargs)], args, kwargs):
            yield item

    def generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from finish(function(*args, **kwargs), args, kwargs)

    def plain(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if type(result) is not list and inspect.isawaitable(result):
            return later(result, args, kwargs)
        return finish(result, args, kwargs)

    if inspect.iscoroutinefunction(function):
        return coroutine
    if inspect.isasyncgenfunction(function):
        return async_generator
    return generator if inspect.isgeneratorfunction(function) else plain


def _can_rebuild(result: object) -> bool:
    """Only for these kinds is it known how. To guess at a constructor could lose the items."""
    check_container(result)
    if isinstance(result, Set):
        raise TypeError("weaver takes a ranked list of items, and a set has no order")
    if isinstance(result, Iterator):  # a cursor has methods that a plain iterator would lack
        return type(result).__module__ in ("builtins", "itertools")
    return isinstance(result, list | tuple | deque | UserList) or hasattr(result, "__array_ufunc__")


def _can_grow(result: object) -> bool:
    if isinstance(result, deque):
        return result.maxlen is None
    return type(result) is tuple or isinstance(result, list | UserList | Iterator)


def _holds_copies(result: object, weaver: Weaver) -> bool:
    if _can_grow(result) or isinstance(result, deque) or not runtime_of(weaver).planner.excerpts:
        return True
    cause = f"a {type(result).__name__} cannot hold excerpts. Return: list(result)"
    runtime_of(weaver).faults.note("sent the chunks whole", cause)
    return False


def _same_kind(result: Any, plan: Plan[Any]) -> Any:
    """Put the plan's chunks in a new container like `result`, which the retriever may reuse."""
    chunks = items_to_send(plan)
    if type(result) is list:
        return chunks
    if isinstance(result, Iterator):
        return (chunk for chunk in chunks)
    if isinstance(result, tuple):
        twin: Any = tuple.__new__(type(result), chunks)
        if hasattr(result, "__dict__"):
            vars(twin).update(vars(result))
        return twin
    if isinstance(result, list | deque | UserList):
        twin = copy.copy(result)  # with a subclass's attributes
        twin.clear()
        twin.extend(chunks)
        _move_columns(result, twin)
        return twin
    return result[plan.order]


def _move_columns(result: Any, twin: Any) -> None:
    """Keep in step a list that repeats a field of each item, as Milvus's `ids` does."""
    for name, column in getattr(result, "__dict__", {}).items():
        field = name.removesuffix("s")
        if field == name or not isinstance(column, list) or len(column) != len(result):
            continue
        if all(attribute(item, field) is value for item, value in zip(result, column, strict=True)):
            setattr(twin, name, [attribute(item, field) for item in twin])
