"""The workload of Kueue's baseline benchmark, in real time, through `AsyncClient.admit`.

Five cohorts of six queues, each queue with a quota of 20 CPUs, and 15,000 jobs that hold 66 s of work.
"""

import asyncio
import statistics
import time
from contextlib import suppress

from admitq import AsyncClient, Client
from benchmarks.speed.rig import rig
from benchmarks.speed.systems import Admitq

COHORTS, QUEUES = 5, 6
# For each size: jobs a queue, seconds between them, seconds of work, priority, CPUs.
SIZES = {"small": (350, 0.1, 0.2, 50, 1), "medium": (100, 0.5, 0.5, 100, 5), "large": (50, 1.2, 1.0, 200, 20)}
LEAVES = [f"c{cohort}/q{queue}" for cohort in range(COHORTS) for queue in range(QUEUES)]
CONFIG = {
    "pool": {"share": "priority", "reserve_after": "never"},
    "queues": {f"c{cohort}": {"max": {"cpu": 20 * QUEUES}} for cohort in range(COHORTS)}
    | {leaf: {"quota": {"cpu": 20}, "max": {"cpu": 120}, "preempt": "lower"} for leaf in LEAVES},
    "nodes": {"all": {"resources": {"cpu": 20 * len(LEAVES)}}},
}


async def _job(client, queue, size, at):
    """Returns its first wait. When it is evicted it asks again, and starts from nothing."""
    _, _, work_s, priority, cpus = SIZES[size]
    await asyncio.sleep(at)
    asked, waits = time.monotonic(), []
    while True:
        evicted = asyncio.Event()
        async with client.admit(queue, resources={"cpu": cpus}, priority=priority, on_stop=evicted.set):
            waits.append(time.monotonic() - asked)
            with suppress(TimeoutError):
                await asyncio.wait_for(evicted.wait(), work_s)
        if not evicted.is_set():
            return size, waits[0]


async def _play(url):
    async with AsyncClient(url) as client:
        return await asyncio.gather(
            *(
                _job(client, leaf, size, every_s * n)
                for leaf in LEAVES
                for size, (count, every_s, *_) in SIZES.items()
                for n in range(1, count + 1)
            )
        )


def kueue_baseline(_jobs):
    with rig() as bench, bench.running(Admitq(bench.url).workers()[:1]), Client(bench.url) as client:
        client.apply(CONFIG)
        while not client.nodes():
            time.sleep(0.1)
        began = time.monotonic()
        waits = asyncio.run(_play(bench.url))
        return {
            "seconds": time.monotonic() - began,
            "mean wait of large jobs s": statistics.mean(wait for size, wait in waits if size == "large"),
        }
