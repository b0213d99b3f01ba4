"""Each stated limit: what is at it passes, and what is past it is refused in one short line."""

import pytest
from fakeredis import FakeRedis

import admitq
from admitq.events import limits
from admitq.events.config_parser import parse_config, parse_node
from admitq.events.documents import read_document
from support import jobs
from support.pool import TESTS

NOT_QUANTITIES = [-1, "-1", "-1m", float("nan"), "nan", float("inf"), "inf", "1e999", 1e308, 2**61, 10**5000]


def queue(name="default"):
    return admitq.Queue(name, connection=FakeRedis())


def table(size, value):
    return {f"k{n}": value for n in range(size)}


def rate(starts):
    return parse_config({"pool": {"rate": f"{starts}/s"}})


BOUNDED = {
    "job id": (limits.NAME_CHARS, lambda n: queue().enqueue(jobs.pid, job_id="j" * n)),
    "queue name": (limits.NAME_CHARS, lambda n: parse_config({"queues": {"q" * n: {}}})),
    "node name": (limits.NAME_CHARS, lambda n: parse_node({"resources": {"cpu": 1}}, "n" * n)),
    "session": (limits.NAME_CHARS, lambda n: queue().options(session="s" * n)),
    "resources": (limits.MAP_ENTRIES, lambda n: queue().options(resources=table(n, 1))),
    "labels": (limits.MAP_ENTRIES, lambda n: queue().options(labels=table(n, "x"))),
    "gang": (limits.GANG_MEMBERS, lambda n: queue().options(members=n)),
    "priority": (limits.PRIORITY, lambda n: queue().options(priority=n)),
    "quantity": (limits.QUANTITY, lambda n: queue().options(resources={"memory": n})),
    "duration": (limits.DURATION_MS, lambda n: queue().options(max_wait=f"{n}ms")),
    "rate": (limits.RATE_COUNT, rate),
    "depth": (limits.QUEUE_DEPTH, lambda n: parse_config({"queues": {"/".join("q" * n): {}}})),
    "queues": (limits.DECLARED, lambda n: parse_config({"queues": table(n, {})})),
    "devices": (limits.NODE_GPUS, lambda n: parse_node({"resources": {"gpu": n}}, "n")),
    "served queues": (
        limits.NODE_QUEUES,
        lambda n: parse_node({"resources": {"cpu": 1}, "queues": list(table(n, 0))}, "n"),
    ),
}


@pytest.mark.parametrize(("limit", "attempt"), BOUNDED.values(), ids=BOUNDED)
def test_a_limit_is_exact(limit, attempt):
    attempt(limit)
    with pytest.raises(admitq.InputError) as refusal:
        attempt(limit + 1)
    assert len(str(refusal.value)) < 300


def test_options_within_each_limit_are_still_refused_if_too_large_together():
    wide = {f"{n:0200}": "é" * 200 for n in range(limits.MAP_ENTRIES)}
    with pytest.raises(admitq.InputError, match=f"the limit is {limits.COMMAND_BYTES:,}"):
        queue().options(labels=wide)


def test_a_config_file_past_the_limit_is_refused_unparsed(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("[" * (limits.CONFIG_BYTES + 1))
    with pytest.raises(admitq.InputError, match="limit"):
        read_document(path)


@pytest.mark.parametrize("value", NOT_QUANTITIES, ids=range(len(NOT_QUANTITIES)))
def test_negative_nan_and_overflowing_numbers_are_errors_everywhere(value):
    attempts = [
        lambda: queue().options(resources={"cpu": value}),
        lambda: queue().options(max_wait=value),
        lambda: queue().options(members=value),
        lambda: parse_node({"resources": {"cpu": value}}, "n"),
        lambda: parse_config({"pool": {"node_timeout": value}}),
        lambda: parse_config({"queues": {"q": {"weight": value}}}),
        *(
            lambda key=key: parse_config({"queues": {"q": {key: {"cpu": value}}}})
            for key in ("quota", "keep", "max")
        ),
    ]
    for attempt in attempts:
        with pytest.raises(admitq.InputError):
            attempt()


def test_the_manual_states_every_limit():
    page = (TESTS.parent / "docs" / "guarantees.md").read_text()
    spelt = {limits.CONFIG_BYTES: "4 MiB", limits.QUANTITY: "2**60", limits.DURATION_MS: "100 years"}
    for name, value in vars(limits).items():
        assert not name.isupper() or spelt.get(value, f"{value:,}") in page, name
