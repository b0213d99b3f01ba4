"""Which format a stored thing is written in: the oldest whose reader would understand it rightly.

An older reader drops a field that it does not know. That is harmless if the field only describes. A new
event type, or a field that changes a decision, takes the newer number, which that reader refuses.
"""

from admitq.events import schema as e
from admitq.events.config import Config
from admitq.events.effects import Effect, having
from admitq.events.state import State

FIRST = 1
NEWEST = 2
_NEWER_TYPES = having(Effect.FORMAT_2)


def submission_format(event: e.Submission) -> int:
    return 2 if event.resumable or event.torchrun else FIRST


def config_format(config: Config) -> int:
    every = (config.settings, *(queue.settings for queue in config.queues.values()))
    return 2 if any(settings.default_resumable or settings.default_torchrun for settings in every) else FIRST


def event_format(event: e.Event) -> int:
    if isinstance(event, e.Submission):
        return submission_format(event)
    if type(event) is e.ConfigApplied:
        return config_format(event.config)
    return 2 if type(event) in _NEWER_TYPES else FIRST


def state_format(state: State) -> int:
    return max(
        config_format(state.config),
        config_format(state.startup_config or state.config),
        2 if state.dropped_starts else FIRST,
        *(shape.format for queue in state.queues.values() for shape in queue.shapes.values()),
        *(job.successor.v for job in state.jobs.values() if job.successor),
    )
