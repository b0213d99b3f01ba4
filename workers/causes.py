"""A failure's cause: a word or two that like failures share. It enters the log, so it holds no message."""

from admitq.events import limits

TIME_LIMIT = "time_limit"
OUT_OF_MEMORY = "out_of_memory"  # above its `memory`, under `worker --enforce`
STOPPED = "stopped"  # by RQ's stop command
_EXIT, _SIGNAL = "exit ", "signal "


def of_error(error: BaseException | None) -> str:
    return type(error).__name__.strip()[: limits.NAME_CHARS] or "Exception"


def of_exit(code: int) -> str:
    """Below zero, `code` is the signal that killed it, as in `subprocess`."""
    return f"{_EXIT}{code}" if code >= 0 else f"{_SIGNAL}{-code}"


def is_death(cause: str) -> bool:
    return cause.startswith((_EXIT, _SIGNAL, OUT_OF_MEMORY))
