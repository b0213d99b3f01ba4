"""The leading scheduler dies, or freezes."""

import signal

from support import jobs
from support.faults import PATIENT, PLAIN_STORY, assert_sound, events_of, wait_log, wait_started
from support.pool import result_of, wait_for
from support.proxy import Proxy


def test_a_standby_takes_over_from_a_killed_leader_and_running_jobs_are_untouched(pool, tmp_path):
    pool.worker("n1", "cpu=1", wait=False)
    leader = pool.scheduler(PATIENT, "--name", "first")
    standby = pool.scheduler(None, "--name", "second")
    queue, gate = pool.queue(), tmp_path / "gate"
    running, waiting = queue.enqueue(jobs.hold, gate, "kept"), queue.enqueue(jobs.add, 1, 1)
    wait_started(pool, running)

    leader.kill()
    late = queue.enqueue(jobs.add, 2, 2)
    wait_log(pool, standby, "leading")
    assert (pool.client.status().scheduler, waiting.get_status()) == ("second", "queued")
    gate.touch()

    assert [result_of(job).return_value for job in (running, waiting, late)] == ["kept", 2, 4]
    assert_sound(pool)
    assert (len(jobs.starts_of(gate)), pool.story(running.id)) == (1, PLAIN_STORY)
    assert not events_of(pool, "node_lost")


def test_a_frozen_leader_that_wakes_up_has_its_commit_refused(pool, tmp_path):
    pool.worker("n1", "cpu=1", wait=False)
    leader = pool.scheduler(PATIENT, "--name", "first")
    standby = pool.scheduler(None, "--name", "second")
    queue, gate = pool.queue(), tmp_path / "gate"
    wait_for(pool.client.nodes)

    leader.send_signal(signal.SIGSTOP)
    # The frozen leader still believes the node to be empty, and its blocked read receives this job.
    first = queue.enqueue(jobs.hold, gate)
    wait_log(pool, standby, "leading")
    second = queue.enqueue(jobs.hold, gate)
    wait_started(pool, first)
    wait_for(lambda: pool.story(second.id))
    before = pool.events()
    leader.send_signal(signal.SIGCONT)

    wait_log(pool, leader, "standing by; second leads")
    assert "another scheduler leads" in pool.log_of(leader)
    assert [e for e in pool.events()[len(before) :] if e["type"] != "reservation_made"] == []
    gate.touch()
    assert_sound(pool)
    assert (len(jobs.starts_of(gate)), pool.story(first.id)) == (2, PLAIN_STORY)


def test_a_commit_whose_reply_is_lost_has_one_effect(pool, tmp_path):
    with Proxy(pool.server.port) as proxy:
        pool.worker("n1", "cpu=1", wait=False)
        pool.scheduler(PATIENT, "--url", proxy.url)
        for kind in (b"job_admitted", b"job_released"):
            proxy.lose_reply_to(kind)
        gate = tmp_path / "gate"
        gate.touch()
        job = pool.queue().enqueue(jobs.hold, gate)
        wait_for(lambda: proxy.replies_lost == 2)

        assert result_of(pool.queue().enqueue(jobs.add, 1, 1)).return_value == 2
        assert_sound(pool)
        assert (len(jobs.starts_of(gate)), pool.story(job.id)) == (1, PLAIN_STORY)


def test_a_new_leader_puts_short_jobs_first_by_what_the_old_one_learnt(pool, tmp_path):
    config = {"pool": PATIENT["pool"] | {"order": "short-first", "backfill": "expected"}}
    pool.worker("n1", "cpu=1", wait=False)
    leader = pool.scheduler(config, "--name", "first")
    standby = pool.scheduler(None, "--name", "second")
    queue, gate = pool.queue(), tmp_path / "gate"
    result_of(queue.enqueue(jobs.add, 1, 1))
    wait_started(pool, queue.enqueue(jobs.hold, gate))
    unknown = queue.options(name="new").enqueue(jobs.add, 2, 2)
    wait_for(lambda: pool.story(unknown.id))

    leader.terminate()
    wait_log(pool, standby, "leading")
    known = queue.enqueue(jobs.add, 3, 3)
    wait_for(lambda: pool.story(known.id))
    assert "short-first puts it 30 min later" in pool.client.why(unknown.id).message
    gate.touch()

    assert_sound(pool)
    assert [event["job"] for event in events_of(pool, "job_admitted")][2:] == [known.id, unknown.id]
