"""`admitq run --snapshot` on a real pool."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from admitq import InputError, RejectedError
from admitq.local.children import admitq_command
from support.pool import wait_for


@pytest.fixture(scope="module")
def pool(module_pool):
    (module_pool.folder / "tmp").mkdir()
    module_pool.scheduler({"queues": {"default": {}, "closed": {"users": ["somebody"]}}}, wait=False)
    module_pool.worker(env={"TMPDIR": str(module_pool.folder / "tmp")})
    return module_pool


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (work := tmp_path.resolve() / "work").mkdir()
    (work / "word").write_text("then\n")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(work.parent))
    monkeypatch.chdir(work)
    return work


def shell(pool, script, **options):
    return pool.client.run(["sh", "-c", script], snapshot=True, **options)


def printed(pool, job):
    return b"".join(pool.client.output(job)).decode()


def copies(pool):
    return list(pool.folder.glob("tmp/*/*"))


def wait_until_removed(pool):
    wait_for(lambda: not pool.redis.keys("admitq:bundle*"), "the copy to leave Redis")


def test_a_waiting_job_sees_no_later_edit_and_needs_no_folder_on_the_node(pool, work):
    (work / "src").mkdir()
    (work / "src/mine.py").write_text("print('imported')")
    pool.client.pause("default")
    script = "cat word; cd /; python3 -m mine"
    command = admitq_command("run", "-d", "--snapshot", "--output", "logs/out", "--", "sh", "-c", script)
    job = subprocess.check_output(
        command, env=pool.env | {"PYTHONPATH": str(work / "src")}, text=True
    ).strip()
    shutil.rmtree(work)
    pool.client.resume("default")
    assert (pool.client.wait(job), (work / "logs/out").read_text()) == (0, "then\nimported\n")
    assert copies(pool) == []
    wait_until_removed(pool)


def test_a_failed_job_is_retried_in_a_clean_copy_after_the_others_have_gone(pool, work, gate):
    failed = shell(pool, f"cat word; echo spoilt > word; test -e {gate}")
    assert pool.client.wait(failed) == 1
    kept = set(pool.redis.keys("admitq:bundle*"))
    cancelled, expired = (shell(pool, "true", labels={"no": "such"}, max_wait=wait) for wait in (None, 0.2))
    pool.client.cancel(cancelled)
    with pytest.raises(RejectedError):
        shell(pool, "true", queue="closed")
    wait_for(lambda: set(pool.redis.keys("admitq:bundle*")) == kept)
    gate.touch()
    report = pool.client.retry([failed, cancelled, expired])
    assert report.refused.keys() == {cancelled, expired}
    assert "(--snapshot) has been removed" in report.refused[expired]
    assert (pool.client.wait(failed), printed(pool, failed)) == (0, "then\n")
    assert (work / "word").read_text() == "then\n"
    wait_until_removed(pool)


def test_a_killed_run_leaves_no_copy(pool):
    job = shell(pool, "echo $$; exec sleep 60")
    program = psutil.Process(int(wait_for(lambda: printed(pool, job))))
    assert len(copies(pool)) == 1
    program.parent().send_signal(signal.SIGKILL)
    assert (pool.client.wait(job) > 0, copies(pool)) == (True, [])
    pool.queue().fetch_job(job).delete()
    wait_until_removed(pool)


def test_too_large_a_folder_stores_nothing(pool, work):
    os.truncate(work / "word", 101 * 10**6)
    before = pool.redis.keys("rq:job:*")
    with pytest.raises(InputError, match=r"word \(101 MB\)"):
        shell(pool, "true")
    assert (sorted(pool.redis.keys("rq:job:*")), pool.redis.keys("admitq:bundle*")) == (sorted(before), [])
