"""`order = "short-first"` and `backfill = "expected"`: the rules that go by how long jobs have taken."""

import msgspec
import pytest

from admitq.events import commands as c
from admitq.events.codec import encode
from admitq.events.config_parser import parse_config
from admitq.events.errors import InputError
from admitq.events.formats import config_format
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.scheduler.core import Core
from support.scenarios import Desk, job, simulate

SHORT_FIRST = {"order": "short-first"}


def named(name, kind, **fields):
    return job(name, **fields) | {"name": kind}


def history(**runtimes):
    """One run of each kind, all over by 100."""
    return [named(f"first-{kind}", kind, runs=runs) for kind, runs in runtimes.items()]


def order_of(*jobs, **pool):
    """Of these jobs, which come while the only CPU is busy from 100 to 900."""
    past = [*history(quick=1, slow=50), job("busy", at=100, runs=800)]
    starts = simulate(*past, *jobs, cpu=1, until=2000, **SHORT_FIRST | pool).starts
    return sorted((it["id"] for it in jobs), key=starts.get)


@pytest.mark.parametrize(
    ("quick_at", "pool", "first"),
    [
        (689, {}, "quick"),
        (690, {}, "slow"),  # 200 + 10 * 50 against 690 + 10 * 1
        (249, {"max_delay": 60}, "quick"),
        (250, {"max_delay": 60}, "slow"),
        (201, {"max_delay": 0}, "slow"),
        (201, {"order": "best-effort"}, "slow"),
    ],
)
def test_a_job_stands_later_by_ten_times_its_expected_runtime_and_at_most_max_delay(quick_at, pool, first):
    jobs = named("slow", "slow", at=200, runs=1), named("quick", "quick", at=quick_at, runs=99)
    assert order_of(*jobs, **pool)[0] == first


def test_a_kind_with_no_history_goes_by_its_time_limit_or_ten_minutes():
    limits = {"over": 601, "none": None, "under": 599}
    jobs = [named(name, name, at=200, runs=1, time_limit=limit) for name, limit in limits.items()]
    assert order_of(*jobs) == ["under", "none", "over"]


def test_priority_comes_first():
    jobs = named("quick", "quick", at=200, runs=1), named("slow", "slow", at=201, runs=1, priority=1)
    assert order_of(*jobs) == ["slow", "quick"]


def test_the_user_who_runs_least_comes_first_under_share_users():
    jobs = [
        job("mine", user="ann"),
        job("busy", runs=10, user="cy"),
        job("quick", at=1, runs=1, time_limit=1, user="ann"),
        job("slow", at=1, runs=1, time_limit=100, user="bob"),
        job("fair", at=2, runs=1, time_limit=10, user="bob"),
    ]
    starts = simulate(*jobs, cpu=2, share_users=True, **SHORT_FIRST).starts
    assert (starts["fair"], starts["slow"], starts["quick"]) == (10, 11, 12)


def test_jobs_that_a_named_limit_holds_go_in_that_order_too():
    jobs = [
        job(name, at=at, runs=5, time_limit=limit, limits=["db"])
        for name, at, limit in (("busy", 0, 5), ("slow", 1, 100), ("quick", 2, 10))
    ]
    pool = simulate(*jobs, cpu=9, limits={"db": {"running": 1}}, **SHORT_FIRST)
    assert pool.starts == {"busy": 0, "quick": 5, "slow": 10}


@pytest.mark.parametrize(
    ("cold_at", "warm_kind", "first"), [(8, "slow", "warm"), (4, "slow", "cold"), (4, "quick", "warm")]
)
def test_warmth_is_worth_at_most_boost_limit(cold_at, warm_kind, first):
    limits = {"slow": 100, "quick": 1}
    jobs = [
        job("turn", runs=1, session="S"),
        job("busy", at=1, runs=9),
        job("cold", at=cold_at, runs=1, time_limit=limits["slow"], user="new"),
        job("warm", at=9, runs=1, time_limit=limits[warm_kind], user="new", session="S"),
    ]
    assert simulate(*jobs, cpu=1, boost_limit=5, **SHORT_FIRST).starts[first] == 10


def test_a_job_evicts_no_newer_one_that_stands_ahead_of_it():
    jobs = job("slow", cpu=2, at=1, runs=5, time_limit=100), job("quick", at=2, runs=9, time_limit=9)
    pool = {"cpu": 2, "preempt": "lower-or-newer", "reserve_after": "never"}
    busy = job("busy", runs=4, priority=1)
    assert simulate(busy, *jobs, **pool).evicted == ["quick"]
    assert simulate(busy, *jobs, **pool | SHORT_FIRST).evicted == []


def behind_a_reservation(*later, slow_runs=50, **pool):
    """`big` waits for `a`, which is expected to end at 150."""
    jobs = [
        *history(slow=50, quick=10, middling=60),
        named("a", "slow", at=100, runs=slow_runs, cpu=2),
        named("big", "big", at=101, runs=1, cpu=3),
    ]
    return simulate(*jobs, *later, cpu=3, **{"backfill": "expected"} | pool)


def test_jobs_with_no_time_limits_backfill_by_their_expected_runtimes():
    later = named("long", "middling", at=105, runs=1), named("short", "quick", at=105, runs=10)
    starts = behind_a_reservation(*later).starts
    assert (starts["short"], starts["big"], starts["long"]) == (105, 150, 151)
    assert behind_a_reservation(*later, backfill="limit").starts["short"] == 151


def test_a_wrong_guess_delays_the_owner_and_ends_no_job():
    pool = behind_a_reservation(named("short", "quick", at=105, runs=100))
    assert (pool.starts["big"], pool.states["short"], pool.evicted) == (205, "finished", [])


def test_the_scheduler_wakes_each_time_that_an_awaited_job_outlives_its_expectation():
    # At 150 it is expected to end at 200, and at 200 at 300.
    pool = behind_a_reservation(named("long", "middling", at=105, runs=1), slow_runs=500)
    assert pool.starts["long"] == 200


def test_a_job_that_never_ends_does_not_wake_it_for_ever():
    jobs = job("a", "guessed", cpu=2), job("big", cpu=3), job("s", at=5)
    pool = simulate(*jobs, cpu=3, queues={"guessed": {"backfill": "expected"}}, until=None)
    assert pool.starts == {"a": 0}


def taught(**pool):
    """One CPU is busy, `slow` and then `quick` wait, and their kinds have taken 50 s and 1 s."""
    desk = Desk(pool=pool)
    desk.join(cpu=1)
    for kind, runs in (("slow", 50), ("quick", 1)):
        enqueue(desk, f"first-{kind}", kind)
        desk.wait(runs)
        desk.finish(f"first-{kind}")
    for name in ("busy", "slow", "quick"):
        enqueue(desk, name, name)
    return desk


def enqueue(desk, job_id, name):
    desk.request(c.Enqueue, job=job_id, queue="default", name=name)


@pytest.mark.parametrize(
    ("before", "after", "first"),
    [
        ({}, SHORT_FIRST, "quick"),
        (SHORT_FIRST, {}, "slow"),
        (SHORT_FIRST, SHORT_FIRST | {"max_delay": 0}, "slow"),
    ],
)
def test_a_new_config_reorders_the_jobs_that_wait(before, after, first):
    desk = taught(**before)
    desk.request(c.Apply, config={"pool": after})
    desk.finish("busy")
    assert desk.running == {first}


def test_a_snapshot_keeps_the_order_and_what_was_learnt():
    desk = taught(**SHORT_FIRST)
    desk.state = restore(msgspec.json.decode(encode(take_snapshot(desk.state)), type=Snapshot))
    desk.core = Core(desk.state, lambda: "token")
    enqueue(desk, "later", "quick")
    for ended, started in (("busy", "quick"), ("quick", "later"), ("later", "slow")):
        desk.finish(ended)
        assert desk.running == {started}


def test_why_says_how_much_later_a_job_stands():
    desk = taught(**SHORT_FIRST, max_delay="1h")
    enqueue(desk, "new", "new")
    assert "expected to run for 1 s, so short-first puts it 10 s later" in desk.why("quick").message
    assert "No job like it had finished" in desk.why("new").message
    assert "puts it 1 h later in line, which is `max_delay`." in desk.why("new").message


@pytest.mark.parametrize(
    ("pool", "waited", "promised"),
    [({}, 0, True), ({"backfill": "expected"}, 0, False), (SHORT_FIRST, 9, False), (SHORT_FIRST, 10, True)],
)
def test_why_promises_no_start_that_rests_on_a_guess(pool, waited, promised):
    desk = Desk(pool=pool)
    desk.join(cpu=1)
    desk.enqueue("busy", time_limit_ms=60_000)
    desk.enqueue("next", time_limit_ms=1000)
    desk.wait(waited)
    answer = desk.why("next")
    assert ("should start within" in answer.message) == (answer.expected_at is not None) == promised


def test_the_settings_are_inherited_and_need_format_2_only_when_on():
    config = parse_config(
        {
            "pool": {"max_delay": "1h", "backfill": "expected"},
            "queues": {"a": SHORT_FIRST, "a/b": {"backfill": "limit"}},
        }
    )
    assert config.queue("a/b").settings.delays_up_to_ms == 3_600_000
    assert [bool(config.queue(name).settings.backfill) for name in ("a", "a/b")] == [True, False]
    pools = SHORT_FIRST, {"backfill": "expected"}, {"backfill": "limit", "max_delay": "24h"}
    assert [config_format(parse_config({"queues": {"a": it}})) for it in pools] == [2, 2, 1]


@pytest.mark.parametrize(("key", "value"), [("backfill", True), ("max_delay", -1), ("max_delay", "never")])
def test_a_bad_value_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=f"pool.{key}"):
        parse_config({"pool": {key: value}})
