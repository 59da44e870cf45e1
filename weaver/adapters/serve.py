"""The step that every adapter takes between the retriever and its caller."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from weaver.api import Weaver, runtime_of
from weaver.errors import LoggableError, SettingsError
from weaver.inputs.items import as_list
from weaver.planner.items import Allow
from weaver.planner.plan import Plan

T = TypeVar("T")
OnPlan = Callable[[Plan[Any]], object]


def serve(
    weaver: Weaver,
    items: Iterable[T],
    scope: Callable[[], Hashable],
    prefix: Callable[[], Hashable],
    on_plan: OnPlan | None,
    allow: Allow,
    query: object,
) -> Plan[T]:
    """Plan and record a request. A fault in one of the caller's functions does not fail it."""
    runtime = runtime_of(weaver)
    try:
        frame = runtime.frame(scope(), prefix())
    except Exception as error:
        # With its scope unknown, a request can neither use nor add to any scope's history.
        cause = LoggableError(f"finding the scope or prefix raised {type(error).__name__}")
        plan = runtime.items.fall_back(
            as_list(items), error if isinstance(error, LoggableError) else cause
        )
    else:
        query = query if isinstance(query, str) else None
        plan = runtime.items.plan(items, frame, allow=allow, record=True, query=query, cut="copies")
    if on_plan is not None:
        try:
            on_plan(plan)
        except Exception as error:
            runtime.faults.note("went on after on_plan failed", error)
    return plan


def for_call(allow: Callable[..., object] | bool | None) -> Callable[..., Allow]:
    """Return a function from a call's arguments to its `allow`.

    A function that needs more than the item, or takes *args, is given those arguments after it.
    One with defaults alone is not: a query would take the place of, say, its bound user.
    """
    if allow is None or isinstance(allow, bool):
        return lambda *_, **__: allow
    if not callable(allow) or inspect.iscoroutinefunction(allow):
        raise SettingsError("allow: it should be True, or a plain function that takes an item")
    try:
        parameters = list(inspect.signature(allow).parameters.values())
    except ValueError:  # a built-in, such as a set's __contains__
        parameters = []
    needed = [p for p in parameters[1:] if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    if not needed and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return lambda *_, **__: allow
    return lambda *args, **kwargs: lambda item: allow(item, *args, **kwargs)


def check_allow(allow: Callable[..., bool] | bool | None) -> Allow:
    for_call(allow)
    return allow


def check_on_plan(on_plan: OnPlan | None) -> OnPlan | None:
    if on_plan is not None and (not callable(on_plan) or inspect.iscoroutinefunction(on_plan)):
        raise SettingsError("on_plan: it should be a plain function that takes a Plan")
    return on_plan
