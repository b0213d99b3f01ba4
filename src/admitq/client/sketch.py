"""A state that is close to the scheduler's, built from the views.

A replay would be exact, but its cost grows with the backlog and with the log since the last snapshot. This
reads a bounded number of rows. It lacks what no row has: holds, warm sessions, queues' past use and the mix.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import UNSET

from admitq.events import gate, ledger, regroup, tree, views
from admitq.events import schema as e
from admitq.events.codec import decode_page
from admitq.events.formats import NEWEST
from admitq.events.options import fields_set
from admitq.events.state import Job, Node, Paused, Reservation, Retry, Run, Spend, State
from admitq.events.store import keys, rows
from admitq.events.store.link import Link
from admitq.events.units import GPU, ONE
from admitq.workers.queue import Queue

MOST_WAITING = 5000
MOST_RUNNING = 20_000
_LATEST_EVENTS = 2000
_STALE_IDS = 50  # RQ's list may still begin with jobs that have left the backlog


class Sketch(NamedTuple):
    state: State
    cut: dict[str, int]  # the leaves of which it has only the front, with how many waiting jobs that is


def sketch(link: Link, seq: int, now: int) -> Sketch | None:
    """None if the pool is too large. The reads are not of one moment, so the parts may not agree."""
    runs, names = link.batch([("HLEN", keys.view(table)) for table in (views.RUNNING, views.QUEUES)])
    if runs > MOST_RUNNING or names > rows.AT_ONCE:
        return None
    state = State()
    state.seq, state.at, state.config = seq, now, rows.read_config(link)
    state.accounts.active = bool(state.config.limits)
    queues = rows.read_table(link, views.QUEUES, views.QueueRow)
    for name, queue in queues.items():
        tree.ensure_queue(state, name).switched_off = queue.paused
    tree.configure_tree(state)
    waiting, cut = _waiting(link, queues)
    running = rows.read_table(link, views.RUNNING, views.JobRow)
    for name, node in rows.read_table(link, views.NODES, views.NodeRow).items():
        _add_node(state, name, node)
    _add_jobs(state, waiting | running)
    for kept in rows.read_row(link, views.POOL, "reservations", list[Reservation]) or ():
        owner = state.jobs.get(kept.job)
        if owner and not (owner.run or owner.paused or kept.restart) and state.nodes.keys() >= {*kept.nodes}:
            kept.victims = [victim for victim in kept.victims if victim in state.stopping]
            state.reservations[kept.job] = kept
    _add_rates(link, state)
    return Sketch(state, cut)


def _waiting(link: Link, queues: dict[str, views.QueueRow]) -> tuple[dict[str, views.JobRow], dict[str, int]]:
    """All of them, or the front of each leaf. RQ's lists have that by arrival, and lack admit() requests."""
    if link.call("HLEN", keys.view(views.WAITING)) <= MOST_WAITING:
        return rows.read_table(link, views.WAITING, views.JobRow), {}
    depths = sorted((queue.waiting, name) for name, queue in queues.items() if queue.leaf and queue.waiting)
    shares, left = {}, MOST_WAITING
    for index, (depth, name) in enumerate(depths):
        shares[name] = min(depth, max(1, left // (len(depths) - index)))
        left -= shares[name]
    prefix, spare = Queue.redis_queue_namespace_prefix, min(_STALE_IDS, MOST_WAITING // max(1, len(shares)))
    lists = link.batch([("LRANGE", prefix + name, 0, share + spare - 1) for name, share in shares.items()])
    ids = [job for some in lists for job in some]
    found = zip(ids, link.call("HMGET", keys.view(views.WAITING), *ids) if ids else (), strict=True)
    waiting = {job.decode(): rows.decode_row(data, views.JobRow) for job, data in found if data}
    times: dict[str, list[int]] = {name: [] for name in shares}
    for row in waiting.values():
        times.get(row.queue, []).append(row.submitted_at)
    # If a leaf's first job in priority order lies deeper, its front says nothing.
    return waiting, {
        name: len(times[name]) if queues[name].head_since in times[name] else 0
        for depth, name in depths
        if len(times[name]) < depth
    }


def _add_node(state: State, name: str, row: views.NodeRow) -> None:
    node = Node(
        e.NodeJoined(
            node=name,
            agent=row.agent,
            resources=row.resources | ({GPU: len(row.devices)} if row.devices else {}),  # with those out
            labels=row.labels,
            queues=row.queues,
            ordered=row.ordered is True,
            address=row.address,
            command=None,
            actor=None,
            format=NEWEST,
            flavor=row.flavor,
        )
    )
    node.drained = row.draining
    ledger.set_closures(state, name, row.closures or [])
    ledger.shift_node(state, node, 1)
    ledger.review_node(state, node)


def _job(state: State, job_id: str, row: views.JobRow) -> Job:
    enqueued = e.JobEnqueued(
        seq=abs(row.arrival),
        at=row.submitted_at,
        job=job_id,
        queue=row.queue,
        command=row.ticket,
        actor=row.actor,
        resources=row.resources,
        members=row.members,
        priority=row.priority,
        labels=row.labels,
        session=row.session,
        preemptible=row.preemptible,
        max_wait_ms=None if row.expires_at is None else row.expires_at - row.submitted_at,
        time_limit_ms=row.time_limit_ms,
        usual_runtime_ms=row.expected_runtime_ms or UNSET,
        at_front=row.arrival < 0,
        holder=row.holder,
        name=row.name,
        **fields_set(row.later),
    )
    job = ledger.new_job(
        state.queues.get(row.queue) or tree.ensure_queue(state, row.queue), enqueued, state.config
    )
    job.attempt, job.paused = row.attempt, Paused(None, state.at) if row.paused else None
    return job


def _add_jobs(state: State, found: dict[str, views.JobRow]) -> None:
    # Runs come last and by their start, each with a seq that puts it after every arrival.
    state.seq = max([state.seq, *(abs(row.arrival) for row in found.values())])
    for job_id, row in sorted(
        found.items(), key=lambda it: (it[1].run.admitted_at if it[1].run else 0, it[1].arrival)
    ):
        job = _job(state, job_id, row)
        if run := row.run:
            state.seq += 1
            held = [place for place in run.places if place.node in state.nodes]
            job.run = Run(run.token, state.seq, run.admitted_at, run.places, held, run.started_at, run.stop)
            job.shape = job.shape.at(len(run.places), row.flavor)
            if not held or len(held) < len(run.places):  # it is about to be evicted, as its node has gone
                continue
        if state.accounts.active or job.limits or job.paused:
            gate.enrol(state, job)
        ledger.add_job(state, job)
        if job.run is None:
            ledger.add_waiting(state, job)
        else:
            ledger.add_run(state, job, job.run)
            if job.run.stop:
                ledger.mark_stopping(state, job)


class _Start(NamedTuple):
    at: int
    queue: str
    job: str


def _add_rates(link: Link, state: State) -> None:
    """No row says when the starts were that a rate counts. The running jobs and the log's end do."""
    names = list(state.accounts.by_key)
    found = zip(names, link.call("HMGET", keys.view(views.LIMITS), *names) if names else (), strict=True)
    limits = {key: rows.decode_row(data, views.LimitRow) for key, data in found if data}
    spent = {key: round(row.spent * ONE) for key, row in limits.items() if row.spent}
    spends: dict[str, list[Spend]] = {}
    if spent or any(queue.settings.rate for queue in state.queues.values()):
        entries = link.call("XREVRANGE", keys.LOG, "+", "-", "COUNT", _LATEST_EVENTS)
        events = list(decode_page([fields[1] for _, fields in reversed(entries)]))
        starts = {_Start(it.at, it.queue, it.job) for it in events if isinstance(it, e.JobAdmitted)}
        starts |= {
            _Start(it.run.admitted_at, it.shape.queue.name, it.id) for it in state.jobs.values() if it.run
        }
        for start in sorted(starts):
            if (leaf := state.queues.get(start.queue)) and (rate := leaf.settings.rate):
                leaf.starts.append(start.at)
                if len(leaf.starts) > rate.starts:
                    leaf.starts.popleft()
        spends = _spends(state, spent, sorted(starts, reverse=True), events)
    retries = {row.first: Retry(0, []) for row in limits.values() if row.retrying and row.first}
    for key, row in limits.items():
        if row.retrying and row.first:
            retries[row.first].keys.append(key)
    regroup.restore_accounts(state, spends, retries)


def _spends(
    state: State, spent: dict[str, int], starts: Iterable[_Start], events: list[e.Event]
) -> dict[str, list[Spend]]:
    """Each key's `spent`, shared out among the newest starts. The rest is as late as it can have been."""
    named = {it.job: it.limits or None for it in events if isinstance(it, e.JobEnqueued)}
    named |= {job.id: job.limits for job in state.jobs.values()}
    dated: dict[str, list[tuple[int, int]]] = {key: [] for key in spent}
    unknown_at = events[0].at if events else state.at
    for start in starts:
        if start.job not in named:
            unknown_at = max(unknown_at, start.at)
        if leaf := state.queues.get(start.queue):
            for key, cost in gate.costs_of(named.get(start.job), leaf.settings).items():
                if part := min(spent.get(key, 0), round(cost * ONE)):
                    spent[key] -= part
                    dated[key].append((start.at, part))
    return {
        key: [Spend(seq, *it) for seq, it in enumerate(sorted([*parts, (unknown_at, spent[key])])) if it[1]]
        for key, parts in dated.items()
    }
