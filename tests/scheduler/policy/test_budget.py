"""A live pass does a bounded amount of work, whatever the backlog, and the passes come to an end."""

from itertools import count
from unittest import mock

import pytest

from admitq.events import commands as c
from admitq.events.config import NodeConfig
from admitq.events.options import Options
from admitq.events.schema import type_name
from admitq.scheduler.policy.budget import Bounds
from admitq.scheduler.policy.claims import Claims
from admitq.scheduler.policy.job_order import SharedTurns
from admitq.scheduler.policy.turn import Turns
from admitq.scheduler.policy.victim_search import Search
from admitq.scheduler.policy.victims import Victims
from support.random_pools import new_core

BOUNDS = Bounds()


class Pool:
    def __init__(self, cpu, **settings):
        self.core, self._ids = new_core(bounds=BOUNDS), map(str, count())
        self.core.handle(c.Apply(id="config", config={"pool": settings}))
        self.core.handle(c.Join(id="join", node="n", agent="n", spec=NodeConfig(resources={"cpu": cpu})))

    def enqueue(self, queue="a", *, cpu=1, at_front=False, time_limit_ms=None, **options):
        name, options = next(self._ids), Options(resources={"cpu": cpu}, **options)
        fields = {"queue": queue, "options": options, "at_front": at_front, "time_limit_ms": time_limit_ms}
        self.core.handle(c.Enqueue(id=name, job=name, **fields))
        return name

    def settle(self):
        self.core.take_events()
        for _ in range(100):
            self.core.fire_timers()
            self.core.schedule()
            if not self.core.pending:
                return [(type_name(event), event.job) for event in self.core.take_events()]
        raise AssertionError("the passes never end")

    def warm_up(self, session):
        name = self.enqueue(session=session)
        self.settle()
        self.core.handle(c.Finish(job=name, token=self.core.state.jobs[name].run.token, outcome="finished"))

    def calls_in_a_pass(self, kind, method):
        with mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method)) as spy:
            self.core.schedule()
        return spy.call_count


def test_two_stretches_of_a_tour_do_not_take_a_reservation_from_each_other_for_ever():
    pool = Pool(2, share="priority")
    pool.enqueue()
    pool.settle()
    best = pool.enqueue(cpu=2, priority=700)
    pool.enqueue(cpu=2, priority=300)
    pool.settle()
    pool.core.move_to(2000)
    pool.enqueue(cpu=2, priority=700, at_front=True)
    for priority in range(301, 901):
        pool.enqueue(cpu=2, priority=priority)
    pool.enqueue()
    pool.enqueue("b")
    assert pool.settle() == [("reservation_made", best)]


def test_a_now_or_never_job_gets_its_turn_behind_more_blocked_kinds_than_a_pass_tries():
    pool = Pool(3, reserve_after="never")
    pool.enqueue(cpu=2)
    pool.settle()
    for priority in range(1, 20 * BOUNDS.blocked_per_leaf):
        pool.enqueue(cpu=2, priority=priority)
    hurried = pool.enqueue(max_wait_ms=0)
    assert pool.settle() == [("job_admitted", hurried)]


@pytest.mark.parametrize(
    ("alike", "kind", "method"), [(False, Turns, "take"), (True, SharedTurns, "blocked")]
)
def test_warm_jobs_count_against_the_budget(alike, kind, method):
    pool = Pool(3)
    pool.warm_up("A")
    pool.enqueue(cpu=2)
    pool.enqueue(cpu=2)
    pool.enqueue(labels={"fits": "nowhere"})
    pool.settle()
    for index in range(4 * BOUNDS.warm_per_leaf):
        pool.enqueue(cpu=2, session="A", time_limit_ms=1 if alike else 1 + index)
    assert 0 < pool.calls_in_a_pass(kind, method) < 2 * BOUNDS.warm_per_leaf


def test_shielded_jobs_count_against_the_budget_for_searches():
    pool = Pool(BOUNDS.candidates_per_pass, preempt="lower", min_runtime=60)
    for _ in range(BOUNDS.candidates_per_pass):
        pool.enqueue()
    pool.settle()
    for priority in range(1, 20):
        pool.enqueue(priority=priority)
    assert 0 < pool.calls_in_a_pass(Victims, "allowed") <= 2 * BOUNDS.candidates_per_pass


def test_nodes_that_a_search_rules_out_count_against_the_budget():
    pool, nodes = Pool(2, preempt="lower", placement="spread"), BOUNDS.candidates_per_pass // 4
    for name in map(str, range(1, nodes)):
        pool.core.handle(
            c.Join(id=f"join{name}", node=name, agent=name, spec=NodeConfig(resources={"cpu": 2}))
        )
    for priority in [2] * nodes + [0] * nodes:
        pool.enqueue(priority=priority)
    pool.settle()
    for index in range(50):
        pool.enqueue(cpu=2, priority=1, time_limit_ms=1 + index)
    assert nodes <= pool.calls_in_a_pass(Search, "_hopeless") <= 2 * BOUNDS.candidates_per_pass
    assert pool.settle() == []


def test_holds_count_against_the_budget():
    pool = Pool(500, session_grace=60)
    for name in [pool.enqueue(session=f"s{index}") for index in range(500)]:
        pool.settle()
        pool.core.handle(c.Finish(job=name, token=pool.core.state.jobs[name].run.token, outcome="finished"))
    for priority in range(4 * BOUNDS.blocked_per_leaf):
        pool.enqueue(priority=-priority)
    assert 0 < pool.calls_in_a_pass(Turns, "take") < BOUNDS.blocked_per_leaf


def test_a_search_that_is_put_off_deep_in_a_tour_is_made_later():
    pool = Pool(101, preempt="lower")
    pool.enqueue(priority=9)
    for _ in range(100):
        pool.enqueue()
    pool.settle()
    for index in range(2 * BOUNDS.blocked_per_leaf):
        pool.enqueue(cpu=101, priority=5, time_limit_ms=1 + index)
    small = pool.enqueue(priority=5)
    assert pool.settle() == [("eviction_requested", "100"), ("reservation_made", small)]


def test_a_now_or_never_job_gets_its_turn_behind_more_evictions_than_three_passes_make():
    pool = Pool(1001, preempt="lower")
    for _ in range(500):
        pool.enqueue(cpu=2)
    pool.settle()
    for _ in range(500):
        pool.enqueue(cpu=2, priority=1)
    hurried = pool.enqueue(max_wait_ms=0)
    assert pool.settle()[-1] == ("job_admitted", hurried)


def test_of_very_many_claims_a_pass_minds_the_first_and_those_whose_victims_have_gone():
    claims = 2 * BOUNDS.claims_per_pass
    pool = Pool(claims, preempt="lower")
    for priority in (0, 1):
        for _ in range(claims):
            pool.enqueue(priority=priority)
        pool.settle()
    state = pool.core.state
    assert len(state.reservations) == claims
    for kind, method, most in ((Claims, "charge", 0), (Turns, "take", BOUNDS.claims_per_pass + 5)):
        pool.enqueue()
        assert pool.calls_in_a_pass(kind, method) <= most

    # The last in line, whose room those ahead of it may not take.
    last = next(reversed(state.reservations.values()))
    victim = state.jobs[last.victims[0]]
    pool.core.handle(c.Finish(job=victim.id, token=victim.run.token, outcome="requeued"))
    assert pool.settle() == [("job_admitted", last.job)]


def test_a_strict_queue_passes_over_its_warm_jobs_that_fit_no_node_at_no_cost():
    pool = Pool(1, order="strict")
    pool.warm_up("s")
    for _ in range(500):
        pool.enqueue(cpu=2, session="s")
    pool.settle()
    _, warm = pool.enqueue(), pool.enqueue(session="s")
    assert pool.calls_in_a_pass(SharedTurns, "blocked") < 20
    assert [job.id for job in pool.core.state.jobs.values() if job.run] == [warm]
