"""What each queue may count on: its quota, or under fair-share its part of a weighted water level."""

from fractions import Fraction
from typing import NamedTuple

from admitq.events.state import Queue, Shape, State
from admitq.events.units import Amounts
from admitq.scheduler.policy.room import Room


class Entitlements:
    def __init__(self, state: State) -> None:
        self._state = state
        self._fair = state.config.entitlement == "fair-share"
        self._shares: dict[Queue, Amounts] = {}
        self._with_quota = {resource for queue in state.queues.values() for resource in queue.quota}

    def of(self, queue: Queue) -> Amounts:
        return self._shares.get(queue, {}) if self._fair else queue.quota

    def counted(self, resources: Amounts | set[str]) -> list[str]:
        """A resource that no queue has a quota for says nothing about who is owed what."""
        return [resource for resource in resources if self._fair or resource in self._with_quota]

    def within(self, room: Room, shape: Shape, queue: Queue) -> bool:
        entitled = self.of(queue)
        if not entitled or not (counted := self.counted(shape.total)):
            return False
        return all(
            room.charge_with(shape, queue, resource) <= entitled.get(resource, 0) for resource in counted
        )

    def above(self, room: Room, queue: Queue, resources: list[str]) -> bool:
        entitled = self.of(queue)
        return any(room.charge(queue, resource) > entitled.get(resource, 0) for resource in resources)

    def follow_demand(self) -> list[Queue]:
        """Work out the fair shares afresh, and return the queues whose share has changed."""
        if not self._fair:
            return []
        state = self._state
        shares: dict[Queue, Amounts] = {queue: {} for queue in state.queues.values()}
        for resource, capacity in state.capacity.items():
            wants = _demands(state, resource)
            for parent in (state.root, *state.queues.values()):
                if children := parent.children:
                    whole = shares[parent][resource] if parent.parent else capacity
                    bids = [
                        Bid(c.keep.get(resource, 0), wants[c], c.quota.get(resource, 0), c.weight)
                        for c in children
                    ]
                    for child, share in zip(children, water_fill(whole, bids), strict=True):
                        shares[child][resource] = share
        changed = [queue for queue, share in shares.items() if share != self._shares.get(queue)]
        self._shares = shares
        return changed


def _demands(state: State, resource: str) -> dict[Queue, int]:
    wants: dict[Queue, int] = {}
    for queue in reversed(state.queues.values()):
        if queue.children:
            demand = sum(wants[child] for child in queue.children)
        else:
            demand = (queue.used if queue.paused else queue.asked).get(resource, 0)
        wants[queue] = max(queue.keep.get(resource, 0), min(demand, queue.max.get(resource, demand)))
    return wants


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
    exact = Fraction(whole - given, slope)
    return [
        max(bid.least, min(bid.most, bid.quota + exact.numerator * bid.weight // exact.denominator))
        for bid in bids
    ]
