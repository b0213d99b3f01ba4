"""Finding out what a producer of format 1 does not say: where its job's time limit comes from.

Such a worker also enqueues the retries and dependents of newer producers' jobs.
"""

from rq.defaults import RQ_KEY_PREFIX

from admitq.events import limits
from admitq.events.commands import Enqueue
from admitq.events.state import State
from admitq.events.store.link import Link, Script
from admitq.events.time_limits import MARK_FIELD, PROGRAM_FIELD, source_of
from admitq.scheduler.guard_rails import hangs_on_source

_READ = Script(__package__, "limit_source")


def complete(link: Link, state: State, command: Enqueue) -> None:
    """It reads the job's hash only if a guard rail needs the answer."""
    limit_ms, leaf = command.time_limit_ms, state.queues.get(command.queue)
    settings = leaf.settings if leaf else state.config.settings
    if leaf is None and command.queue.count("/") < limits.QUEUE_DEPTH:
        settings = state.config.queue(command.queue).settings
    if command.holder is None and hangs_on_source(settings, limit_ms):
        key = f"{RQ_KEY_PREFIX}:job:{command.job}"
        mark, program = link.run(_READ, [key], [MARK_FIELD, PROGRAM_FIELD])
        command.limit_source = source_of(limit_ms and limit_ms / 1000, mark, program=bool(program))
