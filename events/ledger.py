"""The bookkeeping behind `evolve`: each record is counted in and out by one pair of functions."""

import sys
from functools import lru_cache
from itertools import takewhile

from msgspec import UNSET, json
from msgspec.structs import replace

from admitq.events import gate
from admitq.events.closures import closes
from admitq.events.config import NODE_LEVEL, Config
from admitq.events.formats import shape_format
from admitq.events.names import NOBODY, user_of
from admitq.events.options import NO_LATER, LaterOptions, fields_set, later_of
from admitq.events.runtimes import delay_and_guess
from admitq.events.schema import Closure, JobEnqueued, Submission
from admitq.events.space import Space
from admitq.events.state import Hold, Job, Node, Queue, Run, Shape, State, Trait, in_flavor
from admitq.events.tree import add_amounts, review_idle, settle_use, shift_load
from admitq.events.units import GPU, ONE, Amounts, Quantities, to_amounts, to_quantities
from admitq.events.users import shift_user

# Every waiting job may have a shape of its own, so shapes share what they can.
_NO_LABELS: dict[str, str] = {}
_Request = tuple[tuple[str, int | float], ...]


@lru_cache(maxsize=256)
def _shared(request: _Request) -> tuple[_Request, Amounts, Quantities]:
    amounts = to_amounts(dict(request))
    return request, amounts, to_quantities(amounts)


def request_of(shape: Shape) -> Quantities:
    """What one member asks for, as rows and records have it."""
    return _shared(shape.key[-1])[2]


def shape_of(queue: Queue, event: Submission, config: Config) -> Shape:
    later, user = later_of(event), None
    traits: tuple[object, ...] | None = None
    unusual = later is not NO_LATER or event.labels or event.limit_imposed or event.holder is not None
    if unusual or not event.preemptible or config.limits or queue.by_user:
        if later.limits:
            later = replace(later, limits={})
        # Only a node of format 2 says that a failed job will come again.
        in_order = event.holder is None and gate.is_in_order(config, queue, event)
        user = user_of(event.actor or NOBODY) if queue.by_user else None
        options = later is not NO_LATER and json.encode(later)
        marks = (event.limit_imposed is True and Trait.LIMIT_IMPOSED, in_order and Trait.IN_ORDER)
        flags = (not event.preemptible, event.holder is not None, *marks)
        traits = (options, tuple(event.labels.items()), user, *flags)
    learnt: tuple[int | None, int | None] = (None, None)
    if queue.settings.backfill or queue.settings.order == "short-first":
        learnt = delay_and_guess(queue.settings, event)
        traits = (*traits, learnt) if traits and any(traits) else (learnt,)
    request = tuple(event.resources.items())
    if event.members > 1:
        traits = (*traits, event.members) if traits and any(traits) else (event.members,)
    key = (event.priority, event.time_limit_ms, traits if traits and any(traits) else None, request)
    if (shape := queue.shapes.get(key)) is not None:
        return shape
    (request, resources, _), members = _shared(request), event.min_members or event.members
    return Shape(
        key=(key[0], key[1], key[2], request),
        queue=queue,
        resources=resources,
        total=resources if members == 1 else {name: amount * members for name, amount in resources.items()},
        members=members,
        most=event.members,
        priority=event.priority,
        labels=event.labels or _NO_LABELS,
        preemptible=event.preemptible,
        time_limit_ms=event.time_limit_ms,
        agentless=event.holder is not None,
        later=later,
        user=user,
        learnt=learnt,
    )


def new_job(queue: Queue, event: JobEnqueued, config: Config) -> Job:
    job = Job(
        event.job,
        shape_of(queue, event, config),
        event.command,
        event.actor and sys.intern(event.actor),
        -event.seq if event.at_front else event.seq,
        event.at,
        event.session,
        event.holder and sys.intern(event.holder),
        None if event.max_wait_ms is None else event.at + event.max_wait_ms,
    )
    job.usual_ms = event.usual_runtime_ms
    job.take_shape(job.shape)
    if event.name is not None:
        job.name = sys.intern(event.name)
    if event.tags:
        job.tags = event.tags
    if event.limits:
        job.limits = event.limits
    return job


def options_of(job: Job) -> LaterOptions:
    return job.shape.later if job.limits is None else replace(job.shape.later, limits=job.limits)


def submission_of(job: Job) -> JobEnqueued:
    """The inverse of `new_job`."""
    shape = job.shape
    return JobEnqueued(
        v=shape_format(shape),
        seq=abs(job.arrival),
        at=job.submitted_at,
        job=job.id,
        queue=shape.queue.name,
        command=job.ticket,
        actor=job.actor,
        resources=to_quantities(shape.resources),
        members=shape.most,
        priority=shape.priority,
        labels=shape.labels,
        session=job.session,
        preemptible=shape.preemptible,
        max_wait_ms=None if job.expires_at is None else job.expires_at - job.submitted_at,
        time_limit_ms=shape.time_limit_ms,
        limit_imposed=shape.limit_imposed or UNSET,
        usual_runtime_ms=job.usual_ms,
        at_front=job.arrival < 0,
        holder=job.holder,
        name=job.name,
        tags=job.tags,
        **fields_set(options_of(job)),
    )


def add_job(state: State, job: Job) -> None:
    shape = job.shape.base
    state.jobs[job.id] = job
    if not shape.live:
        shape.queue.shapes[shape.key] = shape
        state.idle.pop(shape.queue, None)
    shape.live += 1
    if job.holder is not None:
        state.holders.setdefault(job.holder, {})[job.id] = job


def drop_job(state: State, job: Job) -> None:
    shape = job.shape.base
    del state.jobs[job.id]
    shape.live -= 1
    if not shape.live:
        del shape.queue.shapes[shape.key]
        shape.queue.variants.pop(shape.key, None)
        review_idle(state, shape.queue)
    if job.holder is not None:
        _discard(state.holders, job.holder, job)
    if job.keys is not None:
        gate.dismiss(state, job, job.keys)
        job.keys = None


def reshape(state: State, job: Job, submission: Submission) -> None:
    """Give a job that is in no backlog a new shape, with the same queue, priority and request."""
    old, shapes = job.shape.base, job.shape.queue.shapes
    if (new := shape_of(old.queue, submission, state.config)) is not old:
        shapes[new.key] = new
        new.live += 1
        job.take_shape(new.at(job.shape.members, job.shape.flavor))
        old.live -= 1
        if not old.live:
            del shapes[old.key]
            old.queue.variants.pop(old.key, None)


def _discard(groups: dict[str, dict[str, Job]], key: str, job: Job) -> None:
    del groups[key][job.id]
    if not groups[key]:
        del groups[key]


def add_waiting(state: State, job: Job) -> None:
    leaf = job.shape.queue
    if job.keys is None:
        leaf.backlog.add(job)
    for queue in leaf.path:
        queue.waiting += 1
    if job.session is not None and not job.paused:
        state.follow_ups.setdefault(job.session, {})[job.id] = job
    if job.expires_at is not None and not job.attempt:
        state.deadlines.add((job.expires_at, job.arrival, job.id))


def drop_waiting(state: State, job: Job) -> None:
    leaf = job.shape.queue
    if job.keys is None:
        leaf.backlog.remove(job)
    else:
        gate.leave_backlog(state, job, job.keys)
    for queue in leaf.path:
        queue.waiting -= 1
    if job.session is not None and not job.paused:
        _discard(state.follow_ups, job.session, job)
    if job.expires_at is not None and not job.attempt:
        state.deadlines.remove((job.expires_at, job.arrival, job.id))


def add_run(state: State, job: Job, run: Run) -> None:
    shape = job.shape
    shape.queue.admitted.setdefault(shape.priority, {})[job.id] = job
    if shape.members < shape.most:
        state.undersized[job.id] = job
    for place in run.held:
        node = state.nodes[place.node]
        node.jobs[job.id] = job
        node.space.shift(shape.resources, place.devices, 1)
    _shift_use(state, shape, 1)


def drop_run(state: State, job: Job, run: Run) -> None:
    shape = job.shape
    peers = shape.queue.admitted[shape.priority]
    del peers[job.id]
    if shape.members < shape.most:
        del state.undersized[job.id]
    if not peers:
        del shape.queue.admitted[shape.priority]
    for place in run.held:
        node = state.nodes[place.node]
        node.jobs.pop(job.id, None)
        node.space.shift(shape.resources, place.devices, -1)
    if run.stop is not None:
        del state.stopping[job.id], shape.queue.stopping[job.id]
        for reservation in state.reservations.values():
            if job.id in reservation.victims:
                reservation.victims.remove(job.id)
    _shift_use(state, shape, -1)


def mark_stopping(state: State, job: Job) -> None:
    state.stopping[job.id] = job.shape.queue.stopping[job.id] = job


def _shift_use(state: State, shape: Shape, sign: int) -> None:
    shift_load(shape.queue, shape.total, sign)
    for queue in shape.queue.path:
        queue.running += sign
        if queue.parent is not None:
            if queue.recent_at != state.at:
                settle_use(state, queue)
            add_amounts(queue.used, shape.total, sign)
    if not shape.preemptible:
        add_amounts(shape.queue.protected, shape.total, sign)
    if shape.user is not None:
        shift_user(shape, sign, running=True)


def _shift_room(state: State, job: Job, sign: int) -> None:
    shape = job.shape
    for place in job.grant.held:
        state.nodes[place.node].space.shift(shape.resources, place.devices, sign)
    shift_load(shape.queue, shape.total, sign)
    shift_user(shape, sign, running=False)
    review_idle(state, shape.queue)


def add_hold(state: State, hold: Hold) -> None:
    state.holds[hold.seq] = hold
    _shift_room(state, hold.job, 1)


def drop_hold(state: State, seq: int) -> None:
    _shift_room(state, state.holds.pop(seq).job, -1)


def shift_node(state: State, node: Node, sign: int) -> None:
    if sign > 0:
        state.nodes[node.name] = node
    else:
        del state.nodes[node.name]
    if (agent := node.joined.agent) is not None:
        if sign > 0:
            state.agents[agent] = node
        else:
            del state.agents[agent]
    _shift_capacity(state, node, sign)
    locate(state, node)


def _shift_capacity(state: State, node: Node, sign: int) -> None:
    if state.root.running:
        for queue in state.queues.values():
            if queue.running:
                settle_use(state, queue)
    add_amounts(state.capacity, node.capacity, sign)
    add_amounts(state.supply, in_flavor(node.capacity, node.flavor), sign)


def shift_on(node: Node, space: Space, job: Job, sign: int) -> None:
    """A running job's members on that node."""
    assert job.run is not None
    for place in job.run.held:
        if place.node == node.name:
            space.shift(job.shape.resources, place.devices, sign)


def reservation_owners(state: State) -> list[Job]:
    """Not those of claims."""
    return [state.jobs[it.job] for it in state.reservations.values() if it.kind == "reservation"]


def recount_room(state: State, node: Node, out: frozenset[int] = frozenset()) -> None:
    node.space = Space.empty(node.capacity, out)
    for job in (*node.jobs.values(), *(hold.job for hold in state.holds.values())):
        shift_on(node, node.space, job, 1)


def set_closures(state: State, name: str, closures: list[Closure]) -> None:
    state.closures.pop(name, None)
    state.closing.pop(name, None)
    if closures:
        state.closures[name] = closures
        state.closing.update((name, c.closes_at) for c in closures if c.closes_at is not None)


def review_node(state: State, node: Node) -> None:
    """Bring it in line with its closures and its health."""
    closures = state.closures.get(node.name, ())
    node.draining = node.drained or closes(closures) or (node.health is not None and not node.health.healthy)
    count = len(node.space.devices)  # it may have come back with fewer
    out = frozenset(c.gpu for c in closures if c.gpu is not None and c.gpu < count)
    if out != node.space.out:
        _shift_capacity(state, node, -1)
        node.capacity[GPU] += (len(node.space.out) - len(out)) * ONE
        _shift_capacity(state, node, 1)
        recount_room(state, node, out)


def locate(state: State, node: Node) -> None:
    """A node that lacks a level's label is in no domain of that level, or of the narrower ones."""
    node.levels = (*takewhile(node.joined.labels.__contains__, state.config.topology or ()), NODE_LEVEL)
