"""A working pool for your own tests: `with running_pool() as pool`, or the pytest fixture `admitq_pool`."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from admitq.events.documents import checked_document
from admitq.local.pool import Nodes, Pool, private_pool

__all__ = ["Pool", "admitq_pool", "running_pool"]


def running_pool(
    config: Mapping[str, object] | str | os.PathLike[str] | None = None, *, nodes: Nodes | None = None
) -> AbstractContextManager[Pool]:
    """A private Redis, a scheduler and workers, for the length of a `with` block.

    `config` is a file's path, or its content as a dict. `nodes` gives each worker's name and resources, by
    default `{"node": {"cpu": 4}}`. A worker with a flavor or labels is a table as under a config's [nodes]:
    `{"big": {"resources": {"gpu": 8}, "flavor": "h100"}}`. The workers can import whatever this process can.
    """
    document = (
        checked_document(Path(config))
        if isinstance(config, str | os.PathLike)
        else dict(config or {"pool": {}})
    )
    return private_pool(
        document,
        {"node": {"cpu": 4}} if nodes is None else nodes,
        cwd=Path.cwd(),
        worker_flags=[f"--path={folder}" for folder in sys.path if os.path.isdir(folder)],
    )


with suppress(ImportError):
    import pytest

    @pytest.fixture
    def admitq_pool(monkeypatch: pytest.MonkeyPatch) -> Iterator[Pool]:
        """A new pool with one node of four CPUs. `ADMITQ_URL` points to it."""
        with running_pool() as pool:
            monkeypatch.setenv("ADMITQ_URL", pool.url)
            yield pool
            print(pool.logs(), end="")  # pytest shows it if the test has failed
