"""Django in a worker: setting it up, and keeping each process's database connections its own and fresh."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

import django
from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import close_old_connections, connections, reset_queries

from admitq.workers.hooks import around_job

_inherited: list[object] = []  # closing or collecting a parent's connection would end the parent's session


def set_up() -> None:
    """In the agent, before it forks."""
    around_job(fresh_connections)  # first, so that an app's own hooks may query
    django.setup()
    agent = os.getpid()

    def close_the_agents() -> None:
        if os.getpid() == agent:  # a job that forks may be in a transaction
            for connection in connections.all(initialized_only=True):
                connection.close()
                if connection.alias in getattr(connection, "_connection_pools", ()):
                    connection.close_pool()  # type: ignore[attr-defined]

    os.register_at_fork(before=close_the_agents, after_in_child=_leave_the_parents)


def _leave_the_parents() -> None:
    for connection in connections.all(initialized_only=True):
        pools = getattr(connection, "_connection_pools", {})
        _inherited.extend(pools.values())
        pools.clear()
        if connection.connection is not None:
            _inherited.append(connection)
            del connections[connection.alias]


@contextmanager
def fresh_connections(job: object) -> Iterator[None]:
    """As around a request.

    An async job's queries run in a thread. As under ASGI, each job has its own, since closing a shared
    connection would cut a neighbour's cursor. It is started by the first query.
    """
    _close_stale()
    owner = ThreadSensitiveContext()
    token = SyncToAsync.thread_sensitive_context.set(owner)
    try:
        yield
    finally:
        if (thread := SyncToAsync.context_to_thread_executor.pop(owner, None)) is not None:
            thread.submit(connections.close_all)
            thread.shutdown(wait=False)
        SyncToAsync.thread_sensitive_context.reset(token)
        _close_stale()


def _close_stale() -> None:
    if asyncio._get_running_loop() is None:  # Django opens none in a running loop
        reset_queries()
        close_old_connections()
