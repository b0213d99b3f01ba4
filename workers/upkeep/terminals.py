"""Cancelling the jobs of `run --pty` whose clients have gone without a word."""

from collections.abc import Iterator

from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.upkeep.withdrawal import cancel_in_any_state

# Rounds of about a second. Only those that reach Redis count, so its outage is held against no client.
MISSES = 10
_ACTOR = "the loss of its terminal"


class Terminals:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._misses: dict[str, int] = {}

    def cancel_abandoned(self) -> Iterator[None]:
        link = self._link
        jobs = [job.decode() for job in link.call("SMEMBERS", keys.TERMINALS)]
        replies = link.batch([("PUBSUB", "NUMSUB", keys.terminal(job, "client")) for job in jobs])
        self._misses = {
            job: self._misses.get(job, 0) + 1
            for job, (_, listeners) in zip(jobs, replies, strict=True)
            if not listeners
        }
        if gone := [job for job, misses in self._misses.items() if misses >= MISSES]:
            cancel_in_any_state(link, gone, _ACTOR)
            link.call("SREM", keys.TERMINALS, *gone)
        yield from ()
