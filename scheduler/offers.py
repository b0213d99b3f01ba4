"""Offering the next jobs in line to the nodes, which take one as they report the end of a like job.

An offer is no event and holds no room. It is void from the first command in the inbox that might change
what starts next, which `handover.lua` checks before each take. So every take reaches the leader before any
such command does, and the leader logs it as the admission that its pass would have made.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from admitq.events import schema as e
from admitq.events import views
from admitq.events.chores import Chore
from admitq.events.codec import encode
from admitq.events.commands import Enqueue
from admitq.events.config import Config
from admitq.events.ledger import shape_of
from admitq.events.runtimes import last_runtime_ms
from admitq.events.state import Job, Queue
from admitq.events.store import keys
from admitq.events.store.commit import Commit
from admitq.scheduler.core import Core
from admitq.scheduler.policy.lineup import Lineup, in_line
from admitq.scheduler.vacancies import Vacancies

logger = logging.getLogger("admitq.scheduler")

BRIEF_MS = 50  # beside a longer job, the wait for the scheduler is small
PAUSE_MS = 500  # after offers that hardly anybody took
_FEWEST, _MOST = 8, 256
_SHORTEST_S, _LONGEST_S, _S_PER_TAKE = 0.002, 0.015, 0.00002
_WORTHWHILE, _TRIES = 4, 3
Found = TypeVar("Found")


class Offers:
    def __init__(self, core: Core, term: str) -> None:
        self._core, self._term = core, term
        self._lineup = Lineup()
        self._vacancies = Vacancies(core, term)
        self._leaf: Queue | None = None
        self._open = 0  # how many of its first jobs are on offer
        self._size = _FEWEST
        self._used = self._in_vain = self._paused_until = 0
        self._like = b""
        self._taken: list[str] = []  # the tokens of this batch's takes
        self._undoings: list[bytes] = []  # a chore for each of those that has not become an admission
        self._has_offered = self._given_up = False
        self.last_enqueue: tuple[e.JobEnqueued, bytes, Config] | None = None  # with its command

    @property
    def gather_s(self) -> float:
        """How long the leader may let takes gather. The nodes lose that time if the offer ends meanwhile."""
        return 0 if self._leaf is None else min(_LONGEST_S, _SHORTEST_S + self._used * _S_PER_TAKE)

    def note_take(self, job_id: str, token: str, enqueue: Enqueue | None = None) -> None:
        """Call it after the command. A take that a fault has kept out of the log is undone in RQ's keys."""
        self._taken.append(token)
        if (job := self._core.state.jobs.get(job_id)) and job.run and job.run.token == token:
            return
        if enqueue:  # which may not even have been taken in
            self._undoings.append(encode(Chore("requeue", job_id, enqueue.id, token, queue=enqueue.queue)))
        elif job:
            undoing = Chore("requeue", job_id, job.ticket, token, queue=job.shape.queue.name)
            self._undoings.append(encode(undoing))

    def update(self, commit: Commit, events: Sequence[e.Event], cursor: str, *, caught_up: bool) -> None:
        """Withdraw, renew or extend the offer, in the commit that has these events."""
        taken, self._taken = self._taken, []
        if taken:
            commit.write("HDEL", keys.TAKEN, taken)
        if self._undoings:
            commit.write("RPUSH", keys.CHORES, self._undoings)
            self._undoings = []
        if events:
            self._update_vacancies(commit, len(events), caught_up=caught_up)
        leaf = self._unless_faulty(self._leaf_to_offer)
        if self._leaf is not None:
            self._open, self._used = self._open - len(taken), self._used + len(taken)
            if leaf is not self._leaf or not _only_handovers(events, taken):
                self._withdraw(commit)
        if leaf is None or (self._leaf is None and not (caught_up and self._core.now >= self._paused_until)):
            return
        if self._leaf is None:
            self._leaf, self._open, self._used, self._like = leaf, 0, 0, b""
            commit.write("DEL", keys.OFFERED)  # an earlier leader's
            self._begin_offering(commit)
            terms = ["term", self._term, "queue", leaf.name, "checked", cursor, "like", ""]
            # A failure might close its node.
            terms += ["failures", "0" if self._core.state.config.quarantine_after else "1"]
            commit.write("HSET", keys.OFFER, terms)
        self._size = min(_MOST, self._size + 2 * len(taken))
        if jobs := list(islice(in_line(leaf), self._open, self._size)):
            commit.write("RPUSH", keys.OFFERED, [_entry(job) for job in jobs])
            self._open += len(jobs)
        if (like := self._harmless_enqueue(leaf)) and like != self._like:
            commit.write("HSET", keys.OFFER, ["like", like])
            self._like = like

    def _unless_faulty(self, find: Callable[[], Found]) -> Found | None:
        """A fault in admitq here costs only the offers, for the rest of the term."""
        if self._given_up or self._core.faults:
            return None
        try:
            return find()
        except Exception:
            logger.exception("making no more offers, after a fault in admitq; please report it")
            self._given_up = True
            self._core.forgive()  # which drops the indexes, since one may be half changed
            return None

    def _update_vacancies(self, commit: Commit, events: int, *, caught_up: bool) -> None:
        find = partial(self._vacancies.find, events, self.last_enqueue)
        found = self._unless_faulty(find) if caught_up else None
        if found:
            self._begin_offering(commit)
        self._vacancies.replace(commit, found or [])

    def _begin_offering(self, commit: Commit) -> None:
        if not self._has_offered:  # so all that is left there was read by a leader of format 1
            commit.write("DEL", keys.TAKEN)
            self._has_offered = True

    def _leaf_to_offer(self) -> Queue | None:
        core = self._core
        if not core.state.root.waiting or core.pending or (core.now < self._paused_until and not self._leaf):
            return None
        if core.next_wake is not None or (leaf := self._lineup.leaf(core.indexes)) is None:
            return None
        ran_ms = last_runtime_ms(core.state.runtimes, first := leaf.backlog.heads[0][-1])
        if ran_ms is None and leaf.totals.failed:  # only successes are timed, so go by the oldest run
            running = leaf.admitted[first.shape.priority].values()
            ran_ms = core.now - next(iter(running)).grant.admitted_at
        return leaf if ran_ms is not None and ran_ms <= BRIEF_MS else None

    def _withdraw(self, commit: Commit) -> None:
        commit.write("DEL", keys.OFFER)
        commit.write("DEL", keys.OFFERED)
        self._leaf, self._size = None, max(_FEWEST, min(self._size, 2 * self._used))
        self._in_vain = 0 if self._used >= _WORTHWHILE else self._in_vain + 1
        if self._in_vain >= _TRIES:
            self._in_vain, self._paused_until = 0, self._core.now + PAUSE_MS

    def _harmless_enqueue(self, leaf: Queue) -> bytes:
        """How a command spells its queue and options, if with those it only adds a like job to the line."""
        if self.last_enqueue is None:
            return b""
        event, body, config = self.last_enqueue
        unusual = event.session or event.max_wait_ms is not None or config is not self._core.state.config
        if unusual or event.queue != leaf.name or not shape_of(leaf, event, config).live:
            return b""
        first, last = body.find(b',"queue":'), body.rfind(b',"time_limit_ms":')
        return body[first : last + 1] if 0 < first < last else b""


def _only_handovers(events: Sequence[e.Event], taken: list[str]) -> bool:
    """Whether the line has just lost the jobs that were taken, and grown at its end."""
    admitted, released = [], 0
    for event in events:
        if type(event) is e.JobAdmitted:
            admitted.append(event.token)
        elif type(event) is e.JobReleased:
            released += 1
        elif not (type(event) is e.JobStarted or (type(event) is e.JobEnqueued and not event.at_front)):
            return False
    return admitted == taken and released == len(taken)


def _entry(job: Job) -> bytes:
    row = views.offered_row(job.shape, attempt=job.attempt + 1, seq=abs(job.arrival))
    return f"{job.id}\n{job.ticket}\n".encode() + encode(row)
