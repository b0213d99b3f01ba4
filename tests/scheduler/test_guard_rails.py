import msgspec
import pytest

from admitq.events import commands as c
from admitq.events import views
from admitq.events.codec import encode
from admitq.events.config_parser import config_document, parse_config
from admitq.events.errors import InputError
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from support.scenarios import Desk, job, simulate

BOTH = {"max_time_limit": 100, "defaults": {"time_limit": 20}}


@pytest.mark.parametrize(
    ("settings", "own_s", "source", "wanted_s"),
    [
        (BOTH, None, "program", 20),
        (BOTH, None, "default", 100),
        (BOTH, 600, "default", 100),
        (BOTH, 50, "default", 50),
        (BOTH, 100, "named", 100),
        (BOTH, 180, "named", "rejected"),
        (BOTH, None, "named", "rejected"),  # too long to be sent as a number
        (BOTH, 180, None, 100),
        (BOTH, 181, None, "rejected"),
        ({"defaults": {"time_limit": 20}}, None, "default", None),
        ({"defaults": {"time_limit": 20}}, 600, "named", 600),
        ({"max_time_limit": 9.5, "defaults": {"time_limit": 20}}, None, "program", 10),
    ],
)
def test_a_time_limit_is_kept_imposed_or_rejected(settings, own_s, source, wanted_s):
    desk = Desk(queues={"team": settings})
    desk.request(
        c.Enqueue, job="j", queue="team/a", time_limit_ms=own_s and own_s * 1000, limit_source=source
    )
    [event] = desk.events
    if wanted_s == "rejected":
        assert event.reason == "max_time_limit"
    else:
        assert (event.time_limit_ms, event.v) == (wanted_s and wanted_s * 1000, 1 if wanted_s == own_s else 2)


def test_an_imposed_limit_outlasts_its_config_and_needs_a_node_that_enforces_it():
    desk = Desk(pool={"max_time_limit": 10})
    desk.join("old", cpu=2, format=1)
    desk.enqueue("imposed")
    assert "job_admitted" in desk.enqueue("own", time_limit_ms=10_000)
    assert "old is too old for a time limit that the queue sets" in desk.why("imposed").message
    desk.request(c.Apply, config={})
    desk.join("young", cpu=1)
    snapshot = msgspec.json.decode(encode(take_snapshot(desk.state)), type=Snapshot)
    state = restore(snapshot)
    told = {name: views.grant_row(state, live, 0).time_limit_s for name, live in state.jobs.items()}
    assert (snapshot.v, told) == (2, {"imposed": 10, "own": 0})


def test_admit_gets_no_time_limit():
    desk = Desk(pool=BOTH)
    desk.enqueue("j", holder="h")
    assert desk.events[0].time_limit_ms is None


def test_a_simulated_job_with_no_limit_is_a_program():
    outcome = simulate(job("endless", runs=500), job("next", runs=1), cpu=1, **BOTH)
    assert outcome.starts["next"] == 20


@pytest.mark.parametrize(
    ("actor", "queue", "accepted"),
    [
        ("ana@laptop", "team/a", True),
        ("ml-bot", "team/a", True),
        ("anabel@ana", "team/a", False),
        (None, "team/a", False),
        (None, "team/open", True),
        ("bo@host", "other", True),
    ],
)
def test_users_are_matched_without_their_host(actor, queue, accepted):
    desk = Desk(queues={"team": {"users": ["ana", "ml-*"]}, "team/open": {"users": ["*"]}})
    desk.request(c.Enqueue, job="j", queue=queue, actor=actor)
    assert (desk.refusal and desk.refusal.reason) == (None if accepted else "user")


@pytest.mark.parametrize(
    ("queue", "nearest"),
    [
        ("research/vision", None),
        ("tenants/acme", None),
        ("free/anything", None),
        ("reserch/vision", "research/vision"),
        ("tenant/acme", "tenants/*"),
        ("tenants/acme/deeper", "tenants/*"),
        ("xq0777", "q0777"),
        ("default", "defaults"),
    ],
)
def test_an_undeclared_queue_is_refused_with_the_nearest_known_one(queue, nearest):
    names = ["research/vision", "tenants/*", "defaults", *(f"q{n:04}" for n in range(770, 900))]
    queues = {name: {} for name in names} | {"free": {"undeclared": "allow"}}
    desk = Desk(pool={"undeclared": "reject"}, queues=queues)
    for kind, fields in ((c.Enqueue, {"job": "j"}), (c.Pause, {})):
        desk.request(kind, queue=queue, **fields)
        assert (desk.refusal and desk.refusal.message.split()[-1]) == nearest
    assert (queue in desk.state.queues) == (nearest is None)


def test_guard_rails_are_format_2_only_while_on_and_can_be_written_back():
    on = {**BOTH, "users": ["ana"], "undeclared": "reject"}
    off = {"max_time_limit": "never", "defaults": {"time_limit": "never"}, "undeclared": "allow"}
    assert [Desk(pool={key: value}).events[0].v for key, value in on.items()] == [2] * 4
    assert Desk(pool=off).events[0].v == 1
    config = parse_config({"pool": on, "queues": {"a": off}})
    assert parse_config(config_document(config)) == config


@pytest.mark.parametrize(
    "pool", [{"max_time_limit": 0}, {"users": []}, {"users": [{}]}, {"undeclared": True}]
)
def test_a_guard_rail_that_makes_no_sense_is_named(pool):
    with pytest.raises(InputError, match=next(iter(pool))):
        parse_config({"pool": pool})
