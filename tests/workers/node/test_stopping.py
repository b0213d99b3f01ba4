"""Eviction and cancel as a job meets them, and the commands that operate a pool."""

import signal

import pytest
from rq import Callback, Retry

from support import jobs
from support.node_jobs import exists, notes, requeue_once, train
from support.pool import LivePool, result_of, wait_for, wait_status

EVICTED_ONCE = [
    *("job_enqueued", "job_admitted", "job_started", "eviction_requested", "job_evicted"),
    *("job_admitted", "job_started", "job_released"),
]


@pytest.fixture(scope="module")
def pool(module_pool):
    config = {"queues": {"hasty": {"stop_grace": "300ms"}, "ranked": {"preempt": "lower"}}}
    module_pool.start(config, n1="cpu=1")
    return module_pool


@pytest.fixture
def fresh_pool(tmp_path_factory):
    """Its node has one warm process, where earlier tests may leave two."""
    with LivePool(tmp_path_factory.mktemp("fresh")) as live:
        live.start(n1="cpu=1")
        yield live


def start(queue, folder, manner, **kwargs):
    job = queue.enqueue(train, folder, manner, **kwargs)
    wait_for(lambda: notes(folder, "started") and job.get_executions())
    return job


@pytest.mark.parametrize(
    ("manner", "checkpoints"),
    [("sleeps", 0), ("polls", 1), ("polls and fails", 1), ("handler requeues", 1), ("handler exits", 1)],
)
def test_an_evicted_job_runs_again_with_its_retries_and_dependents(pool, tmp_path, manner, checkpoints):
    queue = pool.queue()
    job = start(queue, tmp_path, manner, retry=Retry(2))
    dependent = queue.enqueue(jobs.add, 1, 1, depends_on=job)
    pool.client.pause("default")
    pool.client.evict(job.id)
    wait_for(lambda: "job_evicted" in pool.story(job.id))
    waiting = (job.get_status(), queue.job_ids, dependent.get_status(), job.latest_result())
    pool.client.resume("default")

    assert waiting == ("queued", [job.id], "deferred", None)
    assert (result_of(job).return_value, result_of(dependent).return_value) == ([], 2)
    job.refresh()
    assert (job.retries_left, len(notes(tmp_path, "checkpoint"))) == (2, checkpoints)
    assert pool.story(job.id) == EVICTED_ONCE


def test_a_job_that_returns_while_it_is_evicted_has_finished(pool, tmp_path):
    job = start(pool.queue(), tmp_path, "returns")
    pool.client.evict(job.id)
    assert result_of(job).return_value == "done early"
    pool.wait_idle()
    assert pool.story(job.id)[3:] == ["eviction_requested", "job_released"]


def test_a_job_may_requeue_itself_unasked(pool):
    assert result_of(pool.queue().enqueue(requeue_once)).return_value == 2


def test_after_stop_grace_the_whole_tree_is_dead_before_its_room_is_used(pool, tmp_path):
    job = start(pool.queue("hasty"), tmp_path, "stubborn")
    assert [exists(pid) for pid in notes(tmp_path, "started")[0]["tree"]] == [True] * 3
    pool.client.evict(job.id)
    assert result_of(job).return_value == []
    asked, evicted = pool.events(job.id)[3:5]
    assert evicted["at"] - asked["at"] >= 300


def test_a_job_that_ignores_its_time_limit_is_killed(pool):
    script = "import signal, time; signal.signal(signal.SIGALRM, signal.SIG_IGN); time.sleep(300)"
    job = pool.queue("hasty").enqueue("builtins.exec", script, job_timeout=1)
    assert "JobTimeoutException" in result_of(job).exc_string


@pytest.mark.parametrize(("manner", "checkpoints"), [("sleeps", 0), ("polls", 1), ("stubborn", 0)])
def test_a_cancelled_job_stops_for_good(pool, tmp_path, manner, checkpoints):
    queue = pool.queue("hasty" if manner == "stubborn" else "default")
    job = start(queue, tmp_path, manner, retry=Retry(2))
    pool.client.cancel(job.id)
    pool.wait_idle()
    (started,) = notes(tmp_path, "started")
    wait_for(lambda: not any(map(exists, started.get("tree", [started["pid"]]))))
    assert (job.get_status(), len(notes(tmp_path, "checkpoint"))) == ("canceled", checkpoints)
    assert (queue.count, queue.started_job_registry.count) == (0, 0)
    assert pool.story(job.id)[3:] == ["eviction_requested", "job_cancelled"]


def test_a_handler_and_the_polling_of_one_job_do_not_shield_the_next(pool, tmp_path):
    script = "import signal, admitq; admitq.current_grant().stopping; signal.signal(15, signal.SIG_IGN)"
    wait_status(pool.queue().enqueue("builtins.exec", script), "finished")
    job = start(pool.queue(), tmp_path, "sleeps")
    pool.client.evict(job.id)
    assert result_of(job).return_value == []
    asked, evicted = pool.events(job.id)[3:5]
    assert evicted["at"] - asked["at"] < 30_000  # the queue's stop_grace


@pytest.mark.parametrize("settings", [{}, {"on_success": Callback(jobs.ignore)}], ids=["plain", "callback"])
def test_a_handler_from_an_import_serves_later_jobs_in_a_warm_process(fresh_pool, tmp_path, settings):
    queue, handler_of = fresh_pool.queue(), ("signal.getsignal", signal.SIGTERM)

    def run_alone(*call):
        """A second process would load the function of a job that comes while another runs."""
        job = queue.enqueue(*call, **settings)
        wait_status(job, "finished")
        fresh_pool.wait_idle()
        return job

    before = run_alone(*handler_of)
    first = run_alone("support.trapping_jobs.pid")
    after = run_alone(*handler_of)
    job = queue.enqueue("support.trapping_jobs.train", tmp_path, **settings)
    wait_for(lambda: notes(tmp_path, "started") and job.get_executions())
    fresh_pool.client.evict(job.id)
    wait_status(job, "finished")
    assert [note["pid"] for note in notes(tmp_path, "checkpoint")] == [first.return_value()]
    assert before.return_value() == after.return_value() == signal.SIG_DFL


def test_a_preempted_job_checkpoints_and_resumes_after_the_urgent_one(pool, tmp_path):
    low = start(pool.queue("ranked"), tmp_path, "polls")
    urgent = pool.queue("ranked").options(priority=5).enqueue(notes, tmp_path, "checkpoint")
    assert (len(result_of(urgent).return_value), result_of(low).return_value) == (1, [])
    assert pool.events(low.id)[4]["by"] == urgent.id


def test_the_commands_pause_evict_and_resume(pool, tmp_path):
    job = start(pool.queue("operated"), tmp_path, "polls")
    pool.cli("pause", "operated")
    assert job.get_status() == "started"
    pool.cli("evict", job.id)
    wait_for(lambda: pool.client.why(job.id).reason == "paused")
    refused = pool.cli("evict", job.id, check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    pool.cli("resume", "operated")
    assert result_of(job).return_value == []


def test_a_drained_node_keeps_its_jobs_unless_told_to_move_them(pool, tmp_path):
    job = start(pool.queue(), tmp_path, "polls")
    pool.client.drain("n1")
    assert not pool.client.job(job.id).stopping
    pool.cli("drain", "n1", "--evict")
    wait_for(lambda: pool.client.job(job.id).state == "waiting")
    assert pool.client.nodes()["n1"].draining
    pool.cli("drain", "n1", "--undo")
    assert result_of(job).return_value == []
    assert pool.events(job.id)[4]["reason"] == "drain"
