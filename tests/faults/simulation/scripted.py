"""The simulated world with no storm, in which a test plays one fault."""

import json

from faults.simulation.actors import Node, Scheduler, Upkeep
from faults.simulation.users import Submitted
from faults.simulation.world import World

from admitq.workers.queue import Queue


class ScriptedWorld(World):
    stormy = False

    def __init__(self, server):
        super().__init__(server, 0)
        self._stormy_ticks, self.flood.on = 0, False
        self.redis = server.client
        self.first_config = {"pool": {"node_timeout": "2s"}}
        self.lasts_ms, self.plain = 1000, True
        self.scheduler = Scheduler(self, "s0")
        self._traps = []
        self.use_node()

    def use_node(self, cpu=2, at_once=None):
        self.node = Node(self, "n0", {"cpu": cpu}, at_once)
        self.nodes, self.actors = [self.node], [self.scheduler, self.node, Upkeep(self, "upkeep")]

    def fate(self):
        return "finished", self.lasts_ms, self.plain

    def trap(self, word, fault):
        """The next request that holds this word, or runs this script, meets a fault or calls a function."""
        self._traps.append((getattr(word, "sha", word), fault))

    @property
    def sprung(self):
        return not self._traps

    def wire_fault(self, commands):
        if self._traps and self._traps[0][0] in commands[0]:
            fault = self._traps.pop(0)[1]
            return fault() if callable(fault) else fault
        return None

    def enqueue(self, job_id, **options):
        self.jobs.setdefault(job_id, Submitted("a")).enqueueings += 1
        Queue("a", connection=self.redis).options(**options).enqueue("os.getpid", job_id=job_id)

    def delete_hash(self, job_id):
        self.jobs[job_id].meddled_with = True
        self.redis.delete(f"rq:job:{job_id}")

    def until(self, condition):
        deadline = self.now + 30_000
        while not condition():
            assert self.now < deadline, "it never happens"
            self.tick()

    def status(self, job_id):
        return (self.redis.hget(f"rq:job:{job_id}", "status") or b"").decode()

    def starts(self, job_id):
        return sum(words[2:3] == ("starts",) and f"\n{job_id}\n".encode() in words[3] for words in self.story)

    def events(self, kind):
        return [event for event in map(json.loads, self.checks.log) if event["type"] == kind]
