"""What RQ's workers do every few minutes, here in steps that do not block Redis for long."""

from collections.abc import Iterator, Sequence

from rq.group import Group
from rq.registry import FailedJobRegistry, FinishedJobRegistry
from rq.worker_registration import REDIS_WORKER_KEYS, WORKERS_BY_QUEUE_KEY

from admitq.events.store.link import Link

ENDED = [registry.key_template.format("") for registry in (FinishedJobRegistry, FailedJobRegistry)]
_IDS_PER_CALL = 2000
_QUEUES_PER_CALL = 200


def trim(link: Link, registry: str, queues: Sequence[str]) -> Iterator[None]:
    """Drop the ids whose jobs have expired."""
    for at in range(0, len(queues), _QUEUES_PER_CALL):
        now_s, keys = link.now_ms() // 1000, [registry + name for name in queues[at : at + _QUEUES_PER_CALL]]
        while keys:
            most = _IDS_PER_CALL // len(keys)
            found = link.batch([("ZRANGEBYSCORE", key, 0, now_s, "LIMIT", 0, most) for key in keys])
            link.batch([("ZREM", key, *ids) for key, ids in zip(keys, found, strict=True) if ids])
            keys = [key for key, ids in zip(keys, found, strict=True) if len(ids) == most]
            yield


def tidy_rq(link: Link, queues: Sequence[str]) -> Iterator[None]:
    """Forget dead workers and empty groups."""
    for at in range(0, len(queues), _QUEUES_PER_CALL):
        sets = [WORKERS_BY_QUEUE_KEY % name for name in queues[at : at + _QUEUES_PER_CALL]]
        workers = link.call("SUNION", *sets)
        alive = link.batch([("EXISTS", worker) for worker in workers])
        if dead := [worker for worker, exists in zip(workers, alive, strict=True) if not exists]:
            link.batch([("SREM", key, *dead) for key in (REDIS_WORKER_KEYS, *sets)])
        yield
    Group.clean_registries(link.redis)
