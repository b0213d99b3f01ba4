"""What writing records costs the drain.

Equal runs differ by far more than that. So one run has a scheduler, this module, that writes them only in
every other span of time, and each span with them is compared with its two neighbours.
"""

import statistics
import sys
import time
from collections import Counter
from itertools import product

from admitq import Client
from admitq.cli import main
from admitq.events import changes
from admitq.scheduler.term import Term
from benchmarks.speed.rig import rig
from benchmarks.speed.systems import Admitq, AdmitqAhead

SPAN_S = 0.23  # in step with no timer of the pool
# Once a pool has `keep_jobs` records, each new one also pushes one out.
KEEP_JOBS = {"filling": 1_000_000, "full": 1000}


def _span(at):
    return int(at / SPAN_S)


def records(jobs):
    found = {}
    for (kind, count), label in product([(Admitq, 3 * jobs), (AdmitqAhead, 6 * jobs)], KEEP_JOBS):
        with rig() as bench:
            system = kind(bench.url)
            system.send_many(count)
            with bench.running([[sys.executable, "-m", __name__, "scheduler", "--url", bench.url]]):
                while bench.redis.hlen("admitq:waiting") < count:
                    time.sleep(0.1)
                Client(bench.url).apply({"pool": {"keep_jobs": KEEP_JOBS[label]}})
                with bench.running(system.workers()[1:]):
                    bench.wait_for_stamps(count)
            starts = Counter(_span(started) for started, _ in bench.stamps())
            spans = [span for span in range(min(starts) + 3, max(starts) - 1) if span % 2]
            written = statistics.mean(starts[span] for span in spans)
            unwritten = statistics.mean((starts[span - 1] + starts[span + 1]) / 2 for span in spans)
            found[f"% lost, {kind.slots} slots, {label}"] = 100 * (1 - written / unwritten)
    return found


def _write_in_odd_spans():
    step, kinds = Term.step, (changes._BEGINNING, changes._RECORDED)

    def switching(term, **given):
        changes._BEGINNING, changes._RECORDED = kinds if _span(time.monotonic()) % 2 else ((), ())
        step(term, **given)

    Term.step = switching


if __name__ == "__main__":
    _write_in_odd_spans()
    main()
