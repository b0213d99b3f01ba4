import logging
import os
import signal

import pytest
import rq

from admitq.workers.process import cgroup, enforcement
from admitq.workers.process.protocol import Board
from support import greedy_jobs as jobs
from support.pool import alive, wait_for, wait_status

SMALL = {"memory": "100Mi"}


def value_of(job):
    wait_status(job, "finished")
    return job.return_value(refresh=True)


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.scheduler(wait=False)
    flags, env = ("--enforce", "--coroutines", "4"), {"OMP_NUM_THREADS": "", "MKL_NUM_THREADS": "7"}
    worker = module_pool.worker("n1", "cpu=4,memory=4Gi", *flags, env=env)
    assert "enforcing memory" in module_pool.log_of(worker)
    return module_pool


def ends_of(pool, job, count=1):
    def released():
        found = [event for event in pool.client.log(job=job.id) if event["type"] == "job_released"]
        return len(found) == count and found

    return wait_for(released)


def test_a_greedy_job_is_killed_alone_and_fails_like_any_other(pool, tmp_path):
    queue = pool.queue()
    neighbour = pool.queue().options(resources=SMALL).enqueue(jobs.until_there_is, str(tmp_path / "go"))
    again = {"retry": rq.Retry(1), "on_failure": rq.Callback(jobs.note_failure)}
    job = pool.queue().options(resources=SMALL).enqueue(jobs.use, 200, sleep_s=60, **again)
    crashed = queue.enqueue(jobs.use, then="crash", **again)
    ends = ends_of(pool, job, 2)
    assert [end["cause"] for end in ends] == ["out_of_memory"] * 2
    assert ends[1]["used"]["peak_memory"] > 100 * jobs.MB
    assert "limit of 100Mi" in pool.client.why(job.id).message
    assert ends_of(pool, crashed, 2)[1]["cause"] == "signal 9"

    def calls(it):
        return pool.redis.lrange("failures", 0, -1).count(it.id.encode())

    wait_for(lambda: calls(job) == calls(crashed))
    (tmp_path / "go").touch()
    wait_status(neighbour, "finished")


def test_children_count_together_and_die_with_the_job(pool, tmp_path):
    pids = tmp_path / "pids"
    job = pool.queue().options(resources=SMALL).enqueue(jobs.fork_and_share, 0, 3, 45, 60, str(pids))
    assert ends_of(pool, job)[0]["cause"] == "out_of_memory"
    assert not any(alive(int(pid)) for pid in pids.read_text().split())


def test_an_async_job_that_names_memory_is_held_to_it_too(pool):
    job = pool.queue().options(resources=SMALL).enqueue(jobs.hold, 200, 60)
    assert ends_of(pool, job)[0]["cause"] == "out_of_memory"
    assert "used" not in ends_of(pool, pool.queue().enqueue(jobs.hold, 1, 0))[0]


def test_what_is_left_over_or_shared_kills_nobody(pool):
    queue = pool.queue()
    pid = value_of(queue.enqueue(jobs.use, 200, then="keep"))
    _, child = value_of(queue.enqueue(jobs.leave_child, orphan=False, cpu_s=0))
    try:
        assert value_of(pool.queue().options(resources=SMALL).enqueue(jobs.use, 70, sleep_s=0.3)) == pid
    finally:
        os.kill(child, signal.SIGKILL)
    assert value_of(pool.queue().options(resources=SMALL).enqueue(jobs.fork_and_share, 70, 4))


def test_threads_follow_the_cpu_unless_the_operator_has_set_them(pool):
    found = [
        value_of(pool.queue().options(resources={"cpu": cpu}).enqueue(jobs.threads)) for cpu in (0.25, 3, 1.5)
    ]
    assert [values for values, _ in found] == [["1", "7"], ["3", "7"], ["1", "7"]]
    assert found[0][1] != found[1][1]  # a library may have read the first number


def test_a_program_gets_its_number_of_threads_too(pool):
    job = pool.client.submit(["sh", "-c", "echo $OMP_NUM_THREADS $MKL_NUM_THREADS"], resources={"cpu": 3})
    assert b"".join(pool.client.output(job, follow=True)) == b"3 7\n"


@pytest.fixture
def delegated(tmp_path):
    """Plain files where the kernel's would be, as in a container."""
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (folder := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for name, text in {
        "cgroup.controllers": "cpu io memory",
        "cgroup.procs": os.getpid(),
        "memory.max": "max",
    }.items():
        (folder / name).write_text(f"{text}\n")
    return folder


def test_a_delegated_cgroup_gets_each_jobs_limits(delegated, tmp_path, caplog, monkeypatch):
    for name in enforcement.THREAD_VARIABLES:
        monkeypatch.setenv(name, "1")
    with caplog.at_level(logging.INFO, "admitq.worker"):
        rules = enforcement.Enforcement(tmp_path)
    assert "memory and CPU with a cgroup" in caplog.text
    assert (delegated / "agent/cgroup.procs").read_text() == str(os.getpid())
    assert (delegated / "cgroup.subtree_control").read_text() == "+memory +cpu"
    rules.enter_guardian()
    (own := delegated / f"job-{os.getpid()}").mkdir()
    (own / "memory.stat").write_text("anon 30\nfile 900\nshmem 4\n")
    names = ("memory.max", "memory.swap.max", "cpu.max", "memory.oom.group", "cgroup.procs")
    for name in names:
        (own / name).touch()
    rules.confine(Board.shared(), 1500, 1000)
    assert [(own / name).read_text() for name in names] == [
        "1034",
        "0",
        "150000 100000",
        "1",
        str(os.getpid()),
    ]
    rules.confine(Board.shared(), 0, 0)
    assert [(own / name).read_text() for name in names[:3]] == ["max", "max", "max 100000"]
    for events, verdict in (("oom 0\noom_kill 1\n", False), ("oom 1\noom_kill 2\n", True)):
        (own / "memory.events").write_text(events)
        assert rules.cgroup.ran_out() is verdict


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("cgroup.controllers", "cpu", "memory controller"),
        ("cgroup.procs", "1\n2", "shares"),
        ("memory.max", None, "not delegated"),
    ],
)
def test_a_cgroup_that_is_not_the_workers_own_is_left_alone(delegated, tmp_path, name, text, why):
    if text is None:
        (delegated / name).unlink()
    else:
        (delegated / name).write_text(text)
    with pytest.raises(cgroup.NoCgroupError, match=why):
        cgroup.take_over(tmp_path)
    assert not (delegated / "agent").exists()
