"""The pure core's cost, with no Redis: `python benchmarks/core.py [PART...]`.

Times are the process's CPU time, and the best of a few rounds, so other load matters little.
"""

import argparse
import gc
import random
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from uuid import uuid4

from admitq.events import commands as c
from admitq.events import schema as e
from admitq.events.codec import decode_command, decode_event, encode
from admitq.events.config import NodeConfig
from admitq.events.evolve import evolve
from admitq.events.options import Options
from admitq.events.state import State
from admitq.scheduler.core import Core
from admitq.scheduler.policy.budget import Bounds

ROUNDS = 5


class Pool:
    """A live projector's core, with the nodes' part played at once."""

    def __init__(self, nodes: int, resources: dict, config: dict | None = None) -> None:
        self.ids = map(str, count())
        self.core = Core(State(), self.ids.__next__, bounds=Bounds())
        self.running: deque[e.JobAdmitted] = deque()
        self.log: list[e.Event] | None = None
        self.longest_pass = 0.0
        self.core.handle(c.Apply(id="config", config=config or {}))
        for node in range(nodes):
            spec = NodeConfig(resources=resources)
            self.core.handle(c.Join(id=f"join{node}", node=f"n{node}", agent=f"a{node}", spec=spec, format=2))

    def enqueue(self, queue: str = "default", time_limit_ms: int | None = None, **options) -> None:
        name = next(self.ids)
        self.core.handle(
            c.Enqueue(id=name, job=name, queue=queue, options=Options(**options), time_limit_ms=time_limit_ms)
        )

    def finish(self, jobs: int) -> None:
        for _ in range(jobs):
            grant = self.running.popleft()
            self.core.handle(c.Start(job=grant.job, token=grant.token))
            self.core.handle(c.Finish(job=grant.job, token=grant.token, outcome="finished"))

    def schedule(self, *, timed: bool = False) -> None:
        core = self.core
        core.move_to(core.now + 1)
        while core.pending:
            if timed:
                self.longest_pass = max(self.longest_pass, cpu_seconds(core.schedule))
            else:
                core.schedule()
        events = core.take_events()
        self.running.extend([event for event in events if type(event) is e.JobAdmitted])
        if self.log is not None:
            self.log += events


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def microseconds(step: Callable[[], object], steps: int, jobs_per_step: int = 1) -> float:
    def work() -> None:
        for _ in range(steps):
            step()

    return min(cpu_seconds(work) for _ in range(ROUNDS)) * 1e6 / (steps * jobs_per_step)


def plain_step(batch: int, backlog: int) -> tuple[Pool, Callable[[], None]]:
    pool = Pool(1, {"cpu": batch})
    for _ in range(backlog):
        pool.enqueue()

    def step() -> None:
        for _ in range(batch):
            name = next(pool.ids)
            pool.core.handle(c.Enqueue(id=name, job=name, queue="default"))
        pool.schedule()
        pool.finish(batch)

    return pool, step


def plain() -> Iterable[str]:
    for batch, backlog in ((64, 1000), (2, 1000), (1, 1000), (1, 0)):
        cost = microseconds(plain_step(batch, backlog)[1], 4000 // batch, batch)
        yield f"a job's whole life, {batch} a pass, {backlog:,} waiting: {cost:.1f} us"


def replay() -> Iterable[str]:
    pool, step = plain_step(64, 1000)
    pool.log = []
    for _ in range(400):
        step()
    stored = [encode(event) for event in pool.log]

    def fold(events: Iterable[e.Event]) -> None:
        state = State()
        for event in events:
            evolve(state, event)

    yield f"evolve: {microseconds(lambda: fold(pool.log), 1, len(stored)):.2f} us an event"
    both = microseconds(lambda: fold(map(decode_event, stored)), 1, len(stored))
    yield f"decode and evolve: {1e6 / both:,.0f} events/s"


def busy_step(
    waiting: int, queues: int, nodes: int, entitlement: str, **settings: object
) -> Callable[[], None]:
    names = [f"team{index % max(2, queues // 32)}/q{index}" for index in range(queues)]
    quotas = {name: {"quota": {"cpu": 8 * nodes // queues}} for name in names}
    pool = Pool(nodes, {"cpu": 8}, {"pool": {"entitlement": entitlement, **settings}, "queues": quotas})
    for index in range(waiting + 8 * nodes):
        pool.enqueue(names[index % queues], priority=index // queues % 3)
        if index % 10_000 == 0:
            pool.core.take_events()
    pool.schedule()
    gc.freeze()

    def step() -> None:
        pool.enqueue(pool.running[0].queue)
        pool.finish(1)
        pool.schedule()

    return step


def in_turns(steps: list[Callable[[], None]]) -> list[float]:
    rounds = [[microseconds(step, 200) for step in steps] for _ in range(3)]
    return [min(costs) for costs in zip(*rounds, strict=True)]


def scale() -> Iterable[str]:
    for entitlement in ("quota", "fair-share"):
        steps = [busy_step(10_000, 10, 20, entitlement), busy_step(1_000_000, 1000, 2000, entitlement)]
        small, large = in_turns(steps)
        yield (
            f"an admission, by {entitlement}: {small:.0f} us with 10,000 jobs, 10 queues and 20 nodes; "
            f"{large:.0f} us with 1,000,000, 1,000 and 2,000 ({large / small:.2f}x)"
        )
        del steps
        gc.unfreeze()


def gpu_step(placement: str, running: int) -> Callable[[], None]:
    """2,000 nodes of 8 GPUs, and jobs of 48 requests. The oldest job ends at each step."""
    node = {"cpu": 96, "memory": 768, "gpu": 8}
    pool, chance = Pool(2000, node, {"pool": {"placement": placement}}), random.Random(0)
    requests = [
        {"cpu": cpu * max(1, gpu), "memory": memory * max(1, gpu)} | ({"gpu": gpu} if gpu else {})
        for gpu in (0, 0.25, 0.3, 0.5, 0.7, 1, 1, 2, 4)
        for cpu in (2, 6, 12)
        for memory in (16, 48)
    ]

    def enqueue() -> None:
        pool.enqueue(resources=chance.choice(requests))

    def step() -> None:
        enqueue()
        pool.finish(1)
        pool.schedule()

    for _ in range(running):
        enqueue()
    pool.schedule()
    for _ in range(1000):
        step()
    return step


def mix() -> Iterable[str]:
    cases: dict[str, Callable[[str], Callable[[], None]]] = {
        "the large pool": lambda it: busy_step(1_000_000, 1000, 2000, "quota", placement=it),
        "2,000 GPU nodes, half full": lambda it: gpu_step(it, 7000),
        "2,000 GPU nodes, nine tenths full": lambda it: gpu_step(it, 13_000),
    }
    for what, build in cases.items():
        both = [build("pack"), build("by-mix")]
        gc.freeze()
        # Each round is as long as a step of the mix, so that it pays for one refresh.
        pack, by_mix = (microseconds(step, 2048) for step in both)
        yield f"an admission in {what}: {pack:.0f} us by pack; {by_mix:.0f} us by-mix ({by_mix / pack:.2f}x)"
        del both
        gc.unfreeze()


def varied_step(**settings: object) -> Callable[[], None]:
    """One queue on 64 nodes. Runtimes vary, so nearly every waiting job has a shape of its own."""
    pool, chance = Pool(64, {"cpu": 8}, {"pool": {"reserve_after": 0, **settings}}), random.Random(0)
    core = pool.core

    def step() -> None:
        core.move_to(core.now + chance.randrange(1000))
        pool.finish(1)
        while core.state.root.waiting < 2000:
            pool.enqueue(name=f"f{chance.randrange(20)}", resources={"cpu": chance.choice([1, 1, 2, 8])})
        pool.schedule()

    for _ in range(64):
        pool.enqueue(resources={"cpu": 8})
    pool.schedule()
    for _ in range(3000):
        step()
    return step


def learning() -> Iterable[str]:
    cases: dict[str, Callable[..., Callable[[], None]]] = {
        "the large pool": partial(busy_step, 1_000_000, 1000, 2000, "quota"),
        "one queue of 2,000 jobs of varied sizes and runtimes": varied_step,
    }
    for what, build in cases.items():
        without = build()
        for key, value in (("order", "short-first"), ("backfill", "expected")):
            before, after = in_turns([without, build(**{key: value})])
            ratio = f"{after / before:.2f}x"
            yield f"an admission in {what}: {before:.0f} us; {after:.0f} us with {value} ({ratio})"
        del without
        gc.unfreeze()


def held_keys(waiting: int, limit: dict) -> Callable[[], None]:
    """Each key runs one job, which holds its next."""
    pool = Pool(1, {"cpu": waiting + 8}, {"limits": {"held/*": limit}})
    for index in range(2 * waiting):
        pool.enqueue(limits={f"held/{index // 2}": 1})
    pool.schedule()

    def step() -> None:
        pool.enqueue(limits=pool.core.state.jobs[pool.running[0].job].limits)
        pool.finish(1)
        pool.schedule()

    return step


def opening_rates(waiting: int) -> Callable[[], None]:
    """One key's window passes each millisecond, and its next job starts."""
    pool = Pool(1, {"cpu": 8}, {"limits": {"held/*": {"rate": f"1/{waiting}ms"}}})
    turns = count()

    def step() -> None:
        pool.enqueue(limits={f"held/{next(turns) % waiting}": 1})
        pool.core.fire_timers()
        pool.schedule()
        pool.finish(len(pool.running))

    for _ in range(waiting):
        step()
    for index in range(waiting):
        pool.enqueue(limits={f"held/{index}": 1})
    return step


def queued_keys(waiting: int, shared: dict | None = None) -> Callable[[], None]:
    """Each key has one job, which waits for a node, or for the one key that all of them share."""
    config = {"limits": {"own/*": {"in_order": True, "running": 1}, "all": shared or {}}}
    pool = Pool(1, {"cpu": 16 if shared else 8}, config)
    idle = NodeConfig(resources={"cpu": 8}, queues=["other"])
    pool.core.handle(c.Join(id="idle", node="idle", agent="idle", spec=idle))

    def enqueue() -> None:
        pool.enqueue(limits={f"own/{next(pool.ids)}": 1} | ({"all": 1} if shared else {}))

    def step() -> None:
        enqueue()
        pool.finish(1)
        pool.schedule()

    for _ in range(waiting + 8):
        enqueue()
    pool.schedule()
    return step


def keys() -> Iterable[str]:
    cases: dict[str, Callable[[int], Callable[[], None]]] = {
        "held by `running`": lambda waiting: held_keys(waiting, {"running": 1}),
        "held by `in_order`": lambda waiting: held_keys(waiting, {"in_order": True}),
        "held by a `rate`": opening_rates,
        "waiting for a node": queued_keys,
        "waiting for one key that they share": lambda waiting: queued_keys(waiting, {"running": 8}),
    }
    for what, build in cases.items():
        steps = [build(100), build(100_000)]
        gc.freeze()
        small, large = in_turns(steps)
        yield (
            f"an admission, keys {what}: {small:.0f} us with 100; "
            f"{large:.0f} us with 100,000 ({large / small:.2f}x)"
        )
        del steps
        gc.unfreeze()


def memory() -> Iterable[str]:
    for what, jobs, distinct in (("alike", 200_000, False), ("each of its own shape", 50_000, True)):
        pool = Pool(0, {})
        tracemalloc.start()
        for index in range(jobs):
            options = Options(priority=index if distinct else 0)
            command = c.Enqueue(id=uuid4().hex, job=str(uuid4()), queue="q", actor="me@host", options=options)
            pool.core.move_to(1_800_000_000_000 + index)
            pool.core.handle(decode_command(encode(command)))
            pool.core.take_events()
        yield f"{jobs:,} waiting jobs, {what}: {tracemalloc.get_traced_memory()[0] / jobs:.0f} B a job"
        tracemalloc.stop()


def nothing_fits() -> tuple[Pool, Callable[[], None]]:
    pool = Pool(200, {"cpu": 8})
    for index in range(100_000):
        pool.enqueue(f"q{index % 1000}", priority=index % 7)
    return pool, pool.enqueue


def distinct_shapes() -> tuple[Pool, Callable[[], None]]:
    """Each is short of CPU or of memory, so no common lower bound rules them all out."""
    pool = Pool(20, {"cpu": 8, "memory": 10**6})
    for _ in range(20):
        pool.enqueue(resources={"cpu": 5, "memory": 600_000})
    pool.schedule()
    for index in range(100_000):
        wanted = {"cpu": 4, "memory": index + 1} if index % 2 else {"cpu": 1, "memory": 500_000 + index}
        pool.enqueue(resources=wanted)
    return pool, lambda: pool.enqueue(resources={"cpu": 4})


def beside_a_busy_queue(priorities: int) -> tuple[Pool, Callable[[], None]]:
    """The queue at its max ranks first, since it borrows less."""
    queues = {"full": {"quota": {"cpu": 4}, "max": {"cpu": 4}}}
    pool = Pool(1, {"cpu": 16}, {"queues": queues})
    for index in range(100_000):
        pool.enqueue("full", priority=index % priorities)
    pool.core.move_to(60_000)
    pool.schedule()
    pool.running.clear()
    for _ in range(1000):
        pool.enqueue()

    def step() -> None:
        pool.finish(1)
        pool.enqueue()

    return pool, step


def preemption(queue: str, cpu: int, members: int = 1, most: int = 10_000) -> tuple[Pool, Callable[[], None]]:
    queues = {"low": {"preempt": "lower", "max": {"cpu": most}}, "owed": {"quota": {"cpu": 5000}}}
    pool = Pool(1250, {"cpu": 8}, {"queues": queues})
    for _ in range(10_000):
        pool.enqueue("low")

    def step() -> None:
        for job in list(pool.core.state.stopping.values()):
            pool.core.handle(c.Finish(job=job.id, token=job.run.token, outcome="requeued"))
        pool.enqueue(queue, resources={"cpu": cpu}, members=members, priority=1)

    return pool, step


def no_victims_suffice(shapes: int) -> tuple[Pool, Callable[[], None]]:
    """Every node has one job that outranks the blocked one, which needs a whole node."""
    pool = Pool(1250, {"cpu": 8}, {"pool": {"preempt": "lower", "placement": "spread"}})
    for index in range(10_000):
        pool.enqueue(priority=2 if index < 1250 else 0)
    pool.schedule()
    for index in range(shapes):
        pool.enqueue(resources={"cpu": 8}, priority=1, time_limit_ms=1 + index)
    return pool, pool.enqueue


def claims_pending(claims: int) -> tuple[Pool, Callable[[], None]]:
    pool = Pool(1250, {"cpu": 8}, {"pool": {"preempt": "lower"}})
    for _ in range(10_000):
        pool.enqueue()
    pool.schedule()
    for _ in range(claims):
        pool.enqueue(priority=1)
    return pool, lambda: pool.enqueue(priority=1)


def claims_turning_over(claims: int) -> tuple[Pool, Callable[[], None]]:
    """The last victim exits, its preemptor starts, and another job preempts."""
    pool, enqueue = claims_pending(claims)

    def step() -> None:
        victim = next(reversed(pool.core.state.stopping.values()))
        pool.core.handle(c.Finish(job=victim.id, token=victim.run.token, outcome="requeued"))
        enqueue()

    return pool, step


def warm_and_too_large() -> tuple[Pool, Callable[[], None]]:
    pool = Pool(1, {"cpu": 8}, {"pool": {"order": "strict", "boost_limit": "1h"}})
    pool.enqueue(session="s")
    pool.schedule()
    pool.finish(1)
    for _ in range(100_000):
        pool.enqueue(session="s", resources={"cpu": 9})
    pool.enqueue()

    def step() -> None:
        pool.finish(1)
        pool.enqueue()

    return pool, step


def all_shielded() -> tuple[Pool, Callable[[], None]]:
    pool = Pool(1250, {"cpu": 8}, {"pool": {"preempt": "lower", "min_runtime": "1h"}})
    for _ in range(10_000):
        pool.enqueue()
    pool.schedule()
    for index in range(50):
        pool.enqueue(priority=1, time_limit_ms=1 + index)
    return pool, pool.enqueue


def held_for_sessions() -> tuple[Pool, Callable[[], None]]:
    pool = Pool(64, {"cpu": 16}, {"pool": {"session_grace": "1h", "boost_limit": "1h"}})
    for index in range(5000):
        pool.enqueue(session=f"user{index}")
    pool.schedule()
    pool.finish(500)

    def step() -> None:
        pool.finish(1)
        pool.enqueue(session=next(iter(pool.core.state.holds.values())).session)

    return pool, step


def backfill(most: int) -> tuple[Pool, Callable[[], None]]:
    pool = Pool(1250, {"cpu": 8}, {"pool": {"reserve_after": 0}, "queues": {"q": {"max": {"cpu": most}}}})
    for index in range(most):
        pool.enqueue("q", time_limit_ms=3_600_000 + index % 97 * 60_000)
    pool.enqueue("q", resources={"cpu": 8}, members=4)

    def step() -> None:
        pool.finish(1)
        pool.enqueue("q", time_limit_ms=1000)

    return pool, step


def bad() -> Iterable[str]:
    cases = {
        "a full pool, 100,000 waiting in 1,000 queues": nothing_fits,
        "100,000 blocked jobs of distinct shapes": distinct_shapes,
        "100,000 like jobs at a max, beside a busy queue": lambda: beside_a_busy_queue(1),
        "the same, each at a priority of its own": lambda: beside_a_busy_queue(100_000),
        "10,000 running, preempt 1": lambda: preemption("low", 1),
        "10,000 running, reclaim 8 on one node": lambda: preemption("owed", 8),
        "10,000 running, reclaim for a gang of 16": lambda: preemption("owed", 4, members=16),
        "9,000 running at their max, preempt 4": lambda: preemption("low", 4, most=9000),
        "10,000 running, no victims suffice": lambda: no_victims_suffice(1),
        "the same, for 50 kinds of job": lambda: no_victims_suffice(50),
        "10,000 running, 1,000 of them told to stop": lambda: claims_pending(1000),
        "4,000 of them told to stop, and one exits": lambda: claims_turning_over(4000),
        "100,000 warm jobs that fit no node, in a strict queue": warm_and_too_large,
        "10,000 running within min_runtime, 50 kinds of job": all_shielded,
        "500 slots held for sessions, a follow-up": held_for_sessions,
        "10,000 running, backfill behind a gang": lambda: backfill(10_000),
        "9,000 running at their max, backfill behind a gang": lambda: backfill(9000),
    }
    for what, build in cases.items():
        pool, change = build()
        pool.schedule()
        gc.freeze()

        def step(pool: Pool = pool, change: Callable[[], None] = change) -> None:
            change()
            pool.schedule(timed=True)

        cost = microseconds(step, 2) / 1000
        yield f"{what}: {cost:.2f} ms a change, longest pass {pool.longest_pass * 1000:.1f} ms"
        gc.unfreeze()


def gang_step(topology: list[str]) -> Callable[[], None]:
    """A pool of 4 zones with 5 rows of 10 racks each, kept three quarters full."""
    pool = Pool(0, {}, {"pool": {"topology": topology}})
    for node in range(2000):
        labels = {"zone": f"z{node // 500}", "row": f"w{node // 100}", "rack": f"r{node // 10}"}
        spec = NodeConfig(resources={"gpu": 8}, labels=labels)
        pool.core.handle(c.Join(id=f"join{node}", node=f"n{node}", agent=f"a{node}", spec=spec))
    for _ in range(12_000 // 64):
        pool.enqueue(resources={"gpu": 1}, members=64)
    pool.schedule()

    def step() -> None:
        grant = pool.running.popleft()
        pool.core.emit(
            e.JobReleased(
                job=grant.job,
                queue=grant.queue,
                attempt=1,
                node=grant.node,
                outcome="finished",
                reason=None,
                hold_until=None,
            )
        )
        pool.enqueue(resources={"gpu": 1}, members=64)
        pool.schedule()

    return step


def gangs() -> Iterable[str]:
    flat, close = (microseconds(gang_step(levels), 40) for levels in ([], ["zone", "row", "rack"]))
    yield (
        f"a gang of 64 among 2,000 nodes: {flat:.0f} us with no topology; "
        f"{close:.0f} us with three levels ({close / flat:.2f}x)"
    )


PARTS = {part.__name__: part for part in (plain, replay, scale, mix, learning, gangs, keys, memory, bad)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    for name in parser.parse_args().parts:
        if name not in PARTS:
            parser.error(f"there is no part {name}; choose from {', '.join(PARTS)}")
        for line in PARTS[name]():
            print(line, flush=True)
