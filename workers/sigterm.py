"""SIGTERM handlers that imports install. A warm process imports once, and resets them after each job."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which is slow
from contextlib import suppress

_by_module: dict[str | None, object] = {}
_latest: object = _signal.SIG_DFL


def restore_for(function: object) -> None:
    """Call it between a function's import and its call, when only an import can have set a handler.

    A module that is new here gets the latest handler, which may come from an import that it shares.
    """
    global _latest
    module = getattr(function, "__module__", None)
    if handler := _signal.getsignal(_signal.SIGTERM):
        _latest = _by_module[module] = handler
    elif handler := _by_module.setdefault(module, _latest):
        with suppress(ValueError):  # a subclass performs its jobs in another thread
            _signal.signal(_signal.SIGTERM, handler)


def is_handled() -> bool:
    return bool(_signal.getsignal(_signal.SIGTERM) != _signal.SIG_DFL)


def reset() -> None:
    if is_handled():
        _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
