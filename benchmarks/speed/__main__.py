"""Run the speed benchmarks in turn, several times over, and print the medians with their ranges."""

import argparse
import statistics
from collections import defaultdict
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from benchmarks.speed import ends, grants, projector, queues, records, tenants
from benchmarks.speed.systems import SYSTEMS

MEASURES = {
    **{name: partial(queues.side_by_side, name) for name in SYSTEMS},
    "projector alone": projector.projector_alone,
    "AOF on": queues.with_aof,
    "sustained": queues.sustained,
    "backlog": queues.backlog,
    "tenants": tenants.tenants,
    "ends": ends.ends,
    "records": records.records,
    "start-up": queues.start_up,
    "idle": queues.idle,
    "Kueue baseline": grants.kueue_baseline,
}
ONCE = ("backlog", "tenants", "idle", "Kueue baseline")


def installed(name):
    try:
        print(f"{name}: {SYSTEMS[name].package} {version(SYSTEMS[name].package)}")
    except PackageNotFoundError:
        print(f"{name}: not installed, so it is left out")
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"parts of these names: {'; '.join(MEASURES)}")
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    chosen = [name for name in MEASURES if not arguments.only or any(part in name for part in arguments.only)]
    chosen = [name for name in chosen if name not in SYSTEMS or installed(name)]
    found = defaultdict(list)
    for turn in range(arguments.rounds):
        for name in chosen:
            if turn == 0 or name not in ONCE:
                for figure, value in MEASURES[name](arguments.jobs).items():
                    found[name, figure].append(value)
    for (name, figure), values in found.items():
        digits = 0 if max(values) >= 1000 else 2
        low, middle, high = (f"{pick(values):,.{digits}f}" for pick in (min, statistics.median, max))
        print(f"{name:18}{figure:40}{middle:>10}" + (f"  ({low} to {high})" if len(values) > 1 else ""))


main()
