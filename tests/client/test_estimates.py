"""When waiting jobs are expected to start."""

import json
import os
from types import SimpleNamespace

import fakeredis
import pytest

from admitq.client import estimates, sketch
from admitq.client.jobs import job_info
from admitq.events import commands as c
from admitq.events import views
from admitq.events.codec import encode
from admitq.events.config import NodeConfig
from admitq.events.invariants import violations
from admitq.events.options import Options
from admitq.events.store import keys
from admitq.events.store.link import Link
from support.dashboards import visitor
from support.pool import LivePool, wait_for
from support.random_pools import MixedPool, RandomPool, UpdatedLabPool, new_core

MINUTE = 60_000


def published(state, events=()):
    """What a scheduler would have left in Redis."""
    redis = fakeredis.FakeRedis(server=fakeredis.FakeServer())
    for table, name, row in views.all_rows(state):
        redis.hset(keys.view(table), name, row)
    for event in events:
        redis.xadd(keys.LOG, {"event": encode(event)}, id=f"{event.seq}-0")
    for job in state.jobs.values():
        if job.run is None:
            redis.rpush(f"rq:queue:{job.shape.queue.name}", job.id)
    return Link(redis)


class Pool:
    def __init__(self, cpu=1, queues=(), **config):
        self.core = new_core()
        self.core.handle(c.Apply(id="config", config=config))
        spec = NodeConfig(resources={"cpu": cpu}, queues=list(queues))
        self.core.handle(c.Join(id="join", node="n", agent="a", spec=spec, ordered=bool(queues), format=2))

    def add(self, *jobs, queue="q", minutes=None, **options):
        for job in jobs:
            limit = minutes and minutes * MINUTE
            self.core.handle(
                c.Enqueue(id=job, job=job, queue=queue, options=Options(**options), time_limit_ms=limit)
            )
            self.core.schedule()

    def finish(self, job, minute):
        self.core.move_to(minute * MINUTE)
        self.core.handle(c.Finish(job=job, token=self.core.state.jobs[job].run.token, outcome="finished"))
        self.core.schedule()

    def starts(self, minute=0):
        state = self.core.state
        now = max(minute * MINUTE, state.at)
        found = estimates.starts_in(sketch.sketch(published(state, self.core.events), state.seq, now), now)
        return {job: at / MINUTE for job, at in found.items()}


def test_a_job_takes_its_usual_time_else_its_limit_else_ten_minutes():
    pool = Pool()
    pool.add("past", name="fit")
    pool.finish("past", 3)
    pool.add("usual", name="fit", minutes=60)
    pool.add("limited", minutes=20)
    pool.add("unknown", "last")
    assert pool.starts() == {"limited": 6, "unknown": 26, "last": 36}


def test_a_job_that_outlives_its_expectation_is_given_twice_as_long():
    pool = Pool()
    pool.add("long", "next")
    assert pool.starts(minute=25) == {"next": 40}


def test_a_job_that_cannot_start_has_no_estimate():
    pool = Pool()
    pool.add("running")
    pool.add("wide", resources={"cpu": 2})
    pool.add("impatient", max_wait_ms=MINUTE)
    pool.add("shut", queue="closed")
    pool.add("paused", "fine")
    pool.core.handle(c.Pause(id="pause", queue="closed"))
    pool.core.handle(c.Update(id="update", job="paused", paused=True))
    assert pool.starts() == {"fine": 10}


def test_a_max_and_a_named_limit_count():
    pool = Pool(8)
    pool.core.handle(
        c.Apply(id="max", config={"queues": {"small": {"max": {"cpu": 1}}}, "limits": {"db": {"running": 1}}})
    )
    pool.add("a", "b", queue="small", minutes=5)
    pool.add("x", "y", limits={"db": 1}, minutes=7)
    assert pool.starts() == {"b": 5, "y": 7}


@pytest.mark.parametrize(
    ("config", "options"),
    [({"pool": {"rate": "2/1h"}}, {}), ({"limits": {"api": {"rate": "2/1h"}}}, {"limits": {"api": 1}})],
)
def test_a_rate_counts_the_starts_of_jobs_that_have_ended(config, options):
    pool = Pool(**config)
    pool.add("a", "b", "c", "d", **options)
    pool.finish("a", 4)
    pool.finish("b", 5)
    assert pool.starts() == pytest.approx({"c": 60, "d": 70}, abs=0.1)


def test_a_preemption_that_is_still_to_come_counts():
    pool = Pool(pool={"preempt": "lower", "min_runtime": "5m", "stop_grace": "1m"})
    pool.add("low", minutes=600)
    pool.add("urgent", priority=1)
    assert pool.starts() == {"urgent": 6}


def test_an_ordered_node_serves_its_first_queue_first():
    pool = Pool(queues=("high", "low"))
    pool.add("running", queue="high")
    pool.add("early", queue="low")
    pool.add("late", queue="high")
    assert pool.starts() == {"late": 10, "early": 20}


def test_the_play_stops_at_its_depth(monkeypatch):
    monkeypatch.setattr(estimates, "DEPTH", 2)
    pool = Pool()
    pool.add(*"abcde")
    assert pool.starts() == {"b": 10, "c": 20}


def test_of_a_deep_backlog_only_the_front_is_read_and_trusted(monkeypatch):
    monkeypatch.setattr(sketch, "MOST_WAITING", 2)
    pool = Pool()
    pool.add(*"abcdefgh")
    assert pool.starts() == {"b": 10, "c": 20, "d": 30, "e": 40}
    pool.core.move_to(1)
    pool.add("urgent", priority=1)
    assert pool.starts() == {}


@pytest.mark.parametrize("kind", [RandomPool, MixedPool, UpdatedLabPool])
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("ADMITQ_SEEDS", "0:4").split(":"))))
def test_any_pool_is_sketched_soundly_and_can_be_played(kind, seed):
    pool = kind(seed)
    for step, _ in enumerate(pool.steps()):
        if step % 20 == 19:
            state, now = pool.state, pool.cores[0].now
            copy = sketch.sketch(published(state, pool.log[-20:]), state.seq, now)
            assert violations(copy.state) == []
            assert copy.state.root.waiting == state.root.waiting
            for job, at in estimates.starts_in(copy, now).items():
                assert state.jobs[job].run is None
                assert at >= now


def test_a_costly_answer_is_kept_for_the_jobs_that_it_knew_of(monkeypatch):
    pool = Pool()
    pool.add("running", "next")
    link, plays, clock = published(pool.core.state), [], iter(range(10, 1000, 10))
    monkeypatch.setattr(estimates.lease, "leader", lambda link: "scheduler")
    monkeypatch.setattr(estimates, "read_head", lambda link: SimpleNamespace(seq=next(clock)))
    monkeypatch.setattr(estimates, "sketch", lambda *args: plays.append(args) or sketch.sketch(*args))
    monkeypatch.setattr(estimates, "_COSTLY_S", 0)
    monkeypatch.setattr(estimates, "_KEPT_FOR_COST", 10**6)
    monkeypatch.setattr(link, "now_ms", clock.__next__)
    job = job_info("next", views.job_row(pool.core.state.jobs["next"]))
    for submitted_at, count in ((1, 1), (1, 1), (25, 2)):
        job.submitted_at = submitted_at
        assert [it.expected_start for it in estimates.with_starts(link, [job])] == [10 * MINUTE]
        assert len(plays) == count


def test_every_reader_gives_the_estimate(tmp_path):
    with LivePool(tmp_path) as pool:
        pool.start(n1="cpu=1")
        client, http = pool.client, visitor(pool.url)
        first = client.submit(["sleep", "60"], time_limit="30m")
        second = client.submit(["true"])
        began = wait_for(lambda: (job := client.job(first)) and job.admitted_at)
        wait_for(lambda: client.job(second))
        expected = began + 30 * MINUTE
        assert [job.expected_start for job in client.jobs()] == [None, expected]
        assert client.job(second).expected_start == client.find(second).expected_start == expected
        assert json.loads(pool.cli("jobs", "--json").stdout)[1]["expected_start"] == expected
        assert client.why(second).expected_start == expected
        assert "min (an estimate)." in pool.cli("why", second).stdout
        assert "min (an estimate)." in next(line for line in client.follow(second) if "waits" in line)
        assert http.get("/api/jobs?state=waiting").json()["jobs"][0]["expected_start"] == expected
        assert http.get(f"/api/jobs/{second}").json()["why"]["expected_start"] == expected
        assert "an estimate" in http.get(f"/jobs/{second}").text
        assert "in about" in http.get("/jobs").text
        client.cancel([second, first])
