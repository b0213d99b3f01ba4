"""Events as the rows of a table."""

from typing import NamedTuple

from admitq.client.moments import format_time
from admitq.events import schema as e
from admitq.events.closures import describe
from admitq.events.units import format_duration, format_quantities, format_size
from admitq.events.use import format_used

TONES = {
    "running": "busy",
    "waiting": "warn",
    "finished": "good",
    "failed": "bad",
    "job_retried": "busy",
    "job_admitted": "busy",
    "job_started": "busy",
    "job_rejected": "bad",
    "job_expired": "bad",
    "command_rejected": "bad",
    "node_lost": "bad",
    "eviction_requested": "warn",
    "job_evicted": "warn",
    "reservation_made": "reserved",
    "reservation_moved": "reserved",
}
_NAMES = 6


class Entry(NamedTuple):
    seq: int
    at: int
    type: str
    tone: str
    job: str | None
    queue: str | None
    actor: str | None
    details: str


def _some(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_NAMES]) + (f" and {len(distinct) - _NAMES} more" if distinct[_NAMES:] else "")


def _tags(tags: dict[str, str]) -> str:
    return _some([f"{key}={value}" for key, value in tags.items()])


def _place(place: e.Place) -> str:
    return place.node + (f" (GPU {', '.join(map(str, place.devices))})" if place.devices else "")


def _details(event: e.Event) -> list[object]:
    """Phrases, of which the false ones are left out."""
    match event:
        case e.Submission():
            size = format_size(event.members, event.min_members or None)
            gang = f"{size} members, each " if event.members > 1 else ""
            return [
                event.name,
                _tags(event.tags),
                gang + format_quantities(event.resources),
                event.within and f"in one {event.within}",
                event.flavors and f"flavor {' or '.join(event.flavors)}",
                event.priority and f"priority {event.priority}",
                event.session and f"session {event.session}",
                event.capture_output and "output kept",
                event.resumable and "resumable",
                event.torchrun and "torchrun",
                event.limits and f"limits {format_quantities(event.limits)}",
            ]
        case e.JobScheduled():
            return [event.name, _tags(event.tags), f"due at {format_time(event.due_at)[:-4]} UTC"]
        case e.JobDeferred():
            return [event.name, _tags(event.tags), event.awaits and f"awaits {_some(event.awaits)}"]
        case e.JobUpdated():
            return [
                event.priority is not None and f"priority {event.priority}",
                event.to_queue and f"to queue {event.to_queue}",
                event.paused is not None and ("paused" if event.paused else "resumed"),
                event.time_limit_ms and f"time limit {format_duration(event.time_limit_ms)}",
            ]
        case e.JobAdmitted():
            places = _some([_place(place) for place in event.places])
            return [
                f"on {places}",
                event.flavor and f"flavor {event.flavor}",
                len(event.places) > 1 and f"{len(event.places)} members",
                event.attempt > 1 and f"attempt {event.attempt}",
            ]
        case e.JobStarted():
            return [f"on {event.node}"]
        case e.MemberExited():
            return [f"rank {event.rank} {event.outcome} on {event.node}", event.cause]
        case e.JobReleased():
            held = event.hold_until and f"room held for {format_duration(event.hold_until - event.at)}"
            used = event.used and f"used {format_used(event.used)}"
            return [f"{event.outcome} on {event.node}", event.cause, event.reason, held, used]
        case e.EvictionRequested() | e.JobEvicted():
            return [event.reason, f"on {event.node}", event.by and f"for job {event.by}"]
        case e.JobExpired():
            return [f"after waiting {format_duration(event.waited_ms)}"]
        case e.ReservationMade():
            victims = event.victims and f"evicting {_some(event.victims)}"
            return [f"{event.kind} on {_some(event.nodes)}", victims]
        case e.ReservationMoved():
            return [f"to {_some(event.nodes)}"]
        case e.HoldExpired():
            return [f"session {event.session}"]
        case e.LimitCharged():
            return [f"{event.key} {event.cost:+}"]
        case e.LimitEased():
            return [event.key]
        case e.NodeJoined():
            return [event.node, format_quantities(event.resources), event.flavor and f"flavor {event.flavor}"]
        case e.NodeDraining():
            causes = [cause for cause in describe(event.closures or [], event.at) if cause != "draining"]
            takes = "no more jobs" if event.draining else "jobs" if causes else "jobs again"
            return [f"{event.node} takes {takes}", "; ".join(causes) or event.reason]
        case e.NodeHealth():
            return [f"{event.node} {'passes' if event.healthy else 'fails'} its health check", event.line]
        case e.TaskSkipped():
            return [f"task {event.task} is due, and this job of it still lives"]
        case e.ConfigApplied():
            return [f"queues: {len(event.config.queues)}", event.at_startup and "at a scheduler's start"]
    return [getattr(event, field, None) for field in ("node", "reason", "message")]


def entry(event: e.Event) -> Entry:
    kind = e.type_name(event)
    return Entry(
        event.seq,
        event.at,
        kind,
        TONES.get(event.outcome if isinstance(event, e.JobReleased) else kind, ""),
        getattr(event, "job", None),
        getattr(event, "queue", None),
        getattr(event, "actor", None),
        " · ".join(str(phrase) for phrase in _details(event) if phrase),
    )
