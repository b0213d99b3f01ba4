"""Each queue in the set-up that is measured: how to send it jobs, and how to run two worker processes."""

import asyncio
import os
import sys

import redis

from benchmarks.speed import work

PYTHON = [sys.executable, "-m"]
FUNCTION = "benchmarks.speed.work.stamp"


class System:
    package = ""
    has_bulk = False
    slower = 1  # it gets that many times fewer jobs
    app = None

    def send_each(self, count, sent=0.0):
        for _ in range(count):
            self.send(sent)

    def send_many(self, count):
        self.send_each(count)


class RQ(System):
    package, has_bulk, slower = "rq", True, 4

    def __init__(self, url):
        self.url = url
        self.queue = __import__(self.package).Queue("bench", connection=redis.Redis.from_url(url))

    def send(self, sent=0.0):
        self.queue.enqueue(FUNCTION, sent)

    def send_many(self, count, queue=None):
        queue = queue or self.queue
        for done in range(0, count, 500):
            queue.enqueue_many([queue.prepare_data(FUNCTION, (0.0,)) for _ in range(min(500, count - done))])

    def workers(self):
        return [[*PYTHON, "rq.cli", "worker", "-q", "-u", self.url, "-w", "rq.SimpleWorker", "bench"]] * 2


class Admitq(RQ):
    package, slots, slower = "admitq", 2, 1

    def workers(self):
        node = ["--resources", f"cpu={self.slots}", "--processes", "2"]
        return [
            [*PYTHON, "admitq", *command, "--url", self.url] for command in (["scheduler"], ["worker", *node])
        ]


class AdmitqAhead(Admitq):
    slots = 64


class Dramatiq(System):
    package = "dramatiq"

    def __init__(self, url):
        import dramatiq
        from dramatiq.brokers.redis import RedisBroker

        self.app = RedisBroker(url=url)
        dramatiq.set_broker(self.app)
        self._actor = dramatiq.actor(lambda sent: work.stamp(sent) and None, actor_name="stamp")

    def send(self, sent=0.0):
        self._actor.send(sent)

    def workers(self):
        return [[*PYTHON, "dramatiq", f"{__name__}:app", "--processes", "2", "--threads", "8"]]


class Celery(System):
    package, slower = "celery", 2

    def __init__(self, url):
        import celery

        self.app = celery.Celery(broker=url)
        self._task = self.app.task(work.stamp, name="stamp")

    def send(self, sent=0.0):
        self._task.delay(sent)

    def workers(self):
        return [
            [
                *PYTHON,
                "celery",
                "-A",
                f"{__name__}:app",
                "worker",
                "-c2",
                "--without-mingle",
                "--without-gossip",
            ]
        ]


class Huey(System):
    package = "huey"

    def __init__(self, url):
        import huey

        self.app = huey.RedisHuey(url=url)
        self._task = self.app.task()(work.stamp)

    def send(self, sent=0.0):
        self._task(sent)

    def workers(self):
        return [[*PYTHON, "huey.bin.huey_consumer", f"{__name__}.app", "--quiet", "-k", "process", "-w", "2"]]


async def _stamp(sent):
    work.stamp(sent)


class Taskiq(System):
    package = "taskiq-redis"

    def __init__(self, url):
        from taskiq_redis import RedisStreamBroker

        self.app = RedisStreamBroker(url, consumer_id="0")
        self._task = self.app.register_task(_stamp, task_name="stamp")
        self._loop = asyncio.new_event_loop()

    def send(self, sent=0.0):
        self._loop.run_until_complete(self._task.kiq(sent))

    def send_each(self, count, sent=0.0):
        async def each():
            for _ in range(count):
                await self._task.kiq(sent)

        self._loop.run_until_complete(each())

    def workers(self):
        return [[*PYTHON, "taskiq", "worker", f"{__name__}:app", "--workers", "2", "--log-level", "ERROR"]]


SYSTEMS = {
    "RQ SimpleWorker": RQ,
    "admitq, 2 slots": Admitq,
    "admitq, 64 slots": AdmitqAhead,
    "Celery": Celery,
    "Dramatiq": Dramatiq,
    "Huey": Huey,
    "taskiq": Taskiq,
}

# The other queues' workers load their application from this module.
if "BENCH_SYSTEM" in os.environ:
    app = SYSTEMS[os.environ["BENCH_SYSTEM"]](os.environ["BENCH_URL"]).app
