"""Why a job has left the pool, from its story in the log."""

from admitq.client.moments import format_time
from admitq.client.trail import Filter, select
from admitq.events import schema as e
from admitq.events.answers import Explanation
from admitq.events.effects import Effect, names_having
from admitq.events.state import Stop
from admitq.events.store.history import History
from admitq.events.units import format_duration
from admitq.scheduler.policy.explain import describe_stop

_TELLING = names_having(Effect.EXPLAINS_END)
_EVENTS = 50
_CAUSES = {
    "max_losses": "its node was lost more often than `max_losses` allows",
    "holder_lost": "the client that asked for it stopped answering",
    "withdrawn": "the client that asked for it gave up",
    "missing": "its record in RQ was deleted or had expired",
    "replaced": "its id was enqueued again",
}


def explain_ending(history: History, job_id: str) -> Explanation | None:
    """None unless the log's last word on the job is an end."""
    story = [event for event, _ in select(history, Filter(job_id, types=_TELLING), last=_EVENTS)]
    if not story or (ending := _ending(last := story[-1])) is None:
        return None
    assert isinstance(last, e.JobEvent)
    state, reason, message = ending
    found = Explanation(job=job_id, queue=last.queue, state=state, reason=reason, message=message)
    found.used = getattr(last, "used", None) or None
    if state != "rejected" and (stop := _last_eviction(story)) is not None:
        found.evicted_by, found.eviction_reason = stop.by or stop.actor, stop.reason
        found.message += f" It was evicted at {_when(stop.at)}: {describe_stop(stop)}."
    return found


def _when(at: int) -> str:
    return f"{format_time(at)[:-4]} UTC"


def _ending(event: e.Event) -> tuple[str, str, str] | None:
    when = _when(event.at)
    match event:
        case e.JobRejected():
            return "rejected", event.reason, f"The pool refused it at {when}: {event.message}."
        case e.JobExpired():
            waited = format_duration(event.waited_ms)
            return "expired", "max_wait", f"It gave up at {when}, after its `max_wait` of {waited}."
        case e.JobCancelled():
            cause = _CAUSES.get(event.reason, f"{event.actor or 'someone'} cancelled it")
            return "cancelled", event.reason, f"It left the pool at {when}: {cause}."
        case e.JobReleased():
            cause = f": {_CAUSES.get(event.reason, event.reason)}" if event.reason else ""
            message = f"It {event.outcome} on {event.node} at {when}{cause}."
            return event.outcome, event.reason or event.outcome, message
    return None


def _last_eviction(story: list[e.Event]) -> Stop | None:
    """Since it was last enqueued."""
    stop, actor = None, None
    for event in story:
        if isinstance(event, e.JobEnqueued):
            stop = actor = None
        elif isinstance(event, e.EvictionRequested):
            actor = event.actor
        elif isinstance(event, e.JobEvicted):
            stop, actor = Stop(event.reason, event.by, actor, event.at, event.at), None
    return stop
