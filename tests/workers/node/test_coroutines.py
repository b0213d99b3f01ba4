"""Async jobs that share a process, under `admitq worker --coroutines`."""

import os
import signal
import time

import pytest
import rq
from rq import Callback, Retry
from rq.command import send_stop_job_command

from admitq.events.store.link import Link
from admitq.workers.tasks import read_result
from support import coroutine_jobs as jobs
from support.coroutine_jobs import note, notes
from support.pool import LivePool, alive, result_of, wait_for, wait_status

SEATS = 6
CONFIG = {
    "queues": {"default": {}, "hasty": {"stop_grace": "200ms"}, "hooked": {}},
    "limits": {"tokens": {"rate": "1000/h"}},
    "tasks": {"pid": {"function": "support.coroutine_jobs.pid"}},
}


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.scheduler(CONFIG, wait=False)
    module_pool.worker("n1", "cpu=20", "default", "hasty", "--processes", "1", "--coroutines", str(SEATS))
    return module_pool


def start(pool, folder, count, queue="default", **kwargs):
    before = len(notes(folder, "started"))
    started = [pool.queue(queue).enqueue(jobs.wait, folder, **kwargs) for _ in range(count)]
    wait_for(lambda: len(notes(folder, "started")) == before + count)
    return started


def finish(folder, waiting):
    note(folder, "go")
    return [result_of(job).return_value for job in waiting]


def cause_of(pool, job):
    wait_for(lambda: "job_released" in pool.story(job.id))
    return pool.events(job.id)[-1].get("cause")


def test_jobs_of_any_producer_share_a_process_and_each_knows_itself(pool, tmp_path):
    stock = rq.Queue(connection=pool.redis)
    waiting = [
        stock.enqueue(jobs.wait, tmp_path),
        stock.enqueue(jobs.wait, tmp_path, description="a job with no name"),
        pool.queue().enqueue(jobs.wait, tmp_path, os.urandom(100_000)),
    ]
    wait_for(lambda: len(notes(tmp_path, "started")) == 3)
    waiting += start(pool, tmp_path, SEATS - 3)
    extra = pool.queue().enqueue(jobs.wait, tmp_path)
    wait_for(lambda: "job_admitted" in pool.story(extra.id))
    assert len(notes(tmp_path, "started")) == SEATS

    found = finish(tmp_path, [*waiting, extra])

    assert {pid for pid, *_ in found[:SEATS]} == {int(notes(tmp_path, "started")[0])}
    assert [ids[1:4] for ids in found] == [(job.id,) * 3 for job in (*waiting, extra)]


def test_a_sync_job_gets_the_process_to_itself_ahead_of_later_async_jobs(pool, tmp_path):
    queue, first = pool.queue(), start(pool, tmp_path, 1)
    # Its description names an async function, so it is offered to the loop first.
    sync = rq.Queue(connection=pool.redis).enqueue(
        jobs.sync_wait, tmp_path, description="support.coroutine_jobs.wait()"
    )
    wait_for(lambda: "job_admitted" in pool.story(sync.id))
    program = pool.client.submit(["true"])
    later = queue.enqueue(jobs.pid)
    wait_for(lambda: "job_admitted" in pool.story(later.id))
    assert not notes(tmp_path, "sync started")

    finish(tmp_path, first)
    wait_for(lambda: notes(tmp_path, "sync started"))
    assert later.get_status() != "finished"
    note(tmp_path, "sync go")

    assert result_of(sync).return_value and result_of(later).return_value
    assert pool.client.wait(program) == 0


def test_a_limit_an_eviction_and_a_cancel_each_end_one_task(pool, tmp_path):
    [timed] = start(pool, tmp_path, 1, job_timeout=1)
    kept, evicted, cancelled, stopped, shortened = start(pool, tmp_path, 5)
    wait_for(lambda: "job_started" in pool.story(stopped.id))

    pool.client.evict(evicted.id)
    pool.client.cancel(cancelled.id)
    send_stop_job_command(pool.redis, stopped.id)
    pool.client.update(shortened.id, time_limit=1)

    assert [cause_of(pool, job) for job in (timed, shortened, stopped)] == ["time_limit"] * 2 + ["stopped"]
    assert "JobTimeoutException" in result_of(timed).exc_string
    wait_status(cancelled, "canceled")
    wait_for(lambda: len(notes(tmp_path, "started")) == 7)
    assert all(finish(tmp_path, [kept, evicted]))
    assert set(notes(tmp_path, "cancelled")) == {
        job.id for job in (timed, evicted, cancelled, stopped, shortened)
    }
    assert len(set(notes(tmp_path, "started"))) == 1
    assert pool.story(kept.id).count("job_admitted") == 1


def test_a_job_that_polls_is_left_to_save_and_a_resumable_one_runs_again(pool, tmp_path):
    polling = pool.queue().enqueue(jobs.checkpoint, tmp_path)
    resumable = pool.queue().options(resumable=True).enqueue(jobs.return_when_cancelled, tmp_path)
    wait_for(lambda: notes(tmp_path, "saving jobs") and (job := pool.client.job(polling.id)) and job.progress)

    pool.client.evict([polling.id, resumable.id])

    assert (result_of(polling).return_value, result_of(resumable).return_value) == (["step 3"], 2)


def test_ends_are_recorded_as_for_any_job(pool, tmp_path):
    queue, neighbours, on_end = pool.queue(), start(pool, tmp_path, 1), Callback(jobs.on_end)
    failing = queue.enqueue(jobs.fail, "no luck", retry=Retry(1), on_failure=on_end)
    first = queue.enqueue(jobs.pid, on_success=on_end)
    second = queue.enqueue(jobs.pid, depends_on=first)
    exiting = queue.enqueue(jobs.misbehave, tmp_path, "exits")
    charging = queue.options(limits={"tokens": 1}).enqueue(jobs.charge, "tokens", 40)

    assert result_of(second).return_value == int(notes(tmp_path, "started")[0])
    assert "ValueError: no luck" in result_of(failing).exc_string
    assert [pool.redis.llen(f"ends:{job.id}") for job in (failing, first)] == [2, 1]
    assert (cause_of(pool, exiting), cause_of(pool, charging)) == ("SystemExit", None)
    assert any("charge" in kind for kind in pool.story(charging.id))
    task = pool.client.trigger("pid")
    assert result_of(queue.fetch_job(task)).return_value == int(notes(tmp_path, "started")[0])
    assert read_result(Link(pool.redis), task) == int(notes(tmp_path, "started")[0])
    assert finish(tmp_path, neighbours) and len(notes(tmp_path, "started")) == 1


@pytest.mark.parametrize(
    ("manner", "cause"), [("holds the GIL", "time_limit"), ("swallows", "time_limit"), ("crashes", "exit 3")]
)
def test_a_job_that_takes_its_process_down_fails_alone(pool, tmp_path, manner, cause):
    # The limit of a blocked neighbour passes first.
    limit_s = 1 if manner == "holds the GIL" else 60
    neighbours = start(pool, tmp_path, 2, "hasty", retry=Retry(1), job_timeout=limit_s)
    culprit = pool.queue("hasty").enqueue(
        jobs.misbehave, tmp_path, manner, job_timeout=2 if limit_s == 1 else 1
    )
    wait_for(lambda: len(notes(tmp_path, "started")) == 4)

    assert all(finish(tmp_path, neighbours))
    assert (cause_of(pool, culprit), notes(tmp_path, "misbehaved")) == (cause, [manner])
    for job in neighbours:
        job.refresh()
        reasons = [event["reason"] for event in pool.events(job.id) if event["type"] == "job_evicted"]
        assert (job.retries_left, reasons) == (1, ["requeued"])


def test_a_blocked_loop_does_not_use_up_the_neighbours_time(pool, tmp_path):
    neighbours = start(pool, tmp_path, 1, job_timeout=1)

    wait_status(pool.queue().enqueue(jobs.misbehave, tmp_path, "blocks a while"), "finished")

    assert all(finish(tmp_path, neighbours))


def test_jobs_whose_process_is_killed_from_outside_run_again_and_at_last_alone(pool, tmp_path):
    waiting = start(pool, tmp_path, 2)
    # A job that had the loop at the kill runs alone at once, and any other after the second.
    while len(started := notes(tmp_path, "started")) < 6 and started.count(started[-1]) == 2:
        os.kill(int(started[-1]), signal.SIGKILL)
        runs = len(started) // 2 + 1
        wait_for(lambda: all(pool.story(job.id).count("job_admitted") == runs for job in waiting))  # noqa: B023
        wait_for(lambda: len(notes(tmp_path, "started")) > len(started))

    assert len(notes(tmp_path, "started")) < 6
    assert all(finish(tmp_path, waiting))


def test_a_job_that_cancels_every_task_fails_no_other(pool, tmp_path):
    waiting = start(pool, tmp_path, 1)
    culprit = pool.queue().enqueue(jobs.misbehave, tmp_path, "cancels all")
    wait_for(lambda: "job_evicted" in pool.story(waiting[0].id))

    assert all(finish(tmp_path, waiting))
    assert cause_of(pool, culprit) == "exit 1"


def test_hooks_and_wrappers_surround_each_task_and_a_worn_process_is_replaced(pool, tmp_path):
    flags = ("hooked", "--coroutines", "3", "--recycle-jobs", "5", "--preload", "support.coroutine_hooks")
    worker = pool.worker("n2", "cpu=2,memory=1Gi", *flags, env={"NOTES": str(tmp_path)})
    waiting = start(pool, tmp_path, 1, "hooked")
    assert cause_of(pool, start(pool, tmp_path, 1, "hooked", job_timeout=1)[0]) == "time_limit"
    # A function that is new to the node is looked at while the loop is busy.
    assert result_of(pool.queue("hooked").enqueue(jobs.fail, "new")).exc_string
    assert notes(tmp_path, "processes") == notes(tmp_path, "started")[:1]
    waiting += start(pool, tmp_path, 1, "hooked")
    found = finish(tmp_path, waiting)
    later = result_of(pool.queue("hooked").enqueue(jobs.pid)).return_value

    assert [ids[-1] for ids in found] == [(f"span of {job.id}", job.id) for job in waiting]
    assert notes(tmp_path, "seen") == ["JobTimeoutException", "ValueError"]
    assert found[0][0] == found[1][0] != later
    assert notes(tmp_path, "processes") == [str(found[0][0]), str(later)]
    assert "use --resources cpu=3,memory=1Gi --processes 2" in pool.log_of(worker)

    (tmp_path / "go").unlink()
    last = start(pool, tmp_path, 2, "hooked")
    worker.terminate()
    wait_for(lambda: "waiting for 2 jobs" in pool.log_of(worker))
    assert all(finish(tmp_path, last))
    assert worker.wait(30) == 0


def test_a_job_that_must_stop_without_redis_takes_no_other_with_it(tmp_path):
    config = {"pool": {"node_timeout": 1}, "queues": {"default": {}, "careful": {"on_disconnect": "stop"}}}
    with LivePool(tmp_path) as pool:
        pool.scheduler(config, wait=False)
        pool.worker("n1", "cpu=2", "--coroutines", "2")
        start(pool, tmp_path, 1)
        [careful] = start(pool, tmp_path, 1, "careful")

        pool.server.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: notes(tmp_path, "cancelled"))
        time.sleep(0.6)  # the guardian's deadline for that job passes

        assert notes(tmp_path, "cancelled") == [careful.id]
        assert alive(int(notes(tmp_path, "started")[0]))
