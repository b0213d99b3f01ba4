"""Resumable jobs: whatever way they end while they are stopped, and in whatever order."""

import os
import sys
import time

import psutil
import pytest
import rq
from rq import Callback, Retry

from admitq import Job
from admitq.local.children import admitq_command
from support import jobs, training_jobs
from support.pool import alive, result_of, wait_for, wait_status

PROGRAM = [sys.executable, "-S", training_jobs.__file__]
CONFIG = {"queues": {"brief": {"stop_grace": "2s"}}}


@pytest.fixture(scope="module")
def workers(module_pool):
    return module_pool.start(CONFIG, n1="cpu=2", n2="cpu=2")


@pytest.fixture
def shared(module_pool, workers):
    return module_pool


def submit(pool, command, **options):
    job = pool.client.submit([str(word) for word in command], resumable=True, resources={"cpu": 2}, **options)
    return Job.fetch(job, pool.redis)


def appear(folder, *names):
    wait_for(lambda: all((folder / name).exists() for name in names), f"the files {names}")


def end(folder, rank, text=""):
    (folder / "next").write_text(text)
    (folder / "next").rename(folder / f"go-{rank}")


def evictions(pool, job):
    return [event["reason"] for event in pool.events(job.id) if event["type"] == "job_evicted"]


@pytest.mark.parametrize(
    ("function", "with_callback"),
    [(training_jobs.function, False), (training_jobs.function, True), (training_jobs.coroutine, False)],
    ids=["plain", "through RQ", "async"],
)
def test_a_function_that_returns_while_it_is_evicted_runs_again(shared, tmp_path, function, with_callback):
    settings = {"on_success": Callback(training_jobs.succeeded)} if with_callback else {}
    job = shared.queue().options(resumable=True).enqueue(function, tmp_path, retry=Retry(2), **settings)
    end(tmp_path, 0, "interrupted")
    appear(tmp_path, "ready-0")
    shared.client.evict(job.id)
    assert result_of(job).return_value == "trained"
    job.refresh()
    assert (job.retries_left, len(job.results()), evictions(shared, job)) == (2, 1, ["operator"])
    assert shared.redis.lrange(f"succeeded:{job.id}", 0, -1) == [b"trained"] * with_callback


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("how", ["client", "job", "stock job"])
def test_a_cancelled_function_that_returns_stays_cancelled(shared, tmp_path, how, members):
    queue = shared.queue().options(resumable=True, members=members)
    job = queue.enqueue(training_jobs.function, tmp_path, on_success=Callback(training_jobs.succeeded))
    dependent = shared.queue().enqueue(jobs.add, 1, 1, depends_on=job)
    for rank in range(members):
        end(tmp_path, rank, "interrupted")
        appear(tmp_path, f"ready-{rank}")
    wait_status(job, "started")
    if how == "client":
        shared.client.cancel(job.id)
    else:
        (Job if how == "job" else rq.job.Job).fetch(job.id, shared.redis).cancel()
    wait_for(lambda: shared.story(job.id)[-1] == "job_cancelled")
    wait_status(job, "canceled")
    assert (job.latest_result(), dependent.get_status()) == (None, "deferred")
    assert not shared.redis.exists(f"succeeded:{job.id}")


# A main process and three helpers that write elsewhere: in its group, in a session, and orphaned.
TREE = """
cd "$1"; [ -e ready ] && exit 0
exec >/dev/null 2>&1
helper='trap "touch stopped-$0; until [ -e go-$0 ]; do sleep 0.02; done; exit" TERM
        touch ready-$0; while :; do sleep 0.02; done'
session='import os, sys; os.setsid(); os.execvp("sh", ["sh", "-c", *sys.argv[1:]])'
sh -c "$helper" group &
"$3" -Sc "$session" "$helper" session &
("$3" -Sc "$session" "$helper" orphan &)
trap 'touch stopped-main; until [ -e go-main ]; do sleep 0.02; done; exit $2' TERM
touch ready; while :; do sleep 0.02; done
"""
HELPERS = ["group", "session", "orphan"]


@pytest.mark.parametrize("code", [0, 3])
def test_the_main_process_is_stopped_first_and_the_room_is_free_after_the_last(shared, tmp_path, code):
    job = submit(shared, ["sh", "-c", TREE, "sh", tmp_path, code, sys.executable])
    appear(tmp_path, "ready", *(f"ready-{name}" for name in HELPERS))
    shared.client.evict(job.id)
    appear(tmp_path, "stopped-main")
    time.sleep(0.2)  # in which nothing may happen
    assert [path.name for path in tmp_path.glob("stopped-*")] == ["stopped-main"]
    end(tmp_path, "main")
    appear(tmp_path, *(f"stopped-{name}" for name in HELPERS))
    end(tmp_path, "group")
    end(tmp_path, "session")
    time.sleep(0.5)
    assert evictions(shared, job) == []
    end(tmp_path, "orphan")
    assert (shared.client.wait(job.id), evictions(shared, job)) == (0, ["operator"])


def test_a_helper_that_will_not_stop_is_killed_after_stop_grace(shared, tmp_path):
    script = (
        'cd "$1"; [ -e pid ] && exit; sh -c \'trap "" TERM; echo $$ >p; mv p pid; exec sleep 300\' & wait'
    )
    job = submit(shared, ["sh", "-c", script, "sh", tmp_path], queue="brief")
    appear(tmp_path, "pid")
    shared.client.evict(job.id)
    assert shared.client.wait(job.id) == 0
    asked, evicted = shared.events(job.id)[3:5]
    assert evicted["at"] - asked["at"] >= 2000
    assert not alive(int((tmp_path / "pid").read_text()))


def test_wait_follows_a_program_through_an_eviction(shared, tmp_path):
    waiter = shared.spawn(admitq_command("submit", "--resumable", "--wait", "--", *PROGRAM, str(tmp_path)))
    end(tmp_path, 0)
    appear(tmp_path, "ready-0")
    job = Job.fetch(wait_for(lambda: shared.log_of(waiter).strip()), shared.redis)
    shared.client.evict(job.id)
    assert (waiter.wait(45), job.get_status(), evictions(shared, job)) == (0, "finished", ["operator"])


def test_a_program_resumes_after_a_service_manager_has_signalled_every_process(shared, workers, tmp_path):
    job = submit(shared, [*PROGRAM, tmp_path])
    end(tmp_path, 0)
    wait_for(lambda: (tmp_path / "ready-0").exists() and (tmp_path / "ready-0").read_text())
    tree = psutil.Process(workers[(tmp_path / "ready-0").read_text()].pid).children(recursive=True)
    (program,) = [process for process in tree if alive(process.pid) and str(tmp_path) in process.cmdline()]
    program.parent().terminate()
    assert (shared.client.wait(job.id), evictions(shared, job)) == (0, ["requeued"])


@pytest.mark.parametrize(("members", "exits"), [(1, True), (1, False), (2, True)])
def test_an_eviction_does_not_rescue_a_program_from_its_time_limit(shared, tmp_path, members, exits):
    queue = "default" if exits else "brief"
    job = submit(shared, [*PROGRAM, tmp_path], queue=queue, members=members, time_limit=2)
    appear(tmp_path, *(f"stopped-{rank}" for rank in range(members)))
    time.sleep(0.2)  # the log's start is a little later than the node's
    shared.client.evict(job.id)
    time.sleep(0.3)  # nothing shows that a node has heard of it
    for rank in range(members if exits else 0):
        end(tmp_path, rank)
    assert (shared.client.wait(job.id), job.get_status(), evictions(shared, job)) == (124, "failed", [])


def test_an_eviction_does_not_rescue_a_function_with_a_large_argument_either(shared, tmp_path):
    queue, ballast = shared.queue().options(resumable=True), os.urandom(3_000_000)
    job = queue.enqueue(training_jobs.overruns, tmp_path, ballast, job_timeout=2, description="overruns")
    appear(tmp_path, "stopped-0")
    shared.client.evict(job.id)
    time.sleep(0.3)
    end(tmp_path, 0)
    assert "JobTimeoutException" in result_of(job).exc_string
    assert evictions(shared, job) == []


def test_a_time_limit_that_passes_during_an_eviction_does_not_fail_the_program(shared, tmp_path):
    job = submit(shared, [*PROGRAM, tmp_path], time_limit=2)
    appear(tmp_path, "ready-0")
    shared.client.evict(job.id)
    time.sleep(2.1)
    end(tmp_path, 0)
    assert (shared.client.wait(job.id), evictions(shared, job)) == (0, ["operator"])


def gang(pool, folder):
    job = submit(pool, [*PROGRAM, folder], members=2)
    wait_for(lambda: len([path for path in folder.glob("ready-*") if path.read_text()]) == 2)
    return job


@pytest.mark.parametrize(("first", "code"), [(0, "0"), (1, "0"), (0, "1"), (1, "1")])
def test_an_evicted_gang_resumes_once_its_last_member_has_ended(shared, tmp_path, first, code):
    job = gang(shared, tmp_path)
    shared.client.evict(job.id)
    appear(tmp_path, "stopped-0", "stopped-1")
    end(tmp_path, first, code)
    wait_for(lambda: "member_exited" in shared.story(job.id))
    assert evictions(shared, job) == []
    end(tmp_path, 1 - first)
    assert (shared.client.wait(job.id), evictions(shared, job)) == (0, ["operator"])


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_members_own_failure_fails_the_gang_though_the_other_saves_and_exits_0(shared, tmp_path, culprit):
    job = gang(shared, tmp_path)
    end(tmp_path, 1 - culprit)
    (tmp_path / f"fail-{culprit}").touch()
    assert (shared.client.wait(job.id), job.get_status()) == (1, "failed")
    appear(tmp_path, f"stopped-{1 - culprit}")
    shared.wait_idle()
    assert evictions(shared, job) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_a_gang_resumes_after_a_workers_second_signal_though_the_other_member_fails(pool, tmp_path, rank):
    workers = pool.start(n1="cpu=2", n2="cpu=2")
    job = gang(pool, tmp_path)
    leaving = workers[(tmp_path / f"ready-{rank}").read_text()]
    pool.worker("n3", wait=False)
    leaving.terminate()
    wait_for(lambda: "draining" in pool.log_of(leaving))
    time.sleep(1.1)  # signals within a second count as one
    leaving.terminate()
    appear(tmp_path, f"stopped-{rank}")
    end(tmp_path, 1 - rank, "1")
    (tmp_path / f"fail-{1 - rank}").touch()  # as from a broken connection
    wait_for(lambda: "member_exited" in pool.story(job.id))
    end(tmp_path, rank)
    assert (pool.client.wait(job.id), evictions(pool, job), leaving.wait(45)) == (0, ["drain"], 0)


def test_a_gang_resumes_after_a_lost_node_though_rank_zero_exits_0(pool, tmp_path):
    pool.scheduler({"pool": {"node_timeout": 4}})
    workers = {name: pool.worker(name) for name in ("n1", "n2")}
    job = gang(pool, tmp_path)
    end(tmp_path, 0)
    workers[(tmp_path / "ready-1").read_text()].kill()
    pool.worker("n3", wait=False)
    assert (pool.client.wait(job.id), evictions(pool, job)) == (0, ["node_lost"])
