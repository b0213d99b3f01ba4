"""Measures pages of ended jobs, the bytes of a record, and what a large cancel costs other jobs.

python benchmarks/records.py --records 1000000 --cancel 100000
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from redis import Redis
from rig import Rig

import admitq
from admitq.events import commands as c
from admitq.events.config import NodeConfig
from admitq.events.options import Options
from admitq.events.store import inbox, keys
from admitq.events.store.link import Link
from admitq.events.store.records import count_records
from admitq.events.use import Used
from admitq.local.children import admitq_command
from admitq.local.server import LocalRedis
from admitq.scheduler.projector import Projector

BATCH, PAGE, ROUNDS, FEW = 500, 50, 21, 1000
USED = Used(12.345678, 3 * 2**30, 10.5, 2**34)
PAGES = {
    "state": {},
    "queue": {"queue": "research/team3"},
    "parent queue": {"queue": "research"},
    "name": {"name": "tasks.step_7"},
    "glob": {"name": "tasks.step_*"},
    "queue of the oldest": {"queue": "retired"},
    "name of the oldest": {"name": "tasks.retired"},
    "name of none": {"name": "tasks.never"},
}


def fail_jobs(link, count):
    """Through the scheduler's own commits, with no worker. The oldest have their own queue and name."""
    projector = Projector(link, "filler", {"pool": {"keep_jobs": count}})
    projector.step(block=False)
    core = projector.term.core
    core.handle(
        c.Join(id=inbox.new_id(), node="node-1", agent="agent", spec=NodeConfig(resources={"cpu": 1}))
    )
    for number in range(count):
        job, old = str(uuid.uuid4()), number < PAGE
        core.handle(
            c.Enqueue(
                id=inbox.new_id(),
                job=job,
                actor="someone@laptop",
                queue="retired" if old else f"research/team{number % 10}",
                name="tasks.retired" if old else f"tasks.step_{number % 13}",
                options=Options(tags={"sweep": str(number // 100)}),
            )
        )
        core.schedule()
        token = core.state.jobs[job].run.token
        core.handle(c.Finish(job=job, token=token, outcome="failed", cause="ConnectionError", used=USED))
        if number % BATCH == BATCH - 1 or number == count - 1:
            link.call("HSET", keys.BEATS, "agent", f"{link.now_ms()} 60000")
            projector.step(block=False)
            link.call("XTRIM", keys.LOG, "MAXLEN", 10)  # nothing here reads the log
    assert count_records(link)["failed"] == count


def page_ms(client, selectors):
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        found = client.jobs(state="failed", limit=PAGE, **selectors)
        times.append(time.perf_counter() - began)
    assert len(found) == (0 if selectors is PAGES["name of none"] else PAGE)
    return round(1000 * statistics.median(times), 2)


def measure_records(folder, count):
    server = LocalRedis(folder / f"records-{count}", settings=["--appendonly", "no", "--save", ""])
    server.start()
    try:
        redis = Redis.from_url(server.url)
        fail_jobs(Link(redis), count)
        with admitq.Client(server.url) as client:
            pages = {name: page_ms(client, selectors) for name, selectors in PAGES.items()}
            began = time.perf_counter()
            client.failures()
            grouping_s = time.perf_counter() - began
        size = sum(redis.memory_usage(key, samples=0) for key in redis.scan_iter(f"{keys.RECORDS}*"))
    finally:
        server.stop()
    return {
        "records": count,
        "bytes_each": round(size / count),
        "page_ms": pages,
        "failures_s": round(grouping_s, 2),
    }


def admissions_while(rig, going_on):
    """One job after another, each timed from its enqueue until a worker has run it."""
    queue, waits = admitq.Queue("others", connection=rig.redis), []
    while going_on(len(waits)):
        began = time.perf_counter()
        assert queue.enqueue("os.getpid").latest_result(timeout=60)
        waits.append(1000 * (time.perf_counter() - began))
        time.sleep(0.01)
    return {
        "jobs": len(waits),
        "median_ms": round(statistics.median(waits), 1),
        "max_ms": round(max(waits), 1),
    }


def measure_cancel(folder, count):
    with Rig(folder, {"pool": {}}, ["scheduler"], {"node": "cpu=2"}, limit_s=1800) as rig:
        rig.client.pause("backlog")
        queue = admitq.Queue("backlog", connection=rig.redis)
        for start in range(0, count, BATCH):
            queue.enqueue_many([queue.prepare_data("os.getpid") for _ in range(min(BATCH, count - start))])
        rig.wait_for(lambda: rig.client.status().queues["backlog"].waiting == count, "the backlog")
        admissions_while(rig, lambda done: done < 5)  # to warm the worker
        before = admissions_while(rig, lambda done: done < 100)
        began = time.perf_counter()
        command = admitq_command("cancel", "--queue", "backlog", "--yes", "--json", "--url", rig.server.url)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:  # its progress shows
            during = admissions_while(rig, lambda _: process.poll() is None)
            assert json.load(process.stdout)["changed"] == count
        seconds = round(time.perf_counter() - began, 1)
    return {"cancelled": count, "seconds": seconds, "others_before": before, "others_during": during}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help=f"to compare with {FEW:,}; 0 for none")
    parser.add_argument("--cancel", type=int, default=100_000, help="0 for none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for count in sorted({FEW, max(FEW, options.records)}) if options.records else ():
            print(json.dumps(measure_records(Path(name), count)), flush=True)
        if options.cancel:
            print(json.dumps(measure_cancel(Path(name), options.cancel)))


if __name__ == "__main__":
    main()
