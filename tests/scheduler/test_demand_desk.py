"""When the leader answers a question about demand."""

from admitq.events import commands as c
from admitq.scheduler import demand_desk
from admitq.scheduler.demand_desk import DemandDesk
from support.scenarios import Desk


def asked(desk, now):
    desk.ask("q", now)
    return [answer for _, answer in desk.answers(now)]


def test_it_lets_the_pass_go_first_but_does_not_wait_for_ever():
    pool = Desk()
    pool.join(cpu=1)
    desk = DemandDesk(pool.core)
    pool.core.handle(c.Enqueue(id="a", job="a", queue="default"))
    assert asked(desk, 0) == []
    pool.core.schedule()
    assert [answer.demand.wanted for _, answer in desk.answers(1)] == [{}]

    pool.core.handle(c.Enqueue(id="b", job="b", queue="default"))
    assert asked(desk, 2) == []
    assert [answer.demand.wanted for answer in asked(desk, 600)] == [{"cpu": 1}] * 2


def test_a_large_pool_is_counted_once_a_second_but_its_idle_nodes_are_always_fresh(monkeypatch):
    monkeypatch.setattr(demand_desk, "_LARGE", 0)
    pool = Desk()
    desk = DemandDesk(pool.core)
    pool.enqueue("a", gpu=1)
    asked(desk, 0)
    pool.enqueue("b", gpu=1)
    pool.join(cpu=1)
    (soon,), (later,) = asked(desk, 999), asked(desk, 1000)
    assert (soon.demand.jobs, soon.demand.idle_nodes, later.demand.jobs) == (1, ["n"], 2)


def test_a_fault_in_the_count_refuses_only_the_question(monkeypatch):
    monkeypatch.setattr(demand_desk, "demand", lambda *_: 1 / 0)
    pool = Desk()
    pool.wait(0)
    assert [answer.reason for answer in asked(DemandDesk(pool.core), 0)] == ["internal_error"]
