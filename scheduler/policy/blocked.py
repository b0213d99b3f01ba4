"""Why a pass left a job waiting."""

from typing import Literal

from msgspec import Struct

from admitq.events.state import Job, Queue


class Blocked(Struct, frozen=True):
    reason: Literal[
        "impossible",
        "queue_max",
        "no_room",
        "protected",
        "held",
        "claimed",
        "reserved",
        "behind",
        "preempting",
    ]
    queue: Queue | None = None  # whose limit
    resource: str | None = None
    by: Job | None = None  # who is in the way


NO_ROOM = Blocked("no_room")
IMPOSSIBLE = Blocked("impossible")
PREEMPTING = Blocked("preempting")
NOT_REACHED = Blocked("behind")  # the passes ran out of time while they started other jobs
