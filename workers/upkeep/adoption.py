"""Finding the jobs that reached RQ's lists without a word to the scheduler."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import rq
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.chores import Chore
from admitq.events.codec import check_size, encode
from admitq.events.store import inbox
from admitq.events.store.link import Link, Script, Word
from admitq.workers.job import enqueue_command
from admitq.workers.naming import stored_name
from admitq.workers.upkeep.coverage import Coverage

_ENDS, _UNSWEPT, _SWEEP = (Script(__package__, "rq", "listed", name) for name in ("ends", "unswept", "sweep"))
_ANNOUNCE = Script(__package__, "rq", "announce")
CHUNK = 250
_LISTS_AT_ONCE = 50
_FEW = 20

Found = list[list[bytes]]  # each job as the scripts describe it
Strays = dict[str, Found]  # by queue: what the crosscheck found unannounced


class _End(NamedTuple):
    queue: str
    covered: int
    side: str

    def reading(self, skip: int, count: int) -> list[Word]:
        return [RQ_KEY_PREFIX, *self, skip, count]


def awaits_adoption(link: Link, names: list[str]) -> bool:
    """Whether one of these lists has entries that the sweep has yet to pass, as in a long backlog."""
    queues = Coverage(link).queues()
    return bool(unswept_lists(link, {name: queues[name] for name in names if name in queues}))


def unswept_lists(link: Link, queues: Mapping[str, bool]) -> list[str]:
    words: list[Word] = [word for name, covered in queues.items() for word in (name, int(covered))]
    parts = (words[at : at + 2 * CHUNK] for at in range(0, len(words), 2 * CHUNK))
    return [name.decode() for part in parts for name in link.run(_ENDS, (), [RQ_KEY_PREFIX, *part])]


def sweep(link: Link, queues: Mapping[str, bool], strays: Strays) -> Iterator[None]:
    """New ids arrive only at a list's ends, so read inward from both. Yields between steps.

    `strays` come last, since most are new jobs that this round announces in their right order.
    """
    listed, left_over = list(queues.items()), dict(strays)
    strays.clear()
    for at in range(0, len(listed), _LISTS_AT_ONCE):
        yield from _sweep_lists(link, dict(listed[at : at + _LISTS_AT_ONCE]))
    for queue, found in left_over.items():
        for at in range(0, len(found), CHUNK):
            _announce(link, _announcements(queue, found[at : at + CHUNK], at_front=False))
            yield


def _sweep_lists(link: Link, queues: Mapping[str, bool]) -> Iterator[None]:
    """Lists with few new ids share their round trips. The queues keep their order."""
    ends = [_End(name, int(covered), side) for name, covered in queues.items() for side in ("tail", "head")]
    replies = link.batch([_UNSWEPT.command((), end.reading(0, _FEW)) for end in ends], [_UNSWEPT])
    short: list[tuple[_End, list[bytes]]] = []
    for end, (ids, met_swept) in zip(ends, replies, strict=True):
        if not met_swept and len(ids) == _FEW:
            yield from _pass(link, short)
            short = []
            yield from _sweep_end(link, end)
        elif ids and (met_swept or end.side == "tail"):
            short.append((end, list(dict.fromkeys(ids))[::-1]))
    yield from _pass(link, short)


def _sweep_end(link: Link, end: _End) -> Iterator[None]:
    ids: list[bytes] = []
    while True:
        found, met_swept = link.run(_UNSWEPT, (), end.reading(len(ids), CHUNK))
        ids += found
        if met_swept or len(found) < CHUNK:
            break
        yield
    if end.side == "head" and not met_swept:
        return  # all of these came since the tail was read, most likely at the tail
    ids = list(dict.fromkeys(ids))[::-1]
    for at in range(0, len(ids), CHUNK):
        yield from _pass(link, [(end, ids[at : at + CHUNK])])


def _pass(link: Link, stretches: list[tuple[_End, list[bytes]]]) -> Iterator[None]:
    """Each stretch has its innermost id first, which is the order in which they were pushed."""
    if not stretches:
        return
    calls = [_SWEEP.command((), [RQ_KEY_PREFIX, end.queue, end.covered, *ids]) for end, ids in stretches]
    args: list[Word] = []
    for (end, _), found in zip(stretches, link.batch(calls, [_SWEEP]), strict=True):
        args += _announcements(end.queue, found, at_front=end.side == "head")
    _announce(link, args)
    yield


def _announcements(queue: str, found: Found, *, at_front: bool) -> list[Word]:
    args: list[Word] = []
    for raw_id, enqueued_at, ticket, options, timeout, actor, mark, name, description, argv in found:
        job_id = raw_id.decode(errors="replace")
        try:
            timeout_s = float(timeout or rq.Queue.DEFAULT_TIMEOUT)
            command = enqueue_command(
                job_id,
                queue,
                options,
                timeout_s,
                at_front=at_front,
                actor=actor.decode() or None,
                mark=mark,
                program=bool(argv),
                name=stored_name(name, description, argv),
            )
            args += (raw_id, enqueued_at, ticket, command.id, "inbox", check_size(encode(command)))
        except (ValueError, msgspec.DecodeError) as error:
            chore = Chore(
                "fail", job_id, inbox.new_id(), None, f"admitq cannot read the job's settings: {error}"
            )
            args += (raw_id, enqueued_at, ticket, chore.ticket, "chore", encode(chore))
    return args


def _announce(link: Link, args: list[Word]) -> None:
    if args:
        link.run(_ANNOUNCE, (), [RQ_KEY_PREFIX, *args])
