"""Quantities, durations and options, from what users type."""

import pytest

from admitq.events.config_parser import parse_config
from admitq.events.documents import checked_document
from admitq.events.errors import InputError
from admitq.events.options import Options, parse_options
from admitq.events.units import parse_duration_ms, parse_quantity, parse_request, to_amounts, to_quantities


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
    "bad",
    [
        -1,
        True,
        None,
        "",
        "1,5",
        "2 parsecs",
        float("nan"),
        float("inf"),
        10**400,
        "1e99",
        "1/0",
        "1:2:3:4",
        "1-",
    ],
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


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("12:00:00", "12h"),
        ("100:00:00", "100h"),
        ("90:30", "90m30s"),
        ("0:01.5", "1500ms"),
        ("2-12", "2d12h"),
        ("2-12:30", "2d12h30m"),
        (" 1-00:00:01 ", "1d1s"),
        ("30", "30s"),
    ],
)
def test_a_duration_may_be_spelt_as_for_sbatch(text, same):
    assert parse_duration_ms(text, "wait") == parse_duration_ms(same, "wait")


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ("yaml", "pool: {min_runtime: 12:00:00, stop_grace: 1:30, half_life: 1-12}"),
        ("toml", 'pool = {min_runtime = 12:00:00, stop_grace = 00:01:30, half_life = "1-12"}'),
    ],
)
def test_a_file_needs_no_quotes_round_a_clock(tmp_path, ending, text):
    (path := tmp_path / f"pool.{ending}").write_text(text)
    same = {"min_runtime": "12h", "stop_grace": 90, "half_life": "36h"}
    assert parse_config(checked_document(path)) == parse_config({"pool": same})


@pytest.mark.parametrize("resource", ["gpu", "cpu"])
def test_equal_parts_fit_in_one_and_up_to_35_leave_no_room_for_another(resource):
    for parts in range(1, 1001):
        request = parse_request({resource: 1 / parts}, "resources")
        assert request == parse_request({resource: f"1/{parts}"}, "resources")
        assert request == parse_request(request, "resources")  # as the scheduler does
        fitting = 1000 // to_amounts(request)[resource]
        assert fitting == parts if parts <= 35 else fitting >= parts


@pytest.mark.parametrize(
    ("typed", "kept"),
    [(0.3333, 0.333), (0.1667, 0.166), (0.167, 0.167), ("2 / 3", 0.666), (1 - 0.9, 0.1), (0.0007, 0.001)],
)
def test_a_request_is_rounded_down_but_not_for_a_floats_error_or_to_nothing(typed, kept):
    assert parse_request({"gpu": typed}, "resources") == {"gpu": kept}


@pytest.mark.parametrize("typed", ["fast", 20, "20/minute/x", "20/fortnight", "/min", "0/s", "5/0s", "1.5/s"])
def test_a_bad_rate_is_quoted_as_typed_beside_an_example(typed):
    with pytest.raises(InputError) as raised:
        parse_config({"pool": {"rate": typed}})
    assert str(raised.value).startswith(f'pool.rate is {typed!r}; write it like "20/min"')
