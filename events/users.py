"""What each user has, in the queues whose config asks: under `max_per_user`, and under `share_users`."""

from admitq.events.state import Queue, Shape, State
from admitq.events.units import ONE, Amounts

JOBS = "jobs"  # in `max_per_user`, it counts jobs and names no resource


def taken_by(shape: Shape) -> Amounts:
    return shape.total | {JOBS: ONE}


def _shift(loads: dict[str, Amounts], shape: Shape, sign: int) -> None:
    assert shape.user is not None
    load = loads.setdefault(shape.user, {})
    for name, amount in taken_by(shape).items():
        load[name] = load.get(name, 0) + sign * amount
    if not load[JOBS]:
        del loads[shape.user]


def shift_user(shape: Shape, sign: int, *, running: bool) -> None:
    """Count a run or a session's hold in or out."""
    for queue in shape.queue.capped:
        _shift(queue.user_loads, shape, sign)
    if running and shape.queue.settings.share_users:
        _shift(shape.queue.user_runs, shape, sign)


def recount_users(state: State) -> None:
    for queue in (state.root, *state.queues.values()):
        queue.user_loads, queue.user_runs = {}, {}
    for job in state.jobs.values():
        if job.run is not None:
            shift_user(job.shape, 1, running=True)
    for hold in state.holds.values():
        shift_user(hold.job.shape, 1, running=False)


def user_share(state: State, leaf: Queue, user: str | None) -> float:
    """The dominant share of the pool that a user's jobs run with in a leaf. 0 without `share_users`."""
    if user is None or (used := leaf.user_runs.get(user)) is None:
        return 0.0
    return max((used.get(name, 0) / whole for name, whole in state.capacity.items() if whole), default=0.0)
