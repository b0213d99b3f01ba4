"""From a command to its events. A command that cannot be carried out is refused before its first event."""

from collections.abc import Callable, Iterable
from typing import Any
from unicodedata import normalize

from msgspec import UNSET, to_builtins

from admitq.events import commands as c
from admitq.events import formats, limits
from admitq.events import schema as e
from admitq.events.accounts import objection, parse_costs
from admitq.events.answers import Answer
from admitq.events.config import NODE_LEVEL, Config, NodeConfig, Settings
from admitq.events.config_parser import parse_config, parse_node
from admitq.events.errors import InputError
from admitq.events.names import check_name, check_queue_name, parse_labels, printable, quoted
from admitq.events.options import (
    NO_LATER,
    OPTIONS,
    Options,
    fields_set,
    later_of,
    overridden,
    unpacked_options,
)
from admitq.events.state import Job, Node, Queue, State, in_flavor
from admitq.events.units import Quantities, format_quantity, parse_quantity, parse_request
from admitq.events.users import JOBS
from admitq.scheduler import guard_rails, lifecycle
from admitq.scheduler.guard_rails import RefusedError as _RefusedError
from admitq.scheduler.journal import Journal
from admitq.scheduler.policy.preemption import stop_request


def decide(journal: Journal, command: c.Command) -> Answer | None:
    if isinstance(command, c.Request) and command.id in journal.state.commands:
        return None
    try:
        _HANDLERS[type(command)](journal, command)
    except (_RefusedError, InputError) as error:
        return refuse(
            journal, command, error.reason if isinstance(error, _RefusedError) else "invalid", str(error)
        )
    return None


def refuse(journal: Journal, command: c.Command | None, reason: str, message: str) -> Answer:
    request = command if isinstance(command, c.Request) else None
    event: e.Event
    if isinstance(command, c.Enqueue):
        event = e.JobRejected(
            job=printable(command.job),
            queue=printable(command.queue[: limits.NAME_CHARS]),
            command=command.id,
            actor=command.actor,
            holder=command.holder,
            reason=reason,
            message=message,
        )
    else:
        event = e.CommandRejected(
            command=request.id if request else None,
            actor=request.actor if request else None,
            job=getattr(command, "job", None),
            reason=reason,
            message=message,
        )
    journal.emit(event)
    return Answer(journal.state.seq, reason, message)


def _enqueue(journal: Journal, command: c.Enqueue) -> None:
    state, options = journal.state, unpacked_options(command.options)
    known = state.jobs.get(check_name(command.job, "a job id"))
    if known is not None and known.ticket == command.id:
        return
    if known is not None and (known.holder or command.holder):
        raise _RefusedError("duplicate", f"job {command.job} is already in the pool")
    if (leaf := state.queues.get(command.queue)) is None:
        _check_new_queue(journal, command.queue)
    _check_spelling(state, command.queue)
    if (leaf is None or not leaf.shapes) and (message := lifecycle.refusal(journal, command.queue)):
        raise _RefusedError("not_a_leaf", message)
    if state.root.waiting >= state.config.max_waiting:
        raise _RefusedError(
            "backlog", f"{state.root.waiting:,} jobs are waiting, which is the pool's max_waiting"
        )
    settings = leaf.settings if leaf else state.config.queue(command.queue).settings
    if settings.undeclared:
        guard_rails.check_declared(state.config, settings, command.queue)
    if settings.users:
        guard_rails.check_user(settings.users, command)
    timed = settings.max_time_limit_ms or settings.default_time_limit_ms
    imposed_ms = guard_rails.imposed_limit_ms(settings, command) if timed else None
    event = e.JobEnqueued(
        job=command.job,
        queue=command.queue,
        command=command.id,
        actor=command.actor,
        resources=(options.resources and parse_request(options.resources, "resources"))
        or settings.default_resources,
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
        **_later_options(options, settings, command.holder),
    )
    if event.within or event.min_members:
        _check_gang(state.config, event)
    if leaf is None or leaf.limited:
        _check_max(state.config, event)
    if event.limits:
        event.limits = parse_costs(event.limits, "limits")
        if found := objection(state.config.limits or {}, event.limits):
            raise _RefusedError(*found)
    lifecycle.enqueue(journal, event)


def _later_options(options: Options, settings: Settings, holder: str | None) -> dict[str, Any]:
    if (own := later_of(options)) is NO_LATER and not settings.default_options:
        return {}
    fields = fields_set(overridden(settings.default_options or NO_LATER, fields_set(own)))
    if "min_members" in fields and not own.min_members:  # a default must suit smaller gangs too
        fields["min_members"] = min(fields["min_members"], options.members)
    return {name: value for name, value in fields.items() if not (holder and OPTIONS[name].by_node)}


def _check_gang(config: Config, job: e.JobEnqueued) -> None:
    if (job.min_members or 1) > job.members:
        raise InputError(f"min_members is {job.min_members}, above its {job.members} members")
    if job.within and job.within not in (levels := (*(config.topology or ()), NODE_LEVEL)):
        raise InputError(
            f"within is {quoted(job.within)}, and the pool's levels are: {', '.join(levels)}; "
            "name one of those, or add it to the pool's `topology`"
        )


def _check_new_queue(journal: Journal, name: str) -> None:
    state = journal.state
    check_queue_name(name)
    while len(state.queues) >= limits.QUEUES and state.idle:
        lifecycle.drop_longest_idle(journal)
    if len(state.queues) >= limits.QUEUES:
        raise _RefusedError(
            "too_many_queues", f"the pool has {len(state.queues):,} queues in use, which is the limit"
        )


def _check_spelling(state: State, name: str) -> None:
    """Two names that look the same must not be two queues, each with its own limits."""
    while not name.isascii():
        own = state.queues.get(name)
        twins = state.spellings.get(normalize("NFC", name), [])
        # Full-width letters and the like may be meant, unless the config has the plain name.
        if (plain := normalize("NFKC", name)) in state.queues and _is_configured(state, plain):
            twins = [*twins, plain]
        for twin in twins:
            if own is None or (
                twin != name and _is_configured(state, twin) and not _is_configured(state, name)
            ):
                raise _RefusedError(
                    "invalid",
                    f"queue {name} is spelt {name!a} here and {twin!a} in the pool, which is another "
                    "Unicode normal form of the same text; use the pool's, as with unicodedata.normalize",
                )
        name = name.rpartition("/")[0]


def _check_spellings(names: Iterable[str]) -> None:
    """Or a part of a config would lie outside the limits that it seems to lie under."""
    first: dict[str, str] = {}
    for name in sorted(names):
        if (twin := first.setdefault(normalize("NFC", name), name)) != name:
            raise InputError(
                f"queue {name} is spelt both {name!a} and {twin!a}, "
                "which are two Unicode normal forms of the same text; use one throughout"
            )


def _is_configured(state: State, name: str) -> bool:
    return state.queues[name].declared or any(other.startswith(name + "/") for other in state.config.queues)


def _check_max(config: Config, job: e.JobEnqueued) -> None:
    """With a list of flavors, it is enough that one of them has room."""
    members = job.min_members or job.members
    asked = {name: round(quantity * members, 3) for name, quantity in job.resources.items()}
    excesses = [_above_max(config, job.queue, in_flavor(asked, flavor)) for flavor in job.flavors or ("",)]
    if all(excesses):
        raise next(filter(None, excesses))


def _above_max(config: Config, queue: str, asked: Quantities) -> _RefusedError | None:
    where, own = f"queue {queue}" if queue else "the pool", config.queue(queue)
    for reason, setting, bounds, taken in (
        ("queue_max", "max", own.max, asked),
        ("user_max", "max_per_user", own.max_per_user or {}, asked | {JOBS: 1}),
    ):
        for resource, most in bounds.items():
            if (quantity := taken.get(resource, 0)) > most:
                return _RefusedError(
                    reason,
                    f"it asks for {format_quantity(resource, quantity)} {resource}, above the {setting} of "
                    f"{format_quantity(resource, most)} of {where}; ask for less, or raise that {setting}",
                )
    return _above_max(config, queue.rpartition("/")[0], asked) if queue else None


def _live_job(state: State, job_id: str) -> Job:
    if (job := state.jobs.get(job_id)) is None:
        raise _RefusedError("unknown_job", f"job {quoted(job_id)} is neither waiting nor running")
    return job


def _cancel(journal: Journal, command: c.Cancel) -> None:
    live = command.job in journal.state.jobs
    if command.job in journal.state.accounts.retries and (not live or command.reason == "cancelled"):
        journal.emit(e.RetryAbandoned(job=command.job, command=command.id, actor=command.actor))
        if not live:
            return
    if not live and not command.reply:
        return  # RQ's cancel and delete also cover jobs that never reached the pool, or have left it
    job = _live_job(journal.state, command.job)
    if command.ticket not in (None, job.ticket, job.successor and job.successor.command):
        return
    if job.run is None:
        lifecycle.remove(journal, job, command.reason, command.id, command.actor)
    elif command.reason == "cancelled" and (
        not job.run.stop or job.run.stop.reason != "cancelled" or job.successor
    ):
        journal.emit(stop_request(job, journal.now, "cancelled", None, command.id, command.actor))


def _evict(journal: Journal, command: c.Evict) -> None:
    job = _live_job(journal.state, command.job)
    if job.run is None:
        raise _RefusedError(
            "not_running", f"job {job.id} is waiting, so there is nothing to evict; cancel removes it"
        )
    if job.run.stop is None:
        journal.emit(stop_request(job, journal.now, "operator", None, command.id, command.actor))


def _pause(journal: Journal, command: c.Pause) -> None:
    if (queue := journal.state.queues.get(command.queue)) is None:
        _check_new_queue(journal, command.queue)
        _check_spelling(journal.state, command.queue)
        if not command.paused or lifecycle.refusal(journal, command.queue):
            raise _RefusedError(
                "unknown_queue", f"there is no queue {command.queue}; `admitq status` lists them"
            )
        guard_rails.check_declared(
            config := journal.state.config, config.queue(command.queue).settings, command.queue
        )
    elif not command.paused and (causes := _other_pauses(queue)):
        raise _RefusedError("still_paused", f"queue {queue.name} stays paused because {' and '.join(causes)}")
    switch = e.QueuePaused if command.paused else e.QueueResumed
    journal.emit(switch(queue=command.queue, command=command.id, actor=command.actor))


def _other_pauses(queue: Queue) -> list[str]:
    causes = [f"queue {above.name} is paused" for above in queue.path[1:] if above.switched_off]
    return causes + ["the config has it paused"] * queue.settings.paused


def _drain(journal: Journal, command: c.Drain) -> None:
    node = journal.state.nodes.get(command.node)
    if command.agent is not None and (node is None or node.joined.agent != command.agent):
        return
    if node is None:
        raise _RefusedError(
            "unknown_node", f"there is no node {quoted(command.node)}; `admitq nodes` lists them"
        )
    # An operator and the worker itself each undo only their own drain.
    who: e.Drainer = "operator" if command.agent is None else "worker"
    drained_by = [other for other in node.drained_by if other != who]
    if command.draining:
        drained_by.append(who)
        lifecycle.clear_promises(journal, node, "node_draining")
    elif who == "operator" and (cause := _other_drain(journal.state, node)):
        raise _RefusedError("still_draining", f"node {node.name} keeps draining because {cause}")
    journal.emit(_draining(node, drained_by, command))
    for job in list(node.jobs.values()) if command.draining and command.evict else ():
        if job.grant.stop is None:
            journal.emit(stop_request(job, journal.now, "drain", None, command.id, command.actor))


def _other_drain(state: State, node: Node) -> str | None:
    if "worker" in node.drained_by:
        return "its worker is shutting down, or `rq suspend` holds it; start it again, or run `rq resume`"
    if node.joined.agent is None and node.name not in state.config.nodes:
        return "the config no longer has it; put it back under [nodes], and apply that"
    return None


def _draining(node: Node, drained_by: list[e.Drainer], command: c.Request) -> e.NodeDraining:
    return e.NodeDraining(
        node=node.name,
        draining=bool(drained_by),
        command=command.id,
        actor=command.actor,
        drained_by=drained_by,
    )


def _apply(journal: Journal, command: c.Apply) -> None:
    state = journal.state
    config = parse_config(command.config)
    if command.at_startup and config == state.startup_config:
        return
    parents = {name[:cut] for name in config.queues for cut, letter in enumerate(name) if letter == "/"}
    _check_spellings(parents.union(config.queues))
    for name in parents & state.queues.keys():
        if state.queues[name].shapes:
            raise _RefusedError(
                "not_a_leaf", f"queue {name} holds jobs, so it cannot be given child queues yet"
            )
    for name in config.nodes.keys() & state.nodes.keys():
        if state.nodes[name].joined.agent is not None:
            raise _RefusedError(
                "name_taken", f"a worker already runs as node {name}; [nodes] is for agentless ones"
            )
    for hold in [hold for hold in state.holds.values() if hold.job.shape.queue.name in parents]:
        lifecycle.expire_hold(journal, hold)
    declared = state.config.nodes
    journal.emit(
        e.ConfigApplied(config=config, at_startup=command.at_startup, command=command.id, actor=command.actor)
    )
    for name, spec in config.nodes.items():
        if spec != declared.get(name):
            journal.emit(_joined(name, spec, command))
    for name in [name for name in declared if name not in config.nodes and name in state.nodes]:
        _retire(journal, state.nodes[name], command)


def _retire(journal: Journal, node: Node, command: c.Apply) -> None:
    """An agentless node that the config has dropped leaves with its last grant."""
    if node.jobs:
        lifecycle.clear_promises(journal, node, "node_draining")
        journal.emit(_draining(node, ["operator"], command))
    else:
        lifecycle.node_goes(journal, node, "removed", lost=False)


def _joined(name: str, spec: NodeConfig, command: c.Apply | c.Join) -> e.NodeJoined:
    join = command if isinstance(command, c.Join) else None
    return e.NodeJoined(
        node=name,
        agent=join.agent if join else None,
        resources=spec.resources,
        labels=spec.labels,
        queues=spec.queues,
        ordered=join.ordered if join else False,
        address=join.address if join else None,
        command=command.id,
        actor=command.actor,
        format=join.format if join else formats.NEWEST,
        flavor=spec.flavor,
    )


def _join(journal: Journal, command: c.Join) -> None:
    state = journal.state
    spec = parse_node(to_builtins(command.spec), command.node)
    if command.agent in state.agents:
        return
    if (before := state.nodes.get(command.node)) is not None:
        if before.joined.agent is None:
            raise _RefusedError(
                "name_taken", f"the config declares an agentless node {command.node}; use another name"
            )
        lifecycle.node_goes(journal, before, "replaced", lost=True)
    journal.emit(_joined(command.node, spec, command))


def _leave(journal: Journal, command: c.Leave) -> None:
    state = journal.state
    if (node := state.agents.get(command.agent)) is not None:
        lifecycle.node_goes(journal, node, "silent" if command.lost else "stopped", lost=command.lost)
    for job in list(state.holders.get(command.agent, {}).values()):
        _end_admit(journal, job, "lost")


def _granted(journal: Journal, job_id: str, token: str) -> Job | None:
    """The job, if this is its present grant. A stale report is a repeat or comes too late, and is dropped."""
    job = journal.state.jobs.get(job_id)
    return job if job is not None and job.run is not None and job.run.token == token else None


def _start(journal: Journal, command: c.Start | c.Finish) -> None:
    if (job := _granted(journal, command.job, command.token)) and (run := job.grant).started_at is None:
        node = run.places[0].node
        journal.emit(e.JobStarted(job=job.id, queue=job.shape.queue.name, attempt=job.attempt, node=node))


def _finish(journal: Journal, command: c.Finish) -> None:
    if command.started:
        _start(journal, command)
    if (job := _granted(journal, command.job, command.token)) is not None:
        if command.again and _may_return(job, command):
            lifecycle.expect_retry(journal, job)
        lifecycle.member_exits(journal, job, command.rank, command.outcome)


def _may_return(job: Job, command: c.Finish) -> bool:
    """Or its keys would wait for a retry that has been cancelled or rejected already."""
    run = job.grant
    if command.rank or 0 in (run.exits or ()) or command.outcome not in ("failed", "finished"):
        return False
    given_up = (run.stop and run.stop.reason == "cancelled") or (job.keys and job.keys.refused)
    return job.successor is not None or not given_up


def _charge(journal: Journal, command: c.Charge) -> None:
    if (job := _granted(journal, command.job, command.token)) is None:
        raise _RefusedError("stale_grant", f"that run of job {quoted(command.job)} has ended")
    if job.keys is None or all(account.name != command.key for account in job.keys.costs):
        raise _RefusedError("unknown_limit", f"job {job.id} is not charged to a limit {quoted(command.key)}")
    size = parse_quantity(round(abs(command.cost), 3), "the cost")
    journal.emit(
        e.LimitCharged(
            job=job.id,
            queue=job.shape.queue.name,
            key=command.key,
            cost=-size if command.cost < 0 else size,
            command=command.id,
            actor=command.actor,
        )
    )


def _withdraw(journal: Journal, command: c.Withdraw) -> None:
    if (job := journal.state.jobs.get(command.job)) is not None and job.holder is not None:
        _end_admit(journal, job, command.outcome)


def _end_admit(journal: Journal, job: Job, outcome: e.Exit) -> None:
    state = journal.state
    if job.run is None:
        lifecycle.remove(journal, job, "holder_lost" if outcome == "lost" else "withdrawn")
        return
    lifecycle.settle(journal, job, dict.fromkeys(range(job.shape.members), outcome))
    for name in dict.fromkeys(place.node for place in job.grant.held):
        if name not in state.config.nodes and not state.nodes[name].jobs:
            lifecycle.node_goes(journal, state.nodes[name], "removed", lost=False)


_HANDLERS: dict[type, Callable[[Journal, Any], None]] = {
    c.Enqueue: _enqueue,
    c.Cancel: _cancel,
    c.Evict: _evict,
    c.Pause: _pause,
    c.Drain: _drain,
    c.Apply: _apply,
    c.Join: _join,
    c.Leave: _leave,
    c.Start: _start,
    c.Finish: _finish,
    c.Withdraw: _withdraw,
    c.Charge: _charge,
    c.Explain: lambda journal, command: None,  # a question, which whoever drives the core answers
}
