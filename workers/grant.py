"""What a running job, or the holder of `admit()`, knows about its admission."""

from collections.abc import Callable
from dataclasses import dataclass, field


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
    members: int
    attempt: int  # from 1
    resumable: bool = False
    _is_stopping: Callable[[], bool] = field(repr=False, compare=False)

    @property
    def stopping(self) -> bool:
        """Whether the scheduler wants the room back. A job that checkpoints then raises `Requeue`.

        A job that has read this is not sent SIGTERM, unless it has a handler for that signal.
        """
        return self._is_stopping()


_make: Callable[[], Grant] | None = None
_current: Grant | None = None


def current_grant() -> Grant | None:
    """The grant of the job that this process is running, from any of its threads. None outside a job."""
    global _current
    if _current is None and (make := _make) is not None:
        _current = make()
    return _current


def set_current_grant(make: Callable[[], Grant] | None) -> None:
    """Few jobs ask for it, so it is made when one does."""
    global _current, _make
    _make, _current = make, None
