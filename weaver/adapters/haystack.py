"""A Haystack component."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from weaver.adapters.serve import OnPlan, check_allow, check_on_plan, for_call, serve
from weaver.api import Weaver, runtime_of
from weaver.errors import SettingsError, check_count, require
from weaver.planner.plan import items_to_send

require("haystack", "haystack")

from haystack import Document, component, default_to_dict
from haystack.core.errors import SerializationError
from haystack.utils import deserialize_callable, serialize_callable

__all__ = ["WeaverRanker"]

_VERSION = 1


@component
class WeaverRanker:
    """Goes after every other ranker and joiner, just before the prompt builder.

    Args:
        weaver: Its settings are dumped with the pipeline, but not what it has learned.
        top_k: Keeps that many documents, before the reordering.
        prefix: What precedes the documents in the prompt, where that differs between pipelines.
        on_plan: A function that is handed each `Plan`.
        allow: For bridging: a function of a document, or of a document and the scope; or True.
    """

    def __init__(
        self,
        weaver: Weaver,
        *,
        top_k: int | None = None,
        prefix: str | None = None,
        on_plan: OnPlan | None = None,
        allow: Callable[..., bool] | bool | None = None,
    ) -> None:
        if not isinstance(weaver, Weaver):
            raise SettingsError("weaver: it should be a Weaver")
        self.weaver = weaver
        self.prefix = prefix
        self.allow = check_allow(allow)
        self.top_k = None if top_k is None else check_count("top_k", top_k)
        self.on_plan = check_on_plan(on_plan)

    @component.output_types(documents=list[Document])
    def run(
        self,
        documents: list[Document],
        scope: Any = None,
        top_k: int | None = None,
        query: str | None = None,
    ) -> dict[str, list[Document]]:
        """Return the documents in prompt order. `scope` is a trust boundary, such as a tenant.

        Excerpts need the `query`.
        """
        top_k = self.top_k if top_k is None else check_count("top_k", top_k)
        found = documents[:top_k]
        allow = for_call(self.allow)(scope)
        plan = serve(
            self.weaver, found, lambda: scope, lambda: self.prefix, self.on_plan, allow, query
        )
        return {"documents": items_to_send(plan)}

    @component.output_types(documents=list[Document])
    async def run_async(
        self,
        documents: list[Document],
        scope: Any = None,
        top_k: int | None = None,
        query: str | None = None,
    ) -> dict[str, list[Document]]:
        return await asyncio.to_thread(self.run, documents, scope, top_k, query)

    def to_dict(self) -> dict[str, Any]:
        given = runtime_of(self.weaver).given
        names = sorted(given.model_fields_set - {"input_price"})  # which only `replay` takes
        settings = {name: getattr(given, name) for name in names}
        settings["text"] = runtime_of(self.weaver).reader.text
        urls = {"engine": given.engine, "store": given.store}
        secret = {name: url for name, url in urls.items() if "@" in url or "password=" in url}
        secret |= {"salt_key": given.salt_key.get_secret_value()} if given.salt_key else {}
        for name, value in secret.items():
            if value != os.environ.get(variable := f"WEAVER_{name.upper()}"):
                raise SerializationError(f"{name} holds a secret: put it in {variable} instead")
            del settings[name]
        return default_to_dict(
            self,
            weaver={"version": _VERSION}
            | {name: _dumped(value) for name, value in settings.items() if value is not None},
            top_k=self.top_k,
            prefix=self.prefix,
            on_plan=_dumped(self.on_plan),
            allow=_dumped(self.allow),
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "WeaverRanker":
        fields = dict(data.get("init_parameters", {}))
        settings = dict(fields.pop("weaver", None) or {})
        if (version := settings.pop("version", _VERSION)) != _VERSION:
            raise SettingsError(
                f"weaver: format version {version!r}; this release reads {_VERSION}"
            )
        if "kv_replay" in settings and not os.environ.get("WEAVER_KV_EVENTS"):
            settings.setdefault("kv_events", "")  # a dump of version 1 may have the first alone
        weaver = Weaver(**{name: _loaded(value) for name, value in settings.items()})
        return cls(weaver, **{name: _loaded(value) for name, value in fields.items()})


def _dumped(value: Any) -> Any:
    if callable(value):
        return {"function": serialize_callable(value)}
    if isinstance(value, tuple):
        return list(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _loaded(value: Any) -> Any:
    return deserialize_callable(value["function"]) if isinstance(value, dict) else value
