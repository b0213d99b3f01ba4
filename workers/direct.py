"""One command on an idle socket of the user's own pool, without redis-py's layers above it.

They cost more than the round trip. Only the usual client is served, while no library watches it, and only
success is understood. Otherwise the caller makes the ordinary call, so the command must be safe to repeat.
"""

import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import hiredis
import redis

from admitq.workers.rq_contract import Originals

_CONNECTIONS = {redis.Connection, redis.SSLConnection, redis.UnixDomainSocketConnection}
_SKIPPED = frozenset({"evalsha", "execute_command", "parse_response"})
_of_client = attrgetter(*_SKIPPED)
_of_connection = attrgetter("read_response", "send_command", "send_packed_command")
_are_original = Originals("redis.").are
_pack: Callable[[Any], bytes] = hiredis.pack_command

try:
    from redis.observability import get_observability_instance

    _metrics: Callable[[], object] = get_observability_instance().get_provider_manager
except ImportError:  # an older redis-py has no metrics of its own

    def _metrics() -> None:
        return None


def is_answered(client: redis.Redis, command: tuple[Any, ...], expected: bytes) -> bool:
    """Whether the command was sent, and Redis has answered with this string.

    It must be one that no other command could get, since an earlier reply may be left on the connection.
    """
    idle = _idle_connections(client)
    try:
        connection = idle.pop()
    except IndexError:
        return False
    in_step = True
    try:
        if not _is_plain(connection):
            return False
        packed, in_step = _pack(command), False
        connection._sock.sendall(packed)
        in_step = connection._sock.recv(256) == b"$%d\r\n%s\r\n" % (len(expected), expected)
        return bool(in_step)
    except TimeoutError:
        if not connection.retry._retries:  # the caller does not mean to wait twice
            raise redis.TimeoutError(f"Timeout reading from {connection._host_error()}") from None
        return False
    except (OSError, TypeError):  # hiredis packs fewer types than redis-py
        return False
    finally:
        if not in_step:
            connection.disconnect()
        idle.append(connection)


def _idle_connections(client: redis.Redis) -> list[Any]:
    """The pool's own list, or an empty one. Asking the pool takes a third of an enqueue."""
    if type(client) is not redis.Redis or client.connection is not None:
        return []
    pool: Any = client.connection_pool
    plain = (
        type(pool) is redis.ConnectionPool
        and pool.pid == os.getpid()
        and _are_original((*_of_client(redis.Redis), *_of_connection(redis.Connection)))
        and vars(client).keys().isdisjoint(_SKIPPED)
        and _metrics() is None
    )
    return pool._available_connections if plain else []


def _is_plain(connection: Any) -> bool:
    return (
        type(connection) in _CONNECTIONS
        and connection._sock is not None
        and not connection.health_check_interval
        and connection.credential_provider is None  # the pool renews tokens
        and connection.encoder.encoding == "utf-8"
        and connection.encoder.encoding_errors == "strict"
    )
