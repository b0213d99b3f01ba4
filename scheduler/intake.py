"""Taking a new job in: its queue's defaults, and every reason to reject it."""

from functools import lru_cache
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.accounts import objection, parse_costs
from admitq.events.arrays import ID_CHARS, array_of, bound_in
from admitq.events.config import NODE_LEVEL, Config, Settings
from admitq.events.errors import InputError
from admitq.events.names import check_name, parse_labels, printable, quoted
from admitq.events.options import (
    NO_LATER,
    OPTIONS,
    LaterOptions,
    description_of,
    fields_set,
    later_of,
    overridden,
    unpacked_options,
)
from admitq.events.state import in_flavor
from admitq.events.units import Quantities, format_quantity, parse_request
from admitq.events.users import JOBS
from admitq.scheduler import guard_rails, lifecycle, queue_names
from admitq.scheduler.journal import Journal
from admitq.scheduler.refusals import RefusedError


def enqueue(journal: Journal, command: c.Enqueue) -> None:
    known = journal.state.jobs.get(check_name(command.job, "a job id"))
    if known is not None and known.ticket == command.id:
        return
    if known is not None and (known.holder or command.holder):
        raise RefusedError("duplicate", f"job {command.job} is already in the pool")
    in_array = len(command.job) > ID_CHARS and array_of(command.job)
    event = _like_the_last(journal, command) if in_array else _submission(journal, command)
    if command.retried_by is not None:
        journal.emit(e.JobRetried(job=command.job, queue=command.queue, actor=command.retried_by))
    lifecycle.enqueue(journal, event)
    if command.vacancy:
        lifecycle.hand_over(journal, command.vacancy[0], command.job, command.vacancy[1])


def check(journal: Journal, command: c.Check) -> None:
    """For an array, which should be taken whole or not at all, and a job that is enqueued only later."""
    state = journal.state
    _submission(journal, command.enqueue)
    if state.root.waiting + command.count > state.config.max_waiting:
        raise RefusedError(
            "backlog",
            f"{command.count:,} more jobs would pass the pool's max_waiting of {state.config.max_waiting:,}",
        )


def _like_the_last(journal: Journal, command: c.Enqueue) -> e.JobEnqueued:
    """An array's jobs differ only in their ids, and checking each would be half of the work."""
    state, common = journal.state, (journal.state.config, replace(command, id="-", job=""))
    leaf, last = state.queues.get(command.queue), journal.last_checked
    if last and last[0] == common and leaf and leaf.shapes and state.root.waiting < state.config.max_waiting:
        return replace(last[1], job=command.job, command=command.id)
    journal.last_checked = common, (event := _submission(journal, command))
    return event


@lru_cache(maxsize=1024)
def _request(*asked: tuple[str, object]) -> Quantities:
    """Most jobs ask for one of a few things. Their events share the result, so nothing may change it."""
    return parse_request(dict(asked), "resources")


def _submission(journal: Journal, command: c.Enqueue) -> e.JobEnqueued:
    state, options = journal.state, unpacked_options(command.options)
    settings = checked_queue(journal, command)
    if state.root.waiting >= state.config.max_waiting:
        raise RefusedError(
            "backlog", f"{state.root.waiting:,} jobs are waiting, which is the pool's max_waiting"
        )
    timed = settings.max_time_limit_ms or settings.default_time_limit_ms
    imposed_ms = guard_rails.imposed_limit_ms(settings, command) if timed else None
    event = e.JobEnqueued(
        job=command.job,
        queue=command.queue,
        command=command.id,
        actor=command.actor,
        resources=(options.resources and _request(*options.resources.items())) or settings.default_resources,
        members=options.members,
        priority=settings.default_priority if options.priority is None else options.priority,
        labels=parse_labels(options.labels, "labels") if options.labels else {},
        session=options.session and check_name(options.session, "session"),
        preemptible=options.preemptible,
        max_wait_ms=options.max_wait_ms,
        time_limit_ms=imposed_ms or command.time_limit_ms,
        limit_imposed=True if imposed_ms else UNSET,
        at_front=command.at_front,
        holder=command.holder,
    )
    if options.more_resources:
        event.resources = parse_request(event.resources | options.more_resources, "resources")
        if not event.resources:
            raise InputError("it asks for no resources at all; ask for some, as with --cpus 0.1")
    if options.name or options.tags:
        event = replace(event, **description_of(options, command.name))
    elif command.name is not None:
        event.name = printable(command.name)
    if (own := later_of(options)) is not NO_LATER or settings.default_options:
        event = replace(event, **_later_options(own, options.members, settings, command.holder))
        _check_gang(state.config, event, options.min_members)
    if (leaf := state.queues.get(command.queue)) is None or leaf.limited:
        check_max(state.config, event)
    if event.limits:
        event.limits = parse_costs(event.limits, "limits")
        if found := objection(state.config.limits or {}, event.limits):
            raise RefusedError(*found)
    return event


def checked_queue(journal: Journal, command: c.Enqueue) -> Settings:
    """The settings of the job's queue, if that takes jobs from its user."""
    state = journal.state
    if (leaf := state.queues.get(command.queue)) is None:
        queue_names.check_new_queue(journal, command.queue)
    queue_names.check_spelling(state, command.queue)
    if (leaf is None or not leaf.shapes) and (message := lifecycle.refusal(journal, command.queue)):
        raise RefusedError("not_a_leaf", message)
    settings = leaf.settings if leaf else state.config.queue(command.queue).settings
    if settings.undeclared:
        guard_rails.check_declared(state.config, settings, command.queue)
    if settings.users:
        guard_rails.check_user(settings.users, command)
    return settings


def _later_options(own: LaterOptions, members: int, settings: Settings, holder: str | None) -> dict[str, Any]:
    defaults = settings.default_options or NO_LATER
    fields = fields_set(overridden(defaults, fields_set(own)))
    if own.limits and defaults.limits and all(map(bound_in, own.limits)):  # its user has named none
        fields["limits"] = defaults.limits | own.limits
    if "min_members" in fields and not own.min_members:  # a default must suit smaller gangs too
        fields["min_members"] = min(fields["min_members"], members)
    return {name: value for name, value in fields.items() if not (holder and OPTIONS[name].by_node)}


def _check_gang(config: Config, job: e.JobEnqueued, least: int | UnsetType) -> None:
    if type(least) is int and not 1 <= least <= job.members:  # in a replayed log, False means off
        bound = "below 1" if least < 1 else f"above its {job.members} members"
        raise InputError(f"min_members is {least}, {bound}")
    if job.within and job.within not in (levels := (*(config.topology or ()), NODE_LEVEL)):
        raise InputError(
            f"within is {quoted(job.within)}, and the pool's levels are: {', '.join(levels)}; "
            "name one of those, or add it to the pool's `topology`"
        )


def check_max(config: Config, job: e.JobEnqueued) -> None:
    """With a list of flavors, it is enough that one of them has room."""
    members = job.min_members or job.members
    asked = {name: round(quantity * members, 3) for name, quantity in job.resources.items()}
    excesses = [_above_max(config, job.queue, in_flavor(asked, flavor)) for flavor in job.flavors or ("",)]
    if all(excesses):
        raise next(filter(None, excesses))


def _above_max(config: Config, queue: str, asked: Quantities) -> RefusedError | None:
    where, own = f"queue {queue}" if queue else "the pool", config.queue(queue)
    for reason, setting, bounds, taken in (
        ("queue_max", "max", own.max, asked),
        ("user_max", "max_per_user", own.max_per_user or {}, asked | {JOBS: 1}),
    ):
        for resource, most in bounds.items():
            if (quantity := taken.get(resource, 0)) > most:
                return RefusedError(
                    reason,
                    f"it asks for {format_quantity(resource, quantity)} {resource}, above the {setting} of "
                    f"{format_quantity(resource, most)} of {where}; ask for less, or raise that {setting}",
                )
    return _above_max(config, queue.rpartition("/")[0], asked) if queue else None
