"""A job's end meets Redis's size limits, a slow link, or a refusal that passes."""

import os
import re
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from redis import Redis, ResponseError
from rq import Callback, Repeat, Worker
from rq.command import send_stop_job_command
from rq.job import Dependency

from admitq.events.store.link import Link
from admitq.workers.node.rq_registration import RqRegistration
from support import fault_jobs, jobs
from support.faults import PATIENT, PLAIN_STORY, assert_sound, events_of, impatient, wait_log, wait_started
from support.pool import result_of, wait_for, wait_status
from support.proxy import Proxy

FAILURE = {"on_failure": Callback(fault_jobs.on_failure)}
CALLBACKS = {"on_success": Callback(fault_jobs.on_success), **FAILURE}


def calls(pool, job):
    return [call.decode() for call in pool.redis.lrange(f"calls:{job.id}", 0, -1)]


def worker_after(pool, code):
    program = f"{code}; import runpy; runpy.run_module('admitq', run_name='__main__')"
    pool.spawn([sys.executable, "-c", program, "worker", "--resources", "cpu=1"])


def size_named(job):
    return int(re.search(r"takes ([\d,]+) bytes", result_of(job).exc_string)[1].replace(",", ""))


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_what_is_past_a_size_limit_fails_its_own_job_only(pool, tmp_path, limit):
    pool.redis.execute_command("ACL SETUSER node on >word ~* &* +@all -config")
    pool.scheduler(PATIENT, wait=False)
    pool.worker("n1", "cpu=40", "--processes", "8", "--url", pool.url.replace("//", "//node:word@"))
    queue, gate = pool.queue(), tmp_path / "gate"
    plain = queue.enqueue(fault_jobs.noise, gate, 3_000_000, **FAILURE)
    called_back = queue.enqueue(fault_jobs.noise, gate, 3_000_000, **CALLBACKS)
    repeating = queue.enqueue(fault_jobs.noise, gate, 3_000_000, repeat=Repeat(2), **FAILURE)
    gang = queue.options(members=2).enqueue(fault_jobs.noise, gate, 3_000_000, **FAILURE)
    wordy = queue.enqueue(fault_jobs.fail_at_length, gate, 2_000_000, **FAILURE)
    # RQ saves these arguments again with the result, and by then they are past the limit.
    laden = queue.enqueue(fault_jobs.noise, gate, 100_000, os.urandom(2_000_000))
    # Freeing them is one transaction with their parent's result.
    heirs = [queue.enqueue(jobs.ignore, os.urandom(500_000), depends_on=laden) for _ in range(4)]
    too_much_together = [queue.enqueue(fault_jobs.noise, gate, 45_000) for _ in range(30)]
    wait_started(pool, plain, laden)
    pool.redis.config_set(limit, "1mb")
    gate.touch()

    for job in (plain, called_back, repeating, gang):
        assert 4_000_000 < size_named(job) < 4_001_000
    assert size_named(wordy) > 2_000_000
    assert re.search("(?s)ValueError: first .* last", result_of(wordy).exc_string)
    assert len(result_of(laden).return_value) == 100_000
    assert {result_of(job).type.name for job in heirs} == {"SUCCESSFUL"}
    assert {len(result_of(job).return_value) for job in too_much_together} == {45_000}
    assert_sound(pool)
    for job in (plain, called_back, repeating, gang, wordy):
        assert (job.get_status(), calls(pool, job), len(job.results())) == ("failed", ["failure"], 1)
    assert len(jobs.starts_of(gate)) == 37


def test_a_result_past_the_limit_of_a_stream_entry_is_not_sent(pool, tmp_path):
    """With that limit lowered in the worker, since a test cannot afford a gibibyte."""
    (tmp_path / "gate").touch()
    pool.scheduler(PATIENT, wait=False)
    lowered = "from admitq.workers.process import bulk; bulk.ENTRY_BYTES = 200_000"
    worker_after(pool, lowered)
    job = pool.queue().enqueue(fault_jobs.noise, tmp_path / "gate", 300_000, **FAILURE)
    assert 400_000 < size_named(job) < 401_000
    assert calls(pool, job) == ["failure"]


def test_large_arguments_and_results_on_a_slow_link_do_not_lose_the_node(pool, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    with Proxy(pool.server.port, bytes_per_s=1_000_000) as proxy:
        pool.scheduler(impatient(), wait=False)
        pool.worker("n1", "cpu=100", "--processes", "6", "--url", proxy.url)
        queue = pool.queue()
        coming = queue.enqueue(fault_jobs.noise, gate, 1, os.urandom(5_000_000))
        going = queue.enqueue(fault_jobs.noise, gate, 5_000_000)  # for longer than a socket's timeout
        medium = [queue.prepare_data(fault_jobs.noise, (gate, 1, os.urandom(50_000))) for _ in range(90)]
        batch = queue.enqueue_many(medium)

        assert [len(result_of(job).return_value) for job in (coming, going, *batch)] == [1, 5e6, *[1] * 90]
        assert not events_of(pool, "node_lost")
        assert len(jobs.starts_of(gate)) == 92


@contextmanager
def no_replicas(pool):
    pool.redis.config_set("min-replicas-to-write", 1)
    yield
    pool.redis.config_set("min-replicas-to-write", 0)


@contextmanager
def read_only(pool):
    pool.redis.execute_command("REPLICAOF", "127.0.0.1", pool.server.port)  # of itself, so it never syncs
    yield
    pool.redis.execute_command("REPLICAOF", "NO", "ONE")


@contextmanager
def master_down(pool):
    pool.redis.config_set("replica-serve-stale-data", "no")
    with read_only(pool):
        yield


@contextmanager
def cannot_save(pool):
    (in_the_way := pool.folder / "redis" / "dump.rdb").mkdir()
    pool.redis.config_set("save", "3600 1")
    pool.redis.bgsave()
    wait_for(lambda: pool.redis.info("persistence")["rdb_last_bgsave_status"] == "err")
    yield
    pool.redis.config_set("save", "")
    in_the_way.rmdir()


@contextmanager
def busy(pool):
    def spin():
        with suppress(ResponseError), Redis.from_url(pool.url, socket_timeout=60) as redis:
            redis.eval("while true do end", 0)

    def refuses():
        try:
            return not pool.redis.ping()
        except ResponseError:
            return True

    pool.redis.config_set("busy-reply-threshold", 50)
    (spinner := threading.Thread(target=spin)).start()
    wait_for(refuses)
    yield
    pool.redis.script_kill()
    spinner.join()


@pytest.mark.parametrize("refusal", [no_replicas, read_only, master_down, cannot_save, busy])
def test_a_refusal_that_outlasts_node_timeout_is_waited_out(pool, tmp_path, refusal):
    pool.start(impatient(), n1="cpu=8")
    queue, gate, again = pool.queue(), tmp_path / "gate", tmp_path / "again"
    plain = queue.enqueue(jobs.hold, gate, "plain")
    called_back = queue.enqueue(jobs.hold, gate, "called back", **CALLBACKS)
    parent = queue.enqueue(jobs.hold, tmp_path / "parent")
    chained = queue.enqueue(jobs.hold, gate, "chained", depends_on=parent, **FAILURE)
    (tmp_path / "parent").touch()
    last = queue.enqueue(jobs.add, 1, 1, depends_on=chained)
    failing = queue.enqueue(fault_jobs.hold_then_fail, gate, **CALLBACKS)
    silent = queue.enqueue(fault_jobs.hold_then_fail, gate)
    tolerant = queue.enqueue(jobs.add, 2, 2, depends_on=Dependency([silent], allow_failure=True))
    retried = queue.enqueue(fault_jobs.hold_then_retry, again)
    wait_started(pool, plain, called_back, chained, failing, silent, retried)
    wait_for(lambda: len(jobs.starts_of(gate)) == 5)

    with refusal(pool):
        gate.touch()
        again.touch()
        time.sleep(3.5)  # the refusal

    wait_status(retried, "finished")
    values = [result_of(job).return_value for job in (plain, called_back, chained, last, tolerant, retried)]
    assert values == ["plain", "called back", "chained", 2, 4, "again"]
    assert all(result_of(job).exc_string.endswith("ValueError: boom\n") for job in (failing, silent))
    assert_sound(pool)
    assert [calls(pool, job) for job in (called_back, chained, failing)] == [["success"], [], ["failure"]]
    assert [pool.story(job.id) for job in (plain, called_back, failing, silent)] == [PLAIN_STORY] * 4
    assert pool.story(chained.id) == ["job_deferred", *PLAIN_STORY]
    assert (len(jobs.starts_of(gate)), len(jobs.starts_of(again))) == (5, 2)
    assert not events_of(pool, "node_lost")


def test_a_result_too_large_gets_no_success_callback_after_a_refusal(pool, tmp_path):
    pool.start(PATIENT, n1="cpu=1")
    pool.redis.config_set("proto-max-bulk-len", "1mb")
    job = pool.queue().enqueue(fault_jobs.noise, gate := tmp_path / "gate", 1_000_000, **CALLBACKS)
    wait_for(lambda: jobs.starts_of(gate))
    with busy(pool):
        gate.touch()
        time.sleep(1)  # the refusal
    assert size_named(job) > 1_000_000
    assert calls(pool, job) == ["failure"]


def test_a_job_that_is_stopped_during_a_refusal_gets_its_callback_once(pool, tmp_path):
    worker = pool.start(PATIENT, n1="cpu=1")["n1"]
    job = pool.queue().enqueue(jobs.hold, tmp_path / "gate", on_stopped=Callback(fault_jobs.on_stopped))
    wait_for(lambda: jobs.starts_of(tmp_path / "gate") and job.get_executions())
    with no_replicas(pool):
        send_stop_job_command(pool.redis, job.id)
        wait_log(pool, worker, "failed: stopped")
        time.sleep(1)  # the refusal
    wait_status(job, "stopped")
    assert calls(pool, job) == ["stopped"]


def test_a_program_that_exits_during_a_refusal_is_not_killed_while_it_waits(pool, tmp_path):
    pool.scheduler(impatient(on_disconnect="stop"))  # first, so that the node has its lease from this config
    pool.worker("n1", "cpu=1")
    script = 'echo $$ >> "$0.started"; until [ -e "$0" ]; do sleep 0.02; done; echo bye; exit 3'
    job_id = pool.client.submit(["sh", "-c", script, str(gate := tmp_path / "gate")])
    wait_for(lambda: jobs.starts_of(gate))
    with no_replicas(pool):
        gate.touch()
        time.sleep(3.5)  # the refusal
    assert "exited with code 3" in result_of(pool.queue().fetch_job(job_id)).exc_string
    assert len(jobs.starts_of(gate)) == 1


@pytest.mark.parametrize(
    ("callback", "status"), [(None, "finished"), (Callback(jobs.ignore), "ready_to_enqueue")]
)
def test_a_job_that_fails_on_a_full_redis_frees_the_dependents_that_allow_it(
    pool, tmp_path, callback, status
):
    pool.start(PATIENT, n1="cpu=1")
    parent = pool.queue().enqueue(fault_jobs.hold_then_fail, tmp_path / "gate", on_failure=callback)
    child = pool.queue().enqueue(jobs.add, 2, 2, depends_on=Dependency([parent], allow_failure=True))
    wait_started(pool, parent)
    pool.redis.config_set("maxmemory", 1)
    (tmp_path / "gate").touch()
    wait_status(child, status)
    pool.redis.config_set("maxmemory", 0)
    assert result_of(child).return_value == 4


@pytest.mark.parametrize("first", ["support.tracing", "admitq.workers.worker"])
def test_a_wrapper_on_the_methods_of_rqs_worker_sees_each_job_once(pool, tmp_path, first):
    each = ["prepare_job_execution", "handle_execution_ended", "cleanup_execution"]
    each += ["increment_total_working_time"]
    success = ["handle_job_success", "increment_successful_job_count"]
    failure = ["handle_job_failure", "increment_failed_job_count"]
    pool.env["WRAPPED"] = str(seen := tmp_path / "seen")
    pool.scheduler(PATIENT, wait=False)
    names = [*each, *success, *failure]
    worker_after(pool, f"import {first}, support.tracing; support.tracing.wrap_worker(*{names})")
    queue, gate = pool.queue(), tmp_path / "gate"
    parent = queue.enqueue(jobs.hold, gate)
    child, failing = queue.enqueue(jobs.pid, depends_on=parent), queue.enqueue(jobs.pid, "too many")
    wait_started(pool, parent)
    with no_replicas(pool):
        gate.touch()
        wait_for(lambda: seen.exists() and "cleanup_execution" in seen.read_text())
    assert [result_of(job).type.name for job in (parent, child, failing)] == [*["SUCCESSFUL"] * 2, "FAILED"]
    assert_sound(pool)
    counts = Counter(seen.read_text().split())
    assert counts == dict.fromkeys(each, 3) | dict.fromkeys(success, 2) | dict.fromkeys(failure, 1)


def test_a_nodes_heartbeat_costs_the_same_however_many_queues_exist(pool):
    def traffic():
        stats = pool.redis.info("stats")
        return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]

    def update():
        presence.update(busy=False, finished=0, failed=0, working_s=0)

    pool.redis.sadd("rq:queues", *(f"rq:queue:customers/{n}" for n in range(12_000)))
    presence = RqRegistration(Link(pool.redis), "n1", ())
    update()
    before = traffic()
    update()
    assert traffic() - before < 10_000
    pool.redis.sadd("rq:queues", "rq:queue:a")
    update()
    assert len(presence.queues) == 12_001
    assert [worker.name for worker in Worker.all(queue=pool.queue("a"))] == ["n1"]
    presence.withdraw()
    assert not pool.redis.keys("rq:worker*")
