"""When waiting jobs would start: the real core plays a pool forward, with no new arrivals."""

import heapq
from collections.abc import Iterator
from itertools import count

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.runtimes import expected_end
from admitq.events.state import Job, State
from admitq.scheduler.core import Core
from admitq.scheduler.policy.budget import Bounds


def play_forward(state: State, now: int) -> Iterator[list[e.JobAdmitted]]:
    """The admissions of each step, which does a bounded amount of work. It changes `state`.

    Each job succeeds at its expected end. One that is asked to stop takes all its grace.
    """
    core = Core(state, map(str, count()).__next__, bounds=Bounds())
    core.move_to(now)
    ends: list[tuple[int, str, str, e.Exit]] = []

    def plan_end(job: Job) -> None:
        run, at = job.grant, expected_end(job, core.now)
        if run.stop and (run.stop.deadline < at or job.shape.later.resumable):
            heapq.heappush(ends, (min(at, run.stop.deadline), job.id, run.token, "requeued"))
        else:
            heapq.heappush(ends, (at, job.id, run.token, "finished"))

    for job in state.jobs.values():
        if job.run:
            plan_end(job)
    while True:
        while ends and ends[0][0] <= core.now:
            _end(core, *heapq.heappop(ends)[1:])
        if not core.busy:
            core.fire_timers()
        if core.pending:
            core.schedule()
        events = core.take_events()
        for event in events:
            if isinstance(event, e.JobAdmitted | e.EvictionRequested):
                found = state.jobs.get(event.job)
                if found and found.run:
                    plan_end(found)
        yield [event for event in events if isinstance(event, e.JobAdmitted)]
        if not core.pending:
            moments = [at for at in (core.next_wake, ends[0][0] if ends else None) if at is not None]
            if not (moments and state.root.waiting):
                return
            core.move_to(min(moments))


def _end(core: Core, job_id: str, token: str, outcome: e.Exit) -> None:
    job = core.state.jobs.get(job_id)
    if job is None or job.run is None or job.run.token != token:
        return
    if job.holder and outcome == "finished":
        core.handle(c.Withdraw(job=job_id, outcome="finished"))
        return
    for rank in range(len(job.run.places)):
        core.handle(c.Finish(job=job_id, token=token, rank=rank, outcome=outcome))
