"""The client's side of `run --snapshot`: sending a folder's copy, and keeping it through a retry."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec
from msgspec.structs import replace

from admitq.events.store.link import Link
from admitq.workers.bundles import store
from admitq.workers.bundles.packing import Folder
from admitq.workers.job import Job
from admitq.workers.launch import LAUNCH_FIELD, Launch

Jobs = Sequence[tuple[str, Launch]]


@contextmanager
def in_one_copy(link: Link, jobs: Jobs) -> Iterator[Jobs]:
    """Gives the jobs, which share a folder and variables, as they are to be stored inside the block."""
    first = jobs[0][1]
    folder = Folder(first.folder)
    env = folder.portable(first.env)
    with store.stored(link, folder.pack, [job_id for job_id, _ in jobs]) as bundle:
        yield [(job_id, replace(launch, bundle=bundle, env=env)) for job_id, launch in jobs]


@contextmanager
def keeping_copies(link: Link, job_ids: Sequence[str]) -> Iterator[dict[str, str]]:
    """For a retry inside the block. Gives why not, for each job whose copy has gone."""
    bundles = {}
    launches = link.batch([("HGET", Job.key_for(job_id), LAUNCH_FIELD) for job_id in job_ids])
    for job_id, stored in zip(job_ids, launches, strict=True):
        with suppress(msgspec.DecodeError):  # its run will say so
            if stored and (bundle := msgspec.json.decode(stored, type=Launch).bundle):
                bundles[job_id] = bundle
    with store.held(link, set(bundles.values())) as gone:
        yield {job: f"job {job} cannot run again: {store.GONE}" for job in bundles if bundles[job] in gone}
