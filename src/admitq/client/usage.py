"""Who used the pool in a period: resource-hours, waits and evictions."""

from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec import Struct

from admitq.client.moments import When, last_before, last_within, parse_moment
from admitq.events import schema as e
from admitq.events.codec import decode_event
from admitq.events.config import Config
from admitq.events.effects import Effect, having
from admitq.events.errors import InputError
from admitq.events.evolve import evolve
from admitq.events.flavors import named_by
from admitq.events.names import quoted, user_of
from admitq.events.state import Job, State
from admitq.events.store.history import History
from admitq.events.units import ONE
from admitq.events.use import Used

Grouping = str  # queue, user, name, or tag:KEY

_HOUR_MS = 3_600_000
_ENDS = having(Effect.ENDS_RUN)


class GroupUsage(Struct, kw_only=True):
    hours: dict[str, float] = {}  # by resource, from admission to release
    started: int = 0  # first admissions
    finished: int = 0
    failed: int = 0
    evicted: int = 0
    mean_wait_ms: float | None = None  # until the first admission
    max_wait_ms: int | None = None
    used_hours: dict[str, float] = {}  # of `cpu` and `gpu`, as measured in the runs that have ended
    peak_memory: int | None = None  # the largest of those runs', in bytes
    asked_memory: int | None = None  # by that run, if it named any
    peak_gpu_memory: int | None = None


class Usage(Struct, kw_only=True):
    by: Grouping
    since: int
    until: int
    groups: dict[str, GroupUsage]
    notes: list[str]


def start_of(history: History, since: When | None) -> tuple[State, int | None, list[str]]:
    """The pool just before a period, the period's first instant if a time gave it, and any caveat."""
    start = None if since is None else parse_moment(since, "since")
    after = 0 if start is None else last_before(history, start)
    if after > history.last + 1:
        raise InputError(f"there is no event {after + 1} yet: the log ends at event {history.last}")
    if after < (origin := history.origin()):
        return history.state_at(origin), None, [f"This starts after event {origin}: {history.gone()}."]
    return history.state_at(min(after, history.last)), start and start.at, []


def _group_of(by: Grouping) -> Callable[[Job], str]:
    kind, _, key = str(by).partition(":")
    match kind.strip().lower(), key.strip():
        case "queue", "":
            return lambda job: job.shape.queue.name
        case "user", "":
            return lambda job: user_of(job.actor or "(unknown)")
        case "name", "":
            return lambda job: job.name or "(none)"
        case "tag", tag if tag:
            return lambda job: job.tags.get(tag, "(none)")
    raise InputError(f"usage is by queue, user, name or tag:KEY, not by {quoted(by)}")


class _Meter:
    def __init__(self, group_of: Callable[[Job], str], since: int) -> None:
        self._name = group_of
        self._since = since
        self._groups: defaultdict[str, GroupUsage] = defaultdict(GroupUsage)
        self._used: defaultdict[str, Counter[str]] = defaultdict(Counter)  # thousandths times milliseconds
        self._waited: Counter[str] = Counter()
        self._shown: set[str] = set()  # each R, and the R:F that a config of the period names

    def configure(self, config: Config) -> None:
        self._shown |= named_by(config.queues.values())

    def charge(self, job: Job, until: int) -> None:
        span = max(0, until - max(self._since, job.grant.admitted_at))
        used = self._used[self._name(job)]
        self._shown.update(job.shape.resources)
        for resource, amount in job.shape.total.items():
            used[resource] += amount * span

    def notice(self, event: e.JobEvent, job: Job) -> None:
        if isinstance(event, e.JobAdmitted) and not job.attempt:
            group, waited = self._groups[self._name(job)], event.at - job.submitted_at
            group.started += 1
            group.max_wait_ms = max(group.max_wait_ms or 0, waited)
            self._waited[self._name(job)] += waited
        elif job.run and type(event) in _ENDS:
            self.charge(job, event.at)
            group = self._groups[self._name(job)]
            if used := getattr(event, "used", None):
                self._measure(group, job, used, event.at)
            group.evicted += isinstance(event, e.JobEvicted)
            if isinstance(event, e.JobReleased):
                group.finished += event.outcome == "finished"
                group.failed += event.outcome == "failed"

    def _measure(self, group: GroupUsage, job: Job, used: Used, until: int) -> None:
        began = job.grant.admitted_at
        share = 1 if began >= self._since else max(0, until - self._since) / max(1, until - began)
        for resource, seconds in (("cpu", used.cpu_seconds), ("gpu", used.gpu_seconds)):
            if seconds is not None:
                group.used_hours[resource] = group.used_hours.get(resource, 0) + share * seconds / 3600
        if used.peak_memory > (group.peak_memory or 0):
            group.peak_memory = used.peak_memory
            group.asked_memory = job.shape.total.get("memory", 0) // ONE or None
        if used.peak_gpu_memory is not None:
            group.peak_gpu_memory = max(group.peak_gpu_memory or 0, used.peak_gpu_memory)

    def groups(self) -> dict[str, GroupUsage]:
        for name, used in self._used.items():
            self._groups[name].hours = {
                r: used[r] / (ONE * _HOUR_MS) for r in sorted(self._shown & used.keys())
            }
        for name, group in self._groups.items():
            group.mean_wait_ms = self._waited[name] / group.started if group.started else None
        return dict(sorted(self._groups.items()))


def usage(history: History, by: Grouping, since: When | None, until: When | None) -> Usage:
    group_of = _group_of(by)
    end = None if until is None else parse_moment(until, "until")
    state, began, notes = start_of(history, since)
    last = last_within(history, end)
    if last < state.seq or (began and end and end.at is not None and end.at < began):
        raise InputError(f"the period ends before it begins; give a later until. {' '.join(notes)}".strip())
    if began is None:
        page = next(history.pages(state.seq, min(last, state.seq + 1)), None)
        began = decode_event(page[0]).at if page else state.at or history.now()
    meter = _Meter(group_of, began)
    meter.configure(state.config)
    for page in history.pages(state.seq, last):
        for data in page:
            event = decode_event(data)
            if isinstance(event, e.JobEvent) and (job := state.jobs.get(event.job)) is not None:
                meter.notice(event, job)
            elif isinstance(event, e.ConfigApplied):
                meter.configure(event.config)
            evolve(state, event)
    now = history.now()
    ended = max(began, now if end is None else state.at if end.at is None else min(now, end.at))
    for job in state.jobs.values():
        if job.run:
            meter.charge(job, ended)
    return Usage(by=by, since=began, until=ended, groups=meter.groups(), notes=notes)
