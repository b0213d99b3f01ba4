import pytest

from admitq.events.errors import InputError
from admitq.scheduler.simulator.report.summary import summarise
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import parse_scenario

ONE_CPU = {"n": {"resources": {"cpu": 1}}}
PREEMPT = {"preempt": "lower", "stop_grace": 5}
URGENT = {"id": "urgent", "submit_at": 1, "runs_for": 1, "priority": 1}


def play(*jobs, nodes=ONE_CPU, **rest):
    return run(parse_scenario({"nodes": nodes, "jobs": list(jobs), **rest}))


def story(result, job):
    history = result.history.jobs[job]
    return history.state, [(one.start, one.end) for one in history.runs]


def test_jobs_of_no_length_all_run_at_one_instant():
    result = play({"id": "z", "runs_for": 0, "count": 3}, {"id": "a", "runs_for": 2})
    assert story(result, "z-2") == ("finished", [(0, 0)])
    assert story(result, "a") == ("finished", [(0, 2)])


def test_a_time_limit_fails_only_the_job_that_overruns_it():
    result = play({"id": "a", "runs_for": 3, "time_limit": 3}, {"id": "b", "runs_for": 9, "time_limit": 3})
    assert story(result, "a") == ("finished", [(0, 3)])
    assert story(result, "b") == ("failed", [(3, 6)])


def test_a_job_holds_its_room_while_it_starts():
    result = play({"id": "a", "starts_in": 2, "runs_for": 3}, {"id": "b", "runs_for": 1})
    assert story(result, "b") == ("finished", [(5, 6)])


def test_a_cancelled_job_holds_its_room_until_it_has_stopped():
    result = play({"id": "a", "cancel_at": 2, "stops_in": 3}, {"id": "b", "runs_for": 1})
    assert story(result, "a") == ("cancelled", [(0, 5)])
    assert story(result, "b") == ("finished", [(5, 6)])


def test_room_freed_by_a_cancellation_is_there_for_that_instants_pass():
    result = play({"id": "a", "cancel_at": 2}, {"id": "b", "submit_at": 2, "runs_for": 1, "max_wait": 0})
    assert story(result, "b") == ("finished", [(2, 3)])


def test_an_end_comes_before_a_cancellation_and_a_cancellation_before_a_start():
    result = play({"id": "a", "runs_for": 2, "cancel_at": 2}, {"id": "b", "submit_at": 3, "cancel_at": 3})
    assert story(result, "a") == ("finished", [(0, 2)])
    assert story(result, "b") == ("cancelled", [])


@pytest.mark.parametrize(
    ("victim", "expected"),
    [
        ({"runs_for": 10, "stops_in": 2}, ("finished", [(0, 3), (4, 14)])),
        ({"runs_for": 10, "stops_in": 60}, ("finished", [(0, 6), (7, 17)])),
        ({"runs_for": 3, "stops_in": 2}, ("finished", [(0, 3)])),
        ({"time_limit": 2, "stops_in": 4}, ("failed", [(0, 2), (3, 5)])),
    ],
    ids=["stops", "is killed at stop_grace", "finishes first", "goes back at its time limit"],
)
def test_a_victim_that_is_asked_to_stop(victim, expected):
    result = play({"id": "v", **victim}, URGENT, pool=PREEMPT)
    assert story(result, "v") == expected
    assert result.history.jobs["v"].runs[0].evicted_at == 1


def test_until_includes_its_own_instant_and_nothing_later():
    result = play({"id": "a", "runs_for": 5}, {"id": "b"}, {"id": "late", "submit_at": 6}, until=5)
    assert story(result, "b") == ("running", [(5, None)])
    assert [(group.example, group.reason) for group in summarise(result).never_started] == [("late", "until")]


def test_a_job_that_is_already_running_has_done_part_of_its_work():
    result = play(
        {"id": "w", "submit_at": -9}, {"id": "a", "running_on": "n", "started_at": -4, "runs_for": 6}
    )
    assert story(result, "a") == ("finished", [(-4, 2)])
    assert story(result, "w") == ("running", [(2, None)])


def test_a_node_lost_at_zero_requeues_the_job_that_was_running_there():
    nodes = {"old": {"resources": {"cpu": 1}, "lost_at": 0}, **ONE_CPU}
    result = play({"id": "a", "running_on": "old", "runs_for": 2}, nodes=nodes)
    assert [one.nodes for one in result.history.jobs["a"].runs] == [["old"], ["n"]]


def test_what_changed_before_zero_holds_at_zero():
    nodes = {"gone": {"resources": {"cpu": 9}, "lost_at": -5}, "n": {"resources": {"cpu": 2}, "joins_at": -1}}
    changes = [{"at": -3, "queues": {"default": {"max": {"cpu": 1}}}}]
    result = play({"id": "a", "runs_for": 1, "count": 2}, nodes=nodes, changes=changes)
    assert [(job.runs[0].start, job.runs[0].nodes) for job in result.history.jobs.values()] == [
        (0, ["n"]),
        (1, ["n"]),
    ]


def test_a_change_replaces_only_the_queues_that_it_names():
    queues = {"a": {"paused": True}, "b": {"paused": True}}
    jobs = [{"id": name, "queue": name, "runs_for": 1} for name in queues]
    result = play(*jobs, queues=queues, changes=[{"at": 4, "queues": {"a": {}}}])
    assert story(result, "a") == ("finished", [(4, 5)])
    assert story(result, "b") == ("waiting", [])


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        ([{"id": "a"}, {"id": "a"}], "two jobs have the id a"),
        ([{"id": "a", "running_on": "nowhere"}], "absent or lacks the room"),
        ([{"id": "a", "running_on": "n", "started_at": 1}], "0 or less"),
        ([{"id": "a", "started_at": -1}], "give running_on"),
        ([{"id": "a"}, {"id": "b", "count": 10_000_000}], "more than 10,000,000 jobs"),
    ],
)
def test_an_impossible_scenario_is_refused(jobs, message):
    with pytest.raises(InputError, match=message):
        play(*jobs)


def test_the_summary_matches_a_count_by_hand():
    victim = {"id": "v", "runs_for": 40, "resources": {"cpu": 2}}
    urgent = URGENT | {"submit_at": 10, "runs_for": 20}
    other = {"id": "o", "queue": "other", "submit_at": 60, "runs_for": 10}
    summary = summarise(play(victim, urgent, other, nodes={"n": {"resources": {"cpu": 2}}}, pool=PREEMPT))
    default = summary.queues["default"]
    assert (summary.start, summary.end) == (0, 80)
    assert (default.evictions, default.work_lost) == (1, {"cpu": 20})
    assert default.utilisation == {"cpu": (20 + 20 + 80) / 160}
    assert default.slowdown == (70 / 40 + 1) / 2
    assert (summary.pool.wait.mean, summary.pool.wait.p50, summary.pool.wait.p99) == (3.333, 0, 10)


def test_jobs_that_never_start_are_counted_by_reason():
    result = play(
        {"id": "hog"},
        {"id": "huge", "resources": {"cpu": 2}, "count": 2},
        {"id": "capped", "queue": "small"},
        {"id": "hasty", "max_wait": 1},
        {"id": "patient"},
        queues={"small": {"max": {"cpu": 0.5}}},
    )
    assert {(group.state, group.reason): group.jobs for group in summarise(result).never_started} == {
        ("waiting", "no_node"): 2,
        ("rejected", "queue_max"): 1,
        ("expired", "max_wait"): 1,
        ("waiting", "no_room"): 1,
    }
