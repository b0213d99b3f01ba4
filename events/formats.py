"""Which format a stored thing is written in: the oldest whose reader would understand it rightly.

An older reader drops a field that it does not know. That is harmless if the field only describes. A new
event type, or a field that changes a decision, takes the newer number, which that reader refuses.
"""

from admitq.events import schema as e
from admitq.events.config import Config
from admitq.events.effects import Effect, having
from admitq.events.options import NO_LATER, LaterOptions, later_of
from admitq.events.state import State

FIRST = 1
NEWEST = 2
_NEWER_TYPES = having(Effect.FORMAT_2)


def options_format(later: LaterOptions) -> int:
    return FIRST if later is NO_LATER else 2


def config_format(config: Config) -> int:
    every = (config.settings, *(queue.settings for queue in config.queues.values()))
    return 2 if any(settings.default_options for settings in every) else FIRST


def event_format(event: e.Event) -> int:
    if isinstance(event, e.Submission):
        return options_format(later_of(event))
    if type(event) is e.ConfigApplied:
        return config_format(event.config)
    return 2 if type(event) in _NEWER_TYPES else FIRST


def state_format(state: State) -> int:
    return max(
        config_format(state.config),
        config_format(state.startup_config or state.config),
        2 if state.dropped_starts else FIRST,
        *(options_format(shape.later) for queue in state.queues.values() for shape in queue.shapes.values()),
        *(job.successor.v for job in state.jobs.values() if job.successor),
    )
