"""All that the command line can do, from Python."""

from typing import TYPE_CHECKING

from admitq.events.lazy import on_first_use

__all__ = ["AsyncClient", "Client", "Executor", "JobFailedError"]

if TYPE_CHECKING:
    from admitq.client.async_client import AsyncClient
    from admitq.client.client import Client
    from admitq.client.executor import Executor
    from admitq.client.outcomes import JobFailedError
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "AsyncClient": "admitq.client.async_client",
            "Client": "admitq.client.client",
            "Executor": "admitq.client.executor",
            "JobFailedError": "admitq.client.outcomes",
        },
    )
