import csv
import io
import json
import os
import signal
import sys

import psutil
import pytest

import admitq
from admitq.events.store import keys, snapshots
from admitq.scheduler import retention
from support import jobs
from support.histories import Story
from support.pool import TESTS, alive, result_of, wait_for, wait_status

KEEP = {"keep_events": 100, "snapshot_every": 100}
QUEUES = {"small": {"max": {"cpu": 1}}, "slow": {"rate": "1/h"}, "strict": {"order": "strict"}}


@pytest.fixture(scope="module")
def live(server):
    server.env["ADMITQ_ARCHIVE"] = str(server.folder / "archive")
    server.client = admitq.Client(server.url, archive=server.folder / "archive")
    server.start({"pool": KEEP | {"reserve_after": "never"}, "queues": QUEUES}, n1="cpu=2")
    return server


def why(live, job, state, reason):
    wait_for(lambda: (found := live.client.why(job.id)).state == state and found.reason == reason, reason)
    return live.client.why(job.id)


def test_the_leader_archives_and_trims_and_survives_a_repair(live, tmp_path):
    queue = live.queue("bulk")
    first = queue.enqueue(jobs.add, 1, 1, job_id="-1")

    def trimmed():
        result_of([queue.enqueue(jobs.add, 1, 1) for _ in range(15)][-1])
        return live.redis.xrange(keys.LOG, count=1)[0][0] != b"1-0"

    wait_for(trimmed, timeout=100)
    rows = list(csv.DictReader(io.StringIO(live.cli("log", "--csv", f"--job={first.id}").stdout)))
    assert [row["job"] for row in rows] == ["'-1"] * 4
    live.redis.hset(keys.view("waiting"), "ghost", "[]")
    assert not live.client.verify().ok
    assert "Repaired" in live.cli("verify", "--repair").stdout
    assert result_of(queue.enqueue(jobs.add, 1, 2)).return_value == 3
    simulated = json.loads(live.cli("simulate", "--since", "1h", "--json").stdout)
    assert simulated["jobs"]["-1"]["state"] == "finished"
    cursor = tmp_path / "cursor"
    cursor.write_text("2")
    consumer = live.spawn([sys.executable, str(TESTS.parent / "examples" / "consumer.py"), str(cursor)])
    wait_for(lambda: cursor.read_text() != "2")
    assert live.log_of(consumer).startswith("3 ")


def test_why_tells_how_a_job_left(live):
    large = live.queue("small").options(resources={"cpu": 2}).enqueue(jobs.add, 1, 1)
    wait_status(large, "failed")
    assert "max of 1" in why(live, large, "rejected", "queue_max").message
    hasty = live.queue().options(resources={"gpu": 1}, max_wait=0).enqueue(jobs.add, 1, 1)
    why(live, hasty, "expired", "max_wait")
    why(live, live.queue().enqueue(jobs.fail), "failed", "failed")


def test_why_gives_each_reason_to_wait_and_a_dry_run_changes_nothing(live, tmp_path):
    client, gate = live.client, str(tmp_path / "gate")

    def add(queue, **options):
        return live.queue(queue).options(**options).enqueue(jobs.add, 1, 1)

    result_of(add("slow"))
    why(live, add("slow"), "waiting", "rate")
    why(live, add("default", resources={"gpu": 9}), "waiting", "no_node")
    client.pause("idle")
    why(live, add("idle"), "waiting", "paused")
    holder = live.queue("small").enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate))
    why(live, live.queue().enqueue(jobs.add, 1, 1, depends_on=holder), "waiting", "dependency")
    urgent = add("small", priority=5)
    why(live, urgent, "waiting", "queue_max")
    why(live, add("strict", resources={"cpu": 2}), "waiting", "no_room")
    why(live, add("strict"), "waiting", "behind")
    seq = client.status().seq
    found = client.dry_run({"queues": QUEUES | {"small": {"max": {"cpu": 1}, "preempt": "lower"}}})
    assert [(e.job, e.by) for e in found.evicted] == [(holder.id, urgent.id)]
    assert any(a.job == urgent.id and a.after_evictions for a in found.admitted)
    assert client.status().seq == seq
    admitq.Client(live.url, actor="operator").evict(holder.id)
    wait_for(lambda: len(jobs.starts_of(gate)) == 2)
    (tmp_path / "gate").touch()
    assert why(live, holder, "finished", "finished").evicted_by == "operator"


def test_why_names_a_reservation_an_eviction_and_a_missing_scheduler(pool, tmp_path):
    queues = {"default": {"preempt": "lower", "reserve_after": 0, "stop_grace": "1h"}}
    scheduler = pool.scheduler({"queues": queues})
    worker, gate = pool.worker("n1", "cpu=2"), str(tmp_path / "gate")

    def add(cpu, **options):
        return pool.queue().options(resources={"cpu": cpu}, **options).enqueue(jobs.add, 1, 1)

    holder = pool.queue().enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate))
    large = add(2)
    small = add(1)
    assert why(pool, small, "waiting", "reserved").by == large.id
    assert "has a reservation on n1" in pool.client.why(large.id).message
    worker.send_signal(signal.SIGSTOP)  # so that the victim is slow to stop
    urgent = add(2, priority=5)
    found = why(pool, urgent, "waiting", "preempting")
    assert holder.id in found.message
    assert found.expected_at == pool.events(holder.id)[-1]["deadline"]
    assert why(pool, holder, "running", "stopping").by == urgent.id
    scheduler.terminate()
    scheduler.wait()
    for job in (small, add(1)):
        why(pool, job, "waiting", "no_scheduler")
    why(pool, holder, "running", "running")


def test_a_round_dies_with_its_scheduler(pool, tmp_path):
    story = Story(pool.url, tmp_path / "archive").rounds(1)
    story.play(150)
    story.link.call("DEL", keys.LEADER)
    # Reading a pipe that nobody writes keeps the round waiting, with the archive's lock in its hands.
    [seal] = story.folder.glob("*/*.seal")
    seal.rename(tmp_path / "seal")
    os.mkfifo(seal)
    scheduler = pool.scheduler(None, "--archive", str(story.folder))
    wait_for(lambda: len(snapshots.headers(story.link)) == 2)
    [child] = psutil.Process(scheduler.pid).children()
    wait_for(lambda: any(file.path.endswith(".lock") for file in child.open_files()))
    scheduler.kill()
    wait_for(lambda: not alive(child.pid), "the round to end")
    (tmp_path / "seal").replace(seal)
    retention.keep(story.link, story.folder)
    assert snapshots.archived(story.link).seq == story.client.status().seq
    assert story.client.verify().findings == []
