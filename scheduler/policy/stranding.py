"""How much GPU a node strands, for the mix of requests that has arrived lately.

Three parts in four are the measure of fragmentation gradient descent (Weng et al., USENIX ATC 2023): for
each request, the free GPU that it could not use there. That asks only whether one more such job fits, so
it sees a node run out of CPU too late. The fourth part is the free GPU beyond what the node's free CPU and
memory can feed, at the mix's ratio.

A job lowers the free GPU by the same amount wherever it goes. So the stranded GPU grows least where the
rest, called a node's worth, falls least. Sets of requests are bit masks, so that no score walks the mix.
"""

from bisect import bisect_left, bisect_right
from functools import lru_cache

from admitq.events.space import Space
from admitq.events.units import GPU, ONE, Amounts

FIT_PARTS = 3
FEEDING = ("cpu", "memory")
_REMEMBERED = 1 << 15
_NOTHING: Amounts = {}

Levels = tuple[int, ...]  # what is left on each device that has any, in rising order


def levels_of(space: Space) -> Levels:
    return tuple(sorted([left for left in space.devices if left > 0]))


def _fitting(requests: list[Amounts], name: str) -> tuple[list[int], list[int]]:
    """The amounts that are asked for, and the requests that fit below the first and from each on."""
    steps = sorted({request[name] for request in requests if name in request})
    return steps, [
        sum(1 << bit for bit, request in enumerate(requests) if request.get(name, 0) <= step)
        for step in (0, *steps)
    ]


class Stranding:
    def __init__(self, mix: list[tuple[Amounts, int]]) -> None:
        """Of the requests that need a GPU and may use these nodes. The others strand it all, anywhere."""
        requests, self._counts = [request for request, _ in mix], [count for _, count in mix]
        names = {name for request in requests for name in request}
        asked = {name: sum(request.get(name, 0) * count for request, count in mix) for name in names}
        self._all, self._total = (1 << len(mix)) - 1, sum(self._counts)
        self._by_gpu = _fitting(requests, GPU)
        self._by_others = [(name, *_fitting(requests, name)) for name in names - {GPU}]
        self._ratios = [(name, asked[GPU], asked[name]) for name in FEEDING if asked.get(name)]
        self._weight = lru_cache(_REMEMBERED)(self._count)
        self._usable = lru_cache(_REMEMBERED)(self._sum_usable)
        self._most_usable = lru_cache(_REMEMBERED)(self._leave_most)

    def worth(self, free: Amounts, levels: Levels, request: Amounts = _NOTHING) -> int:
        """With a request that fits: once it is there, on its best device."""
        gpu = request.get(GPU, 0)
        fed = sum(levels) - gpu
        for name, gpus, amount in self._ratios:
            if name in free and (most := (free[name] - request.get(name, 0)) * gpus // amount) < fed:
                fed = most if most > 0 else 0
        return FIT_PARTS * self._most_usable(self._fit(free, request), levels, gpu) + self._total * fed

    def loss(self, space: Space, request: Amounts) -> int:
        levels = levels_of(space)
        return self.worth(space.free, levels) - self.worth(space.free, levels, request)

    def device_costs(self, space: Space, request: Amounts) -> dict[int, int] | None:
        """By what a device has left: lower is better. None unless the request is for part of one."""
        if not 0 < (gpu := request.get(GPU, 0)) < ONE:
            return None
        fit, levels = self._fit(space.free, request), levels_of(space)
        return {left: -self._usable(fit, _taken(levels, left, gpu)) for left in set(levels) if left >= gpu}

    def _fit(self, free: Amounts, taken: Amounts) -> int:
        """The requests that fit in all but the GPU."""
        fit = self._all
        for name, steps, masks in self._by_others:
            fit &= masks[bisect_right(steps, free.get(name, 0) - taken.get(name, 0))]
        return fit

    def _leave_most(self, fit: int, levels: Levels, gpu: int) -> int:
        if not 0 < gpu < ONE:
            return self._usable(fit, levels[: len(levels) - gpu // ONE])
        return max([self._usable(fit, _taken(levels, left, gpu)) for left in set(levels) if left >= gpu])

    def _sum_usable(self, fit: int, levels: Levels) -> int:
        steps, masks = self._by_gpu
        parts = bisect_left(levels, ONE)
        idle = (len(levels) - parts) * ONE  # a request for several devices takes these as one
        return sum(
            [left * self._weight(fit & masks[bisect_right(steps, left)]) for left in (*levels[:parts], idle)]
        )

    def _count(self, requests: int) -> int:
        return sum([count for bit, count in enumerate(self._counts) if requests >> bit & 1])


def _taken(levels: Levels, left: int, gpu: int) -> Levels:
    after = list(levels)
    after[levels.index(left)] -= gpu
    return tuple(sorted(filter(None, after)))
