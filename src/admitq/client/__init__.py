"""All that the command line can do, from Python."""

from admitq.client.admission import AsyncClient
from admitq.client.client import Client

__all__ = ["AsyncClient", "Client"]
