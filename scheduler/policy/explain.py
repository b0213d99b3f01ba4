"""Why a job waits, in words and numbers. The verdict comes from the pass that left it waiting."""

from bisect import bisect_left
from collections.abc import Iterable
from shlex import quote

from msgspec import UNSET

from admitq.events.answers import Explanation
from admitq.events.options import for_nodes
from admitq.events.runtimes import expected_runtime_ms
from admitq.events.state import Job, Node, Queue, Shape, State, Stop, arrival_of
from admitq.events.units import format_duration, format_quantities, format_quantity, natural, to_quantities
from admitq.events.users import taken_by
from admitq.scheduler.policy import accounts
from admitq.scheduler.policy.closed_nodes import describe_closed
from admitq.scheduler.policy.fit import NOT_REACHED, Blocked
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.job_order import rate_opens_at
from admitq.scheduler.policy.room import Room
from admitq.scheduler.policy.victims import MOST_CONTESTS

Found = tuple[str, str]  # a reason code and its message


def explain(indexes: Indexes, job: Job, verdict: Blocked | None, now: int) -> Explanation:
    leaf = job.shape.queue
    answer = Explanation(job=job.id, queue=leaf.name, state="waiting", reason="", message="")
    if (run := job.run) is not None:
        nodes = ", ".join(dict.fromkeys(place.node for place in run.places))
        answer.state, answer.reason = "running", "stopping" if run.stop else "running"
        answer.message = f"It has run on {nodes} for {format_duration(now - run.admitted_at)}."
        if job.shape.flavor:
            answer.message += f" Its flavor is {job.shape.flavor}."
        if job.shape.members < job.shape.most and not run.stop:
            answer.message += f" It has {job.shape.members} of its {job.shape.most} members. {_growth(job)}"
        if run.stop:
            answer.by = run.stop.by
            answer.message += f" It has been asked to stop: {describe_stop(run.stop)}."
        return answer
    if job.paused:
        who, ago = job.paused.actor or "an operator", format_duration(now - job.paused.at)
        answer.reason = "paused"
        answer.message = f"It was paused by {who} {ago} ago. Run `admitq update {quote(job.id)} --resume`."
    elif leaf.paused:
        answer.reason, answer.message = "paused", _paused(leaf)
    elif indexes.faults.halted or indexes.faults.skips(job.shape):
        answer.reason, answer.message = "internal_error", f"It waits because {indexes.faults.describe()}."
    elif not indexes.placement.flavors(job.shape):
        answer.reason, answer.message = _impossible(indexes, job.shape, now)
    elif verdict and verdict.account:
        answer.reason, answer.by = "limit", verdict.by.id if verdict.by else None
        held = accounts.Held(verdict.account, verdict.by)
        answer.message, answer.expected_at = accounts.describe(job, held, now)
        if (first := indexes.state.jobs.get(verdict.account.turn or "")) and first.paused:
            answer.message += f" Job {first.id} is paused."
    elif (rate := leaf.settings.rate) and (opens_at := rate_opens_at(leaf, now)) is not None:
        answer.reason = "rate"
        answer.message = (
            f"Queue {leaf.name} is at its rate of {rate.starts} starts in {format_duration(rate.window_ms)}; "
            f"its next start is in {format_duration(opens_at - now)}. Raise `rate` to start sooner."
        )
        answer.expected_at = opens_at if leaf.backlog.heads and leaf.backlog.heads[0][-1] is job else None
    else:
        assert verdict is not None
        answer.reason, answer.message = _blocked(indexes, job, verdict, now)
        answer.by = verdict.by.id if verdict.by else None
        _add_outlook(indexes, job, verdict, answer, now)
        if job.contests >= MOST_CONTESTS and verdict.reason != "preempting":
            answer.message += (
                f" It has won room and lost it again {job.contests} times, so it evicts no more."
            )
    if job.evicted:
        answer.evicted_by, answer.eviction_reason = job.evicted.by or job.evicted.actor, job.evicted.reason
        answer.message += (
            f" It was evicted {format_duration(now - job.evicted.at)} ago: {describe_stop(job.evicted)}."
        )
    return answer


def describe_stop(stop: Stop) -> str:
    return {
        "preempted": f"job {stop.by} of its own queue outranked it, under `preempt`",
        "reclaimed": f"job {stop.by} took back room that its queue had borrowed, under `reclaim`",
        "operator": f"{stop.actor or 'an operator'} evicted it",
        "drain": "its node was drained",
        "cancelled": f"{stop.actor or 'someone'} cancelled it",
        "member_failed": "a member of its gang failed",
        "node_lost": "its node was lost",
        "requeued": "it gave its room back",
        "moved": f"it was moved to clear a node for job {stop.by}, under `consolidate_after`",
        "grown": "there was room for more of its members, under `grow_after`",
    }[stop.reason]


def _growth(job: Job) -> str:
    after_ms = job.shape.queue.settings.grow_after_ms
    if not job.shape.preemptible or job.shape.agentless or not isinstance(after_ms, int):
        return "It keeps that size while it runs; `grow_after` restarts a worker's preemptible gang larger."
    return f"After {format_duration(after_ms)} it restarts larger, if there is room for half as many again."


def _amount(resource: str, amount: int) -> str:
    return format_quantity(resource, natural(amount))


def _request(shape: Shape) -> str:
    each = format_quantities(to_quantities(shape.resources))
    least = "at least " * (shape.members < shape.most)
    asked = each if shape.most == 1 else f"{each} for each of {least}{shape.members} members"
    asked += f" within one {shape.later.within}" * bool(shape.later.within)
    return asked + f", in the flavor {' or '.join(shape.later.flavors)}" if shape.later.flavors else asked


def _paused(leaf: Queue) -> str:
    if switched := next((queue for queue in leaf.path if queue.switched_off), None):
        return f"Queue {switched.name} is paused. Run `admitq resume {switched.name}`."
    return f"The config pauses queue {leaf.name}. Remove `paused` and apply it."


def _impossible(indexes: Indexes, shape: Shape, now: int) -> Found:
    placement, leaf = indexes.placement, shape.queue
    variants = [shape.at(shape.members, flavor) for flavor in placement.accepted(shape)]
    for variant in filter(placement.nodes_could_hold, variants):
        if hit := placement.idle_pool.caps_hit(variant):
            return "user_max", _cap(variant, *hit[0])
        return "queue_max", _limit(placement.idle_pool, variant, *placement.idle_pool.limits_hit(variant)[0])
    nodes = [node for node in indexes.state.nodes.values() if (node.joined.agent is None) == shape.agentless]
    serving = [node for node in nodes if node.serves(leaf.name)]
    if not serving and shape.agentless:
        return (
            "no_node",
            f"No agentless node serves queue {leaf.name}. Declare one under [nodes] in the config.",
        )
    if not serving:
        return "no_node", f"No worker serves queue {leaf.name}. Start one with `admitq worker {leaf.name}`."
    matching = [node for node in serving if shape.labels.items() <= node.joined.labels.items()]
    if not matching:
        labels = ", ".join(f"{key}={value}" for key, value in shape.labels.items())
        return (
            "no_node",
            f"No node that serves queue {leaf.name} has the labels {labels}. Start one with --label.",
        )
    if not (matching := [node for node in matching if node.flavor in placement.accepted(shape)]):
        flavors = " or ".join(placement.accepted(shape))
        return "no_node", f"No node that it could use has the flavor {flavors}. Start one with --flavor."
    if (level := shape.later.within) and not any(level in node.levels for node in matching):
        return "no_node", (
            f"No node that it could use is in a {level}. "
            f"That takes a label for {level} and for each wider level of the pool's `topology`."
        )
    if outdated := _outdated(indexes, shape, matching):
        return "no_node", outdated
    closed = describe_closed(indexes.state, placement, shape, now)
    usable = [node for node in matching if not node.draining]
    if closed and (shape.members == 1 or not usable):
        return "no_node", f"Every node that could run it is draining, wholly or in part. {closed}"
    usable = usable or matching
    largest = ", ".join(
        f"{r}={_amount(r, max(node.capacity.get(r, 0) for node in usable))}" for r in shape.resources
    )
    areas = (area for variant in variants for area in placement.areas(variant))
    members = max((sum(placement.capacity_for(node, shape) for node in area) for area in areas), default=0)
    where = f" in one {level}" if level else " in one flavor" * (len(variants) > 1)
    found = (
        f"Its nodes hold only {members} such members{where}"
        if members
        else f"No node is that large (at most {largest})"
    )
    return (
        "no_node",
        f"It asks for {_request(shape)}. {found}. Add a node, or ask for less. {closed}".rstrip(),
    )


def _outdated(indexes: Indexes, shape: Shape, nodes: Iterable[Node]) -> str:
    """Words for those nodes that only their release keeps from running the job."""
    names = [
        node.name
        for node in nodes
        if node.joined.format < shape.format
        and not node.draining
        and node.serves(shape.queue.name)
        and shape.labels.items() <= node.joined.labels.items()
        and indexes.placement.capacity_for(node, shape)
    ]
    asked = for_nodes(shape.later) + ["in_order"] * shape.in_order
    named = [f"the option {name}" for name in asked]
    needs = ["`admitq run`", "`Executor`"] if shape.later.launched else named
    options = " and ".join(needs + ["a time limit that the queue sets"] * shape.limit_imposed)
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
    return listed and f"The admitq on {listed} is too old for {options}. Upgrade it, and restart."


def _limit(room: Room, shape: Shape, queue: Queue, resource: str) -> str:
    asked, limit = _amount(resource, shape.total[resource]), _amount(resource, queue.max[resource])
    charge = _amount(resource, room.charge(queue, resource))
    if queue.parent is None:
        return (
            f"It needs {asked} {resource}, and {charge} of the pool's {limit} are in use or kept. "
            "Add nodes, or lower a `keep`."
        )
    return (
        f"It needs {asked} {resource}, and queue {queue.name} is charged {charge} of its max of {limit}. "
        f"It starts when jobs of {queue.name} end, or when that `max` is raised."
    )


def _cap(shape: Shape, queue: Queue, resource: str) -> str:
    asked, cap = taken_by(shape)[resource], queue.max_per_user[resource]
    has = queue.user_loads.get(shape.user or "", {}).get(resource, 0)
    where = f"queue {queue.name}" if queue.parent else "the pool"
    claims = ", and claims on more" if has + asked <= cap else ""
    return (
        f"It needs {_amount(resource, asked)} {resource}, and user {shape.user} has {_amount(resource, has)} "
        f"of the {_amount(resource, cap)} that {where} allows each user{claims}. "
        f"It starts when {'jobs of that user end, or when ' * (asked <= cap)}`max_per_user` is raised."
    )


def _blocked(indexes: Indexes, job: Job, verdict: Blocked, now: int) -> Found:
    state, other = indexes.state, verdict.by.id if verdict.by else None
    shape = job.shape.at(job.shape.members, verdict.flavor)
    if verdict.reason in ("no_room", "queue_max") and (held := _held(indexes, shape, now)):
        return "held", held
    if verdict.queue and verdict.resource:
        queue, resource = verdict.queue, verdict.resource
        if verdict.reason == "user_max":
            return "user_max", _cap(shape, queue, resource)
        if verdict.reason == "protected":
            return "protected", (
                "It cannot be evicted, and with it running "
                f"the other queues of {queue.name or 'the pool'} could not "
                f"get their {resource} quota. Make it preemptible, or raise the quota of {shape.queue.name}."
            )
        if queue.parent or indexes.placement.place(shape, Room(state)):
            return "queue_max" if queue.parent else "kept", _limit(Room(state), shape, queue, resource)
    if verdict.reason == "preempting":
        claim = state.reservations[job.id]
        awaited = ", ".join(claim.victims[:5]) or "other jobs"
        return (
            "preempting",
            f"It has a claim on {', '.join(dict.fromkeys(claim.nodes))}, and waits for {awaited} to stop.",
        )
    if verdict.reason == "claimed":
        return (
            "reserved",
            f"The room that it would fit in is claimed by job {other}, for which jobs have been stopped.",
        )
    if verdict.reason == "reserved":
        return "reserved", _reserved(indexes, job, verdict, now)
    if verdict is NOT_REACHED:
        return "behind", "Many other jobs are starting now, and its turn has not come. Ask again in a moment."
    if verdict.reason == "behind":
        if verdict.by and verdict.by.shape.queue is not shape.queue:
            return (
                "behind",
                f"Its workers drain queue {verdict.by.shape.queue.name} first, where job {other} waits.",
            )
        return "behind", (
            f"Queue {shape.queue.name} is strict, and job {other} is ahead and cannot start yet. "
            'Give this job a higher priority, or set order = "best-effort".'
        )
    return (
        "no_room",
        f"{_no_room(indexes, shape)} {describe_closed(state, indexes.placement, shape, now)}".rstrip(),
    )


def _held(indexes: Indexes, shape: Shape, now: int) -> str | None:
    holds = indexes.state.holds.values()
    room = Room(indexes.state).without(hold.job for hold in holds)
    if not holds or not room.allows(shape) or not indexes.placement.place(shape, room):
        return None
    last = max(hold.until for hold in holds)
    return f"Its room is held for a follow-up, for up to {format_duration(last - now)} more."


def _reserved(indexes: Indexes, job: Job, verdict: Blocked, now: int) -> str:
    assert verdict.by is not None
    forecast = indexes.forecasts.make(verdict.by, now)
    where = f" on {', '.join(dict.fromkeys(forecast.nodes))}" if forecast else ""
    message = f"It would delay job {verdict.by.id}, which is ranked ahead and has a reservation{where}."
    if job.shape.guess_ms is not None:
        message += f" It is expected to run for {format_duration(job.shape.guess_ms)}."
    if forecast and forecast.expected_at is not None and forecast.expected_at > now:
        message += (
            f" With a time limit under {format_duration(forecast.expected_at - now)} it would start now."
        )
    return message


def _no_room(indexes: Indexes, shape: Shape) -> str:
    placement = indexes.placement
    nodes = [node for variant in placement.variants(shape) for node in placement.suitable(variant)]
    most = ", ".join(
        f"{r}={_amount(r, max(0, *(n.space.free.get(r, 0) for n in nodes)))}" for r in shape.resources
    )
    workers = indexes.state.agents.values()
    return (
        f"It asks for {_request(shape)}, and its nodes lack the room (the most free on any one: {most}). "
        f"It starts when jobs end, or when a node is added. {_outdated(indexes, shape, workers)}"
    ).rstrip()


def _add_outlook(indexes: Indexes, job: Job, verdict: Blocked, answer: Explanation, now: int) -> None:
    state = indexes.state
    ahead = bisect_left(job.shape.waiting, job.arrival, key=arrival_of)
    if verdict.reason == "preempting":
        answer.expected_at = _last_deadline(state, job)
    elif ahead and job.warm_at is None:
        answer.message += (
            f" Jobs like it that are ahead in its queue: {ahead:,}, led by {job.shape.waiting[0].id}."
        )
    elif job.id in state.reservations or (
        verdict.reason in ("no_room", "queue_max") and state.root.waiting == 1
    ):
        forecast = indexes.forecasts.make(job, now) if _is_foreseeable(indexes, job, now) else None
        answer.expected_at = forecast.expected_at if forecast else None
    if job.shape.delay_ms and job.arrival > 0 and verdict.reason != "preempting":
        answer.message += f" {_delay(job, job.shape.delay_ms)}"
    if (reservation := state.reservations.get(job.id)) and reservation.kind == "reservation":
        answer.message += f" It has a reservation on {', '.join(dict.fromkeys(reservation.nodes))}."
    if answer.expected_at is not None:
        answer.expected_at = max(now, answer.expected_at)
        answer.message += f" It should start within {format_duration(answer.expected_at - now)}."


def _is_foreseeable(indexes: Indexes, job: Job, now: int) -> bool:
    """Not if the forecast rests on guesses, or while a shorter job that comes later would pass it."""
    passed_until = job.submitted_at + (job.shape.delay_ms or 0) if job.arrival > 0 else now
    return not indexes.forecasts.guessing and passed_until <= now


def _delay(job: Job, delay_ms: int) -> str:
    expected = format_duration(expected_runtime_ms(job))
    if job.usual_ms is not UNSET:
        basis = f"It is expected to run for {expected}"
    elif job.shape.time_limit_ms:
        basis = f"No job like it had finished when it came, and its time limit is {expected}"
    else:
        basis = f"No job like it had finished when it came, and it counts as running for {expected}"
    capped = ", which is `max_delay`" * (delay_ms == job.shape.queue.settings.delays_up_to_ms)
    return f"{basis}, so short-first puts it {format_duration(delay_ms)} later in line{capped}."


def _last_deadline(state: State, job: Job) -> int | None:
    stops = [state.jobs[victim].grant.stop for victim in state.reservations[job.id].victims]
    return max((stop.deadline for stop in stops if stop), default=None)
