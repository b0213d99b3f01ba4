"""Scale workers by `admitq demand`: those of docker-compose.yml, or with --local, processes on this machine.

A node is drained, and seen to be idle after that, before it is stopped. So no job is interrupted.
"""

import argparse
import math
import signal
import subprocess
import sys
import threading
import time
import uuid

import admitq


class Local:
    def __init__(self, cpus):
        self.command = [sys.executable, "-m", "admitq", "worker", "--resources", f"cpu={cpus}"]
        self.processes = {}

    def workers(self):
        return [name for name, process in self.processes.items() if process.poll() is None]

    def worker_of(self, node):
        return node

    def add(self, count):
        for _ in range(count):
            name = f"auto-{uuid.uuid4().hex[:8]}"
            self.processes[name] = subprocess.Popen([*self.command, "--name", name])

    def remove(self, worker):
        process = self.processes.pop(worker)
        process.terminate()
        process.wait()


class Compose:
    def workers(self):
        return [line[:12] for line in self.docker("compose", "ps", "--quiet", "worker").split()]

    def worker_of(self, node):
        """A node's name is its host's, which is the container's short id, and a process id."""
        return node.rpartition("-")[0]

    def add(self, count):
        scale = f"worker={len(self.workers()) + count}"
        self.docker("compose", "up", "--detach", "--no-deps", "--no-recreate", "--scale", scale, "worker")

    def remove(self, worker):
        """By its id, since a lower --scale could pick a busy one."""
        self.docker("stop", worker)
        self.docker("rm", worker)

    def docker(self, *words):
        return subprocess.run(["docker", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


class Scaler:
    def __init__(self, client, fleet, settings):
        self.client, self.fleet, self.settings = client, fleet, settings
        self.idle_since = {}

    def step(self):
        fleet, settings, now = self.fleet, self.settings, time.monotonic()
        workers = fleet.workers()
        # Read the nodes first: one that joins in between then counts as still coming.
        nodes = self.client.nodes()
        joined = {fleet.worker_of(node) for node in nodes}
        demand = self.client.demand()
        idle = [node for node in demand.idle_nodes if node in nodes and fleet.worker_of(node) in workers]
        self.idle_since = {node: self.idle_since.get(node, now) for node in idle}
        # An idle node counts as coming, or jobs that fit none of these workers would call for ever more.
        # A closed one, as in quarantine, will take no job however long they wait.
        ready = [node for node in idle if not nodes[node].draining]
        coming = len(set(workers) - joined) + len(ready)
        needed = math.ceil(demand.wanted.get("cpu", 0) / settings.cpus)
        more = min(max(needed - coming, settings.min - len(workers)), settings.max - len(workers))
        if more > 0:
            print(f"adding {more} to {len(workers)}", flush=True)
            fleet.add(more)
        rested = [node for node in idle if now - self.idle_since[node] >= settings.idle]
        for node in rested:
            if node not in ready:
                self.retire(node, reopen=False)
        spare = min(len(ready) - needed, len(fleet.workers()) - settings.min) if rested else 0
        for node in [node for node in rested if node in ready][: max(0, spare)]:
            self.retire(node, reopen=not nodes[node].closures)

    def retire(self, node, *, reopen):
        """An undo ends every drain of a node, so it is only for one that had no other."""
        try:
            if self.client.drain(node) and node in self.client.demand().idle_nodes:
                print(f"removing {node}", flush=True)
                self.fleet.remove(self.fleet.worker_of(node))
                return
        except (admitq.AdmitqError, subprocess.CalledProcessError) as error:
            print(f"keeping {node}: {error}", file=sys.stderr)
        if reopen:
            self.client.drain(node, undo=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", action="store_true", help="start processes here, not containers")
    parser.add_argument("--cpus", type=int, default=2, help="what each worker offers")
    parser.add_argument("--min", type=int, default=0, help="the fewest workers")
    parser.add_argument("--max", type=int, default=4, help="the most workers")
    parser.add_argument("--idle", type=float, default=60, help="seconds before an idle worker goes")
    parser.add_argument("--every", type=float, default=5, help="seconds between two looks")
    settings = parser.parse_args()
    if settings.cpus < 1 or not 0 <= settings.min <= settings.max:
        parser.error("--cpus must be at least 1, and --min from 0 to --max")
    fleet, stop = Local(settings.cpus) if settings.local else Compose(), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    scaler = Scaler(admitq.Client(), fleet, settings)
    while not stop.wait(settings.every):
        try:
            scaler.step()
        except (admitq.AdmitqError, subprocess.CalledProcessError) as error:
            print(f"skipping a step: {error}", file=sys.stderr)
    for worker in fleet.workers() if settings.local else ():
        fleet.remove(worker)  # it finishes its jobs first


if __name__ == "__main__":
    main()
