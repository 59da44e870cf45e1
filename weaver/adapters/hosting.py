"""A rewriter inside another program, which has its own way to the engine."""

from collections.abc import Mapping
from typing import Any

from weaver.errors import SettingsError
from weaver.formats.providers import MARKERS
from weaver.rewrite.bridging import allowed_bridge
from weaver.rewrite.rewriter import Rewriter
from weaver.runtime import Runtime
from weaver.settings import ProxySettings, endpoints, load
from weaver.support.faults import logger

_ROUTING = "upstream", "route_header", "replicas"


def settings_of(given: Mapping[str, Any]) -> ProxySettings:
    """A file or variables may also serve a proxy, so only an argument is refused for routing."""
    for name in given:
        if name in _ROUTING:
            raise SettingsError(f"{name}: in process, weaver does not route")
        if name not in (*ProxySettings.model_fields, "config"):
            raise SettingsError(f"{name}: no such setting")
    own = load(ProxySettings, given.get("config"), given)
    if given.get("bridge") and not own.public_documents:
        raise SettingsError("bridge: it needs public_documents, since any caller could get any")
    if own.terms and own.terms.kind in MARKERS:
        raise SettingsError(f"engine: only the prompt builder writes {own.engine}'s cache markers")
    if len(endpoints(own.kv_events)) > 1:
        logger.warning("weaver follows no KV events in process, since there are several endpoints.")
        own = own.but(kv_events="", kv_replay="")
    return own.but(replicas=(), bridge=allowed_bridge(own))


def new_rewriter(settings: ProxySettings) -> Rewriter:
    runtime = Runtime(settings)
    if not settings.engine:  # it is not taken for vLLM, since others refuse a `cache_salt`
        runtime.engine_kind = "server"
    return Rewriter(runtime, settings)
