"""Removing the folders' copies that no job needs any more.

It asks the jobs, so it does not matter who ended or deleted one, or whether anybody was there to see it.
"""

from collections.abc import Generator, Iterator, Sequence

from admitq.events.store import keys
from admitq.events.store.link import Link, Script
from admitq.events.store.records import read_records
from admitq.workers.job import Job

_DROP = Script(__package__, "bundle_drop")
_PER_ROUND = 50
_IDS_PER_CALL = 500
_OVER = (None, b"finished", b"canceled")
_NEVER_RAN = ("rejected", "expired")  # RQ calls these failed too


class Bundles:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._passed = 0
        self._needed_by: dict[str, str] = {}  # one job for each, so that an array costs no more than a job
        self._seen: set[str] = set()

    def remove_unneeded(self) -> Iterator[None]:
        """It goes on until it has met `_PER_ROUND` that stay. The next round starts after those."""
        link, kept = self._link, 0
        while kept < _PER_ROUND:
            page = link.call(
                "ZRANGE", keys.BUNDLES, self._passed, self._passed + _PER_ROUND - 1, "WITHSCORES"
            )
            scores = {bundle.decode(): score for bundle, score in zip(page[::2], page[1::2], strict=True)}
            stayed = (yield from self._visit(scores)) if scores else 0
            kept, self._passed = kept + stayed, self._passed + stayed
            self._seen.update(scores)
            if len(scores) < _PER_ROUND:
                self._needed_by = {name: job for name, job in self._needed_by.items() if name in self._seen}
                self._passed, self._seen = 0, set()
                return

    def _visit(self, scores: dict[str, bytes]) -> Generator[None, None, int]:
        """Returns how many stay."""
        now_us, stayed = 1000 * self._link.now_ms() + 999, len(scores)
        free = [bundle for bundle, held_until_us in scores.items() if float(held_until_us) <= now_us]
        needy = set(self._needy([self._needed_by[bundle] for bundle in free if bundle in self._needed_by]))
        for bundle in free:
            if self._needed_by.get(bundle) not in needy and not (yield from self._is_needed(bundle)):
                own = [keys.BUNDLES, keys.bundle(bundle), keys.bundle_jobs(bundle)]
                self._link.run(_DROP, own, [bundle, scores[bundle]])
                stayed -= 1
        return stayed

    def _is_needed(self, bundle: str) -> Generator[None, None, bool]:
        """From the last job back, since that one tends to end last."""
        end = -1
        while ids := self._link.call("LRANGE", keys.bundle_jobs(bundle), end - _IDS_PER_CALL + 1, end):
            needy = self._needy([job_id.decode() for job_id in ids])
            yield
            if needy:
                self._needed_by[bundle] = needy[-1]
                return True
            end -= _IDS_PER_CALL
        return False

    def _needy(self, job_ids: Sequence[str]) -> list[str]:
        """A failed job is, for as long as RQ keeps it, since it may be retried."""
        replies = self._link.batch([("HGET", Job.key_for(job_id), "status") for job_id in job_ids])
        statuses = dict(zip(job_ids, replies, strict=True))
        records = read_records(self._link, [job_id for job_id in job_ids if statuses[job_id] == b"failed"])
        never_ran = {job_id for job_id, record in records.items() if record.cause in _NEVER_RAN}
        return [job_id for job_id in job_ids if statuses[job_id] not in _OVER and job_id not in never_ran]
