"""After SIGHUP, no job starts until there are processes with the code that is on disk."""

import importlib
import linecache
import logging
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from admitq.workers.node.origin import Origin
from admitq.workers.node.processes import Processes, Serve, Watch
from admitq.workers.node.templates import Template
from admitq.workers.process.template import distrust_bytecode

logger = logging.getLogger("admitq.worker")

_POLL_S = 0.5  # an import's child may hold a dead template's line open
_PATIENCE_S = 30.0  # for this long, jobs wait at the node for an import
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 30.0


class NewCode:
    def __init__(
        self,
        origin: Origin,
        load: Callable[[], Serve] | None,
        serve: Serve,
        processes: Processes,
        watch: Watch,
    ) -> None:
        """With no `load`, the node is part of a program that must not be run again."""
        self._origin, self._load, self._serve = origin, load, serve
        self._processes, self._watch = processes, watch
        self._loading: Template | None = None
        self._current: Template | None = None
        self._retired: list[Template] = []
        self._slow_at = self._retry_at = math.inf
        self._retry_s = _FIRST_RETRY_S
        self.trouble: str | None = None  # why the node must be closed
        origin.on_signal = self._hold

    def _hold(self) -> None:
        self._processes.held = True

    def begin(self) -> None:
        logger.info("SIGHUP: loading the code that is on disk; running jobs go on")
        self._hold()
        self._processes.renew()
        self._retry_s = _FIRST_RETRY_S
        self._attempt()

    def work(self) -> float:
        """Returns when to be called again."""
        if self._loading is None:
            if time.monotonic() >= self._retry_at:
                self._attempt()
        elif self._loading.is_over:
            self._hear()
        elif self.trouble is None and time.monotonic() >= self._slow_at:
            self.trouble = "the new code is still being imported"
            logger.warning("%s, so this node takes no job for now", self.trouble)
        return self._retry_at if self._loading is None else time.monotonic() + _POLL_S

    def tidy(self) -> None:
        self._retired = [template for template in self._retired if not template.is_over]
        if self._current is not None and self._current.is_over:
            self._on_death()

    def close(self) -> None:
        """After the job processes have been closed. Returns once they are gone."""
        self._give_up()
        self._replace(None)
        for template in self._retired:
            template.wait()

    def _attempt(self) -> None:
        self._give_up()  # it may have read files that have changed since
        self._slow_at, self._retry_at = time.monotonic() + _PATIENCE_S, math.inf
        if self._load is None:
            _refresh_imports(self._origin.since)
            self._succeed()
            return
        try:
            self._loading = Template(self._origin, self._load, self._serve)
        except OSError as error:
            self._fail(str(error))
        else:
            self._watch(self._loading.fileno(), self._hear)

    def _give_up(self) -> None:
        if (template := self._loading) is not None:
            self._loading = None
            self._watch(template.fileno(), None)
            template.kill()
            self._retired.append(template)

    def _hear(self) -> None:
        template = self._loading
        assert template is not None
        if (why := template.answer()) is not None:
            self._give_up()
            self._fail(why.strip())
            return
        self._loading = None
        self._watch(template.fileno(), None)
        self._replace(template)
        self._succeed()

    def _replace(self, template: Template | None) -> None:
        if (before := self._current) is not None:
            self._watch(before.fileno(), None)
            before.retire()
            self._retired.append(before)
        self._current = self._processes.template = template
        if template is not None:
            self._watch(template.fileno(), self._on_death)

    def _succeed(self) -> None:
        self._processes.renew()  # some may have been made meanwhile, to record the end of a job
        self._processes.held = False
        if self._origin.signalled:
            self._hold()
        self.trouble, self._retry_s = None, _FIRST_RETRY_S
        logger.info("the new code is loaded")

    def _fail(self, why: str) -> None:
        trouble = "cannot load the new code: " + why.rpartition("\n")[2]
        if trouble != self.trouble or self._retry_s == _FIRST_RETRY_S:
            logger.error("cannot load the new code, so this node takes no job, and keeps trying: %s", why)
        self.trouble, self._retry_at = trouble, time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)

    def _on_death(self) -> None:
        logger.warning("the process that holds the loaded code has died, so the code is loaded again")
        self._replace(None)
        if not self._processes.held:
            self._hold()
            self._attempt()


def _refresh_imports(since: float) -> None:
    """For job processes that the agent goes on forking itself."""
    distrust_bytecode(since)
    importlib.invalidate_caches()
    linecache.clearcache()
    changed = []
    for name, module in list(sys.modules.items()):
        with suppress(OSError, KeyError, TypeError):
            if Path(vars(module)["__file__"]).stat().st_ctime >= since:
                changed.append(name)
    if changed:
        message = "this program imported %s before it called work(), so only a restart renews that code"
        logger.warning(message, ", ".join(changed[:10]))
