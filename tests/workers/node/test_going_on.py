"""Brief jobs follow each other in a process that waits neither for the agent nor for the scheduler."""

import signal
from collections import defaultdict

import pytest

from admitq.events.store import keys
from support import jobs
from support.pool import result_of, wait_for, wait_status

COUNT, CRASHES, HOLDS = 600, 200, 400


@pytest.mark.parametrize("slots", [2, 40], ids=["offered", "sent ahead"])
def test_a_flood_runs_each_job_once_and_a_crash_or_a_cancel_hits_no_other(pool, tmp_path, gate, slots):
    queue, notes, odd = pool.queue(), tmp_path / "notes", {CRASHES: "crash", HOLDS: gate}
    flood = queue.enqueue_many(
        [queue.prepare_data(jobs.in_a_flood, (notes, number, odd.get(number))) for number in range(COUNT)]
    )
    pool.scheduler(wait=False)
    pool.worker("n1", f"cpu={slots}", "--processes", "2")
    others = [job for number, job in enumerate(flood) if number not in odd]

    wait_for(lambda: queue.finished_job_registry.count == len(others), "those behind the job that holds")
    pool.client.cancel(flood[HOLDS].id)
    wait_status(flood[HOLDS], "canceled")
    pool.wait_idle()

    assert sorted(map(int, notes.read_text().split())) == list(range(COUNT))
    assert [job.return_value() for job in others] == [number for number in range(COUNT) if number not in odd]
    assert "killed by signal 9" in flood[CRASHES].latest_result().exc_string
    stories = defaultdict(list)
    for event in (events := pool.events()):
        stories[event.get("job")].append(event["type"])
    assert {tuple(stories[job.id]) for job in others} == {
        ("job_enqueued", "job_admitted", "job_started", "job_released")
    }
    assert slots > 2 or any("." in event.get("token", "") for event in events), "no process took a job"
    assert pool.client.verify().ok


def test_on_an_idle_pool_a_job_runs_before_the_scheduler_has_heard_of_it(pool):
    scheduler, queue = pool.scheduler(), pool.queue()
    pool.worker()
    assert result_of(queue.enqueue(abs, -1)).return_value == 1
    pool.wait_idle()
    wait_for(lambda: not pool.redis.xlen(keys.INBOX))
    scheduler.send_signal(signal.SIGSTOP)
    try:
        job = queue.enqueue(abs, -2)
        assert result_of(job).return_value == 2
    finally:
        scheduler.send_signal(signal.SIGCONT)
    wait_for(lambda: pool.story(job.id) == ["job_enqueued", "job_admitted", "job_started", "job_released"])
    assert pool.client.verify().ok
