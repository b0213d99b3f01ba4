"""What holds in every pool. ADMITQ_SEEDS=0:5000 runs more seeds, and a failure names its own."""

import math
import os
from collections import Counter
from itertools import takewhile
from unittest import mock

import msgspec
import pytest

from admitq.events import limits
from admitq.events import schema as e
from admitq.events.codec import decode_event, encode
from admitq.events.evolve import evolve
from admitq.events.invariants import violations
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.events.state import State
from admitq.scheduler.policy import exits, queue_order, victim_search, warm
from admitq.scheduler.policy.budget import Bounds
from admitq.scheduler.policy.claims import Claims
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.job_order import rank
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.room import Room
from support.naive import NaiveCore, NaivePlacement, NaiveSearch
from support.random_pools import (
    BusyPool,
    ClusterPool,
    CrowdedPool,
    LabPool,
    LearningCrowdedPool,
    LearningPool,
    LearningUpdatedPool,
    LearningUserPool,
    LimitedLabPool,
    LimitedPool,
    MaintainedLabPool,
    MaintainedPool,
    RandomPool,
    TenantPool,
    UpdatedLabPool,
    UpdatedPool,
    UserPool,
    new_core,
)

SEEDS = range(*map(int, os.environ.get("ADMITQ_SEEDS", "0:40").split(":")))
seeds = pytest.mark.parametrize("seed", SEEDS)
# Each of these tells a faulty shortcut from a sound one, which few pools do.
RARE_SEEDS = [105, 2224, 3475, 3722, 4264, 5092, 5184, 10591, 10874, 10908, 11242, 11318, 50166, 51317, 51841]


pools = pytest.mark.parametrize("kind", [RandomPool, TenantPool, LabPool, LimitedPool, UserPool])


@pytest.fixture(autouse=True)
def few_idle_queues(request, monkeypatch):
    if request.node.callspec.params.get("kind") is TenantPool:
        monkeypatch.setattr(limits, "IDLE_QUEUES", request.node.callspec.params["seed"] % 4)


def saved(state):
    return encode(take_snapshot(state))


def reloaded(state):
    return restore(msgspec.json.decode(saved(state), type=Snapshot))


def charges(state):
    return {
        (queue, resource): max(queue.load.get(resource, 0), queue.keep.get(resource, 0))
        for queue in (state.root, *state.queues.values())
        for resource in state.supply
    }


@pools
@seeds
def test_no_admission_overruns_a_node_or_a_max_and_gangs_are_whole(kind, seed):
    pool = kind(seed)
    for _ in pool.steps():
        assert violations(pool.state) == []
    state = State()
    for event in pool.log:
        before = charges(state) if isinstance(event, e.JobAdmitted) else None
        evolve(state, event)
        if before is None:
            continue
        shape = state.jobs[event.job].shape
        assert shape.base.members <= len(event.places) == shape.members <= shape.most
        if level := shape.later.within:
            wider = [*takewhile(level.__ne__, state.config.topology or ()), level]
            nodes = [state.nodes[place.node] for place in event.places]
            domains = {
                n.name if level == "node" else tuple(map(n.joined.labels.__getitem__, wider)) for n in nodes
            }
            assert len(domains) == 1
        assert not (shape.queue.paused or state.jobs[event.job].paused)
        for queue in shape.queue.capped:
            load = queue.user_loads[shape.user]
            assert all(
                load[name] <= queue.max_per_user.get(name, math.inf) for name in (*shape.total, "jobs")
            )
        for place in event.places:
            node = state.nodes[place.node]
            assert not node.draining
            assert not {closure.gpu for closure in state.closures.get(node.name, ())} & set(place.devices)
            if (closes_at := state.closing.get(node.name)) is not None:
                assert event.at + (1 if shape.later.resumable else shape.time_limit_ms) <= closes_at
            assert node.flavor == shape.flavor == (event.flavor or "")
            assert node.flavor in (shape.later.flavors or [node.flavor])
            assert node.joined.format > 1 or not shape.later.resumable
            assert node.serves(event.queue)
            assert shape.labels.items() <= node.joined.labels.items()
            assert all(node.space.free[resource] >= 0 for resource in shape.resources)
            assert all(node.space.devices[device] >= 0 for device in place.devices)
        for (queue, resource), charge in charges(state).items():
            assert charge <= max(before[queue, resource], queue.max.get(resource, charge))
    assert saved(state) == saved(pool.state)


@pools
@seeds
def test_a_snapshot_and_the_events_after_it_give_the_live_state(kind, seed):
    pool = kind(seed)
    copies = [reloaded(pool.state) for step, _ in enumerate(pool.steps()) if step % 20 == 10]
    for state in copies:
        assert violations(state) == []
        for event in pool.log[state.seq :]:
            evolve(state, decode_event(encode(event)))
        assert saved(state) == saved(pool.state)


@pools
@seeds
def test_a_scheduler_that_keeps_restarting_decides_like_one_that_never_does(kind, seed):
    pool = kind(seed, [new_core(), new_core()])
    for step, _ in enumerate(pool.steps()):
        if step % 3 == 0:
            pool.cores[1] = new_core(state=reloaded(pool.state))
            pool.cores[1].move_to(pool.cores[0].now)
            pool.schedule()
    assert saved(pool.cores[1].state) == saved(pool.state)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(RandomPool, seed) for seed in (*SEEDS, *RARE_SEEDS)]
    + [
        (kind, seed)
        for kind in (CrowdedPool, TenantPool, LabPool, LimitedPool, UserPool, LimitedLabPool)
        for seed in SEEDS
    ]
    + [((MaintainedPool, MaintainedLabPool)[seed % 2], seed) for seed in (*SEEDS, 135)]
    + [(BusyPool, seed) for seed in (*SEEDS[: len(SEEDS) // 4], 13, 27, 36, 165)]
    + [(ClusterPool, seed) for seed in (*SEEDS[: len(SEEDS) // 10], 8, 17, 50, 56, 97)],
)
def test_indexes_and_shortcuts_change_no_decision(kind, seed, monkeypatch):
    monkeypatch.setattr(queue_order, "_FEW_QUEUES", 32 * (seed % 2))
    monkeypatch.setattr(warm, "_FEW", 0)
    monkeypatch.setattr(victim_search, "_NODES_BEFORE_BOUNDING", 0)
    monkeypatch.setattr(victim_search, "_CANDIDATES_BEFORE_LISTING", 0)
    monkeypatch.setattr(victim_search, "_SORTED_ON_THE_SPOT", 3)
    always_sorted = mock.patch.object(victim_search, "_SORTED_ON_THE_SPOT", math.inf)
    monkeypatch.setattr(NaiveSearch, "best", always_sorted(NaiveSearch.best))
    monkeypatch.setattr(exits, "_UNREAD_CHANGES", 4096 if seed % 3 else 2)
    pool = kind(seed, [new_core(), new_core(bounds=Bounds()), new_core(NaiveCore)])
    for _ in pool.steps():
        assert {core.state.seq for core in pool.cores} == {pool.state.seq}


@seeds
def test_no_start_or_eviction_falls_due_before_the_scheduler_wakes(seed):
    pool = (RandomPool, CrowdedPool, LabPool)[seed % 3](seed)
    core = pool.cores[0]
    for _ in pool.steps(40):
        seq = None
        while seq != pool.state.seq:
            seq = pool.state.seq
            pool.schedule()
        # A reservation binds by rank, and ranks drift with time alone.
        if not any(reservation.kind == "reservation" for reservation in pool.state.reservations.values()):
            later = new_core(state=reloaded(pool.state))
            later.move_to((core.next_wake or core.now + 100_000) - 1)
            later.schedule()
            assert later.events == []


def contents(indexes):
    queues, pruning = indexes.state.queues.values(), indexes.pruning
    pruning._catch_up()
    return {
        "order": {
            parent: [entry[1:] for entry in ranked]
            for parent, ranked in indexes.queue_order.children.items()
            if ranked
        },
        "entitled": {queue: +Counter(indexes.entitlements.of(queue)) for queue in queues},
        "borrowing": pruning.borrowing(),
        "startable": pruning._startable,
        "evicting": set(filter(pruning.may_evict, queues)) if pruning.settled() else None,
    }


@pools
@seeds
def test_each_pass_finds_the_kept_indexes_equal_to_new_ones(kind, seed, monkeypatch):
    """A stale entry changes a decision too rarely for the naive pass to show it."""
    refresh = Indexes.refresh

    def checked(kept, now, *, skip_rated):
        new = Indexes(kept.state, now=now)
        for indexes in (kept, new):
            refresh(indexes, now, skip_rated=skip_rated)
        assert contents(kept) == contents(new)

    monkeypatch.setattr(Indexes, "refresh", checked)
    for pool_seed in range(3 * seed, 3 * seed + 3):
        for _ in kind(pool_seed).steps():
            pass


@pytest.mark.parametrize("kind", [RandomPool, LabPool, LimitedLabPool])
@pytest.mark.parametrize("seed", [*SEEDS, 240])  # that one has a warm job in a strict queue
def test_passes_on_a_tiny_budget_end_and_leave_nothing_undone(kind, seed):
    pool = kind(seed, [new_core(bounds=Bounds(events_per_pass=2, blocked_per_leaf=2, candidates_per_pass=2))])
    for _ in pool.steps(40):
        seq = None
        while seq != pool.state.seq:
            seq = pool.state.seq
            pool.schedule()
        if pool.state.reservations:
            continue  # a tour may have given one to a job of a lower rank
        unhurried = new_core(state=reloaded(pool.state))
        unhurried.move_to(pool.cores[0].now)
        unhurried.schedule()
        assert [event for event in unhurried.events if isinstance(event, e.JobAdmitted)] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_claims_that_are_kept_between_passes_plan_the_same_pool_as_new_ones(seed, monkeypatch):
    resume = Claims.resume

    def planned(claims):
        room, state = claims.planned, claims.planned.state
        loads = [+Counter(room.load(queue)) for queue in (state.root, *state.queues.values())]
        return loads, [room.space(name).free for name in state.nodes], set(claims.places)

    def checked(kept):
        resume(kept)
        new = Claims(state := kept.planned.state, Placement(state))
        for owner in kept.places:
            new.planned.shift(kept.shapes[owner], kept.places[owner], 1)
        claimed = [promise for promise in state.reservations.values() if promise.kind == "claim"]
        new.places = {state.jobs[claim.job]: [] for claim in claimed}
        assert (planned(kept), kept.made) == (planned(new), [claim.seq for claim in claimed])

    monkeypatch.setattr(Claims, "resume", checked)
    kind = (CrowdedPool, RandomPool, LimitedLabPool, UpdatedPool)[seed % 4]
    pool = kind(seed, [new_core(bounds=Bounds(claims_per_pass=0))])
    for _ in pool.steps(40):
        assert violations(pool.state) == []


def root_cause(pool, job):
    """Follow a job to the one that it waits for."""
    state = pool.state
    for _ in state.jobs:
        answer = pool.cores[0].explain(job)
        ahead = [account.order[0][1] for account in job.keys.costs if account.order] if job.keys else []
        if answer.reason == "limit" and (first := set(ahead) - {job.id}):
            job = state.jobs[min(first)]
        elif answer.reason == "behind":
            job = state.jobs[answer.by]
        else:
            return answer
    raise AssertionError("jobs wait for each other")


@pools
@seeds
def test_with_no_arrivals_evictions_end_and_all_that_can_fit_finishes(kind, seed):
    pool = kind(seed)
    state = pool.state
    for _ in pool.steps(40):
        pass
    pool.settle()
    while state.root.running:
        pool.end(pool.chance.choice([job for job in state.jobs.values() if job.run]), "finished")
        pool.settle()
    for job in list(state.jobs.values()):
        answer = root_cause(pool, job)
        above_a_limit = answer.reason == "limit" and "more than all of it" in answer.message
        assert above_a_limit or answer.reason in ("no_node", "queue_max", "user_max", "paused", "protected")
    assert all(account.waiting for account in state.accounts.by_key.values())
    assert not state.root.running
    assert not state.holds
    assert Counter(reservation.kind for reservation in state.reservations.values())["claim"] == 0


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 5])
def test_all_that_holds_too_while_jobs_are_updated(seed, monkeypatch):
    kind = (UpdatedPool, UpdatedLabPool)[seed // 2 % 2]
    test_no_admission_overruns_a_node_or_a_max_and_gangs_are_whole(kind, seed)
    test_a_snapshot_and_the_events_after_it_give_the_live_state(kind, seed)
    test_a_scheduler_that_keeps_restarting_decides_like_one_that_never_does(kind, seed)
    test_passes_on_a_tiny_budget_end_and_leave_nothing_undone(kind, seed)
    test_with_no_arrivals_evictions_end_and_all_that_can_fit_finishes(kind, seed)
    test_indexes_and_shortcuts_change_no_decision(kind, seed, monkeypatch)
    test_each_pass_finds_the_kept_indexes_equal_to_new_ones(kind, seed, monkeypatch)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_all_that_holds_too_while_nodes_close_and_open(seed):
    kind = (MaintainedPool, MaintainedLabPool)[seed // 4 % 2]
    test_no_admission_overruns_a_node_or_a_max_and_gangs_are_whole(kind, seed)
    test_a_snapshot_and_the_events_after_it_give_the_live_state(kind, seed)
    test_a_scheduler_that_keeps_restarting_decides_like_one_that_never_does(kind, seed)
    test_with_no_arrivals_evictions_end_and_all_that_can_fit_finishes(kind, seed)
    test_every_waiting_job_has_a_true_reason(kind, seed)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 10])
def test_all_that_holds_too_under_the_rules_that_learn(seed, monkeypatch):
    kind = (LearningPool, LearningCrowdedPool, LearningUserPool, LearningUpdatedPool)[(seed + seed // 4) % 4]
    test_no_admission_overruns_a_node_or_a_max_and_gangs_are_whole(kind, seed)
    test_a_snapshot_and_the_events_after_it_give_the_live_state(kind, seed)
    test_a_scheduler_that_keeps_restarting_decides_like_one_that_never_does(kind, seed)
    test_passes_on_a_tiny_budget_end_and_leave_nothing_undone(kind, seed)
    test_with_no_arrivals_evictions_end_and_all_that_can_fit_finishes(kind, seed)
    if kind in (LearningPool, LearningCrowdedPool):
        test_every_waiting_job_has_a_true_reason(kind, seed)
    test_indexes_and_shortcuts_change_no_decision(kind, seed, monkeypatch)


def is_true(answer, job, state, now):
    shape, leaf, by = job.shape, job.shape.queue, state.jobs.get(answer.by)
    placement, room = NaivePlacement(state, now=now), Room(state)
    unheld = room.without(hold.job for hold in state.holds.values())
    empty = unheld.without(other for other in state.jobs.values() if other.run)
    rate, reservation = leaf.settings.rate, state.reservations.get(job.id)
    variants = [shape.at(shape.members, flavor) for flavor in placement.accepted(shape)]
    possible = placement.variants(shape) or variants
    return {
        "paused": lambda: leaf.paused,
        "rate": lambda: sum(at > now - rate.window_ms for at in leaf.starts) >= rate.starts,
        "no_node": lambda: not any(placement.place(each, empty) for each in variants),
        "no_room": lambda: not all(placement.place(each, room) for each in possible),
        "queue_max": lambda: not all(map(room.allows, possible)),
        "kept": lambda: state.keeps and not all(map(room.allows, possible)),
        "held": lambda: state.holds and any(placement.place(each, unheld) for each in possible),
        "protected": lambda: not shape.preemptible,
        "preempting": lambda: reservation.kind == "claim",
        "reserved": lambda: answer.by in state.reservations and by is not job,
        "behind": lambda: by.shape.queue is not leaf or rank(by, now) < rank(job, now),
    }[answer.reason]()


@pytest.mark.parametrize("kind", [RandomPool, LabPool])
@seeds
def test_every_waiting_job_has_a_true_reason(kind, seed):
    pool = kind(seed, [new_core(bounds=Bounds(blocked_per_leaf=2) if seed % 2 else None)])
    core = pool.cores[0]
    for step, _ in enumerate(pool.steps(40)):
        for job in list(pool.state.jobs.values()) if step % 4 == 3 else ():
            answer = core.explain(job)
            assert answer.message.endswith(".")
            assert "None" not in answer.message
            assert answer.state == ("running" if job.run else "waiting")
            assert job.run or is_true(answer, job, pool.state, core.now), answer
