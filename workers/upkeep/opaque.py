"""RQ's jobs, handled without reading their payload."""

from typing import Any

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


class OpaqueJob(Job):
    _fenced = True  # whoever acts on it here is not its submitter
    damage: str | None = None

    def restore(self, raw_data: dict[Any, Any]) -> None:
        """One hash that RQ cannot read must not hold up the jobs behind it."""
        try:
            super().restore(raw_data)
        except Exception as error:
            if not raw_data.get(b"origin"):
                raise NoSuchJobError(f"No such job: {self.key}") from None
            self.origin = raw_data[b"origin"].decode(errors="replace")
            self.data = self._data if isinstance(self._data, bytes) else b""
            self.damage = f"admitq cannot read the job's settings: {error!r}"[:1000]


def opaque_queue(redis: Redis, name: str) -> Queue:
    return Queue(name, connection=redis, job_class=OpaqueJob, serializer=Opaque)


def opaque_job(redis: Redis, job_id: str, fields: dict[bytes, bytes] | None = None) -> OpaqueJob | None:
    """`fields`: its hash, if that has been read already."""
    job = OpaqueJob(connection=redis, serializer=Opaque)
    job._id = job_id
    try:
        job.restore(redis.hgetall(job.key) if fields is None else fields)
    except NoSuchJobError:
        return None
    return job
