"""A pool of real processes on a Redis of its own, which leaves nothing behind. For the demo and for tests."""

import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from redis import Redis

from admitq.client import Client
from admitq.events.codec import encode
from admitq.events.config_parser import parse_config, parse_node
from admitq.events.errors import AdmitqError, UnavailableError, WaitTimeoutError
from admitq.events.store import keys
from admitq.events.store.connection import connect
from admitq.events.store.link import Link
from admitq.local.children import Leash, admitq_command, kill, spawn
from admitq.local.server import LocalRedis
from admitq.workers.queue import Queue
from admitq.workers.rq_contract import rq_queue_names
from admitq.workers.upkeep.adoption import awaits_adoption

Nodes = Mapping[str, Mapping[str, object]]

_START_S = 60
_POLL_S = 0.02
_LAST_LINES = 6


class Pool:
    """A running pool: its `url`, a redis-py `connection`, and an admitq `client`."""

    def __init__(self, url: str, log: Path) -> None:
        self.url = url
        self.connection = Redis.from_url(url)
        self.client = Client(url)
        self._link = Link(connect(url))
        self._log = log
        self._processes: list[subprocess.Popen[bytes]] = []

    def queue(self, name: str = "default") -> Queue:
        return Queue(name, connection=self.connection)

    def wait(self, timeout: float = 60) -> None:
        """Block until no job is waiting or running. Jobs scheduled for later are not waited for."""
        try:
            wait_until(self, self._is_idle, "the pool to be idle", timeout)
        except WaitTimeoutError as error:
            raise WaitTimeoutError(f"{error}{self._holdup()}") from None

    def logs(self) -> str:
        """What the scheduler, the workers and their jobs have printed."""
        return self._log.read_text(errors="replace")

    def _is_idle(self) -> bool:
        """Stock jobs reach the pool late, and RQ hears late of the ends that the scheduler decides."""
        link, before = self._link, self.client.status()
        if awaits_adoption(link, list(rq_queue_names(link))) or link.call("EXISTS", keys.CHORES):
            return False
        status = self.client.status()
        busy = status.inbox or any(queue.waiting or queue.running for queue in status.queues.values())
        return status.seq == before.seq and not busy

    def _holdup(self) -> str:
        for job in self.client.jobs(limit=1):
            with suppress(AdmitqError):
                found = self.client.why(job.id)
                return f". Job {job.id} is {found.state}: {found.message}"
        return ""


def wait_until(pool: Pool, condition: Callable[[], object], what: str, timeout_s: float = _START_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if any(process.poll() is not None for process in pool._processes):
            ending = " | ".join(pool.logs().splitlines()[-_LAST_LINES:])
            raise UnavailableError(f"a process of the pool has exited; the output ends: {ending}")
        if time.monotonic() > deadline:
            raise WaitTimeoutError(f"waited {timeout_s:g} s for {what}")
        time.sleep(_POLL_S)


def _environment(url: str) -> dict[str, str]:
    """Without the settings of the real pool, such as its archive, and with GPUs that are only numbers."""
    own = ("ADMITQ_", "CUDA_VISIBLE_DEVICES")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    return kept | {"ADMITQ_URL": url}


def _node_arguments(name: str, node: Mapping[str, object]) -> list[str]:
    """`node` is its resources alone, or a table like those under a config's [nodes]."""
    table = node if isinstance(node.get("resources"), Mapping) else {"resources": node}
    spec = parse_node(table, name)
    offer = cast(Mapping[str, object], table["resources"])
    return [
        f"--name={name}",
        f"--resources={','.join(f'{resource}={quantity}' for resource, quantity in offer.items())}",
        f"--flavor={spec.flavor or ''}",
        *(f"--label={key}={value}" for key, value in spec.labels.items()),
        *("--", *spec.queues),
    ]


@contextmanager
def private_pool(
    config: object,
    nodes: Nodes,
    *,
    cwd: Path | None = None,
    worker_flags: Sequence[str] = (),
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[Pool]:
    """With no `cwd`, the workers run in an empty folder. `meanwhile` is polled while the pool starts."""
    parse_config(config)
    workers = [["worker", *worker_flags, *_node_arguments(name, node)] for name, node in nodes.items()]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="admitq-")))
        leash = stack.enter_context(Leash())
        server = stack.enter_context(LocalRedis(folder / "redis", password=secrets.token_hex(16)))
        leash.add(server.process)
        output = stack.enter_context((folder / "pool.log").open("ab"))
        pool = Pool(server.url, folder / "pool.log")
        stack.callback(pool.connection.close)
        stack.callback(pool._link.close)
        stack.callback(kill, pool._processes)  # nothing here is worth draining for
        stack.callback(pool.client.close)
        (folder / "pool.json").write_bytes(encode(config))
        for arguments in (["scheduler", "--config", str(folder / "pool.json")], *workers):
            process = spawn(
                admitq_command(*arguments), output=output, env=_environment(server.url), cwd=cwd or folder
            )
            pool._processes.append(process)
            leash.add(process)

        def ready() -> bool:
            meanwhile()
            status = pool.client.status()
            return bool(status.scheduler and status.seq) and nodes.keys() <= status.nodes.keys()

        wait_until(pool, ready, "the pool to start")
        yield pool
