"""The free room of one node."""

from admitq.events.units import GPU, ONE, Amounts


class Space:
    __slots__ = ("devices", "free", "out")

    def __init__(self, free: Amounts, devices: list[int], out: frozenset[int] = frozenset()) -> None:
        self.free = free
        self.devices = devices  # thousandths left on each GPU
        self.out = out  # GPUs that are no part of the room, whatever still runs on them

    @classmethod
    def empty(cls, capacity: Amounts, out: frozenset[int] = frozenset()) -> "Space":
        """The capacity does not count the GPUs that are `out`."""
        count = capacity.get(GPU, 0) // ONE + len(out)
        devices = [0 if device in out else ONE for device in range(count)] if out else [ONE] * count
        return cls(capacity.copy(), devices, out)

    def copy(self) -> "Space":
        return Space(self.free.copy(), self.devices.copy(), self.out)

    def shift(self, request: Amounts, devices: tuple[int, ...], sign: int) -> None:
        """Take one member's room (sign 1), or give it back (-1)."""
        free = self.free
        for name in request:
            free[name] = free.get(name, 0) - sign * request[name]
        if not devices:
            return
        each = sign * ONE if request[GPU] > ONE else sign * request[GPU]
        for device in devices:
            if device in self.out:
                free[GPU] += each
            elif device < len(self.devices):  # an agentless node can shrink under its grants
                self.devices[device] -= each

    def count(self, name: str, amount: int) -> int:
        """How many times an amount of one resource fits."""
        if (times := self.free.get(name, 0) // amount) <= 0:
            return 0
        if name != GPU:
            return times
        if amount < ONE:
            return min(times, sum(left // amount for left in self.devices if left > 0))
        return min(times, self.devices.count(ONE) // (amount // ONE))

    def members(self, request: Amounts) -> int:
        free, least = self.free, -1
        for name in request:
            if (times := free.get(name, 0) // request[name]) <= 0:
                return 0
            if least < 0 or times < least:
                least = times
        return min(least, self.count(GPU, request[GPU])) if GPU in request else least

    def fits(self, request: Amounts) -> bool:
        free = self.free
        for name in request:
            if free.get(name, 0) < request[name]:
                return False
        if GPU not in request:
            return True
        amount = request[GPU]
        return self.devices.count(ONE) >= amount // ONE if amount >= ONE else self.count(GPU, amount) > 0

    def overlap(self, other: "Space") -> "Space":
        """The room that is free in both."""
        free = {name: min(left, other.free.get(name, 0)) for name, left in self.free.items()}
        return Space(free, list(map(min, self.devices, other.devices)), self.out)
