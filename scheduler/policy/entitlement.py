"""What each queue may count on: its quota, or under fair-share its part of a weighted water level."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from admitq.events.state import Queue, Shape, State, in_flavor
from admitq.events.units import Amounts
from admitq.scheduler.policy.demand import Demand
from admitq.scheduler.policy.placement import Placement
from admitq.scheduler.policy.room import Room


class Entitlements:
    def __init__(self, state: State, placement: Placement) -> None:
        self._state = state
        self.placement = placement
        self.fair = state.config.entitlement == "fair-share"
        self.demand = Demand(state, placement) if self.fair else None
        self._flavored = state.supply.keys() - state.capacity.keys()  # the names R:F
        self._shares: defaultdict[Queue, Amounts] = defaultdict(dict)
        self.of: Callable[[Queue], Amounts] = self._shares.__getitem__ if self.fair else attrgetter("quota")
        self._wants: defaultdict[tuple[Queue, str], int] = defaultdict(int)  # demand, within keep and max
        self._demands: defaultdict[tuple[Queue, str], int] = defaultdict(int)  # a parent's children's wants
        # A parent's children that want any, so that idle ones cost nothing.
        self._bidders: defaultdict[tuple[Queue, str], set[Queue]] = defaultdict(set)
        self._requoted: set[Queue] = set()  # parents of queues whose quota has changed
        quoted = (queue for queue in state.queues.values() if queue.quota)
        self._with_quota = Counter(r for queue in quoted for r in self._own_quota(queue))
        self.counts = self._counts_if_fair if self.fair else self._with_quota.__contains__
        self.counts_any = self.fair or bool(self._with_quota)  # or no queue can borrow

    def _own_quota(self, queue: Queue) -> list[str]:
        return [resource for resource, quota in self._state.config.queue(queue.name).quota.items() if quota]

    def count(self, queue: Queue, sign: int) -> bool:
        """A queue has come (1), or is about to go (-1). False if that changes what counts."""
        own, counts = self._own_quota(queue), self._with_quota
        if self.demand and own:
            if self.demand.hangs_on_quotas:
                return False
            self._requoted.update(queue.path[2:])
        if self.fair and (queue.keep or (sign < 0 and not self._forget(queue))):
            return False
        for resource in own:
            if counts[resource] + min(0, sign) == 0:
                return False
            counts[resource] += sign
        return True

    def _forget(self, queue: Queue) -> bool:
        """False if its last demand has not been followed yet."""
        self._requoted.discard(queue)
        if self.demand:
            self.demand.forget(queue)
        wanted = False
        for resource in self._shares.pop(queue, ()):
            wanted |= bool(self._wants.pop((queue, resource), 0))
            self._demands.pop((queue, resource), None)
            self._bidders.pop((queue, resource), None)
        return not wanted

    def counted(self, resources: Iterable[str]) -> list[str]:
        """A resource that no queue has a quota for says nothing about who is owed what."""
        return list(filter(self.counts, resources))

    def _counts_if_fair(self, resource: object) -> bool:
        return resource in self._with_quota or resource not in self._flavored

    def within(self, room: Room, shape: Shape, queue: Queue, judged: Container[str] | None = None) -> bool:
        """In all that the job asks for, or only in the `judged` resources."""
        if not (entitled := self.of(queue)):
            return False
        found = False
        for resource in filter(self.counts, shape.total):
            if judged is None or resource in judged:
                if room.charge_with(shape, queue, resource) > entitled.get(resource, 0):
                    return False
                found = True
        return found

    def has_parts(self, shape: Shape) -> bool:
        """Whether judging a job on fewer resources could put it within an entitlement."""
        if len(shape.resources) < 2 or not any(map(self.of, shape.queue.path[:-1])):
            return False
        return sum(bool(self.counted(in_flavor({name: 0}, shape.flavor))) for name in shape.resources) > 1

    def within_any(self, room: Room, shape: Shape, queue: Queue) -> bool:
        """In any of a waiting job's flavors."""
        if not self.placement.all_flavors:
            return self.within(room, shape, queue)
        return any(self.within(room, variant, queue) for variant in self.placement.variants(shape))

    def preferred(self, room: Room, shape: Shape) -> list[Shape]:
        """A job's variants in the order in which it tries them. With no list, it borrows last."""
        variants = self.placement.variants(shape)
        if len(variants) > 1 and not shape.later.flavors:
            variants.sort(key=lambda variant: not self.within(room, variant, shape.queue))
        return variants

    def above(self, room: Room, queue: Queue, resources: Iterable[str]) -> bool:
        entitled, load, keep = self.of(queue), room.load(queue), queue.keep
        for resource in resources:
            most = entitled.get(resource, 0)
            if load.get(resource, 0) > most or (keep and keep.get(resource, 0) > most):
                return True
        return False

    def borrowed(self, leaf: Queue) -> frozenset[str]:
        """The resources that count, in which it is above its entitlement now."""
        entitled, keep, found = self.of(leaf), leaf.keep, []
        for resource, load in leaf.load.items():
            most = entitled.get(resource, 0)
            if (load > most or (keep and keep.get(resource, 0) > most)) and self.counts(resource):
                found.append(resource)
        return frozenset(found)

    def follow_demand(self, changed: set[Queue]) -> set[Queue]:
        """Bring the fair shares in line with these leaves' demand. Returns those whose share has moved."""
        moved: set[Queue] = set()
        if (demand := self.demand) is None:
            return moved
        demand.refresh()
        requoted, self._requoted = self._requoted, set()
        for resource, capacity in self._state.supply.items():
            if resource in self._flavored and resource not in self._with_quota:
                continue
            unsettled = requoted | {
                parent
                for leaf in changed
                if not leaf.children
                for parent in self._want(leaf, resource, demand.of(leaf, resource))
            }
            while unsettled:
                for parent in sorted(unsettled, key=lambda queue: len(queue.path)):
                    unsettled.discard(parent)
                    whole = self._shares[parent].get(resource, 0) if parent.parent else capacity
                    for child in self._divide(whole, parent, resource):
                        moved.add(child)
                        if child.children:
                            unsettled.add(child)
        return moved

    def _divide(self, whole: int, parent: Queue, resource: str) -> Iterator[Queue]:
        """Yields the children whose share it has changed."""
        bidders = self._bidders[parent, resource]
        bids = {
            c: Bid(c.keep.get(resource, 0), self._wants[c, resource], c.quota.get(resource, 0), c.weight)
            for c in bidders
        }
        for (child, bid), share in zip(bids.items(), water_fill(whole, list(bids.values())), strict=True):
            if not bid.most:
                bidders.remove(child)
            if share != self._shares[child].get(resource):
                self._shares[child][resource] = share
                yield child

    def _want(self, leaf: Queue, resource: str, demand: int) -> Iterator[Queue]:
        """Pass a leaf's demand upward, and yield the parents whose children's shares it may move."""
        for queue, parent in pairwise(leaf.path):
            before, share = self._wants[queue, resource], self._shares[queue].get(resource)
            want = max(queue.keep.get(resource, 0), min(demand, queue.max.get(resource, demand)))
            self._wants[queue, resource] = want
            # A queue that gets less than it wants either way has no say in the level.
            if share is None or (want != before and share >= min(want, before)):
                self._bidders[parent, resource].add(queue)
                yield parent
            demand = self._demands[parent, resource] = self._demands[parent, resource] + want - before


class Bid(NamedTuple):
    least: int
    most: int
    quota: int
    weight: int


def water_fill(whole: int, bids: list[Bid]) -> list[int]:
    """Give each its quota plus level times weight, within its bounds, at the highest level that fits."""
    if sum(bid.most for bid in bids) <= whole:
        return [bid.most for bid in bids]
    given = sum(bid.least for bid in bids)
    if given >= whole:
        return [bid.least for bid in bids]
    # The sum is piecewise linear in the level. It bends where a bid leaves or reaches a bound.
    bends = sorted(
        ((bound - bid.quota) / bid.weight, sign * bid.weight, sign * (bid.quota - bound))
        for bid in bids
        if bid.most > bid.least
        for bound, sign in ((bid.least, 1), (bid.most, -1))
    )
    slope = 0
    for level, steeper, offset in bends:
        if slope > 0 and given + slope * level >= whole:
            break
        if steeper < 0 and slope + steeper == 0 and given + offset >= whole:
            break
        slope += steeper
        given += offset
    return [max(bid.least, min(bid.most, bid.quota + (whole - given) * bid.weight // slope)) for bid in bids]
