"""What RQ's keys say of the jobs. It reads again only the keys that have been written."""

from collections import Counter
from functools import cache

ENDS = (b"finished", b"failed", b"canceled")


def _tickets(entries):
    """A failure that the scheduler has decided belongs to no run, and has none."""
    return [fields[-1] if b"execution_id" in fields else b"" for _, fields in entries]


def _count(entries):
    return dict(Counter(entry.partition(b":")[0].decode() for entry in entries))


@cache
def _queue_reads(queue):
    registries = (f"rq:{name.decode()}:{queue}" for name in (b"wip", *ENDS))
    return {
        f"rq:queue:{queue}": ("LRANGE", (0, -1), _count),
        **dict.fromkeys(registries, ("ZRANGE", (0, -1), _count)),
    }


@cache
def _job_reads(job_id):
    return {
        f"rq:job:{job_id}": ("HGET", ("status",), lambda status: status or b""),
        f"rq:results:{job_id}": ("XRANGE", ("-", "+"), _tickets),
    }


def look(server, jobs):
    """For each job: its status, its entries on its list and in the started registry, the other registries
    that name it, and the ticket in each of its results (b"" for one that has none)."""
    known, reads = server.memo.digests, {}
    queues = {job.queue for job in jobs.values()}
    for more in (*map(_queue_reads, queues), *map(_job_reads, jobs)):
        reads |= more
    if stale := [key for key in reads if key not in known]:
        replies = server.ask(*[(reads[key][0], key, *reads[key][1]) for key in stale])
        for key, reply in zip(stale, replies, strict=True):
            known[key] = reads[key][2](reply)
    tables = {queue: [known[key] for key in _queue_reads(queue)] for queue in queues}
    for job_id, job in jobs.items():
        listed, started, finished, failed, canceled = tables[job.queue]
        own, results = _job_reads(job_id)
        ends = (
            ENDS[:1] * (job_id in finished) + ENDS[1:2] * (job_id in failed) + ENDS[2:] * (job_id in canceled)
        )
        yield known[own], listed.get(job_id, 0), started.get(job_id, 0), ends, known[results]
