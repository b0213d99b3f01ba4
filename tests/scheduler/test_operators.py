"""Ordered workers, and pauses and drains that more than one party holds."""

import pytest

from admitq.events import commands as c
from admitq.events.schema import NodeDraining
from support.scenarios import Desk


def ordered_desk(*queues, **config):
    """It has one slot. After a job of the earlier queue, recent use would favour the later one."""
    desk = Desk(**config)
    desk.join(cpu=1, queues=list(queues), ordered=True)
    return desk


@pytest.mark.parametrize("order", ["best-effort", "strict"])
@pytest.mark.parametrize("unfit", ["cpu", "labels"])
def test_an_ordered_worker_looks_past_any_number_of_jobs_that_it_cannot_run(order, unfit):
    desk = ordered_desk("high", "low", queues={"high": {"order": order}})
    desk.enqueue("first", "high")
    desk.enqueue("low", "low")
    for n in range(40):
        desk.enqueue(f"unfit-{n}", "high", **{unfit: 2 + n if unfit == "cpu" else {"zone": str(n)}})
    desk.enqueue("high", "high")
    desk.wait(10)
    desk.finish("first")
    assert desk.running == {"high"}


@pytest.mark.parametrize("pattern", ["team", "team/*"])
def test_a_parent_or_a_pattern_has_its_place_in_a_workers_order(pattern):
    desk = ordered_desk(pattern, "low")
    desk.enqueue("first", "team/a")
    desk.enqueue("low", "low")
    desk.enqueue("high", "team/b")
    desk.wait(10)
    desk.finish("first")
    assert desk.running == {"high"}


@pytest.mark.parametrize("cause", ["config", "queue team is paused"])
def test_resume_is_refused_while_something_else_pauses_the_queue(cause):
    desk = Desk(queues={"team/a": {"paused": cause == "config"}})
    if cause != "config":
        desk.request(c.Pause, queue="team")
    desk.request(c.Pause, queue="team/a")
    assert desk.request(c.Pause, queue="team/a", paused=False) == ["command_rejected"]
    assert cause in desk.refusal.message


def test_only_a_worker_can_undo_its_own_drain():
    desk = Desk()
    desk.join(cpu=1)
    desk.request(c.Drain, node="n", agent="n")
    desk.enqueue("j")
    assert desk.request(c.Drain, node="n", draining=False) == ["command_rejected"]
    assert "shutting down" in desk.refusal.message
    assert "job_admitted" in desk.request(c.Drain, node="n", agent="n", draining=False)


@pytest.mark.parametrize("keep", [False, True])
def test_a_worker_that_resumes_undoes_only_a_plain_drain(keep):
    desk = Desk()
    desk.join(cpu=1)
    desk.request(c.Drain, node="n", keep=keep)
    desk.enqueue("j")
    assert desk.request(c.Drain, node="n", agent="n", draining=False) == ["node_draining"]  # a repeat
    for draining in (True, False):
        desk.request(c.Drain, node="n", agent="n", draining=draining)
    assert desk.running == (set() if keep else {"j"})


def test_a_node_that_the_config_has_dropped_cannot_be_undrained():
    desk = Desk(nodes={"slots": {"resources": {"cpu": 2}}})
    desk.enqueue("j", holder="h")
    desk.request(c.Apply, config={})
    assert desk.request(c.Drain, node="slots", draining=False) == ["command_rejected"]
    assert "config" in desk.refusal.message


def test_a_worker_can_undo_a_drain_that_an_older_scheduler_logged():
    desk = Desk()
    desk.join(cpu=1)
    desk.core.emit(NodeDraining(node="n", draining=True, command=None, actor=None))
    desk.request(c.Drain, node="n", agent="n", draining=False)
    assert not desk.state.nodes["n"].draining
