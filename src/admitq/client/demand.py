"""Asking the scheduler what more nodes would start."""

from redis.exceptions import RedisError

from admitq.client.status import Status
from admitq.events import commands as c
from admitq.events.answers import Demand
from admitq.events.errors import AdmitqError, RejectedError, UnavailableError
from admitq.events.store import inbox, lease
from admitq.events.store.link import Link

_ANSWER_S = 15
_GLANCE_S = 1


def read_demand(link: Link, timeout_s: float = _ANSWER_S) -> Demand:
    """It raises where it cannot know, since an autoscaler would take an empty answer for no demand."""
    if lease.leader(link) is None:
        raise UnavailableError("no scheduler is running, so the demand is unknown; run `admitq scheduler`")
    answer = inbox.ask(link, c.Explain(id=(name := inbox.new_id()), job=name, demand=True), timeout_s)
    if answer.demand is None:
        raise RejectedError(answer.message or "the leading scheduler is too old to count demand; upgrade it")
    return answer.demand


def demand_if_at_hand(link: Link, status: Status) -> Demand | None:
    """For a page or a scrape, which must not wait for a scheduler that is away or behind."""
    if status.scheduler is None or status.inbox_lag_ms > 1000 * _GLANCE_S:
        return None
    try:
        return read_demand(link, _GLANCE_S)
    except (AdmitqError, RedisError):
        return None
