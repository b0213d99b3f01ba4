"""The order of jobs in a leaf with `share_users`: by priority, then the user who runs least, then as ever."""

import heapq
import math

from admitq.events.state import Job, Queue, SharedBacklog, State
from admitq.events.users import user_share
from admitq.scheduler.policy.job_order import Line, SharedTurns, rank


def rank_in_leaf(state: State, job: Job, now: int) -> tuple[float, ...]:
    """`rank` is enough for the jobs of one user."""
    shape = job.shape
    return -shape.priority, user_share(state, shape.queue, shape.user), *rank(job, now)


class UserLines(Line):
    """A line for each user, merged. A turn changes only its own user's place."""

    def __init__(
        self, state: State, leaf: Queue, now: int, shared: SharedTurns, warm_looks: float = math.inf
    ) -> None:
        super().__init__(leaf, now, shared, warm_looks)
        assert isinstance(leaf.backlog, SharedBacklog)
        self._state = state
        self._users = leaf.backlog.users
        self._lines: dict[str, Line] = {}
        # Each begins with a bound on its rank, so that only those that the pass comes to need a line.
        self._order: list[tuple[tuple[float, ...], str]] = [
            ((own.heads[0][0], user_share(state, leaf, user)), user) for user, own in self._users.items()
        ]
        heapq.heapify(self._order)

    def _line(self, user: str) -> Line:
        if user not in self._lines:
            self._lines[user] = Line(self.queue, self._now, self._shared, self.warm_looks, self._users[user])
        return self._lines[user]

    def part(self, job: Job) -> Line:
        assert job.shape.user is not None
        return self._line(job.shape.user)

    def include(self, job: Job) -> None:
        self.part(job).include(job)

    def leave(self, job: Job, *, with_its_like: bool) -> None:
        self._passed.add(job)
        self.part(job).leave(job, with_its_like=with_its_like)

    def peek(self) -> Job | None:
        if self.closed:
            return super().peek()
        order = self._order
        while order:
            known, user = order[0]
            if (job := self._line(user).peek()) is None:
                heapq.heappop(order)
            elif (present := rank_in_leaf(self._state, job, self._now)) == known:
                return job
            else:
                heapq.heapreplace(order, (present, user))
        return None
