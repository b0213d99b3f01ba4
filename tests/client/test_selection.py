"""Lists, prefixes and failure groups, over one job or more in each state."""

import pytest

from admitq import InputError
from admitq.client import bulk
from admitq.client.ids import resolve_ids
from admitq.client.selection import failure_groups, find_jobs, parse_selector, resolve_id, select
from admitq.events import commands as c
from admitq.events.options import Options
from admitq.events.store import keys
from support.leader import Leader

NIGHTLY = Options(tags={"run": "nightly", "list": "a,b"})
ENDED = ["f3", "gone", "ok", "f2", "f1"]


@pytest.fixture(scope="module")
def link(module_pool):
    leader = Leader(module_pool)
    leader.run("f", name="m.old")
    leader.run("f1", "failed", "ml/a", "m.train", "KeyError", actor="ana@box", options=NIGHTLY)
    leader.run("f2", "failed", "ml/b", "m.train", "KeyError", actor="bo@box")
    leader.run("ok", "finished", "mlx", "m.score", options=NIGHTLY)
    leader.run("gone", "cancelled", "ml/a", "m.score")
    leader.run("f3", "failed", "ml/a", "m.train", "exit code 3")
    leader.send(c.Enqueue, job="runs", queue="ml/a", name="m.train", actor="ana@box")
    leader.core.schedule()
    leader.send(c.Postpone, job="runs", queue="ml/a", due_at=1)
    leader.send(c.Enqueue, job="w[1]", queue="ml/a", options=NIGHTLY)
    leader.send(c.Enqueue, job="w[2]", queue="ml/b", options=Options(priority=1))
    leader.send(c.Postpone, job="later", queue="ml/a", due_at=2**42, name="m.train")
    leader.send(c.Postpone, job="soon", queue="mlx", due_at=2**41)
    leader.send(c.Postpone, job="after", queue="ml/b", awaits=["runs"], options=NIGHTLY)
    leader.commit()
    module_pool.redis.hdel(keys.RECORDS, "f")  # as if `keep_jobs` had dropped it
    module_pool.redis.delete(keys.LEADER)
    return leader.link


def ids(link, limit=None, **selectors):
    return [job.id for job in select(link, parse_selector(**selectors), limit)]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ({}, ["runs", "w[2]", "w[1]"]),
        ({"state": "all"}, ["runs", "w[2]", "w[1]", "soon", "later", "after", *ENDED]),
        ({"state": "all", "limit": 4}, ["runs", "w[2]", "w[1]", "soon"]),
        ({"state": "scheduled"}, ["soon", "later"]),
        ({"state": "Failed,canceled"}, ["f3", "gone", "f2", "f1"]),
        ({"state": "all", "queue": "ml/b"}, ["w[2]", "after", "f2"]),
        ({"state": ["finished", "scheduled"], "queue": "ml"}, ["later"]),
        ({"state": "all", "name": "*.tr*"}, ["runs", "later", "f3", "f2", "f1"]),
        ({"state": "all", "tag": "run=nightly"}, ["w[1]", "after", "ok", "f1"]),
        ({"state": "all", "tag": "list=a,b,run=nightly", "user": "ana"}, ["f1"]),
        ({"state": "all", "tag": ["run=nightly"], "tags": {"list": "a"}}, []),
        ({"state": "all", "user": "ana@box"}, ["runs", "f1"]),
        ({"state": "all", "node": "n"}, ["runs", "f3", "ok", "f2", "f1"]),
        ({"cause": "KeyError"}, ["f2", "f1"]),
        ({"state": "all", "cause": "exit*"}, ["f3"]),
        ({"state": "failed", "since": "1h"}, ["f3", "f2", "f1"]),
        ({"state": "all", "since": "2999-01-01"}, []),
    ],
)
def test_all_selectors_must_match_and_a_job_is_in_one_state(link, selectors, expected):
    assert ids(link, **selectors) == expected


def test_since_is_about_the_end_of_an_ended_job_and_else_the_enqueue(link, module_pool):
    assert ids(link, state="failed", since=module_pool.events("f2")[-1]["seq"]) == ["f3", "f2"]
    assert ids(link, state="all", since=module_pool.events("w[2]")[0]["seq"]) == [
        *("w[2]", "soon", "later", "after")
    ]


@pytest.mark.parametrize(
    "selectors",
    [
        *({key: ""} for key in ("state", "queue", "name", "tag", "user", "node", "cause", "since")),
        {"state": "done"},
        {"tag": "key"},
        {"tag": 7},
        {"tag": ["k=1", "k=2"]},
        {"nmae": "x"},
    ],
)
def test_a_bad_selector_is_refused_and_never_widens(selectors):
    with pytest.raises(InputError):
        parse_selector(**selectors)


def test_a_job_is_found_by_its_id_in_any_state(link):
    found = find_jobs(link, ["runs", "after", "soon", "f1", "never"])
    assert [job.state for job in map(found.get, ("runs", "after", "soon", "f1"))] == [
        *("running", "deferred", "scheduled", "failed")
    ]
    assert (found["after"].awaits, found["soon"].due_at, found["f1"].cause) == (["runs"], 2**41, "KeyError")
    assert "never" not in found


def test_a_unique_prefix_stands_for_an_id(link):
    assert resolve_ids(link, ["ru", "w[1", "la", "af", "go", "gone", "x", "*"]) == [
        *("runs", "w[1]", "later", "after", "gone", "x", "*")
    ]
    with pytest.raises(InputError, match=r"w\[1\], w\[2\]"):
        resolve_id(link, "w[")


def test_a_whole_id_wins_with_no_scan_and_even_without_a_record(link, module_pool):
    module_pool.redis.config_resetstat()
    assert resolve_id(link, "f1") == "f1"
    assert "cmdstat_hscan" not in module_pool.redis.info("commandstats")
    assert resolve_id(link, "f") == "f"


def test_failures_are_grouped_by_name_and_cause(link, module_pool):
    many, one = failure_groups(link, parse_selector())
    assert (many.name, many.cause, many.count, many.example) == ("m.train", "KeyError", 2, "f2")
    assert [many.first_at, many.last_at] == [module_pool.events(job)[-1]["at"] for job in ("f1", "f2")]
    assert failure_groups(link, parse_selector(), ["f3", "ok"]) == [one]


def test_a_change_takes_only_the_states_that_it_can_change(link):
    def targets(verb, **selectors):
        return bulk.targets(link, verb, parse_selector(**selectors))

    assert targets("cancel", queue="ml") == ["after", "later", "w[2]", "w[1]", "runs"]
    assert targets("evict", state="all") == ["runs"]
    assert targets("retry", queue="ml/a") == ["f1", "f3"]
    assert targets("retry", queue="ml/a", state="all") == ["f1", "gone", "f3"]
    for verb, selectors in (("cancel", {}), ("cancel", {"tags": {}}), ("retry", {"state": "finished"})):
        with pytest.raises(InputError):
            targets(verb, **selectors)


def test_a_change_goes_in_batches_and_counts_refusals():
    steps = []
    report = bulk.change_all(
        [str(n) for n in range(1200)], lambda batch: {batch[0]: "no"}, lambda *step: steps.append(step)
    )
    assert (report.matched, report.changed, list(report.refused)) == (1200, 1197, ["0", "500", "1000"])
    assert steps == [(500, 1200), (1000, 1200), (1200, 1200)]
