"""Quantities, durations and options, from what users type."""

import pytest

from admitq.events.errors import InputError
from admitq.events.options import Options, parse_options
from admitq.events.units import parse_duration_ms, parse_quantity, to_amounts, to_quantities


@pytest.mark.parametrize(
    ("text", "quantity"),
    [
        (2, 2),
        (0.1, 0.1),
        ("500m", 0.5),
        (" 2 ", 2),
        ("16Gi", 2**34),
        ("16 GiB", 2**34),
        ("1M", 10**6),
        ("1e3", 1000),
    ],
)
def test_a_quantity_is_exact_and_survives_the_trip_through_thousandths(text, quantity):
    assert parse_quantity(text, "cpu") == quantity
    assert to_quantities(to_amounts({"cpu": quantity})) == {"cpu": quantity}


@pytest.mark.parametrize(
    ("text", "ms"),
    [(1.5, 1500), ("2", 2000), ("50ms", 50), ("2 H", 7_200_000), ("1h30m", 5_400_000), ("1 min 5 s", 65_000)],
)
def test_a_duration_is_seconds_or_text(text, ms):
    assert parse_duration_ms(text, "wait") == ms


@pytest.mark.parametrize("parse", [parse_quantity, parse_duration_ms])
@pytest.mark.parametrize(
    "bad", [-1, True, None, "", "1,5", "2 parsecs", float("nan"), float("inf"), 10**400, "1e99"]
)
def test_a_bad_number_gets_one_line_that_names_its_setting(parse, bad):
    with pytest.raises(InputError, match=r"^the\.setting [^\n]{10,200}$"):
        parse(bad, "the.setting")


def test_options_are_laid_over_earlier_ones():
    base = parse_options({"resources": {"GPU": "500m", "cpu": 0}, "priority": "5", "session": 7})
    assert parse_options({"Max-Wait": "2s", "priority": None}, base) == Options(
        resources={"gpu": 0.5}, priority=5, session="7", max_wait_ms=2000
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"priorty": 1}, "nearest known one is 'priority'"),
        ({"priority": 1.5}, "whole number"),
        ({"members": 0}, "from 1 to 1,024"),
        ({"resources": 2}, "must name its resources"),
        ({"resources": {"cpu": 1, "CPU": 2}}, "twice"),
        ({"resources": {"cpu": 0.0001}}, "smallest quantity"),
        ({"preemptible": "maybe"}, "true or false"),
    ],
)
def test_a_bad_option_names_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        parse_options(options)
