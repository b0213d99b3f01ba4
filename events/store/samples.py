"""Use over time. The leading scheduler notes it down, so that a chart never has to replay the log.

Samples are no part of the state: losing them loses only the charts.
"""

import threading
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from admitq.events import views
from admitq.events.codec import encode
from admitq.events.errors import AdmitqError
from admitq.events.store import keys, rows
from admitq.events.store.commit import read_head
from admitq.events.store.inbox import position
from admitq.events.store.link import Link
from admitq.events.units import Quantities

OTHERS = ""  # stands for the queues beyond the busiest; no queue has this name
_QUEUES = 16
_ROWS_PER_S = 1000  # read for samples, on average


class Series(NamedTuple):
    key: str
    step_ms: int
    span_ms: int


SERIES = (Series(keys.samples("hour"), 2000, 3_600_000), Series(keys.samples("day"), 60_000, 86_400_000))


class Load(Struct, array_like=True, gc=False):
    waiting: int
    used: Quantities


Sample = dict[str, Load]  # by leaf; idle ones are left out


def sample_of(queues: dict[str, views.QueueRow]) -> Sample:
    leaves = {name: Load(row.waiting, row.used) for name, row in queues.items() if row.leaf}
    busy = [name for name, load in leaves.items() if load.waiting or load.used]
    busy.sort(key=lambda name: (not leaves[name].used, -leaves[name].waiting, name))
    sample = {name: leaves[name] for name in busy[:_QUEUES]}
    for name in busy[_QUEUES:]:
        rest = sample.setdefault(OTHERS, Load(0, {}))
        rest.waiting += leaves[name].waiting
        for resource, quantity in leaves[name].used.items():
            rest.used[resource] = rest.used.get(resource, 0) + quantity
    return sample


def _take(link: Link) -> tuple[bytes, int]:
    queues = rows.read_queues(link)
    return encode(sample_of(queues)), len(queues)


def record(link: Link, leading: threading.Event, stop: threading.Event) -> None:
    """Until `stop`. A sample holds until the next, so nothing is written while the log stands still."""
    noted = dict.fromkeys(SERIES, (-1, 0))  # the seq and time of each one's last sample
    read_rows = 0
    while not stop.wait(max(SERIES[0].step_ms / 1000, read_rows / _ROWS_PER_S)):
        read_rows = 0
        if not leading.is_set():
            continue
        with suppress(AdmitqError):  # the projector reports a Redis that is away or full
            seq, now = read_head(link).seq, link.now_ms()
            due = [one for one, (last, at) in noted.items() if last != seq and now - at >= one.step_ms]
            if due:
                sample, read_rows = _take(link)
            for one in due:
                link.call("XADD", one.key, "MAXLEN", one.span_ms // one.step_ms + 1, "*", "sample", sample)
                noted[one] = seq, now


def read(link: Link, now: int, span_ms: int) -> list[tuple[int, Sample]]:
    """With their times, oldest first. The first may be older than the span, since it held at its start."""
    key = next(one.key for one in SERIES if one.span_ms >= span_ms)
    since = now - span_ms
    before, within = link.batch([("XREVRANGE", key, since - 1, "-", "COUNT", 1), ("XRANGE", key, since, "+")])
    return [
        (position(entry_id.decode())[0], rows.decode_row(fields[1], Sample))
        for entry_id, fields in before + within
    ]
