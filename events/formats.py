"""Which format a stored thing is written in: the oldest whose reader would understand it rightly.

An older reader drops a field that it does not know. That is harmless if the field only describes. A new
event type, or a field that changes a decision, takes the newer number, which that reader refuses.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, get_args

from msgspec import UNSET, Struct
from msgspec.structs import fields

from admitq.events import schema as e
from admitq.events.closures import lasting
from admitq.events.config import Config
from admitq.events.effects import Effect, having
from admitq.events.options import NO_LATER, LaterOptions, later_of
from admitq.events.state import Job, Shape, State

FIRST = 1
NEWEST = 2
_fields = cache(fields)
_NEWER: dict[type, Callable[[Any], object]] = {
    **dict.fromkeys(having(Effect.FORMAT_2), lambda event: True),
    **dict.fromkeys((e.EvictionRequested, e.JobEvicted), lambda event: event.reason in get_args(e.Restart)),
    e.ConfigApplied: lambda event: config_format(event.config) > FIRST,
    e.NodeJoined: lambda event: event.flavor,
    e.NodeDraining: lambda event: lasting(event.closures or ()),
}
MAY_BE_NEWER = frozenset({*_NEWER, e.JobEnqueued, e.JobResubmitted})


def options_format(later: LaterOptions) -> int:
    return FIRST if later is NO_LATER else 2


def shape_format(shape: Shape) -> int:
    return 2 if shape.limit_imposed else options_format(shape.later)


def _has_later_fields(struct: Struct) -> bool:
    """Those that are newer than format 1 are unset by default."""
    return any(f.default is UNSET and getattr(struct, f.name) is not UNSET for f in _fields(type(struct)))


def config_format(config: Config) -> int:
    every = config.all_settings()
    if config.placement == "by-mix" or any(settings.order == "short-first" for settings in every):
        return 2
    parts = (config, *config.nodes.values(), *config.queues.values(), *every)
    return 2 if any(map(_has_later_fields, parts)) else FIRST


def event_format(event: e.Event) -> int:
    if isinstance(event, e.Submission):
        return 2 if event.limit_imposed else options_format(later_of(event))
    # An admission with a flavor needs none: its node's joining, or a snapshot with that node, comes first.
    newer = _NEWER.get(type(event))
    return 2 if newer and newer(event) else FIRST


def state_format(state: State) -> int:
    return max(
        config_format(state.config),
        config_format(state.startup_config or state.config),
        2 if state.dropped_starts or state.postponed or state.accounts.paused else FIRST,
        *(shape_format(shape) for queue in state.queues.values() for shape in queue.shapes.values()),
        2 if any(map(lasting, state.closures.values())) else FIRST,
        *((node.health or node.joined).v for node in state.nodes.values()),
        *(job.successor.v for job in state.jobs.values() if job.successor),
        *(2 for job in state.jobs.values() if _was_restarted(job)),
    )


def _was_restarted(job: Job) -> bool:
    stops = (job.evicted, job.run and job.run.stop)
    return any(stop and stop.reason in get_args(e.Restart) for stop in stops)
