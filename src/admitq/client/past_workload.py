"""A period of a pool's history as a workload for the simulator."""

from msgspec.structs import replace

from admitq.client.moments import When, last_within, parse_moment
from admitq.client.usage import start_of
from admitq.events.codec import decode_event
from admitq.events.errors import InputError
from admitq.events.store.history import History
from admitq.scheduler.simulator.readers.log import scenario_from_log
from admitq.scheduler.simulator.scenario import Scenario


def past_workload(history: History, since: When | None, until: When | None) -> Scenario:
    last = last_within(history, None if until is None else parse_moment(until, "until"))
    state, _, notes = start_of(history, since)
    events = (decode_event(data) for page in history.pages(state.seq, last) for data in page)
    scenario = scenario_from_log(events, state)
    if last < state.seq or not scenario.jobs:
        raise InputError("the log has no jobs in that period; widen --since and --until, or name a workload")
    return replace(scenario, notes=[*scenario.notes, *notes])
