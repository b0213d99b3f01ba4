"""When running jobs are taken to end: at their time limits, or as expected under `backfill = "expected"`."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator

from admitq.events.runtimes import expected_end
from admitq.events.state import Job, Queue, State

ExitOrder = tuple[float, float]  # a job's place in the order of exits
Order = Callable[[Job], ExitOrder]
_UNREAD_CHANGES = 4096


def by_limit(job: Job) -> ExitOrder:
    run, limit = job.grant, job.shape.time_limit_ms
    began = run.admitted_at if run.started_at is None else run.started_at
    return math.inf if limit is None else began + limit, run.seq


def exit_order(job: Job, now: int) -> ExitOrder:
    return by_limit(job) if job.shape.guess_ms is None else (expected_end(job, now), job.grant.seq)


class Orders(dict[Job, ExitOrder]):
    """The exit orders that forecasts have been built on.

    One that is a guess holds only until its time comes. A pass may be planned for then, so look up no others.
    """

    def __init__(self) -> None:
        self.now = 0
        self.guesses: list[tuple[float, str]] = []  # sorted

    def __missing__(self, job: Job) -> ExitOrder:
        order = self[job] = exit_order(job, self.now)
        if job.shape.guess_ms is not None and order[0] > self.now:  # else it is at its limit
            insort(self.guesses, (order[0], job.id))
        return order

    def forget(self, job: Job) -> None:
        if (order := self.pop(job, None)) is not None and (guesses := self.guesses):
            index = bisect_left(guesses, guess := (order[0], job.id))
            if guesses[index : index + 1] == [guess]:
                del guesses[index]

    def outlived(self) -> list[str]:
        return [job_id for _, job_id in self.guesses[: bisect_left(self.guesses, (self.now + 1,))]]


class Exits:
    """The running jobs in the order of their exits. It costs nothing until a `max` is in an owner's way."""

    def __init__(self, state: State, order: Order) -> None:
        self._state = state
        self.order = order
        self._orders: dict[str, ExitOrder] = {}
        self._sorted: list[tuple[ExitOrder, str]] = []
        self._stale: set[str] | None = None

    def touch(self, job_id: str) -> None:
        if self._stale is not None:
            self._stale.add(job_id)
            if len(self._stale) > _UNREAD_CHANGES:
                self._stale = None

    def below(self, queue: Queue) -> Iterator[Job]:
        jobs = self._state.jobs
        if self._stale is None:
            running = {job for node in self._state.nodes.values() for job in node.jobs.values()}
            self._orders = {job.id: self.order(job) for job in running}
            self._sorted = sorted((order, job_id) for job_id, order in self._orders.items())
        for job_id in self._stale or ():
            if job_id in self._orders:
                del self._sorted[bisect_left(self._sorted, (self._orders.pop(job_id), job_id))]
            if job_id in jobs and jobs[job_id].run:
                self._orders[job_id] = self.order(jobs[job_id])
                insort(self._sorted, (self._orders[job_id], job_id))
        self._stale = set()
        return (jobs[job_id] for _, job_id in self._sorted if queue in jobs[job_id].shape.queue.path)
