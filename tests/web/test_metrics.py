import re

import yaml
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from admitq.web import metrics
from support import jobs
from support.backlogs import write_backlog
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


def test_queues_past_the_bound_are_summed_under_one_label_and_none_changes_sides(blank):
    http, redis = visitor(blank), Redis.from_url(blank)

    def backlog(tenants):
        redis.flushdb()
        write_backlog(redis, dict.fromkeys(tenants, 1))
        return {key[1]: value for key, value in scrape(http).items() if key[0] == "admitq_queue_waiting"}

    tenants = [f"m{number}" for number in range(metrics.MOST_QUEUES + 30)]
    before = backlog(tenants)
    assert (len(before), before["*"]) == (metrics.MOST_QUEUES + 1, 30)
    assert backlog(["a", *tenants]) == before | {"*": 31}


def test_the_alert_rules_and_the_manual_name_the_metrics_that_exist(http):
    known = {name for name, *_ in scrape(http)}
    rules = yaml.safe_load((TESTS.parent / "examples/alerts.yml").read_text())["groups"][0]["rules"]
    for rule in rules:
        assert set() < set(re.findall(r"admitq_\w+", rule["expr"])) <= known, rule["alert"]
    documented = set(re.findall(r"`(admitq_\w+)`", (TESTS.parent / "docs/monitoring.md").read_text()))
    assert documented == {re.sub("_(bucket|count|sum)$", "", name) for name in known}
