import os
import signal

import pytest

from admitq.client import measured
from admitq.events.use import Used, format_used
from admitq.workers.node import gpus
from admitq.workers.process.protocol import Board
from support import greedy_jobs as jobs
from support.dashboards import visitor
from support.greedy_jobs import MB
from support.pool import wait_for, wait_status

SMI = """#!/bin/sh
case "$1" in *utilization*) ;; *) exit 1;; esac
echo asked >> {folder}/asked
[ -e {folder}/hang ] && exec sleep 60
printf '0, GPU-aa11, 0, 300\\n1, GPU-bb22, 50, 2048\\n'
"""


def value_of(job):
    wait_status(job, "finished")
    return job.return_value(refresh=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    (folder / "nvidia-smi").write_text(SMI.format(folder=folder))
    (folder / "nvidia-smi").chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def pool(module_pool, folder):
    module_pool.scheduler(wait=False)
    module_pool.worker("n1", "cpu=2,memory=4Gi,gpu=2", env={"PATH": f"{folder}:{os.environ['PATH']}"})
    return module_pool


def used_by(pool, job):
    def released():
        return [event for event in pool.client.log(job=job.id) if event["type"] == "job_released"]

    return Used(**wait_for(released)[0]["used"])


def assert_next_job_is_small(pool, pid, sleep_s=0.0):
    job = pool.queue().enqueue(jobs.use, sleep_s=sleep_s)
    assert value_of(job) == pid
    used = used_by(pool, job)
    assert used.cpu_seconds < 0.1
    assert 5 * MB < used.peak_memory < 100 * MB


@pytest.mark.parametrize("then", ["return", "keep"])
def test_a_spike_is_seen_and_the_next_job_in_the_process_has_none_of_it(pool, folder, then):
    job = pool.queue().enqueue(jobs.use, 150, 0.2, then=then)
    used = used_by(pool, job)
    assert 0.2 <= used.cpu_seconds < 2
    assert 150 * MB <= used.peak_memory < 250 * MB
    assert len(pool.story(job.id)) == 4
    assert_next_job_is_small(pool, value_of(job))
    assert not (folder / "asked").exists()


@pytest.mark.parametrize("then", ["raise", "crash"])
def test_a_job_that_fails_is_measured(pool, then):
    used = used_by(pool, pool.queue().enqueue(jobs.use, 150, 0.2, then=then))
    assert 0.19 <= used.cpu_seconds < 2
    assert 150 * MB <= used.peak_memory < 250 * MB


def test_a_child_that_has_exited_counts(pool):
    job = pool.queue().enqueue(jobs.wait_for_child, mb=150, cpu_s=0.3)
    used = used_by(pool, job)
    assert 0.3 <= used.cpu_seconds < 0.6
    assert 145 * MB <= used.peak_memory < 250 * MB
    assert_next_job_is_small(pool, value_of(job))


@pytest.mark.parametrize("orphan", [False, True])
def test_a_child_that_lives_on_counts_for_its_own_job_alone(pool, orphan):
    job = pool.queue().enqueue(jobs.leave_child, orphan=orphan)
    pid, child = value_of(job)
    try:
        used = used_by(pool, job)
        assert used.cpu_seconds >= 0.28
        assert used.peak_memory >= 120 * MB
        assert_next_job_is_small(pool, pid, sleep_s=0.4)
    finally:
        os.kill(child, signal.SIGKILL)
    assert_next_job_is_small(pool, pid)


def test_forks_add_up_and_what_they_share_counts_once(pool):
    used = used_by(pool, pool.queue().enqueue(jobs.fork_and_share, 100, 3, each_mb=30, sleep_s=0.7))
    assert 190 * MB <= used.peak_memory < 300 * MB


def test_a_gang_of_programs_is_the_sum_of_its_members_and_is_shown_beside_its_request(pool):
    flags = ("--members", "2", "--resources", "memory=200Mi", "--name", "pair")
    job = pool.queue().fetch_job(pool.cli("submit", *flags, "--", *jobs.program(100, 0.25)).stdout.strip())
    used = used_by(pool, job)
    assert 0.5 <= used.cpu_seconds < 2
    assert 200 * MB <= used.peak_memory < 400 * MB
    why = pool.client.why(job.id)
    assert why.used == used
    assert "asked for 2 members of memory=200Mi, and used" in why.message
    group = pool.client.usage(by="name").groups["pair"]
    assert (group.peak_memory, group.asked_memory) == (used.peak_memory, 400 * MB)
    assert group.used_hours == {"cpu": pytest.approx(used.cpu_seconds / 3600)}
    assert [it.used for it in pool.client.jobs(state="finished", name="pair")] == [used]
    assert f'<dd id="used">{format_used(used)}</dd>' in visitor(pool.url).get(f"/jobs/{job.id}").text
    assert "Peak memory" in pool.cli("usage").stdout


def test_gpus_are_measured_and_one_that_is_idle_is_named(pool, folder, monkeypatch):
    job = pool.queue().options(resources={"gpu": 2}).enqueue(jobs.until_there_is, str(folder / "go"))
    wait_for(lambda: (used := pool.client.why(job.id).used) and used.gpu_seconds)
    assert "so far has used" in pool.client.why(job.id).message
    assert not [line for line in pool.client.status().warnings if "idle" in line]
    monkeypatch.setattr(measured, "IDLE_GPU_S", 0.1)
    (warning,) = wait_for(lambda: [line for line in pool.client.status().warnings if "idle" in line])
    assert f"job {job.id} holds GPU 0 of n1" in warning

    (folder / "hang").touch()
    asked = (folder / "asked").read_text()
    wait_for(lambda: (folder / "asked").read_text() != asked)
    (folder / "go").touch()
    assert used_by(pool, job).peak_gpu_memory == 2348 * MB
    assert value_of(pool.queue().enqueue(jobs.use))
    wait_for(lambda: not pool.redis.exists("admitq:use:n1"))


def test_a_device_with_no_figures_is_neither_measured_nor_called_idle():
    assert gpus.parse("0, GPU-a, [N/A], 37\nFailed to initialize NVML: Unknown Error\n") == {}
    holding = gpus.Holding((0,), board := Board.shared(), 0)
    holding.note({}, 5000)
    assert (holding.idle_s, board.gpu_s) == ({}, -1)
