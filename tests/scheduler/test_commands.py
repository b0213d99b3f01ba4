"""From commands to events: refusals, repeats, leases, nodes and changes of config."""

import pytest

from admitq.events import commands as c
from admitq.events import limits
from admitq.events.options import Options
from support.scenarios import Desk, cpus


@pytest.fixture
def desk():
    desk = Desk()
    desk.join(cpu=2)
    return desk


def test_a_plain_job_has_exactly_four_events(desk):
    assert desk.enqueue("a") == ["job_enqueued", "job_admitted"]
    assert desk.send(c.Start(job="a", token=desk.events[-1].token)) == ["job_started"]
    assert desk.finish("a") == ["job_released"]
    assert desk.state.jobs == {}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"queue": ""}, "queue name"),
        ({"queue": "a//b"}, "empty or * part"),
        ({"queue": "a/" * 8 + "a"}, "levels deep"),
        ({"queue": "a\x1b[2J"}, "control character"),
        ({"job": "a\nb"}, "control character"),
        ({"options": Options(resources={"cpu": -1})}, "zero or more"),
        ({"options": Options(resources={"gpu": 1.5})}, "whole devices"),
        ({"options": Options(labels={"": "x"})}, "labels"),
    ],
)
def test_a_bad_job_is_rejected_and_leaves_nothing_behind(desk, fields, cause):
    assert desk.request(c.Enqueue, **{"job": "a", "queue": "q"} | fields) == ["job_rejected"]
    assert cause in desk.refusal.message
    assert desk.refusal.message.isprintable()
    assert (desk.state.jobs, desk.state.queues) == ({}, {})


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        (c.Cancel, {"job": "nobody", "reply": True}, "unknown_job"),
        (c.Evict, {"job": "nobody"}, "unknown_job"),
        (c.Evict, {"job": "waits"}, "not_running"),
        (c.Drain, {"node": "nowhere"}, "unknown_node"),
        (c.Pause, {"queue": "new", "paused": False}, "unknown_queue"),
        (c.Apply, {"config": {"pool": {"placment": "pack"}}}, "invalid"),
        (c.Apply, {"config": {"queues": {"default/child": {}}}}, "not_a_leaf"),
        (c.Apply, {"config": {"nodes": {"n": {"resources": {"slots": 1}}}}}, "name_taken"),
    ],
)
def test_a_bad_request_becomes_one_event(desk, kind, fields, reason):
    desk.enqueue("waits", cpu=9)
    assert desk.request(kind, **fields) == ["command_rejected"]
    assert desk.refusal.reason == reason


def test_the_backlog_is_bounded():
    desk = Desk(pool={"max_waiting": 1})
    desk.enqueue("a")
    assert (desk.enqueue("b"), desk.refusal.reason) == (["job_rejected"], "backlog")


def test_a_repeated_request_does_nothing_even_after_its_job_has_left(desk):
    enqueue = c.Enqueue(id="once", job="a", queue="q")
    desk.send(enqueue)
    assert desk.send(enqueue) == []
    desk.finish("a")
    assert desk.send(enqueue) == []


def test_reports_under_a_stale_token_are_dropped(desk):
    desk.enqueue("a")
    stale = desk.events[-1].token
    assert desk.finish("a", "requeued") == ["job_evicted", "job_admitted"]
    assert desk.send(c.Start(job="a", token=stale)) == []
    assert desk.send(c.Finish(job="a", token=stale, outcome="finished")) == []


def test_an_id_enqueued_again_replaces_a_waiting_job(desk):
    desk.enqueue("a", cpu=9)
    assert desk.enqueue("a") == ["job_cancelled", "job_enqueued", "job_admitted"]


def test_an_id_enqueued_again_follows_a_running_job(desk):
    desk.enqueue("a")
    assert desk.enqueue("a", "other") == ["job_resubmitted"]
    assert desk.finish("a", "failed") == ["job_released", "job_enqueued", "job_admitted"]
    assert desk.events[-1].queue == "other"


def test_cancelling_a_running_job_waits_for_its_exit_and_drops_what_was_to_follow(desk):
    desk.enqueue("a")
    desk.enqueue("a")
    assert desk.request(c.Cancel, job="a", ticket=desk.events[0].command) == ["eviction_requested"]
    assert desk.finish("a", "requeued") == ["job_cancelled"]


def test_a_cancel_for_an_earlier_enqueueing_is_dropped(desk):
    desk.enqueue("a", cpu=9)
    assert desk.request(c.Cancel, job="a", ticket="earlier") == []


def test_a_gang_keeps_its_room_until_its_last_member_has_ended(desk):
    desk.enqueue("gang", members=2)
    desk.enqueue("next")
    assert desk.finish("gang", "failed") == ["member_exited", "eviction_requested"]
    assert desk.finish("gang", "failed") == desk.finish("gang", rank=7) == []
    assert desk.finish("gang", "requeued", rank=1) == ["job_released", "job_admitted"]
    assert desk.events[0].outcome == "failed"


def test_a_job_fails_once_it_has_lost_more_nodes_than_max_losses():
    desk = Desk(pool={"max_losses": 1})
    desk.enqueue("a")
    desk.join(cpu=1)
    assert desk.send(c.Leave(agent="n", lost=True)) == ["node_lost", "job_evicted"]
    desk.join(cpu=1)
    assert desk.send(c.Leave(agent="n", lost=True)) == ["node_lost", "job_released"]
    assert desk.events[-1].reason == "max_losses"


def test_a_worker_that_restarts_under_its_name_replaces_the_old_one(desk):
    desk.enqueue("a")
    assert desk.join(agent="second", cpu=1) == ["node_lost", "job_evicted", "node_joined", "job_admitted"]
    assert desk.send(c.Leave(agent="n")) == desk.request(c.Drain, node="n", agent="n") == []


def test_a_draining_node_keeps_its_jobs_and_takes_no_more(desk):
    desk.enqueue("a")
    desk.request(c.Drain, node="n")
    assert desk.enqueue("b") == ["job_enqueued"]
    assert desk.request(c.Drain, node="n", draining=False) == ["node_draining", "job_admitted"]
    assert desk.request(c.Drain, node="n", evict=True) == ["node_draining", *["eviction_requested"] * 2]


def test_pausing_a_parent_pauses_the_queues_below_it(desk):
    desk.request(c.Pause, queue="p")
    assert desk.enqueue("a", "p/x") == ["job_enqueued"]
    desk.request(c.Pause, queue="p/x", paused=False)
    assert desk.refusal.reason == "still_paused"
    assert desk.request(c.Pause, queue="p", paused=False) == ["queue_resumed", "job_admitted"]


def test_a_restart_with_the_same_config_does_not_undo_an_apply(desk):
    desk.request(c.Apply, config={}, at_startup=True)
    desk.request(c.Apply, config={"pool": {"placement": "spread"}})
    assert desk.request(c.Apply, config={}, at_startup=True) == []
    assert desk.state.config.placement == "spread"


def test_a_job_gets_its_queues_defaults_only_where_it_names_none():
    desk = Desk(queues={"p": {"defaults": {"resources": {"cpu": 4}, "priority": 3}}})
    desk.enqueue("a", "p/x")
    assert (desk.events[0].resources, desk.events[0].priority) == ({"cpu": 4}, 3)
    desk.enqueue("b", "p/x", gpu=1, priority=0)
    assert (desk.events[0].resources, desk.events[0].priority) == ({"gpu": 1}, 0)


def test_a_job_put_at_the_front_goes_first_within_its_priority(desk):
    desk.enqueue("busy", cpu=2)
    desk.enqueue("first", cpu=2)
    desk.enqueue("front", cpu=2, at_front=True)
    desk.finish("busy")
    assert desk.running == {"front"}


def test_a_young_job_at_the_front_does_not_keep_an_older_one_from_reclaiming():
    desk = Desk(queues={"a": cpus(quota=1, preempt_after=5)})
    desk.join(cpu=1)
    desk.enqueue("borrower")
    desk.enqueue("old", "a")
    desk.wait(4)
    desk.enqueue("front", "a", at_front=True)
    assert desk.wait(1) == ["eviction_requested", "reservation_made"]


def test_an_ordered_node_drains_its_queues_from_first_to_last():
    desk = Desk()
    desk.enqueue("low", "low", priority=9)
    desk.enqueue("high", "high")
    desk.enqueue("too-large", "high", cpu=2)
    desk.join(cpu=1, queues=["high", "low"], ordered=True)
    assert desk.running == {"high"}
    desk.finish("high")
    assert desk.running == {"low"}


def test_an_ordered_node_does_not_deadlock_with_a_claim():
    desk = Desk(queues={"second": cpus(quota=1)})
    desk.join(cpu=1, queues=["first", "second"], ordered=True)
    desk.enqueue("borrower", "first")
    desk.enqueue("owed", "second")
    desk.finish("borrower", "requeued")
    assert desk.running == {"owed"}


@pytest.fixture
def gateway():
    desk = Desk(nodes={"llm": {"resources": {"cpu": 1}}})
    desk.join(cpu=1)
    return desk


def test_admit_requests_use_agentless_nodes_and_jobs_use_workers(gateway):
    gateway.enqueue("lease", holder="app")
    assert gateway.events[-1].node == "llm"
    assert gateway.enqueue("second", holder="app") == ["job_enqueued"]
    assert gateway.send(c.Withdraw(job="lease", outcome="finished")) == ["job_released", "job_admitted"]


def test_a_lost_holder_gives_up_its_grants_and_its_requests(gateway):
    gateway.enqueue("granted", holder="app")
    gateway.enqueue("waiting", holder="app")
    assert gateway.send(c.Leave(agent="app", lost=True)) == ["job_released", "job_cancelled"]


def test_a_lease_cannot_share_an_id_with_a_job(gateway):
    gateway.enqueue("a")
    assert (gateway.enqueue("a", holder="app"), gateway.refusal.reason) == (["job_rejected"], "duplicate")


def test_an_agentless_node_that_the_config_drops_leaves_with_its_last_grant(gateway):
    gateway.enqueue("lease", holder="app")
    assert gateway.request(c.Apply, config={}) == ["config_applied", "node_draining"]
    assert gateway.send(c.Withdraw(job="lease", outcome="finished")) == ["job_released", "node_left"]


def test_an_agentless_node_can_shrink_under_its_grants(gateway):
    gateway.enqueue("lease", holder="app")
    gateway.request(c.Apply, config={"nodes": {"llm": {"resources": {"cpu": 0.5}}}})
    assert gateway.enqueue("small", holder="app", cpu=0.5) == ["job_enqueued"]
    assert gateway.finish("lease") == ["job_released", "job_admitted"]


def test_grants_on_a_device_that_is_gone_still_count_when_victims_are_chosen():
    def config(gpus):
        return {"pool": {"preempt": "lower"}, "nodes": {"llm": {"resources": {"gpu": gpus}}}}

    desk = Desk(**config(2))
    desk.enqueue("low", holder="app", gpu=1)
    desk.enqueue("high", holder="app", gpu=0.5, priority=9)
    desk.request(c.Apply, config=config(1))
    assert desk.enqueue("gang", holder="app", gpu=0.5, members=2, priority=1) == ["job_enqueued"]


@pytest.mark.parametrize(
    ("kind", "fields"), [(c.Evict, {"job": "j"}), (c.Drain, {"node": "n", "evict": True})]
)
def test_an_eviction_does_not_undo_a_cancel(desk, kind, fields):
    desk.enqueue("j")
    desk.request(c.Cancel, job="j")
    desk.request(kind, **fields)
    assert desk.finish("j", "requeued") == ["job_cancelled"]


def test_a_cancelled_job_does_not_come_back_when_its_node_is_lost(desk):
    desk.enqueue("j")
    desk.request(c.Cancel, job="j")
    assert desk.send(c.Leave(agent="n", lost=True)) == ["node_lost", "job_cancelled"]


def test_a_cancel_does_not_lengthen_the_stop_grace_of_an_eviction(desk):
    desk.enqueue("j")
    desk.request(c.Evict, job="j")
    deadline = desk.events[0].deadline
    desk.wait(10)
    desk.request(c.Cancel, job="j")
    assert (desk.events[0].reason, desk.events[0].deadline) == ("cancelled", deadline)


def test_a_members_repeated_report_does_not_end_its_gang(desk):
    desk.enqueue("gang", members=2)
    assert desk.finish("gang", rank=1) == ["member_exited"]
    assert desk.finish("gang", "failed", rank=1) == []
    assert desk.finish("gang") == ["job_released"]


def test_only_the_latest_command_ids_are_remembered(desk, monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_COMMANDS", 2)
    pauses = [c.Pause(id=name, queue=name) for name in "abc"]
    for pause in pauses:
        desk.send(pause)
    assert [desk.send(pause) for pause in reversed(pauses)] == [[], [], ["queue_paused"]]
