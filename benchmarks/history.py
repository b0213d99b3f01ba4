"""Runs real jobs through a pool with an archive, and measures what the history costs.

python benchmarks/history.py --jobs 1000000
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
from redis import Redis

import admitq
from admitq.local.children import admitq_command, spawn, stop
from admitq.local.server import LocalRedis

BATCH = 500
SAMPLES = 10
MIB = 2**20


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def measured(*arguments):
    """A command's seconds and peak memory in MiB. Its progress bar shows, and its output is dropped."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen(admitq_command(*arguments), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    assert process.returncode == 0, arguments
    return {"seconds": round(time.monotonic() - began, 1), "peak_mib": round(peak / MIB)}


def time_to_stand_by(url, archive):
    """A new scheduler's seconds until it could lead. The leader stays, so that a leak in it would show."""
    began = time.monotonic()
    command = admitq_command("scheduler", "--url", url, "--archive", archive)
    with subprocess.Popen(command, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as process:
        assert any("standing by" in line for line in process.stdout)
        took = time.monotonic() - began
        process.terminate()
    return round(took, 2)


def run(options, folder, url, processes):
    redis, archive = Redis.from_url(url), str(folder / "archive")
    client, queue = admitq.Client(url, archive=archive), admitq.Queue(connection=redis)
    client.apply({"pool": {"keep_events": options.keep_events, "snapshot_every": options.snapshot_every}})

    def live_jobs():
        status = client.status()
        return status.inbox + sum(row.waiting + row.running for row in status.queues.values())

    scheduler = spawn(admitq_command("scheduler", "--url", url, "--archive", archive))
    processes.append(scheduler)
    processes.append(spawn(admitq_command("worker", "-u", url, "-r", "cpu=64", "--processes", "2")))
    sent = 0
    for sample in range(1, SAMPLES + 1):
        while size := min(BATCH, options.jobs * sample // SAMPLES - sent):
            queue.enqueue_many([queue.prepare_data("os.getpid", result_ttl=1) for _ in range(size)])
            sent += size
            wait_until(lambda: live_jobs() <= BATCH)
        wait_until(lambda: not live_jobs())
        row = {
            "jobs": sent,
            "events_in_redis": redis.xlen("admitq:log"),
            "redis_mib": round(redis.info("memory")["used_memory"] / MIB, 1),
            "scheduler_mib": round(psutil.Process(scheduler.pid).memory_info().rss / MIB),
        }
        row["restart_s"] = time_to_stand_by(url, archive)
        print(json.dumps(row), flush=True)

    live = client.status()
    source = ("--url", url, "--archive", archive)
    for name, arguments in {
        "export of a tenth": ("log", "--json", "--until", str(live.seq // 10)),
        "export": ("log", "--json"),
        "replay": ("replay",),
        "verify from nothing": ("verify",),
    }.items():
        print(json.dumps({name: measured(*arguments, *source)}), flush=True)
    replayed, verified = client.replay(live.seq), client.verify()
    equal = (
        verified.ok and verified.start == 0 and (replayed.queues, replayed.nodes) == (live.queues, live.nodes)
    )
    size = sum(path.stat().st_size for path in Path(archive).rglob("*"))
    print(json.dumps({"events": live.seq, "archive_mib": round(size / MIB, 1), "replay_equals_live": equal}))
    assert equal, msgspec.json.encode(verified)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--keep-events", type=int, default=1_000_000)
    parser.add_argument("--snapshot-every", type=int, default=100_000)
    options, processes = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        server = LocalRedis(Path(folder) / "redis")
        server.start()
        try:
            run(options, Path(folder), server.url, processes)
        finally:
            stop(processes)
            server.stop()


if __name__ == "__main__":
    main()
