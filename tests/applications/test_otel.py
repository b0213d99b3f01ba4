import json
import sys

import pytest

from support.pool import TESTS, result_of, wait_for, wait_status


@pytest.fixture(scope="module")
def spans(module_pool):
    pool, path = module_pool, module_pool.folder / "spans"
    pool.env |= {"SPANS": str(path), "PYTHONPATH": str(TESTS)}
    pool.scheduler(wait=False)
    pool.worker("n1", "cpu=1", "--preload", "support.traced", "--recycle-jobs", "3", wait=False)
    producer = pool.spawn([sys.executable, "-m", "support.traced"])
    assert producer.wait(60) == 0, pool.log_of(producer)
    wait_status(pool.queue().fetch_job("retried"), "finished")
    wait_for(lambda: path.read_text().count('"process default"') == 8, "each job's span")
    return [json.loads(line) for line in path.read_text().splitlines()]


def of(spans, job, operation):
    named = [span for span in spans if span["name"] == f"{operation} default"]
    return [span for span in named if span["attributes"].get("messaging.message.id") == job]


def linked(span):
    return [link["context"]["span_id"] for link in span["links"]]


@pytest.mark.parametrize("job", ["single", "async", "scheduled", "bulk-0", "bulk-1"])
def test_a_jobs_span_follows_its_producers_and_holds_the_jobs_own(spans, job):
    (made,), (run,) = of(spans, job, "create" if "bulk" in job else "send"), of(spans, job, "process")
    assert (made["kind"], run["kind"]) == ("SpanKind.PRODUCER", "SpanKind.CONSUMER")
    assert [run["parent_id"]] == linked(run) == [made["context"]["span_id"]]
    assert [span["name"] for span in spans if span["parent_id"] == run["context"]["span_id"]] == ["work"]
    facts = run["attributes"]
    assert (facts["messaging.system"], facts["messaging.destination.name"]) == ("admitq", "default")
    assert facts["admitq.job.attempt"] == 1 and 0 < facts["admitq.job.wait_seconds"] < 120


def test_a_bulk_enqueue_links_to_each_of_its_jobs(spans):
    (batch,) = of(spans, None, "send")
    assert (batch["kind"], batch["attributes"]["messaging.batch.message_count"]) == ("SpanKind.CLIENT", 2)
    assert linked(batch) == [of(spans, f"bulk-{n}", "create")[0]["context"]["span_id"] for n in range(2)]


def test_each_attempt_has_a_span_under_the_one_send(spans):
    (sent,), (first, second) = of(spans, "retried", "send"), of(spans, "retried", "process")
    assert first["parent_id"] == second["parent_id"] == sent["context"]["span_id"]
    assert [span["attributes"]["admitq.job.attempt"] for span in (first, second)] == [1, 2]
    assert [span["status"]["status_code"] for span in (first, second)] == ["ERROR", "UNSET"]
    assert first["attributes"]["error.type"] == "LookupError"


def test_all_is_one_trace_of_which_the_log_knows_nothing(module_pool, spans):
    (trace_id,) = {span["context"]["trace_id"].removeprefix("0x") for span in spans}
    assert trace_id not in json.dumps(module_pool.events())


def test_a_stuck_collector_fails_no_job(module_pool, spans):
    jobs = [module_pool.queue().enqueue("support.traced.work", "stuck") for _ in range(2)]
    assert [result_of(job).type.name for job in jobs] == ["SUCCESSFUL"] * 2
