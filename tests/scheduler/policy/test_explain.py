"""Each reason that a job can wait for, with its numbers and its way out."""

import pytest

from admitq.events import commands as c
from admitq.events.options import parse_options
from admitq.scheduler.core import Core
from admitq.scheduler.policy.budget import Bounds
from admitq.scheduler.policy.turn import Turns
from support.scenarios import Desk, cpus


def busy(**config):
    """Two of three CPUs are taken for a minute at most."""
    desk = Desk(**config)
    desk.join(cpu=3)
    desk.enqueue("busy", cpu=2, time_limit_ms=60_000, session="A")
    return desk


@pytest.mark.parametrize(
    ("queues", "options", "reason", "words"),
    [
        ({}, {"cpu": 2}, "no_room", "the most free on any one: cpu=1"),
        ({}, {"cpu": 4}, "no_node", "at most cpu=3"),
        ({}, {"members": 4}, "no_node", "only 3 such members"),
        ({}, {"labels": {"zone": "x"}}, "no_node", "labels zone=x"),
        ({}, {"holder": "app"}, "no_node", "[nodes]"),
        ({"default": cpus(max=2)}, {}, "queue_max", "charged 2 of its max of 2"),
        ({"other": cpus(keep=1)}, {}, "kept", "lower a `keep`"),
        ({"other": cpus(quota=3)}, {"preemptible": False}, "protected", "Make it preemptible"),
        ({"default": {"rate": "1/min"}}, {}, "rate", "next start is in 1 min"),
        ({"default": {"paused": True}}, {}, "paused", "Remove `paused`"),
        (
            {"default": {"preempt": "lower"}},
            {"cpu": 3, "priority": 1},
            "preempting",
            "waits for busy to stop",
        ),
    ],
)
def test_a_waiting_job_has_a_reason_with_numbers(queues, options, reason, words):
    desk = busy(queues=queues)
    desk.enqueue("j", **options)
    assert desk.why("j").reason == reason
    assert words in desk.why("j").message


def test_a_job_behind_a_strict_head_names_it():
    desk = busy(pool={"order": "strict"})
    desk.enqueue("head", cpu=2)
    desk.enqueue("j")
    assert (desk.why("j").reason, desk.why("j").by) == ("behind", "head")


def test_a_reservation_gives_its_owner_a_start_and_others_a_way_in():
    desk = busy()
    desk.enqueue("big", cpu=3)
    desk.wait(10)
    desk.enqueue("j")
    assert desk.why("big").expected_at == 60_000
    assert (desk.why("j").reason, desk.why("j").by) == ("reserved", "big")
    assert "time limit under 50 s" in desk.why("j").message


def test_held_room_says_for_how_long():
    desk = busy(pool={"session_grace": 2})
    desk.finish("busy")
    desk.enqueue("j", cpu=2)
    assert desk.why("j").reason == "held"
    assert "2 s more" in desk.why("j").message


def test_an_evicted_job_says_by_whom_and_under_which_rule():
    desk = busy(queues={"a": cpus(quota=3)})
    desk.enqueue("owed", "a", cpu=3)
    assert (desk.why("busy").reason, desk.why("busy").by) == ("stopping", "owed")
    desk.finish("busy", "requeued")
    assert (desk.why("busy").evicted_by, desk.why("busy").eviction_reason) == ("owed", "reclaimed")


def test_a_queue_with_no_worker_says_how_to_start_one():
    desk = Desk()
    desk.enqueue("j", "mail")
    assert "`admitq worker mail`" in desk.why("j").message
    desk.request(c.Pause, queue="mail")
    assert "`admitq resume mail`" in desk.why("j").message


def send_unscheduled(desk, name, queue="default", **options):
    desk.core.handle(c.Enqueue(id=name, job=name, queue=queue, options=parse_options(options)))


def test_a_live_scheduler_finds_the_reason_deep_in_a_backlog_without_trying_all_of_it(monkeypatch):
    desk = busy()
    desk.enqueue("big", cpu=3, priority=5000)
    desk.wait(10)
    for number in range(2000):
        send_unscheduled(desk, f"j{number}", priority=-number)
    live = Core(desk.state, str, bounds=Bounds())
    live.move_to(desk.core.now)
    live.schedule()
    tried, take = [], Turns.take
    monkeypatch.setattr(Turns, "take", lambda turns, job: tried.append(job) or take(turns, job))
    answer = live.explain(desk.state.jobs["j1999"])
    assert (answer.reason, answer.by) == ("reserved", "big")
    assert len(tried) < 600


def test_a_live_scheduler_answers_before_it_has_started_every_job_ahead():
    desk = Desk()
    desk.join(cpu=2000)
    for number in range(2000):
        send_unscheduled(desk, f"j{number}")
    live = Core(desk.state, str, bounds=Bounds())
    answer = live.explain(desk.state.jobs["j1999"])
    assert (answer.reason, answer.by) == ("behind", None)
    assert len(live.events) == Bounds().events_per_pass
    while live.pending:
        live.schedule()
    assert len(desk.running) == 2000
