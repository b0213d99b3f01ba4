"""Drains that last, and quarantine, with real workers."""

import signal

import pytest
from rq.suspension import resume, suspend

from support import jobs
from support.dashboards import act, visitor
from support.faults import events_of, wait_log
from support.pool import result_of, wait_for, wait_status


@pytest.fixture(scope="module")
def shared(module_pool):
    module_pool.scheduler({"pool": {"quarantine_after": 6, "stop_grace": "100ms", "node_timeout": "3s"}})
    yield module_pool
    assert module_pool.client.verify().findings == []


def stop(pool, worker, name):
    worker.send_signal(signal.SIGTERM)
    wait_for(lambda: name not in pool.client.nodes())


def test_a_plain_drain_ends_at_a_resume_or_a_restart_and_the_others_do_not(shared, tmp_path):
    client, flags = shared.client, ("lasting", "cpu=2,gpu=2", "lasting")
    worker = shared.worker(*flags)

    def suspend_and_resume():
        for switch, held in ((suspend, True), (resume, False)):
            switch(shared.redis)
            wait_for(lambda held=held: ("worker" in shared.events()[-1].get("drained_by", ())) == held)
        return client.nodes()["lasting"].draining

    client.drain("lasting")
    assert not suspend_and_resume()
    client.drain("lasting")
    assert "GPU 0 out: <ECC>" in shared.cli("drain", "lasting", "--gpu", "0", "--reason", "<ECC>").stdout
    stop(shared, worker, "lasting")
    assert "lasting: away; GPU 0 out: <ECC>" in shared.cli("nodes").stdout
    http = visitor(shared.url)
    assert "GPU 0 out: &lt;ECC&gt;" in http.get("/nodes").text
    assert act(http, "drain", "lasting", keep="on", reason="fan").status_code == 200
    shared.worker(*flags)
    assert suspend_and_resume()
    assert "kept closed: fan" in http.get("/nodes").text
    assert act(http, "undrain", "lasting").status_code == 200

    client.drain("lasting", gpu=0)
    job = shared.queue("lasting").options(resources={"gpu": 1}).enqueue(jobs.hold, tmp_path / "gate")
    wait_status(job, "started")
    assert (client.nodes()["lasting"].devices, client.status().capacity["gpu"]) == ([0, 1], 1)
    client.drain("lasting", at="1s", reason="driver")
    assert (
        result_of(shared.queue("lasting").options(resumable=True).enqueue(jobs.add, 1, 2)).return_value == 3
    )
    wait_for(lambda: client.job(job.id).state == "waiting")
    assert "kept closed: driver" in client.why(job.id).message
    (tmp_path / "gate").touch()
    assert "takes jobs again" in shared.cli("drain", "lasting", "--undo").stdout
    wait_status(job, "finished")


def test_a_node_that_fails_what_others_run_is_named_and_then_closed(shared):
    client = shared.client
    bad = shared.worker("bad", "cpu=1", "bad", wait=False)
    shared.worker("good", "cpu=1", "good")
    for _ in range(5):
        wait_status(shared.queue("bad").options(name="work").enqueue(jobs.fail), "failed")
    assert not any("node bad" in warning for warning in client.status().warnings)
    shared.queue("good").options(name="work").enqueue(jobs.add, 1, 2)
    wait_for(lambda: any("node bad has failed 5" in warning for warning in client.status().warnings))
    shared.queue("bad").options(name="work").enqueue(jobs.fail)
    wait_for(lambda: client.nodes()["bad"].draining)
    stop(shared, bad, "bad")
    shared.worker("bad", "cpu=1", "bad")
    assert "quarantined: it failed 6 jobs in a row" in client.nodes()["bad"].causes(0)[0]
    client.drain("bad", undo=True)
    assert result_of(shared.queue("bad").enqueue(jobs.add, 1, 2)).return_value == 3


def test_lasting_drains_outlast_a_lost_node_a_new_config_and_a_new_leader(pool):
    client, config = pool.client, {"pool": {"node_timeout": "3s"}}
    worker = pool.worker("n1", "cpu=2,gpu=2", wait=False)
    leader = pool.scheduler(config)
    standby = pool.scheduler(wait=False)
    wait_for(client.nodes)
    client.drain("n1", gpu=0, reason="ECC")
    client.drain("n1", at="1h", reason="driver")
    client.drain("n1", keep=True, reason="fan")
    closures = client.nodes()["n1"].closures
    assert [closure.kind for closure in closures] == ["gpu", "at", "keep"]

    worker.kill()
    wait_for(lambda: client.status().away == {"n1": closures}, "the node to be lost")
    client.apply({"pool": {"node_timeout": "60s"}})
    leader.terminate()
    pool.worker("n1", "cpu=2,gpu=2")
    wait_log(pool, standby, "leading")
    job = pool.queue().options(resources={"gpu": 1}).enqueue(jobs.add, 1, 2)
    wait_for(lambda: client.job(job.id))
    assert (client.nodes()["n1"].closures, client.status().capacity["gpu"]) == (closures, 1)
    assert "kept closed: fan" in client.why(job.id).message

    client.drain("n1", undo=True)
    assert result_of(job).return_value == 3
    assert events_of(pool, "node_lost") and client.verify().findings == []
