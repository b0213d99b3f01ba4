"""A pool that the tests of one module share, each on queues of its own."""

import sys

from support.pool import wait_for

RQ = [sys.executable, "-c", "from rq.cli import main; main()"]


def rq_command(pool, command, *arguments, env=None):
    return pool.spawn([*RQ, command, "--url", pool.url, *arguments], env)


def counts(pool, name):
    """How many jobs the scheduler has waiting and running in a queue."""
    queue = pool.client.status().queues.get(name)
    return (queue.waiting, queue.running) if queue else (0, 0)


def wait_counts(pool, name, waiting, running=0):
    wait_for(lambda: counts(pool, name) == (waiting, running), f"{name} to have {waiting} + {running} jobs")


def events_of(pool, job, kind):
    return [event for event in pool.events(job.id) if event["type"] == kind]
