"""What producers and operators do to the pool."""

import random
from dataclasses import dataclass

import rq
from rq.exceptions import InvalidJobOperation, NoSuchJobError

from admitq.events import commands as c
from admitq.events.closures import lasting
from admitq.events.codec import encode
from admitq.events.store import inbox, keys
from admitq.workers.job import Job
from admitq.workers.queue import Queue

QUEUES = ("a", "t/x", "t/y")
FLAVORS = ("new", "old")
_GARBAGE = [
    b"",
    b"\xff\xfe",
    b"[" * 5000,
    b'{"type":"enqueue"}',
    b'{"type":"finish","job":"j0","token":"forged","outcome":"finished","rank":-1}',
    b'{"type":"enqueue","id":"odd","job":"no\\nsuch","queue":"t//"}',
    b'{"type":"apply","id":"bad","config":{"queues":{"a":{"weight":-1}}}}',
    b'{"type":"leave","agent":"nobody"}',
    b"x" * 20_000,
]


@dataclass
class Submitted:
    queue: str
    enqueueings: int = 0
    has_callback: bool = False
    meddled_with: bool = False  # by RQ's own code or by hand, neither of which keeps RQ's keys in agreement


class Users:
    def __init__(self, world, seed=0):
        self._maintenance = random.Random(f"maintenance {seed}")
        self._learning = random.Random(f"learning {seed}")
        self._world, self._chance, self._redis = world, world.chance, world.server.client
        features = "gangs gpus priorities sessions max_wait stock dependents reuse resumable"
        self._features = {name for name in features.split() if self._chance.random() < 0.5}
        self._on_disconnect = self._chance.choice(["continue", "stop"])
        self._sent = []
        self._placing = world.placing
        self._scatters = world.placing and self._chance.random() < 0.5

    def _with(self, feature, odds=0.3):
        return feature in self._features and self._chance.random() < odds

    def config(self, *, calm=False):
        choice = self._chance.choice
        pool = {
            "node_timeout": "2s",
            "on_disconnect": self._on_disconnect,
            "stop_grace": choice(["200ms", "1s"]),
            "preempt": choice(["never", "lower"]),
            "reserve_after": choice([0, 1, "never"]),
            "session_grace": choice([0, "400ms"]),
            "max_losses": choice([0, 1, 3]),
            "placement": choice(["pack", "spread"]),
            "max_waiting": 1000 if calm else choice([4, 1000, 1000]),
        }
        if not calm:
            pool["quarantine_after"] = self._maintenance.choice(["never", 1, 2])
        if self._learning.random() < 0.3:
            pool |= {"order": "short-first", "max_delay": self._learning.choice(["500ms", "24h"])}
        if self._learning.random() < 0.3:
            pool["backfill"] = "expected"
        quotas = {
            "a": {"quota": {"cpu": choice([1, 2])}},
            "t/*": {"quota": {"cpu": 1}, "weight": choice([1, 2])},
        }
        if self._placing:
            pool["topology"] = ["rack"]
            pool["grow_after"] = choice([0, "300ms", "never"])
            pool["consolidate_after"] = choice([0, 0, "300ms", "never"])
            if self._scatters:  # and only a move can then clear a node
                pool |= {"placement": "spread", "preempt": "never", "reclaim": "never"}
                quotas["a"]["quota"]["cpu"] = quotas["t/*"]["quota"]["cpu"] = 4
            elif flavor := choice([None, *FLAVORS]):
                quotas["a"]["quota"][f"cpu:{flavor}"] = 2
        return self._world.limited.configure({"pool": pool, "queues": quotas})

    def _placement(self):
        """Options that the nodes can meet, so that the job can end."""
        if not self._placing:
            return {}
        choice = self._chance.choice
        if self._scatters:
            return {"members": 1, "resources": {"cpu": choice([1, 1, 2])}}
        flavors = choice([None, None, list(FLAVORS), list(FLAVORS[::-1]), [FLAVORS[0]]])
        size = choice(
            [
                {},
                {},
                {"members": 1, "resources": {"cpu": 2}},
                {"members": 2, "within": choice(["node", "rack"])},
                {"members": choice([2, 4]), "min_members": choice([1, 2]), "within": choice([None, "rack"])},
            ]
        )
        return {"flavors": flavors, **size}

    def _some_job(self):
        """Mostly one that is still in the pool."""
        world = self._world
        live = [job_id for job_id in world.checks.state.jobs if job_id in world.jobs]
        return self._chance.choice(live * 4 + list(world.jobs)) if world.jobs else None

    def send(self, kind, **fields):
        command = kind(id=inbox.new_id(), **fields)
        if kind is c.Drain and not command.draining:
            self._world.maintenance.undone[command.id] = command.node
        body = encode(command)
        self._sent.append(body)
        self._post(body)

    def _post(self, body):
        self._world.note("user sends", body[:150])
        self._world.execute([("XADD", keys.INBOX, "*", "command", body)])

    def enqueue(self):
        world, chance = self._world, self._chance
        job_id = (self._with("reuse", 0.25) and self._some_job()) or f"j{len(world.jobs)}"
        job = world.jobs.setdefault(job_id, Submitted(chance.choice(QUEUES)))
        job.enqueueings += 1
        stock = self._with("stock")
        world.note("user enqueues", job_id, "with RQ's own class" * stock)
        if stock:
            queue = rq.Queue(job.queue, connection=self._redis)
        else:
            queue = Queue(job.queue, connection=self._redis).options(
                resources={"cpu": 1, "gpu": chance.choice([0.5, 1])} if self._with("gpus") else {"cpu": 1},
                members=2 if self._with("gangs") else 1,
                priority=chance.randrange(3) if self._with("priorities", 0.8) else None,
                session=chance.choice("st") if self._with("sessions", 0.6) else None,
                max_wait=chance.choice([0, 0.5]) if self._with("max_wait") else None,
                resumable=self._with("resumable", 0.6),
            )
            queue = queue.options(**self._placement())
        job.has_callback = len(world.jobs) % 3 > 0
        callback = rq.Callback("builtins.print") if job.has_callback else None
        given = {"at_front": chance.random() < 0.1, "job_timeout": world.limited.timeout()}
        queue = queue if stock else world.limited.view(queue)
        queue.enqueue("os.getpid", job_id=job_id, on_failure=callback, **given)
        if not stock and world.happens("repeat", 0.2):
            world.execute([world.server.last_request])
        if self._with("dependents"):
            self._redis.sadd(f"rq:job:{job_id}:dependents", "nobody")
        world.checks.after_rq_write()

    def cancel(self):
        if job_id := self._some_job():
            self.send(c.Cancel, job=job_id)

    def cancel_in_rq(self):
        if job_id := self._meddle("cancels"):
            kind = self._chance.choice([Job, rq.job.Job])
            try:
                job = kind.fetch(job_id, self._redis)
                if job.get_status(refresh=False) in ("queued", "started"):
                    job.cancel()
            except (NoSuchJobError, InvalidJobOperation):
                pass

    def delete_hash(self):
        if job_id := self._meddle("deletes"):
            self._redis.delete(f"rq:job:{job_id}")

    def _meddle(self, verb):
        if job_id := self._some_job():
            self._world.note("user", verb, job_id)
            self._world.jobs[job_id].meddled_with = True
        return job_id

    def evict(self):
        if job_id := self._some_job():
            self.send(c.Evict, job=job_id)

    def pause(self):
        self.send(c.Pause, queue=self._chance.choice(QUEUES), paused=self._chance.random() < 0.6)

    def drain(self):
        chance, state = self._chance, self._world.checks.state
        node, draining = chance.choice(self._world.nodes), chance.random() < 0.6
        soon = state.at + self._maintenance.choice([0, 500, 3000])
        kinds = [{}, {}, {"keep": True}, {"gpus": [0]}, {"closes_at": soon}, {"closes_at": state.at + 2000}]
        kind = self._maintenance.choice(kinds)
        self.send(c.Drain, node=node.name, draining=draining, evict=chance.random() < 0.5, **kind)
        if draining and kind and not node.busy and self._maintenance.random() < 0.5:
            node.crash()  # as for the repair
        if state.agents and self._maintenance.random() < 0.3:
            agent = self._maintenance.choice(list(state.agents))
            self.send(c.Health, agent=agent, healthy=self._maintenance.random() < 0.5, line="disk")

    def configure(self):
        self.send(c.Apply, config=self.config())

    def repeat(self):
        if self._sent:
            self._post(self._chance.choice(self._sent))

    def garbage(self):
        self._post(self._chance.choice(_GARBAGE))

    def lift_restrictions(self):
        state = self._world.checks.state
        for queue in state.queues.values():
            if queue.switched_off:
                self.send(c.Pause, queue=queue.name, paused=False)
        for agent, node in state.agents.items():
            if node.health and not node.health.healthy:
                self.send(c.Health, agent=agent, healthy=True)
        for name in sorted({*state.closures, *(name for name, node in state.nodes.items() if node.drained)}):
            if name in state.nodes or lasting(state.closures[name]):
                self.send(c.Drain, node=name, draining=False)
