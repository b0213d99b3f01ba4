"""Recount everything from the job, hold and node records, with none of `evolve`'s bookkeeping."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from admitq.events.accounts import limit_of
from admitq.events.closures import closes
from admitq.events.ledger import submission_of
from admitq.events.names import NOBODY, user_of
from admitq.events.runtimes import delay_and_guess
from admitq.events.state import Account, Job, Queue, SharedBacklog, State, in_flavor
from admitq.events.tree import is_idle, own_quota
from admitq.events.units import GPU, ONE, to_amounts
from admitq.events.users import taken_by


def violations(state: State) -> list[str]:
    """What is wrong with a state, in words. It holds between batches, where it is empty."""
    return [
        *_queues(state),
        *_nodes(state),
        *_closures(state),
        *_jobs(state),
        *_reservations(state),
        *_accounts(state),
    ]


def _differs(what: str, kept: object, counted: object) -> list[str]:
    if kept == counted:
        return []
    if isinstance(kept, Mapping) and isinstance(counted, Mapping):
        kept = {key: value for key, value in kept.items() if value}
        counted = {key: value for key, value in counted.items() if value}
    return [f"{what} is {str(kept)[:200]}, but the records give {str(counted)[:200]}"] * (kept != counted)


def _total(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Plain dicts, since `Counter` would take most of the time of a recount."""
    total: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return total


def _larger(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
    return {name: max(one.get(name, 0), other.get(name, 0)) for name in (*one, *other)}


def _sum(jobs: list[Job]) -> dict[str, int]:
    return _total([job.shape.total for job in jobs])


def _queues(state: State) -> Iterator[str]:
    below: defaultdict[Queue, list[Job]] = defaultdict(list)
    for job in state.jobs.values():
        for queue in job.shape.queue.path:
            below[queue].append(job)
    charges: dict[Queue, dict[str, int]] = {}
    for queue in (*reversed(state.queues.values()), state.root):
        what = f"queue {queue.name or '(root)'}"
        running = [job for job in below[queue] if job.run]
        yield from _differs(f"{what}: running", queue.running, len(running))
        yield from _differs(f"{what}: waiting", queue.waiting, len(below[queue]) - len(running))
        if queue.parent:
            yield from _differs(f"{what}: used", queue.used, _sum(running))
        held = [hold.job for hold in state.holds.values() if hold.job.shape.queue is queue]
        if queue.children:
            load = _total([_sum(held), *(charges[child] for child in queue.children)])
            if queue.shapes:
                yield f"{what} holds jobs and has children"
        else:
            load = _sum(held + running)
            yield from _leaf(queue, below[queue], running)
        yield from _differs(f"{what}: load", queue.load, load)
        yield from _users(state, queue, below[queue])
        charges[queue] = _larger(load, queue.keep)
        kept = _total([_larger(child.idle_load, child.keep) for child in queue.children])
        yield from _differs(f"{what}: idle load", queue.idle_load, kept)
        summed = _total([child.quota for child in queue.children])
        own = own_quota(state.config.queue(queue.name))
        yield from _differs(f"{what}: quota", queue.quota, summed | own)
    yield from _differs("the idle queues", set(state.idle), set(filter(is_idle, state.queues.values())))


def _users(state: State, queue: Queue, jobs: list[Job]) -> Iterator[str]:
    def by_user(counted: list[Job]) -> dict[str, Counter[str]]:
        loads: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for job in counted:
            loads[user_of(job.actor or NOBODY)].update(taken_by(job.shape))
        return loads

    what, running = f"queue {queue.name or '(root)'}", [job for job in jobs if job.run]
    held = [hold.job for hold in state.holds.values() if queue in hold.job.shape.queue.path]
    shares = queue.settings.share_users and not queue.children
    for name, kept, counted in (
        ("users' loads", queue.user_loads, running + held if queue.max_per_user else []),
        ("users' runs", queue.user_runs, running if shares else []),
    ):
        if kept or counted:
            loads = {user: +Counter(load) for user, load in kept.items()}
            yield from _differs(f"{what}: {name}", loads, by_user(counted))
    if isinstance(backlog := queue.backlog, SharedBacklog):
        heads = sorted(entry for own in backlog.users.values() for entry in own.heads)
        warm = sorted(entry for own in backlog.users.values() for entry in own.warm)
        yield from _differs(f"{what}: users' backlogs", (heads, warm), (backlog.heads, backlog.warm))


def _in_line(job: Job) -> tuple[int, int, int]:
    delay_ms = job.shape.delay_ms
    return (
        -job.shape.priority,
        0 if delay_ms is None or job.arrival < 0 else job.submitted_at + delay_ms,
        job.arrival,
    )


def _leaf(leaf: Queue, jobs: list[Job], running: list[Job]) -> Iterator[str]:
    what = f"queue {leaf.name}"
    waiting = sorted(
        (job for job in jobs if not job.run and (not job.keys or job.keys.shown)), key=lambda job: job.arrival
    )
    lines = defaultdict(list)
    for job in waiting:
        lines[job.shape.key].append(job.id)
    indexed = {key: [job.id for job in shape.waiting] for key, shape in leaf.shapes.items()}
    yield from _differs(f"{what}: backlog", indexed, lines)
    heads = {entry[-1].id for entry in leaf.backlog.heads}
    yield from _differs(f"{what}: heads", heads, {line[0] for line in lines.values()})
    delays = {job.id: (job.shape.delay_ms, job.shape.guess_ms) for job in jobs}
    learns = leaf.settings.backfill or leaf.settings.order == "short-first"
    due = {
        job.id: delay_and_guess(leaf.settings, submission_of(job)) if learns else (None, None) for job in jobs
    }
    yield from _differs(f"{what}: expected runtimes", delays, due)
    firsts = [entry[-1] for entry in leaf.backlog.heads]
    yield from _differs(
        f"{what}: order", [job.id for job in firsts], [job.id for job in sorted(firsts, key=_in_line)]
    )
    warm = {job.id for job in waiting if job.warm_at is not None}
    yield from _differs(f"{what}: warm jobs", {entry[-1].id for entry in leaf.backlog.warm}, warm)
    admitted = {job_id for group in leaf.admitted.values() for job_id in group}
    yield from _differs(f"{what}: admitted", admitted, {job.id for job in running})
    live = dict(Counter(job.shape.key for job in jobs))
    yield from _differs(f"{what}: live", {key: shape.live for key, shape in leaf.shapes.items()}, live)
    protected = _sum([job for job in running if not job.shape.preemptible])
    yield from _differs(f"{what}: protected", leaf.protected, protected)
    yield from _differs(
        f"{what}: stopping", set(leaf.stopping), {job.id for job in running if job.grant.stop}
    )


def _nodes(state: State) -> Iterator[str]:
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    devices: defaultdict[str, Counter[int]] = defaultdict(Counter)
    hosted = defaultdict(set)
    running = [job for job in state.jobs.values() if job.run]
    for job in (*running, *(hold.job for hold in state.holds.values())):
        for place in job.grant.held:
            used[place.node].update(job.shape.resources)
            devices[place.node].update(
                dict.fromkeys(place.devices, min(job.shape.resources.get(GPU, 0), ONE))
            )
            if state.jobs.get(job.id) is job:
                hosted[place.node].add(job.id)
    for name in used.keys() - state.nodes.keys():
        yield f"room is charged on node {name}, which is not there"
    for name, node in state.nodes.items():
        offered, closures = Counter(to_amounts(node.joined.resources)), state.closures.get(name, [])
        gpus = range(offered[GPU] // ONE)
        out = {closure.gpu for closure in closures if closure.gpu is not None and closure.gpu in gpus}
        offered[GPU] -= len(out) * ONE
        yield from _differs(f"node {name}: capacity", node.capacity, offered)
        closed = node.drained or closes(closures) or bool(node.health and not node.health.healthy)
        yield from _differs(f"node {name}: draining", node.draining, closed)
        free = Counter(node.capacity)
        free.subtract(used[name])
        free[GPU] += sum(devices[name][device] for device in out)
        left = [0 if device in out else ONE - devices[name][device] for device in gpus]
        yield from _differs(f"node {name}: free", node.space.free, free)
        yield from _differs(f"node {name}: devices", node.space.devices, left)
        yield from _differs(f"node {name}: jobs", set(node.jobs), hosted[name])
        # A config may shrink an agentless node under its grants.
        if node.joined.agent and min([*free.values(), *left], default=0) < 0:
            yield f"node {name} is over its capacity"
    yield from _differs(
        "the pool's capacity", state.capacity, _total(n.capacity for n in state.nodes.values())
    )
    supply = _total(in_flavor(n.capacity, n.flavor) for n in state.nodes.values())
    yield from _differs("the flavors' capacity", state.supply, supply)


def _closures(state: State) -> Iterator[str]:
    due = {name: c.closes_at for name, own in state.closures.items() for c in own if c.kind == "at"}
    yield from _differs("the times at which nodes close", state.closing, due)
    streaks = state.failures.streaks
    counts = {name: sum(streak.failed[job] for job in streak.witnesses) for name, streak in streaks.items()}
    yield from _differs("the failures in a row", state.failures.counts, counts)
    for name in streaks.keys() - state.nodes.keys():
        yield f"failures are counted for node {name}, which is not there"


def _jobs(state: State) -> Iterator[str]:
    waiting = [job for job in state.jobs.values() if not job.run]
    for job in state.jobs.values():
        if job.run and len(job.run.places) != job.shape.members:
            yield f"job {job.id} has {len(job.run.places)} of its {job.shape.members} members"
    stopping = {job.id for job in state.jobs.values() if job.run and job.run.stop}
    yield from _differs("the stopping jobs", set(state.stopping), stopping)
    small = {job.id for job in state.jobs.values() if job.run and len(job.run.places) < job.shape.most}
    yield from _differs("the undersized gangs", set(state.undersized), small)
    timed = {job.id for job in waiting if job.expires_at is not None and not job.attempt}
    yield from _differs("the deadlines", {entry[-1] for entry in state.deadlines}, timed)
    in_sessions = {job.id for job in waiting if job.session is not None and not job.paused}
    yield from _differs("the follow-ups", set().union(*state.follow_ups.values()), in_sessions)
    held = {job.id for job in state.jobs.values() if job.holder is not None}
    yield from _differs("the holders' jobs", set().union(*state.holders.values()), held)


def _reservations(state: State) -> Iterator[str]:
    pledged: Counter[str] = Counter()
    for owner, reservation in state.reservations.items():
        restarting = reservation.restart and owner in state.stopping
        if owner not in state.jobs or (state.jobs[owner].run and not restarting):
            yield f"job {owner} holds a {reservation.kind} but does not wait"
        elif state.jobs[owner].paused:
            yield f"job {owner} holds a {reservation.kind} but is paused"
        if not set(reservation.nodes) <= state.nodes.keys():
            yield f"the {reservation.kind} of job {owner} is on a node that is not there"
        pledged.update(reservation.victims)
    for victim, count in pledged.items():
        if count > 1 or victim not in state.stopping:
            yield f"job {victim} is pledged to {count} claims, or is not stopping"


def _accounts(state: State) -> Iterator[str]:
    accounts, declared = state.accounts, state.config.limits or {}
    charged: defaultdict[str, dict[Job, int]] = defaultdict(dict)
    for job in state.jobs.values():
        if not (job.keys or job.limits or job.shape.queue.settings.limits):
            continue
        named = to_amounts((job.shape.queue.settings.limits or {}) | (job.limits or {}))
        costs = {key: cost for key, cost in named.items() if limit_of(declared, key)}
        kept = {account.name: cost for account, cost in job.keys.costs.items()} if job.keys else {}
        yield from _differs(f"job {job.id}: keys", sorted(kept.items()), sorted(costs.items()))
        for key, cost in costs.items():
            charged[key][job] = cost
    awaited = defaultdict(list)
    for job_id, retry in accounts.retries.items():
        for key in () if job_id in state.jobs else retry.keys:
            awaited[key].append((retry.place, job_id))
    spending = {key for key, account in accounts.by_key.items() if account.starts}
    yield from _differs("the keys in use", set(accounts.by_key), {*charged, *awaited, *spending})
    yield from _differs("the rates' timers", sorted(key for _, key in accounts.timers), sorted(spending))
    for key, account in accounts.by_key.items():
        yield from _differs(f"limit {key}", account.limit, limit_of(declared, key))
        yield from _account(state, account, charged[key], awaited[key])
    hidden = Counter(job.shape for job in state.jobs.values() if job.keys and not (job.run or job.keys.shown))
    yield from _differs("the jobs behind the gate", accounts.hidden, hidden)
    paused = Counter(job.shape for job in state.jobs.values() if job.paused)
    yield from _differs("the paused jobs", accounts.paused, paused)
    for job in state.jobs.values():
        if job.keys and not job.run and job.keys.shown != _passes(state, job):
            yield f"job {job.id} is on the wrong side of the gate"


def _has_claim(state: State, job: Job) -> bool:
    return job.id in state.reservations and state.reservations[job.id].kind == "claim"


def _account(
    state: State, account: Account, costs: dict[Job, int], awaited: list[tuple[int, str]]
) -> Iterator[str]:
    what, key = f"limit {account.name}", account.name
    jobs = {job: job.keys for job in costs if job.keys}
    running = [costs[job] + (keys.corrections or {}).get(key, 0) for job, keys in jobs.items() if job.run]
    claiming = [job for job in jobs if _has_claim(state, job)]
    counted = {
        "waiting": len(jobs) - len(running),
        "running": len(running),
        "used": sum(max(0, cost) for cost in running),
        "claimed": sum(costs[job] for job in claiming if not job.run),
        "promised": sum(costs[job] for job in claiming),
        "spent": sum(start.cost for start in account.starts),
    }
    yield from _differs(what, {name: getattr(account, name) for name in counted}, counted)
    places = [*awaited, *((keys.place, job.id) for job, keys in jobs.items())]
    yield from _differs(
        f"{what}: order", list(account.order), sorted(places) if account.limit.in_order else []
    )


def _passes(state: State, job: Job) -> bool:
    """It has a claim, or else the turn of all its keys, room in them, and nobody ahead in a lane."""
    assert job.keys is not None
    if job.paused:
        return False
    if _has_claim(state, job):
        return True
    for account, cost in job.keys.costs.items():
        if cost > account.room or (account.order and (account.running or account.order[0][1] != job.id)):
            return False
    return all(lane.jobs[0] is job for lane in job.keys.lanes)
