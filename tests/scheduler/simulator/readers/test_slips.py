"""A newcomer's slips are named, whether they are refused or merely skew the figures."""

import pytest

from admitq.events.errors import InputError
from admitq.scheduler.simulator.report.summary import summarise
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import parse_scenario

NODES = {"n": {"resources": {"cpu": 1}}}


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"jobs": [{"id": "a", "gpu": 2}]}, "resources = { gpu = 1 }"),
        ({"jobs": [{"id": "a", "until": 5}]}, "top of the file"),
        ({"jobs": [{"id": "a", "queue": ["x", "y"]}]}, "queue must be one name"),
        ({"changes": [{"queues": {}}]}, "a change has no `at`"),
    ],
)
def test_a_misplaced_key_is_refused_with_its_place(scenario, message):
    with pytest.raises(InputError, match=message):
        parse_scenario(scenario)


@pytest.mark.parametrize(
    ("config", "queues", "notes"),
    [
        ({}, ["a", "b"], []),
        ({"queues": {"a": {}, "t/*": {}}}, ["a", "t/x"], []),
        (
            {"queues": {"research": {}}},
            ["reserch"],
            ["Queues that the config does not declare, and that have no quota: reserch."],
        ),
        ({}, ["a", "A", "b"], ["Names that differ only in letter case are separate queues: A, a."]),
        ({"nodes": {}}, ["a"], ["No node ever joined. Give some under [nodes], or with --nodes."]),
    ],
)
def test_a_likely_slip_is_noted_under_the_summary(config, queues, notes):
    jobs = [{"id": queue, "queue": queue, "runs_for": 1} for queue in queues]
    assert summarise(run(parse_scenario({"nodes": NODES, "jobs": jobs, **config}))).notes == notes
