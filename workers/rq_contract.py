"""All that admitq assumes of RQ beyond its documented interface."""

import rq
from rq.worker_registration import REDIS_WORKER_KEYS

from admitq.events.store.link import Link

MARK = "admitq"  # a field that tells our workers from stock ones


def rq_queue_names(link: Link) -> list[str]:
    prefix = rq.Queue.redis_queue_namespace_prefix
    return sorted(
        key.decode(errors="replace").removeprefix(prefix)
        for key in link.call("SMEMBERS", rq.Queue.redis_queues_keys)
    )


def stock_workers(link: Link) -> dict[str, list[str]]:
    """The live RQ workers that pop lists themselves, with their queues."""
    registered = link.call("SMEMBERS", REDIS_WORKER_KEYS)
    found = link.batch([("HMGET", key, "queues", MARK, "death") for key in registered])
    prefix = rq.Worker.redis_worker_namespace_prefix
    return {
        key.decode(errors="replace").removeprefix(prefix): queues.decode(errors="replace").split(",")
        for key, (queues, ours, death) in zip(registered, found, strict=True)
        if queues and not ours and not death
    }
