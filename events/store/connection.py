"""From a URL to a Redis client."""

import os
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from redis import Redis, RedisError
from redis.connection import parse_url
from redis.sentinel import Sentinel

from admitq.events.errors import InputError

DEFAULT_URL = "redis://localhost:6379/0"
_TIMEOUT_S = 5
_SENTINEL_PORT = 26379
_SENTINEL_SCHEMES = ("redis+sentinel", "rediss+sentinel")


def pool_url(url: str | None) -> str:
    return url or os.environ.get("ADMITQ_URL") or os.environ.get("RQ_REDIS_URL") or DEFAULT_URL


def connect(url: str | None = None) -> Redis:
    """A client for `redis://`, `rediss://`, `unix://` or `redis+sentinel://HOST,HOST/MASTER[/DB]`."""
    url = pool_url(url).strip()
    # Neither the URL nor the library's error is kept: both may hold the password.
    with suppress(ValueError, TypeError, AttributeError, RedisError):
        parts = urlsplit(url)
        _check_shape(parts)
        redis = (
            _sentinel(parts) if parts.scheme in _SENTINEL_SCHEMES else Redis.from_url(url, **_defaults(parts))
        )
        pool = redis.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # finds an unknown option now, and does not connect
        return redis
    raise InputError(
        "the Redis URL is not valid; write it like redis://USER:PASSWORD@HOST:6379/0, "
        "with special characters percent-encoded"
    )


def _check_shape(parts: SplitResult) -> None:
    """A bare / ? or # in a password would make its start the address, which messages show."""
    if parts.netloc and "@" in parts.path + parts.query + parts.fragment:
        raise ValueError
    if parts.scheme != "unix":
        _, _, hosts = parts.netloc.rpartition("@")
        for host in hosts.split(","):
            (urlsplit("//" + host).hostname or "").encode("idna")
    if parts.scheme in ("redis", "rediss"):
        _database(parts.path)  # redis-py would take a mistyped one for database 0, which is another pool


def _defaults(parts: SplitResult) -> dict[str, Any]:
    """For what the URL leaves open. An older redis-py would wait for ever, and accept any host's name."""
    options: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S}
    if parts.scheme.startswith("rediss"):
        options["ssl_check_hostname"] = parse_qs(parts.query).get("ssl_cert_reqs") != ["none"]
    return options


def _database(text: str) -> int:
    return int(text.strip("/") or 0)


def _sentinel(parts: SplitResult) -> Redis:
    credentials, _, hosts = parts.netloc.rpartition("@")
    master, _, database = parts.path.strip("/").partition("/")
    addresses = [
        (host.hostname or "", host.port or _SENTINEL_PORT)
        for host in (urlsplit("//" + h) for h in hosts.split(","))
    ]
    if not master or not all(host for host, _ in addresses):
        raise ValueError
    options: dict[str, Any] = parse_url(f"redis://{credentials}@/{_database(database)}?{parts.query}")  # type: ignore[no-untyped-call]
    options = _defaults(parts) | options | {"ssl": parts.scheme.startswith("rediss")}
    own = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    tls = {name: value for name, value in options.items() if name.startswith("ssl")}
    sentinel = Sentinel(
        addresses, sentinel_kwargs={**tls, **own, "socket_timeout": 1, "socket_connect_timeout": 1}
    )
    redis: Redis = sentinel.master_for(unquote(master), **options)
    return redis


def describe(redis: Redis) -> str:
    """Where a client points, with no password."""
    pool = redis.connection_pool
    if service := getattr(pool, "service_name", None):
        return f"the Sentinel master {service}"
    options = pool.connection_kwargs
    return str(options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}")
