from datetime import UTC, datetime, timedelta

import pytest

from admitq.client.draining import parse_deadline
from admitq.events.errors import InputError

NOON = datetime(2030, 3, 1, 12, tzinfo=UTC)
NOW = int(NOON.timestamp()) * 1000
IN_TWO_HOURS = [
    *("2h", "+2h", "in 2h", "now+2h", "1h60m", "7200", 7200, timedelta(hours=2), "+2:00:00"),
    *("14:00", "14:00:00", "today 14:00", "15:00+01:00", "2030-03-01 14:00", "2030-03-01T14:00:00Z"),
    *("2030-03-01T09:00-05:00", NOON + timedelta(hours=2), NOW // 1000 + 7200, str(NOW + 7_200_000)),
]


@pytest.mark.parametrize(
    ("given", "hours"),
    [*((given, 2) for given in IN_TWO_HOURS), ("now", 0), ("11:00", 23), ("tomorrow 14:00", 26), ("1-0", 24)],
)
def test_a_drains_time_is_a_moment_or_a_time_from_now(given, hours):
    assert parse_deadline(given, NOW) == NOW + hours * 3_600_000


@pytest.mark.parametrize(
    "given", ["", "soon", "-2h", "2h ago", "25:00", "2020-01-01", float("inf"), True, []]
)
def test_a_time_that_is_past_or_is_none_is_refused(given):
    with pytest.raises(InputError):
        parse_deadline(given, NOW)
