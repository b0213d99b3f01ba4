"""Seeded pools: a random tree, nodes, jobs and mishaps, played against one or more cores in lockstep."""

import random
from itertools import count

from msgspec import UNSET
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events.config import NodeConfig
from admitq.events.options import Options
from admitq.events.state import State
from admitq.scheduler.core import Core

_TREES = [
    ["a"],
    ["a", "b"],
    ["a", "b", "c"],
    ["p/a", "p/b", "c"],
    ["p/a", "p/b", "q/a", "q/r/a", "q/r/b"],
    ["t/x", "t/y", "t/z", "a"],
]
_SETTINGS = {
    "order": ["strict", "best-effort"],
    "share": ["fair", "priority"],
    "preempt": ["lower", "lower-or-newer"],
    "reclaim": ["any", "lower", "never"],
    "preempt_to_borrow": [0, 5],
    "preempt_after": [1, 4],
    "min_runtime": [1, 4],
    "reserve_after": [0, 0, 5, "never"],
    "half_life": [5, 60],
    "session_grace": [0.5, 3],
    "session_ttl": [2, 60],
    "boost_limit": [1, 30],
    "rate": ["2/3s", "5/10s"],
    "max_losses": [0, 1],
}


def new_core(kind=Core, state=None, **options):
    state = state or State()
    return kind(state, lambda: f"token-{state.seq}", **options)


class RandomPool:
    """Each seed turns on its own mix of features, so that rare pairs of them meet often."""

    def __init__(self, seed, cores=None, *, later_features=False):
        self.chance = chance = random.Random(seed)
        self.cores = cores or [new_core()]
        self.log = []
        self._ids = count()
        self._leaves = chance.choice(_TREES)
        self._settings = [name for name in _SETTINGS if chance.random() < 0.4]
        features = "gpu gangs sessions protected limits labels max_wait leases ordered mishaps keep max front"
        self._features = {name for name in features.split() if chance.random() < 0.45}
        self._requests = [self._request() for _ in range(chance.randint(1, 6))]
        # A source of its own, so that each seed keeps the pool that it is known for.
        self._later = later = random.Random(f"later {seed}")
        self._tenants, self._upgrading = (later_features and later.random() < 0.6 for _ in range(2))

    @property
    def state(self):
        return self.cores[0].state

    def steps(self, length=60):
        """Yield after each instant's commands and pass."""
        self.send(c.Apply(id=self._id(), config=self._config()))
        for _ in range(self.chance.randint(1, 4)):
            self.send(self._join())
        for _ in range(length):
            self.move_to(self.cores[0].now + self.chance.choice([0, 0, 100, 500, 1000, 3000]))
            for _ in range(self.chance.choice([1, 1, 2, 5])):
                self.send(self._command())
            self.schedule()
            yield

    def send(self, command):
        for core in self.cores:
            core.handle(command)

    def move_to(self, at):
        for core in self.cores:
            core.move_to(at)

    def schedule(self):
        for core in self.cores:
            while core.next_timer is not None and core.next_timer <= core.now:
                core.fire_timers()
                while core.busy:
                    core.schedule()
            for _ in range(1000):
                core.schedule()
                if not core.pending:
                    break
            assert not core.pending, "the passes never end"
        first, *others = (core.take_events() for core in self.cores)
        for events in others:
            assert events == first
        self.log += first

    def end(self, job, outcome):
        token = job.run.token
        for rank in range(job.shape.members):
            self.send(c.Finish(job=job.id, token=token, rank=rank, outcome=outcome))

    def settle(self):
        """With no arrivals and no job finishing, let victims stop and timers fire until nothing moves."""
        core = self.cores[0]
        for _ in range(500):
            seq = self.state.seq
            for job in list(self.state.stopping.values()):
                self.end(job, "requeued")
            self.schedule()
            if seq == self.state.seq:
                if core.next_wake is None:
                    return
                self.move_to(core.next_wake)
        raise AssertionError("evictions never end")

    def _id(self):
        return f"c{next(self._ids)}"

    def _with(self, feature, odds=0.3):
        return feature in self._features and self.chance.random() < odds

    def _some_settings(self, odds):
        chance = self.chance
        return {name: chance.choice(_SETTINGS[name]) for name in self._settings if chance.random() < odds}

    def _queue(self, *, leaf):
        chance, queue = self.chance, self._some_settings(0.3)
        for resource in ("cpu", "gpu") if "gpu" in self._features else ("cpu",):
            keep, quota, most = sorted(chance.randint(low, high) for low, high in ((0, 2), (1, 6), (3, 9)))
            if chance.random() < (0.6 if leaf else 0.2):
                queue.setdefault("quota", {})[resource] = quota
            if self._with("keep", 0.2):
                queue.setdefault("keep", {})[resource] = keep
            if self._with("max", 0.4):
                queue.setdefault("max", {})[resource] = most
        return queue | {"weight": chance.choice([1, 1, 2, 0.5])}

    def _config(self):
        chance = self.chance
        queues = {"t/*" if name[0] == "t" else name: self._queue(leaf=True) for name in self._leaves}
        for parent in sorted({name.rpartition("/")[0] for name in queues} - {""}):
            queues[parent] = self._queue(leaf=False)
        pool = self._some_settings(0.8) | {
            "entitlement": chance.choice(["quota", "quota", "fair-share"]),
            "placement": chance.choice(["pack", "spread"]),
            "max_reservations": chance.choice([1, 2, 4]),
        }
        nodes = {f"s{n}": {"resources": self._capacity()} for n in range(2) if self._with("leases", 0.7)}
        return {"pool": pool, "queues": queues, "nodes": nodes}

    def _capacity(self):
        capacity = {"cpu": self.chance.choice([2, 4, 4, 8]), "memory": 8}
        return capacity | ({"gpu": self.chance.choice([1, 2, 4])} if self._with("gpu", 0.8) else {})

    def _join(self):
        chance = self.chance
        ordered = self._with("ordered", 0.6)
        spec = NodeConfig(
            resources=self._capacity(),
            labels={"zone": chance.choice("xy")},
            queues=chance.sample(self._leaves, chance.randint(1, len(self._leaves))) if ordered else [],
        )
        release = self._later.choice([1, 2]) if self._upgrading else 2
        return c.Join(
            id=self._id(),
            node=f"n{chance.randrange(5)}",
            agent=self._id(),
            spec=spec,
            ordered=ordered,
            format=release,
        )

    def _request(self):
        chance = self.chance
        request = {"cpu": chance.choice([0.5, 1, 1, 1, 2, 2, 3, 4])}
        if self._with("gpu", 0.6):
            request = (request if chance.random() < 0.6 else {}) | {
                "gpu": chance.choice([0.3, 0.5, 0.6, 1, 2])
            }
        return request | ({"memory": chance.choice([1, 5])} if chance.random() < 0.2 else {})

    def _enqueue(self):
        chance = self.chance
        options = Options(
            resources=chance.choice(self._requests),
            priority=chance.choice([0, 0, 0, 1, 7]),
            members=chance.randint(2, 4) if self._with("gangs") else 1,
            labels={"zone": "x"} if self._with("labels", 0.2) else None,
            session=chance.choice("ABC") if self._with("sessions", 0.6) else None,
            preemptible=not self._with("protected", 0.2),
            max_wait_ms=chance.choice([0, 2000, 9000]) if self._with("max_wait") else None,
        )
        if self._upgrading and self._later.random() < 0.3:
            options = replace(options, resumable=True)
        again = self.state.jobs and self._with("mishaps", 0.05)
        queue = chance.choice(self._leaves)
        if self._tenants and self._later.random() < 0.5:
            queue = self._later.choice(["t/", "t/", "u/", "u/v/", "p/", "w"]) + str(self._later.randrange(6))
        return c.Enqueue(
            id=self._id(),
            job=chance.choice(list(self.state.jobs)) if again else f"j{next(self._ids)}",
            queue=chance.choice([f"{queue}/sub", queue[0], ""]) if self._with("mishaps", 0.03) else queue,
            options=options,
            time_limit_ms=chance.choice([1000, 5000, 60_000]) if self._with("limits", 0.8) else None,
            at_front=self._with("front", 0.1),
            holder=chance.choice(["h1", "h2"]) if self._with("leases") else None,
        )

    def _report(self, job):
        chance, run = self.chance, job.run
        if job.holder and chance.random() < 0.5:
            return c.Withdraw(job=job.id, outcome="finished")
        if run.started_at is None and chance.random() < 0.3:
            return c.Start(job=job.id, token=run.token)
        outcome = "requeued" if run.stop and chance.random() < 0.8 else "finished"
        if self._with("mishaps", 0.15):
            outcome = chance.choice(["failed", "requeued", "lost", "cancelled", "missing", "replaced"])
        rank = chance.choice([rank for rank in range(job.shape.members) if rank not in (run.exits or {})])
        return c.Finish(job=job.id, token=run.token, rank=rank, outcome=outcome)

    def _mishap(self):
        chance, state = self.chance, self.state
        job = chance.choice([*state.jobs, "nobody"])
        node = chance.choice([*state.nodes, "nowhere"])
        return chance.choice(
            [
                self._join(),
                c.Apply(id=self._id(), config=self._config()),
                c.Leave(agent=chance.choice([*state.agents, "h1"]), lost=chance.random() < 0.7),
                c.Cancel(id=self._id(), job=job),
                c.Evict(id=self._id(), job=job),
                c.Withdraw(job=job, outcome="failed"),
                c.Pause(
                    id=self._id(), queue=chance.choice([*state.queues, "new"]), paused=chance.random() < 0.4
                ),
                c.Drain(
                    id=self._id(), node=node, draining=chance.random() < 0.5, evict=chance.random() < 0.5
                ),
            ]
        )

    def _command(self):
        chance, state = self.chance, self.state
        if self._with("mishaps", 0.15):
            return self._mishap()
        if state.stopping and chance.random() < 0.3:
            return self._report(chance.choice(list(state.stopping.values())))
        if state.root.running and chance.random() < 0.4 + state.root.waiting / 100:
            return self._report(chance.choice([job for job in state.jobs.values() if job.run]))
        return self._enqueue()


class TenantPool(RandomPool):
    """Queues that come and go, and nodes of two releases. Give it a small `limits.IDLE_QUEUES`."""

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores, later_features=True)


class CrowdedPool(RandomPool):
    """Long lines of like jobs, most with some edge over the others, in queues that evict."""

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores)
        chance = self.chance
        self._features |= {"sessions", "front"}
        self._features -= {"labels", "protected", "limits"} if chance.random() < 0.7 else set()
        wanted = ("preempt", "preempt_after", "reserve_after", "boost_limit", "session_grace", "share")
        self._settings = [name for name in _SETTINGS if chance.random() < (0.7 if name in wanted else 0.15)]
        self._requests = self._requests[:2]

    def _command(self):
        return self._enqueue() if self.chance.random() < 0.15 else super()._command()


class BusyPool(RandomPool):
    """A standing backlog of plain jobs and gangs, with reservations and reclaims: most turns are short."""

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores)
        chance = self.chance
        self._leaves = chance.choice(_TREES[1:])
        rare = {name for name in ("protected", "front", "mishaps", "max") if chance.random() < 0.15}
        self._features = {"gpu", "gangs", "limits"} | rare
        self._settings = [name for name in _SETTINGS if chance.random() < 0.07]
        self._requests = [self._request() for _ in range(chance.randint(3, 6))]

    def _config(self):
        config = super()._config()
        if self.chance.random() < 0.3:
            config["pool"] |= {"order": "short-first", "backfill": "expected"}
        return config

    def _command(self):
        return self._join() if len(self.state.nodes) < 4 else super()._command()


class ClusterPool(BusyPool):
    """Larger, with quotas in two resources, victims that are slow to leave, and time limits that change."""

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores)
        self._nodes = iter(range(self.chance.randint(3, 8)))
        self._requests += [{"cpu": 4}, {"cpu": 1, "gpu": 1}, {"cpu": 1}]

    def _queue(self, *, leaf):
        quota = {"cpu": self.chance.randint(2, 12), "gpu": self.chance.randint(1, 4)}
        return self._some_settings(0.3) | ({"quota": quota} if leaf else {})

    def _enqueue(self):
        return replace(super()._enqueue(), time_limit_ms=self.chance.choice([3000, 20_000, 60_000, 200_000]))

    def _command(self):
        chance, state = self.chance, self.state
        if (number := next(self._nodes, None)) is not None:
            return replace(self._join(), node=f"m{number}")
        running = [job for job in state.jobs.values() if job.run]
        if running and chance.random() < 0.03:
            limit = {"time_limit_ms": chance.choice([3000, 100_000]), "limit_source": "named"}
            return c.Update(id=self._id(), job=chance.choice(running).id, **limit)
        if running and chance.random() < 0.15 + state.root.waiting / 40:
            return self._report(chance.choice(running))
        return self._enqueue()


class LabPool(RandomPool):
    """Flavors, racks, elastic gangs and consolidation, each in about half of the seeds."""

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores)
        features = ("flavors", "topology", "elastic", "growth", "consolidation")
        self._features |= {name for name in features if self.chance.random() < 0.55}
        self._features |= {"gangs"} if self._features & {"topology", "elastic"} else set()

    def _flavor(self):
        return self.chance.choice(["a", "b", "b", UNSET]) if "flavors" in self._features else UNSET

    def _some_settings(self, odds):
        settings = super()._some_settings(odds)
        for feature, key in (("growth", "grow_after"), ("consolidation", "consolidate_after")):
            if self._with(feature, odds):
                settings[key] = self.chance.choice([0, 1, 4])
        return settings

    def _queue(self, *, leaf):
        queue = super()._queue(leaf=leaf)
        for resource in ("cpu", "gpu"):
            if self._with("flavors", 0.4):
                name = f"{resource}:{self.chance.choice('ab')}"
                for limit in ("quota", "keep", "max"):
                    if resource in queue.get(limit, {}):
                        queue[limit][name] = queue[limit].pop(resource)
        return queue

    def _config(self):
        config = super()._config()
        if self._with("topology", 0.9):
            config["pool"]["topology"] = self.chance.choice([["zone"], ["zone", "rack"], ["zone", "rack"]])
        for node in config["nodes"].values():
            node["flavor"] = self._flavor() or ""
        return config

    def _join(self):
        join, chance = super()._join(), self.chance
        labels = join.spec.labels | {"rack": chance.choice("rs")}
        labels = {key: value for key, value in labels.items() if chance.random() < 0.85}
        spec = replace(join.spec, labels=labels, flavor=self._flavor())
        return replace(join, node=f"n{chance.randrange(9)}", spec=spec)

    def steps(self, length=60):
        for step, _ in enumerate(super().steps(length)):
            for _ in range(0 if step else self.chance.randint(0, 3)):
                self.send(self._join())
                self.schedule()
            yield

    def _enqueue(self):
        command, chance = super()._enqueue(), self.chance
        later = {}
        if self._with("flavors", 0.5):
            later["flavors"] = tuple(chance.sample("abc", chance.randint(1, 2)))
        if self._with("topology", 0.3):
            later["within"] = chance.choice(["node", "rack", "zone"])
        if self._with("elastic", 0.3):
            later |= {"members": chance.randint(2, 8), "min_members": chance.randint(1, 2)}
        return replace(command, options=replace(command.options, **later))


class MixedPool(LabPool):
    """`by-mix`, on nodes with GPUs. A new config may turn it off."""

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores)
        self._features.add("gpu")
        self._requests += [self._request() | {"gpu": gpu} for gpu in (0.2, 0.3, 0.5, 0.7, 1)]

    def _config(self):
        config = super()._config()
        config["pool"] |= {"placement": "by-mix"} if self._later.random() < 0.9 else {}
        return config


class LimitedPool(RandomPool):
    """Named limits, with corrected costs and retries. New configs add, change and remove them."""

    _KEYS = ("llm", "db", "tenant/a", "tenant/b", "order/1", "order/2")

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores)
        self._keys = self._later.sample(self._KEYS, self._later.randint(1, 6))
        self._limits = {}
        self._retries = []

    def _limit(self, key):
        later = self._later
        kinds = {"running": later.choice([1, 2, 3, 4]), "rate": later.choice(["3/2s", "4/5s", "8/20s"])}
        limit = {name: value for name, value in kinds.items() if later.random() < 0.6}
        return limit | {"in_order": later.random() < (0.9 if key == "order/*" else 0.05)}

    def _config(self):
        later, config = self._later, super()._config()
        if self._limits and later.random() < 0.5:  # only the numbers change
            self._limits = {
                key: limit | ({"running": later.randint(1, 4)} if "running" in limit else {})
                for key, limit in self._limits.items()
            }
        else:
            keys = ("llm", "db", "tenant/*", "order/*")
            self._limits = {key: self._limit(key) for key in keys if later.random() < 0.9}
        for queue in config["queues"].values():
            if "llm" in self._limits and later.random() < 0.15:
                queue["limits"] = ["llm"]
        return config | {"limits": self._limits}

    def _enqueue(self):
        later, command = self._later, super()._enqueue()
        keys = later.sample(self._keys, min(len(self._keys), later.choice([0, 1, 1, 1, 2, 3])))
        costs = {key: later.choice([1, 1, 1, 2, 3, 0.5, 0]) for key in keys}
        return replace(command, options=replace(command.options, limits=costs))

    def _retry_of(self, job):
        enqueue = self._enqueue()
        options = replace(enqueue.options, limits=job.limits or {})
        return replace(enqueue, job=job.id, queue=job.shape.queue.name, options=options, holder=None)

    def _report(self, job):
        later, report = self._later, super()._report(job)
        if job.keys and later.random() < 0.2:
            key, cost = later.choice(list(job.keys.costs)).name, later.choice([-5, -1, -0.5, 1, 4])
            return c.Charge(id=self._id(), job=job.id, token=job.run.token, key=key, cost=cost)
        if isinstance(report, c.Finish) and not report.rank and not job.holder and later.random() < 0.2:
            if later.random() < 0.5:
                self.send(self._retry_of(job))
            else:
                self._retries.append(self._retry_of(job))
            return replace(report, outcome="failed", again=True)
        return report

    def _command(self):
        later = self._later
        if later.random() < 0.02:
            return c.Apply(id=self._id(), config=self._config())
        if self._retries and later.random() < 0.2:
            return self._follow_up_a_retry()
        return super()._command()

    def _follow_up_a_retry(self):
        retry = self._retries.pop(0)
        return retry if self._later.random() < 0.8 else c.Cancel(id=self._id(), job=retry.job)

    def settle(self):
        while self._retries:
            self.send(self._follow_up_a_retry())
        super().settle()


class UserPool(LabPool):
    """Caps by user and `share_users`, which new configs turn on and off."""

    def _caps(self):
        later = self._later
        caps = {
            "cpu": later.randint(2, 6),
            "gpu": 2,
            "jobs": later.randint(1, 3),
            "cpu:b": later.randint(1, 4),
        }
        return {name: most for name, most in caps.items() if later.random() < 0.4}

    def _config(self):
        later, config = self._later, super()._config()
        for table in (config["pool"], *config["queues"].values()):
            if later.random() < 0.4:
                table["max_per_user"] = self._caps()
            if later.random() < 0.4:
                table["share_users"] = later.random() < 0.8
        return config

    def _enqueue(self):
        return replace(super()._enqueue(), actor=self._later.choice(["ann@a", "ann@b", "bo@a", "cy", None]))

    def _command(self):
        return (
            c.Apply(id=self._id(), config=self._config())
            if self._later.random() < 0.01
            else super()._command()
        )


class LimitedLabPool(LimitedPool, UserPool):
    """Every setting at once."""


class UpdatedPool(RandomPool):
    """Jobs are paused, resumed and moved, and given new priorities and time limits."""

    def _update(self):
        later, state = self._later, self.state
        paused = [job.id for job in state.jobs.values() if job.paused]
        if paused and later.random() < 0.25:
            return c.Update(id=self._id(), job=later.choice(paused), paused=False)
        job = later.choice(list((later.random() < 0.3 and state.reservations) or state.jobs))
        changes = {
            "priority": later.choice([0, 1, 7]),
            "to_queue": later.choice([*self._leaves, *self._leaves, "p", "new", "t/new"]),
            "paused": later.random() < 0.9,
            "time_limit_ms": later.choice([1000, 5000, 60_000]),
        }
        names = later.sample(list(changes), later.choice([1, 1, 2, 3]))
        if state.jobs[job].run and later.random() < 0.9:
            names = ["time_limit_ms"]
        return c.Update(id=self._id(), actor="ops", job=job, **{name: changes[name] for name in names})

    def _command(self):
        return self._update() if self.state.jobs and self._later.random() < 0.25 else super()._command()


class UpdatedLabPool(UpdatedPool, LimitedLabPool):
    """The same, with every setting."""


class MaintainedPool(RandomPool):
    """Nodes are closed in every way, and one fails most of its jobs."""

    def __init__(self, seed, cores=None):
        super().__init__(seed, cores)
        self._features.add("limits")

    def _config(self):
        config = super()._config()
        config["pool"]["quarantine_after"] = self._later.choice(["never", 1, 2])
        return config

    def _enqueue(self):
        enqueue, later = super()._enqueue(), self._later
        options = replace(enqueue.options, resumable=True) if later.random() < 0.15 else enqueue.options
        return replace(enqueue, name=later.choice("fg"), options=options)

    def _report(self, job):
        report = super()._report(job)
        bad = isinstance(report, c.Finish) and job.run.places[report.rank].node == min(self.state.nodes)
        return replace(report, outcome="failed") if bad and self._later.random() < 0.7 else report

    def _command(self):
        later, state = self._later, self.state
        if later.random() > 0.12:
            return super()._command()
        if state.agents and later.random() < 0.2:
            return c.Health(
                id=self._id(), agent=later.choice(list(state.agents)), healthy=later.random() < 0.6
            )
        gpus, soon = {"gpus": [later.randrange(3)]}, self.cores[0].now + later.choice([0, 3000, 9000, 65_000])
        undo = {"draining": False}
        fields = later.choice(
            [{}, {"keep": True}, gpus, gpus, undo, undo, undo | gpus, *[{"closes_at": soon}] * 3]
        )
        node = later.choice([*state.nodes, *state.closures, "nowhere"])
        return c.Drain(id=self._id(), node=node, evict=later.random() < 0.3, **fields)


class MaintainedLabPool(MaintainedPool, LabPool):
    """With flavors, topology and elastic gangs."""


class LearningPool(RandomPool):
    """`short-first` and `backfill = "expected"`, in some queues. New configs turn them on and off."""

    def _some_settings(self, odds):
        later, settings = self._later, super()._some_settings(odds)
        choices = {
            "order": ["short-first"],
            "max_delay": [0, 5, 20, "24h"],
            "backfill": ["expected", "expected", "limit"],
            "reserve_after": [0],
        }
        return settings | {key: later.choice(some) for key, some in choices.items() if later.random() < odds}

    def _enqueue(self):
        return replace(super()._enqueue(), name=self._later.choice(["f", "g", "h"]))

    def _command(self):
        return (
            c.Apply(id=self._id(), config=self._config())
            if self._later.random() < 0.02
            else super()._command()
        )


class LearningCrowdedPool(LearningPool, CrowdedPool):
    pass


class LearningUserPool(LearningPool, UserPool):
    pass


class LearningUpdatedPool(LearningPool, UpdatedLabPool):
    pass
