"""A script's call on an idle connection of the user's own pool, without redis-py's layers above it.

They cost more than the round trip. Any client but the usual one gets the ordinary call, as does one that a
library watches, and a call that fails. So the script must do no harm if it runs twice.
"""

import os
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import hiredis
import redis
from redis.commands.core import Script

from admitq.workers.rq_contract import Originals

_CONNECTIONS = {redis.Connection, redis.SSLConnection, redis.UnixDomainSocketConnection}
_SKIPPED = frozenset({"evalsha", "execute_command", "parse_response"})
_of_client = attrgetter(*_SKIPPED)
_are_original = Originals("redis.").are
_pack: Callable[[Any], bytes] = hiredis.pack_command

try:
    from redis.observability import get_observability_instance

    _metrics: Callable[[], object] = get_observability_instance().get_provider_manager
except ImportError:  # an older redis-py has no metrics of its own

    def _metrics() -> None:
        return None


def run_script(client: redis.Redis, script: Script, key_count: int, words: Sequence[Any]) -> Any:
    """`words`: its keys and then its arguments, as text, bytes or integers."""
    idle = _idle_connections(client)
    try:
        connection = idle.pop()
    except IndexError:
        return script(words[:key_count], words[key_count:], client)
    try:
        # One that has something to read is closed or out of step, which the pool knows how to mend.
        if _is_plain(connection) and not connection.can_read():
            connection.send_packed_command([_pack((b"EVALSHA", script.sha, key_count, *words))])
            return connection.read_response()
    except redis.TimeoutError:
        if not connection.retry._retries:  # the caller does not mean to wait twice
            raise
    except (redis.RedisError, TypeError):  # hiredis packs fewer types
        pass
    finally:
        idle.append(connection)
    return script(words[:key_count], words[key_count:], client)


def _idle_connections(client: redis.Redis) -> list[Any]:
    """The pool's own list, or an empty one. Asking the pool takes a third of an enqueue."""
    if type(client) is not redis.Redis or client.connection is not None:
        return []
    pool: Any = client.connection_pool
    plain = (
        type(pool) is redis.ConnectionPool
        and pool.pid == os.getpid()
        and _are_original((*_of_client(redis.Redis), redis.Connection.send_command))
        and vars(client).keys().isdisjoint(_SKIPPED)
        and _metrics() is None
    )
    return pool._available_connections if plain else []


def _is_plain(connection: Any) -> bool:
    return (
        type(connection) in _CONNECTIONS
        and connection._sock is not None
        and connection.credential_provider is None  # the pool renews tokens
        and connection.encoder.encoding == "utf-8"
        and connection.encoder.encoding_errors == "strict"
    )
