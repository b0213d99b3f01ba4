"""A fault in a pass or a timer must not kill each leader in turn."""

import threading

import pytest

from admitq.events.store.link import Link
from admitq.scheduler import lifecycle, term
from admitq.scheduler.policy.indexes import Indexes
from admitq.scheduler.policy.queue_order import QueueOrder
from admitq.scheduler.policy.turn import Turns
from admitq.scheduler.projector import Projector
from support import jobs
from support.pool import result_of, wait_for, wait_status


@pytest.fixture
def lead(pool):
    """Starts a scheduler in this process, where its code can be broken."""
    stop = threading.Event()
    projector = Projector(Link(pool.redis), "s")
    thread = threading.Thread(target=projector.run, args=(stop,))
    thread.start()
    projector.leading.wait()
    yield
    survived = thread.is_alive()
    stop.set()
    thread.join()
    assert survived


def curse(monkeypatch, owner, name):
    """It does its work, and then raises if one of its arguments is a job of priority 13."""
    sound = getattr(owner, name)

    def faulty(*args):
        found = sound(*args)
        if any(getattr(getattr(arg, "shape", None), "priority", None) == 13 for arg in args):
            raise ZeroDivisionError
        return found

    monkeypatch.setattr(owner, name, faulty)


@pytest.mark.parametrize("where", [(Turns, "_admit"), (QueueOrder, "_key")], ids=["turn", "rank"])
def test_the_shape_of_a_job_that_hits_a_fault_is_skipped_until_the_next_config(
    pool, lead, where, monkeypatch
):
    curse(monkeypatch, *where)
    pool.queue("other").enqueue(jobs.pid)
    cursed = [pool.queue().options(priority=13).enqueue(jobs.pid) for _ in range(2)]
    plain = pool.queue().enqueue(jobs.pid)
    pool.worker()
    assert result_of(plain).return_value
    assert {pool.client.why(job.id).reason for job in cursed} == {"internal_error"}
    assert f"skips jobs like {cursed[0].id}" in wait_for(lambda: pool.client.status().warnings)[0]
    assert pool.story(cursed[0].id) == ["job_enqueued"]
    monkeypatch.undo()
    pool.client.apply({"pool": {"placement": "spread"}})
    assert all(result_of(job).return_value for job in cursed)
    assert pool.client.verify().ok


def test_a_fault_in_one_jobs_timer_leaves_the_other_timers_running(pool, lead, monkeypatch):
    curse(monkeypatch, lifecycle, "expire")
    cursed = pool.queue().options(priority=13, max_wait=0.1).enqueue(jobs.pid)
    plain = pool.queue().options(max_wait=0.2).enqueue(jobs.pid)
    wait_for(lambda: "job_expired" in pool.story(plain.id))
    assert pool.client.why(cursed.id).reason == "internal_error"


def test_after_a_fault_with_no_job_commands_go_on_and_passes_are_tried_again(pool, lead, monkeypatch):
    pool.worker()
    monkeypatch.setattr(term, "RETRY_FAULTS_MS", 1000)
    with monkeypatch.context() as broken:
        broken.setattr(Indexes, "refresh", lambda *_, **__: 1 / 0)
        kept, unwanted = (pool.queue().enqueue(jobs.pid) for _ in range(2))
        wait_for(lambda: any("starts no job" in warning for warning in pool.client.status().warnings))
        pool.client.cancel(unwanted.id)
        wait_for(lambda: pool.story(unwanted.id) == ["job_enqueued", "job_cancelled"])
    wait_status(kept, "finished")
    wait_for(lambda: not pool.client.status().warnings)
