"""How long jobs take: what the pool remembers of each kind, and what it expects of one job.

`evolve` learns from the ends of runs. The scheduler looks a new job up and writes the answer into its
`job_enqueued`, so a replay gives the same job from any snapshot, whatever that one had learnt.
"""

from collections import OrderedDict

from msgspec import UNSET, UnsetType

from admitq.events import limits
from admitq.events.config import Settings
from admitq.events.names import user_of
from admitq.events.schema import Submission
from admitq.events.state import Job, Kind, Runs

UNKNOWN_MS = 600_000  # expected of a job with no history and no time limit
DELAY_FACTOR = 10  # under short-first, a job stands later by this many times its expected runtime


def learn(known: OrderedDict[Kind, Runs], job: Job, ran_ms: int) -> None:
    """A job's kinds are its user and name; those and its time limit; and all that and its request."""
    shape, name, user = job.shape, job.name, job.actor and user_of(job.actor)
    limit_ms = shape.time_limit_ms
    # The wide ones last, so that they are forgotten last.
    for kind in ((user, name, limit_ms, shape.most, shape.key[-1]), (user, name, limit_ms), (user, name)):
        runs = known.pop(kind, None)
        known[kind] = (ran_ms, runs[0] if runs else ran_ms)
    while len(known) > limits.REMEMBERED_KINDS:
        known.popitem(last=False)


def usual_runtime_ms(known: OrderedDict[Kind, Runs], job: Submission) -> int | UnsetType:
    """The mean of the last two runs, in the narrowest of its kinds that has any."""
    name, user, limit_ms = job.name, job.actor and user_of(job.actor), job.time_limit_ms
    runs = (
        known.get((user, name, limit_ms, job.members, tuple(job.resources.items())))
        or known.get((user, name, limit_ms))
        or known.get((user, name))
    )
    return (runs[0] + runs[1]) // 2 or 1 if runs else UNSET


def last_runtime_ms(known: OrderedDict[Kind, Runs], job: Job) -> int | None:
    runs = known.get((job.actor and user_of(job.actor), job.name))
    return runs and runs[0]


def expected_runtime_ms(job: Job) -> int:
    return _expected_ms(job.usual_ms, job.shape.time_limit_ms)


def _expected_ms(usual_ms: int | UnsetType, limit_ms: int | None) -> int:
    if usual_ms is UNSET:
        return limit_ms or UNKNOWN_MS
    return limit_ms if limit_ms and limit_ms < usual_ms else usual_ms


def delay_and_guess(settings: Settings, job: Submission) -> tuple[int | None, int | None]:
    """What a queue's rules make of a job's expected runtime: its shape's `delay_ms` and `guess_ms`."""
    expected_ms, most_ms = _expected_ms(job.usual_runtime_ms, job.time_limit_ms), settings.delays_up_to_ms
    delay_ms = None if most_ms is None else min(DELAY_FACTOR * expected_ms, most_ms)
    return delay_ms, expected_ms if settings.backfill else None


def expected_end(job: Job, now: int) -> int:
    """Of a running job. An expectation that it has outlived doubles until it lies ahead, up to its limit."""
    began, expected_ms = job.grant.admitted_at, expected_runtime_ms(job)
    expected_ms <<= (max(0, now - began) // expected_ms).bit_length()
    return began + min(expected_ms, job.shape.time_limit_ms or expected_ms)
