"""What each type of event does beyond `evolve`. Whoever needs a group of types asks here."""

from enum import Flag, auto

from admitq.events import schema as e


class Effect(Flag):
    NONE = 0
    BEGINS_JOB = auto()  # the record of an earlier job of its id goes
    ENDS_RUN = auto()  # if the job runs, its room is free
    ENDS_MEMBER = auto()
    ENDS_JOB = auto()  # it leaves the pool, or never enters
    REGRANTS = auto()  # its nodes must read their grants again
    TELLS_HOLDER = auto()  # the caller of admit() hears of it
    CHORE = auto()  # RQ's keys may need a write that no worker makes; see `chores`
    EXPLAINS_END = auto()  # `why` reads it to say how a job ended
    NODES = auto()  # where jobs can go has changed
    SETTINGS = auto()  # any queue's may have changed
    FORMAT_2 = auto()  # the type is newer than format 1


_GONE = Effect.ENDS_JOB | Effect.TELLS_HOLDER | Effect.CHORE | Effect.EXPLAINS_END

EFFECTS: dict[type[e.Event], Effect] = {
    e.JobEnqueued: Effect.BEGINS_JOB | Effect.EXPLAINS_END,
    e.JobResubmitted: Effect.NONE,
    e.JobRejected: _GONE,
    e.JobScheduled: Effect.BEGINS_JOB | Effect.FORMAT_2,
    e.JobDeferred: Effect.BEGINS_JOB | Effect.FORMAT_2,
    e.JobRetried: Effect.FORMAT_2,
    e.JobUpdated: Effect.REGRANTS | Effect.FORMAT_2,
    e.JobAdmitted: Effect.REGRANTS | Effect.TELLS_HOLDER,
    e.JobStarted: Effect.NONE,
    e.MemberExited: Effect.ENDS_MEMBER | Effect.REGRANTS,
    e.JobReleased: _GONE | Effect.ENDS_RUN,
    e.EvictionRequested: Effect.REGRANTS | Effect.TELLS_HOLDER | Effect.CHORE | Effect.EXPLAINS_END,
    e.JobEvicted: Effect.ENDS_RUN | Effect.CHORE | Effect.EXPLAINS_END,
    e.JobCancelled: _GONE | Effect.ENDS_RUN,
    e.JobExpired: _GONE,
    e.ReservationMade: Effect.NONE,
    e.ReservationMoved: Effect.NONE,
    e.ReservationCancelled: Effect.NONE,
    e.HoldExpired: Effect.NONE,
    e.LimitCharged: Effect.FORMAT_2,
    e.LimitEased: Effect.FORMAT_2,
    e.RetryExpected: Effect.FORMAT_2,
    e.RetryAbandoned: Effect.FORMAT_2,
    e.NodeJoined: Effect.NODES,
    e.NodeDraining: Effect.NODES,
    e.NodeHealth: Effect.NODES | Effect.FORMAT_2,
    e.NodeLeft: Effect.NODES,
    e.NodeLost: Effect.NODES,
    e.QueuePaused: Effect.NONE,
    e.QueueResumed: Effect.NONE,
    e.QueueDropped: Effect.FORMAT_2,
    e.ConfigApplied: Effect.SETTINGS,
    e.TaskSkipped: Effect.FORMAT_2,
    e.CommandRejected: Effect.NONE,
}


def having(effects: Effect) -> frozenset[type[e.Event]]:
    """The types that have any of these."""
    return frozenset(kind for kind, own in EFFECTS.items() if own & effects)


def names_having(effects: Effect) -> list[str]:
    return sorted(str(kind.__struct_config__.tag) for kind in having(effects))
