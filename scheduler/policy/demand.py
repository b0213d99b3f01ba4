"""What each leaf wants under fair-share: its running jobs, and the waiting ones that could run."""

from collections import defaultdict
from collections.abc import Sequence

from admitq.events.state import Queue, Shape, State, in_flavor
from admitq.events.tree import add_amounts
from admitq.events.units import Amounts
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.protection import endangered


class Demand:
    def __init__(self, state: State, placement: Placement) -> None:
        self._state = state
        self._placement = placement
        self._sums: defaultdict[Queue, Amounts] = defaultdict(dict)
        self._counted: dict[Shape, tuple[int, Amounts]] = {}  # how many jobs, and what each wants
        self._stale = {shape for queue in state.queues.values() for shape in queue.shapes.values()}
        self._arrived: list[str] = []
        self.hangs_on_quotas = False  # whether a protected job could run does

    def touch(self, job_id: str, reshapes: bool) -> None:
        """Call it before a job's event is applied."""
        if (job := self._state.jobs.get(job_id)) is None:
            self._arrived.append(job_id)
        else:
            self._stale.add(job.shape.base)
            if reshapes:
                self._arrived.append(job_id)

    def refresh(self) -> None:
        jobs = self._state.jobs
        while self._arrived:
            if job := jobs.get(self._arrived.pop()):
                self._stale.add(job.shape.base)
        while self._stale:
            self._recount(self._stale.pop())

    def of(self, leaf: Queue, resource: str) -> int:
        return max(self._sums[leaf].get(resource, 0), leaf.used.get(resource, 0))

    def forget(self, leaf: Queue) -> None:
        self.refresh()
        self._sums.pop(leaf, None)

    def _flavors(self, shape: Shape) -> Sequence[str]:
        """Those in which it could start in an empty pool."""
        if shape.preemptible:
            return self._placement.flavors(shape)
        self.hangs_on_quotas = True
        variants = self._placement.variants(shape)
        return [each.flavor for each in variants if not endangered(self._state, each, alone=True)]

    def _recount(self, shape: Shape) -> None:
        """A job counts in every flavor that it could run in, so that an eviction moves no entitlement."""
        flavors = self._flavors(shape)
        if (counted := self._counted.pop(shape, None)) is None:
            plain = {name: amount * shape.most for name, amount in shape.resources.items()}
            counted = 0, plain | {k: v for flavor in flavors for k, v in in_flavor(plain, flavor).items()}
        before, each = counted
        jobs = shape.live
        if not flavors or shape.queue.paused:
            jobs -= len(shape.waiting) + self._state.accounts.hidden.get(shape, 0)
        elif paused := self._state.accounts.paused:
            jobs -= paused.get(shape, 0)
        if jobs != before:
            add_amounts(self._sums[shape.queue], each, jobs - before)
        if jobs:
            self._counted[shape] = jobs, each
