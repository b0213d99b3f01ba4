"""What happens to one job or array, in sentences for somebody who waits for it."""

import time
from collections.abc import Iterator
from contextlib import suppress

from admitq.client import operations, trail
from admitq.client.estimates import add_start, in_words
from admitq.client.selector import IN_POOL
from admitq.events import schema as e
from admitq.events.errors import AdmitqError, LogError
from admitq.events.state import Stop
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.scheduler.policy.explain import describe_stop

_FIRST_ASK_S, _LAST_ASK_S = 0.5, 5.0
_NODES_SHOWN = 8


class News:
    def __init__(self, link: Link, job_id: str) -> None:
        self._link = link
        self._job = job_id
        self._seq = 0
        self._failures: dict[str, str] = {}  # of last runs, until it is known whether they were the end
        self._starts = 0
        self._wait: object = None  # what it was last said to wait for
        self._ask_at, self._pause_s = 0.0, _FIRST_ASK_S

    def events(self) -> Iterator[str]:
        """Since the last call. They come from the log, so that a run between two looks is not missed."""
        history = PoolHistory(self._link)
        with suppress(LogError):  # it was trimmed meanwhile
            since = max(self._seq + 1, history.first)
            for event, _ in (
                trail.select(history, trail.Filter(self._job), since) if since <= history.last else ()
            ):
                self._seq = event.seq
                if sentence := self._sentence(event):
                    self._wait, self._ask_at, self._pause_s = None, 0.0, _FIRST_ASK_S
                    yield f"job {getattr(event, 'job', self._job)} {sentence}"
        self._seq = max(self._seq, history.last)

    def wait(self) -> Iterator[str]:
        """Why it waits, if that has changed. The scheduler is asked ever less often."""
        if time.monotonic() < self._ask_at:
            return
        with suppress(AdmitqError):
            found = operations.why(self._link, self._job)
            cause = (found.reason, found.by)
            waits = found.state in IN_POOL and found.state != "running" and found.reason != "arriving"
            if waits and cause != self._wait:
                self._wait = cause
                add_start(self._link, found)
                yield f"job {self._job} waits. {in_words(found, self._link.now_ms())}"
        self._ask_at = time.monotonic() + self._pause_s
        self._pause_s = min(_LAST_ASK_S, 1.2 * self._pause_s)

    def _sentence(self, event: e.Event) -> str | None:
        match event:
            case e.JobAdmitted():
                self._starts += 1
                if self._starts > 1 and event.job != self._job:  # a line for each would drown an array's news
                    return None
                nodes = list(dict.fromkeys(place.node for place in event.places))
                more = f" and {len(nodes) - _NODES_SHOWN} more" if nodes[_NODES_SHOWN:] else ""
                again = " again" if self._starts > 1 else ""
                return f"starts{again} on {', '.join(nodes[:_NODES_SHOWN])}{more}"
            case e.EvictionRequested() if event.reason not in ("cancelled", "member_failed"):
                stop = Stop(
                    reason=event.reason, by=event.by, at=event.at, deadline=event.deadline, actor=event.actor
                )
                return f"is asked to stop: {describe_stop(stop)}"
            case e.JobEvicted():
                return f"is evicted ({event.reason.replace('_', ' ')}), and goes back to its queue"
            case e.JobReleased() if event.outcome == "failed":
                self._failures[event.job] = event.cause or "no cause is known"
            case e.JobEnqueued() if event.job in self._failures:
                return f"has failed ({self._failures.pop(event.job)}), and is retried"
        return None
