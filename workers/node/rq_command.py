"""`rq worker -w admitq.Worker` builds its worker itself. After SIGHUP, a template has it do so again."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from admitq.events.errors import AdmitqError
from admitq.workers.process.rq_worker import JobWorker

_rebuilding = False


class _Built(BaseException):
    """It passes the command's `except Exception`."""

    def __init__(self, worker: JobWorker) -> None:
        self.worker = worker


def recipe(worker: JobWorker) -> Callable[[], JobWorker] | None:
    """Call it in `work`. None if something else than that command has made the worker."""
    if _rebuilding:
        raise _Built(worker)
    if (commands := sys.modules.get("rq.cli.workers")) is None:
        return None
    context = commands.click.get_current_context(silent=True)
    if context is None or context.command is not commands.worker:
        return None
    return partial(_rebuild, context.params | {"name": worker.name, "pid": None})


def _rebuild(parameters: dict[str, Any]) -> JobWorker:
    global _rebuilding
    from rq.cli import workers as commands

    _rebuilding = True
    try:
        with commands.worker.context_class(commands.worker) as context:
            context.invoke(commands.worker, **parameters)
    except _Built as built:
        return built.worker
    except SystemExit:
        pass
    finally:
        _rebuilding = False
    raise AdmitqError("`rq worker` exits before it works; the worker's log says why")
