"""RQ's jobs, handled without reading their payload."""

from redis import Redis
from rq.exceptions import NoSuchJobError

from admitq.workers.job import Job
from admitq.workers.queue import Queue


class Opaque:
    """A serializer that reads nothing. RQ writes back unchanged the meta that it cannot read."""

    @staticmethod
    def loads(data: bytes, /) -> object:
        raise ValueError("payloads are not read here")

    @staticmethod
    def dumps(value: object, /) -> bytes:
        return b""


def opaque_queue(redis: Redis, name: str) -> Queue:
    return Queue(name, connection=redis, serializer=Opaque)


def opaque_job(redis: Redis, job_id: str) -> Job | None:
    job = Job(connection=redis, serializer=Opaque)
    job._id = job_id
    job._fenced = True  # whoever acts on it here is not its submitter
    try:
        job.refresh()  # type: ignore[no-untyped-call]
    except (NoSuchJobError, ValueError):
        return None
    return job
