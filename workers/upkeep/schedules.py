"""Enqueueing the config's tasks at their due times.

Redis decides whether a time has been handled, in the step that enqueues its job. So what is remembered here
only says when to ask, and may be as stale as a deposed leader's memory is.
"""

import logging
import time
from collections.abc import Iterator

from admitq.events import views
from admitq.events.config import Task
from admitq.events.due_times import next_due_ms
from admitq.events.store import keys, rows
from admitq.events.store.link import Link, Script, pairs
from admitq.workers import tasks

logger = logging.getLogger("admitq.scheduler")

_FORGET = Script(__package__, "forget_task")
_TASKS = keys.view(views.TASKS)
_PER_STEP = 50
_CLOCK_TRUSTED_S = 10.0  # Redis's clock may be set, or this host suspended


class Schedules:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._digest: object = None
        self._rows: dict[str, bytes] = {}
        self._due_ms: dict[str, int] = {}
        self._wake_at = 0.0

    def fire(self, digest: bytes | None) -> Iterator[None]:
        """`digest`: that of the config's tasks, if it has any."""
        if digest != self._digest:
            yield from self._load()
            self._digest, self._wake_at = digest, 0.0
        if not self._due_ms or time.monotonic() < self._wake_at:
            return
        now_ms = self._link.now_ms()
        read_at, due_ms = time.monotonic(), self._due_ms
        due = [name for name, at in due_ms.items() if at <= now_ms]
        for at in range(0, len(due), _PER_STEP):
            self._enqueue(due[at : at + _PER_STEP], now_ms)
            yield
        wait_s = (min(due_ms.values(), default=now_ms) - now_ms) / 1000
        self._wake_at = read_at + min(wait_s, _CLOCK_TRUSTED_S)

    def _load(self) -> Iterator[None]:
        stored, times, run = rows.read_together(
            self._link, [("HGETALL", _TASKS), ("HGETALL", keys.TASK_TIMES), ("HKEYS", keys.TASK_LAST)]
        )
        self._rows, self._due_ms = {name.decode(): row for name, row in pairs(stored).items()}, {}
        handled = pairs(times)
        for name in {name.decode() for name in (*handled, *run)} - self._rows.keys():
            self._link.run(_FORGET, (_TASKS, keys.TASK_TIMES, keys.TASK_LAST, keys.task_jobs(name)), [name])
        for count, name in enumerate(self._rows, 1):
            self._plan(name, handled.get(name.encode()))
            if count % _PER_STEP == 0:
                yield

    def _plan(self, name: str, handled: bytes | None) -> None:
        self._due_ms.pop(name, None)
        try:
            due_ms = next_due_ms(rows.decode_row(self._rows[name], Task), int(handled or 0))
        except (KeyError, ValueError) as error:  # such as a zone that only another scheduler's host knows
            logger.error("task %s will not run on its schedule: %s", name, error)
        else:
            if due_ms is not None:
                self._due_ms[name] = due_ms

    def _enqueue(self, names: list[str], now_ms: int) -> None:
        link = self._link
        calls = [
            tasks.due_command(link, name, self._rows[name], self._due_ms[name], now_ms) for name in names
        ]
        *replies, times = link.batch([*calls, ("HMGET", keys.TASK_TIMES, *names)], [tasks.ENQUEUE])
        for name, handled in zip(names, times, strict=True):
            self._plan(name, handled)
        if tasks.CHANGED in replies:
            self._digest = tasks.CHANGED
