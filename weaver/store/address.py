"""From a store's URL to a client: of one server, of a cluster, or of Sentinel's master."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from weaver.errors import LoggableError, SettingsError, require

_SENTINEL_PORT = 26379


class Address:
    """A server says for itself whether it is a cluster's node or a sentinel. Several sentinels
    are listed as in `redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/MASTER`.
    """

    def __init__(self, url: str, seconds: float) -> None:
        self._redis = redis = require("redis", "fleet")
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        self._waits = {"socket_timeout": seconds, "socket_connect_timeout": seconds}
        self._options = self._waits | {"retry": once, "protocol": 2}
        self._sentinels: list[tuple[str, int]] = []
        self._master = ""
        try:
            query = dict(parse_qsl(urlsplit(url).query))
            self.name = query.pop("name", "default")
            self._sentinel_password = query.pop("sentinel_password", None)
            self._url = re.sub("^valkey", "redis", url.partition("?")[0])
            if "+sentinel://" in self._url:
                self._read_sentinels()
            self._url += f"?{urlencode(query)}" * bool(query)
            self._server().connection_pool.make_connection()
        except (ValueError, TypeError):
            examples = "redis://127.0.0.1:6379 or redis+sentinel://127.0.0.1:26379/MASTER"
            raise SettingsError(f"store: it should be a URL such as {examples}") from None

    def connect(self) -> Any:
        """The client follows a failover by itself."""
        if self._sentinels:
            return self._by_sentinels(self._sentinels, self._sentinel_password)
        server = self._server()
        try:
            info = server.info("server")
        except self._redis.ResponseError:  # a user may be allowed only the stream's commands
            return server
        mode = info.get("server_mode") or info.get("redis_mode")
        if mode == "cluster":
            server.close()
            return self._redis.RedisCluster.from_url(
                self._url, require_full_coverage=False, **self._options
            )
        if mode == "sentinel":
            server.close()
            given = self._redis.connection.parse_url(self._url)
            return self._by_sentinels([(given["host"], given["port"])], given.get("password"))
        return server

    def _server(self) -> Any:
        return self._redis.Redis.from_url(self._url, **self._options)

    def _read_sentinels(self) -> None:
        """Leave in the URL what is for the master: its scheme, its user and its database."""
        parts = urlsplit(self._url)
        user, at, hosts = parts.netloc.rpartition("@")
        for host in (urlsplit(f"//{each}") for each in hosts.split(",")):
            if not host.hostname:
                raise ValueError
            self._sentinels.append((host.hostname, host.port or _SENTINEL_PORT))
        self._master, _, database = parts.path.strip("/").partition("/")
        self._url = f"{parts.scheme.removesuffix('+sentinel')}://{user}{at}master/{database}"

    def _by_sentinels(self, sentinels: list[tuple[str, int]], password: str | None) -> Any:
        given = self._redis.connection.parse_url(self._url)
        is_secure = given.pop("connection_class", None) is not None
        given = {name: value for name, value in given.items() if name not in ("host", "port")}
        secure = {name: value for name, value in given.items() if name.startswith("ssl")}
        asking = self._waits | secure | {"password": password, "ssl": is_secure, "protocol": 2}
        sentinel = self._redis.Sentinel(sentinels, sentinel_kwargs=asking)
        master = self._master or _only_master(sentinel.sentinels[0])
        return sentinel.master_for(master, ssl=is_secure, **given | self._options)


def _only_master(sentinel: Any) -> str:
    names = list(sentinel.sentinel_masters())
    if len(names) != 1:
        raise LoggableError("name Sentinel's master, as in redis+sentinel://HOST:PORT/MASTER")
    return str(names[0])
