from datetime import datetime

import pytest

from admitq.events.config import Task
from admitq.events.due_times import next_due_ms

BERLIN, HOWE, SANTIAGO = "Europe/Berlin", "Australia/Lord_Howe", "America/Santiago"


def ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize(
    ("cron", "zone", "times"),
    [
        ("30 2 * * *", BERLIN, "2027-03-27T02:30+01 2027-03-28T03:00+02 2027-03-29T02:30+02"),
        ("30 2 * * *", BERLIN, "2026-10-24T02:30+02 2026-10-25T02:30+02 2026-10-26T02:30+01"),
        ("0 3 * * *", BERLIN, "2027-03-27T03:00+01 2027-03-28T03:00+02 2027-03-29T03:00+02"),
        ("0 3 * * *", BERLIN, "2026-10-24T03:00+02 2026-10-25T03:00+01 2026-10-26T03:00+01"),
        ("30 * * * *", BERLIN, "2027-03-28T01:30+01 2027-03-28T03:30+02 2027-03-28T04:30+02"),
        ("30 * * * *", BERLIN, "2026-10-25T02:30+02 2026-10-25T02:30+01 2026-10-25T03:30+01"),
        ("@hourly", BERLIN, "2026-10-25T02:00+02 2026-10-25T02:00+01 2026-10-25T03:00+01"),
        ("45 1 * * *", HOWE, "2027-04-03T01:45+11 2027-04-04T01:45+11 2027-04-05T01:45+10:30"),
        ("15 2 * * *", HOWE, "2026-10-03T02:15+10:30 2026-10-04T02:30+11 2026-10-05T02:15+11"),
        ("@daily", SANTIAGO, "2026-09-05T00:00-04 2026-09-06T01:00-03 2026-09-07T00:00-03"),
        ("30 23 * * *", SANTIAGO, "2026-04-03T23:30-03 2026-04-04T23:30-03 2026-04-05T23:30-04"),
    ],
)
def test_due_times_across_a_change_of_the_clocks(cron, zone, times):
    first, *later = map(ms, times.split())
    task = Task(cron=cron, timezone=zone)
    # A leader may take over at any moment in between.
    for handled in (*range(first, later[-1], 600_000), later[0] - 1, later[0] + 1):
        assert next_due_ms(task, handled) == min(at for at in later if at > handled), handled


def test_a_schedule_is_not_due_before_it_came_into_force():
    since = ms("2027-01-01T03:00:00.500Z")
    assert next_due_ms(Task(cron="0 3 * * *", since=since), 5) == ms("2027-01-02T03:00Z")
    assert next_due_ms(Task(every_ms=1000, since=since), 5) == since + 1000
    assert next_due_ms(Task(since=since)) is None


def test_every_keeps_its_phase():
    task = Task(every_ms=1000, since=250)
    assert [next_due_ms(task, handled) for handled in (1249, 1250, 9900)] == [1250, 2250, 10_250]
