"""From a URL to a Redis client."""

import os
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import Redis
from redis.sentinel import Sentinel

from admitq.events.errors import InputError

DEFAULT_URL = "redis://localhost:6379/0"
_SENTINEL_PORT = 26379


def pool_url(url: str | None) -> str:
    return url or os.environ.get("ADMITQ_URL") or os.environ.get("RQ_REDIS_URL") or DEFAULT_URL


def connect(url: str | None = None) -> Redis:
    """A client for `redis://`, `rediss://`, `unix://` or `redis+sentinel://HOST,HOST/MASTER[/DB]`."""
    url = pool_url(url)
    try:
        redis = _sentinel(url) if "+sentinel://" in url else Redis.from_url(url)
        pool = redis.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # finds an unknown option now, and does not connect
    except (ValueError, TypeError):
        # Neither the URL nor the library's message is repeated: both may hold the password.
        raise InputError(
            "the Redis URL is not valid; write it like redis://USER:PASSWORD@HOST:6379/0, "
            "with special characters percent-encoded"
        ) from None
    return redis


def _sentinel(url: str) -> Redis:
    parts = urlsplit(url)
    credentials, _, hosts = parts.netloc.rpartition("@")
    username, _, password = (unquote(part) or None for part in credentials.partition(":"))
    master, _, database = parts.path.strip("/").partition("/")
    addresses = [
        (host.hostname or "", host.port or _SENTINEL_PORT)
        for host in map(urlsplit, ("//" + h for h in hosts.split(",")))
    ]
    if not master or parts.scheme not in ("redis+sentinel", "rediss+sentinel"):
        raise ValueError
    options: dict[str, Any] = dict(parse_qsl(parts.query))
    own = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    if parts.scheme.startswith("rediss"):
        options["ssl"] = True
    sentinel = Sentinel(
        addresses,
        sentinel_kwargs={**options, **own, "socket_timeout": 1, "socket_connect_timeout": 1, "retry": None},
    )
    redis: Redis = sentinel.master_for(
        master, username=username, password=password, db=int(database or 0), **options
    )
    return redis


def describe(redis: Redis) -> str:
    """Where a client points, with no password."""
    pool = redis.connection_pool
    if service := getattr(pool, "service_name", None):
        return f"the Sentinel master {service}"
    options = pool.connection_kwargs
    return str(options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}")
