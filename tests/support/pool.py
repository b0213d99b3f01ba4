"""A pool of real processes on a real Redis."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from redis import Redis

import admitq
from admitq.local.children import admitq_command, spawn
from admitq.local.server import LocalRedis, server_program

TESTS = Path(__file__).parent.parent
NO_EXTRAS = TESTS / "support" / "no_extras"
PATIENCE_S = 45


def wait_for(condition, what="", timeout=PATIENCE_S):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition.__qualname__}"
        time.sleep(0.02)
    return value


def wait_status(job, *statuses):
    wait_for(lambda: job.get_status() in statuses, f"job {job.id} to be {statuses}")


def result_of(job):
    wait_status(job, "finished", "failed", "stopped")
    return job.latest_result()


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class LivePool:
    def __init__(self, folder, redis_settings=()):
        assert server_program(), (
            "these tests need redis-server or valkey-server on PATH; `make test` provides one"
        )
        self.folder = folder
        self.server = LocalRedis(folder / "redis", settings=redis_settings)
        self.url = self.server.url
        self.redis = Redis.from_url(self.url)
        self.client = admitq.Client(self.url)
        self.env = {**os.environ, "ADMITQ_URL": self.url, "PYTHONPATH": f"{TESTS}:{NO_EXTRAS}"}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles every module afresh
        self.processes = []

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
            print(f"--- {' '.join(process.args[3:])}\n{self.log_of(process)[-3000:]}")
        self.client.close()
        self.redis.close()
        if self.server.process:
            self.server.process.send_signal(signal.SIGCONT)
        self.server.stop()

    def spawn(self, command, env=None):
        """Any program, with the pool's environment. It is killed with the pool."""
        path = self.folder / f"process-{len(self.processes)}.log"
        with path.open("wb") as output:
            process = spawn(command, output=output, env=self.env | (env or {}))
        process.log = path
        self.processes.append(process)
        return process

    def log_of(self, process):
        return process.log.read_text(errors="replace")

    def config_file(self, config):
        path = self.folder / "config.json"
        path.write_text(json.dumps(config))
        return str(path)

    def scheduler(self, config=None, *flags, wait=True):
        options = ["--config", self.config_file(config)] if config else []
        process = self.spawn(admitq_command("scheduler", *options, *flags))
        if wait:
            wait_for(
                lambda: "leading" in (log := self.log_of(process)) or "standing by" in log, "a scheduler"
            )
        return process

    def worker(self, name="n1", resources="cpu=2", *flags, wait=True, env=None):
        process = self.spawn(admitq_command("worker", "--name", name, "--resources", resources, *flags), env)
        if wait:
            wait_for(lambda: name in self.client.nodes(), f"node {name}")
        return process

    def start(self, config=None, **nodes):
        """A scheduler and workers, as in `start(config, n1="cpu=2")`. Returns the workers by name."""
        self.scheduler(config, wait=False)
        workers = {name: self.worker(name, resources, wait=False) for name, resources in nodes.items()}

        def ready():
            status = self.client.status()  # the config is the first event, and comes after the lease
            return status.scheduler and (status.seq or not config) and workers.keys() <= status.nodes.keys()

        wait_for(ready, "the pool")
        return workers

    def queue(self, name="default", **kwargs):
        return admitq.Queue(name, connection=self.redis, **kwargs)

    def cli(self, *arguments, check=True):
        done = subprocess.run(
            admitq_command(*arguments), env=self.env, capture_output=True, text=True, timeout=90
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def events(self, job=None):
        found = [json.loads(fields[b"event"]) for _, fields in self.redis.xrange("admitq:log")]
        return [event for event in found if job is None or event.get("job") == job]

    def story(self, job):
        return [event["type"] for event in self.events(job)]

    def wait_idle(self):
        def idle():
            status = self.client.status()
            return not status.inbox and not any(
                queue.waiting or queue.running for queue in status.queues.values()
            )

        wait_for(idle, "the pool to be idle")
