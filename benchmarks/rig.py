"""A private pool whose processes can be killed and frozen, and a job that keeps its own record."""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from redis import Redis

import admitq
from admitq.local.children import admitq_command, spawn
from admitq.local.server import LocalRedis, server_program

_TICK_S = 0.05


class PlannedError(Exception):
    pass


def recorded(path, seconds, fails=False):
    """Notes that it is alive until it ends, so that the record of a killed run still has a length."""
    grant = admitq.current_grant()
    marks = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    ends_at = time.monotonic() + seconds

    def mark(kind):
        os.write(marks, f"{kind} {grant.token} {grant.job} {grant.node} {time.monotonic()}\n".encode())

    mark("start")
    while (left := ends_at - time.monotonic()) > 0:
        time.sleep(min(left, _TICK_S))
        mark("alive")
    mark("end")
    os.close(marks)
    if fails:
        raise PlannedError(grant.token)
    return grant.token


@dataclass
class Run:
    token: str
    job: str
    node: str
    start: float
    last: float
    ended: bool = False


def read_runs(path):
    runs, latest = [], {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        kind, token, job, node, at = line.split()
        if kind == "start":
            latest[token] = Run(token, job, node, float(at), float(at))
            runs.append(latest[token])
        latest[token].last, latest[token].ended = float(at), kind == "end"
    return runs


class Rig:
    """Its parts go by name: `redis`, each scheduler and each node."""

    def __init__(self, folder, config, schedulers, nodes, limit_s):
        if not server_program():
            raise SystemExit("this needs redis-server or valkey-server on PATH")
        self.folder, self.marks = folder, folder / "marks"
        self.deadline = time.monotonic() + limit_s
        # Under `everysec` a busy disk makes Redis put off writes that it has acknowledged.
        self.server = LocalRedis(folder / "redis", settings=["--appendfsync", "no"])
        self.redis = Redis.from_url(self.server.url, socket_timeout=60)
        self.client = admitq.Client(self.server.url)
        (folder / "config.json").write_text(json.dumps(config))
        here = str(Path(__file__).parent)
        self._commands = {name: ["scheduler", "--config", str(folder / "config.json")] for name in schedulers}
        for name, resources in nodes.items():
            self._commands[name] = ["worker", "--resources", resources, "--path", here, "--preload", "rig"]
        self._nodes = set(nodes)
        self.processes = {}

    def __enter__(self):
        try:
            for name in ("redis", *self._commands):
                self.start(name)
            self.wait_for(self.is_whole, "the pool to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in self.processes:
            self.kill(name)
        self.server.stop()

    def start(self, name):
        if name == "redis":
            self.server.start()
            self.processes[name] = self.server.process
            return
        with (self.folder / f"{name}.log").open("ab") as log:
            command = admitq_command(*self._commands[name], "--name", name, "--url", self.server.url)
            self.processes[name] = spawn([*command, "--json-logs"], output=log)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def freeze(self, name):
        self.processes[name].send_signal(signal.SIGSTOP)

    def thaw(self, name):
        self.processes[name].send_signal(signal.SIGCONT)

    def log_of(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def is_whole(self):
        status = self.client.status()
        return status.scheduler and self._nodes <= status.nodes.keys()

    def events(self):
        after = "-"
        while page := self.redis.xrange("admitq:log", after, count=5000):
            yield from (json.loads(fields[b"event"]) for _, fields in page)
            after = b"(" + page[-1][0]

    def wait_for(self, condition, what):
        while not (value := condition()):
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"time ran out while waiting for {what}")
            time.sleep(0.02)
        return value
