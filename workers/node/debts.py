"""The failure callbacks of jobs that the scheduler has failed, as a node's agent finds and takes them.

The upkeep records each as a debt, in the script that fails its job. A node calls one at a time, beside its
jobs: a job often expires because every node is full. A debt stays with a node for as long as that lives.
"""

import logging
import math
import time
from typing import NamedTuple

from rq.defaults import RQ_KEY_PREFIX

from admitq.events import views
from admitq.events.names import printable
from admitq.events.store import keys, rows
from admitq.events.store.link import Link, Script, Word, to_ms
from admitq.workers.node.member import cause_of_death
from admitq.workers.node.pool_connection import NodeOptions
from admitq.workers.node.processes import Processes
from admitq.workers.node.rq_registration import serves
from admitq.workers.process.protocol import Board, Report, Task

logger = logging.getLogger("admitq.worker")

_TAKE = Script(__package__, "take_debt")
_CALLED = Script(__package__, "rq", "called")
_PAGE = 100
_LOOK_S = 1.0
_PREFERENCE_S = 10  # for this long, a debt is left to the nodes that serve its job's queue
_REIMPORT_S = 60.0
_MOST_LOSSES = 3
_NO_GRANT = views.GrantRow("", "", "", 0, 0, 1, 0, 0, 0, (), False, None, None, 0, "continue", None)


class Debt(NamedTuple):
    name: bytes
    callback: str
    queue: str

    @classmethod
    def parse(cls, name: bytes) -> "Debt":
        callback, _, queue = name.decode(errors="replace").partition("\n")[2].partition("\n")
        return cls(name, callback, queue)


class Debts:
    def __init__(self, link: Link, options: NodeOptions, processes: Processes) -> None:
        self._link = link
        self._options = options
        self._processes = processes
        self._task: Task | None = None
        self._called: bool | None = None  # how the task has ended, until Redis knows
        self._passed = 0  # how many debts this scan of them has left to others
        self._look_at = 0.0
        self._unimportable: dict[str, float] = {}  # until when

    @property
    def idle(self) -> bool:
        return self._task is None

    def work(self, agent: str, *, accepting: bool) -> float:
        """Returns when to be called again."""
        if (task := self._task) is not None:
            if self._called is None:
                return math.inf
            args = (RQ_KEY_PREFIX, task.agent, task.field, int(self._called))
            self._link.run(_CALLED, [keys.CALLBACKS, keys.callback(task.field)], args)
            self._task = self._called = None
        if not accepting:
            return math.inf
        if time.monotonic() >= self._look_at:
            self._look(agent)
        return self._look_at if self._task is None else math.inf

    def none_left(self, agent: str) -> bool:
        """Whether, as of now, there is none for this node to take."""
        self._passed = 0
        while self.idle and self._look(agent):
            pass
        return self.idle

    def on_report(self, task: Task, report: Report) -> None:
        if report.outcome == "failed":
            self._cannot_import(task, report.text)
        elif report.outcome == "requeued":
            self._look_at = time.monotonic() + _LOOK_S
        self._called = report.outcome == "finished"

    def on_death(self, task: Task, board: Board) -> None:
        self._called = board.spared
        if self._called:
            callback = printable(Debt.parse(task.field).callback)
            logger.warning("the failure callback %s did not return: %s", callback, cause_of_death(board))
        else:
            self._cannot_import(task, cause_of_death(board))

    def _cannot_import(self, task: Task, why: str) -> None:
        callback = Debt.parse(task.field).callback
        if callback not in self._unimportable:
            message = "cannot import the failure callback %s, which is left for a node that can: %s"
            logger.warning(message, printable(callback), printable(why))
        self._unimportable[callback] = time.monotonic() + _REIMPORT_S

    def _look(self, agent: str) -> bool:
        """Read one page, and start a callback if it can. Returns whether the scan goes on."""
        page = self._link.call("ZRANGE", keys.CALLBACKS, self._passed, self._passed + _PAGE - 1, "WITHSCORES")
        if page and (wanted := self._wanted(page)):
            copies: list[Word] = [keys.CALLBACKS, keys.BEATS, keys.NOTHING, *map(keys.callback, wanted)]
            if taken := self._link.run(_TAKE, copies, [agent, _MOST_LOSSES, *wanted]):
                self._task = Task("callback", agent, taken, _NO_GRANT, [])
                self._processes.take(None).give(self._task)
                return True
        if len(page) == 2 * _PAGE:
            self._passed += _PAGE
            return True
        # Debts that nobody can pay may pile up, and are then read less often.
        self._look_at, self._passed = time.monotonic() + _LOOK_S * (1 + self._passed / 1000), 0
        return False

    def _wanted(self, page: list[bytes]) -> list[bytes]:
        now = time.monotonic()
        debts = [
            (debt, float(at_s))
            for debt, at_s in zip(map(Debt.parse, page[::2]), page[1::2], strict=True)
            if self._unimportable.get(debt.callback, 0) <= now
        ]
        if not debts:
            return []
        clock, table = self._link.batch([("TIME",), ("HGETALL", keys.view(views.NODES))])
        nodes = rows.decode_table(table, views.NodeRow)
        if (own := nodes.get(self._options.name)) is not None and own.draining:
            return []
        served = [node.queues for node in nodes.values() if node.agent and not node.draining]
        return [
            debt.name
            for debt, at_s in debts
            if serves(self._options.spec.queues, debt.queue)
            or to_ms(clock) / 1000 - at_s > _PREFERENCE_S
            or not any(serves(patterns, debt.queue) for patterns in served)
        ]
