"""A private Redis, worker processes, and the stamps that their jobs leave."""

import os
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from redis import Redis

from admitq.local.children import spawn
from admitq.local.server import LocalRedis
from benchmarks.speed.work import STAMP

ROOT = Path(__file__).parents[2]


class Rig:
    def __init__(self, folder, url):
        self.url = url
        self.redis = Redis.from_url(url)
        self._stamps = folder / "stamps"
        self._log = folder / "workers.log"
        self.clear_stamps()

    def clear_stamps(self):
        self._stamps.write_bytes(b"")

    def stamps(self):
        data = self._stamps.read_bytes()
        return list(STAMP.iter_unpack(data[: len(data) - len(data) % STAMP.size]))

    def wait_for_stamps(self, count, poll_s=0.05):
        deadline = time.monotonic() + 600
        while self._stamps.stat().st_size < count * STAMP.size:
            if time.monotonic() > deadline:
                raise TimeoutError(self._log.read_text()[-2000:])
            time.sleep(poll_s)

    def rate(self, count):
        """Jobs a second, from the first start to the count-th."""
        self.wait_for_stamps(count)
        starts = sorted(started for started, _ in self.stamps())[:count]
        return (count - 1) / (starts[-1] - starts[0])

    def longest_script_ms(self):
        """Since the last call. Redis logs only commands above 1 ms here."""
        slow = self.redis.slowlog_get(10_000)
        self.redis.slowlog_reset()
        return max(
            (entry["duration"] / 1000 for entry in slow if entry["command"].startswith(b"EVAL")), default=0
        )

    @contextmanager
    def running(self, commands, system=None):
        env = os.environ | {"PYTHONPATH": str(ROOT), "BENCH_STAMPS": str(self._stamps), "BENCH_URL": self.url}
        with self._log.open("ab") as log:
            started = [
                spawn(c, output=log, env=env | ({"BENCH_SYSTEM": system} if system else {})) for c in commands
            ]
        try:
            yield [psutil.Process(process.pid) for process in started]
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    parent = psutil.Process(process.pid)
                    parent.suspend()  # or it would replace its children
                    for member in [*parent.children(recursive=True), parent]:
                        with suppress(psutil.NoSuchProcess):
                            member.kill()
                process.wait()


@contextmanager
def rig(*, aof=False):
    settings = [
        "--appendonly",
        "yes" if aof else "no",
        "--slowlog-log-slower-than",
        "1000",
        "--slowlog-max-len",
        "10000",
    ]
    with tempfile.TemporaryDirectory() as folder, LocalRedis(Path(folder), settings=settings) as server:
        if server.program is None:
            raise SystemExit("the benchmarks need redis-server or valkey-server on PATH")
        yield Rig(Path(folder), server.url)


def cpu_seconds(processes):
    return sum(
        sum(p.cpu_times()[:2]) for parent in processes for p in [parent, *parent.children(recursive=True)]
    )
