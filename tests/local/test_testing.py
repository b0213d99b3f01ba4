"""`admitq.testing`, as a user's own test suite meets it."""

import re
import sys

import pytest
import rq

from admitq import InputError, WaitTimeoutError
from admitq.local import server
from admitq.testing import running_pool
from support import jobs
from support.launch import ROOT
from support.pool import alive, wait_for


def test_the_examples_of_the_manual_pass_and_leave_nothing_behind(launcher):
    page = (ROOT / "docs" / "testing.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page, re.S):
        (launcher.folder / name).write_text(code)

    done = launcher.run([sys.executable, "-P", "-m", "pytest", "-p", "no:cacheprovider"])

    assert "2 passed" in done.stdout
    assert launcher.survivors() == []
    assert not list(launcher.scratch.glob("admitq-*"))


def test_with_no_redis_it_carries_large_results_and_ends_a_job_that_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "server_program", lambda: None)
    gate = tmp_path / "never"
    with running_pool() as pool:
        large = bytes(range(256)) * 20_000
        pool.connection.set("large", large)
        assert pool.connection.get("large") == large
        failed = pool.queue().enqueue(jobs.fail, "on purpose")
        pool.wait()
        assert "ValueError: on purpose" in failed.latest_result().exc_string
        assert "on purpose" in pool.logs()

        pool.queue().enqueue(jobs.hold, str(gate))
        (pid,) = wait_for(lambda: jobs.starts_of(gate))
        with pytest.raises(WaitTimeoutError, match="to be idle"):
            pool.wait(timeout=0.1)
    assert not alive(pid)


def test_after_wait_rq_shows_each_jobs_end_and_a_timeout_names_the_holdup():
    with running_pool({"queues": {"default": {"max": {"cpu": 2}}}}) as pool:
        for _ in range(3):
            for queue, status in (
                (rq.Queue(connection=pool.connection), "finished"),
                (pool.queue().options(resources={"cpu": 3}), "failed"),
                (pool.queue().options(resources={"gpu": 1}, max_wait=0.05), "failed"),
            ):
                job = queue.enqueue(jobs.add, 1, 2)
                pool.wait()
                assert job.get_status() == status
        job = pool.queue().options(resources={"gpu": 1}).enqueue(jobs.add, 1, 2)
        wait_for(lambda: pool.client.job(job.id))
        with pytest.raises(WaitTimeoutError, match=f"Job {job.id} is waiting: .*gpu"):
            pool.wait(timeout=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": {"queue": {}}}, "nearest known one is 'queues'"),
        ({"config": "missing.toml"}, "cannot read missing.toml"),
        ({"nodes": {"a": {"cpu": "many"}}}, "nodes.a.resources"),
    ],
)
def test_a_bad_config_or_node_is_named(arguments, message):
    with pytest.raises(InputError, match=message), running_pool(**arguments):
        pass


def test_a_node_can_have_a_flavor_and_labels():
    big = {"resources": {"gpu": 8}, "flavor": "h100", "labels": {"rack": "r1"}, "queues": ["vision"]}
    with running_pool(nodes={"big": big, "plain": {"cpu": 1}}) as pool:
        found = [(node.flavor, node.labels, node.queues) for node in pool.client.nodes().values()]
        assert found == [("h100", {"rack": "r1"}, ["vision"]), (None, {}, [])]
