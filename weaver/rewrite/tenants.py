"""Keeps tenants apart in the engine's cache, by a `cache_salt`, or says that it cannot."""

import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

from weaver.errors import RefusedError
from weaver.formats.transcript import Json
from weaver.formats.wire import WireFormat
from weaver.rewrite.body import Parsed
from weaver.rewrite.memory import Tally, digest
from weaver.settings import ProxySettings
from weaver.support.faults import logger

NO_CACHE = "/tokenize", "/detokenize", "/messages/count_tokens"
"""Routes that take a prompt, but neither read nor write the cache."""
_OWN_SALT = re.compile(rb'"cache_salt"\s*+:\s*+"[^"]')
"""Finds the client's in a body that is not parsed."""
_ENGINE = (
    "weaver has not recognised the engine as vLLM or SGLang, which takes the server's own URL, and"
    " WEAVER_API_KEY if it has a key"
)
_UNREAD = {
    "too_large": ("the body is too large to be read and salted", 413),
    "too_deep": ("the body nests too deep to be read and salted", 400),
}


class Caller(NamedTuple):
    """What a request's headers say."""

    key: str = ""
    tenant: str | None = None
    request: str | None = None  # its id for this request, which the trace file records
    off: bool = False  # whether it asks weaver to stand aside


def scope_of(caller: Caller, salt: object) -> bytes | None:
    parts = caller.key, caller.tenant, salt
    return digest(*parts) if any(parts) else None


class Tenants:
    """`takes_salt` tells whether the engine is known to, and `salt_of` gives a scope's."""

    def __init__(
        self,
        settings: ProxySettings,
        takes_salt: Callable[[], bool],
        salt_of: Callable[[Hashable], str | None],
    ) -> None:
        self.strict = settings.strict_tenants
        self.header = next(iter(settings.tenant_header), "X-Tenant-ID")
        self._takes_salt = takes_salt
        self._salt_of = salt_of
        self._unsalted = Tally()  # by cause

    def salt(self, wire: WireFormat, raw: bytes, parsed: Parsed, caller: Caller) -> Json:
        """Return the field to add to a request, whatever else happens to it. In strict mode, raise
        `RefusedError` for one that cannot have it.
        """
        given = parsed.body.get("cache_salt") if parsed.body else _OWN_SALT.search(raw)
        if self.strict:
            self._check(wire, parsed, caller)
            # A client's own salt only divides its tenant's cache, so it cannot reach another's.
            return {"cache_salt": self._salt_of(scope_of(caller, given or None))}
        if given:
            return {}
        if caller.tenant and not self._takes_salt():
            self._warn(_ENGINE)
        elif caller.tenant and not wire.salted:
            self._warn(f"{wire.path} takes none")
        elif caller.tenant and (parsed.body or raw.rstrip().endswith(b"}")):
            return {"cache_salt": self._salt_of(scope_of(caller, None))}
        elif caller.tenant:
            self._warn("its body is compressed, or not a JSON object")
        return {}

    def check_route(self, path: str, raw: bytes) -> None:
        """Take a request on a route that weaver does not read."""
        if self.strict and raw and not path.endswith(NO_CACHE):
            raise refusal("weaver cannot salt a request on this route")

    def _check(self, wire: WireFormat, parsed: Parsed, caller: Caller) -> None:
        if not wire.salted:
            raise refusal("weaver cannot salt a request on this route")
        if not self._takes_salt():
            raise refusal(_ENGINE, 503)
        if parsed.reason:
            not_json = "the body should be one JSON object, not compressed", 400
            raise refusal(*_UNREAD.get(parsed.reason, not_json))
        given = parsed.body.get("cache_salt")
        if not isinstance(given, str | None):
            raise refusal("cache_salt should be a string")
        if not (caller.tenant or given):
            raise refusal(f"the request needs the header {self.header}, or a cache_salt")

    def _warn(self, cause: str) -> None:
        if self._unsalted.add(cause) > 1:
            return
        logger.warning(
            "weaver sent a tenant's request with no cache_salt, so tenants may share the engine's"
            " cache: %s. Unless `layout` is set, it moves no such request's documents ahead of the"
            " question, where others could probe for them. Have the application send a salt, or see"
            " strict_tenants.",
            cause,
        )


def refusal(cause: str, status: int = 400) -> RefusedError:
    return RefusedError(status, f"strict_tenants is on, and {cause}")
