"""What a running job, or the holder of `admit()`, knows about its admission."""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real

from admitq.events import limits
from admitq.events.accounts import check_key
from admitq.events.commands import Charge
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.store import inbox
from admitq.events.store.progress import Progress


class Requeue(Exception):
    """Raise it in a job to go back to the queue, as after a checkpoint. It spends no retry."""


@dataclass(frozen=True, kw_only=True)
class Grant:
    job: str
    token: str  # random, and new for each attempt
    node: str
    nodes: list[str]  # one for each member, by rank
    devices: list[int]  # this member's GPUs, as the node numbers them
    rank: int
    members: int  # those granted, which for an elastic gang may be fewer than it wants
    attempt: int  # from 1
    resumable: bool = False
    flavor: str | None = None  # that of its nodes
    _is_stopping: Callable[[], bool] = field(repr=False, compare=False)
    _keys: Callable[[str], Collection[str]] = field(default=lambda wanted: (), repr=False, compare=False)
    _send: Callable[[Charge], None] = field(default=lambda charge: None, repr=False, compare=False)
    _show: Callable[[Progress], None] = field(default=lambda progress: None, repr=False, compare=False)

    @property
    def stopping(self) -> bool:
        """Whether the scheduler wants the room back. A job that checkpoints then raises `Requeue`.

        A job that has read this is not sent SIGTERM, unless it has a handler for that signal.
        """
        return self._is_stopping()

    def charge(self, key: str, amount: float) -> None:
        """Add to what this run costs of a named limit, once its true use is known. Below zero it gives back.

        It does not wait for the scheduler. While Redis is away, the correction is kept and sent later.
        """
        if check_key(key, "the key") not in (keys := self._keys(key)):
            has = f"it has {', '.join(keys)}" if keys else "name it in the option `limits`"
            raise InputError(f"job {self.job} is not charged to a limit {key}; {has}")
        if isinstance(amount, bool) or not isinstance(amount, Real) or not abs(amount) <= limits.QUANTITY:
            raise InputError(f"the amount must be a number within ±2**60, not {quoted(amount)}")
        if cost := round(float(amount), 3):
            self._send(Charge(id=inbox.new_id(), job=self.job, token=self.token, key=key, cost=cost))

    def progress(self, done: float, total: float | None = None) -> None:
        """Say how far this run has come, for `admitq jobs` and the dashboard. Leave out an unknown total.

        It does no I/O, so a tight loop may call it. The latest value is sent about once a second.
        """
        self._show((_count(done, "done"), None if total is None else _count(total, "total")))


def _count(value: float, what: str) -> float:
    # Asking `Real` takes longer than all the rest.
    is_number = type(value) in (int, float) or (isinstance(value, Real) and not isinstance(value, bool))
    if not is_number or not 0 <= value <= limits.QUANTITY:
        raise InputError(f"the progress's {what} must be a number from 0 to 2**60, not {quoted(value)}")
    return float(value)


_make: Callable[[], Grant] | None = None
_current: Grant | None = None
_of_task: ContextVar[Grant | None] = ContextVar("admitq_grant", default=None)


def current_grant() -> Grant | None:
    """The grant of the job that this process is running, from any of its threads. None outside a job.

    Where async jobs share a process, it is that of the calling task, and `asyncio.to_thread` passes it on.
    """
    global _current
    if _current is None and (make := _make) is not None:
        _current = make()
    return _current or _of_task.get()


def set_task_grant(grant: Grant) -> None:
    _of_task.set(grant)


def set_current_grant(make: Callable[[], Grant] | None) -> None:
    """Few jobs ask for it, so it is made when one does."""
    global _current, _make
    _make, _current = make, None
