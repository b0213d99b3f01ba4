import re

import yaml
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from admitq.events import views
from admitq.events.codec import encode
from admitq.events.state import Totals
from admitq.events.store import keys
from admitq.web.labels import IDLE_QUEUES
from support import jobs
from support.dashboards import running, visitor, waiting
from support.pool import TESTS, result_of, wait_for


def scrape(http):
    """Values by name, followed by the labels' values in the order of their names."""
    reply = http.get("/metrics")
    assert reply.status_code == 200
    samples = [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]
    found = {(one.name, *(value for _, value in sorted(one.labels.items()))): one.value for one in samples}
    assert len(found) == len(samples)
    return found


def test_a_queues_use_limits_and_backlog_are_reported(live, http):
    running(live, "lab/vision", resources={"gpu": 2})
    waiting(live, "lab/vision")
    found = scrape(http)
    shares = [
        found[f"admitq_queue_{name}", "lab/vision", "gpu"] for name in ("used", "quota", "max", "borrowed")
    ]
    assert shares == [2, 1, 3, 1]
    assert (found["admitq_queue_used", "lab", "gpu"], found["admitq_queue_used", "lab/speech", "gpu"]) == (
        2,
        0,
    )
    assert (found["admitq_pool_used", "gpu"], found["admitq_pool_capacity", "gpu"]) == (2, 4)
    assert found["admitq_queue_waiting", "lab/vision"] == found["admitq_queue_running", "lab/vision"] == 1
    assert found["admitq_queue_head_wait_seconds", "lab/vision"] > 0
    assert found["admitq_scheduler_up",] == found["admitq_nodes", "ready"] == 1


def test_runs_and_waits_are_counted(live, http):
    name = 'odd "name" \\'
    for job in (live.queue(name).enqueue(jobs.add, 1, 2), live.queue(name).enqueue(jobs.fail)):
        result_of(job)
    evicted = running(live, name)
    live.client.evict(evicted)
    wait_for(lambda: live.story(evicted).count("job_admitted") == 2)
    found = scrape(http)
    runs = [found[f"admitq_jobs_{end}_total", name] for end in ("admitted", "finished", "failed", "evicted")]
    assert runs == [4, 1, 1, 1]
    assert found["admitq_job_wait_seconds_count", name] == 3
    assert found["admitq_job_wait_seconds_bucket", "600.0", name] == 3


def test_a_scrape_succeeds_while_redis_is_away(nowhere):
    assert scrape(visitor(nowhere)) == {("admitq_redis_up",): 0}


def write_rows(redis, queues):
    """Each queue as: its waiting jobs, and its finished ones. A name with children is a parent."""
    redis.delete(keys.view(views.QUEUES))
    for name, (backlog, done) in queues.items():
        totals = Totals(admitted=done, finished=done)
        row = views.QueueRow(name != "t", False, backlog, 0, {}, {}, {}, {}, 1, None, totals)
        redis.hset(keys.view(views.QUEUES), name, encode(row))


def by_queue(http, metric):
    return {key[1]: value for key, value in scrape(http).items() if key[0] == metric}


def test_every_busy_queue_has_its_own_label_and_idle_ones_are_bounded(blank):
    http, redis = visitor(blank), Redis.from_url(blank)
    idle = {f"idle{number}": (0, 1) for number in range(IDLE_QUEUES + 30)}
    write_rows(redis, idle)
    assert len(by_queue(http, "admitq_queue_waiting")) == IDLE_QUEUES + 1
    busy = {f"busy{number}": (2, 0) for number in range(IDLE_QUEUES + 30)}
    write_rows(redis, idle | busy)
    found = by_queue(http, "admitq_queue_waiting")
    assert {name: value for name, value in found.items() if value} == dict.fromkeys(busy, 2)
    assert len(found) == len(busy) + IDLE_QUEUES + 1


def test_no_counter_falls_or_jumps_when_a_queue_changes_sides_or_is_dropped(blank):
    http, redis = visitor(blank), Redis.from_url(blank)
    queues = {"t": (0, 0)} | {f"t/{number}": (0, 5) for number in range(IDLE_QUEUES + 29)}

    def finished():
        write_rows(redis, queues)
        return by_queue(http, "admitq_jobs_finished_total")

    first = finished()
    assert first["*"] == 30 * 5
    woken, dropped = [name for name in queues if name not in first][-2:]
    queues[woken] = (1, 6)
    assert finished() == first | {woken: 6}
    queues[woken] = (0, 7)  # it stays, in place of one that has been idle for longer
    later = finished()
    assert (later["*"], later[woken], len(later)) == (first["*"], 7, len(first))
    del queues[dropped]
    # It ran two more before it was dropped.
    redis.hset(keys.view(views.POOL), "dropped", encode(Totals(admitted=7, finished=7)))
    assert finished()["*"] == first["*"] + 2


def test_the_alert_rules_and_the_manual_name_the_metrics_that_exist(http):
    known = {name for name, *_ in scrape(http)}
    rules = yaml.safe_load((TESTS.parent / "examples/alerts.yml").read_text())["groups"][0]["rules"]
    for rule in rules:
        assert set() < set(re.findall(r"admitq_\w+", rule["expr"])) <= known, rule["alert"]
    documented = set(re.findall(r"`(admitq_\w+)`", (TESTS.parent / "docs/monitoring.md").read_text()))
    assert documented == {re.sub("_(bucket|count|sum)$", "", name) for name in known}
