"""`worker --enforce`: holding each job to the memory and the CPU that it asked for."""

import logging
import os
from pathlib import Path

from admitq.events.units import ONE
from admitq.workers.process import cgroup
from admitq.workers.process.cgroup import Cgroup
from admitq.workers.process.protocol import Board

logger = logging.getLogger("admitq.worker")

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
)


def threads_for(cpu: int) -> int:
    return max(1, cpu // ONE)


class Enforcement:
    """Made in the agent, before any fork."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._variables = [name for name in THREAD_VARIABLES if not os.environ.get(name)]
        self._threads = 0
        self._parent: Path | None = None
        self.cgroup: Cgroup | None = None
        try:
            self._parent = cgroup.take_over(root)
        except cgroup.NoCgroupError as why:
            logger.info("enforcing memory by watching each job's process tree, since %s", why)
        else:
            what = "memory and CPU" if cgroup.limits_cpu(self._parent) else "memory"
            logger.info("enforcing %s with a cgroup for each job process, under %s", what, self._parent)

    def enter_guardian(self) -> None:
        self.cgroup = Cgroup(self._parent, os.getpid()) if self._parent else None

    def confine(self, board: Board, cpu: int, memory: int) -> None:
        """In the job process, before each job. The guardian watches the tree with a cgroup too."""
        board.memory_limit, threads = memory, threads_for(cpu)
        before, self._threads = self._threads, threads
        self.set_variables()
        if threads != before and len(self._variables) == len(THREAD_VARIABLES):
            _tell_loaded_libraries(threads)
        if self.cgroup is not None:
            try:
                if not before:
                    self.cgroup.enter()
                self.cgroup.limit(cpu, memory)
            except OSError as error:
                logger.warning("a job is only watched, since its cgroup fails: %s", error)

    def set_variables(self) -> None:
        value = str(self._threads)
        os.environ.update({name: value for name in self._variables if os.environ.get(name) != value})


def _tell_loaded_libraries(threads: int) -> None:
    """One that was preloaded has read its variable long ago."""
    try:
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)
    except Exception as error:
        logger.warning("the libraries that are loaded already keep their number of threads: %r", error)
