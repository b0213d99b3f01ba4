"""Named limits on real workers: corrections, retries, what shows them, and faults."""

import asyncio
import json
import math
import signal

import pytest
import rq

import admitq
from support import limit_jobs
from support.dashboards import visitor
from support.pool import LivePool, result_of, wait_for, wait_status

CONFIG = {
    "pool": {"node_timeout": "2s"},
    "limits": {
        "llm/*": {"rate": "1000/h"},
        "fast": {"rate": "3/s"},
        "tenant/*": {"running": 1},
        "order/*": {"in_order": True},
    },
    "queues": {"billed": {"limits": ["llm/billed"]}},
    "nodes": {"slots": {"resources": {"cpu": 4}}},
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("limits")) as pool:
        pool.start(CONFIG | {"pool": {}}, n1="cpu=8")
        yield pool


def spent(pool, key):
    pool.wait_idle()
    return pool.client.limits()[key].spent


def test_a_job_corrects_its_cost_either_way_and_a_mistake_is_named(shared):
    queue = shared.queue().options(limits={"llm/job": 600})
    first, held = (
        queue.enqueue(limit_jobs.charge, "llm/job", -500),
        queue.enqueue(limit_jobs.charge, "llm/job", 0.5),
    )
    shared.queue("billed").enqueue(limit_jobs.charge, "llm/billed", 9, on_success=rq.Callback(print))
    assert [result_of(job).type.name for job in (first, held)] == ["SUCCESSFUL"] * 2
    assert (spent(shared, "llm/job"), spent(shared, "llm/billed")) == (700.5, 10)
    wrong = shared.queue("billed").enqueue(limit_jobs.charge, "llm/job", 1)
    assert "not charged to a limit llm/job; it has llm/billed" in result_of(wrong).exc_string


def test_holders_correct_their_cost(shared):
    with shared.client.admit("billed", limits={"llm/held": 100}) as grant:
        grant.charge("llm/held", -30)
        for key, amount in [
            ("fast", 1),
            (None, 1),
            *(("llm/held", bad) for bad in ("1", math.nan, 10**400, True)),
        ]:
            with pytest.raises(admitq.InputError):
                grant.charge(key, amount)
    with pytest.raises(admitq.InputError, match="inside the `with` block"):
        grant.charge("llm/held", 1)

    async def hold():
        async with admitq.AsyncClient(shared.url) as client, client.admit("q", limits=["llm/held"]) as grant:
            grant.charge("llm/held", 4)

    asyncio.run(hold())
    assert spent(shared, "llm/held") == 75


def test_the_command_line_the_dashboard_and_the_metrics_show_the_keys_in_use(shared, tmp_path):
    key = "tenant/<b>"
    job = shared.queue().options(limits=[key]).enqueue(limit_jobs.wait_at, tmp_path / "gate")
    held = shared.cli("submit", "--limit", key, "--limit", "llm/cli=7", "--", "true").stdout.strip()
    wait_status(job, "started")
    row = json.loads(shared.cli("limits", "--json").stdout)[key]
    assert (row["waiting"], row["running"], row["max_running"]) == (1, 1, 1)
    assert any(key in line and "1 of 1" in line for line in shared.cli("limits").stdout.splitlines())
    http = visitor(shared.url)
    assert "tenant/&lt;b&gt;" in http.get("/").text
    assert "llm/cli=7" in http.get(f"/jobs/{held}").text.partition("<dt>Limits</dt>")[2][:100]
    metrics = http.get("/metrics").text
    assert 'admitq_limit_waiting{limit="tenant/*"} 1.0' in metrics and key not in metrics
    assert 'admitq_limit_fullness{limit="tenant/*"} 1.0' in metrics
    (tmp_path / "gate").touch()
    assert shared.client.wait(held) == 0
    wait_for(lambda: key not in shared.client.limits())


def test_a_key_waits_through_each_kind_of_retry_and_goes_on_after_a_final_failure(shared, tmp_path):
    kinds = {
        "at-once": ({"times": 2}, rq.Retry(2), "aaab"),
        "interval": ({}, rq.Retry(1, 1), "aab"),
        "returned": ({"how": "return"}, None, "aab"),
        "returned-interval": ({"how": "return", "interval": 1}, None, "aab"),
        "returned-final": ({"how": "return", "times": 9}, None, "aab"),
        "crash": ({"how": "crash"}, rq.Retry(1, 1), "aab"),
        "final": ({"times": 9}, rq.Retry(1), "aab"),
    }
    last = []
    for name, (how, retry, _) in kinds.items():
        queue = shared.queue().options(limits=[f"order/{name}"])
        queue.enqueue(limit_jobs.flaky, tmp_path / name, "a", retry=retry, **how)
        last.append(queue.options(priority=9).enqueue(limit_jobs.note, tmp_path / name, "b"))
    for job in last:
        wait_status(job, "finished")
    shared.wait_idle()
    runs = {name: "".join((tmp_path / name).read_text().split()) for name in kinds}
    assert runs == {name: wanted for name, (*_, wanted) in kinds.items()}


def test_a_key_goes_on_when_its_job_is_dropped_between_retries(shared, tmp_path):
    def stock(job):
        return rq.job.Job.fetch(job.id, shared.redis)

    ways = {
        "cancel": lambda job: admitq.Job.fetch(job.id, shared.redis).cancel(),
        "delete": lambda job: job.delete(),
        "client": lambda job: shared.client.cancel(job.id),
        "stock-cancel": lambda job: stock(job).cancel(),
        "stock-delete": lambda job: stock(job).delete(),
        "registry": lambda job: shared.queue().scheduled_job_registry.remove(job),
        "kept": lambda job: None,
    }
    pairs = {}
    for name in ways:
        queue = shared.queue().options(limits=[f"order/{name}"])
        first = queue.enqueue(limit_jobs.flaky, tmp_path / name, "a", retry=rq.Retry(1, 3600))
        pairs[name] = first, queue.enqueue(print)
    wait_for(lambda: sum(row.retrying for row in shared.client.limits().values()) == len(ways))
    for name, drop in ways.items():
        drop(pairs[name][0])
    first, behind = pairs.pop("kept")
    for _, job in pairs.values():
        wait_status(job, "finished")
    assert shared.client.why(behind.id).reason == "limit"
    first.delete()
    wait_status(behind, "finished")


def test_a_rate_and_an_order_hold_through_a_killed_leader_and_a_killed_worker(pool, tmp_path):
    leader = pool.scheduler(CONFIG)
    workers = pool.start(CONFIG, n1="cpu=2", n2="cpu=2")
    ordered, runs, gate = (
        pool.queue().options(limits=["order/7", "fast"]),
        tmp_path / "runs",
        tmp_path / "gate",
    )
    jobs = [ordered.enqueue(limit_jobs.noted_until, runs, "a", gate)]
    jobs += [ordered.options(priority=n).enqueue(limit_jobs.note, runs, name) for n, name in enumerate("bcd")]
    jobs += [pool.queue("other").options(limits=["fast"]).enqueue(print) for _ in range(8)]
    wait_for(runs.exists)
    leader.kill()
    workers[pool.client.job(jobs[0].id).nodes[0]].kill()
    wait_for(lambda: runs.read_text().split() == ["a", "a"], "the rerun")
    gate.touch()
    for job in jobs:
        wait_status(job, "finished")
    starts = [event["at"] for event in pool.events() if event["type"] == "job_admitted"]
    assert "".join(runs.read_text().split()) == "aabcd"
    assert len(starts) > len(jobs) and min(b - a for a, b in zip(starts, starts[3:], strict=False)) >= 1000
    assert pool.client.verify().ok


def test_a_correction_made_while_redis_is_away_counts_once(pool, tmp_path):
    pool.start(CONFIG | {"pool": {}}, n1="cpu=1")
    gate, done = tmp_path / "gate", tmp_path / "done"
    job = pool.queue().options(limits={"llm/a": 100}).enqueue(limit_jobs.charge, "llm/a", -40, gate, done)
    wait_status(job, "started")
    with pool.client.admit("q", limits={"llm/a": 10}) as grant:
        pool.server.process.send_signal(signal.SIGSTOP)
        gate.touch()
        grant.charge("llm/a", 5)
        wait_for(done.exists)
        pool.server.process.send_signal(signal.SIGCONT)
    assert result_of(job).type.name == "SUCCESSFUL"
    assert spent(pool, "llm/a") == 75
