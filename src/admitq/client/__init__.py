"""All that the command line can do, from Python."""

from admitq.client.async_client import AsyncClient
from admitq.client.client import Client
from admitq.client.executor import Executor
from admitq.client.outcomes import JobFailedError

__all__ = ["AsyncClient", "Client", "Executor", "JobFailedError"]
