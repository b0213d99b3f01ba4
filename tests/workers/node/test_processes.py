"""Which process and which devices a job gets."""

import time

import pytest

from support import jobs, node_jobs
from support.node_jobs import look, notes
from support.pool import result_of, wait_for

NODES = {
    "gpus": ["cpu=8,gpu=4"],
    "recycled": ["cpu=1", "--recycle-jobs", "3", "--recycle-memory", "250Mi"],
    "fresh": ["cpu=1", "--fresh-process"],
    "narrow": ["cpu=8", "--processes", "1"],
}


@pytest.fixture(scope="module")
def queue_on(module_pool):
    """Each node serves the queue of its name, and starts when a test first needs it."""
    module_pool.scheduler(wait=False)

    def queue_on(node):
        if node not in module_pool.client.nodes():
            module_pool.worker(node, *NODES[node], node, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
        return module_pool.queue(node)

    return queue_on


def run(queue, *args, **kwargs):
    return result_of(queue.enqueue(*args, **kwargs)).return_value


def test_jobs_see_only_their_devices_and_fractions_share_one(queue_on, tmp_path):
    queue, gate = queue_on("gpus"), tmp_path / "gate"
    requests = [{"gpu": 2}, {"gpu": 0.5}, {"gpu": "500m"}, {"gpu": 1}, {"cpu": 1}]
    held = [queue.options(resources=request).enqueue(look, gate) for request in requests]
    wait_for(lambda: len(notes(tmp_path, "started")) == 5)
    gate.touch()
    pair, half, other_half, whole, none = (result_of(job).return_value for job in held)
    assert sorted(pair["devices"] + half["devices"] + whole["devices"]) == [0, 1, 2, 3]
    assert (other_half["devices"], none["devices"]) == (half["devices"], [])
    for seen in (pair, half, other_half, whole, none):
        assert seen["visible"] == ",".join(map(str, seen["devices"]))


def test_a_gpu_process_stays_warm_for_its_session_and_ends_before_the_device_changes_hands(queue_on):
    def turn(session, gpu=4, watched=()):
        return run(queue_on("gpus").options(resources={"gpu": gpu}, session=session), look, watched=watched)

    warm = turn("a")["pid"]
    assert run(queue_on("gpus"), jobs.pid) != warm
    assert turn("a")["pid"] == warm
    for session, gpu in [("b", 4), ("b", 1), (None, 4), (None, 4), ("c", 0.5)]:
        seen = turn(session, gpu, [warm])
        assert (seen["survivors"], seen["pid"] == warm) == ([], False)
        warm = seen["pid"]
    # The other three devices go first, and only the fourth session takes that of "c".
    assert [turn(session, 0.5, [warm])["survivors"] for session in "defg"] == [[warm], [warm], [warm], []]


def test_a_failure_ends_a_sessions_gpu_process(queue_on):
    queue = queue_on("gpus").options(resources={"gpu": 4}, session="failing")
    warm = run(queue, jobs.pid)
    assert result_of(queue.enqueue(jobs.fail)).exc_string
    assert run(queue, look, watched=[warm])["survivors"] == []


def test_the_children_of_a_failed_job_end_with_it(queue_on):
    script = "import subprocess; raise ValueError(subprocess.Popen(['sleep', '300']).pid)"
    child = int(result_of(queue_on("gpus").enqueue("builtins.exec", script)).exc_string.split()[-1])
    wait_for(lambda: not node_jobs.exists(child))


def test_a_job_that_closes_its_output_has_finished(queue_on):
    job = queue_on("fresh").enqueue("builtins.exec", "import sys; sys.stdout.close()")
    assert result_of(job).exc_string is None


def test_a_process_that_has_run_without_devices_is_never_given_any(queue_on):
    without = run(queue_on("gpus"), jobs.pid)
    assert run(queue_on("gpus").options(resources={"gpu": 1}), jobs.pid) != without
    assert run(queue_on("gpus"), jobs.pid) == without


def test_a_process_is_replaced_after_too_much_memory_or_enough_jobs(queue_on):
    queue = queue_on("recycled")
    small, large = run(queue, node_jobs.hoard, 1), run(queue, node_jobs.hoard, 260 * 2**20)
    pids = [run(queue, jobs.pid) for _ in range(7)]
    assert small == large != pids[0]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 3, 1]
    wait_for(lambda: not node_jobs.exists(large))


def test_fresh_process_gives_each_job_its_own(queue_on):
    assert len({run(queue_on("fresh"), jobs.pid) for _ in range(4)}) == 4


def hold_the_process(queue, gate):
    queue.enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate))


def granted(pool, job):
    return wait_for(lambda: (found := pool.client.job(job.id)) and found.state == "running" and found)


def test_grants_that_wait_at_the_node_start_in_rank_order(queue_on, module_pool, tmp_path):
    queue, gate = queue_on("narrow"), tmp_path / "gate"
    hold_the_process(queue, gate)
    waiting = [
        queue.options(priority=priority).enqueue(node_jobs.mark, tmp_path, name)
        for name, priority in {"c": 0, "d": 0, "a": 9, "e": -1, "b": 5}.items()
    ]
    # A gang needs no free process, so its end shows that the node has fetched the grants before it.
    granted(module_pool, waiting[-1])
    run(queue.options(members=2), jobs.pid)
    assert [granted(module_pool, job).started_at for job in waiting] == [None] * 5
    gate.touch()
    wait_for(lambda: len(notes(tmp_path, "order")) == 5)
    assert [note["name"] for note in notes(tmp_path, "order")] == list("abcde")


def test_the_time_limit_starts_when_a_waiting_grant_does(queue_on, module_pool, tmp_path):
    queue, gate = queue_on("narrow"), tmp_path / "gate"
    hold_the_process(queue, gate)
    job, endless = (queue.enqueue("time.sleep", seconds, job_timeout=2) for seconds in (0.3, 600))
    admitted_at = granted(module_pool, endless).admitted_at
    wait_for(lambda: 1000 * time.time() > admitted_at + 2200)
    gate.touch()
    assert result_of(job).exc_string is None
    assert "JobTimeoutException" in result_of(endless).exc_string
    endless.refresh()
    assert (endless.ended_at - endless.started_at).total_seconds() > 1.9


def test_evicting_or_cancelling_a_waiting_grant_loses_no_work(queue_on, module_pool, tmp_path):
    queue, gate = queue_on("narrow"), tmp_path / "gate"
    hold_the_process(queue, gate)
    evicted, cancelled = (queue.enqueue(node_jobs.mark, tmp_path, name) for name in ("evicted", "cancelled"))
    granted(module_pool, cancelled)
    module_pool.client.evict(evicted.id)
    module_pool.client.cancel(cancelled.id)
    wait_for(lambda: "job_evicted" in module_pool.story(evicted.id))
    wait_for(lambda: "job_cancelled" in module_pool.story(cancelled.id))
    assert "job_started" not in module_pool.story(evicted.id)
    gate.touch()
    module_pool.wait_idle()
    assert [note["name"] for note in notes(tmp_path, "order")] == ["evicted"]
    assert (evicted.get_status(), cancelled.get_status(), queue.count) == ("finished", "canceled", 0)
