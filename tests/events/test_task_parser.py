from datetime import date

import msgspec
import pytest

from admitq import InputError
from admitq.events.config import Config
from admitq.events.config_parser import config_document, parse_config
from admitq.events.formats import config_format
from admitq.scheduler.simulator.scenario import parse_scenario

CALL = {"function": "reports.build"}
OPTIONS = {
    "priority": 5,
    "max_wait": "1min",
    "resources": {"memory": "1Gi"},
    "flavors": ["a"],
    "limits": ["k"],
}
CONFIG = {
    "limits": {"k": {"running": 1}},
    "tasks": {
        "nightly": CALL
        | {"args": [1, [None]], "options": OPTIONS, "cron": "0 3 * * *", "timezone": "Asia/Tokyo"},
        "make.site": {"command": ["make", "-j", 4], "every": "10min", "time_limit": "1h", "retries": 2},
    },
}


def test_tasks_are_stored_and_written_back_whole():
    config = parse_config(CONFIG)
    assert config.tasks["make.site"].command == ("make", "-j", "4")
    assert parse_config(config_document(config)) == config
    assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config


def test_only_a_config_with_tasks_needs_format_2():
    assert [config_format(parse_config({"tasks": tasks})) for tasks in ({}, {"t": CALL})] == [1, 2]


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({}, "either a function or a command"),
        (CALL | {"command": ["true"]}, "not both"),
        (CALL | {"cron": "@daily", "every": "1h"}, "both cron and every"),
        (CALL | {"corn": "@daily"}, "nearest known one is 'cron'"),
        (CALL | {"cron": "0 3 * *"}, "five fields"),
        (CALL | {"cron": "0 0 3 * * *"}, "five fields"),
        (CALL | {"cron": "61 * * * *"}, "out of range"),
        (CALL | {"cron": "@reboot"}, "cannot be read"),
        (CALL | {"cron": "0 0 30 2 *"}, "no such day"),
        (CALL | {"cron": "R * * * *"}, "random"),
        (CALL | {"cron": 5}, "must be text"),
        (CALL | {"every": 0}, "at least 100 ms"),
        (CALL | {"every": "often"}, "every"),
        *((CALL | {"timezone": zone}, "zone's name") for zone in ("Berlin", "Europe", "../x", "localtime")),
        (CALL | {"options": {"priorty": 1}}, "nearest known one is 'priority'"),
        (CALL | {"options": {"priority": "high"}}, "priority"),
        (CALL | {"options": {"name": "x"}}, "take the task's"),
        (CALL | {"options": {"limits": ["none"]}}, "could start"),
        (CALL | {"queue": "a//b"}, "empty or"),
        (CALL | {"args": "abc"}, "must be a list"),
        (CALL | {"kwargs": [1]}, "must be a table"),
        *((CALL | {"args": [odd]}, "JSON cannot") for odd in (date.min, float("nan"), "\ud800", {1: 2})),
        (CALL | {"overlap": "skip"}, "true or false"),
        ({"function": "build"}, "module and name"),
        ({"function": "reports:build"}, "module and name"),
        ({"command": "sh build.sh"}, "list of words"),
        ({"command": ["sh"], "args": [1]}, "for a function"),
    ],
)
def test_a_slip_gets_one_line_that_names_the_task(task, words):
    with pytest.raises(InputError, match=words) as caught:
        parse_config({"tasks": {"t": task}})
    assert "tasks.t" in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["a/b", "-x", "a b", "..", ""])
def test_a_name_must_fit_a_url_and_a_command_line(name):
    with pytest.raises(InputError, match=r"task is named|task's name"):
        parse_config({"tasks": {name: CALL}})


def test_a_scenario_has_its_tasks_checked_and_gets_no_jobs_from_them():
    assert parse_scenario(CONFIG).jobs == []
    with pytest.raises(InputError, match="both cron and every"):
        parse_scenario({"tasks": {"t": CALL | {"cron": "@daily", "every": "1h"}}})
