"""Run many seeds: `PYTHONPATH=tests python -m faults.simulation FIRST COUNT`. One seed tells its story."""

import argparse
import gc
import signal
import sys
import time
import traceback

from faults.simulation.server import simulated_server
from faults.simulation.world import World


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that its Redis is stopped too
    failed = 0
    with simulated_server() as server:
        gc.freeze()
        gc.set_threshold(50_000)
        for done, seed in enumerate(range(args.first, args.first + args.count), 1):
            world = World(server, seed)
            try:
                world.run()
            except Exception as error:
                failed += 1
                print(f"seed {seed}: {error!r}"[:400], flush=True)
                if args.count == 1:
                    traceback.print_exc()
            if args.count == 1:
                for words in world.story:
                    print(*words)
            if done % 100 == 0 or done == args.count:
                cost = f"{1000 * time.process_time() / done:.0f} ms of Python's CPU time each"
                print(f"{done} seeds ran, {failed} failed; {cost}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
