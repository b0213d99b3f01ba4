"""Finding the jobs that reached RQ's lists without a word to the scheduler."""

from collections.abc import Iterator, Mapping
from itertools import chain

import msgspec
import rq
from rq.defaults import RQ_KEY_PREFIX

from admitq.events import views
from admitq.events.chores import Chore
from admitq.events.codec import check_size, encode
from admitq.events.config import Config
from admitq.events.names import covers
from admitq.events.store import inbox, keys, rows
from admitq.events.store.link import Link, Script, Word
from admitq.workers.job import enqueue_command
from admitq.workers.presence import rq_queue_names

_ENDS, _UNSWEPT, _SWEEP = (
    Script("admitq.workers", "rq", "listed", name) for name in ("ends", "unswept", "sweep")
)
_ANNOUNCE = Script("admitq.workers", "rq", "announce")
CHUNK = 250

Found = list[list[bytes]]  # each job as the scripts describe it
Strays = dict[str, Found]  # by queue: what the audit found unannounced


def is_adopted(queue: str, config: Config, served: list[str]) -> bool:
    patterns = [*config.queues, *served] if config.adopt is None else config.adopt
    return queue in patterns or any(covers(pattern, queue) for pattern in patterns)


def served_queues(link: Link) -> list[str]:
    nodes = rows.read_table(link, views.NODES, views.NodeRow).values()
    longest_first = sorted((node.queues for node in nodes if node.agent), key=len, reverse=True)
    return list(dict.fromkeys(chain.from_iterable(longest_first)))


class Coverage:
    """The RQ queues to look after, each with whether stock jobs in it are adopted too."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._basis: object = None
        self._adopted: dict[str, bool] = {}

    def queues(self) -> dict[str, bool]:
        link = self._link
        stored, served = link.call("HGET", keys.view(views.POOL), "config"), served_queues(link)
        if self._basis != (stored, set(served)):
            self._basis, self._adopted = (stored, set(served)), {}
            self._config = rows.decode_row(stored, Config) if stored else Config()
        known, pending = link.batch([("HKEYS", keys.view(views.QUEUES)), ("SMEMBERS", keys.RQ_QUEUES)])
        ours = {name.decode(errors="replace") for name in (*known, *pending)}
        # In the workers' order, or one that drains `urgent` before `bulk` would start on bulk's backlog.
        place = {name: at for at, name in enumerate(served)}
        names = sorted(rq_queue_names(link), key=lambda name: place.get(name, len(place)))
        for name in names:
            if name not in self._adopted:
                self._adopted[name] = is_adopted(name, self._config, served)
        return {name: self._adopted[name] for name in names if self._adopted[name] or name in ours}


def awaits_adoption(link: Link, names: list[str]) -> bool:
    """Whether one of these lists has entries that the sweep has yet to pass, as in a long backlog."""
    queues = Coverage(link).queues()
    args = [word for name in names if name in queues for word in (name, int(queues[name]))]
    return bool(link.run(_ENDS, (), [RQ_KEY_PREFIX, *args]))


def sweep(link: Link, queues: Mapping[str, bool], strays: Strays) -> Iterator[None]:
    """New ids arrive only at a list's ends, so read inward from both. Yields between steps.

    `strays` come last, since most are new jobs that this round announces in their right order.
    """
    listed, left_over = list(queues.items()), dict(strays)
    strays.clear()
    for at in range(0, len(listed), CHUNK):
        args = [word for name, covered in listed[at : at + CHUNK] for word in (name, int(covered))]
        for name in link.run(_ENDS, (), [RQ_KEY_PREFIX, *args]):
            queue = name.decode()
            for end in ("tail", "head"):
                yield from _sweep_end(link, queue, queues[queue], end)
    for queue, found in left_over.items():
        for at in range(0, len(found), CHUNK):
            announce(link, queue, found[at : at + CHUNK])
            yield


def _sweep_end(link: Link, queue: str, covered: bool, end: str) -> Iterator[None]:
    header = (RQ_KEY_PREFIX, queue, int(covered))
    ids: list[bytes] = []
    while True:
        found, met_swept = link.run(_UNSWEPT, (), [*header, end, len(ids), CHUNK])
        ids += found
        if met_swept or len(found) < CHUNK:
            break
        yield
    if end == "head" and not met_swept:
        return  # all of these came since the tail was read, most likely at the tail
    # Innermost first, which is the order in which they were pushed.
    ids = list(dict.fromkeys(ids))[::-1]
    for at in range(0, len(ids), CHUNK):
        found = link.run(_SWEEP, (), [*header, *ids[at : at + CHUNK]])
        announce(link, queue, found, at_front=end == "head")
        yield


def announce(link: Link, queue: str, found: Found, *, at_front: bool = False) -> None:
    args: list[Word] = []
    for raw_id, enqueued_at, ticket, options, timeout, actor in found:
        job_id = raw_id.decode(errors="replace")
        try:
            timeout_s = float(timeout or rq.Queue.DEFAULT_TIMEOUT)
            command = enqueue_command(
                job_id, queue, options, timeout_s, at_front=at_front, actor=actor.decode() or None
            )
            args += (raw_id, enqueued_at, ticket, command.id, "inbox", check_size(encode(command)))
        except (ValueError, msgspec.DecodeError) as error:
            chore = Chore(
                "fail", job_id, inbox.new_id(), None, f"admitq cannot read the job's settings: {error}"
            )
            args += (raw_id, enqueued_at, ticket, chore.ticket, "chore", encode(chore))
    if args:
        link.run(_ANNOUNCE, (), [RQ_KEY_PREFIX, *args])
