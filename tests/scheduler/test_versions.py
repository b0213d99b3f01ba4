"""Options that are newer than format 1, in a pool that also has older processes."""

import msgspec
import pytest

from admitq.events import commands as c
from admitq.events.options import Options, parse_options, stored_options
from admitq.events.snapshot import take_snapshot
from support.scenarios import Desk, job, simulate

new_options = pytest.mark.parametrize("option", ["resumable", "torchrun"])


@new_options
def test_a_job_with_a_new_option_waits_for_a_node_that_honours_it(option):
    desk = Desk()
    desk.join("old", cpu=2, format=1)
    desk.enqueue("new", **{option: True})
    assert f"old is too old for the option {option}" in desk.why("new").message
    assert "job_admitted" in desk.enqueue("plain")
    desk.join("young", cpu=1)
    assert desk.state.jobs["new"].run.places[0].node == "young"
    desk.enqueue("next", **{option: True})
    assert (desk.why("next").reason, "too old" in desk.why("next").message) == ("no_room", True)


@new_options
def test_only_what_uses_a_new_option_is_written_as_format_2(option):
    desk = Desk(queues={"a": {"defaults": {option: False}}})
    assert desk.events[0].v == 1
    desk.enqueue("plain", "a", **{option: False})
    assert (desk.events[0].v, take_snapshot(desk.state).v) == (1, 1)
    desk.enqueue("new", "a", **{option: True})
    assert (desk.events[0].v, take_snapshot(desk.state).v) == (2, 2)
    desk = Desk(queues={"a": {"defaults": {option: True}}})
    assert (desk.events[0].v, take_snapshot(desk.state).v) == (2, 2)


@new_options
def test_a_queues_default_yields_to_the_job_and_spares_admit(option):
    desk = Desk(queues={"team": {"defaults": {option: True}}})
    desk.enqueue("default", "team/a")
    desk.enqueue("off", "team/a", **{option: False})
    desk.enqueue("admit", "team/a", holder="h")
    assert [name for name, live in desk.state.jobs.items() if getattr(live.shape.later, option)] == [
        "default"
    ]


@new_options
def test_a_new_option_survives_a_sender_that_drops_unknown_fields(option):
    fields = msgspec.json.decode(stored_options(parse_options({option: True, "labels": {"zone": "x"}})))
    del fields[option]
    desk = Desk()
    desk.request(c.Enqueue, job="j", queue="q", options=msgspec.convert(fields, Options))
    assert (getattr(desk.events[0], option), desk.events[0].labels) == (True, {"zone": "x"})


@pytest.mark.parametrize(("resumable", "starts"), [(False, 0), (True, [0, 30])])
def test_in_a_simulation_a_resumable_job_that_ends_while_stopping_runs_again(resumable, starts):
    outcome = simulate(
        job("train", runs=20, stops_in=15, resumable=resumable),
        job("urgent", at=10, runs=10, priority=1),
        cpu=1,
        preempt="lower",
    )
    assert outcome.starts["train"] == starts


@new_options
def test_a_snapshot_is_format_2_while_a_job_with_a_new_option_follows_a_plain_run(option):
    desk = Desk()
    desk.join(cpu=1)
    desk.enqueue("j")
    assert desk.enqueue("j", **{option: True}) == ["job_resubmitted"]
    assert take_snapshot(desk.state).v == 2
