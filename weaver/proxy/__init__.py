"""An OpenAI-compatible proxy that reorders the chunks in a prompt."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from weaver.api import Weaver, runtime_of
from weaver.errors import SettingsError, require
from weaver.settings import ProxySettings, Settings, load

if TYPE_CHECKING:
    from starlette.applications import Starlette

__all__ = ["create_app"]


class _Routing(Weaver):
    _routes = True


def create_app(
    upstream: str | Sequence[str] | None = None,
    *,
    auto: bool | None = None,
    preset: str | Sequence[str] | None = None,
    tag: str | Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    tool: str | Sequence[str] | None = None,
    layout: str | None = None,
    tenant_header: str | None = None,
    strict_tenants: bool | None = None,
    route_header: str | None = None,
    references: bool | None = None,
    relabel: bool | None = None,
    verify: float | None = None,
    judge: str | Callable[[str, str, str], bool] | None = None,
    **settings: Any,
) -> "Starlette":
    """Return the proxy as an ASGI application. The arguments are the options of `weaver serve`,
    and then settings. One that is not given comes from its WEAVER_* variable, or from `config`.
    """
    given = dict(locals())
    for module in ("aiohttp", "prometheus_client", "starlette"):
        require(module, "proxy")
    from weaver.proxy.app import Proxy
    from weaver.proxy.upstream import Upstream
    from weaver.rewrite.bridging import allowed_bridge
    from weaver.rewrite.finders import Finders
    from weaver.rewrite.rewriter import Rewriter

    if settings.get("engine"):
        raise SettingsError("engine: the proxy takes that from its upstream")
    named = {name: given[name] or None for name in ProxySettings.model_fields if name in given}
    named |= {"auto": auto, "references": references, "verify": verify}
    named |= {"relabel": relabel, "strict_tenants": strict_tenants}
    own = load(ProxySettings, settings.get("config"), settings | named)
    only_here = ProxySettings.model_fields.keys() - Settings.model_fields.keys()
    settings = {name: value for name, value in settings.items() if name not in only_here}
    Finders(own)  # a mistake shows before the upstream is asked
    behind = Upstream(own.upstream, *own.route_header[:1])
    if bool(own.replicas) != bool(behind.header) or (behind.header and len(behind.urls) > 1):
        raise SettingsError("--route-header and --replicas go together, with one --upstream")
    settings |= {"engine": behind.reachable(), "replicas": own.replicas or behind.urls}
    settings["bridge"] = allowed_bridge(own)
    settings["baseline"] = own.baseline or "baseline" not in own.model_fields_set
    weaver = Weaver(**settings) if behind.header else _Routing(**settings)
    rewriter = Rewriter(runtime_of(weaver), own)
    rewriter.check_engine()
    return Proxy(weaver, behind, rewriter).application()
