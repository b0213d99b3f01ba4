"""A node, and RQ's Worker as a node with one slot."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import rq
import rq.job
from rq.defaults import DEFAULT_LOGGING_DATE_FORMAT, DEFAULT_LOGGING_FORMAT
from rq.logutils import setup_loghandlers
from rq.worker import DequeueStrategy

from admitq.events.config_parser import parse_node
from admitq.events.store.link import TIMEOUT_S, Link
from admitq.workers.job import Job, blend
from admitq.workers.node import rq_command
from admitq.workers.node.agent import Agent
from admitq.workers.node.detection import device_names
from admitq.workers.node.origin import Origin
from admitq.workers.node.pool_connection import NodeOptions
from admitq.workers.process import relaunch
from admitq.workers.process.enforcement import Enforcement
from admitq.workers.process.protocol import Recycling
from admitq.workers.process.rq_worker import JobWorker
from admitq.workers.process.runner import Runner
from admitq.workers.queue import Queue


class Worker(JobWorker):
    """An RQ worker that runs only what is admitted: `rq worker -w admitq.Worker high low`.

    It is a node with one CPU. As in RQ, it drains its queues in order, forks for each job, and hides no GPU.
    """

    job_class: type[rq.job.Job] = Job
    queue_class: type[rq.Queue] = Queue

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `rq worker` passes its stock classes, which would beat the class attributes.
        self.job_class = blend(self.job_class, Job)
        self.queue_class = blend(self.queue_class, Queue)

    def _set_connection(self, connection: Any) -> Any:
        """RQ raises the socket timeout for its BLPOP. A dead connection would delay a result by minutes."""
        settings = connection.connection_pool.connection_kwargs
        settings["socket_timeout"] = settings.get("socket_timeout") or TIMEOUT_S  # old redis-py sets none
        return connection

    def validate_queues(self) -> None:
        for queue in self.queues:
            if not isinstance(queue, rq.Queue):
                raise TypeError(f"{queue} is not an RQ queue or a queue's name")

    def work(
        self,
        burst: bool = False,
        logging_level: str | None = None,
        date_format: str = DEFAULT_LOGGING_DATE_FORMAT,
        log_format: str = DEFAULT_LOGGING_FORMAT,
        max_jobs: int | None = None,
        max_idle_time: int | None = None,
        with_scheduler: bool = False,
        dequeue_strategy: DequeueStrategy = DequeueStrategy.DEFAULT,
    ) -> bool:
        """Returns whether it ran any job. Due jobs are released with or without `with_scheduler`."""
        relaunch.refuse(self.connection)
        for name in ("rq.worker", "rq.job", "admitq.worker"):
            setup_loghandlers(logging_level or "INFO", date_format, log_format, name=name)
        options = NodeOptions(
            name=self.name,
            spec=parse_node({"resources": {"cpu": 1}, "queues": self.queue_names()}, self.name),
            ordered=dequeue_strategy == DequeueStrategy.DEFAULT and len(self.queues) > 1,
            processes=1,
            recycling=Recycling(max_jobs=1),
            burst=burst,
            max_jobs=max_jobs,
            max_idle_s=max_idle_time,
        )
        rebuild = rq_command.recipe(self)
        with closing(Origin()) as origin:
            return run_node(self, options, origin, rebuild, manages_gpus=False) > 0


def run_node(
    worker: JobWorker,
    options: NodeOptions,
    origin: Origin,
    rebuild: Callable[[], JobWorker] | None,
    *,
    manages_gpus: bool = True,
) -> int:
    """Serve until told to stop, and return the number of jobs started.

    After SIGHUP, `rebuild` is pickled, and makes the worker again in a new interpreter.
    """
    origin.take_signal_back()
    devices = device_names(int(options.spec.resources.get("gpu", 0))) if manages_gpus else None
    enforcement = Enforcement() if options.enforce else None
    equip = partial(_runner, devices=devices, recycling=options.recycling, enforcement=enforcement)
    load = rebuild and partial(_new_runner, rebuild, equip)
    agent = Agent(Link(worker.connection), options, equip(worker), devices or (), origin, load)
    agent.run()
    return agent.reconciler.started


def _runner(
    worker: JobWorker, devices: Sequence[str] | None, recycling: Recycling, enforcement: Enforcement | None
) -> Runner:
    # A subclass expects to see RQ's methods called.
    return Runner(worker, devices, recycling, fast=type(worker) is Worker, enforcement=enforcement)


def _new_runner(rebuild: Callable[[], JobWorker], equip: Callable[[JobWorker], Runner]) -> Runner:
    return equip(rebuild())
