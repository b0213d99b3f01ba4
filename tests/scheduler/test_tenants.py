"""A queue for each customer: idle ones go, and making one costs the same however many there are."""

import sys
from itertools import product

import pytest

from admitq.events import commands as c
from admitq.events import limits
from admitq.events.config import NodeConfig
from admitq.events.snapshot import take_snapshot
from support.scenarios import Desk, job, simulate


@pytest.fixture
def two_idle(monkeypatch):
    monkeypatch.setattr(limits, "IDLE_QUEUES", 2)


def desk_with_node(**config):
    desk = Desk(**config)
    desk.join(cpu=4)
    return desk


def use(desk, *queues):
    """Runs one job in each, and returns the queues that were dropped."""
    dropped = []
    for queue in queues:
        desk.enqueue("j", queue)
        desk.finish("j")
        dropped += [event.queue for event in desk.events[1:]]
    return dropped


def test_the_queue_that_was_used_longest_ago_goes_with_its_empty_parents(two_idle):
    desk = desk_with_node()
    assert use(desk, "a/b/c", "x", "a/b/c", "y") == ["x"]
    assert use(desk, "z") == ["a/b/c", "a/b", "a"]
    assert {event.v for event in desk.events[1:]} == {2}
    assert list(desk.state.queues) == ["y", "z"]
    assert desk.state.dropped_totals.finished == 3


def test_declared_paused_busy_and_holding_queues_stay(two_idle):
    desk = desk_with_node(queues={"named": {}, "t/*": {"session_grace": 60}})
    use(desk, "named", "paused")
    desk.request(c.Pause, queue="paused")
    desk.enqueue("large", "busy", cpu=100)
    desk.enqueue("turn", "t/held", session="chat")
    desk.finish("turn")
    assert use(desk, "1", "2", "3", "4") == ["1", "2"]
    desk.wait(60)
    desk.request(c.Pause, queue="paused", paused=False)
    use(desk, "5", "6")
    assert set(desk.state.queues) == {"named", "t", "busy", "5", "6"}


def test_a_dropped_queue_gives_back_its_templates_quota_and_keep(two_idle):
    desk = desk_with_node(queues={"t/*": {"quota": {"cpu": 1}, "keep": {"cpu": 1}}})
    use(desk, "t/a", "t/b")
    assert desk.state.queues["t"].quota == {"cpu": 2000}
    use(desk, "x")
    assert desk.state.queues["t"].quota == {"cpu": 1000}
    assert "job_admitted" in desk.enqueue("large", "x", cpu=3)


def test_a_dropped_queue_does_not_escape_its_rate(two_idle):
    desk = desk_with_node(queues={"t/*": {"rate": "1/h"}})
    assert use(desk, "t/a", "t/b", "t/c") == ["t/a"]
    desk.enqueue("again", "t/a")
    assert desk.why("again").reason == "rate"
    assert "job_admitted" in desk.wait(3600)


def test_idle_queues_give_way_at_the_limit_of_queues(monkeypatch):
    monkeypatch.setattr(limits, "QUEUES", 2)
    desk = desk_with_node()
    use(desk, "idle")
    desk.enqueue("1", "a")
    assert desk.enqueue("2", "b") == ["queue_dropped", "job_enqueued", "job_admitted"]
    assert desk.enqueue("3", "c") == ["job_rejected"]


def lines_run(action):
    count = 0

    def trace(frame, kind, value):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize(
    ("entitlement", "limit"), [*product(["quota", "fair-share"], ["max", "quota"]), ("quota", "keep")]
)
def test_making_and_dropping_a_queue_takes_the_same_steps_among_many(entitlement, limit, monkeypatch):
    template = {limit: {"cpu": 2 if limit == "max" else 0.001}}

    def steps(others):
        monkeypatch.setattr(limits, "IDLE_QUEUES", others)
        core = desk_with_node(pool={"entitlement": entitlement}, queues={"t/*": template}).core

        def visit(tenant):
            core.handle(c.Enqueue(id=f"e{tenant}", job="j", queue=f"t/{tenant}"))
            core.schedule()
            core.handle(c.Finish(job="j", token=core.state.jobs["j"].run.token, outcome="finished"))
            core.schedule()

        for tenant in range(others + 1):
            visit(tenant)
        return lines_run(lambda: visit("new"))

    assert steps(400) == steps(40)


def _enqueue(desk):
    desk.core.handle(c.Enqueue(id="late", job="late", queue="t/0"))


def _join(desk, name, cpu, queues=()):
    spec = NodeConfig(resources={"cpu": cpu}, queues=list(queues))
    desk.core.handle(c.Join(id=name, node=name, agent=name, spec=spec, format=2))


CHANGES = {
    "time passes": lambda desk: (desk.core.move_to(desk.core.now + 60_000), _enqueue(desk)),
    "a like node joins": lambda desk: _join(desk, "twin", 4),
    "a larger node joins": lambda desk: _join(desk, "large", 6),
    "a tenant is paused": lambda desk: desk.core.handle(c.Pause(id="p", queue="t/9", paused=True)),
    "a job comes": _enqueue,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_the_same_steps_among_many_tenants_that_wait(change):
    def steps(tenants):
        # Three nodes have room that is of no use.
        desk = desk_with_node(queues={"t/*": {"max": {"cpu": 2}}}, nodes={"held": {"resources": {"cpu": 1}}})
        _join(desk, "idle", 1, ["other/*"])
        _join(desk, "leaving", 1)
        desk.request(c.Drain, node="leaving", draining=True)
        for tenant in range(tenants):
            desk.core.handle(c.Enqueue(id=f"e{tenant}", job=f"j{tenant}", queue=f"t/{tenant}"))
        desk.core.schedule()
        assert desk.core.state.root.running == 4
        return lines_run(lambda: (CHANGES[change](desk), desk.core.schedule()))

    glance = 2 if "node" in change else 0  # at each queue, for whether it runs anything
    assert steps(160) - steps(40) == 120 * glance


def test_among_many_tenants_the_least_recent_use_goes_first_however_long_ago_it_was():
    # The first used most, but so long before that less is left of it.
    used = [job("a", "t/a", runs=40, at=0), job("b", "t/b", runs=10, at=50), job("c", "t/c", runs=20, at=60)]
    again = [job("wall", "t/wall", runs=900, at=80), *(job(f"{n}2", f"t/{n}", runs=1, at=90) for n in "cba")]
    queues = {f"u/{n}": {} for n in range(40)}
    outcome = simulate(*used, *again, cpu=1, queues=queues, half_life=5, until=2000)
    assert [name for name in sorted(outcome.starts, key=outcome.starts.get) if name.endswith("2")] == [
        "a2",
        "b2",
        "c2",
    ]


def test_a_short_half_life_on_the_pool_goes_with_long_ones_on_many_queues():
    queues = {f"q{n}": {"half_life": "7d"} for n in range(40)}
    jobs = [job(name, name, runs=100, count=2) for name in queues]
    outcome = simulate(*jobs, cpu=1, queues=queues, half_life=1, until=10_000)
    assert set(outcome.states.values()) == {"finished"}


COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"


@pytest.mark.parametrize(("declared", "typed"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
@pytest.mark.parametrize(("entry", "queue"), [("{}", "{}"), ("{}/*", "{}/a"), ("t/{}", "t/{}")])
def test_another_unicode_form_of_a_declared_name_is_refused(declared, typed, entry, queue):
    desk = desk_with_node(queues={entry.format(declared): {"max": {"cpu": 1}}})
    assert desk.enqueue("1", queue.format(typed)) == ["job_rejected"]
    assert "Unicode" in desk.refusal.message
    assert "job_admitted" in desk.enqueue("2", queue.format(declared))


def test_the_first_spelling_stands_until_the_config_names_another():
    desk = desk_with_node()
    use(desk, DECOMPOSED)
    assert desk.enqueue("1", COMPOSED) == ["job_rejected"]
    desk.request(c.Apply, config={"queues": {COMPOSED: {"max": {"cpu": 1}}}})
    assert desk.enqueue("2", DECOMPOSED) == ["job_rejected"]
    assert "job_admitted" in desk.enqueue("3", COMPOSED)


@pytest.mark.parametrize("typed", ["\u212aiosk", "\uff2biosk"], ids=["kelvin", "full-width"])
@pytest.mark.parametrize(("entry", "queue"), [("Kiosk", "{}"), ("Kiosk/*", "{}/a")])
def test_a_form_whose_plain_spelling_is_declared_is_refused(typed, entry, queue):
    desk = desk_with_node(queues={entry: {"max": {"cpu": 1}}})
    assert desk.enqueue("1", queue.format(typed)) == ["job_rejected"]
    assert "Unicode" in desk.refusal.message
    assert "job_admitted" in desk.enqueue("2", typed + "s")


@pytest.mark.parametrize("other", ["{}", "{}/a", "{}/*"])
def test_a_config_that_spells_one_name_in_two_forms_is_refused(other):
    desk = desk_with_node()
    desk.request(c.Apply, config={"queues": {COMPOSED: {"max": {"cpu": 1}}, other.format(DECOMPOSED): {}}})
    assert "Unicode" in desk.refusal.message
    assert not desk.core.state.config.queues


def test_a_snapshot_that_remembers_a_dropped_queues_starts_is_format_2(two_idle):
    desk = desk_with_node(queues={"t/*": {"rate": "1/h"}})
    use(desk, "t/a", "t/b")
    assert take_snapshot(desk.state).v == 1
    assert use(desk, "t/c") == ["t/a"]
    assert take_snapshot(desk.state).v == 2
