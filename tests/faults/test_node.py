"""A node dies, freezes, is cut off, or has the wrong time."""

import signal
import sys
from pathlib import Path

from rq import Retry

from support import fault_jobs, jobs
from support.faults import PLAIN_STORY, RERUN_STORY, assert_sound, events_of, impatient, wait_started
from support.pool import alive, result_of, wait_for
from support.proxy import Proxy

WITH_A_WRONG_CLOCK = """
import sys, time, time_machine
time_machine.travel(time.time() + float(sys.argv.pop(1))).start()
from admitq.cli import main
main()
"""


def test_a_killed_agents_jobs_die_and_rerun_with_no_retry_spent_until_max_losses(pool, tmp_path):
    first = pool.start(impatient(max_losses=1), n1="cpu=1")["n1"]
    gate = tmp_path / "gate"
    job = pool.queue().enqueue(fault_jobs.stubborn, gate, retry=Retry(2))
    wait_started(pool, job)
    wait_for(lambda: len(fault_jobs.survivors(gate)) == 2)
    second = pool.worker("n2", "cpu=1", wait=False)

    first.kill()
    wait_for(lambda: not any(map(alive, jobs.starts_of(gate)[:2])), "the job and its child to die")
    wait_for(lambda: len(jobs.starts_of(gate)) == 4 and pool.story(job.id).count("job_started") == 2)
    job.refresh()
    assert (job.retries_left, job.worker_name) == (2, "n2")

    second.kill()
    assert "max_losses" in result_of(job).exc_string
    assert (job.get_status(), pool.story(job.id), fault_jobs.survivors(gate)) == ("failed", RERUN_STORY, [])
    assert_sound(pool)


def test_a_worker_restarted_under_its_name_reruns_its_jobs_without_waiting_for_the_timeout(pool, tmp_path):
    worker = pool.start({"pool": {"node_timeout": "1h"}}, n1="cpu=1")["n1"]
    job = pool.queue().enqueue(fault_jobs.hold_alone, tmp_path / "gate")
    wait_for(lambda: jobs.starts_of(tmp_path / "gate"))
    worker.kill()
    pool.worker("n1", "cpu=1")
    assert result_of(job).return_value == []
    assert [event["reason"] for event in events_of(pool, "node_lost")] == ["replaced"]


def test_a_frozen_nodes_late_results_are_refused_and_its_stale_jobs_are_killed(pool, tmp_path):
    config = impatient() | {"queues": {"alone": {"on_disconnect": "stop"}}}
    frozen = pool.start(config, n1="cpu=4")["n1"]
    queue = pool.queue()
    late = queue.enqueue(fault_jobs.hold_by_node, tmp_path / "late")
    failing = queue.enqueue(fault_jobs.hold_by_node, tmp_path / "failing", "n1")
    stale = queue.enqueue(fault_jobs.hold_by_node, tmp_path / "stale")
    alone = pool.queue("alone").enqueue(fault_jobs.hold_alone, tmp_path / "alone")
    wait_started(pool, late, failing, stale, alone)
    wait_for(lambda: len(list(tmp_path.glob("*.started"))) == 4)

    frozen.send_signal(signal.SIGSTOP)
    pool.worker("n2", "cpu=4")
    assert result_of(alone).return_value == []
    for name in ("late", "failing"):
        Path(tmp_path / f"{name}-n1").touch()
    wait_for(lambda: len(list(tmp_path.glob("*-n1.ended"))) == 2)
    assert fault_jobs.survivors(tmp_path / "stale-n1")
    frozen.send_signal(signal.SIGCONT)

    wait_for(lambda: not fault_jobs.survivors(tmp_path / "stale-n1"), "the stale job to be killed")
    wait_for(lambda: "n1" in pool.client.nodes(), "the node to join again")
    wait_started(pool, late, failing, stale)
    assert [job.results() for job in (late, failing, stale)] == [[], [], []]
    for name in ("late", "failing", "stale"):
        Path(tmp_path / f"{name}-n2").touch()
    assert_sound(pool)
    for job in (late, failing, stale):
        assert [result.return_value for result in job.results()] == ["n2"]
        assert pool.story(job.id) == RERUN_STORY


def test_a_cut_off_node_stops_what_must_not_overlap_and_loses_the_rest_on_return(pool, tmp_path):
    with Proxy(pool.server.port) as proxy:
        pool.scheduler(impatient() | {"queues": {"alone": {"on_disconnect": "stop"}}}, wait=False)
        pool.worker("n1", "cpu=3", "--url", proxy.url)
        late = pool.queue().enqueue(fault_jobs.hold_by_node, tmp_path / "late")
        stale = pool.queue().enqueue(fault_jobs.hold_by_node, tmp_path / "stale")
        alone = pool.queue("alone").enqueue(fault_jobs.hold_alone, tmp_path / "alone")
        wait_started(pool, late, stale, alone)
        wait_for(lambda: len(list(tmp_path.glob("*.started"))) == 3)

        proxy.cut()
        (tmp_path / "late-n1").touch()
        pool.worker("n2", "cpu=3")
        assert result_of(alone).return_value == []
        assert fault_jobs.survivors(tmp_path / "stale-n1")
        proxy.mend()

        wait_for(lambda: not fault_jobs.survivors(tmp_path / "stale-n1"), "the stale job to be killed")
        wait_for(lambda: "n1" in pool.client.nodes(), "the node to join again")
        for name in ("late", "stale"):
            (tmp_path / f"{name}-n2").touch()
        assert_sound(pool)
        assert [[result.return_value for result in job.results()] for job in (late, stale)] == [["n2"]] * 2
        assert [event["node"] for event in events_of(pool, "node_lost")] == ["n1"]


def test_a_job_that_outlasts_its_leases_starts_once_on_hosts_whose_clocks_are_wrong(pool, tmp_path):
    def skewed(seconds, *arguments):
        pool.spawn([sys.executable, "-P", "-c", WITH_A_WRONG_CLOCK, str(seconds), *arguments])

    skewed(86_400, "scheduler", "--config", pool.config_file(impatient(on_disconnect="stop")))
    skewed(-86_400, "worker", "--name", "behind", "--resources", "cpu=1")
    skewed(2 * 86_400, "worker", "--name", "ahead", "--resources", "cpu=1")
    wait_for(lambda: len(pool.client.nodes()) == 2)
    gate, began = tmp_path / "gate", pool.redis.time()[0]
    both = [pool.queue().enqueue(jobs.hold, gate, n) for n in range(2)]
    wait_started(pool, *both)

    wait_for(lambda: pool.redis.time()[0] > began + 7, "two node timeouts and two leader's leases")
    pool.queue().started_job_registry.cleanup()
    gate.touch()
    assert [result_of(job).return_value for job in both] == [0, 1]
    assert_sound(pool)
    assert (len(jobs.starts_of(gate)), [pool.story(job.id) for job in both]) == (2, [PLAIN_STORY] * 2)
    assert all(abs(event["at"] / 1000 - began) < 600 for event in pool.events())
    assert sorted(pool.queue().finished_job_registry.get_job_ids()) == sorted(job.id for job in both)
