"""Signal handling. Each module's jobs start with what its import left, and an idle process obeys SIGTERM."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which is slow
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple

# Each job's time limit sets SIGALRM's handler and clears its timer. SIGTERM is kept apart.
_NUMBERS = sorted(
    _signal.valid_signals() - {_signal.SIGALRM, _signal.SIGTERM, _signal.SIGKILL, _signal.SIGSTOP}
)
_TIMERS = (_signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF)
# Programs import nothing, and would inherit what an import ignores or blocks.
_PROGRAMS = "admitq.workers.command"
set_handler = _signal.signal  # unwatched, for the time limit


class _Setup(NamedTuple):
    handlers: list[object]
    on_sigterm: object
    blocked: set[int]
    wakeup_fd: int
    timers: list[tuple[int, float, float]]


_by_module: dict[str | None, _Setup] = {}
_latest: _Setup  # after the latest import
_active: _Setup
_touched = False


def start() -> None:
    global _active, _latest
    _active = _latest = _by_module[_PROGRAMS] = _read()
    # Reading it all after each job would slow a short one, so the setters tell when they are used.
    # The first two are what `signal`'s functions of those names call.
    for module, name in ((_signal, "signal"), (_signal, "pthread_sigmask"), (signal, "setitimer")):
        setattr(module, name, _watched(getattr(module, name)))


def _watched(setter: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(setter)
    def call(*args: Any) -> Any:
        global _touched
        _touched = True
        return setter(*args)

    return call


def keep(module: str | None) -> None:
    """After an import. A module that is new here also gets what earlier ones, which it may share, set up."""
    global _active, _latest
    with suppress(ValueError):  # a subclass performs its jobs in another thread
        before, now = _active, _read()
        if now == before._replace(on_sigterm=_signal.SIG_DFL, timers=now.timers):
            return
        earlier = _by_module.get(module, _latest)
        handlers = zip(now.handlers, before.handlers, earlier.handlers, strict=True)
        _active = now
        _latest = _by_module[module] = now._replace(
            handlers=[inherited if new == old else new for new, old, inherited in handlers],
            on_sigterm=now.on_sigterm or earlier.on_sigterm,
        )


def switch_to(module: str | None) -> None:
    global _active
    setup = _by_module.setdefault(module, _latest)
    if setup is not _active or setup.on_sigterm:
        with suppress(OSError, ValueError):  # as above, or the descriptor is closed
            _install(setup, lambda _: None)
            _signal.signal(_signal.SIGTERM, setup.on_sigterm)
            _active = setup
            _signal.set_wakeup_fd(setup.wakeup_fd)


def handles_sigterm() -> bool:
    return bool(_signal.getsignal(_signal.SIGTERM) != _signal.SIG_DFL)


def reset(forget: Callable[[int], None]) -> None:
    """`forget` is told of each signal whose handler the job has changed."""
    global _touched
    if _touched:
        if _signal.getsignal(_signal.SIGTERM) != _active.on_sigterm:
            forget(_signal.SIGTERM)
        _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
        _install(_active, forget)
        _touched = False
    try:
        _signal.set_wakeup_fd(_active.wakeup_fd)
    except (OSError, ValueError):  # a job has closed it
        _signal.set_wakeup_fd(-1)


def _read() -> _Setup:
    _signal.set_wakeup_fd(wakeup_fd := _signal.set_wakeup_fd(-1))
    return _Setup(
        list(map(_signal.getsignal, _NUMBERS)),
        _signal.getsignal(_signal.SIGTERM),
        _signal.pthread_sigmask(_signal.SIG_BLOCK, ()),
        wakeup_fd,
        [(timer, *_signal.getitimer(timer)) for timer in _TIMERS],
    )


def _install(setup: _Setup, forget: Callable[[int], None]) -> None:
    for timer, delay_s, interval_s in setup.timers:
        _signal.setitimer(timer, delay_s, interval_s)
    if (blocked := _signal.pthread_sigmask(_signal.SIG_BLOCK, ())) != setup.blocked:
        # What was sent to the last job must not strike when it is unblocked.
        for number in _signal.sigpending() & blocked:
            _signal.sigwait([number])
        _signal.pthread_sigmask(_signal.SIG_SETMASK, setup.blocked)
    if (handlers := list(map(_signal.getsignal, _NUMBERS))) != setup.handlers:
        for number, found, wanted in zip(_NUMBERS, handlers, setup.handlers, strict=True):
            if found != wanted:
                forget(number)
                # None stands for a handler that was not set from Python, and cannot be put back.
                _signal.signal(number, _signal.SIG_DFL if wanted is None else wanted)
