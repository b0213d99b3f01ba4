"""Every option, from its enqueue to each place that must keep it. A new one needs a sample here."""

import inspect

import msgspec
import pytest

from admitq.cli.submit import submit
from admitq.client.jobs import job_info
from admitq.events import commands as c
from admitq.events import views
from admitq.events.codec import decode_command, encode
from admitq.events.config_parser import config_document, parse_config
from admitq.events.ledger import submission_of
from admitq.events.options import LATER, NO_OPTIONS, OPTION_NAMES, JobOptions, parse_options
from admitq.events.snapshot import Snapshot, restore, take_snapshot
from admitq.scheduler.simulator.readers.log import decode_log, scenario_from_log
from admitq.scheduler.simulator.scenario import parse_scenario
from admitq.scheduler.simulator.workload import read_workload
from admitq.workers.job import enqueue_command
from admitq.workers.queue import Queue
from support.scenarios import Desk

# Each as Python takes it, and as a cell of a CSV.
SAMPLES = {
    "resources": ({"gpu": 2}, "gpu=2"),
    "priority": (7, "7"),
    "members": (3, "3"),
    "labels": ({"zone": "x"}, "zone=x"),
    "session": ("chat", "chat"),
    "preemptible": (False, "no"),
    "max_wait": ("90s", "90"),
    "resumable": (True, "yes"),
    "torchrun": (True, "yes"),
    "capture_output": (True, "yes"),
    "flavors": (["h100", "a100"], '"h100, a100"'),
    "name": ("nightly", "nightly"),
    "tags": ({"order": "7"}, "order=7"),
    "within": ("node", "node"),
    "min_members": (1, "1"),
    "limits": ({"llm": 5, "tenant/a": 1}, "llm=5 tenant/a"),
}
LIMITS = {"llm": {"rate": "9/s"}, "tenant/*": {"running": 2}}
FLAGS = {"labels": "label", "tags": "tag", "limits": "limit"}
each_option = pytest.mark.parametrize("name", OPTION_NAMES)


@each_option
def test_an_option_is_typed_and_is_a_flag_of_submit(name):
    assert name in JobOptions.__annotations__
    assert FLAGS.get(name, name) in inspect.signature(submit).parameters


@each_option
def test_an_option_reaches_the_log_a_snapshot_the_views_an_export_and_a_scenario(name, tmp_path):
    (given, cell), field = SAMPLES[name], OPTION_NAMES[name]
    wanted = getattr(parse_options({name: given}), field)
    assert wanted != getattr(NO_OPTIONS, field)

    stored = Queue("q", connection=object()).options(**{name: given})._options_json
    desk = Desk(limits=LIMITS)
    desk.send(decode_command(encode(enqueue_command("j", "q", stored, None, at_front=False, actor=None))))
    [event] = desk.events
    restored = restore(msgspec.json.decode(encode(take_snapshot(desk.state)), type=Snapshot)).jobs["j"]
    listed = job_info("j", msgspec.json.decode(encode(views.job_row(restored)), type=views.JobRow))
    (table := tmp_path / "jobs.csv").write_text(f"id,{name}\nj,{cell}\n")
    found = {
        "event": getattr(event, field),
        "snapshot": getattr(submission_of(restored), field),
        "views": listed.expires_at - listed.submitted_at if name == "max_wait" else getattr(listed, field),
        "export": getattr(scenario_from_log(decode_log([encode(event).decode()])).jobs[0].options, field),
        "scenario": getattr(parse_scenario({"jobs": [{"id": "j", name: given}]}).jobs[0].options, field),
        "table": getattr(read_workload(table).jobs[0].options, field),
    }
    assert found == dict.fromkeys(found, wanted)


@pytest.mark.parametrize("name", LATER)
def test_a_later_option_is_inherited_as_a_default_and_tells_shapes_apart(name):
    config = {"queues": {"team": {"defaults": {name: SAMPLES[name][0]}}}, "limits": LIMITS}
    assert parse_config(config_document(parse_config(config))) == parse_config(config)
    desk = Desk(**config)
    desk.request(c.Enqueue, job="default", queue="team/a")
    assert getattr(desk.events[0], name) == getattr(parse_options({name: SAMPLES[name][0]}), name)
    desk.enqueue("plain", "other")
    desk.enqueue("own", "other", **{name: SAMPLES[name][0]})
    assert len(desk.state.queues["other"].shapes) == 2
