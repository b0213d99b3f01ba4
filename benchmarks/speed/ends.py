"""The drain of jobs that fail, are retried or depend on another, against plain ones, at two slots."""

import time

from rq import Retry

from benchmarks.speed.rig import rig
from benchmarks.speed.systems import FUNCTION, Admitq

FAILING = "benchmarks.speed.work.fail"


def _plain(queue):
    for _ in range(2):
        queue.enqueue(FUNCTION)


def _failing(queue):
    for _ in range(2):
        queue.enqueue(FAILING)


# Each enqueues what makes two starts.
KINDS = {
    "plain": _plain,
    "failing": _failing,
    "retried": lambda queue: queue.enqueue(FAILING, retry=Retry(1)),
    "dependent": lambda queue: queue.enqueue(FUNCTION, depends_on=queue.enqueue(FUNCTION)),
}


def drain(send, starts):
    with rig() as bench:
        system = Admitq(bench.url)
        for _ in range(starts // 2):
            send(system.queue)
        scheduler, worker = system.workers()
        with bench.running([scheduler]):
            while bench.redis.xlen("admitq:inbox"):
                time.sleep(0.05)
            with bench.running([worker]):
                return bench.rate(starts // 2 * 2)


def ends(jobs):
    rates = {kind: drain(send, jobs) for kind, send in KINDS.items()}
    found = {f"starts/s, {kind}": rate for kind, rate in rates.items()}
    return found | {f"ratio, {kind}": rates[kind] / rates["plain"] for kind in KINDS if kind != "plain"}
