"""What a config would do to the pool right now. The real core decides, on a copy of the state."""

from msgspec import Struct

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.errors import RejectedError
from admitq.events.state import State
from admitq.events.store.inbox import new_id
from admitq.scheduler.core import Core

_MOST_ROUNDS = 100


class Admission(Struct, kw_only=True):
    job: str
    queue: str
    nodes: list[str]
    after_evictions: bool  # it starts only once the evicted jobs have stopped
    flavor: str | None
    members: int  # those that it wants. `nodes` has one for each that it would get


class Eviction(Struct, kw_only=True):
    job: str
    queue: str
    reason: str
    by: str | None


class Preview(Struct, kw_only=True):
    seq: int
    admitted: list[Admission]
    evicted: list[Eviction]


def preview(state: State, now: int, config: object) -> Preview:
    """Changes `state`."""
    found = Preview(seq=state.seq, admitted=[], evicted=[])
    core = Core(state, new_id)
    core.move_to(now)
    core.fire_timers()
    if (refusal := core.handle(c.Apply(id=new_id(), config=config))) is not None:
        raise RejectedError(refusal.message)
    for round_number in range(_MOST_ROUNDS):
        core.schedule()
        events = core.take_events()
        found.admitted += [
            Admission(
                job=event.job,
                queue=event.queue,
                nodes=[place.node for place in event.places],
                after_evictions=round_number > 0,
                flavor=event.flavor or None,
                members=state.jobs[event.job].shape.most,
            )
            for event in events
            if isinstance(event, e.JobAdmitted)
        ]
        if not (stops := [event for event in events if isinstance(event, e.EvictionRequested)]):
            break
        for stop in stops:
            found.evicted.append(Eviction(job=stop.job, queue=stop.queue, reason=stop.reason, by=stop.by))
            if (job := state.jobs.get(stop.job)) and (run := job.run):
                for rank in range(job.shape.members):
                    core.handle(c.Finish(job=job.id, token=run.token, rank=rank, outcome="requeued"))
    return found
