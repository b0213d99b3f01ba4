"""How long the dashboard takes to answer when the backlog is deep.

python benchmarks/dashboard.py [WAITING]

The backlog and its log are written straight to a private Redis. There is no scheduler and no snapshot.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from redis import Redis

from admitq.local.server import LocalRedis

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.backlogs import write_backlog
from support.dashboards import visitor

REPEATS = 7
PATHS = (
    *("/", "/nodes", "/jobs", "/jobs?queue=short", "/jobs?q=job-777", "/jobs?q=nobody", "/jobs/job-777"),
    *("/log", "/log?type=node_lost", "/metrics"),
)


def main(waiting: int) -> None:
    with tempfile.TemporaryDirectory() as folder, LocalRedis(Path(folder)) as server:
        redis = Redis.from_url(server.url)
        redis.config_set("appendonly", "no")
        write_backlog(redis, {f"bulk/{number}": waiting // 10 for number in range(10)} | {"short": 20})
        http, last = visitor(server.url), [""]

        def measure(path: str) -> tuple[float, float]:
            wall, cpu = time.perf_counter(), time.process_time()
            last[0] = http.get(path).raise_for_status().text
            return 1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - cpu)

        print(f"{waiting:,} waiting; the median of {REPEATS} requests, in ms\n{'':24}{'wall':>8}{'cpu':>8}")
        for path in PATHS:
            wall, cpu = map(statistics.median, zip(*(measure(path) for _ in range(REPEATS)), strict=True))
            print(f"{path:24}{wall:8.0f}{cpu:8.0f}", flush=True)
        print(f"the slider, once each\n{'':24}{'wall':>8}{'cpu':>8}{'longest request':>18}")
        first = waiting * 99 // 100
        for what, seq in (("first", first), ("a step back", first - 1), ("1% later", waiting)):
            spent = [measure(f"/log?at={seq}")]
            while 'id="past"' not in last[0]:
                spent.append(measure(f"/log?at={seq}"))
            walls, cpus = zip(*spent, strict=True)
            print(f"{what:24}{sum(walls):8.0f}{sum(cpus):8.0f}{max(walls):18.0f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
